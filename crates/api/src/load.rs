//! Reads and analyses the files that the user names.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use memgauge_analysis::explore::Explorer;
use memgauge_analysis::{Detail, LoggedOom, Requests, Run, RunFile, Summary, Unreadable};
use memgauge_input::{Problem, Selection};
use memgauge_trace::Trace;

/// A callback that is told how many more bytes have been read.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// Reads and analyses the files.
pub fn summarise(selection: Selection, progress: Progress<'_>) -> Run {
    summarise_by(selection, progress, |trace| Summary::of(&trace, Detail::default()))
}

/// The same, with what each simulated device was asked for, by rank.
pub fn summarise_with_requests(selection: Selection) -> (Run, Vec<Requests>) {
    let requests = Mutex::new(Vec::new());
    let run = summarise_by(selection, &|_| {}, |trace| {
        let of_rank = (trace.rank.map(|it| it.rank), Requests::of(&trace));
        requests.lock().unwrap_or_else(PoisonError::into_inner).push(of_rank);
        Summary::of(&trace, Detail::default())
    });
    let mut requests = requests.into_inner().unwrap_or_else(PoisonError::into_inner);
    requests.sort_by_key(|&(rank, _)| rank);
    (run, requests.into_iter().flat_map(|(_, devices)| devices).collect())
}

fn summarise_by(
    selection: Selection,
    progress: Progress<'_>,
    reduce: impl Fn(Trace) -> Summary + Sync,
) -> Run {
    let loaded = selection.load(progress, reduce);
    let files = loaded.files.into_iter().map(|file| RunFile {
        path: file.path.display().to_string(),
        rank: file.rank,
        rank_is_known: file.rank_is_known,
        summary: file.value,
    });
    let mut run = Run::new(files.collect(), loaded.is_whole_folder);
    run.earlier = loaded.earlier.iter().map(|path| path.display().to_string()).collect();
    for file in &loaded.unreadable {
        if let Problem::Log(failures) = &file.problem {
            let path = file.path.display().to_string();
            run.logs.extend(failures.iter().map(|failure| LoggedOom::new(&path, failure)));
        }
    }
    run.unreadable = (loaded.unreadable.into_iter())
        .map(|it| Unreadable {
            path: it.path.display().to_string(),
            message: it.problem.to_string(),
        })
        .collect();
    run
}

/// Files that are first summarised, and then explored. A single file is read only once, because it may
/// be a pipe.
pub struct Files {
    /// The paths as the user gave them.
    pub paths: Vec<PathBuf>,
    detail: Detail,
    only_trace: Mutex<Option<Trace>>,
}

impl Files {
    /// Takes note of the paths, without reading anything yet.
    pub fn new(paths: Vec<PathBuf>, detail: Detail) -> Self {
        Self { paths, detail, only_trace: Mutex::default() }
    }

    /// The files that the paths stand for now.
    pub fn selection(&self) -> Selection {
        Selection::of(&self.paths)
    }

    /// Reads and analyses a [`Self::selection`].
    pub fn summarise(&self, selection: Selection, progress: Progress<'_>) -> Run {
        let is_single = selection.paths().len() == 1;
        summarise_by(selection, progress, |trace| {
            let summary = Summary::of(&trace, self.detail);
            *self.only_trace.lock().unwrap_or_else(PoisonError::into_inner) =
                is_single.then_some(trace);
            summary
        })
    }

    /// Opens one of the files of the latest summary.
    pub fn explore(&self, path: &str) -> Result<Explorer, memgauge_input::Unreadable> {
        let kept = self.only_trace.lock().unwrap_or_else(PoisonError::into_inner).take();
        kept.map_or_else(|| memgauge_input::read(path.as_ref()), Ok).map(Explorer::new)
    }

    /// A number that changes when a file is added, removed or modified.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for path in self.selection().paths() {
            let status = path.metadata().ok().filter(|status| status.is_file());
            (path, status.map(|status| (status.len(), status.modified().ok()))).hash(&mut hasher);
        }
        hasher.finish()
    }
}
