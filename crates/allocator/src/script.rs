//! Separates what a job asked of its allocator from what the allocator did in response.

use std::ops::Range;

use foldhash::HashMap;
use memgauge_trace::{Action, Event, Interner, Lane, LaneId, StackId, Stretch, Trace};

use crate::MAX_SIZE;
use crate::model::DriverCall;

/// One action of the job. Blocks are numbered: first the blocks that are live at the start, and
/// then one for each request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// An allocation. `may_flush` is false if a CUDA graph capture may have been in progress.
    Request {
        size: u64,
        lane: u32,
        may_flush: bool,
        failed: bool,
    },
    /// A tensor was freed, but its block waits for a stream to finish.
    Wait(u32),
    Free(u32),
    EmptyCache,
    /// A lane's private pool has lost its last user, so a flush may release it.
    PoolUnused(u32),
    Nothing,
}

/// A request at which the allocator may have run out of memory and retried.
///
/// A *late free* is one that completed some time after it was requested. A trace does not say which
/// late frees before the request finished by themselves, and which a retry waited for. It also does
/// not always say whether segments were released by a retry or by the job's `empty_cache()`.
#[derive(Debug, Clone)]
pub struct Ambiguity {
    /// The range of ops: the late frees, then a slot for [`Op::EmptyCache`], then the request.
    pub ops: Range<usize>,
    /// The bytes that the allocator would have reserved if it had released nothing.
    pub reserved_without_release: u64,
    /// Whether the releases have the same stack as the request, which suggests a retry.
    pub is_likely_retry: bool,
}

/// A block that is live at the start.
#[derive(Debug, Clone, Copy)]
pub struct Inherited {
    pub address: u64,
    pub size: u64,
    pub lane: u32,
    pub is_pending: bool,
}

/// A segment, or a mapped range of an expandable segment, that exists at the start.
#[derive(Debug, Clone, Copy)]
pub struct InitialSegment {
    pub address: u64,
    pub size: u64,
    pub lane: u32,
    pub expandable: bool,
}

/// A driver call in the recorded run.
#[derive(Debug, Clone, Copy)]
pub struct RecordedCall {
    /// The number of the request that followed the call.
    pub next_request: usize,
    pub call: DriverCall,
}

/// The continuous history of one device, ready to be replayed.
#[derive(Debug, Clone, Default)]
pub struct Script {
    pub(crate) lanes: Interner<Lane>,
    /// `segments` and `inherited` are both sorted by address.
    pub(crate) segments: Vec<InitialSegment>,
    pub(crate) inherited: Vec<Inherited>,
    pub(crate) ops: Vec<Op>,
    pub(crate) ambiguities: Vec<Ambiguity>,
    /// The recorded address of each request's block.
    pub(crate) addresses: Vec<u64>,
    pub(crate) calls: Vec<RecordedCall>,
    /// The number of the request whose failure ended the job.
    pub(crate) fatal: Option<usize>,
    /// The peaks of reserved and of requested memory.
    pub peaks: memgauge_trace::Usage,
    /// At the latest failed request: its size, the reserved bytes, and the device's free bytes.
    pub last_failure: Option<[u64; 3]>,
}

/// The events since the last event that the job itself clearly caused.
#[derive(Default)]
struct BufferedEvents {
    late_frees: Vec<u32>,
    releases: Vec<Event>,
    /// The reserved bytes before the first release, plus all bytes reserved since.
    reserved_without_release: u64,
}

impl Script {
    /// Builds the script of one stretch. `last_failure_is_fatal` says that the last failed request
    /// ended the job.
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
        for (address, segment) in stretch.start.segments.iter() {
            let lane = lane(&mut script, segment.lane);
            script.segments.push(InitialSegment {
                address,
                size: segment.size.min(MAX_SIZE),
                lane,
                expandable: segment.expandable,
            });
        }
        for (&address, block) in &stretch.start.blocks {
            let lane = lane(&mut script, block.lane);
            script.inherited.push(Inherited {
                address,
                size: block.size,
                lane,
                is_pending: block.pending_free,
            });
        }
        script.inherited.sort_unstable_by_key(|it| it.address);

        let mut live: HashMap<_, _> =
            script.inherited.iter().map(|it| it.address).zip(0u32..).collect();
        let (mut usage, mut buffered) = (stretch.start.usage, BufferedEvents::default());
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
                    script.request(trace, &mut buffered, event, lane);
                }
                Action::FreeRequested => {
                    script.finish_buffered(&mut buffered);
                    let completion = events.next_if(|next| {
                        (next.action, next.address) == (Action::FreeCompleted, address)
                    });
                    completion.inspect(|&next| usage.apply(device, next));
                    script.ops.extend(match completion {
                        Some(_) => live.remove(&address).map(Op::Free),
                        None => live.get(&address).copied().map(Op::Wait),
                    });
                }
                Action::FreeCompleted => {
                    buffered.late_frees.extend(live.remove(&address));
                }
                Action::SegmentAlloc | Action::SegmentMap => {
                    buffered.reserved_without_release =
                        buffered.reserved_without_release.saturating_add(event.size);
                    script.record_call(event);
                }
                Action::SegmentFree | Action::SegmentUnmap => {
                    if buffered.releases.last().is_some_and(|it| it.stack != event.stack) {
                        script.finish_buffered(&mut buffered);
                    }
                    if buffered.releases.is_empty() {
                        buffered.reserved_without_release = usage.reserved;
                    }
                    let lane = lane(&mut script, event.lane);
                    if script.lanes[lane as usize].pool != (0, 0) {
                        script.ops.push(Op::PoolUnused(lane));
                    }
                    buffered.releases.push(event);
                    script.record_call(event);
                }
                Action::Snapshot | Action::Annotate => {}
            }
            usage.apply(device, event);
            script.peaks = script.peaks.max(usage);
        }
        script.finish_buffered(&mut buffered);
        script
    }

    /// Adds a request to a script that is built by hand, and returns the number of its block.
    pub fn add_request(&mut self, size: u64, lane: Lane) -> u32 {
        let (may_flush, lane) = (lane.pool == (0, 0), self.lanes.insert_full(lane).0 as u32);
        self.ops.push(Op::Request { size, lane, may_flush, failed: false });
        self.addresses.push(0);
        (self.inherited.len() + self.addresses.len() - 1) as u32
    }

    /// Frees a block that [`Self::add_request`] has added.
    pub fn add_free(&mut self, number: u32) {
        self.ops.push(Op::Free(number));
    }

    /// The same script with another size for each request, and with whether the job can go on if that
    /// request fails. Such a block is freed at once, as a workspace is.
    pub fn resized(&self, mut requests: impl Iterator<Item = (u64, bool)>) -> Self {
        let mut script = self.clone();
        for op in &mut script.ops {
            if let Op::Request { size, failed, .. } = op
                && let Some((new_size, is_optional)) = requests.next()
            {
                (*size, *failed) = (new_size, *failed || is_optional);
            }
        }
        script
    }

    fn record_call(&mut self, Event { action, address, size, .. }: Event) {
        let call = DriverCall { action, address, size };
        self.calls.push(RecordedCall { next_request: self.addresses.len(), call });
    }

    /// Turns the buffered events into ops when no request caused them. Any releases among them
    /// came from the job's `empty_cache()`.
    #[inline]
    fn finish_buffered(&mut self, buffered: &mut BufferedEvents) {
        self.ops.extend(buffered.late_frees.drain(..).map(Op::Free));
        if !buffered.releases.is_empty() {
            buffered.releases.clear();
            // If releases have no stack of their own, those of one call can look like several
            // calls.
            if self.ops.last() != Some(&Op::EmptyCache) {
                self.ops.push(Op::EmptyCache);
            }
        }
    }

    #[inline]
    fn request(&mut self, trace: &Trace, buffered: &mut BufferedEvents, event: Event, lane: u32) {
        let failed = event.action == Action::Oom;
        let is_empty_cache = |stack| {
            stack != StackId::EMPTY && stack != event.stack
                || trace.stacks.frames(stack).any(|it| it.name == "empty_cache")
        };
        if buffered.releases.last().is_some_and(|it| is_empty_cache(it.stack)) {
            self.finish_buffered(buffered);
        }
        let (first, release) = (self.ops.len(), buffered.releases.last().map(|it| it.stack));
        self.ops.extend(buffered.late_frees.drain(..).map(Op::Free));
        if release.is_some() || failed {
            self.ops.push(Op::Nothing);
            let is_likely_retry = release == Some(event.stack) && trace.stacks.node_count() > 0;
            self.ambiguities.push(Ambiguity {
                ops: first..self.ops.len() + 1,
                reserved_without_release: buffered.reserved_without_release,
                is_likely_retry,
            });
            buffered.releases.clear();
        }
        let may_flush = release.is_some() || self.lanes[lane as usize].pool == (0, 0);
        self.ops.push(Op::Request { size: event.size, lane, may_flush, failed });
        self.addresses.push(event.address);
    }

    /// Returns whether the allocator had no segments at the start.
    pub fn starts_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Returns whether the events show expandable segments, whatever the recorded settings say.
    /// Returns `None` if the trace shows no segment.
    pub fn is_expandable(&self) -> Option<bool> {
        let mut calls = self.calls.iter().map(|recorded| recorded.call);
        let latest = calls.rfind(DriverCall::reserves_memory);
        latest
            .map(|call| call.action == Action::SegmentMap)
            .or(self.segments.last().map(|segment| segment.expandable))
    }

    /// Returns whether the allocator released its cache for a request that would otherwise have
    /// exceeded the recorded peak.
    pub fn retried_at_peak(&self) -> bool {
        self.ambiguities
            .iter()
            .any(|it| it.is_likely_retry && it.reserved_without_release > self.peaks.reserved)
    }

    /// Returns whether most new segments have a lower address than the previous one.
    pub(crate) fn descends(&self) -> bool {
        let new: Vec<_> = self
            .calls
            .iter()
            .filter(|recorded| recorded.call.action == Action::SegmentAlloc)
            .map(|recorded| recorded.call.address)
            .collect();
        2 * new.windows(2).filter(|pair| pair[1] < pair[0]).count() >= new.len().max(1)
    }
}
