//! `torch.no_grad()` around a call whose graph is never run backward.
//!
//! A trace does not show when a saved tensor would have died by itself, so the result is a range.

use foldhash::{HashMap, HashSet};
use memgauge_trace::{Link, StackId};

use super::job::Job;
use super::schedule::{Block, Bound, Extent, Schedule};
use crate::index::lifetimes::BlockKey;
use crate::index::operations::Operation;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;

#[derive(Debug, Clone)]
pub struct NoGrad {
    pub site: Option<Site>,
    /// The blocks that only the graphs keep.
    saved: HashSet<BlockKey>,
}

/// One cure for each line that makes such calls.
pub fn find(job: &Job<'_>) -> Vec<NoGrad> {
    let index = job.index;
    let place = |block: &Block<'_>| (block.origin.stack, block.origin.details.context);
    let inference = job.blocks.iter().filter(|block| block.phase == Phase::Inference);
    let inference: Vec<_> = inference.filter(|block| block.extent == Extent::Batch).collect();
    let is_variable = |block: &&&Block<'_>| {
        let keeper = index.notes.keeper(block.origin, block.origin.from, u64::MAX);
        keeper.is_some_and(|keeper| keeper.link != Link::Graph)
    };
    let variables: HashSet<_> = inference.iter().filter(is_variable).map(|it| place(it)).collect();

    let mut by_line = HashMap::<StackId, HashSet<_>>::default();
    let row = |block: &Block<'_>| index.calls.row_at(block.origin.from);
    for blocks in inference.chunk_by(|a, b| row(a) == row(b)) {
        let call = index.calls.at(blocks[0].origin.from).map(|(call, _)| call);
        let Some(call) = call.filter(|call| call.flags.uses_autograd()) else { continue };
        let has_weights = |it: &&&Block<'_>| {
            job.shape(it).is_some()
                && job.layer(it).is_some_and(|it| !it.parameter_elements.is_empty())
        };
        let output = blocks.iter().rfind(has_weights).map(|block| block.origin.key());
        // A variable that is assigned in a loop keeps only its last value.
        let latest: HashMap<_, _> = blocks.iter().map(|block| (place(block), block.from)).collect();
        let end = blocks[blocks.len() - 1].from;
        let saved = blocks.iter().filter(|block| {
            block.until > end
                && Some(block.origin.key()) != output
                && !(variables.contains(&place(block)) && latest[&place(block)] == block.from)
                && index.roles.of(block.origin.stack).operation != Some(Operation::FillsCache)
        });
        by_line.entry(call.stack).or_default().extend(saved.map(|block| block.origin.key()));
    }
    let mut lines: Vec<_> = by_line.into_iter().collect();
    lines.sort_by_key(|&(stack, _)| stack);
    let mut cures = Vec::<NoGrad>::new();
    for (stack, saved) in lines {
        let site = index.site_apart_from_training(stack);
        match cures.iter_mut().find(|cure| cure.site == site) {
            Some(cure) => cure.saved.extend(saved),
            None => cures.push(NoGrad { site, saved }),
        }
    }
    cures
}

impl NoGrad {
    pub fn apply(&self, job: &Job<'_>, schedule: &mut Schedule<'_>, bound: Bound) {
        for block in schedule.iter_mut().filter(|it| self.saved.contains(&it.origin.key())) {
            block.free_by(job.end_if_unsaved(block, bound));
        }
    }
}
