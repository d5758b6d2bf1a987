//! The part of a device's history that cures are replayed on, and what they all ask about it.

use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};
use memgauge_trace::Shape;

use super::extents;
use super::schedule::{Block, Bound, Extent, Schedule, Slot, Time};
use crate::detect::causes::scene::{Claim, Scene};
use crate::detect::{Detector, causes};
use crate::index::device::DeviceIndex;
use crate::index::kinds::Kind;
use crate::index::layers::Layer;
use crate::index::lifetimes::Lifetime;
use crate::index::site::Site;
use crate::index::stack_roles::Phase;

/// Of a longer history, only the steps around the peak are replayed.
const MAX_BLOCKS: usize = 200_000;

/// An operator allocates fewer blocks than this.
const MAX_BLOCKS_OF_AN_OPERATOR: usize = 16;

/// A tensor outlives at least the operator that reads it. A variable may keep it for a whole layer.
const LEAST_OPERATORS: usize = 1;
const LIKELY_OPERATORS: usize = 3;
const MOST_OPERATORS: usize = 16;

/// A forward pass and its backward pass. Each figure is the last moment before something begins.
#[derive(Debug, Clone, Copy)]
pub struct Pass {
    pub forward: u64,
    pub backward: u64,
    /// The moment before whatever follows the backward pass.
    pub end: u64,
}

pub struct Job<'a> {
    pub index: &'a DeviceIndex<'a>,
    /// The recorded blocks, in the order of their allocation.
    pub blocks: Schedule<'a>,
    pub passes: Vec<Pass>,
    /// The moments that are replayed.
    pub span: RangeInclusive<u64>,
    /// Whether the Trainer of Transformers runs the job, so that its arguments apply the cures.
    pub uses_trainer: bool,
    /// The causes that a report names, with their blocks.
    pub claims: Vec<Claim>,
}

impl<'a> Job<'a> {
    /// If this is a dry run with no limit, `failed` is the run of the same job that ran out of memory.
    pub fn new(index: &'a DeviceIndex<'a>, failed: Option<&DeviceIndex<'_>>) -> Self {
        let span = span(index);
        let (first, last) = (*span.start(), *span.end());
        let within = index.lifetimes.iter().filter(|it| it.from <= last && it.until > first);
        let block = |origin: &'a Lifetime| Block {
            from: Time::at(origin.from.max(first)),
            until: if origin.until > last { Time::NEVER } else { Time::at(origin.until) },
            size: origin.size,
            lane: index.trace.lanes.get(origin.lane),
            kind: index.kind(origin),
            phase: if origin.from > first { index.phase(origin) } else { Phase::Other },
            extent: Extent::Fixed,
            origin,
        };
        let mut blocks: Vec<_> = within.map(block).collect();
        extents::assign(index, &mut blocks);
        let mut job = Self {
            index,
            blocks,
            passes: Vec::new(),
            span,
            uses_trainer: false,
            claims: claims(index, failed),
        };
        job.uses_trainer = job.runs_code_in("transformers/trainer.py");
        job.passes = job.find_passes();
        job
    }

    fn find_passes(&self) -> Vec<Pass> {
        let (mut passes, mut forward) = (Vec::new(), None);
        for span in self.index.phases.all.iter().filter(|it| self.span.contains(&it.first)) {
            let before = span.first.saturating_sub(1);
            match span.phase {
                Phase::Forward => forward = forward.or(Some(before)),
                Phase::Backward => passes.push(Pass {
                    forward: forward.take().unwrap_or(before),
                    backward: before,
                    end: self.before_next_block(span.last),
                }),
                _ => {}
            }
        }
        passes
    }

    /// The first pass that has not ended before `moment`.
    pub fn pass_at(&self, moment: u64) -> Option<Pass> {
        self.passes.get(self.passes.partition_point(|pass| pass.end < moment)).copied()
    }

    /// The recorded blocks that were allocated after the moment `after`, up to the moment `until`.
    pub fn between(&self, after: u64, until: u64) -> &[Block<'a>] {
        let [first, end] =
            [after, until].map(|at| self.blocks.partition_point(|it| it.from.moment <= at));
        &self.blocks[first..end.max(first)]
    }

    /// The last moment before the first allocation after `moment`.
    pub fn before_next_block(&self, moment: u64) -> u64 {
        let next = self.between(moment, u64::MAX).first();
        next.map_or(*self.span.end(), |block| block.from.moment - 1)
    }

    /// The last moment of the operator that allocated at `moment`.
    pub fn operator_end(&self, moment: u64) -> u64 {
        let place = |block: &Block<'_>| (block.origin.stack, block.origin.details.context);
        let from_here = self.between(moment.saturating_sub(1), u64::MAX);
        let same = from_here.iter().take(MAX_BLOCKS_OF_AN_OPERATOR);
        let last = same.take_while(|it| place(it) == place(&from_here[0])).last();
        self.before_next_block(last.map_or(moment, |block| block.from.moment))
    }

    /// When a tensor would be freed if autograd did not save it. A trace does not show that.
    pub fn end_if_unsaved(&self, block: &Block<'_>, bound: Bound) -> Time {
        let operators = match bound {
            Bound::Least => LEAST_OPERATORS,
            Bound::Likely => LIKELY_OPERATORS,
            Bound::Most => MOST_OPERATORS,
        };
        let own_end = self.operator_end(block.origin.from);
        let end = (0..operators).fold(own_end, |end, _| self.operator_end(end.saturating_add(1)));
        Time::after(end, Slot::Return)
    }

    /// A copy of `block` that lives only while its operator runs.
    pub fn temporary_copy(&self, block: &Block<'a>) -> Block<'a> {
        Block { until: Time::after(self.operator_end(block.origin.from), Slot::Return), ..*block }
    }

    pub fn shape(&self, block: &Block<'_>) -> Option<&'a Shape> {
        self.index.trace.contexts.shape(self.index.shape_of(block.origin)?.tensor()?)
    }

    /// The module that owns a block, or that allocated it.
    pub fn layer(&self, block: &Block<'_>) -> Option<&'a Layer> {
        self.index.layers.get(&self.index.module_of(block.origin)?).map(|layer| &**layer)
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Block<'a>> {
        self.blocks.iter().filter(move |block| block.kind == kind)
    }

    /// The weights that the job trains with, and not those that they have replaced.
    pub fn weights(&self) -> impl Iterator<Item = &Block<'a>> {
        let time = Time::at(self.passes.last().map_or(*self.span.end(), |pass| pass.backward));
        self.of_kind(Kind::Parameters).filter(move |it| it.from <= time && time < it.until)
    }

    pub fn site(&self, block: &Block<'_>) -> Option<Site> {
        self.index.sites.site(block.origin.stack)
    }

    /// The line that calls the model, in the call that `block` is from.
    pub fn call_site(&self, block: &Block<'_>) -> Option<Site> {
        let (stacks, sites) = (&self.index.trace.stacks, self.index.sites);
        if let Some((call, _)) = self.index.calls.at(block.origin.from) {
            return sites.site(call.stack);
        }
        // A snapshot has no calls, but the outermost one is on the stack.
        let frames: Vec<_> = stacks.walk(block.origin.stack).collect();
        let call = frames.iter().rposition(|&frame| stacks.frame(frame).name == "_call_impl")?;
        let caller = frames[call..].iter().rev().max_by_key(|&&frame| sites.owner(frame))?;
        Some(sites.describe(*caller))
    }

    /// The line with the Trainer's arguments, or else the one line of the user's with any of `texts`.
    pub fn line_to_change(&self, texts: &[&str]) -> Option<Site> {
        let texts = if self.uses_trainer { &["TrainingArguments("] } else { texts };
        self.index.sites.find_line(None, |code| texts.iter().any(|text| code.contains(text)))
    }

    /// Whether any stack has a frame whose path contains `path`.
    pub fn runs_code_in(&self, path: &str) -> bool {
        self.index.trace.stacks.all_frames().any(|frame| frame.file.contains(path))
    }
}

/// The recorder looks for the keepers of blocks at a failure, so the run that failed knows more about
/// causes. Up to its failure, it made the same requests as the run with no limit.
fn claims(index: &DeviceIndex<'_>, failed: Option<&DeviceIndex<'_>>) -> Vec<Claim> {
    let of = |index: &DeviceIndex<'_>| {
        causes::claims(&mut match index.fatal_failure() {
            Some(failure) => Scene::at_failure(index, failure),
            None => Scene::at_peak(index),
        })
    };
    let mut claims = failed.map(of).unwrap_or_default();
    let pairs = failed.iter().flat_map(|failed| failed.lifetimes.iter().zip(&index.lifetimes));
    let same = pairs.take_while(|(a, b)| a.size == b.size).map(|(a, b)| (a.key(), b.key()));
    let same: HashMap<_, _> = same.collect();
    for claim in &mut claims {
        claim.blocks = claim.blocks.iter().filter_map(|key| same.get(key).copied()).collect();
    }
    claims.retain(|claim| !claim.blocks.is_empty());
    let claimed: HashSet<_> = claims.iter().flat_map(|claim| claim.blocks.clone()).collect();
    for own in of(index) {
        let overlaps = own.blocks.iter().any(|key| claimed.contains(key));
        let is_same = |claim: &&mut Claim| {
            claim.cause.kind() == own.cause.kind()
                && (overlaps || claim.cause.origin == own.cause.origin)
        };
        // The whole run has the whole figures, so its words win unless they lack the line to change.
        match claims.iter_mut().find(is_same) {
            Some(claim)
                if own.cause.line_to_change.is_some() || claim.cause.line_to_change.is_none() =>
            {
                *claim = own
            }
            Some(claim) => claim.blocks.extend(own.blocks),
            None if overlaps => {}
            None => claims.push(own),
        }
    }
    claims
}

/// The moments to replay. They are whole steps with no gap, around the failure or the peak.
fn span(index: &DeviceIndex<'_>) -> RangeInclusive<u64> {
    let failure = index.fatal_failure().map(|failure| failure.position);
    let position = failure.unwrap_or(index.usage.highest);
    let Some(stretch) = index.history.stretches.get(position.stretch) else { return 0..=0 };
    let middle = position.moment(index.history);
    let (mut first, mut last) =
        (stretch.first_ordinal, if failure.is_some() { middle } else { stretch.end_ordinal() });
    let ends = index.steps.ends.iter().map(|end| end.moment);
    let ends: Vec<_> = ends.filter(|end| (first..=last).contains(end)).collect();

    // A history that starts late may start within a step, whose first tensors no cure can know.
    if stretch.start.usage.requested > 0 && ends.len() >= 2 {
        first = ends[0];
    }
    let count = |after, until| index.allocated_between(after, until).len();
    if count(first, middle) > MAX_BLOCKS / 2 {
        let earlier = ends.iter().copied().filter(|&end| end < middle);
        let near = earlier.clone().find(|&end| count(end, middle) <= MAX_BLOCKS / 2);
        // The step before the peak's is kept too, because it shows how a failed step would go on.
        first = near.min(earlier.rev().nth(1)).or(near).unwrap_or(first);
    }
    if count(middle, last) > MAX_BLOCKS / 2 {
        let mut later = ends.iter().copied().filter(|&end| end >= middle);
        last = later.find(|&end| count(middle, end) > MAX_BLOCKS / 2).unwrap_or(last);
    }
    first..=last
}
