//! The moment that is being explained, with the blocks that no cause has claimed yet.

use foldhash::HashSet;
use memgauge_trace::{Block, Context, Shape, TrainingSetup};

use super::{Cause, Problem};
use crate::index::block_facts::{BlockFacts, bytes_of, grouped};
use crate::index::device::DeviceIndex;
use crate::index::kinds::Kind;
use crate::index::lifetimes::Lifetime;
use crate::index::live_blocks::LiveBlock;
use crate::index::site::Site;
use crate::index::stack_roles::StackRole;
use crate::index::total;
use crate::index::usage::FailedRequest;

pub struct Scene<'a, 'trace> {
    pub index: &'a DeviceIndex<'trace>,
    pub moment: u64,
    /// The last moment before the current iteration.
    pub iteration_start: u64,
    /// All that is live, and the failed request.
    pub all: Vec<LiveBlock>,
    /// The sum of those.
    pub bytes: u64,
    pub request: Option<LiveBlock>,
    pub setup: Option<TrainingSetup>,
    claimed: HashSet<(u64, u64)>,
}

/// A cause, with the blocks that it explains.
pub struct Claim {
    pub cause: Cause,
    pub blocks: Vec<(u64, u64)>,
}

impl Claim {
    /// For a cure that frees more or less than the claimed blocks.
    pub fn freeing(mut self, bytes: u64) -> Self {
        self.cause.bytes = bytes;
        self
    }

    pub fn changed_at(mut self, line: Option<Site>) -> Self {
        self.cause.line_to_change = line;
        self
    }
}

impl<'a, 'trace> Scene<'a, 'trace> {
    pub fn at_peak(index: &'a DeviceIndex<'trace>) -> Self {
        Self::new(index, index.usage.highest.moment(index.history), None)
    }

    pub fn at_failure(index: &'a DeviceIndex<'trace>, failure: FailedRequest) -> Self {
        let moment = failure.position.moment(index.history);
        let request = Lifetime::new(0, Block::of(failure.event), moment);
        Self::new(index, moment, Some(index.describe(&request, moment)))
    }

    fn new(index: &'a DeviceIndex<'trace>, moment: u64, request: Option<LiveBlock>) -> Self {
        let mut all = index.live_at(moment);
        all.extend(request.clone());
        Self {
            index,
            moment,
            iteration_start: index.iteration_start(moment),
            bytes: total(all.iter().map(|block| block.lifetime.size)),
            all,
            request,
            setup: index.trace.training_setup(),
            claimed: HashSet::default(),
        }
    }

    /// The blocks that are live, without the failed request.
    pub fn live(&self) -> &[LiveBlock] {
        &self.all[..self.all.len() - usize::from(self.request.is_some())]
    }

    /// The blocks that no cause has claimed, and that `wanted` accepts.
    pub fn unclaimed(&self, wanted: impl Fn(&LiveBlock) -> bool) -> Vec<&LiveBlock> {
        let unclaimed = self.all.iter().filter(|it| !self.claimed.contains(&it.lifetime.key()));
        unclaimed.filter(|block| wanted(block)).collect()
    }

    /// The bytes of one kind, claimed or not.
    pub fn bytes_of_kind(&self, kind: Kind) -> u64 {
        total(self.all.iter().filter(|it| it.kind == kind).map(|it| it.lifetime.size))
    }

    pub fn is_from_this_iteration(&self, block: &LiveBlock) -> bool {
        block.lifetime.from > self.iteration_start && !block.lifetime.inherited
    }

    /// Whether a block holds data or the results of computing with it, and not a model.
    pub fn is_data(&self, block: &LiveBlock) -> bool {
        !block.kind.is_model_state() && !block.lifetime.inherited && !self.role(block).builds_model
    }

    pub fn role(&self, block: &LiveBlock) -> &'a StackRole {
        self.index.roles.of(block.lifetime.stack)
    }

    pub fn context(&self, block: &LiveBlock) -> Context {
        self.index.trace.contexts.get(block.lifetime.details.context)
    }

    /// The shape of a block's tensor. A kernel's scratch buffer has none.
    pub fn shape(&self, block: &LiveBlock) -> Option<&'a Shape> {
        self.index.trace.contexts.shape(block.shape?.tensor()?)
    }

    /// The line that allocated most of the bytes.
    pub fn origin(&self, blocks: &[&LiveBlock]) -> Option<Site> {
        let sites = self.index.sites;
        let by_site = grouped(blocks.iter().copied(), |it| sites.frames(it.lifetime.stack).site);
        let (frame, _) = by_site.into_iter().max_by_key(|(_, same)| bytes_of(same))?;
        Some(sites.describe(frame?))
    }

    /// Whether the innermost frames that allocated a block have `word` in their names or their code.
    pub fn code_says(&self, block: &LiveBlock, word: &str) -> bool {
        let stacks = [block.lifetime.stack, self.context(block).forward_stack].into_iter();
        let innermost = stacks.flat_map(|stack| self.index.trace.stacks.walk(stack).take(3));
        let sites = innermost.map(|frame| self.index.sites.describe(frame));
        let mut texts = sites.flat_map(|site| [site.function, site.code]).flatten();
        texts.any(|text| text.to_lowercase().contains(word))
    }

    /// The one line of the user's code that has any of these texts.
    pub fn line_with(&self, texts: &[&str]) -> Option<Site> {
        self.index.sites.find_line(None, |code| texts.iter().any(|text| code.contains(text)))
    }

    pub fn claim(&self, problem: Problem, blocks: &[&LiveBlock]) -> Claim {
        let cause = Cause {
            facts: BlockFacts::of(blocks, self.index.sites),
            ..Cause::without_blocks(problem, bytes_of(blocks), self.origin(blocks))
        };
        Claim { cause, blocks: blocks.iter().map(|block| block.lifetime.key()).collect() }
    }

    pub(super) fn settle(&mut self, claim: &Claim) {
        self.claimed.extend(&claim.blocks);
    }
}
