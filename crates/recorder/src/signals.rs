//! Threads that take none of the job's signals, and a trap for one that the user sets aside for us.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

/// Starts a thread with every signal blocked, as the job's signals must go to the job's threads.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: a signal set is plain bits, and each call gets pointers to live ones.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = Builder::new().name("memgauge".into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

struct Slot {
    caught: AtomicU32,
    /// Whether any trap is set. It is cleared before the earlier handler is put back.
    is_set: AtomicBool,
    /// Whether the chained handler is running. It may have been set over ours, and call us in turn.
    is_chaining: AtomicBool,
    /// The handler that was there before us, or 0, and whether it is a [`Handler`].
    chained: (AtomicUsize, AtomicBool),
    /// How many traps are set, and what to put back after the last.
    traps: Mutex<(u32, Option<libc::sigaction>)>,
}

static SLOTS: [Slot; 65] = [const {
    Slot {
        caught: AtomicU32::new(0),
        is_set: AtomicBool::new(false),
        is_chaining: AtomicBool::new(false),
        chained: (AtomicUsize::new(0), AtomicBool::new(false)),
        traps: Mutex::new((0, None)),
    }
}; _];

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(slot) = SLOTS.get(signal as usize) else { return };
    slot.caught.fetch_add(1, SeqCst);
    if slot.is_chaining.swap(true, SeqCst) {
        return;
    }
    // SAFETY: the call that the kernel would have made, by the flags that came with the handler.
    unsafe {
        match (slot.chained.0.load(SeqCst), slot.chained.1.load(SeqCst)) {
            (0, _) => {}
            (it, true) => std::mem::transmute::<usize, Handler>(it)(signal, info, context),
            (it, false) => std::mem::transmute::<usize, extern "C" fn(c_int)>(it)(signal),
        }
    }
    slot.is_chaining.store(false, SeqCst);
}

/// Sets a signal's action, if one is given, and gives what it was.
fn swap_action(signal: c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    // SAFETY: an action is plain data, and ours name `handle` or what the kernel gave us.
    unsafe {
        let mut old = std::mem::zeroed();
        let failed = libc::sigaction(signal, new.map_or(std::ptr::null(), |it| it), &mut old) != 0;
        if failed { Err(io::Error::last_os_error()) } else { Ok(old) }
    }
}

fn is_ours(action: libc::sigaction) -> bool {
    action.sa_sigaction == handle as Handler as usize
}

/// Counts a signal, even while Python's main thread is stuck. A handler of the job's still runs.
pub struct Trap(c_int, &'static Slot);

impl Trap {
    /// Sets it, until it is dropped.
    pub fn set(signal: c_int) -> io::Result<Self> {
        let slot = SLOTS.get(signal as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let mut traps = slot.traps.lock().unwrap_or_else(PoisonError::into_inner);
        let (before, ours) = (swap_action(signal, None)?, handle as Handler as usize);
        if before.sa_sigaction != ours {
            let chains = ![libc::SIG_DFL, libc::SIG_IGN].contains(&before.sa_sigaction);
            slot.chained.1.store(before.sa_flags & libc::SA_SIGINFO != 0, SeqCst);
            slot.chained.0.store(if chains { before.sa_sigaction } else { 0 }, SeqCst);
            // The job's own handler may count on system calls being interrupted.
            let mut action = before;
            action.sa_sigaction = ours;
            action.sa_flags =
                libc::SA_SIGINFO | if chains { before.sa_flags } else { libc::SA_RESTART };
            traps.1 = Some(swap_action(signal, Some(&action))?);
        }
        traps.0 += 1;
        slot.is_set.store(true, SeqCst);
        Ok(Self(signal, slot))
    }

    /// A function that gives a count, which changes each time that the signal comes.
    pub fn counter(&self) -> impl Fn() -> u32 + Send + use<> {
        let slot = self.1;
        || slot.caught.load(SeqCst)
    }

    /// A function that tells whether another handler has taken the place of a trap that is set.
    pub fn replacement_check(&self) -> impl Fn() -> bool + Send + use<> {
        let (signal, slot) = (self.0, self.1);
        // The lock is not taken, as a fork by another thread could catch it held.
        move || {
            let is_replaced = swap_action(signal, None).is_ok_and(|action| !is_ours(action));
            is_replaced && slot.is_set.load(SeqCst)
        }
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        let mut traps = self.1.traps.lock().unwrap_or_else(PoisonError::into_inner);
        traps.0 -= 1;
        self.1.is_set.store(traps.0 > 0, SeqCst);
        if traps.0 == 0 && swap_action(self.0, None).is_ok_and(is_ours) {
            _ = swap_action(self.0, traps.1.as_ref());
        }
    }
}
