//! The `memory/*` metrics that a step gives back.

/// Bytes as decimal gigabytes to five significant digits, the unit that NeMo's dashboards use.
pub fn gigabytes(bytes: u64) -> f64 {
    let exact = bytes as f64 / 1e9;
    // Formatting rounds the exact binary value half to even, which is what Python's `round` does.
    format!("{exact:.4e}").parse().unwrap_or(exact)
}

/// Each key of `memory_stats()` with its metric, as NeMo names them.
const METRICS: [(&str, &str); 9] = [
    ("allocated_bytes.all.current", "memory/current_allocated_mem"),
    ("allocated_bytes.all.peak", "memory/peak_allocated_mem"),
    ("active_bytes.all.current", "memory/current_active_mem"),
    ("active_bytes.all.peak", "memory/peak_active_mem"),
    ("inactive_split_bytes.all.current", "memory/current_inactive_mem"),
    ("inactive_split_bytes.all.peak", "memory/peak_inactive_mem"),
    ("reserved_bytes.all.current", "memory/current_reserved_mem"),
    ("reserved_bytes.all.peak", "memory/peak_reserved_mem"),
    ("num_alloc_retries", "memory/alloc_retries"),
];

/// The metrics of a caching allocator. Those whose `statistic` it lacks are left out.
pub fn of_allocator(statistic: impl Fn(&str) -> Option<u64>) -> Vec<(&'static str, f64)> {
    let scaled =
        |key: &str, value| if key.contains("bytes") { gigabytes(value) } else { value as f64 };
    METRICS
        .into_iter()
        .filter_map(|(key, name)| Some((name, scaled(key, statistic(key)?))))
        .collect()
}

/// The metrics of a device with no caching allocator, from its requested bytes and their peak.
///
/// Allocated, active and reserved memory are all the same there.
pub fn of_uncached_device(current: u64, peak: u64) -> Vec<(&'static str, f64)> {
    of_allocator(|key| match key.split_once("_bytes.all.")? {
        ("inactive_split", _) => None,
        (_, "peak") => Some(peak),
        _ => Some(current),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gigabytes_keep_five_significant_digits() {
        let rounded = [0, 512, 1_234_567, 61_234_567_890, 999_999_999].map(gigabytes);
        assert_eq!(rounded, [0.0, 5.12e-7, 0.0012346, 61.235, 1.0]);
    }
}
