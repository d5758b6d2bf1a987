//! Compares the files that a job of `doctor --hardware` has left.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use memgauge_analysis::{DeviceReport, JobCheck, Outcome, Peaks};
use memgauge_input::Selection;

use crate::summarise;

/// Compares each rank's capture in `captures` with its snapshot in `snapshots`, and notes the peaks.
pub fn check_recording(check: &mut JobCheck, captures: &Path, snapshots: &Path) -> Result<()> {
    let real = first_gpu(captures)?;
    check.real = Some(Peaks::of(&real));
    let [captures, snapshots] =
        [captures, snapshots].map(|path| Selection::of(&[path]).load(&|_| {}, |trace| trace).files);
    ensure!(!snapshots.is_empty(), "PyTorch wrote no snapshot");
    for snapshot in snapshots {
        let of_rank = captures.iter().filter(|capture| capture.rank == snapshot.rank);
        // A launcher has a capture too, but has no GPU in it.
        match of_rank.max_by_key(|it| it.value.devices.len()) {
            Some(capture) => check.compare_events(&capture.value, &snapshot.value),
            // On the simulated GPU, one rank plays all that are like it.
            None => ensure!(real.simulated, "rank {} has no capture", snapshot.rank),
        }
    }
    Ok(())
}

/// Compares the dry run in `captures` with the real one.
pub fn check_dry_run(check: &mut JobCheck, captures: &Path) -> Result<()> {
    first_gpu(captures).map(|device| check.compare_peaks(&device))
}

fn first_gpu(captures: &Path) -> Result<DeviceReport> {
    let run = summarise(Selection::of(&[captures]), &|_| {});
    ensure!(run.end.outcome == Outcome::Finished, "it did not finish");
    run.devices().find(|device| device.is_accelerator()).cloned().context("it used no GPU")
}
