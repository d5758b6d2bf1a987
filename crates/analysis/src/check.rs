//! `memgauge check`: a run held to limits.

use memgauge_units::size::format;
use serde::Serialize;

use crate::{DeviceReport, FindingKind, Outcome, Run, SCHEMA, Unreadable};

/// What a run must keep to.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits<'a> {
    /// For the requested peak.
    pub max_peak: Option<u64>,
    /// For the reserved peak.
    pub max_reserved: Option<u64>,
    /// A run, and the bytes by which its requested peak may be passed. By default a hundredth.
    pub baseline: Option<(&'a Run, Option<u64>)>,
    /// Whether it must be free of leaks.
    pub no_leaks: bool,
}

/// What `memgauge check` says.
#[derive(Debug, Clone, Serialize)]
pub struct Check {
    /// [`SCHEMA`].
    pub schema: u32,
    /// False if any check failed, and otherwise `None` if any could not be decided.
    pub passed: Option<bool>,
    /// Each check.
    pub checks: Vec<Verdict>,
    /// As in the report.
    pub unreadable: Vec<Unreadable>,
}

/// One check.
#[derive(Debug, Clone, Serialize)]
pub struct Verdict {
    /// `completed`, `max_peak`, `max_reserved`, `baseline`, `no_leaks` or `readable`.
    pub name: &'static str,
    /// `None` if there is too little to go on.
    pub passed: Option<bool>,
    /// Why, in words.
    pub message: String,
}

impl Run {
    /// The answer of `memgauge check`.
    pub fn check(&self, limits: Limits<'_>) -> Check {
        let mut checks = vec![self.completed()];
        checks.extend(
            limits
                .max_peak
                .map(|it| self.within("max_peak", "requested", it, |it| it.peak_requested_bytes)),
        );
        checks.extend(
            limits
                .max_reserved
                .map(|it| self.within("max_reserved", "reserved", it, |it| it.peak_reserved_bytes)),
        );
        checks
            .extend(limits.baseline.map(|(baseline, tolerance)| self.against(baseline, tolerance)));
        checks.extend(limits.no_leaks.then(|| self.leak_free()));
        // A rank that cannot be read might be the one over the limit.
        let runs = [self].into_iter().chain(limits.baseline.map(|(baseline, _)| baseline));
        checks.extend(runs.flat_map(|run| &run.unreadable).next().map(|file| Verdict {
            name: "readable",
            passed: None,
            message: format!("{} cannot be read, and may hold part of the run.", file.path),
        }));
        let passed = match checks.iter().any(|it| it.passed == Some(false)) {
            true => Some(false),
            false => checks.iter().all(|it| it.passed.is_some()).then_some(true),
        };
        Check { schema: SCHEMA, passed, checks, unreadable: self.unreadable.clone() }
    }

    /// The peak of a job that died says nothing of what it needs.
    fn completed(&self) -> Verdict {
        let oom = self.devices().find_map(|it| Some((it, it.fatal_oom()?)));
        let ending = self.end.message();
        let (passed, message) = match (oom, ending) {
            (Some((device, oom)), _) => {
                (Some(false), format!("{} ran out of memory. {}", name(device), oom.message))
            }
            (_, Some(ending)) if self.end.outcome.is_failure() => (Some(false), ending),
            _ if self.worst().is_none() => (None, "No memory was recorded.".into()),
            (_, Some(ending))
                if matches!(self.end.outcome, Outcome::Running | Outcome::Unknown) =>
            {
                (None, ending)
            }
            _ if !self.end.is_recorded_to_the_end => (
                None,
                "The recording ends before the job did, so a later peak may be missing.".into(),
            ),
            (_, Some(ending)) => (Some(true), format!("{ending} It did not run out of memory.")),
            (_, None) => (Some(true), "The job did not run out of memory.".into()),
        };
        Verdict { name: "completed", passed, message }
    }

    fn within(
        &self,
        check: &'static str,
        what: &str,
        limit: u64,
        peak: fn(&DeviceReport) -> u64,
    ) -> Verdict {
        let fullest = self.devices().max_by_key(|it| (it.device_type != "cpu", peak(it)));
        let Some(device) = fullest else {
            return Verdict { name: check, passed: None, message: "There is no peak.".into() };
        };
        let (bytes, by) = (peak(device), format(peak(device).abs_diff(limit)));
        let side = if bytes > limit { "over" } else { "under" };
        let mut message = format!(
            "{} peaked at {} {what}, {by} {side} {}.",
            name(device),
            format(bytes),
            format(limit)
        );
        let mut passed = Some(bytes <= limit);
        if let Some(largest) = device.holders.first().filter(|_| bytes > limit) {
            message +=
                &format!(" The most, {}, came from {}.", format(largest.bytes), largest.place());
        } else if device.events == 0 {
            passed = None;
            message += " But with no history, that is only the state at the dump.";
        }
        Verdict { name: check, passed, message }
    }

    fn against(&self, baseline: &Run, tolerance: Option<u64>) -> Verdict {
        let Some(diff) = baseline.diff(self) else {
            return Verdict {
                name: "baseline",
                passed: None,
                message: "There are not two peaks to compare.".into(),
            };
        };
        let [before, after] = [&diff.before, &diff.after].map(|it| it.peak_requested_bytes);
        let tolerance = tolerance.unwrap_or(before / 100);
        let passed = after <= before.saturating_add(tolerance);
        let mut message = format!(
            "The peak went from {} to {}, and may grow by {}.",
            format(before),
            format(after),
            format(tolerance)
        );
        for change in diff.changes.iter().filter(|it| !passed && it.delta_bytes > 0).take(3) {
            message += &format!(
                " {} more came from {}.",
                format(change.delta_bytes.unsigned_abs()),
                change.place
            );
        }
        let is_comparable = diff.before.device_type == diff.after.device_type;
        if !is_comparable {
            message = format!(
                "The baseline is of {}, and this run of {}.",
                diff.before.device_type, diff.after.device_type
            );
        }
        Verdict { name: "baseline", passed: is_comparable.then_some(passed), message }
    }

    fn leak_free(&self) -> Verdict {
        let leaks = self.leaks();
        let (passed, message) = match leaks.findings.iter().find(|it| it.kind == FindingKind::Leak)
        {
            Some(leak) => (Some(false), leak.message.clone()),
            None if leaks.conclusive => {
                (Some(true), format!("No site grew over {}.", crate::counted(leaks.steps, "step")))
            }
            None => (None, leaks.notes.join(" ")),
        };
        Verdict { name: "no_leaks", passed, message }
    }
}

fn name(device: &DeviceReport) -> String {
    format!("Rank {} ({})", device.rank, device.device_name())
}
