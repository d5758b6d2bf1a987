//! One file for each cure. A cure that can be replayed is replayed before it is recommended.
//!
//! A `job` turns a device's history into a `schedule` of plain lifetimes and sizes. Each `change` edits
//! that schedule, the `advisor` measures the result, and `plan` searches the combinations.

pub mod advisor;
pub mod allocator_settings;
pub mod autocast;
pub mod change;
pub mod checkpoint;
pub mod chunk_loss;
mod extents;
pub mod job;
pub mod largest_fit;
pub mod layer_groups;
mod no_grad;
pub mod optimizers;
pub mod plan;
pub mod release;
pub mod remedies;
pub mod schedule;
pub mod shard;
pub mod smaller_batch;
pub mod unfinished;

use allocator_settings::SettingsVerdict;

use crate::detect::Evidence;
use crate::detect::causes::stranded::Stranded;
use crate::detect::causes::{Cause, Problem};
use crate::detect::out_of_memory::OomCause;
use crate::index::device::DeviceIndex;

/// Unused cache gets advice from this size on, if it is also a fifth of what is reserved.
const LARGE_UNUSED_CACHE: u64 = 128 << 20;

/// Something for the user to change about the allocator's cache.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a device has few cures")]
pub enum CacheCure {
    StrandedCache {
        stream: u64,
        cause: Cause,
    },
    AllocatorSettings(SettingsVerdict),
    /// A dry run that failed fits from start to end in a replay with this setting.
    FittingSetting {
        variable: String,
        setting: String,
    },
}

impl CacheCure {
    /// The value for the allocator's environment variable, if that is what it recommends.
    pub fn setting(&self) -> Option<&str> {
        match self {
            Self::StrandedCache { .. } => None,
            Self::AllocatorSettings(verdict) => Some(&verdict.recommendation()?.best.setting),
            Self::FittingSetting { setting, .. } => Some(setting),
        }
    }
}

/// The cures for one device, given what the detectors found on it.
pub fn find(index: &DeviceIndex<'_>, evidence: &[Evidence]) -> Vec<CacheCure> {
    let causes = evidence.iter().flat_map(|found| match found {
        Evidence::OutOfMemory(failure) if !failure.survived => &failure.causes[..],
        Evidence::Cause(cause) if cause.is_finding => std::slice::from_ref(cause),
        _ => &[],
    });
    let stranded = causes.filter_map(|cause| match cause.problem {
        Problem::Stranded(Stranded::IdleStream { stream, .. }) => {
            Some(CacheCure::StrandedCache { stream, cause: cause.clone() })
        }
        _ => None,
    });
    stranded.chain(allocator_setting(index, evidence)).collect()
}

fn allocator_setting(index: &DeviceIndex<'_>, evidence: &[Evidence]) -> Option<CacheCure> {
    let peak = index.usage.peak;
    let has_large_cache =
        peak.reserved.saturating_sub(peak.requested) >= LARGE_UNUSED_CACHE.max(peak.reserved / 5);
    let is_fragmented = evidence.iter().any(|evidence| {
        matches!(evidence, Evidence::OutOfMemory(failure) if failure.cause == OomCause::Fragmented)
    });
    let retries = evidence.iter().any(|evidence| matches!(evidence, Evidence::Retries(_)));
    // A setting that gets a full device past one request only makes the job fail a little later.
    let could_help =
        is_fragmented || index.fatal_failure().is_none() && (has_large_cache || retries);
    if !index.device().has_caching_allocator() || !could_help {
        return None;
    }
    match index.rerun() {
        Some(rerun) => {
            let (variable, setting) = rerun.fitting_setting.clone()?;
            Some(CacheCure::FittingSetting { variable, setting })
        }
        None => allocator_settings::quick_search(index).map(CacheCure::AllocatorSettings),
    }
}
