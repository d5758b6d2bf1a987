//! Looks at a job's captures while it runs: for a dry run's progress, and for a leak in a real job.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use memgauge_api::{Live, Selection, text};
use memgauge_launch::{Ended, Launch};

use crate::print_to_stderr;

/// The time between two looks at the captures. A log needs fewer lines than a terminal.
const TERMINAL_PAUSE: Duration = Duration::from_secs(1);
const LOG_PAUSE: Duration = Duration::from_secs(3);

/// Looking takes at most one part in this many of one core from a dry run, and from a real job.
const SHARE_OF_A_DRY_RUN: u32 = 20;
const SHARE_OF_A_JOB: u32 = 200;

/// Runs the job, and says whenever it has finished a step or its peak has grown.
pub fn run_with_progress(launch: Launch) -> Result<Ended> {
    let least = if std::io::stderr().is_terminal() { TERMINAL_PAUSE } else { LOG_PAUSE };
    let mut shown = None;
    run_and_look(launch, least, SHARE_OF_A_DRY_RUN, move |captures| {
        let now = memgauge_api::progress(captures);
        if let Some(line) = now.as_ref().filter(|_| now != shown) {
            print_to_stderr(&format!("memgauge: {line}"));
            shown = now;
        }
        true
    })
}

/// Runs the job, and warns once if a leak is going to fill a device or the host.
pub fn run_with_warning(launch: Launch) -> Result<Ended> {
    let (mut live, mut turn) = (Live::default(), 0);
    run_and_look(launch, LOG_PAUSE, SHARE_OF_A_JOB, move |captures| {
        live.refresh(&captures);
        turn += 1;
        let Some(finding) = live.find_filling_leak(turn) else { return true };
        let rank = if live.ranks().len() > 1 {
            format!("on rank {}, ", finding.rank)
        } else {
            String::new()
        };
        print_to_stderr(&format!("memgauge: warning: {rank}{}", text::clean(&finding.message)));
        false
    })
}

/// Calls `look` now and then while the job runs, until it returns false.
fn run_and_look(
    launch: Launch,
    least: Duration,
    share: u32,
    mut look: impl FnMut(Selection) -> bool + Send + 'static,
) -> Result<Ended> {
    let (folder, id) = (launch.capture_folder().to_owned(), launch.id().to_owned());
    let (is_running, ended) = mpsc::channel::<()>();
    // The thread is not waited for, so neither a disk that hangs nor a fault in it affects the job.
    _ = std::thread::Builder::new().spawn(move || {
        let mut pause = least;
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let start = Instant::now();
            if !look(Selection::of_launch(Path::new(&folder), &id)) {
                break;
            }
            pause = least.max(share * start.elapsed());
        }
    });
    let result = launch.run();
    drop(is_running);
    result
}
