//! Reads the files that a command is given.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use memgauge_analysis::{Detail, Run, RunFile, Summary, Unreadable};
use memgauge_input::Selection;
use memgauge_trace::Trace;

/// A read that is over sooner shows no bar.
const QUIET: Duration = Duration::from_millis(400);

/// Reads and analyses the files. `progress` hears of bytes as they are read.
pub fn summarise(selection: Selection, progress: &(dyn Fn(u64) + Sync)) -> Run {
    summarise_by(selection, progress, &plainly)
}

fn plainly(trace: Trace) -> Summary {
    Summary::of(&trace, Detail::default())
}

type Reduce<'a> = &'a (dyn Fn(Trace) -> Summary + Sync);

fn summarise_by(selection: Selection, progress: &(dyn Fn(u64) + Sync), reduce: Reduce<'_>) -> Run {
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

/// [`summarise`], with a bar on standard error if that is a terminal and the read is long.
pub fn with_progress(selection: Selection) -> Run {
    with_progress_by(selection, &plainly)
}

fn with_progress_by(selection: Selection, reduce: Reduce<'_>) -> Run {
    let (start, bar) = (Instant::now(), ProgressBar::hidden());
    bar.set_length(selection.total_bytes());
    let shown = std::sync::Once::new();
    let progress = |bytes| {
        if start.elapsed() > QUIET {
            shown.call_once(|| {
                let style =
                    ProgressStyle::with_template("reading {bar:40} {bytes} of {total_bytes}");
                bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
            });
        }
        bar.inc(bytes);
    };
    let run = summarise_by(selection, &progress, reduce);
    bar.finish_and_clear();
    run
}

/// Files that are summarised and then looked into. A lone one is read only once, as a pipe must be.
pub struct Files {
    pub paths: Vec<PathBuf>,
    detail: Detail,
    lone: Mutex<Option<Trace>>,
}

impl Files {
    pub fn new(paths: Vec<PathBuf>, detail: Detail) -> Self {
        Self { paths, detail, lone: Mutex::default() }
    }

    pub fn summarise(&self, shows_progress: bool) -> Run {
        let selection = Selection::of(&self.paths);
        let is_lone = selection.paths().len() == 1;
        let reduce = |trace: Trace| {
            let summary = Summary::of(&trace, self.detail);
            *self.lone.lock().unwrap_or_else(PoisonError::into_inner) = is_lone.then_some(trace);
            summary
        };
        match shows_progress {
            true => with_progress_by(selection, &reduce),
            false => summarise_by(selection, &|_| {}, &reduce),
        }
    }

    /// `path` is that of a file of the latest summary.
    pub fn read(&self, path: &str) -> Result<Trace, memgauge_input::Unreadable> {
        let lone = self.lone.lock().unwrap_or_else(PoisonError::into_inner).take();
        lone.map_or_else(|| memgauge_input::read(path.as_ref()), Ok)
    }
}
