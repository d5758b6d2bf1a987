//! Reads and analyses the files that the user names.

use std::sync::Mutex;

use memgauge_analysis::{Detail, LoggedOom, Requests, Run, RunFile, Summary, Unreadable};
use memgauge_input::{Problem, Selection};
use memgauge_trace::{Trace, lock};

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
        lock(&requests).push(of_rank);
        Summary::of(&trace, Detail::default())
    });
    let mut requests = std::mem::take(&mut *lock(&requests));
    requests.sort_by_key(|&(rank, _)| rank);
    (run, requests.into_iter().flat_map(|(_, devices)| devices).collect())
}

fn summarise_by(
    selection: Selection,
    progress: Progress<'_>,
    reduce: impl Fn(Trace) -> Summary + Sync,
) -> Run {
    run_of(selection.load(progress, reduce))
}

pub(crate) fn run_of(loaded: memgauge_input::Run<Summary>) -> Run {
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
