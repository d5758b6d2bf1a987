//! Paths in, answers out, as data and as text. The command and the Python package both come here.

mod load;
pub mod text;
mod tune;

pub use load::{Files, Progress, summarise};
pub use tune::tune;
