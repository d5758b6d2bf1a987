//! Adds to a dry run's captures what the job needed when it was run again with no limit.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use memgauge_analysis::{DeviceReport, Run, measure_rerun};
use memgauge_input::Selection;
use memgauge_trace::Rerun;
use memgauge_trace::capture::{self, Amendment};

/// `unlimited` are the captures of the second run. Processes are matched by their ranks, so one
/// that shares its rank with another that has the same device is left as it is.
pub fn add_rerun(run: &Run, unlimited: Selection, has_other_guesses: bool) -> Result<()> {
    let measured = unlimited.load(&|_| {}, |trace| measure_rerun(&trace)).files;
    let is_wanted = |report: &DeviceReport| {
        report.simulated && (has_other_guesses || report.fatal_oom().is_some())
    };
    let mut whole_runs = BTreeMap::new();
    for device in run.named_devices().filter(|device| is_wanted(device.report)) {
        let of_rank = measured.iter().filter(|file| file.rank == device.file.rank);
        let mut reruns = of_rank
            .flat_map(|file| file.value.iter().map(move |rerun| (&file.path, rerun)))
            .filter(|(_, it)| it.device_index == device.report.device_index);
        if let (Some((source, rerun)), None) = (reruns.next(), reruns.next()) {
            let path = &device.file.path;
            let rerun = Rerun { has_other_guesses, ..rerun.clone() };
            amend(path, |capture| capture.add_rerun(&rerun))?;
            whole_runs.extend((rerun.is_complete && !has_other_guesses).then_some((path, source)));
        }
    }
    // `advise` replays its cures on the whole job.
    whole_runs.into_iter().try_for_each(|(path, source)| {
        amend(path, |capture| capture.add_unlimited_run(&std::fs::read(source)?))
    })
}

fn amend(path: &str, add: impl FnOnce(&mut Amendment) -> io::Result<()>) -> Result<()> {
    let open_and_add = || -> Result<()> {
        let header =
            capture::read_header(File::open(path)?)?.context("the capture has no header")?;
        Ok(add(&mut Amendment::open(path.as_ref(), &header.metadata)?)?)
    };
    open_and_add().with_context(|| format!("cannot add to {path}"))
}
