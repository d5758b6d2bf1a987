//! What is worked out once for a device.

use memgauge_trace::{Action, DeviceTrace, Series, Trace, stat};

use super::bands::{self, Band};
use super::levels::Levels;
use crate::Kind;
use crate::lives::Life;
use crate::meaning::{Meanings, Phase};
use crate::view::View;

pub struct Index {
    pub lives: Vec<Life>,
    /// For each life.
    pub kinds: Vec<Kind>,
    pub bands: Vec<[u8; 2]>,
    /// For each [`super::Stacking`], from the bottom up.
    pub legends: [Vec<Band>; 2],
    /// For each stretch.
    pub levels: Vec<Levels>,
    /// Each step's number and last moment.
    pub steps: Vec<(u64, u64)>,
    pub steps_inferred: bool,
    pub phases: Vec<(Phase, u64, u64)>,
    pub peak: u64,
    pub ooms: Vec<u64>,
    /// The times of the first and the last event, if they have any.
    pub clock: Option<(u64, u64)>,
    pub capacity: Option<u64>,
    pub kinds_inferred: bool,
}

impl Index {
    pub fn new(trace: &Trace, history: &DeviceTrace) -> Self {
        let mut meanings = Meanings::new(trace);
        let view = View::new(trace, history, &mut meanings);
        let kinds: Vec<_> = view.lives.iter().map(|it| view.kind(it, &mut meanings)).collect();
        let peak = view.scan.highest.0.ordinal(history);
        let (bands, legends) = bands::assign(trace, &view.lives, &kinds, peak);

        // Those of a capture go on where its events are gone.
        let marked = trace.steps.series(Some(history.device), stat::EVENTS);
        let all = |it: &Series| it.steps.iter().copied().zip(it.values.iter().copied()).collect();
        let steps = marked
            .filter(|_| trace.capture().is_some())
            .map_or_else(|| view.marks.ends.clone(), all);
        let ooms = history.stretches.iter().flat_map(|stretch| {
            let rows = (1..).zip(stretch.events.actions()).filter(|it| *it.1 == Action::Oom);
            rows.map(|(count, _)| stretch.first_ordinal.saturating_add(count))
        });
        let mut times = history.stretches.iter().flat_map(|it| it.events.times_us()).copied();
        let clock = times.next().zip(times.next_back()).filter(|it| 0 < it.0 && it.0 < it.1);
        Self {
            levels: Levels::of(history, &view.lives, &bands),
            steps,
            steps_inferred: view.marks.inferred,
            ooms: ooms.collect(),
            capacity: view.capacity(),
            kinds_inferred: view.infers_kinds(),
            lives: view.lives,
            phases: view.runs.all,
            kinds,
            bands,
            legends,
            peak,
            clock,
        }
    }

    /// The step that `moment` is in. After the last finished one, it is the next.
    pub fn step(&self, moment: u64) -> Option<u64> {
        let after = self.steps.last()?.0.saturating_add(1);
        Some(
            self.steps.get(self.steps.partition_point(|it| it.1 < moment)).map_or(after, |it| it.0),
        )
    }
}
