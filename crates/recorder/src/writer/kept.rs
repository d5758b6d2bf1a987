//! The latest stretches, kept in memory for a snapshot.

use std::collections::VecDeque;
use std::sync::Arc;

use memgauge_trace::{Trace, capture};

/// Bounds the memory even where the device that counts is idle and another is not.
const MAX_BYTES_AN_EVENT: u64 = 64;

pub struct Kept {
    max_events: u64,
    /// Each with the count of events at its end.
    finished: VecDeque<(Arc<Vec<u8>>, u64)>,
    pub open: Vec<u8>,
}

/// A copy that is quick to make, so that the slow part needs no lock.
pub struct History {
    stretches: Vec<Arc<Vec<u8>>>,
    max_events: u64,
}

impl Kept {
    pub fn new(max_events: u64) -> Self {
        Self { max_events, finished: VecDeque::new(), open: Vec::new() }
    }

    /// `events` counts those of the device that a snapshot would be of.
    pub fn next_stretch(&mut self, events: u64) {
        self.open.shrink_to_fit();
        self.finished.push_back((std::mem::take(&mut self.open).into(), events));
        while let Some(&(_, at_its_end)) = self.finished.front() {
            let later_bytes: usize = self.finished.iter().skip(1).map(|it| it.0.len()).sum();
            let later = events.saturating_sub(at_its_end);
            if later.max(later_bytes as u64 / MAX_BYTES_AN_EVENT) < self.max_events {
                break;
            }
            self.finished.pop_front();
        }
    }

    pub fn history(&self) -> History {
        let finished = self.finished.iter().map(|it| it.0.clone());
        let stretches = finished.chain([self.open.clone().into()]).collect();
        History { stretches, max_events: self.max_events }
    }
}

impl History {
    /// The bytes of its records.
    pub fn raw_len(&self) -> u64 {
        self.stretches.iter().map(|it| it.len() as u64).sum()
    }

    /// Each device's latest events, and the state that they start from.
    pub fn into_trace(self) -> Trace {
        let mut trace = capture::read_stretches(self.stretches.iter().map(|it| &it[..]));
        trace.devices.iter_mut().for_each(|history| history.keep_latest(self.max_events));
        trace
    }
}
