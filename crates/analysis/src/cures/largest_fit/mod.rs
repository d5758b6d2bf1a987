//! Finds the largest value of an argument, such as the batch size, with which a job fits.

mod forecast;
mod search;

pub use forecast::Requests;
pub use search::{Attempt, RangeSearch};
