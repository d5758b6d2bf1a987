//! See [`memgauge_fuzz::text`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::text(data));
