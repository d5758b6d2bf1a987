use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Hashes of the messages given so far. No lock: a fork could catch one held.
static GIVEN: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Prints a warning on standard error, unless this process has printed the same one before.
///
/// It bypasses Python's `warnings`, which a job may have turned into exceptions.
pub fn warn_once(message: &str) {
    use std::hash::BuildHasher;
    let hash = foldhash::fast::FixedState::default().hash_one(message) | 1;
    let place =
        GIVEN.iter().find_map(|slot| match slot.compare_exchange(0, hash, Relaxed, Relaxed) {
            Ok(_) => Some(true),
            Err(given) => (given == hash).then_some(false),
        });
    if place == Some(true) {
        // One write, so that the lines of different ranks do not mix.
        _ = std::io::stderr().write_all(format!("memgauge: warning: {message}\n").as_bytes());
    }
}
