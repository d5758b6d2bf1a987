//! Reads and analyses the files that the user names.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use memgauge_analysis::{Detail, Run, RunFile, Summary, Unreadable};
use memgauge_input::Selection;
use memgauge_trace::Trace;

/// Hears how many more bytes have been read.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// Reads and analyses the files.
pub fn summarise(selection: Selection, progress: Progress<'_>) -> Run {
    summarise_by(selection, progress, |trace| Summary::of(&trace, Detail::default()))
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
    run.unreadable = (loaded.unreadable.into_iter())
        .map(|it| Unreadable {
            path: it.path.display().to_string(),
            message: it.problem.to_string(),
        })
        .collect();
    run
}

/// Files that are summarised and then looked into. A lone one is read only once, as a pipe must be.
pub struct Files {
    /// The paths as the user gave them.
    pub paths: Vec<PathBuf>,
    detail: Detail,
    lone: Mutex<Option<Trace>>,
}

impl Files {
    /// Nothing is read yet.
    pub fn new(paths: Vec<PathBuf>, detail: Detail) -> Self {
        Self { paths, detail, lone: Mutex::default() }
    }

    /// The files that the paths stand for now.
    pub fn selection(&self) -> Selection {
        Selection::of(&self.paths)
    }

    /// Reads and analyses a [`Self::selection`].
    pub fn summarise(&self, selection: Selection, progress: Progress<'_>) -> Run {
        let is_lone = selection.paths().len() == 1;
        summarise_by(selection, progress, |trace| {
            let summary = Summary::of(&trace, self.detail);
            *self.lone.lock().unwrap_or_else(PoisonError::into_inner) = is_lone.then_some(trace);
            summary
        })
    }

    /// `path` is that of a file of the latest summary.
    pub fn read(&self, path: &str) -> Result<Trace, memgauge_input::Unreadable> {
        let lone = self.lone.lock().unwrap_or_else(PoisonError::into_inner).take();
        lone.map_or_else(|| memgauge_input::read(path.as_ref()), Ok)
    }
}
