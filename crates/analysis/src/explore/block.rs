//! All that is known about one block, and the source lines around a site.

use memgauge_trace::StackId;
use serde::Serialize;

use super::Scene;
use super::moment::MAX_FRAMES;
use crate::index::block_facts::BlockFacts;
use crate::index::kinds::Kind;
use crate::index::lifetimes::NEVER;
use crate::index::site::{Owner, Site, Sites};

/// How many lines are shown before a site's, and after it.
const CONTEXT_LINES: u32 = 3;

/// One block.
#[derive(Debug, Clone, Serialize)]
pub struct BlockDetails {
    /// Requested bytes.
    pub bytes: u64,
    /// What it is for.
    pub kind: Kind,
    /// Its shape, its layer and its forward line, where the trace has them.
    pub facts: BlockFacts,
    /// When and where it was allocated. It is `None` for a block from before the recording.
    pub allocated: Option<Occasion>,
    /// When and where its tensor died. It is `None` if it is still live.
    pub freed: Option<Occasion>,
    /// The stack of its allocation.
    pub stack: Stack,
}

/// The allocation or the free of a block.
#[derive(Debug, Clone, Serialize)]
pub struct Occasion {
    /// The moment after it.
    pub moment: u64,
    /// Its step.
    pub step: Option<u64>,
    /// The time since the first event.
    pub elapsed_us: Option<u64>,
    /// Its line, if a stack was recorded for it.
    pub site: Option<Site>,
    /// Without that, the line that allocated next, which shows where the job was.
    pub next_site: Option<Site>,
}

/// The frames of a stack, each list innermost first.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Stack {
    /// The user's own frames. If there are none, these are the frames of whatever has the site.
    pub own: Vec<Site>,
    /// The other frames of Python, and any autograd node.
    pub library: Vec<Site>,
    /// The frames of C++.
    pub native: Vec<Site>,
    /// The numbers and the text of the lines around the site, if its file can be read.
    pub source: Vec<(u32, String)>,
}

impl Scene<'_> {
    /// The block that [`super::Allocation::id`] stands for.
    pub fn block(&self, id: usize) -> Option<BlockDetails> {
        let (lifetimes, sites) = (&self.index.lifetimes, Sites::new(self.trace, true));
        let lifetime = lifetimes.get(id)?;
        let occasion = |moment: u64, stack| {
            let (site, later) =
                (sites.site(stack), lifetimes.partition_point(|it| it.from <= moment));
            Occasion {
                moment,
                step: self.step(moment),
                elapsed_us: self.elapsed_us(moment),
                next_site: lifetimes
                    .get(later)
                    .filter(|_| site.is_none())
                    .and_then(|it| sites.site(it.stack)),
                site,
            }
        };
        // PyTorch's history repeats the allocation's stack for its free.
        let freed_by = Some(lifetime.released_by).filter(|&stack| stack != lifetime.stack);
        let freed = lifetime.until.min(lifetime.released.saturating_add(1));
        Some(BlockDetails {
            bytes: lifetime.size,
            kind: self.index.kinds[id],
            facts: BlockFacts::of(&[&self.index.block(id)], &sites),
            allocated: (!lifetime.inherited).then(|| occasion(lifetime.from, lifetime.stack)),
            freed: (freed != NEVER).then(|| occasion(freed, freed_by.unwrap_or_default())),
            stack: Stack::of(lifetime.stack, &sites),
        })
    }
}

impl Stack {
    pub(super) fn of(stack: StackId, sites: &Sites<'_>) -> Self {
        let site = sites.frames(stack).site;
        let highest = site.map_or(Owner::User, |frame| sites.owner(frame));
        let source = site.map(|frame| sites.lines_around(frame, CONTEXT_LINES)).unwrap_or_default();
        let mut frames = Self { source, ..Self::default() };
        for frame in sites.trace.stacks.walk(stack).take(MAX_FRAMES) {
            let list = match sites.owner(frame) {
                owner if owner == highest => &mut frames.own,
                Owner::Native => &mut frames.native,
                _ => &mut frames.library,
            };
            list.push(sites.describe(frame));
        }
        frames
    }
}
