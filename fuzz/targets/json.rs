//! See [`memgauge_fuzz::json`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::json(data));
