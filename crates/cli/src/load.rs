//! Reads files, with a bar on standard error if that is a terminal and the read is long.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use memgauge_api::{Files, Progress, Run, Selection};

/// A read that is over sooner shows no bar.
const QUIET: Duration = Duration::from_millis(400);

pub fn with_progress(selection: Selection) -> Run {
    with_bar(selection, memgauge_api::summarise)
}

pub fn files_with_progress(files: &Files) -> Run {
    with_bar(files.selection(), |selection, progress| files.summarise(selection, progress))
}

pub fn with_bar(selection: Selection, read: impl FnOnce(Selection, Progress<'_>) -> Run) -> Run {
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
    let run = read(selection, &progress);
    bar.finish_and_clear();
    run
}
