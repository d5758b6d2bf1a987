//! What is decided about a dry run across its ranks.

use memgauge_trace::{Ending, Trace};

use super::report::Fit;
use super::run::Run;
use super::summary::Summary;
use crate::detect::guesses::Guesses;
use crate::index::outcome::Outcome;
use crate::index::usage::UsageScan;
use crate::messages;

/// The steps before the one that a trace is in, and the most that a simulated device has reserved.
pub fn progress_of(trace: &Trace) -> Option<(u64, u64)> {
    let simulated = trace.devices.iter().filter(|device| device.simulated);
    let peaks = simulated.map(|device| UsageScan::of(device, &trace.steps).peak.reserved);
    // A process that has ended begins no further step.
    let has_ended = trace.capture().is_some_and(|it| matches!(it.ending, Ending::Closed(_)));
    Some((trace.steps.count().saturating_sub(has_ended.into()), peaks.max()?))
}

/// Whether a job that needs so much leaves less than 2% of the device.
pub(super) fn is_tight(needed: u64, capacity: u64) -> bool {
    capacity.saturating_sub(needed) < capacity / 50
}

impl Fit {
    /// Gives the verdict, once it is known whether every rank ran to its end.
    pub(super) fn decide(&mut self, is_complete: bool, capacity: u64) {
        let fits = self.fits.or(is_complete.then_some(true));
        let (needed, margin) = (self.needed_bytes.filter(|_| fits.is_some()), &self.margin);
        self.needed_bytes = needed;
        self.min_needed_bytes = needed.map(|bytes| bytes.saturating_sub(margin.less_bytes));
        self.max_needed_bytes = needed.map(|bytes| bytes.saturating_add(margin.more_bytes));
        self.depends_on_estimate = match fits {
            Some(true) => margin.more_bytes > 0 && self.max_needed_bytes > Some(capacity),
            Some(false) => {
                let least =
                    needed.or(self.needed_at_least).map(|it| it.saturating_sub(margin.less_bytes));
                margin.less_bytes > 0 && least.is_some_and(|bytes| bytes <= capacity)
            }
            None => false,
        };
        self.guesses.decide_verdict &= fits.is_some();
        self.fits = fits.filter(|_| !self.is_open());
    }

    /// Whether a real GPU could give the opposite verdict.
    pub(super) fn is_open(&self) -> bool {
        self.guesses.decide_verdict || self.depends_on_estimate
    }

    /// What the verdict rests on, in words. There is nothing to say without a verdict.
    pub fn basis(&self) -> Option<String> {
        let range = self.min_needed_bytes.zip(self.max_needed_bytes).map(Into::into);
        let torch = self.torch_version.as_deref();
        let text = messages::estimates::basis(range, &self.margin.causes, torch);
        Some(text).filter(|text| !text.is_empty() && (self.fits.is_some() || self.is_open()))
    }
}

impl Run {
    pub(super) fn guesses(&self) -> impl Iterator<Item = &Guesses> {
        self.devices().filter_map(|device| Some(&device.fit.as_ref()?.guesses))
    }

    /// Whether this dry run has a verdict that other guesses could change.
    pub fn needs_other_guesses(&self) -> bool {
        let ran_out = self.devices().any(|device| device.fatal_oom().is_some());
        (ran_out || self.end.is_complete_success())
            && self.guesses().any(|guesses| guesses.need_another_run(ran_out))
    }

    /// Names the guess that decided something, on the worst rank if it has one.
    pub fn guess_note(&self) -> Option<String> {
        let lead = self.lead()?.report;
        let has_failed = self.end.outcome == Outcome::Failed && lead.fatal_oom().is_none();
        let mut guesses = lead.fit.iter().map(|fit| &fit.guesses).chain(self.guesses());
        guesses.find_map(|guesses| messages::guesses::describe(guesses, has_failed))
    }

    /// The capture of a rank that was played to see whether it differs from rank 0, if it does not.
    pub fn redundant_capture(&self) -> Option<&str> {
        let first =
            self.summaries.iter().find(|it| it.end.is_some_and(|end| end.rank.is_some()))?;
        let control = self.summaries.iter().find(|summary| summary.is_control_rank)?;
        let figures = |summary: &Summary| {
            let device = &summary.lead()?.report;
            let fit = device.fit.as_ref()?;
            let other_peak = fit.guesses.other.as_ref().map(|other| other.peak_requested_bytes);
            let peaks =
                [device.peak_requested_bytes, device.peak_reserved_bytes, fit.overhead_bytes];
            let more = [fit.needed_bytes, other_peak].map(Option::unwrap_or_default);
            let ending = (summary.end?.outcome(), fit.fits, summary.findings.len());
            Some((ending, peaks.into_iter().chain(more)))
        };
        let ((ending, sizes), (control_ending, control_sizes)) =
            (figures(first)?, figures(control)?);
        // It may take up to 1% less, but no more.
        let is_alike = sizes.zip(control_sizes).all(|(a, b)| (a - a / 100..=a).contains(&b));
        (first.file.rank == 0 && ending == control_ending && is_alike)
            .then_some(&*control.file.path)
    }

    pub(super) fn played_ranks(&self) -> Option<String> {
        self.guesses().next()?;
        let known = || self.summaries.iter().filter_map(|summary| summary.end?.rank);
        let mut ranks: Vec<_> = known().map(|rank| rank.rank).collect();
        ranks.dedup();
        messages::guesses::played_ranks(&ranks, known().filter_map(|it| it.world_size).max()?)
    }
}
