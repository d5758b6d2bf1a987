//! The recording threads' end of the ring.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use memgauge_trace::capture::{Encoder, Position, Record};
use memgauge_trace::{Rank, Stacks};

use super::drain::{self, Boundary, Drain, Opened};
use super::file::{Geometry, Settings};
use crate::warn_once;

/// How long the disk may hold up the job before events are skipped instead.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long it may hold up an explicit start, or the end.
const LONG_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    /// There has been nothing to write, and there is no file.
    Idle,
    Writing,
    /// Records are dropped until the disk has caught up. A new stretch then takes up the history.
    Stalled,
    /// Records are dropped for good.
    Stopped,
}

pub struct Log {
    /// The drain thread makes the file, as a hook must not wait on a disk without a limit.
    file: Option<Opened>,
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
    /// Must not be called from a hook: starting a thread takes the loader's lock.
    pub fn new(settings: Settings) -> io::Result<Self> {
        let geometry = Geometry::of(settings.metadata.size_cap);
        Ok(Self {
            file: None,
            drain: drain::spawn(settings)?,
            encoder: Encoder::default(),
            flow: Flow::Idle,
            wake_shift: geometry.ring_len.ilog2() - 3,
            stretch: 0,
            stretch_len: 0,
            stretch_budget: geometry.stretch_budget,
            digest: Vec::new(),
        })
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.flow == Flow::Idle
    }

    /// Has the file made and begins the first stretch. `in_hook` shortens the wait for that.
    #[cold]
    pub fn open(&mut self, in_hook: bool) {
        self.drain.ask_for_file();
        let Self { drain, file, .. } = self;
        wait(drain, if in_hook { PATIENCE } else { LONG_PATIENCE }, || {
            *file = drain.take_file();
            file.is_some()
        });
        self.flow = match (&self.file, self.drain.has_ended()) {
            (Some(_), _) => Flow::Writing,
            (None, true) => Flow::Stopped,
            (None, false) => Flow::Stalled,
        };
        self.begin();
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| &*file.path)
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

    #[inline(never)]
    pub fn write(&mut self, record: Record<'_>) {
        self.write_inline(record);
    }

    /// For events. Their code is cold by each next call, so it should be short and in one piece.
    #[inline(always)]
    pub fn write_inline(&mut self, record: Record<'_>) {
        let bytes = self.encoder.encode(record);
        self.stretch_len += bytes.len() as u64;
        let (Flow::Writing, Some(Opened { producer, .. })) = (self.flow, &mut self.file) else {
            return;
        };
        let before = producer.position().offset;
        if !producer.push(bytes) {
            self.flow = wait_for_room(&self.drain, || producer.push(bytes));
        } else if (before ^ producer.position().offset) >> self.wake_shift != 0 {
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
    pub fn stall_is_over(&mut self) -> bool {
        self.flow == Flow::Stalled && has_caught_up(&self.drain, &mut self.file)
    }

    /// Whether there was a stall, and it ended in time.
    pub fn wait_out_stall(&mut self) -> bool {
        self.flow == Flow::Stalled
            && wait(&self.drain, LONG_PATIENCE, || has_caught_up(&self.drain, &mut self.file))
    }

    /// Ends the stretch. `landmarks` are the stretches to hold on to, the dearest first.
    pub fn next_stretch(&mut self, landmarks: Vec<u32>) {
        if self.stall_is_over() {
            self.flow = Flow::Writing;
        }
        self.stretch += 1;
        self.stretch_len = 0;
        if self.flow == Flow::Writing {
            let (offset, digest) = (self.position().offset, std::mem::take(&mut self.digest));
            self.drain.mark(Boundary { offset, next: self.stretch, digest, landmarks });
        }
        self.begin();
    }

    fn position(&self) -> Position {
        self.file.as_ref().map(|file| file.producer.position()).unwrap_or_default()
    }

    fn begin(&mut self) {
        self.write(Record::Begin { stretch: self.stretch, position: self.position() });
    }

    pub fn set_rank(&self, rank: Rank) {
        self.drain.set_rank(rank);
    }

    pub fn close(self) -> Option<PathBuf> {
        self.drain.finish();
        // A stall has had its long wait already.
        wait(
            &self.drain,
            if self.flow == Flow::Stalled { PATIENCE } else { LONG_PATIENCE },
            || false,
        );
        if !self.drain.has_ended() {
            warn_once("the disk is not answering, so the capture is left unfinished");
        }
        self.file.map(|file| file.path)
    }

    pub fn abandon(mut self) {
        drop(self.file.as_mut().and_then(|file| file.lock.take()));
        std::mem::forget(self);
    }
}

#[cold]
fn has_caught_up(drain: &Drain, file: &mut Option<Opened>) -> bool {
    if file.is_none() {
        *file = drain.take_file();
    }
    file.as_ref().is_some_and(|file| file.producer.backlog() == 0)
}

#[cold]
fn wait_for_room(drain: &Drain, push: impl FnMut() -> bool) -> Flow {
    if wait(drain, PATIENCE, push) {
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
