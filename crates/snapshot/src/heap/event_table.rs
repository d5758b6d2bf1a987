//! Collects events into columns, on a second thread once there are many.
//!
//! Most of the cost of a growing column is the kernel's, for each new page. That need not hold up the
//! parser.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use memgauge_trace::{Event, Events};

/// A batch stays in the cache, and is long enough that waking the thread costs little.
const BATCH_LEN: usize = 8192;
const MAX_WAITING_BATCHES: usize = 4;

/// Fewer events take about as long as starting a thread.
const MIN_EVENTS_FOR_A_THREAD: usize = 4 * BATCH_LEN;

#[derive(Default)]
pub struct EventTable {
    len: usize,
    batch: Vec<Event>,
    /// The events before those of the thread.
    first: Events,
    thread: Option<(SyncSender<Vec<Event>>, JoinHandle<Events>)>,
}

impl EventTable {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        self.batch.push(event);
        self.len += 1;
        if self.batch.len() == BATCH_LEN {
            self.hand_over();
        }
    }

    /// Waits for the thread, and gives all events so far.
    pub fn columns(&mut self) -> &mut Events {
        if let Some((batches, thread)) = self.thread.take() {
            drop(batches);
            self.first = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        self.batch.drain(..).for_each(|event| self.first.push(event));
        &mut self.first
    }

    #[cold]
    fn hand_over(&mut self) {
        if let Some((batches, _)) = &self.thread {
            _ = batches.send(std::mem::replace(&mut self.batch, Vec::with_capacity(BATCH_LEN)));
        } else if self.columns().len() == MIN_EVENTS_FOR_A_THREAD {
            let (batches, received) = sync_channel::<Vec<Event>>(MAX_WAITING_BATCHES);
            // If no thread can be started, this one keeps its copy and does all the work.
            let mut columns = self.first.clone();
            let collect = move || {
                received.into_iter().flatten().for_each(|event| columns.push(event));
                columns
            };
            self.thread = std::thread::Builder::new().spawn(collect).ok().map(|it| (batches, it));
        }
    }
}
