//! The process's one recorder. It hands what the hooks hear to every recording that is open.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memgauge_trace::{Action, GcPause, Outcome, Rank};

use crate::native::{self, CpuHooks, Interpreter};
use crate::recording::{Options, Recording, StepResult, bare_event};
use crate::{Doubt, KnownFrame, now_us, reserve, warn_once};

static HUB: Mutex<Hub> = Mutex::new(Hub {
    recordings: Vec::new(),
    next_id: 0,
    interpreter: None,
    cpu_hooks: None,
    overheard: None,
    gc_start_us: None,
    ended: false,
});

/// Spares the hooks the lock while nothing is being recorded.
static LISTENING: AtomicBool = AtomicBool::new(false);

/// Names a recording. In a forked child, those of the parent name nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordingId(u64);

pub struct Hub {
    recordings: Vec<(RecordingId, Recording)>,
    next_id: u64,
    /// Set once the frame walk is proven.
    interpreter: Option<Interpreter>,
    /// Set once the hooks are proven.
    cpu_hooks: Option<CpuHooks>,
    /// What the hooks hear during their proof.
    overheard: Option<Vec<(Action, u64, u64)>>,
    gc_start_us: Option<u64>,
    /// Whether recording has ended for good.
    ended: bool,
}

pub fn lock() -> MutexGuard<'static, Hub> {
    HUB.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn stop_listening() {
    LISTENING.store(false, Relaxed);
}

/// Runs `work` on the hub if it is listening. A panic ends recording, and goes no further.
#[inline]
pub fn while_listening<T>(work: impl FnOnce(&mut Hub) -> T) -> Option<T> {
    if !LISTENING.load(Relaxed) {
        return None;
    }
    let mut hub = lock();
    let result = catch_unwind(AssertUnwindSafe(|| work(&mut hub))).ok();
    if result.is_none() {
        hub.give_up("recording stopped because of a fault in memgauge; the job goes on");
    } else if reserve::is_in_use() {
        hub.give_up(
            "recording stopped because the process is out of address space; the job goes on",
        );
    }
    result
}

impl Hub {
    /// An allocation, a free (whose size is unknown) or a failed request on the CPU.
    #[inline]
    pub fn cpu_event(&mut self, action: Action, address: u64, size: u64) {
        if let Some(overheard) = &mut self.overheard {
            return overheard.push((action, address, size));
        }
        let event = bare_event(action, address, size, now_us());
        for (_, recording) in &mut self.recordings {
            recording.cpu_event(self.interpreter.as_ref(), event);
        }
    }

    /// The code object at `address` is being freed, and another may take its place.
    pub fn code_died(&mut self, address: usize) {
        self.recordings.iter_mut().for_each(|(_, recording)| recording.walker.forget(address));
    }

    /// Lets go of the recordings without writing to them, as a forked child must.
    pub fn abandon(&mut self) {
        self.recordings.drain(..).for_each(|(_, recording)| recording.writer.abandon());
        self.overheard = None;
    }

    #[cold]
    fn give_up(&mut self, warning: &str) {
        self.ended = true;
        stop_listening();
        warn_once(warning);
    }

    /// Has the hooks in place exactly while something wants them.
    fn settle(&mut self) {
        let wanted = !self.ended && (!self.recordings.is_empty() || self.overheard.is_some());
        LISTENING.store(wanted, Relaxed);
        if let Some(interpreter) = &self.interpreter {
            interpreter.watch_code(wanted);
        }
        if let Some(hooks) = &mut self.cpu_hooks {
            hooks.set_installed(wanted);
        }
    }
}

/// Walks the calling thread's frames, trusting no pointer, and compares them with `expected`
/// (innermost first). Stacks are recorded only after this has succeeded. The GIL must be held.
pub fn prove_stacks(minor_version: u8, expected: &[KnownFrame]) -> Result<(), Doubt> {
    let interpreter = native::prove_interpreter(minor_version, expected)?;
    lock().interpreter.get_or_insert(interpreter);
    Ok(())
}

/// Hooks PyTorch's CPU allocator while `exercise` makes and frees a tensor and gives its address
/// and size. CPU tensors are recorded only after both were heard.
pub fn prove_cpu_hooks(exercise: impl FnOnce() -> Option<(u64, u64)>) -> Result<(), Doubt> {
    if lock().cpu_hooks.is_some() {
        return Ok(());
    }
    #[cfg(unix)]
    crate::fork::watch();
    // The loader's lock is taken here, and a library's constructor may allocate under that lock.
    let hooks = CpuHooks::find()?;
    {
        let mut hub = lock();
        (hub.cpu_hooks, hub.overheard) = (Some(hooks), Some(Vec::new()));
        hub.settle();
    }
    let tensor = exercise();
    let mut hub = lock();
    let heard = hub.overheard.take().unwrap_or_default();
    hub.settle();
    let proven = tensor.is_some_and(|(address, size)| {
        heard.contains(&(Action::Alloc, address, size))
            && heard.contains(&(Action::FreeCompleted, address, 0))
    });
    if !proven {
        if let Some(mut hooks) = hub.cpu_hooks.take() {
            hooks.set_installed(false);
        }
        return Err(Doubt::new("the allocator hooks did not hear a test tensor"));
    }
    Ok(())
}

/// Opens a recording. `live` lists the CPU blocks that exist already, by address and size.
pub fn start(options: Options, live: &[(u64, u64)]) -> io::Result<RecordingId> {
    #[cfg(unix)]
    crate::fork::watch();
    let recording = Recording::new(options, live)?;
    let mut hub = lock();
    let id = RecordingId(hub.next_id);
    hub.next_id += 1;
    hub.recordings.push((id, recording));
    hub.settle();
    Ok(id)
}

/// Closes a recording, and gives its file if it made one.
pub fn stop(id: RecordingId, outcome: Outcome) -> Option<PathBuf> {
    let mut hub = lock();
    let outcome = if hub.ended { Outcome::GaveUp } else { outcome };
    let place = hub.recordings.iter().position(|it| it.0 == id)?;
    let (_, recording) = hub.recordings.remove(place);
    hub.settle();
    drop(hub);
    catch_unwind(AssertUnwindSafe(|| recording.close(outcome))).ok()?
}

/// Stops listening for good. Once the interpreter is being torn down, no hook may walk its frames.
pub fn shut_down() {
    let mut hub = lock();
    hub.ended = true;
    hub.settle();
}

/// Ends a step in every recording. Once one is `manual`, those that are not are ignored.
pub fn step(manual: bool) -> Vec<(RecordingId, StepResult)> {
    while_listening(|hub| {
        let time_us = now_us();
        let recordings = hub.recordings.iter_mut();
        recordings.filter_map(|(id, it)| Some((*id, it.step(manual, time_us)?))).collect()
    })
    .unwrap_or_default()
}

/// Where the hooks cannot be used: records how `live` differs from the last count.
pub fn count_cpu_tensors(live: &[(u64, u64)]) {
    while_listening(|hub| {
        let time_us = now_us();
        hub.recordings.iter_mut().for_each(|(_, it)| it.count_cpu_tensors(live, time_us));
    });
}

/// Notes the process's rank.
pub fn set_rank(rank: Rank) {
    while_listening(|hub| hub.recordings.iter_mut().for_each(|(_, it)| it.writer.set_rank(rank)));
}

/// Python's collector is starting.
pub fn gc_started() {
    while_listening(|hub| hub.gc_start_us = Some(now_us()));
}

/// Python's collector has finished.
pub fn gc_finished(generation: u8, collected: u64) {
    while_listening(|hub| {
        let Some(start_us) = hub.gc_start_us.take() else { return };
        let pause = GcPause { start_us, duration_us: now_us() - start_us, generation, collected };
        hub.recordings.iter_mut().for_each(|(_, recording)| recording.writer.gc_pause(pause));
    });
}
