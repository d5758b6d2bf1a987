//! Autograd graphs that save more than the job needs.

use memgauge_trace::Link;

use super::Problem;
use super::scene::{Claim, Scene};
use crate::index::block_facts::{KeptBy, bytes_of, grouped, majority};
use crate::index::kinds::Kind;
use crate::index::live_blocks::LiveBlock;

#[derive(Debug, Clone)]
pub enum Graph {
    /// A call builds graphs, and no backward pass runs them.
    NeverRunBackward {
        /// The variable that still holds the previous call's graph, with its bytes.
        previous: Option<(KeptBy, u64)>,
    },
    /// A module of this class is set to use activation checkpointing, and does not.
    IdleCheckpointing { class: String, is_training: bool },
}

impl Graph {
    pub fn name(&self) -> &'static str {
        match self {
            Self::NeverRunBackward { .. } => "graph_without_backward",
            Self::IdleCheckpointing { .. } => "idle_checkpointing",
        }
    }
}

pub fn never_run_backward(scene: &Scene<'_, '_>) -> Vec<Claim> {
    let unused_call = |block: &LiveBlock| {
        let (call, is_inference) = scene.index.calls.at(block.lifetime.from)?;
        let is_saved = scene.context(block).builds_graph
            || block.layer.is_some()
            || block.keeper.as_ref().is_some_and(|keeper| keeper.link == Link::Graph);
        (is_inference && call.flags.uses_autograd() && is_saved).then_some(call.stack)
    };
    let by_call = grouped(scene.unclaimed(|block| scene.is_data(block)), unused_call);
    let claims = by_call.into_iter().filter_map(|(stack, blocks)| {
        let line = scene.index.site_apart_from_training(stack?);
        let earlier: Vec<_> =
            blocks.iter().copied().filter(|it| !scene.is_from_this_iteration(it)).collect();
        let previous = KeptBy::of(&earlier).map(|kept_by| (kept_by, bytes_of(&earlier)));
        // Even without autograd, an operator has its input and its output at once.
        let largest = blocks.iter().map(|block| block.lifetime.size).max()?;
        let saved = bytes_of(&blocks).saturating_sub(largest.saturating_mul(2));
        let mut claim = scene
            .claim(Problem::Graph(Graph::NeverRunBackward { previous: previous.clone() }), &blocks);
        claim.cause.facts.kept_by = previous.map(|(kept_by, _)| kept_by);
        Some(claim.freeing(saved).changed_at(line))
    });
    claims.collect()
}

pub fn idle_checkpointing(scene: &Scene<'_, '_>) -> Vec<Claim> {
    let trace = scene.index.trace;
    let flagged = scene.setup.as_ref().map_or(&[][..], |setup| &setup.checkpointed_modules);
    let outermost_flagged = |block: &LiveBlock| {
        let modules = trace.contexts.modules(scene.context(block).layer);
        let classes = modules.filter_map(|module| Some(&trace.modules.get(&module)?.class));
        classes.filter_map(|class| flagged.iter().position(|it| it.class == *class)).last()
    };
    let saved = scene.unclaimed(|block| {
        block.kind == Kind::Activations
            && scene.context(block).builds_graph
            && outermost_flagged(block).is_some()
    });
    let Some((row, blocks)) = majority(&saved, outermost_flagged) else { return Vec::new() };
    let so_far = scene.index.allocated_between(scene.iteration_start, scene.moment);
    if so_far.iter().any(|block| scene.index.roles.of(block.stack).is_checkpointed) {
        return Vec::new();
    }
    // Checkpointing keeps the work of one layer, and the input of each.
    let by_layer =
        grouped(blocks.iter().copied(), |block| Some(repeated_layer(&block.layer.as_ref()?.path)));
    let one_layer = by_layer.values().map(|same| bytes_of(same)).max().unwrap_or(0);
    let (class, is_training) = (flagged[row].class.clone(), flagged[row].is_training);
    let line = scene.line_with(&[".eval()", ".train("]).filter(|_| !is_training);
    let claim =
        scene.claim(Problem::Graph(Graph::IdleCheckpointing { class, is_training }), &blocks);
    vec![claim.freeing(bytes_of(&blocks) - one_layer).changed_at(line)]
}

/// The path up to its first index, such as `model.layers.3`.
fn repeated_layer(path: &str) -> &str {
    let mut ends = path.match_indices('.').map(|(at, _)| at);
    ends.find(|&end| path[..end].ends_with(|c: char| c.is_ascii_digit()))
        .map_or(path, |end| &path[..end])
}
