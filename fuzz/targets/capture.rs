//! See [`memgauge_fuzz::capture`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::capture(data));
