//! Where a device's steps end. If nothing marks them, they are inferred from the allocations.

use foldhash::HashMap;
use memgauge_trace::{DeviceTrace, StackId, Trace, stat};

use super::calls::Calls;
use super::cursor::Cursor;
use super::lifetimes::Lifetime;
use super::phases::PhaseSpans;
use super::stack_roles::{Phase, StackRoles};
use super::total;

/// The end of one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepEnd {
    /// The step's number, counted from 1.
    pub number: u64,
    /// The step's last moment.
    pub moment: u64,
}

/// The ends of the steps whose events the trace still has.
#[derive(Debug, Default)]
pub struct StepBounds {
    /// In ascending order.
    pub ends: Vec<StepEnd>,
    /// Whether the ends were inferred, because the trace does not mark them.
    pub inferred: bool,
    /// Whether the job has no steps, so that these are the iterations of its longest loop.
    pub are_iterations: bool,
    cursor: Cursor,
}

/// The ends of all steps that the trace marks, including those whose events were dropped.
pub fn marked_ends(trace: &Trace, history: &DeviceTrace) -> Option<Vec<StepEnd>> {
    let series = trace.steps.series(Some(history.device), stat::EVENTS)?;
    let pairs = series.steps.iter().zip(&series.values);
    Some(pairs.map(|(&number, &moment)| StepEnd { number, moment }).collect())
}

impl StepBounds {
    pub fn of(
        trace: &Trace,
        history: &DeviceTrace,
        lifetimes: &[Lifetime],
        phases: &PhaseSpans,
        roles: &StackRoles<'_>,
        calls: &Calls<'_>,
    ) -> Self {
        let mut ends = marked_ends(trace, history).unwrap_or_default();
        ends.retain(|end| {
            let after = history.stretches.partition_point(|it| it.first_ordinal <= end.moment);
            let is_kept = after > 0 && end.moment <= history.stretches[after - 1].end_ordinal();
            // PyTorch's ring buffer drops old events but keeps their annotations, at moment 0.
            is_kept && end.moment > 0
        });
        let counts_steps = trace.capture().is_some() && trace.steps.count() > 0;
        if counts_steps || ends.len() >= 2 {
            return Self { ends, ..Self::default() };
        }
        let events = history.event_count();
        // A fused optimizer allocates nothing, so the backward pass is the second choice.
        let by_phase = [Phase::Optimizer, Phase::Backward]
            .map(|phase| ends_of_phase(phases, phase, lifetimes, events));
        let by_phase = by_phase.into_iter().find(|ends| ends.len() >= 2 && is_evenly_spaced(ends));
        // The first iteration's start ends none.
        let by_loop = calls.loops().into_iter().next().map(|found| found.starts[1..].to_vec());
        let by_loop = by_loop.filter(|ends| by_phase.is_none() && ends.len() >= 2);
        // A loop that builds graphs and dies before any backward pass is not known to be inference.
        let trains =
            [Phase::Backward, Phase::Optimizer].map(|phase| phases.next(phase, 0).is_some());
        let are_iterations = by_loop.is_some() || (calls.has_repeats() && trains == [false; 2]);
        // A job that runs a backward pass runs one in each step. What repeats between two of them is
        // something else, such as an optimizer's loop over the weights.
        let has_backward = |ends: &[u64]| {
            phases.next(Phase::Backward, ends[0]).is_some_and(|span| span.first <= ends[1])
        };
        let by_period = || {
            let ends = ends_by_period(lifetimes, events, roles)?;
            let with_backward = ends.windows(2).filter(|pair| has_backward(pair)).count();
            (!trains[0] || with_backward >= ends.len() / 2).then_some(ends)
        };
        match by_phase.or(by_loop).or_else(by_period) {
            Some(moments) => {
                let ends = (1..).zip(moments).map(|(number, moment)| StepEnd { number, moment });
                Self { ends: ends.collect(), inferred: true, are_iterations, ..Self::default() }
            }
            None => Self { ends, ..Self::default() },
        }
    }

    /// How many steps had ended before `moment`.
    pub fn before(&self, moment: u64) -> usize {
        self.cursor.partition_point(&self.ends, |end| end.moment < moment)
    }

    /// How many ends of steps a block lived through.
    pub fn survived(&self, block: &Lifetime) -> usize {
        self.before(block.until).saturating_sub(self.before(block.from))
    }
}

/// The end of each span of `phase` that is followed by a forward pass, or by nothing. The end is put
/// just before the next allocation, because the span's temporaries have been freed by then.
fn ends_of_phase(
    spans: &PhaseSpans,
    phase: Phase,
    lifetimes: &[Lifetime],
    events: u64,
) -> Vec<u64> {
    let ends_a_step = |&row: &usize| {
        spans.all[row].phase == phase
            && spans
                .all
                .get(row + 1)
                .is_none_or(|next| matches!(next.phase, Phase::Forward | Phase::Inference))
    };
    let mut frees = 0;
    let end = |row: usize| {
        let last = spans.all[row].last;
        let next = lifetimes.get(lifetimes.partition_point(|block| block.from <= last));
        // After its last step a job may free everything, so that step gets the previous one's count.
        frees = next.map_or(frees, |block| block.from.saturating_sub(last + 1));
        last.saturating_add(frees).min(events)
    };
    (0..spans.all.len()).filter(ends_a_step).map(end).collect()
}

/// Whether most gaps between the moments are near the median gap. That holds for steps, but not for
/// the layers of a model, which come in bursts.
fn is_evenly_spaced(moments: &[u64]) -> bool {
    let mut gaps: Vec<_> = moments.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    gaps.sort_unstable();
    let median = gaps.get(gaps.len() / 2).copied().unwrap_or(0);
    let near = gaps.iter().filter(|&&gap| gap >= median / 2 && gap <= median.saturating_mul(2));
    total(near.copied()) >= total(gaps.iter().copied()) / 4 * 3
}

/// Finds the rarest allocation that repeats evenly through most of the history, and takes each
/// repetition as the start of a step.
fn ends_by_period(lifetimes: &[Lifetime], events: u64, roles: &StackRoles<'_>) -> Option<Vec<u64>> {
    let mut moments = HashMap::<(StackId, u64), Vec<u64>>::default();
    for block in lifetimes.iter().filter(|block| !block.inherited) {
        let size = if block.stack == StackId::EMPTY { block.size } else { 0 };
        moments.entry((block.stack, size)).or_default().push(block.from.saturating_sub(1));
    }
    let periodic = moments.into_iter().filter(|(_, moments)| {
        moments.len() >= 4
            && moments[moments.len() - 1].saturating_sub(moments[0]) >= events / 2
            && is_evenly_spaced(moments)
    });
    let ((stack, _), moments) = periodic.min_by_key(|(_, moments)| (moments.len(), moments[0]))?;

    // The layers of a model repeat too: while it is built, and within one forward or backward pass.
    let anchor = roles.of(stack);
    let one_period = lifetimes.iter().filter(|it| (moments[1]..moments[2]).contains(&it.from));
    let mut others = one_period.map(|block| roles.of(block.stack));
    let leaves_the_pass = match anchor.phase {
        Phase::Backward => others.any(|role| role.phase != Phase::Backward),
        _ => {
            anchor.outermost_forward.is_none()
                || others.any(|role| role.outermost_forward != anchor.outermost_forward)
        }
    };
    // The first repetition starts the first step, and so ends none.
    (leaves_the_pass && !anchor.builds_model).then(|| moments[1..].to_vec())
}
