//! What each live block is for. A capture labels some blocks from the job's own objects. The rest
//! are inferred from their stacks and lifetimes.

use serde::Serialize;

use super::device::DeviceIndex;
use super::labels::LabelledKinds;
use super::lifetimes::{Lifetime, NEVER};
use super::phases::PhaseSpans;
use super::stack_roles::Phase;

/// The update of one weight takes a dozen operators or so, each with three events. A block that lives
/// ten times as long is not one of its temporaries.
const MAX_EVENTS_OF_AN_UPDATE: u64 = 360;

/// What memory is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The model's weights.
    Parameters,
    /// The gradients of the weights.
    Gradients,
    /// What optimizers keep from step to step.
    OptimizerState,
    /// What the forward pass keeps for the backward pass.
    Activations,
    /// Memory that is freed within the phase that allocated it.
    Temporaries,
    /// Buckets and buffers of `torch.distributed`.
    Communication,
    /// Anything else that lives long, such as buffers, workspaces and data.
    Other,
    /// Memory from before the recording, about which nothing is known.
    BeforeRecording,
}

impl Kind {
    /// Whether the memory goes with the size of the model, and not with that of the batch.
    pub fn is_model_state(self) -> bool {
        matches!(
            self,
            Self::Parameters | Self::Gradients | Self::OptimizerState | Self::Communication
        )
    }

    /// The kind's name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer_state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Communication => "communication",
            Self::Other => "other",
            Self::BeforeRecording => "before_recording",
        }
    }
}

impl DeviceIndex<'_> {
    /// Whether the trace has no labels, so that all kinds are inferred.
    pub fn infers_kinds(&self) -> bool {
        !self.labelled_kinds.has_labels
    }

    pub fn is_size_of_a_weight(&self, bytes: u64) -> bool {
        self.labelled_kinds.weight_sizes.contains(&bytes)
    }

    /// Whether a library such as FSDP or DeepSpeed shards the model's state.
    pub fn is_sharded(&self) -> bool {
        self.trace.stacks.all_frames().any(super::sharding::shards_gradients)
    }

    pub fn kind(&self, block: &Lifetime) -> Kind {
        self.labelled_kinds.get(block).map_or_else(|| self.infer_kind(block), |label| label.kind)
    }

    fn infer_kind(&self, block: &Lifetime) -> Kind {
        let LabelledKinds { has_labels, weight_sizes, .. } = &self.labelled_kinds;
        let (role, survived) = (self.roles.of(block.stack), self.steps.survived(block));
        if let Some(kind) = role.sharded_kind {
            return kind;
        }
        let context = self.trace.contexts.get(block.details.context);
        let forward = self.roles.of(context.forward_stack);
        let is_never_freed = block.until == NEVER;
        let has_a_weights_size = weight_sizes.contains(&block.size);
        // Where a capture has labels, they cover all parameters, and the state of torch's optimizers.
        let unless_labelled = |kind| if *has_labels { Kind::Other } else { kind };
        let precedes_forward = || {
            let first = [Phase::Forward, Phase::Inference].map(|phase| self.phases.next(phase, 0));
            first.iter().flatten().all(|span| block.from < span.first)
        };
        // If no backward pass follows, the history may have ended before there was one.
        let reaches_backward = || {
            let backward = self.phases.next(Phase::Backward, block.from);
            backward.map_or(is_never_freed, |span| span.first <= block.released)
        };
        match self.phase(block) {
            _ if block.has_unknown_origin() => Kind::BeforeRecording,
            _ if role.communicates => Kind::Communication,
            _ if role.builds_model && (is_never_freed || survived > 0) => {
                unless_labelled(Kind::Parameters)
            }
            // These weights were replaced before the first step, as by a move or by sharding.
            _ if role.creates_weights => Kind::Parameters,
            _ if role.recomputes => Kind::Activations,
            _ if forward.splits_flat_parameter => Kind::Gradients,
            Phase::Optimizer if survived > 0 || role.creates_optimizer_state => {
                unless_labelled(Kind::OptimizerState)
            }
            Phase::Other if has_a_weights_size && self.lasts_from_update_to_update(block) => {
                Kind::OptimizerState
            }
            // An optimizer that needs no gradients has no backward pass to be recognised by.
            Phase::Other
                if has_a_weights_size
                    && role.is_named_like_an_optimizer
                    && Self::outlives_an_update(block) =>
            {
                Kind::OptimizerState
            }
            Phase::Backward
                if !has_labels && has_a_weights_size && outlives_backward(block, &self.phases) =>
            {
                Kind::Gradients
            }
            // With no step and no backward pass, nothing has had the chance to free a graph.
            Phase::Forward if self.steps.are_iterations && context.builds_graph => {
                Kind::Activations
            }
            _ if survived >= 2 => Kind::Other,
            // A failure has cut the forward pass short, so no backward pass used what it saved.
            Phase::Forward if context.builds_graph && self.is_live_at_a_failure(block) => {
                Kind::Activations
            }
            Phase::Inference => self.kind_in_inference(block),
            Phase::Other if is_never_freed && precedes_forward() => Kind::Other,
            Phase::Forward | Phase::Data | Phase::Other if reaches_backward() => Kind::Activations,
            // The end of an inferred step is not exact, so a block must also see the next one begin.
            _ if survived > 0 && (!self.steps.inferred || self.reaches_next_phase(block)) => {
                Kind::Other
            }
            _ => Kind::Temporaries,
        }
    }

    fn is_live_at_a_failure(&self, block: &Lifetime) -> bool {
        let failures = &self.usage.failures;
        let next = failures.get(failures.partition_point(|&moment| moment < block.from));
        next.is_some_and(|&moment| block.is_live(moment))
    }

    fn kind_in_inference(&self, block: &Lifetime) -> Kind {
        let builds_graph =
            self.calls.at(block.from).is_some_and(|(call, _)| call.flags.uses_autograd());
        let outlives_call =
            self.calls.next_start(block.from).is_some_and(|next| next < block.released);
        match (builds_graph, outlives_call) {
            (true, _) => Kind::Activations,
            (false, true) => Kind::Other,
            (false, false) => Kind::Temporaries,
        }
    }

    /// Whether a block was allocated just after a backward pass, and is still live after the next.
    /// With a weight's size, that is the state of an optimizer that was written by hand.
    fn lasts_from_update_to_update(&self, block: &Lifetime) -> bool {
        let spans = &self.phases.all;
        let previous = spans[..spans.partition_point(|span| span.last < block.from)].last();
        let next = self.phases.next(Phase::Backward, block.from);
        previous.is_some_and(|span| span.phase == Phase::Backward)
            && next.map_or(block.until == NEVER, |span| span.last < block.released)
    }

    /// Whether a block is never freed, or lives through more events than one update of a weight has.
    fn outlives_an_update(block: &Lifetime) -> bool {
        block.until == NEVER || block.released.saturating_sub(block.from) > MAX_EVENTS_OF_AN_UPDATE
    }

    fn reaches_next_phase(&self, block: &Lifetime) -> bool {
        let spans = &self.phases.all;
        let next = spans.get(spans.partition_point(|span| span.first <= block.from));
        next.map_or(block.until == NEVER, |span| span.first <= block.released)
    }
}

pub fn outlives_backward(block: &Lifetime, phases: &PhaseSpans) -> bool {
    phases.next(Phase::Backward, block.from).is_none_or(|span| block.released >= span.last)
}
