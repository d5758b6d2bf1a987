//! The summaries of all processes of one run, and what is decided across them.

use std::cmp::Reverse;

use memgauge_trace::Ending;
use serde::Serialize;

use super::logs::LoggedOom;
use super::report::{DeviceReport, FileReport, Finding};
use super::summary::{DeviceSummary, Summary};
use crate::detect::Evidence;
use crate::index::gc_pauses::{GcPauses, JobPauses};
use crate::index::job::{JobIndex, RankPeak};
use crate::index::outcome::JobEnd;
use crate::messages::headlines;

/// The summaries of one run's processes.
#[derive(Debug)]
pub struct Run {
    pub(super) summaries: Vec<Summary>,
    /// The most urgent kind comes first, and within a kind the largest finding.
    pub(super) findings: Vec<Finding>,
    pub(super) gc: Option<GcPauses>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
    /// The failures in those of them that are logs, which only a report uses.
    pub logs: Vec<LoggedOom>,
    /// The captures of earlier runs that were left out, oldest first.
    pub earlier: Vec<String>,
    /// Notes that the command that ran the job adds to the report.
    pub launch_notes: Vec<String>,
    /// How the job ended.
    pub end: JobEnd,
    /// Whether some file does not say its rank, and was given its position among the files instead.
    has_guessed_ranks: bool,
}

/// One file of a run.
#[derive(Debug)]
pub struct RunFile {
    /// The file's path.
    pub path: String,
    /// The file's rank, or else its position among the files.
    pub rank: u32,
    /// Whether `rank` is a true rank, and not a position.
    pub rank_is_known: bool,
    /// What the file holds.
    pub summary: Summary,
}

/// A file that could not be read.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Unreadable {
    /// The file's path.
    pub path: String,
    /// Why it could not be read.
    pub message: String,
}

impl Run {
    /// The run that `files` make up. `is_whole_folder` says that the user did not choose among the
    /// files, so that a rank with no file is worth reporting.
    pub fn new(files: Vec<RunFile>, is_whole_folder: bool) -> Self {
        let summaries = || files.iter().map(|file| &file.summary);
        let ends: Vec<_> = summaries().filter_map(|summary| summary.end).collect();
        let is_dry_run = summaries().flat_map(|it| &it.devices).any(|it| it.report.simulated);
        let mut run = Self {
            summaries: Vec::new(),
            findings: Vec::new(),
            gc: None,
            unreadable: Vec::new(),
            logs: Vec::new(),
            earlier: Vec::new(),
            launch_notes: Vec::new(),
            end: JobEnd::of(&ends, is_whole_folder && !is_dry_run),
            has_guessed_ranks: files.iter().any(|file| !file.rank_is_known),
        };
        files.into_iter().for_each(|file| run.add(file));

        let job = run.job_index();
        let across_ranks = Evidence::on_job(&job);
        run.gc = job.pauses.map(|pauses| pauses.figures);
        run.findings.extend(across_ranks.into_iter().map(|found| Finding::new(found, None, &[])));
        run.findings.sort_by_key(|finding| finding.evidence.order());
        run
    }

    fn add(&mut self, RunFile { path, rank, mut summary, .. }: RunFile) {
        (summary.file.path, summary.file.rank) = (path, rank);
        for device in &mut summary.devices {
            device.report.rank = rank;
            if let Some(fit) = &mut device.report.fit {
                fit.decide(
                    self.end.is_complete_success(),
                    device.report.capacity_bytes.unwrap_or(0),
                );
            }
        }
        let file = Some(self.summaries.len());
        self.findings.extend(summary.findings.drain(..).map(|it| Finding { rank, file, ..it }));
        self.summaries.push(summary);
    }

    fn job_index(&self) -> JobIndex<'_> {
        let with_ranks = self.summaries.iter().filter(|_| !self.has_guessed_ranks);
        let peaks = with_ranks.filter_map(|summary| {
            let report = &summary.lead()?.report;
            Some(RankPeak {
                rank: report.rank,
                pipeline_stage: summary.file.stage(),
                device_kind: report.device.kind,
                bytes: report.peak_requested_bytes,
                step: report.peak_step,
                holders: &report.holders,
            })
        });
        let pauses =
            self.summaries.iter().filter_map(|it| Some((it.file.rank, it.pauses.as_ref()?)));
        JobIndex {
            is_simulated: self.devices().any(|device| device.simulated),
            peaks: peaks.collect(),
            pauses: JobPauses::of(&pauses.collect::<Vec<_>>()),
        }
    }

    /// Whether no file was read.
    pub fn is_empty(&self) -> bool {
        self.summaries.is_empty()
    }

    /// Whether some process is still recording.
    pub fn is_running(&self) -> bool {
        self.summaries.iter().filter_map(|it| it.end).any(|end| end.ending == Ending::Running)
    }

    /// Whether any file is from a rank other than 0.
    pub fn has_ranks(&self) -> bool {
        self.files().any(|file| file.rank != 0)
    }

    /// Whether the files must be told apart by name, because their ranks are unknown or repeated.
    pub fn needs_file_names(&self) -> bool {
        let repeats = self.summaries.windows(2).any(|pair| pair[0].file.rank == pair[1].file.rank);
        self.summaries.len() > 1 && (self.has_guessed_ranks || repeats)
    }

    /// A name for each file: its rank, or else as much of its path as tells it from the others, with
    /// its script.
    pub fn process_names(&self) -> Vec<String> {
        let paths: Vec<_> = self.files().map(|file| &*file.path).collect();
        let needs_file_names = self.needs_file_names();
        let name = |file: &FileReport| match needs_file_names {
            true => headlines::file_name(&file.path, &paths, file.program.as_deref()),
            false => format!("rank {}", file.rank),
        };
        self.files().map(name).collect()
    }

    /// Which of `names` a finding is about, unless there is only one process.
    pub fn process_of(&self, finding: &Finding, names: &[String]) -> Option<String> {
        let by_rank = || format!("rank {}", finding.rank);
        let name = finding.file.map_or_else(by_rank, |file| names[file].clone());
        (self.has_ranks() || self.needs_file_names()).then_some(name)
    }

    pub(super) fn device_summaries(&self) -> impl Iterator<Item = &DeviceSummary> + Clone {
        self.summaries.iter().flat_map(|summary| &summary.devices)
    }

    /// The files that were read, by rank.
    pub fn files(&self) -> impl Iterator<Item = &FileReport> {
        self.summaries.iter().map(|summary| &summary.file)
    }

    /// Every device, with all of its holders.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceReport> {
        self.device_summaries().map(|device| &device.report)
    }

    /// The file of `rank`. With no rank, it is the file of the device that a report leads with.
    pub fn file_of(&self, rank: Option<u32>) -> Option<&FileReport> {
        match rank {
            Some(rank) => self.files().find(|file| file.rank == rank),
            None => self.lead().map(|lead| lead.file).or(self.files().next()),
        }
    }

    /// The index in [`Self::devices`] of the device that a report leads with. That is one that ran
    /// out of memory, or else the accelerator with the highest peak, or else the CPU.
    pub fn lead_index(&self) -> Option<usize> {
        let lead = self.devices().enumerate().min_by_key(|(_, device)| Reverse(device.urgency()));
        lead.map(|(index, _)| index)
    }

    /// The name of the program, or else that of the file that a report leads with.
    pub fn title(&self) -> &str {
        let Some(file) = self.file_of(None) else { return "" };
        let program = file.program.as_deref().and_then(|path| path.rsplit(['/', '\\']).next());
        program.unwrap_or(file.name())
    }
}
