//! The message of each cure.

use memgauge_units::size::format;

use super::{causes, counted, in_step, sentences};
use crate::cures::CacheCure;
use crate::cures::allocator_settings::{Effect, Recommendation, SettingsVerdict};

pub const LEGACY_IPC: &str = "Expandable segments do not work with legacy CUDA IPC, which some jobs use \
    to share tensors with an inference server.";

pub fn describe(cure: &CacheCure) -> String {
    match cure {
        CacheCure::StrandedCache { cause, .. } => causes::describe(cause).whole(),
        CacheCure::AllocatorSettings(verdict) => allocator_settings(verdict),
        CacheCure::FittingSetting { variable, setting } => {
            let (action, condition) = change(variable, setting);
            format!("{action} In a replay with {condition}, the whole job fits.")
        }
    }
}

/// What to do, and how to refer to the result.
pub fn change(variable: &str, setting: &str) -> (String, &'static str) {
    match setting {
        "" => (format!("Unset {variable}."), "the default settings"),
        setting => (format!("Try {variable}={setting}."), "this setting"),
    }
}

pub fn allocator_settings(verdict: &SettingsVerdict) -> String {
    let (reason, is_expandable) = match *verdict {
        SettingsVerdict::Change(ref change) => return recommendation(change),
        SettingsVerdict::AllFail { limit_bytes, is_expandable } => (
            format!("With each one, the job needs more than {}.", format(limit_bytes)),
            is_expandable,
        ),
        SettingsVerdict::NoneSaves { requested_bytes, reserved_bytes, is_expandable } => {
            let [requested, reserved] = [requested_bytes, reserved_bytes].map(format);
            let reason = format!(
                "The allocator reserves {reserved} for {requested} of tensors, and none saves much of that."
            );
            (reason, is_expandable)
        }
    };
    sentences![
        "None of the allocator settings that were replayed helps.",
        reason,
        is_expandable.then_some("Expandable segments are on already."),
    ]
}

fn recommendation(change: &Recommendation) -> String {
    let Recommendation { variable, recorded, best, .. } = change;
    let (action, condition) = self::change(variable, &best.setting);
    let spare = change.spare_bytes.map(|bytes| format!(" with {} to spare", format(bytes)));
    let spare = spare.unwrap_or_default();
    let [before, after] = [recorded, best].map(|replay| format(replay.peak_reserved_bytes));
    let effect = match change.effect {
        Effect::PassesFailure { step } => format!(
            "the allocation that failed{} succeeds{spare}. What the job needs after that was not recorded",
            in_step(step),
        ),
        Effect::Fits => format!("the job fits{spare}"),
        Effect::FewerRetries => format!(
            "the allocator reserves {after}, and retries {} instead of {}",
            counted(best.retries, "time"),
            recorded.retries,
        ),
        Effect::ReservesLess => format!("the allocator reserves {after} instead of {before}"),
    };
    sentences![
        action,
        format!("In a replay with {condition}, {effect}."),
        change.breaks_legacy_ipc.then_some(LEGACY_IPC),
    ]
}
