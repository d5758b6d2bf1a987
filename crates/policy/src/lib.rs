//! Decisions and conversions that need no I/O, so that they can be tested exhaustively.

pub mod aggregate;
pub mod cycles;
pub mod gc;
pub mod gpu;
pub mod growth;
pub mod launch;
pub mod metrics;
pub mod size;
pub mod window;
