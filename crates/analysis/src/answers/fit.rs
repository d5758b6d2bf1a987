//! The answer of `memgauge fit`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::advise::Cures;

/// What `memgauge fit` says.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct FitSearch {
    /// [`SCHEMA`](super::SCHEMA).
    pub schema: u32,
    /// How many dry runs it took.
    pub runs: u64,
    /// One result for each GPU and each combination of the listed values.
    pub results: Vec<FitResult>,
}

/// What a `{name}` is replaced by.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
pub enum FitValue {
    /// A whole number.
    Number(u64),
    /// Anything else, as it was typed.
    Text(String),
}

impl FitValue {
    /// Text becomes a number only if that is written the same way.
    pub fn parse(text: &str) -> Self {
        let number = text.parse::<u64>().ok().filter(|number| number.to_string() == text);
        number.map_or_else(|| Self::Text(text.to_owned()), Self::Number)
    }
}

impl std::fmt::Display for FitValue {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(out),
            Self::Text(text) => text.fmt(out),
        }
    }
}

/// The value of each name.
pub type FitValues = BTreeMap<String, FitValue>;

/// The answer for one GPU and one combination of the listed values.
#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct FitResult {
    /// The GPU, as it was named.
    pub gpu: String,
    /// The listed values, and the largest of the range that fits. If none fits, it is the smallest.
    pub values: FitValues,
    /// Whether the job fits with those values. It is `None` if the search did not reach its end.
    pub fits: Option<bool>,
    /// The most that the allocator held in that run, on the worst rank.
    pub peak_reserved_bytes: Option<u64>,
    /// What the device had free at that peak, including the margin.
    pub spare_bytes: Option<u64>,
    /// The memory that the runs were not allowed to use.
    pub margin_bytes: u64,
    /// How often the allocator had to release its cache in that run, which is slow.
    pub retries: Option<u64>,
    /// The largest values that were seen to fit with no retries.
    pub values_without_retries: Option<FitValues>,
    /// The command that runs the job with `values`.
    pub command: Option<String>,
    /// The folder that holds the captures of that run.
    pub capture: Option<String>,
    /// Why the search ended early, with the end of the job's output.
    pub error: Option<String>,
    /// If nothing fits, what `advise` says about the smallest value.
    pub advice: Option<Cures>,
    /// Each run, in the order in which they were started.
    pub trials: Vec<FitTrial>,
    /// What bears on the answer.
    pub notes: Vec<String>,
}

/// One of the dry runs.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct FitTrial {
    /// The values that it ran with.
    pub values: FitValues,
    /// Whether it fit. It is `None` if it ended for another reason.
    pub fits: Option<bool>,
    /// The most that the allocator held, on the worst rank.
    pub peak_reserved_bytes: Option<u64>,
}
