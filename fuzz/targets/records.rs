//! See [`memgauge_fuzz::records`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::records(data));
