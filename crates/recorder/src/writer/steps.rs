//! What is recorded besides events: steps, their statistics, labels and runs of the collector.

use memgauge_trace::capture::{Record, StepRecord};
use memgauge_trace::{Device, GcPause, Role, Usage, stat};

use super::Writer;

/// Shorter pauses outlive their stretch only as part of their step's total.
const LONG_PAUSE_US: u64 = 1000;

/// A named figure of a step, for a device or for the process.
pub type Stat = (Option<Device>, &'static str, u64);

/// What the writer itself knows of a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepCounts {
    /// Each device's own peak during the step.
    pub peaks: Vec<(Device, Usage)>,
    /// Time in Python's collector.
    pub gc_pause_us: u64,
}

impl Writer {
    /// Records the end of a step, with each device's figures for it and whatever `more` adds.
    pub fn step(&mut self, step: StepRecord, more: impl FnOnce(&StepCounts) -> Vec<Stat>) {
        self.flush();
        self.open_from(true);
        let first = step.number == 1;
        let in_step = std::mem::take(&mut self.gc_us.0);
        let counts = StepCounts {
            peaks: self.devices.iter_mut().map(|it| (it.now.device, it.end_step(first))).collect(),
            gc_pause_us: if first { self.gc_us.1 } else { in_step },
        };
        let mut stats = more(&counts);
        for (tracked, &(device, peak)) in self.devices.iter().zip(&counts.peaks) {
            let figures = [
                (stat::EVENTS, tracked.now.totals.events),
                (stat::REQUESTED, tracked.now.usage.requested),
                (stat::PEAK_REQUESTED, peak.requested),
                (stat::RESERVED, tracked.now.usage.reserved),
                (stat::PEAK_RESERVED, peak.reserved),
            ];
            let wanted = &figures[..if device.caches() { 5 } else { 3 }];
            stats.extend(wanted.iter().map(|&(name, value)| (Some(device), name, value)));
        }
        stats.push((None, stat::GC_PAUSE_US, counts.gc_pause_us));
        for (device, name, value) in stats {
            self.log.write_lasting(Record::Stat(device, name, value));
        }
        self.log.write_lasting(Record::Step(step));
        if let Some(disk) = self.log.disk() {
            disk.step_ended();
        }
        // Ending a little early keeps steps whole.
        self.rotate_past(self.log.stretch_budget() / 4 * 3);
    }

    /// Records that Python's collector causes the device's next event, which is a free.
    pub fn collected(&mut self, device: Device, cycle: u8) {
        if self.knows(device) {
            self.flush();
            self.log.write(Record::Collected(device, cycle));
        }
    }

    /// Records what the block at `address` is, if there is one.
    pub fn label(&mut self, device: Device, address: u64, role: Role, text: &str) {
        self.flush();
        let slot = self.slot(device);
        if slot.is_some_and(|slot| self.devices[slot].state().blocks.contains_key(&address)) {
            self.log.write(Record::Label(device, address, role, text));
        }
    }

    /// Records a run of Python's collector.
    pub fn gc_pause(&mut self, pause: GcPause) {
        if self.log.is_idle() {
            return;
        }
        self.flush();
        self.gc_us = (self.gc_us.0 + pause.duration_us, self.gc_us.1 + pause.duration_us);
        if pause.duration_us >= LONG_PAUSE_US {
            self.log.write_lasting(Record::GcPause(pause));
        } else {
            self.log.write(Record::GcPause(pause));
        }
        self.rotate_past(self.log.stretch_budget());
    }
}
