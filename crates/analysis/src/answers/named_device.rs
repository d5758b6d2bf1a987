//! One device of a run, with the name and the headline that every presentation gives it.

use memgauge_units::size;

use super::report::{DeviceReport, FileReport, Finding};
use super::run::Run;
use crate::detect::Evidence;
use crate::messages::headlines::{self, DeviceContext, FitVerdict, When};

/// A device, with a name that tells it from the run's other devices.
#[derive(Debug, Clone)]
pub struct NamedDevice<'a> {
    /// The index of the device's file among the run's.
    pub file_index: usize,
    /// That file.
    pub file: &'a FileReport,
    /// The device's figures.
    pub report: &'a DeviceReport,
    /// A name such as `rank 3 (cuda:3)`.
    pub name: String,
}

impl Run {
    /// Each of [`Self::devices`], with its name.
    pub fn named_devices(&self) -> impl Iterator<Item = NamedDevice<'_>> {
        let (needs_file_names, has_ranks) = (self.needs_file_names(), self.has_ranks());
        let names = if needs_file_names { self.process_names() } else { Vec::new() };
        let devices = self.summaries.iter().enumerate().flat_map(|(file_index, summary)| {
            summary.devices.iter().map(move |device| (file_index, &summary.file, &device.report))
        });
        devices.map(move |(file_index, file, report)| {
            let context = match (needs_file_names, has_ranks) {
                (true, _) => DeviceContext::File(&names[file_index]),
                (_, true) => DeviceContext::Rank { rank: file.rank, pipeline_stage: file.stage() },
                _ => DeviceContext::OnlyProcess,
            };
            let name = headlines::device_name(report.device, report.simulated, context);
            NamedDevice { file_index, file, report, name }
        })
    }

    /// The device that a report leads with.
    pub fn lead(&self) -> Option<NamedDevice<'_>> {
        self.named_devices().nth(self.lead_index()?)
    }
}

impl NamedDevice<'_> {
    fn when(&self, step: Option<u64>) -> When {
        When { step, finished_steps: self.report.steps, is_inference: false }
    }

    /// Whether `finding` is about this device, or about its process or its rank as a whole.
    pub fn is_subject_of(&self, finding: &Finding) -> bool {
        finding.file.map_or(finding.rank == self.report.rank, |file| file == self.file_index)
            && finding.device.is_none_or(|device| device == self.report.device)
    }

    /// The device's peak, as a sentence.
    pub fn peak(&self) -> String {
        let is_inference = self.report.peaks_in_inference;
        let when = When { is_inference, ..self.when(self.report.peak_step) };
        let when = (self.report.events > 0).then_some(when);
        headlines::peak(&self.name, self.report.peak_requested_bytes, when)
    }

    /// The failure that ended the job, or else the device's peak.
    pub fn headline(&self) -> String {
        match self.report.fatal_oom() {
            Some(oom) => {
                let when = When { is_inference: oom.is_in_inference, ..self.when(oom.step) };
                headlines::fatal_failure(&self.name, when)
            }
            None => self.peak(),
        }
    }

    /// A sentence on the failed requests, if the job survived the last of them.
    pub fn survived_failures(&self) -> Option<String> {
        let oom = self.report.last_oom.as_ref().filter(|oom| oom.survived)?;
        Some(headlines::survived_failures(self.report.ooms, oom.step, oom.typed_cause))
    }

    /// The verdict of a dry run, given the run that it is part of.
    pub fn fit_verdict(&self, run: &Run) -> Option<FitVerdict> {
        let fit = self.report.fit.as_ref()?;
        let is_leak = |finding: &Finding| {
            matches!(*finding.evidence, Evidence::Leak(_))
                && finding.device == Some(self.report.device)
        };
        let sizes = fit.needed_bytes.zip(self.report.capacity_bytes);
        let is_tight =
            sizes.is_some_and(|(needed, capacity)| super::dry_run::is_tight(needed, capacity));
        Some(match fit.fits {
            Some(true) if !fit.saw_forward_pass => FitVerdict::OnlySetUpFits,
            Some(true) if run.findings.iter().any(is_leak) => FitVerdict::FitsUntilLeak,
            Some(true) if is_tight => FitVerdict::BarelyFits,
            Some(true) => FitVerdict::Fits,
            Some(false) => FitVerdict::DoesNotFit,
            None if fit.guesses.decide_verdict => FitVerdict::DependsOnGuess,
            None if fit.depends_on_estimate => FitVerdict::DependsOnEstimate,
            None if run.end.is_cut_short() => FitVerdict::Partial,
            None => FitVerdict::Unknown,
        })
    }

    /// The device's advice, without what its findings say already.
    pub fn advice(&self) -> Vec<&str> {
        self.report.separate_advice().map(|advice| &*advice.message).collect()
    }

    /// The device's main figures, each with a label.
    pub fn figures(&self) -> Vec<(&'static str, String)> {
        let (report, is_accelerator) = (self.report, self.report.is_accelerator());
        let figures = [
            ("Tensors at the peak", Some(size::format(report.peak_requested_bytes))),
            ("Reserved at most", is_accelerator.then(|| size::format(report.peak_reserved_bytes))),
            ("Headroom", report.headroom_bytes.filter(|_| is_accelerator).map(size::format)),
            ("Device", report.capacity_bytes.map(size::format)),
            ("Steps", (report.steps > 0).then(|| size::grouped(report.steps))),
            ("Events", Some(size::grouped(report.events))),
        ];
        figures.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
    }
}
