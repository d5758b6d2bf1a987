//! See [`memgauge_fuzz::pickle`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::pickle(data));
