//! The causes of a failure or of a peak, as a report gives them.

use serde::Serialize;

use crate::cures::CacheCure;
use crate::detect::{Detector, causes};
use crate::index::site::Site;
use crate::messages;

/// Something in the job that takes memory, and that the user can change.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Cause {
    /// The kind of cause, such as `kept_tensors`.
    pub kind: &'static str,
    /// What its cure frees.
    pub bytes: u64,
    /// The line to change, or else the line that allocated most of the memory.
    pub site: Option<Site>,
    /// The path of the variable that keeps the memory, if that is known.
    pub holder: Option<String>,
    /// The cause and its cure, in words.
    pub message: String,
    /// Whether the memory grows from one iteration to the next, so that a leak says the same.
    #[serde(skip)]
    pub is_growth: bool,
    /// The first part of the message.
    #[serde(skip)]
    pub explanation: String,
    /// The second part of the message.
    #[serde(skip)]
    pub fix: String,
}

impl Cause {
    pub(super) fn new(cause: &causes::Cause, cures: &[CacheCure]) -> Self {
        let words = messages::out_of_memory::describe_cause(cause, cures);
        Self {
            kind: cause.kind(),
            bytes: cause.bytes,
            site: cause.site().cloned(),
            holder: cause.facts.kept_by.as_ref().map(|kept_by| kept_by.path.clone()),
            message: words.whole(),
            is_growth: cause.piles_up(),
            explanation: words.explanation,
            fix: words.fix,
        }
    }
}
