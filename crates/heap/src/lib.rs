//! Walks Python's objects, to find the variables that hold tensors and the reference cycles that do.

pub mod cycles;
pub mod growth;
#[cfg(feature = "python")]
pub mod python;
