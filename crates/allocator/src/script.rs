//! What a job asked of its allocator, told apart from what the allocator did about it.

use std::ops::Range;

use foldhash::HashMap;
use memgauge_trace::{Action, Event, Interner, Lane, LaneId, StackId, Stretch, Trace};

use crate::MAX_SIZE;
use crate::model::Call;

/// Blocks are numbered: first those that are live at the start, and then each request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// `may_flush` is false where a graph may have been being captured.
    Request {
        size: u64,
        lane: u32,
        may_flush: bool,
        failed: bool,
    },
    /// A tensor is gone, and its block waits for a stream.
    Wait(u32),
    Free(u32),
    EmptyCache,
    /// A lane's private pool has lost its last user, so a flush may release it.
    Abandon(u32),
    Nothing,
}

/// A request at which the allocator may have been under pressure.
///
/// A trace does not say which of the late frees before it had finished by themselves, and which a
/// retry waited for. Nor does it always say whether the releases were the job's own `empty_cache()`.
#[derive(Debug, Clone)]
pub struct Doubt {
    /// The late frees, then a place for [`Op::EmptyCache`], and last the request.
    pub ops: Range<usize>,
    /// What the allocator would have held had it released nothing.
    pub wanted: u64,
    /// Whether the releases bear the request's own stack.
    pub is_likely: bool,
}

/// A block that is live at the start.
#[derive(Debug, Clone, Copy)]
pub struct Inherited {
    pub address: u64,
    pub size: u64,
    pub lane: u32,
    pub is_pending: bool,
}

/// A segment, or a mapped run of an expandable one, that is held at the start.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub address: u64,
    pub size: u64,
    pub lane: u32,
    pub expandable: bool,
}

/// One unbroken history of one device, ready to be replayed.
#[derive(Debug, Clone, Default)]
pub struct Script {
    pub(crate) lanes: Interner<Lane>,
    /// Both by address.
    pub(crate) segments: Vec<Held>,
    pub(crate) inherited: Vec<Inherited>,
    pub(crate) ops: Vec<Op>,
    pub(crate) doubts: Vec<Doubt>,
    /// Where each request's block was put, and the driver's calls, each with the request that followed.
    pub(crate) addresses: Vec<u64>,
    pub(crate) calls: Vec<(usize, Call)>,
    /// The request that the job did not get over.
    pub(crate) fatal: Option<usize>,
    /// The most that the allocator held, and that tensors asked for.
    pub peaks: memgauge_trace::Usage,
    /// At the latest failed request: its size, the reserved bytes, and the device's free bytes.
    pub last_failure: Option<[u64; 3]>,
}

/// The events since the last one that was plainly the job's own doing.
#[derive(Default)]
struct Interlude {
    late_frees: Vec<u32>,
    releases: Vec<Event>,
    /// The reserved bytes before the first release, plus all that has been taken since.
    wanted: u64,
}

impl Script {
    /// `last_failure_is_fatal` says that the job did not get over its last failed request.
    pub fn new(
        trace: &Trace,
        device: memgauge_trace::Device,
        stretch: &Stretch,
        last_failure_is_fatal: bool,
    ) -> Self {
        let mut script = Self { peaks: stretch.start.usage, ..Self::default() };
        let mut lanes = HashMap::<LaneId, u32>::default();
        let mut lane = |script: &mut Self, id| {
            *lanes
                .entry(id)
                .or_insert_with(|| script.lanes.insert_full(trace.lanes.get(id)).0 as u32)
        };
        for (address, it) in stretch.start.segments.iter() {
            let lane = lane(&mut script, it.lane);
            script.segments.push(Held {
                address,
                size: it.size.min(MAX_SIZE),
                lane,
                expandable: it.expandable,
            });
        }
        for (&address, it) in &stretch.start.blocks {
            let lane = lane(&mut script, it.lane);
            script.inherited.push(Inherited {
                address,
                size: it.size,
                lane,
                is_pending: it.pending_free,
            });
        }
        script.inherited.sort_unstable_by_key(|it| it.address);

        let mut live: HashMap<_, _> =
            script.inherited.iter().map(|it| it.address).zip(0u32..).collect();
        let (mut usage, mut interlude) = (stretch.start.usage, Interlude::default());
        let mut events = stretch.events.iter().peekable();
        while let Some(event) = events.next() {
            let (action, address) = (event.action, event.address);
            match action {
                Action::Alloc | Action::Oom => {
                    let (number, failed) =
                        (script.inherited.len() + script.addresses.len(), action == Action::Oom);
                    if failed {
                        script.fatal = last_failure_is_fatal.then_some(script.addresses.len());
                        script.last_failure = Some([event.size, usage.reserved, address]);
                    } else {
                        live.insert(address, number as u32);
                    }
                    let lane = lane(&mut script, event.lane);
                    script.request(trace, &mut interlude, event, lane);
                }
                Action::FreeRequested => {
                    script.end(&mut interlude);
                    let completion = events
                        .next_if(|it| (it.action, it.address) == (Action::FreeCompleted, address));
                    completion.inspect(|it| usage.apply(device, it.action, it.size));
                    script.ops.extend(match completion {
                        Some(_) => live.remove(&address).map(Op::Free),
                        None => live.get(&address).copied().map(Op::Wait),
                    });
                }
                Action::FreeCompleted => {
                    interlude.late_frees.extend(live.remove(&address));
                }
                Action::SegmentAlloc | Action::SegmentMap => {
                    interlude.wanted = interlude.wanted.saturating_add(event.size);
                    script.calls.push((script.addresses.len(), (action, address, event.size)));
                }
                Action::SegmentFree | Action::SegmentUnmap => {
                    if interlude.releases.last().is_some_and(|it| it.stack != event.stack) {
                        script.end(&mut interlude);
                    }
                    if interlude.releases.is_empty() {
                        interlude.wanted = usage.reserved;
                    }
                    let lane = lane(&mut script, event.lane);
                    if script.lanes[lane as usize].pool != (0, 0) {
                        script.ops.push(Op::Abandon(lane));
                    }
                    interlude.releases.push(event);
                    script.calls.push((script.addresses.len(), (action, address, event.size)));
                }
                Action::Snapshot | Action::Annotate => {}
            }
            usage.apply(device, action, event.size);
            script.peaks = script.peaks.max(usage);
        }
        script.end(&mut interlude);
        script
    }

    /// Ends an interlude that no request follows, so its releases were the job's own.
    #[inline]
    fn end(&mut self, interlude: &mut Interlude) {
        self.ops.extend(interlude.late_frees.drain(..).map(Op::Free));
        if !interlude.releases.is_empty() {
            interlude.releases.clear();
            // Where they have no stack of their own, one call's releases seem to be several.
            if self.ops.last() != Some(&Op::EmptyCache) {
                self.ops.push(Op::EmptyCache);
            }
        }
    }

    #[inline]
    fn request(&mut self, trace: &Trace, interlude: &mut Interlude, event: Event, lane: u32) {
        let failed = event.action == Action::Oom;
        let is_own = |stack| {
            stack != StackId::EMPTY && stack != event.stack
                || trace.stacks.frames(stack).any(|it| it.name == "empty_cache")
        };
        if interlude.releases.last().is_some_and(|it| is_own(it.stack)) {
            self.end(interlude);
        }
        let (first, release) = (self.ops.len(), interlude.releases.last().map(|it| it.stack));
        self.ops.extend(interlude.late_frees.drain(..).map(Op::Free));
        if release.is_some() || failed {
            self.ops.push(Op::Nothing);
            let is_likely = release == Some(event.stack) && trace.stacks.node_count() > 0;
            self.doubts.push(Doubt {
                ops: first..self.ops.len() + 1,
                wanted: interlude.wanted,
                is_likely,
            });
            interlude.releases.clear();
        }
        let may_flush = release.is_some() || self.lanes[lane as usize].pool == (0, 0);
        self.ops.push(Op::Request { size: event.size, lane, may_flush, failed });
        self.addresses.push(event.address);
    }

    /// Whether nothing was held at the start.
    pub fn starts_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Whether the allocator used expandable segments, whatever its settings are said to be.
    pub fn is_expandable(&self) -> Option<bool> {
        let taken = self
            .calls
            .iter()
            .rev()
            .map(|it| it.1.0)
            .find(|it| matches!(it, Action::SegmentAlloc | Action::SegmentMap));
        taken.map(|it| it == Action::SegmentMap).or(self.segments.last().map(|it| it.expandable))
    }

    /// Whether it gave back its cache to serve a request that would have passed its peak.
    pub fn shows_pressure(&self) -> bool {
        self.doubts.iter().any(|it| it.is_likely && it.wanted > self.peaks.reserved)
    }

    /// Whether new segments mostly lie below the ones before.
    pub(crate) fn descends(&self) -> bool {
        let new: Vec<_> = self
            .calls
            .iter()
            .filter(|it| it.1.0 == Action::SegmentAlloc)
            .map(|it| it.1.1)
            .collect();
        2 * new.windows(2).filter(|it| it[1] < it[0]).count() >= new.len().max(1)
    }
}
