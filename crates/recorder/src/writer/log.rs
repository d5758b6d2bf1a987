//! The recording threads' end of the ring.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use memgauge_trace::capture::{Encoder, Record};
use memgauge_trace::{Rank, Stacks};

use super::drain::{self, Boundary, Drain};
use super::file::{self, Settings};
use super::ring::Producer;
use crate::warn_once;

/// How long a full ring may hold up the job before events are skipped instead.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long closing may hold it up.
const CLOSE_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Writing,
    /// Records are dropped until the ring has drained. A new stretch then takes up the history.
    Stalled,
    /// Records are dropped for good.
    Stopped,
}

pub struct Log {
    path: PathBuf,
    /// Its lock tells readers that we are alive. Only this handle has it, so a child can drop it.
    lock: Option<File>,
    producer: Producer,
    drain: Drain,
    encoder: Encoder,
    flow: Flow,
    /// The drain thread is woken each time the offset passes a multiple of two to this power.
    wake_shift: u32,
    stretch: u32,
    stretch_len: u64,
    stretch_budget: u64,
    /// The records of this stretch that outlive it.
    digest: Vec<u8>,
}

impl Log {
    pub fn create(settings: Settings) -> io::Result<Self> {
        let (capture, lock, producer, consumer) = file::create(settings)?;
        let (path, geometry) = (capture.path.clone(), capture.geometry);
        let drain =
            drain::spawn(capture, consumer).inspect_err(|_| _ = std::fs::remove_file(&path))?;
        let mut log = Self {
            path,
            lock,
            producer,
            drain,
            encoder: Encoder::default(),
            flow: Flow::Writing,
            wake_shift: geometry.ring_len.ilog2() - 3,
            stretch: 0,
            stretch_len: 0,
            stretch_budget: geometry.stretch_budget,
            digest: Vec::new(),
        };
        log.begin();
        Ok(log)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    #[inline]
    pub fn stretch(&self) -> u32 {
        self.stretch
    }

    /// The raw bytes of this stretch so far, written or dropped.
    #[inline]
    pub fn stretch_len(&self) -> u64 {
        self.stretch_len
    }

    #[inline]
    pub fn stretch_budget(&self) -> u64 {
        self.stretch_budget
    }

    #[inline]
    pub fn write(&mut self, record: Record<'_>) {
        let bytes = self.encoder.encode(record);
        self.stretch_len += bytes.len() as u64;
        if self.flow != Flow::Writing {
            return;
        }
        let before = self.producer.position().offset;
        if !self.producer.push(bytes) {
            self.flow = push_patiently(&mut self.producer, &self.drain, bytes);
        } else if (before ^ self.producer.position().offset) >> self.wake_shift != 0 {
            self.drain.wake();
        }
    }

    /// Writes a record that is kept even when its stretch is not. It must not be an event.
    pub fn write_lasting(&mut self, record: Record<'_>) {
        self.write(record);
        if (self.digest.len() as u64) < 2 * self.stretch_budget {
            self.digest.extend(self.encoder.encode(record));
        }
    }

    /// Writes whatever `stacks` has gained since the last call.
    #[inline]
    pub fn define(&mut self, stacks: &Stacks) {
        while let Some(record) = self.encoder.next_definition(stacks) {
            self.write(record);
        }
    }

    #[inline]
    pub fn stall_is_over(&self) -> bool {
        self.flow == Flow::Stalled && self.producer.backlog() == 0
    }

    /// Whether there was a stall, and it ended in time.
    pub fn wait_out_stall(&self) -> bool {
        self.flow == Flow::Stalled && wait(&self.drain, CLOSE_PATIENCE, || self.stall_is_over())
    }

    /// Ends the stretch. `landmarks` are the stretches to hold on to, the dearest first.
    pub fn next_stretch(&mut self, landmarks: Vec<u32>) {
        if self.stall_is_over() {
            self.flow = Flow::Writing;
        }
        self.stretch += 1;
        self.stretch_len = 0;
        if self.flow == Flow::Writing {
            let (offset, digest) =
                (self.producer.position().offset, std::mem::take(&mut self.digest));
            self.drain.mark(Boundary { offset, next: self.stretch, digest, landmarks });
        }
        self.begin();
    }

    fn begin(&mut self) {
        self.write(Record::Begin { stretch: self.stretch, position: self.producer.position() });
    }

    pub fn set_rank(&self, rank: Rank) {
        self.drain.set_rank(rank);
    }

    pub fn close(self) -> PathBuf {
        self.drain.finish();
        // A full stall has had its wait already.
        let patience = if self.flow == Flow::Writing { CLOSE_PATIENCE } else { PATIENCE };
        wait(&self.drain, patience, || false);
        if !self.drain.has_ended() {
            warn_once(&format!(
                "the disk is not answering, so {} is left open",
                self.path.display()
            ));
        }
        self.path
    }

    pub fn abandon(mut self) {
        self.lock = None;
        std::mem::forget(self);
    }
}

#[cold]
fn push_patiently(producer: &mut Producer, drain: &Drain, bytes: &[u8]) -> Flow {
    if wait(drain, PATIENCE, || producer.push(bytes)) {
        Flow::Writing
    } else if drain.has_ended() {
        Flow::Stopped
    } else {
        warn_once(
            "the disk is not keeping up, so some events are skipped; steps are still counted",
        );
        Flow::Stalled
    }
}

/// Whether `done` came true before the time ran out or the drain thread ended.
fn wait(drain: &Drain, patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    drain.wake();
    while !done() {
        if drain.has_ended() || start.elapsed() > patience {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}
