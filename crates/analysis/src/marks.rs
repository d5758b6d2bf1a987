//! Where a device's steps and phases begin and end, found from its events if nothing marks them.

use foldhash::HashMap;
use memgauge_trace::{DeviceTrace, StackId, Steps, stat};

use crate::lives::Life;
use crate::meaning::{Meanings, Phase};

/// Runs of allocations in one phase, each from its first moment to its last.
#[derive(Debug, Default)]
pub struct Runs {
    pub all: Vec<(Phase, u64, u64)>,
    by_phase: [Vec<(u64, u64)>; 5],
}

impl Runs {
    pub fn of(lives: &[Life], meanings: &mut Meanings<'_>) -> Self {
        let mut runs = Self::default();
        for life in lives.iter().filter(|it| !it.inherited) {
            match (meanings.of(life.stack).phase, runs.all.last_mut()) {
                (Phase::Data | Phase::Other, _) => {}
                (phase, Some(run)) if run.0 == phase => run.2 = life.from,
                (phase, _) => runs.all.push((phase, life.from, life.from)),
            }
        }
        runs.all.iter().for_each(|run| runs.by_phase[run.0 as usize].push((run.1, run.2)));
        runs
    }

    /// The first and the last moment of the first run of `phase` that is not over by `moment`.
    pub fn next(&self, phase: Phase, moment: u64) -> Option<(u64, u64)> {
        let runs = &self.by_phase[phase as usize];
        runs.get(runs.partition_point(|run| run.1 < moment)).copied()
    }

    /// The end of each run of `phase` that a forward pass follows, or nothing does. It lies just
    /// before the next allocation, by when the run's temporaries are gone.
    fn ends_of(&self, phase: Phase, lives: &[Life], events: u64) -> Vec<u64> {
        let ends_a_step = |&at: &usize| {
            self.all[at].0 == phase && self.all.get(at + 1).is_none_or(|it| it.0 == Phase::Forward)
        };
        let mut wait = 0;
        let end = |at: usize| {
            let last = self.all[at].2;
            let next = lives.get(lives.partition_point(|it| it.from <= last));
            // After the last one the job may free all that it has.
            wait = next.map_or(wait, |it| it.from.saturating_sub(last + 1));
            last.saturating_add(wait).min(events)
        };
        (0..self.all.len()).filter(ends_a_step).map(end).collect()
    }
}

/// The ends of the steps whose events are at hand.
#[derive(Debug, Default)]
pub struct Marks {
    /// Each one's number and its last moment, ascending.
    pub ends: Vec<(u64, u64)>,
    pub inferred: bool,
}

impl Marks {
    pub fn of(
        history: &DeviceTrace,
        steps: &Steps,
        lives: &[Life],
        runs: &Runs,
        infer: Option<&mut Meanings<'_>>,
    ) -> Self {
        let is_kept = |&(_, moment): &(u64, u64)| {
            let after = history.stretches.partition_point(|it| it.first_ordinal <= moment);
            after > 0 && moment <= history.stretches[after - 1].end_ordinal()
        };
        let series = steps.series(Some(history.device), stat::EVENTS);
        let marked =
            series.iter().flat_map(|it| it.steps.iter().copied().zip(it.values.iter().copied()));
        let mut ends: Vec<_> = marked.filter(is_kept).collect();
        // A ring buffer drops events and keeps their annotations.
        ends.retain(|it| it.1 > 0);
        let Some(meanings) = infer.filter(|_| ends.len() < 2) else {
            return Self { ends, inferred: false };
        };
        let events = history.event_count();
        // A fused optimizer allocates nothing.
        let by_phase =
            [Phase::Optimizer, Phase::Backward].map(|phase| runs.ends_of(phase, lives, events));
        let found = by_phase.into_iter().find(|it| it.len() >= 2 && is_even(it));
        match found.or_else(|| by_period(lives, events, meanings)) {
            Some(found) => Self { ends: (1..).zip(found).collect(), inferred: true },
            None => Self { ends, inferred: false },
        }
    }

    /// How many steps had ended before `moment`.
    pub fn before(&self, moment: u64) -> usize {
        self.ends.partition_point(|end| end.1 < moment)
    }

    /// How many ends of steps a block lived through.
    pub fn survived(&self, life: &Life) -> usize {
        self.before(life.until).saturating_sub(self.before(life.from))
    }
}

/// Whether most gaps are near the usual one. The layers of a model come in bursts instead.
fn is_even(moments: &[u64]) -> bool {
    let mut gaps: Vec<_> = moments.windows(2).map(|it| it[1].saturating_sub(it[0])).collect();
    gaps.sort_unstable();
    let usual = gaps.get(gaps.len() / 2).copied().unwrap_or(0);
    let near = gaps.iter().filter(|&&gap| gap >= usual / 2 && gap <= usual.saturating_mul(2));
    crate::total(near.copied()) >= crate::total(gaps.iter().copied()) / 4 * 3
}

/// The moments before the rarest allocation that comes round evenly, through most of the history.
fn by_period(lives: &[Life], events: u64, meanings: &mut Meanings<'_>) -> Option<Vec<u64>> {
    let mut moments = HashMap::<(StackId, u64), Vec<u64>>::default();
    for life in lives.iter().filter(|it| !it.inherited) {
        let size = if life.stack == StackId::EMPTY { life.size } else { 0 };
        moments.entry((life.stack, size)).or_default().push(life.from.saturating_sub(1));
    }
    let mut periodic: Vec<_> = moments.into_iter().collect();
    periodic.retain(|(_, it)| {
        it.len() >= 4 && it[it.len() - 1].saturating_sub(it[0]) >= events / 2 && is_even(it)
    });
    let ((stack, _), moments) = periodic.into_iter().min_by_key(|(_, it)| (it.len(), it[0]))?;

    // The layers of a model come round too, as it is built and within one pass in either direction.
    let anchor = meanings.of(stack).clone();
    let mut period = lives.iter().filter(|it| (moments[1]..moments[2]).contains(&it.from));
    let leaves_the_pass = match anchor.phase {
        Phase::Backward => period.any(|it| meanings.of(it.stack).phase != Phase::Backward),
        _ => anchor.root.is_none() || period.any(|it| meanings.of(it.stack).root != anchor.root),
    };
    // The first of them begins the first step.
    (leaves_the_pass && !anchor.builds).then(|| moments[1..].to_vec())
}
