//! A model of PyTorch's caching allocator, which replays a trace under any settings.
//!
//! A trace becomes a [`Script`]: what the job asked for, with the allocator's reactions set aside.
//! [`Script::calibrate`] replays it as it was recorded, and so checks the model against those.

mod blocks;
mod calibrate;
mod expandable;
mod model;
mod release;
mod replay;
mod script;
mod settings;
mod start;

pub use calibrate::Fidelity;
pub use model::{Limits, Order, Rules};
pub use replay::Outcome;
pub use script::Script;
pub use settings::{Refusal, Settings};

const MIB: u64 = 1 << 20;

/// Sizes come from files. Below this, no sum of them overflows.
const MAX_SIZE: u64 = 1 << 46;
