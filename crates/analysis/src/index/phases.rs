//! When the forward pass, the backward pass, the optimizer and inference ran.

use memgauge_trace::{Contexts, LayerId};

use super::calls::Calls;
use super::cursor::Cursor;
use super::lifetimes::Lifetime;
use super::stack_roles::{Phase, StackRoles};

/// The phase in which a block was allocated. A capture knows more about that than the stack tells.
#[inline]
pub fn phase_of(
    block: &Lifetime,
    roles: &StackRoles<'_>,
    contexts: &Contexts,
    calls: &Calls<'_>,
) -> Phase {
    let (role, context) = (roles.of(block.stack), contexts.get(block.details.context));
    let is_in_module = context.layer != LayerId::default();
    let is_forward = match role.phase {
        Phase::Other => (is_in_module || context.builds_graph) && !role.builds_model,
        phase => phase == Phase::Forward,
    };
    if !is_forward {
        return role.phase;
    }
    // Outside a module, an operator that builds a graph of its own may well be the start of training.
    let is_inference = calls.at(block.from).is_some_and(|(call, is_inference)| {
        is_inference && (is_in_module || !context.builds_graph || call.flags.uses_autograd())
    });
    if is_inference && !role.is_checkpointed { Phase::Inference } else { Phase::Forward }
}

/// Consecutive allocations in one phase.
#[derive(Debug, Clone, Copy)]
pub struct PhaseSpan {
    pub phase: Phase,
    /// The moment of the first allocation.
    pub first: u64,
    /// The moment of the last allocation.
    pub last: u64,
}

#[derive(Debug, Default)]
pub struct PhaseSpans {
    /// The spans in the order in which they happened.
    pub all: Vec<PhaseSpan>,
    by_phase: [Vec<PhaseSpan>; Phase::COUNT],
    cursors: [Cursor; Phase::COUNT],
}

impl PhaseSpans {
    pub fn of(lifetimes: &[Lifetime], phase_of: impl Fn(&Lifetime) -> Phase) -> Self {
        let mut spans = Self::default();
        for block in lifetimes.iter().filter(|block| !block.inherited) {
            match (phase_of(block), spans.all.last_mut()) {
                (Phase::Data | Phase::Other, _) => {}
                (phase, Some(span)) if span.phase == phase => span.last = block.from,
                (phase, _) => {
                    spans.all.push(PhaseSpan { phase, first: block.from, last: block.from });
                }
            }
        }
        spans.all.iter().for_each(|span| spans.by_phase[span.phase as usize].push(*span));
        spans
    }

    /// The first span of `phase` that is not over by `moment`.
    pub fn next(&self, phase: Phase, moment: u64) -> Option<PhaseSpan> {
        let spans = &self.by_phase[phase as usize];
        spans
            .get(self.cursors[phase as usize].partition_point(spans, |span| span.last < moment))
            .copied()
    }
}
