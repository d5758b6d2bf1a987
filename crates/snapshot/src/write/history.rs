//! A device's history as a snapshot needs it: with no gaps, and with every block in a segment.

use memgauge_trace::{
    Action, Block, Device, DeviceKind, DeviceTrace, Event, Segment, StackId, State,
};

/// Gives `emit` each event, and then gives the final state.
///
/// Viewers replay a history backwards from the end, so each gap is bridged by the frees and
/// allocations that lead from the state before it to the state after it.
pub fn unbroken(history: &DeviceTrace, mut emit: impl FnMut(Event)) -> State {
    let Some(first) = history.stretches.first() else { return State::default() };
    let caches = history.device.caches();
    let mut state = first.start.clone();
    if !caches {
        for (&address, block) in &first.start.blocks {
            state
                .segments
                .insert(address, Segment { size: block.size, lane: block.lane, expandable: false });
        }
    }
    let mut apply = |state: &mut State, event: Event| {
        // On the CPU each block is given a segment of its own, and a free its first half.
        let actions: &[Action] = match (caches, event.action) {
            (false, Action::Alloc) => &[Action::SegmentAlloc, Action::Alloc],
            (false, Action::FreeCompleted) => {
                &[Action::FreeRequested, Action::FreeCompleted, Action::SegmentFree]
            }
            _ => &[event.action],
        };
        for &action in actions {
            state.apply(Device { kind: DeviceKind::Cuda, index: 0 }, Event { action, ..event });
            emit(Event { action, ..event });
        }
    };
    for (place, stretch) in history.stretches.iter().enumerate() {
        if place > 0 {
            let time_us = stretch.events.times_us().first().copied().unwrap_or(0);
            for event in bridge(&state, &stretch.start, caches, time_us) {
                apply(&mut state, event);
            }
        }
        stretch.events.iter().for_each(|event| apply(&mut state, event));
    }
    state
}

fn bridge(from: &State, to: &State, caches: bool, time_us: u64) -> Vec<Event> {
    let segments_only_in = |state: &State, other: &State| -> Vec<(u64, Segment)> {
        let theirs: foldhash::HashMap<_, _> = other.segments.iter().collect();
        state
            .segments
            .iter()
            .filter(|(address, it)| caches && theirs.get(address) != Some(it))
            .collect()
    };
    let (old_segments, new_segments) = (segments_only_in(from, to), segments_only_in(to, from));
    // A block can stay only if its segment does.
    let stays = |address: u64, block: &Block, other: &State| {
        let after = old_segments.partition_point(|it| it.0 <= address);
        let loses_segment =
            after > 0 && address - old_segments[after - 1].0 < old_segments[after - 1].1.size;
        !loses_segment && other.blocks.get(&address).is_some_and(|it| it.size == block.size)
    };
    let blocks_only_in = |state: &State, other: &State| {
        let mut blocks: Vec<_> =
            state.blocks.iter().filter(|it| !stays(*it.0, it.1, other)).collect();
        blocks.sort_unstable_by_key(|it| *it.0);
        let event = |(&address, it): (&u64, &Block)| Event {
            action: Action::Alloc,
            address,
            size: it.size,
            stack: it.stack,
            lane: it.lane,
            time_us,
        };
        blocks.into_iter().map(event).collect::<Vec<_>>()
    };
    let segment_event = |&(address, it): &(u64, Segment), [plain, mapped]: [Action; 2]| {
        let action = if it.expandable { mapped } else { plain };
        Event { action, address, size: it.size, stack: StackId::EMPTY, lane: it.lane, time_us }
    };

    let frees = &[Action::FreeRequested, Action::FreeCompleted][usize::from(!caches)..];
    let mut events = Vec::new();
    for block in blocks_only_in(from, to) {
        events.extend(frees.iter().map(|&action| Event { action, stack: StackId::EMPTY, ..block }));
    }
    events.extend(
        old_segments
            .iter()
            .map(|it| segment_event(it, [Action::SegmentFree, Action::SegmentUnmap])),
    );
    events.extend(
        new_segments.iter().map(|it| segment_event(it, [Action::SegmentAlloc, Action::SegmentMap])),
    );
    events.extend(blocks_only_in(to, from));
    events
}
