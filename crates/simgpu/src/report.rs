//! What memgauge asks of us, to say in its report where the simulation stood in for something.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::ffi::{Out, lock};
use crate::profile::PROFILE;

static NOTES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Adds a sentence to the report, and tells whether it is new.
pub fn note(sentence: &str) -> bool {
    let mut notes = lock(&NOTES);
    !notes.contains(sentence) && notes.insert(sentence.to_owned())
}

entry_points! {
    /// The notes so far, one a line.
    fn memgauge_simgpu_notes(out: Out<u8>, len: usize) {
        out.put_text(&lock(&NOTES).iter().map(String::as_str).collect::<Vec<_>>().join("\n"), len)
    }

    fn memgauge_simgpu_overhead(out: Out<u64>) {
        out.put(PROFILE.overhead)
    }
}
