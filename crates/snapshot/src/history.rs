//! A snapshot holds each device's state at the time of the dump. This module undoes the events,
//! last to first, to find the state at the start.

use foldhash::HashSet;
use memgauge_trace::{
    Action, Block, Device, DeviceTrace, Event, Events, Segment, StackId, Start, State, Stretch,
};

/// What a snapshot holds of one device.
#[derive(Default)]
pub struct Dump {
    /// The state at the dump. `usage.requested` is not filled in.
    pub state: State,
    /// Segments that were allocated while PyTorch was recording.
    pub segments_with_stacks: HashSet<u64>,
    pub events: Events,
}

pub fn rewind(device: Device, dump: Dump) -> DeviceTrace {
    let Dump { mut state, segments_with_stacks, mut events } = dump;
    if completions_were_skipped(&state, &events) {
        events = events.iter().map(complete_at_once).collect();
    }
    let blocks_at_dump = state.blocks.clone();
    let mut reserved = i128::from(state.usage.reserved);
    for event in deciding_events(&events).into_iter().rev() {
        let Event { action, address, size, lane, .. } = event;
        match action {
            Action::Alloc => _ = state.blocks.remove(&address),
            Action::FreeCompleted => {
                // A free event's stack shows where the block was freed, not where it was allocated.
                let block = Block { stack: StackId::EMPTY, ..Block::of(event) };
                state
                    .blocks
                    .insert(address, Block { inherited: true, pending_free: true, ..block });
            }
            Action::FreeRequested => {
                if let Some(block) = state.blocks.get_mut(&address) {
                    block.pending_free = false;
                }
            }
            Action::SegmentAlloc | Action::SegmentMap => {
                reserved -= i128::from(size);
                state.segments.remove(address, size);
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                reserved += i128::from(size);
                let expandable = action == Action::SegmentUnmap;
                state.segments.insert(address, Segment { size, lane, expandable });
            }
            Action::Snapshot | Action::Annotate | Action::Oom => {}
        }
    }
    state.usage.reserved = reserved.clamp(0, u64::MAX.into()) as u64;
    state.usage.requested = state.blocks.values().fold(0, |sum, it| it.size.saturating_add(sum));

    // Only memory that was allocated during the recording has a stack. If such memory is still live
    // at the start, the event that allocated it was lost.
    let lost_entries = state.blocks.values().any(|block| block.stack != StackId::EMPTY)
        || state.segments.iter().any(|(address, _)| segments_with_stacks.contains(&address));
    let frees_unknown_blocks =
        state.blocks.iter().any(|(address, block)| blocks_at_dump.get(address) != Some(block));
    let start = match (events.is_empty(), lost_entries, frees_unknown_blocks) {
        (false, true, _) => Start::Wrapped,
        (false, false, true) => Start::Unclear,
        _ => Start::Whole,
    };
    let stretches = vec![Stretch { first_ordinal: 0, start: state, events }];
    DeviceTrace { start, stretches, ..DeviceTrace::new(device) }
}

/// The events that the state at the start depends on. An address's first allocation or free tells
/// whether it was live at the start, so its later ones are left out.
fn deciding_events(events: &Events) -> Vec<Event> {
    let (mut decided, mut rows, mut left_out) = (HashSet::default(), Vec::new(), None);
    for (row, Event { action, address, .. }) in events.iter().enumerate() {
        let is_of_a_block =
            matches!(action, Action::Alloc | Action::FreeRequested | Action::FreeCompleted);
        // The two events of a free are usually neighbours, and need only one search.
        if is_of_a_block && (left_out == Some(address) || decided.contains(&address)) {
            left_out = Some(address);
        } else {
            rows.push(row);
            decided
                .extend(matches!(action, Action::Alloc | Action::FreeCompleted).then_some(address));
        }
    }
    rows.into_iter().map(|row| events.get(row)).collect()
}

/// Whether the history was recorded with `skip_actions=["free_completed"]`.
fn completions_were_skipped(end: &State, events: &Events) -> bool {
    let still_waits = |address| end.blocks.get(&address).is_some_and(|block| block.pending_free);
    !events.actions().contains(&Action::FreeCompleted)
        && events
            .iter()
            .any(|event| event.action == Action::FreeRequested && !still_waits(event.address))
}

fn complete_at_once(event: Event) -> Event {
    match event.action {
        Action::FreeRequested => Event { action: Action::FreeCompleted, ..event },
        _ => event,
    }
}
