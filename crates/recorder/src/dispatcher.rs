//! Passes the events from the hooks to every open recording. A process has one dispatcher.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use memgauge_trace::{
    Action, Call, Details, Device, DeviceKind, Event, Lane, Outcome, Rank, Trace, Usage,
};

use crate::calls::CallUpdate;
use crate::clock::QuickClock;
use crate::collection::Collection;
use crate::host_memory::HostEvent;
use crate::native::{self, Locator, Redirects};
use crate::places::Places;
use crate::recording::{Options, Recording};
use crate::writer::{Capture, DeviceCounters, History, Stat, StepCounts};
use crate::{EventSource, ProofError, now_us, reserve, warn_once};

static DISPATCHER: LazyLock<Mutex<Dispatcher>> = LazyLock::new(Mutex::default);

/// Lets the hooks skip the lock while nothing is being recorded.
static LISTENING: AtomicBool = AtomicBool::new(false);

/// Identifies a recording. In a forked child, the parent's ids match no recording.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordingId(u64);

/// An event from the trace tracker in PyTorch's CUDA allocator.
#[derive(Clone, Copy)]
pub struct CudaEvent {
    pub index: u8,
    pub action: Action,
    pub address: u64,
    pub size: u64,
    pub lane: Lane,
}

#[derive(Default)]
pub struct Dispatcher {
    pub recordings: Vec<(RecordingId, Recording)>,
    next_id: u64,
    pub locator: Locator,
    pub places: Places,
    /// Whether any recording keeps events, and so needs their details.
    wants_details: bool,
    clock: QuickClock,
    /// The number of events that the CUDA tracker has reported, not counting snapshots.
    cuda_events: u64,
    /// The hooks on the CPU allocator. They are kept only if their proof succeeds.
    cpu_hooks: Option<Redirects>,
    /// The hooks on the allocator of pinned memory.
    pinned_hooks: Option<Redirects>,
    /// The action, address and size of each CPU event while [`prove_cpu_hooks`] runs.
    proof_events: Option<Vec<(Action, u64, u64)>>,
    pub collection: Option<Collection>,
    /// Whether recording has ended for good.
    ended: bool,
}

#[inline(always)]
pub fn lock() -> MutexGuard<'static, Dispatcher> {
    DISPATCHER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// False while nothing is recorded, and once the recorder has given up.
pub fn is_listening() -> bool {
    LISTENING.load(Relaxed)
}

pub fn stop_listening() {
    LISTENING.store(false, Relaxed);
}

/// Runs `work` on the dispatcher if it is recording. A panic in `work` is caught, and ends all
/// recording.
#[inline(always)]
pub fn while_listening<T>(work: impl FnOnce(&mut Dispatcher) -> T) -> Option<T> {
    if !LISTENING.load(Relaxed) {
        return None;
    }
    let mut dispatcher = lock();
    // The interpreter may have ended while this thread waited.
    if !LISTENING.load(Relaxed) {
        return None;
    }
    let result = catch_unwind(AssertUnwindSafe(|| work(&mut dispatcher))).ok();
    if result.is_none() {
        dispatcher
            .give_up("recording stopped because of an internal error in memgauge; the job goes on");
    } else if reserve::is_in_use() {
        dispatcher.give_up(
            "recording stopped because the process is out of address space; the job goes on",
        );
    }
    result
}

impl Dispatcher {
    /// Records an allocation, a free (whose size is unknown) or a failed request on the CPU.
    #[inline]
    pub fn cpu_event(&mut self, action: Action, address: u64, size: u64) {
        if let Some(proof_events) = &mut self.proof_events {
            return proof_events.push((action, address, size));
        }
        if action == Action::Alloc && self.locator.is_in_simulator() {
            return;
        }
        if let (Some(collection), Action::FreeCompleted) = (&mut self.collection, action) {
            collection.note_free(
                self.recordings.iter_mut().map(|(_, recording)| recording),
                address,
                None,
            );
        }
        let event = Event { time_us: self.clock.now_us(), ..Event::new(action, address, size) };
        let details =
            if action == Action::FreeCompleted { Details::default() } else { self.locate(size) };
        for (_, recording) in &mut self.recordings {
            recording.cpu_event(event, &self.places, details);
        }
    }

    pub fn host_event(&mut self, event: HostEvent) {
        let details = event.allocated_bytes().map(|bytes| self.locate(bytes)).unwrap_or_default();
        let time_us = self.clock.now_us();
        for (_, recording) in &mut self.recordings {
            recording.host_event(event, time_us, &self.places, details);
        }
    }

    #[inline(always)]
    pub fn cuda_event(&mut self, event: CudaEvent) {
        self.cuda_events += u64::from(event.action != Action::Snapshot);
        if let Some(collection) = &mut self.collection {
            let recordings = self.recordings.iter_mut().map(|(_, recording)| recording);
            collection.note_free(recordings, event.address, Some(event));
        }
        // A free is nearly always completed in the call that requests it, so the last time is
        // reused. A late completion is noticed by an allocation, whose event follows at once with
        // the current time.
        let time_us = match event.action {
            Action::FreeCompleted => self.clock.latest_us(),
            _ => self.clock.now_us(),
        };
        let details = match event.action {
            Action::FreeRequested | Action::FreeCompleted | Action::Snapshot | Action::Annotate => {
                Details::default()
            }
            Action::Oom => self.locate(Locator::size_before_rounding(event.size)),
            // A segment's release needs its stack, to tell an allocator retry from the job's own
            // `empty_cache()`.
            _ => self.locate(event.size),
        };
        for (_, recording) in &mut self.recordings {
            recording.cuda_event(event, time_us, &self.places, details);
        }
    }

    /// The details of the calling thread's request for `bytes`.
    #[inline(always)]
    fn locate(&mut self, bytes: u64) -> Details {
        if !self.wants_details {
            return Details::default();
        }
        let details = self.locator.allocation(&mut self.places, bytes);
        self.write_calls();
        details
    }

    #[inline(always)]
    pub fn node_created(&mut self, number: u64) {
        if self.wants_details {
            self.locator.node_created(&mut self.places, number);
            self.write_calls();
        }
    }

    /// Writes the calls that have begun, and the flags that calls have gained.
    #[inline(always)]
    pub fn write_calls(&mut self) {
        if !self.places.calls.updates.is_empty() {
            self.write_call_updates();
        }
    }

    #[cold]
    fn write_call_updates(&mut self) {
        for update in self.places.calls.updates.drain(..) {
            for (_, Recording { writer, .. }) in
                self.recordings.iter_mut().filter(|(_, it)| !it.only_counts)
            {
                match update {
                    CallUpdate::Began(call) => {
                        let stack =
                            writer.tables().stacks.import(&self.places.tables.stacks, call.stack);
                        writer.call(Call { stack, ..call });
                    }
                    CallUpdate::Flag(number, flag) => writer.call_flag(number, flag),
                }
            }
        }
    }

    /// Lets go of the recordings without writing to them, as a forked child must.
    pub fn abandon(&mut self) {
        self.recordings.drain(..).for_each(|(_, recording)| recording.writer.abandon());
        (self.proof_events, self.collection) = (None, None);
    }

    pub fn recording(&mut self, id: RecordingId) -> Option<&mut Recording> {
        self.recordings
            .iter_mut()
            .find_map(|(own_id, recording)| (*own_id == id).then_some(recording))
    }

    /// The first recording that gets its CUDA events from the native tracker.
    fn natively_tracked_recording(&mut self) -> Option<&mut Recording> {
        let mut recordings = self.recordings.iter_mut().map(|(_, recording)| recording);
        recordings.find(|recording| recording.native_source.is_some())
    }

    #[cold]
    fn give_up(&mut self, warning: &str) {
        self.ended = true;
        stop_listening();
        warn_once(warning);
    }

    /// Installs the hooks if a recording or a proof needs them, and removes them otherwise.
    fn update_hooks(&mut self) {
        let wanted = !self.ended && (!self.recordings.is_empty() || self.proof_events.is_some());
        LISTENING.store(wanted, Relaxed);
        self.wants_details = wanted && self.recordings.iter().any(|(_, it)| !it.only_counts);
        self.locator.set_installed(self.wants_details, &mut self.places);
        self.collection.take_if(|_| !wanted);
        for hooks in [&mut self.cpu_hooks, &mut self.pinned_hooks].into_iter().flatten() {
            hooks.set_installed(wanted);
        }
    }
}

/// Checks the hooks on PyTorch's CPU allocator. `exercise` must make and free a tensor, and return
/// its address and size. CPU tensors are recorded only if the hooks saw both events.
pub fn prove_cpu_hooks(exercise: impl FnOnce() -> Option<(u64, u64)>) -> Result<(), ProofError> {
    if lock().cpu_hooks.is_some() {
        return Ok(());
    }
    #[cfg(unix)]
    crate::fork::install_handlers();
    // This takes the loader's lock, so the dispatcher's lock must not be held: a library's
    // constructor may allocate under the loader's lock.
    let hooks = native::cpu_redirects()?;
    {
        let mut dispatcher = lock();
        (dispatcher.cpu_hooks, dispatcher.proof_events) = (Some(hooks), Some(Vec::new()));
        dispatcher.update_hooks();
    }
    let tensor = exercise();
    let mut dispatcher = lock();
    let events = dispatcher.proof_events.take().unwrap_or_default();
    dispatcher.update_hooks();
    let proven = tensor.is_some_and(|(address, size)| {
        events.contains(&(Action::Alloc, address, size))
            && events.contains(&(Action::FreeCompleted, address, 0))
    });
    if !proven {
        if let Some(mut hooks) = dispatcher.cpu_hooks.take() {
            hooks.set_installed(false);
        }
        return Err(ProofError::new("the allocator hooks did not hear a test tensor"));
    }
    Ok(())
}

/// Checks the hooks on PyTorch's allocator of pinned memory. `exercise` is as for
/// [`prove_cpu_hooks`].
pub fn prove_pinned_hooks(exercise: impl FnOnce() -> Option<(u64, u64)>) -> Result<(), ProofError> {
    if lock().pinned_hooks.is_none() {
        let hooks = native::pinned_redirects(exercise)?;
        lock().pinned_hooks = hooks;
    }
    Ok(())
}

/// Opens a recording. `live` lists the CPU blocks that exist already, by address and size.
pub fn start(options: Options, live: &[(u64, u64)]) -> io::Result<RecordingId> {
    #[cfg(unix)]
    crate::fork::install_handlers();
    let mut recording = Recording::new(options, live)?;
    native::hook_autograd_engine();
    let mut dispatcher = lock();
    for (&module, json) in &dispatcher.places.modules.descriptions {
        recording.writer.describe_module(module, json);
    }
    let id = RecordingId(dispatcher.next_id);
    dispatcher.next_id += 1;
    dispatcher.recordings.push((id, recording));
    dispatcher.update_hooks();
    Ok(id)
}

/// Closes a recording, and gives its file if it made one.
pub fn stop(id: RecordingId, outcome: Outcome) -> Option<Capture> {
    let mut dispatcher = lock();
    let outcome = if dispatcher.ended { Outcome::GaveUp } else { outcome };
    let place = dispatcher.recordings.iter().position(|(own_id, _)| *own_id == id)?;
    let (_, recording) = dispatcher.recordings.remove(place);
    dispatcher.update_hooks();
    drop(dispatcher);
    catch_unwind(AssertUnwindSafe(|| recording.close(outcome))).ok()?
}

/// Stops listening for good. Once the interpreter is being torn down, no hook may walk its frames.
pub fn shut_down() {
    let mut dispatcher = lock();
    dispatcher.ended = true;
    dispatcher.update_hooks();
}

/// Ends a step in a recording, and returns its number. After the first `manual` step, inferred
/// steps are ignored. `extra_stats` adds statistics, and runs under the dispatcher's lock.
pub fn step(
    id: RecordingId,
    manual: bool,
    extra_stats: impl FnOnce(&StepCounts) -> Vec<Stat>,
) -> Option<u64> {
    while_listening(|dispatcher| {
        let time_us = dispatcher.clock.system_now_us();
        let number = dispatcher.recording(id)?.step(manual, time_us, extra_stats)?;
        dispatcher.places.calls.step_ended();
        dispatcher.locator.limit_tables(&mut dispatcher.places);
        Some(number)
    })?
}

/// Returns the counters of each device in a recording.
pub fn device_counters(id: RecordingId) -> Vec<DeviceCounters> {
    let device_counters = while_listening(|dispatcher| {
        Some(dispatcher.recording(id)?.writer.device_counters().collect())
    });
    device_counters.flatten().unwrap_or_default()
}

/// Returns the bytes in tensors, first on the CPU and then on accelerators. Each is the highest
/// count of any open recording.
pub fn tensor_bytes() -> [u64; 2] {
    let mut most = [0; 2];
    while_listening(|dispatcher| {
        for (_, recording) in &mut dispatcher.recordings {
            let mut sums = [0; 2];
            for counters in recording.writer.device_counters() {
                sums[usize::from(counters.device.has_caching_allocator())] +=
                    counters.usage.requested;
            }
            most = [0, 1].map(|at| most[at].max(sums[at]));
        }
    });
    most
}

/// How many steps a recording has finished.
pub fn steps(id: RecordingId) -> u64 {
    lock().recording(id).map_or(0, |it| it.steps.count())
}

/// Returns the events that an in-memory recording has kept.
pub fn history(id: RecordingId) -> Option<History> {
    while_listening(|dispatcher| dispatcher.recording(id)?.writer.history())?
}

/// The file of a recording, once it has one. It waits briefly for the latest events to be written.
pub fn synced_path(id: RecordingId) -> Option<PathBuf> {
    let mut dispatcher = lock();
    let writer = &mut dispatcher.recording(id)?.writer;
    writer.sync();
    Some(writer.path()?.to_owned())
}

/// Records how the `live` blocks differ from those of the previous call. This is the fallback for
/// when the CPU hooks cannot be used.
pub fn count_cpu_tensors(live: &[(u64, u64)]) {
    while_listening(|dispatcher| {
        let time_us = dispatcher.clock.system_now_us();
        for (_, recording) in &mut dispatcher.recordings {
            recording.host.replace_with(live, time_us, &mut recording.writer);
        }
    });
}

/// Returns a count that rises with each event from the CUDA tracker, except snapshots.
pub fn cuda_event_count() -> u64 {
    lock().cuda_events
}

/// The bytes on each CUDA device by the tracker's count, to be checked against PyTorch's.
pub fn cuda_usage() -> Vec<(u8, Usage)> {
    let usage = while_listening(|dispatcher| {
        let native = dispatcher.natively_tracked_recording()?;
        let on_cuda =
            native.writer.device_counters().filter(|it| it.device.kind == DeviceKind::Cuda);
        Some(on_cuda.map(|it| (it.device.index, it.usage)).collect())
    });
    usage.flatten().unwrap_or_default()
}

/// The pools that the tracker has seen live memory in, to be checked against PyTorch's.
pub fn cuda_pools() -> Vec<(u64, u64)> {
    let pools = while_listening(|dispatcher| {
        let native = dispatcher.natively_tracked_recording()?;
        Some(native.writer.pools().into_iter().collect())
    });
    pools.flatten().unwrap_or_default()
}

/// Gives every recording a snapshot: see `Recording::ingest_snapshot`.
///
/// `events_before` is the result of [`cuda_event_count`] from before the snapshot was taken. If
/// another thread has allocated since then, the snapshot is stale, and this does nothing and
/// returns false.
pub fn ingest_snapshot(
    snapshot: &Trace,
    event_source: EventSource,
    events_before: Option<u64>,
) -> bool {
    let taken = while_listening(|dispatcher| {
        if event_source.native && !dispatcher.locator.follows_backward() {
            let note =
                "Backward passes have no stacks, as this autograd engine is not as expected.";
            dispatcher
                .recordings
                .iter_mut()
                .for_each(|(_, recording)| recording.writer.set_fact(None, "note/backward", note));
        }
        let fresh =
            events_before.is_none_or(|events_before| events_before == dispatcher.cuda_events);
        for (_, recording) in dispatcher.recordings.iter_mut().filter(|_| fresh) {
            recording.ingest_snapshot(snapshot, event_source, now_us());
        }
        fresh
    });
    taken.unwrap_or(true)
}

/// Notes a fact about a device or the process.
pub fn set_fact(device: Option<Device>, key: &str, value: &str) {
    while_listening(|dispatcher| {
        dispatcher
            .recordings
            .iter_mut()
            .for_each(|(_, recording)| recording.writer.set_fact(device, key, value))
    });
}

/// The file and the line of each frame that the hooks have seen, apart from the first `known`, and the
/// number of all frames.
pub fn recorded_lines(known: usize) -> (Vec<(String, u32)>, usize) {
    let lines = while_listening(|dispatcher| {
        let frames = || dispatcher.places.tables.stacks.all_frames();
        let count = frames().len();
        // The tables are emptied when they grow too large.
        let new = frames().skip(if count < known { 0 } else { known });
        (new.map(|frame| (frame.file.to_owned(), frame.line)).collect(), count)
    });
    lines.unwrap_or_default()
}

/// Notes the process's rank.
pub fn set_rank(rank: Rank) {
    while_listening(|dispatcher| {
        dispatcher.recordings.iter_mut().for_each(|(_, recording)| recording.writer.set_rank(rank))
    });
}
