//! What `memgauge dry-run` does beyond `run`: it runs a job again if it must.

use std::time::Instant;

use memgauge_api::{Run, Selection, text};
use memgauge_launch::{Exit, Guessing, Options, Python};

use crate::print_to_stderr;

/// Runs the job again where its verdict needs that, and adds the results to its captures. Returns
/// whether it did. `start` is when the first run began. `cut_by` is set if the user ends such a run.
pub fn complete(
    options: &Options,
    python: &Python,
    run: &Run,
    start: Instant,
    cut_by: &mut Option<Exit>,
) -> bool {
    let ran_out = run.devices().any(|device| device.simulated && device.fatal_oom().is_some());
    let other = if ran_out { Guessing::Less } else { Guessing::More };
    let reruns = [
        (
            ran_out,
            Guessing::Usual,
            "does not fit, so it runs again with no limit, to see what it needs",
        ),
        (run.needs_other_guesses(), other, "read guessed values, so it runs again with others"),
    ];
    let (took, mut has_run) = (start.elapsed(), false);
    for (_, guessing, why) in reruns.into_iter().filter(|(is_needed, ..)| *is_needed) {
        print_to_stderr(&format!("memgauge: the job {why}"));
        let rerun = memgauge_launch::rerun_without_limit(options, python, guessing, took, start);
        let added = rerun.and_then(|rerun| {
            let captures = Selection::of_launch(rerun.folder.path(), &rerun.id);
            // Only the lower bound of what the job needs is of use from a run that was cut short.
            if guessing == Guessing::Usual || rerun.cut_by.is_none() {
                memgauge_api::add_rerun(run, captures, guessing != Guessing::Usual)?;
            }
            Ok(rerun.cut_by)
        });
        has_run = true;
        match added {
            Ok(None) => {}
            Ok(cut) => {
                print_to_stderr("memgauge: that run was cut short, by Ctrl-C or --max-time");
                *cut_by = cut;
                break;
            }
            Err(error) => print_to_stderr(&text::error(&format!("that run failed: {error:#}"))),
        }
    }
    has_run
}
