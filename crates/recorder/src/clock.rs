use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

static ORIGIN: LazyLock<(Instant, u64)> = LazyLock::new(|| {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (Instant::now(), since_epoch.as_micros() as u64)
});

/// Microseconds since the Unix epoch, by a clock that never steps back.
#[inline]
pub fn now_us() -> u64 {
    let (instant, origin_us) = *ORIGIN;
    let elapsed = instant.elapsed();
    origin_us + elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros())
}
