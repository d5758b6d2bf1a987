//! Cache that the job's requests cannot use. A cached block serves only its own stream and pool.

use std::collections::BTreeMap;

use memgauge_trace::{Action, Event, Lane, State};

use super::{Cause, Problem};
use crate::index::device::DeviceIndex;
use crate::index::total;
use crate::index::usage::Position;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stranded {
    /// The stream has made no request since this step, if that is known.
    IdleStream {
        stream: u64,
        last_step: Option<u64>,
    },
    PrivatePools {
        count: u64,
    },
}

impl Stranded {
    pub fn name(self) -> &'static str {
        match self {
            Self::IdleStream { .. } => "stranded_cache",
            Self::PrivatePools { .. } => "graph_pools",
        }
    }
}

pub fn find(index: &DeviceIndex<'_>, position: Position) -> Vec<Cause> {
    if !index.device().has_caching_allocator() {
        return Vec::new();
    }
    let lanes = &index.trace.lanes;
    let earlier = index.history.stretches.iter().flat_map(|it| it.start.segments.iter());
    let new = events(index, u64::MAX).filter(|(_, it)| is_new_segment(it)).map(|(_, it)| it.lane);
    let mut segment_lanes = earlier.map(|(_, segment)| segment.lane).chain(new);
    let first_lane = segment_lanes.next();
    // Most jobs have one stream and one pool, and this spares them a replay of their history.
    if segment_lanes.all(|lane| Some(lane) == first_lane) {
        return Vec::new();
    }
    let (state, moment) = (position.state(index.history), position.moment(index.history));
    let by_stream = unused_by(index, &state, |lane| (lane.pool == (0, 0)).then_some(lane.stream));
    let by_pool = unused_by(index, &state, |lane| Some(lane.pool).filter(|&pool| pool != (0, 0)));
    let first_site = |is_in: &dyn Fn(Lane) -> bool| {
        let mut segments = events(index, moment).filter(|(_, it)| is_new_segment(it));
        index.sites.site(segments.find(|(_, it)| is_in(lanes.get(it.lane)))?.1.stack)
    };
    let line_with = |texts: &[&str]| {
        index.sites.find_line(None, |code| texts.iter().any(|it| code.contains(it)))
    };

    let large = by_stream.into_iter().filter(|&(_, bytes)| bytes >= state.usage.reserved / 10);
    let idle = large.filter_map(|(stream, bytes)| {
        let last_request = last_request_if_idle(index, stream, moment)?;
        let last_step = index.trace.steps.step_of(index.device(), last_request);
        let problem = Problem::Stranded(Stranded::IdleStream { stream, last_step });
        let origin = first_site(&|lane| lane == Lane { stream, pool: (0, 0) });
        Some(Cause {
            line_to_change: line_with(&["cuda.stream(", ".Stream("]),
            ..Cause::without_blocks(problem, bytes, origin)
        })
    });
    // One shared pool would still need as much as the largest has.
    let shareable = total(by_pool.values().copied()) - by_pool.values().max().unwrap_or(&0);
    let pools = (shareable > 0).then(|| {
        let problem = Problem::Stranded(Stranded::PrivatePools { count: by_pool.len() as u64 });
        let origin = first_site(&|lane| by_pool.contains_key(&lane.pool));
        Cause {
            line_to_change: line_with(&["cuda.graph(", ".capture_begin("]),
            ..Cause::without_blocks(problem, shareable, origin)
        }
    });
    idle.chain(pools).collect()
}

fn is_new_segment(event: &Event) -> bool {
    matches!(event.action, Action::SegmentAlloc | Action::SegmentMap)
}

fn events<'a>(index: &DeviceIndex<'a>, until: u64) -> impl Iterator<Item = (u64, Event)> + use<'a> {
    let stretches = index.history.stretches.iter();
    stretches.flat_map(move |stretch| (stretch.first_ordinal..until).zip(stretch.events.iter()))
}

fn unused_by<K: Ord>(
    index: &DeviceIndex<'_>,
    state: &State,
    key: impl Fn(Lane) -> Option<K>,
) -> BTreeMap<K, u64> {
    let (key, mut unused) = (|lane| key(index.trace.lanes.get(lane)), BTreeMap::<K, u64>::new());
    for (_, segment) in state.segments.iter() {
        if let Some(bytes) = key(segment.lane).map(|key| unused.entry(key).or_default()) {
            *bytes = bytes.saturating_add(segment.size);
        }
    }
    for block in state.blocks.values() {
        if let Some(bytes) = key(block.lane).and_then(|key| unused.get_mut(&key)) {
            *bytes = bytes.saturating_sub(block.size);
        }
    }
    unused
}

/// A stream is idle if it has made no request in the last whole step, while another has needed new
/// segments. With no steps, it must have made none in the second half of the history.
fn last_request_if_idle(index: &DeviceIndex<'_>, stream: u64, moment: u64) -> Option<u64> {
    let is_on_stream = |event: &Event| index.trace.lanes.get(event.lane).stream == stream;
    let requests =
        events(index, moment).filter(|(_, it)| matches!(it.action, Action::Alloc | Action::Oom));
    let (own, all) = requests.fold((None, None), |(own, _), (ordinal, event)| {
        (is_on_stream(&event).then_some(ordinal).or(own), Some(ordinal))
    });
    let (last_request, ended) =
        (own.unwrap_or(0), &index.steps.ends[..index.steps.before(moment.saturating_add(1))]);
    let idle_from = match ended {
        [.., start, _] => start.moment,
        _ => moment / 2,
    };
    let others_needed_more = events(index, moment)
        .any(|(at, it)| at > last_request && is_new_segment(&it) && !is_on_stream(&it));
    (all > own
        && last_request < idle_from
        && (others_needed_more || index.usage.last_failure.is_some()))
    .then_some(last_request)
}
