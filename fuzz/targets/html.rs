//! See [`memgauge_fuzz::html`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| memgauge_fuzz::html(data));
