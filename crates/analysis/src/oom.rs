//! Why a request failed, from the state at the failure.

use std::cmp::Reverse;

use foldhash::HashMap;
use memgauge_trace::{Event, State, stat};
use memgauge_units::gpu;
use memgauge_units::size::format;

use crate::holders::{self, Grouping, Holder};
use crate::kinds::{Kind, Live};
use crate::meaning::Meanings;
use crate::scan::Moment;
use crate::site::Sites;
use crate::view::View;
use crate::{Finding, FindingKind, Oom, counted, memory_cap, total};

const MIB: u64 = 1 << 20;

/// The figures at the failure.
struct Facts {
    request: u64,
    /// What the allocator could still have got from the device.
    room: u64,
    /// Whether the device had more, and a limit that the job is known to have set was in the way.
    capped: bool,
    /// The device's free bytes, if they were enough and no known limit explains the failure.
    free_but_refused: Option<u64>,
    requested: u64,
    reserved: u64,
    /// In segments and in no block, and the largest such piece.
    unused: u64,
    largest: u64,
    /// In blocks whose tensors are gone.
    pending: u64,
    /// In use on the device and not by the allocator, and how much of that is more than usual.
    outside: Option<(u64, u64)>,
}

/// The segment that PyTorch would have asked the device for.
fn segment_for(request: u64) -> u64 {
    match request {
        _ if request <= MIB => 2 * MIB,
        _ if request < 10 * MIB => 20 * MIB,
        _ => request.div_ceil(2 * MIB).saturating_mul(2 * MIB),
    }
}

/// For each segment: its largest free piece, its free bytes, and the addresses of its blocks.
pub fn free_space(state: &State) -> Vec<(u64, u64, Vec<u64>)> {
    let mut blocks: Vec<_> = state.blocks.iter().map(|(&at, block)| (at, block.size)).collect();
    blocks.sort_unstable();
    let of_segment = |(start, segment): (u64, memgauge_trace::Segment)| {
        let end = start.saturating_add(segment.size);
        let inside = &blocks
            [blocks.partition_point(|it| it.0 < start)..blocks.partition_point(|it| it.0 < end)];
        let ends =
            inside.iter().map(|it| it.0.saturating_add(it.1.div_ceil(512).saturating_mul(512)));
        let starts = inside.iter().map(|it| it.0).chain([end]);
        let pieces =
            [start].into_iter().chain(ends).zip(starts).map(|(from, to)| to.saturating_sub(from));
        (pieces.clone().max().unwrap_or(0), total(pieces), inside.iter().map(|it| it.0).collect())
    };
    state.segments.iter().map(of_segment).collect()
}

impl Facts {
    fn of(view: &View<'_>, state: &State, event: Event, space: &[(u64, u64, Vec<u64>)]) -> Self {
        let (free, reserved) = (event.address, state.usage.reserved);
        let (segment, cap) =
            (segment_for(event.size), memory_cap::recorded_bytes(view.trace, view.history.device));
        let had_room = free >= segment;
        let capped = had_room
            && cap.map_or(memory_cap::is_in_settings(view.trace), |cap| {
                reserved.saturating_add(segment) > cap
            });
        let allowed = cap.filter(|_| capped).map_or(0, |cap| cap.saturating_sub(reserved));
        let visible = reserved.saturating_add(free);
        let outside = match view.capacity() {
            Some(capacity) => {
                let outside = capacity.saturating_sub(visible);
                let world_size = view.trace.rank.and_then(|it| it.world_size).unwrap_or(1);
                let usual = view.overhead().unwrap_or(gpu::usual_overhead(world_size));
                Some((outside, outside.saturating_sub(usual)))
            }
            // A snapshot has no capacity. But what the allocator once held, someone has taken.
            None => view.scan.peak.reserved.checked_sub(visible).map(|it| (it, it)),
        };
        Self {
            request: event.size,
            room: if had_room { allowed.min(event.size.saturating_sub(1)) } else { free },
            capped,
            free_but_refused: (had_room && !capped).then_some(free),
            requested: state.usage.requested,
            reserved,
            unused: total(space.iter().map(|it| it.1)),
            largest: space.iter().map(|it| it.0).max().unwrap_or(0),
            pending: total(state.blocks.values().filter(|it| it.pending_free).map(|it| it.size)),
            outside,
        }
    }

    fn usable(&self) -> u64 {
        self.reserved.saturating_add(self.room)
    }

    /// Of what would have let the request through, the largest. A trifle explains nothing.
    fn cause(&self) -> FindingKind {
        let excess = self.outside.filter(|_| !self.capped).map_or(0, |it| it.1);
        let causes = [
            (FindingKind::OomFragmented, self.unused, 50),
            (FindingKind::OomPendingFrees, self.pending, 50),
            (FindingKind::OomExternal, excess, 10),
        ];
        let sufficient = causes.into_iter().filter(|&(kind, bytes, share)| {
            let piece = if kind == FindingKind::OomPendingFrees { self.largest } else { 0 };
            bytes > self.usable() / share && total([bytes, piece, self.room]) >= self.request
        });
        sufficient.max_by_key(|it| it.1).map_or(FindingKind::OomFull, |it| it.0)
    }

    /// A last sentence on how near the request came to succeeding, if there is one to say.
    fn close_call(&self) -> String {
        if self.free_but_refused.is_some() {
            return " Drivers do refuse requests with memory free, mostly on a device that is nearly \
                    full."
                .into();
        }
        let needed = self.requested.saturating_sub(self.pending).saturating_add(self.request);
        let margin = format(needed.abs_diff(self.usable()));
        match needed.abs_diff(self.usable()) > self.usable() / 50 {
            true => String::new(),
            false if needed > self.usable() => {
                format!(" It is a close call: this request missed by {margin}.")
            }
            false => format!(
                " It is a close call: packed perfectly, there would be only {margin} to spare."
            ),
        }
    }
}

/// The verdict on a failed request, and its finding.
pub fn judge(
    view: &View<'_>,
    (moment, event): (Moment, Event),
    sites: &mut Sites<'_>,
    meanings: &mut Meanings<'_>,
) -> (Oom, Finding) {
    let (history, steps) = (view.history, &view.trace.steps);
    let (state, step) = (moment.state(history), moment.step(history, steps));
    let live = view.live_at(moment.ordinal(history), meanings);
    let holders = holders::by_line(&live, Some(state.usage.requested), sites);
    let kinds = holders::by_name(&live, state.usage.requested, Grouping::Kind, sites);
    let (space, site) = (free_space(&state), sites.site(event.stack));
    let facts = Facts::of(view, &state, event, &space);
    let cause = if history.device.caches() { facts.cause() } else { FindingKind::OomFull };

    let is_pending =
        |it: &&Live| state.blocks.get(&it.life.address).is_some_and(|it| it.pending_free);
    let culprits = match cause {
        FindingKind::OomFragmented => holders::by_line(&pinning(&live, &space), None, sites),
        FindingKind::OomPendingFrees => {
            holders::by_line(live.iter().filter(is_pending), None, sites)
        }
        _ => Vec::new(),
    };
    let (bytes, blamed) = match cause {
        FindingKind::OomFragmented => (facts.unused, culprits.first()),
        FindingKind::OomPendingFrees => (facts.pending, culprits.first()),
        FindingKind::OomExternal => (facts.outside.map_or(0, |it| it.0), None),
        _ => (facts.requested, holders.first()),
    };
    let asker = site.as_ref().map_or("It".to_owned(), |site| site.place());
    let why = match history.device.caches() {
        true => explain(view, cause, &facts, blamed) + &fills(cause, &kinds, blamed),
        false => {
            format!("The system refused, with {} in tensors.", format(facts.requested))
                + &fills(cause, &kinds, blamed)
        }
    };
    let through = sites
        .library_call(event.stack)
        .map(|it| format!(", in {} at {}", it.function.as_deref().unwrap_or_default(), it.place()));
    let message =
        format!("{asker} asked for {}{}. {why}", format(event.size), through.unwrap_or_default());
    let survived = step.is_some_and(|step| step <= steps.count());
    let place = format!(
        "Out of memory on {}{}{}.",
        history.device,
        step.map(|step| format!(" in step {step}")).unwrap_or_default(),
        if survived { ", which the job survived" } else { "" },
    );
    let finding = Finding::new(
        cause,
        Some(bytes),
        blamed.and_then(|it| it.site.clone()),
        format!("{place} {message}"),
    );
    let oom = Oom {
        bytes: event.size,
        device_free_bytes: history.device.caches().then_some(event.address),
        step,
        site,
        survived,
        cause,
        message,
        requested_bytes: facts.requested,
        reserved_bytes: facts.reserved,
        holders,
        culprits,
    };
    (oom, finding)
}

/// The blocks that keep segments from being given back, each sized as its share of their free bytes.
pub fn pinning(live: &[Live], space: &[(u64, u64, Vec<u64>)]) -> Vec<Live> {
    let shares = space.iter().flat_map(|(_, free, blocks)| {
        blocks.iter().map(move |&it| (it, free / blocks.len() as u64))
    });
    let shares: HashMap<_, _> = shares.filter(|it| it.1 > 0).collect();
    let resized = |block: &Live| {
        let mut block = block.clone();
        block.life.size = *shares.get(&block.life.address)?;
        Some(block)
    };
    live.iter().filter_map(resized).collect()
}

fn explain(view: &View<'_>, cause: FindingKind, facts: &Facts, blamed: Option<&Holder>) -> String {
    let Facts { unused, largest, pending, requested, .. } = *facts;
    let [unused, largest, pending, requested, usable] =
        [unused, largest, pending, requested, facts.usable()].map(format);
    let room = format(facts.free_but_refused.unwrap_or(facts.room));
    let limit =
        if facts.capped { " under the job's own limit (per_process_memory_fraction)" } else { "" };
    let blamed = blamed.map(|it| format!("{} from {}", counted(it.blocks, "block"), it.place()));
    let close_call = facts.close_call();
    match cause {
        FindingKind::OomFragmented => {
            let pieces = match facts.largest >= facts.request {
                true => "but what was large enough belongs to another stream or pool, or is over max_split_size_mb".into(),
                false => format!("in pieces of at most {largest}"),
            };
            let pinned =
                blamed.map(|it| format!(" The most is pinned by {it}.")).unwrap_or_default();
            format!(
                "{unused} was cached but unused, {pieces}, and {room} was free{limit}.{pinned}{close_call}"
            )
        }
        FindingKind::OomPendingFrees => format!(
            "Only {room} was free{limit}, while {pending} had been freed and was waiting for another \
             stream, most of it in {}. Wait for that stream before dropping such tensors, in place of \
             record_stream().",
            blamed.unwrap_or_default(),
        ),
        FindingKind::OomExternal => {
            let outside = format(facts.outside.map_or(0, |it| it.0));
            let who = match view.latest(stat::OTHER_PROCESSES) {
                Some(bytes) if bytes >= facts.outside.map_or(0, |it| it.1) / 2 => format!(
                    "Other processes had {}; nvidia-smi names those that are not in another container",
                    format(bytes)
                ),
                Some(_) => {
                    "At the last step, little of it was seen in other processes. Look first \
                            for a library with an allocator of its own, and then for a process \
                            that started since or is in another container"
                        .to_owned()
                }
                None => {
                    "Look for another process, or a library with an allocator of its own".to_owned()
                }
            };
            let at_least = if view.capacity().is_some() { "" } else { "at least " };
            format!(
                "PyTorch held {} and {room} was free, as {at_least}{outside} of the device was in use outside its allocator. {who}.",
                format(facts.reserved)
            )
        }
        _ => format!(
            "Tensors held {requested} of the {usable} that PyTorch could use{limit}, with {room} free \
             and {unused} cached.{close_call}"
        ),
    }
}

/// What fills a device that is full.
fn fills(cause: FindingKind, kinds: &[Holder], largest: Option<&Holder>) -> String {
    let Some(site) = largest.filter(|_| cause == FindingKind::OomFull) else {
        return String::new();
    };
    let known = kinds
        .iter()
        .filter(|it| !matches!(it.kind, Some(Kind::Other | Kind::BeforeRecording) | None));
    let kind = known.min_by_key(|it| Reverse(it.bytes)).filter(|it| it.bytes == kinds[0].bytes);
    let advice = kind.map(|it| {
        let cure = match it.kind {
            Some(Kind::Activations) => "try a smaller batch or activation checkpointing",
            Some(Kind::Temporaries) => "try a smaller batch, or that work in chunks",
            Some(Kind::Communication) => "try smaller buckets or less prefetching",
            _ => "try sharding, as with FSDP, or a lower precision",
        };
        format!(" The largest kind is {}, with {}: {cure}.", it.place(), format(it.bytes))
    });
    format!(
        " The most, {}, came from {}.{}",
        format(site.bytes),
        site.place(),
        advice.unwrap_or_default()
    )
}
