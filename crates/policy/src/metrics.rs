//! The `memory/*` metrics that a step gives back.

/// Bytes as decimal gigabytes to five significant digits, the unit that NeMo's dashboards use.
pub fn gigabytes(bytes: u64) -> f64 {
    let exact = bytes as f64 / 1e9;
    // Formatting rounds the exact binary value half to even, which is what Python's `round` does.
    format!("{exact:.4e}").parse().unwrap_or(exact)
}

/// The metrics of a device with no caching allocator, from its requested bytes and their peak.
///
/// Allocated, active and reserved memory are all the same there.
pub fn of_uncached_device(current: u64, peak: u64) -> Vec<(&'static str, f64)> {
    let (current, peak) = (gigabytes(current), gigabytes(peak));
    vec![
        ("memory/current_allocated_mem", current),
        ("memory/peak_allocated_mem", peak),
        ("memory/current_active_mem", current),
        ("memory/peak_active_mem", peak),
        ("memory/current_reserved_mem", current),
        ("memory/peak_reserved_mem", peak),
    ]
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
