//! Reads the files that a command is given.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use memgauge_analysis::{Run, Summary, Unreadable};
use memgauge_input::Selection;

/// A read that is over sooner shows no bar.
const QUIET: Duration = Duration::from_millis(400);

/// Reads and analyses the files. `progress` hears of bytes as they are read.
pub fn summarise(selection: Selection, progress: &(dyn Fn(u64) + Sync)) -> Run {
    let loaded = selection.load(progress, |trace| Summary::of(&trace));
    let mut run = Run::default();
    for file in loaded.files {
        run.add(file.path.display().to_string(), file.rank, file.rank_is_known, file.value);
    }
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
    let (start, bar) = (Instant::now(), ProgressBar::hidden());
    bar.set_length(selection.total_bytes());
    let shown = std::sync::Once::new();
    let run = summarise(selection, &|bytes| {
        if start.elapsed() > QUIET {
            shown.call_once(|| {
                let style =
                    ProgressStyle::with_template("reading {bar:40} {bytes} of {total_bytes}");
                bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
            });
        }
        bar.inc(bytes);
    });
    bar.finish_and_clear();
    run
}
