//! One device of a trace, with what every analysis of it needs.

use foldhash::HashMap;
use memgauge_trace::{DeviceTrace, Label, Trace, fact};

use crate::kinds::Known;
use crate::lives::{self, Life};
use crate::marks::{Marks, Runs};
use crate::meaning::Meanings;
use crate::scan::{Scan, scan};

pub struct View<'a> {
    pub trace: &'a Trace,
    pub history: &'a DeviceTrace,
    pub scan: Scan,
    pub lives: Vec<Life>,
    pub runs: Runs,
    pub marks: Marks,
    /// Each label, with the block that it is of.
    pub labels: Vec<(&'a Label, Life)>,
    pub known: Known<'a>,
}

impl<'a> View<'a> {
    pub fn new(trace: &'a Trace, history: &'a DeviceTrace, meanings: &mut Meanings<'_>) -> Self {
        let lives = lives::of(history);
        let runs = Runs::of(&lives, meanings);
        let infer = trace.capture().is_none() || trace.steps.count() == 0;
        let marks =
            Marks::of(history, &trace.steps, &lives, &runs, infer.then_some(&mut *meanings));
        let labels = labelled(&history.labels, &lives);
        let known = Known::of(&labels, &lives, &runs, meanings);
        Self {
            trace,
            history,
            scan: scan(history, &trace.steps),
            lives,
            runs,
            marks,
            labels,
            known,
        }
    }

    /// The latest value of one of the device's statistics.
    pub fn latest(&self, stat: &str) -> Option<u64> {
        self.trace.steps.series(Some(self.history.device), stat)?.values.last().copied()
    }

    pub fn capacity(&self) -> Option<u64> {
        self.trace.fact(Some(self.history.device), fact::CAPACITY)?.parse().ok()
    }

    /// What a simulated device set aside for CUDA itself.
    pub fn overhead(&self) -> Option<u64> {
        self.trace.fact(None, fact::OVERHEAD)?.parse().ok()
    }
}

fn labelled<'a>(labels: &'a [Label], lives: &[Life]) -> Vec<(&'a Label, Life)> {
    let mut at: HashMap<_, Vec<Life>> = labels.iter().map(|it| (it.address, Vec::new())).collect();
    for life in lives.iter().take_while(|_| !labels.is_empty()) {
        if let Some(found) = at.get_mut(&life.address) {
            found.push(*life);
        }
    }
    let find = |label: &'a Label| {
        let lives = &at[&label.address];
        let latest = lives[..lives.partition_point(|it| it.from <= label.ordinal)].last()?;
        latest.is_live(label.ordinal).then_some((label, *latest))
    };
    labels.iter().filter_map(find).collect()
}
