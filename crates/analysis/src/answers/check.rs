//! The answer of `memgauge check`: whether a run keeps to its limits.

use memgauge_trace::Rerun;
use serde::Serialize;

use super::SCHEMA;
use super::leaks::Leaks;
use super::report::{DeviceReport, Fit};
use super::run::{Run, Unreadable};
use crate::detect::Evidence;
use crate::index::outcome::Outcome;
use crate::index::peak_changes;
use crate::messages::check::{self as messages, PeakAgainstLimit, Reason};

/// How many of the sites that grew are named when a run exceeds its baseline.
const NAMED_SITES: usize = 3;

/// What a run must keep to.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits<'a> {
    /// The limit on the requested peak.
    pub max_peak: Option<u64>,
    /// The limit on the reserved peak.
    pub max_reserved: Option<u64>,
    /// A run whose requested peak may not be exceeded.
    pub baseline: Option<&'a Run>,
    /// The bytes by which the baseline may be exceeded all the same. The default is 1% of it.
    pub tolerance: Option<u64>,
    /// Whether the run must be free of leaks.
    pub no_leaks: bool,
}

/// What `memgauge check` says.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Check {
    /// [`SCHEMA`].
    pub schema: u32,
    /// It is false if any check failed, and otherwise `None` if any could not be decided.
    pub passed: Option<bool>,
    /// The verdict of each check.
    pub checks: Vec<Verdict>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
}

/// The verdict of one check.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Verdict {
    /// `completed`, `max_peak`, `max_reserved`, `baseline`, `no_leaks` or `readable`.
    pub name: &'static str,
    /// It is `None` if there is not enough data to decide.
    pub passed: Option<bool>,
    /// The reason, in words.
    pub message: String,
}

impl Verdict {
    fn new(name: &'static str, passed: Option<bool>, reason: Reason<'_>) -> Self {
        Self { name, passed, message: messages::describe(&reason) }
    }
}

impl Run {
    /// The answer of `memgauge check`.
    pub fn check(&self, limits: Limits<'_>) -> Check {
        let mut checks = vec![self.completed()];
        checks.extend(limits.max_peak.map(|limit| self.peak_within("max_peak", false, limit)));
        checks
            .extend(limits.max_reserved.map(|limit| self.peak_within("max_reserved", true, limit)));
        checks.extend(limits.baseline.map(|baseline| self.against(baseline, limits.tolerance)));
        checks.extend(limits.no_leaks.then(|| self.free_of_leaks()));
        // A rank that cannot be read might be the one that is over the limit.
        let mut unreadable =
            [self].into_iter().chain(limits.baseline).flat_map(|run| &run.unreadable);
        if let Some(file) = unreadable.next() {
            checks.push(Verdict::new("readable", None, Reason::Unreadable { path: &file.path }));
        }
        let passed = match checks.iter().any(|check| check.passed == Some(false)) {
            true => Some(false),
            false => checks.iter().all(|check| check.passed.is_some()).then_some(true),
        };
        Check { schema: SCHEMA, passed, checks, unreadable: self.unreadable.clone() }
    }

    /// This is always checked, because the peak of a job that died says nothing of what it needs.
    fn completed(&self) -> Verdict {
        let fatal_failure = self.findings.iter().find_map(|finding| match &*finding.evidence {
            Evidence::OutOfMemory(failure) if !failure.survived => Some((finding.rank, failure)),
            _ => None,
        });
        let end = &self.end;
        let fit = self.lead().and_then(|lead| lead.report.fit.as_ref());
        let is_open = fit.is_some_and(|fit| fit.guesses.decide_verdict);
        let estimated = fit.filter(|fit| fit.depends_on_estimate);
        let (passed, reason) = match (fatal_failure, end.outcome) {
            _ if is_open => (Some(false), Reason::CannotTell(self.guess_note())),
            _ if estimated.is_some() => {
                (Some(false), Reason::CannotTell(estimated.and_then(Fit::basis)))
            }
            (Some((rank, failure)), _) => (Some(false), Reason::RanOutOfMemory { rank, failure }),
            (_, Outcome::Failed | Outcome::Killed) => (Some(false), Reason::DidNotFinish(end)),
            _ if self.lead_index().is_none() => (None, Reason::NoMemory),
            // Only a capture has a deciding process. A snapshot never says how its job ended.
            (_, Outcome::Running | Outcome::Unknown) if end.decided_by.is_some() => {
                (None, Reason::DidNotFinish(end))
            }
            _ if !end.is_recorded_to_the_end => (None, Reason::RecordingEndsEarly),
            _ => (Some(true), Reason::Completed(end)),
        };
        Verdict::new("completed", passed, reason)
    }

    fn peak_within(&self, name: &'static str, is_reserved: bool, limit: u64) -> Verdict {
        let peak = |device: &DeviceReport| match is_reserved {
            true => device.peak_reserved_bytes,
            false => device.peak_requested_bytes,
        };
        let Some(fullest) = self.devices().max_by_key(|it| (it.is_accelerator(), peak(it))) else {
            return Verdict::new(name, None, Reason::NoMemory);
        };
        let (bytes, has_history) = (peak(fullest), fullest.events > 0);
        let mut others = self.guesses().filter_map(|guesses| guesses.other.as_ref());
        let is_over = |other: &Rerun| match is_reserved {
            true => other.peak_reserved_bytes > limit,
            false => other.peak_requested_bytes > limit,
        };
        if bytes <= limit && others.any(is_over) {
            return Verdict::new(name, Some(false), Reason::CannotTell(self.guess_note()));
        }
        // With no history, the true peak may have been higher than the state that is known.
        let passed = if bytes > limit { Some(false) } else { has_history.then_some(true) };
        let figures = PeakAgainstLimit {
            rank: fullest.rank,
            device: fullest.device,
            is_reserved,
            bytes,
            limit,
            largest_holder: fullest.holders.first(),
            has_history,
        };
        Verdict::new(name, passed, Reason::Peak(figures))
    }

    fn against(&self, baseline: &Run, tolerance: Option<u64>) -> Verdict {
        let (Some(old), Some(new)) = (baseline.lead(), self.lead()) else {
            return Verdict::new("baseline", None, Reason::NoPeaksToCompare);
        };
        let (old, new) = (old.report, new.report);
        if old.device.kind != new.device.kind {
            let reason =
                Reason::DifferentDevices { baseline: old.device.kind, run: new.device.kind };
            return Verdict::new("baseline", None, reason);
        }
        let (before, after) = (old.peak_requested_bytes, new.peak_requested_bytes);
        let tolerance = tolerance.unwrap_or(before / 100);
        let passed = after <= before.saturating_add(tolerance);
        let mut growth =
            peak_changes::between(&old.holders, &new.holders, peak_changes::Code::Edited);
        growth.retain(|change| !passed && change.delta_bytes > 0);
        growth.truncate(NAMED_SITES);
        let reason = Reason::Baseline { before, after, tolerance, growth: &growth };
        Verdict::new("baseline", Some(passed), reason)
    }

    fn free_of_leaks(&self) -> Verdict {
        let leak = self.findings.iter().find_map(|finding| match &*finding.evidence {
            Evidence::Leak(leak) => Some(leak),
            _ => None,
        });
        let doubts = self.leak_doubts();
        let (passed, reason) = match leak {
            Some(leak) => (Some(false), Reason::Leaks(leak)),
            None if self.lead_index().is_none() => (None, Reason::NoMemory),
            None if doubts.is_empty() => {
                let Leaks { steps, iterations, .. } = self.leaks();
                (Some(true), Reason::NoLeaks { steps, iterations })
            }
            None => (None, Reason::LeaksUndecided(&doubts)),
        };
        Verdict::new("no_leaks", passed, reason)
    }
}
