//! Keeps a forked child out of its parent's captures.

use std::cell::Cell;
use std::sync::{MutexGuard, Once};

use crate::hub::{self, Hub};

thread_local! {
    /// The hub's lock, held across the fork so that the child gets the hub in one piece.
    static HELD: Cell<Option<MutexGuard<'static, Hub>>> = const { Cell::new(None) };
}

/// Installs the handlers, once.
pub fn watch() {
    static ONCE: Once = Once::new();
    // SAFETY: the handlers never unwind, and Python never unloads an extension module.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

extern "C" fn before() {
    _ = HELD.try_with(|held| held.set(Some(hub::lock())));
}

extern "C" fn in_parent() {
    _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    hub::stop_listening();
    if let Ok(Some(mut hub)) = HELD.try_with(Cell::take) {
        hub.abandon();
    }
}
