//! Measures a dry run that was repeated with no limit on its memory.

use memgauge_trace::{Rerun, Trace};

use crate::cures::allocator_settings;
use crate::index::device::{ProcessIndex, StackIndex};

/// What each simulated device of a trace needed.
pub fn measure_rerun(trace: &Trace) -> Vec<Rerun> {
    let stacks = StackIndex::new(trace, false);
    let is_complete = trace.is_complete();
    let devices = ProcessIndex::new(&stacks).devices;
    let simulated = devices.iter().filter(|index| index.history.simulated);
    simulated.filter_map(|index| allocator_settings::measure_rerun(index, is_complete)).collect()
}
