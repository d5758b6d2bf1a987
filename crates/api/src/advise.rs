//! Works out what would lower a run's peak.

use anyhow::{Context, Result, ensure};
use memgauge_analysis::{Cures, DeviceReport, Run};
use memgauge_trace::Trace;

/// Advises on the device that the report leads with. A run keeps no events, so its file is read again.
pub fn advise(run: &Run, capacity: Option<u64>) -> Result<Cures> {
    const NO_MEMORY: &str = "no memory was recorded, so there is nothing to lower";
    ensure!(
        capacity.is_none_or(|bytes| bytes >= 1 << 10),
        "the capacity needs a unit, as in 24GiB"
    );
    let lead = run.lead().context(NO_MEMORY)?;
    let trace = memgauge_input::read(lead.file.path.as_ref())?;
    let cures = advise_on(&trace, lead.report, capacity).context(NO_MEMORY)?;
    Ok(Cures { unreadable: run.unreadable.clone(), ..cures })
}

/// Advises on one device of a trace that is open already.
pub fn advise_on(trace: &Trace, device: &DeviceReport, capacity: Option<u64>) -> Option<Cures> {
    let cures =
        memgauge_analysis::advise(trace, device.device, capacity, device.fatal_oom().is_some())?;
    Some(Cures { rank: device.rank, ..cures })
}
