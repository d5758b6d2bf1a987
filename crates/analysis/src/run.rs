use std::cmp::Reverse;

use memgauge_trace::{Ending, Interner};

use crate::outcome::JobEnd;
use crate::summary::DeviceSummary;
use crate::{
    DevicePeak, DeviceReport, Diff, FileReport, Finding, FindingKind, GcPauses, Grouping, Leaks,
    NO_FORWARD_PASS, Peak, Report, SCHEMA, Summary, Unreadable, diff, holders, imbalance, pauses,
};

/// How many holders a report lists for each device. `peak` lists them all.
const REPORTED_HOLDERS: usize = 20;

/// The summaries of one run's processes.
#[derive(Debug)]
pub struct Run {
    pub(crate) summaries: Vec<Summary>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
    /// The captures of earlier runs that were left out, oldest first.
    pub earlier: Vec<String>,
    /// What the command that ran the job has to add to its report.
    pub launch_notes: Vec<String>,
    /// How the job ended.
    pub end: JobEnd,
    /// Whether some rank is only a file's place among the others.
    guessed_ranks: bool,
}

/// One file of a run.
#[derive(Debug)]
pub struct RunFile {
    /// Its path.
    pub path: String,
    /// Its rank, or else its place among the files.
    pub rank: u32,
    /// False if `rank` is only a place.
    pub rank_is_known: bool,
    /// What it holds.
    pub summary: Summary,
}

impl Run {
    /// The run that `files` make up. `is_whole_folder` says that the user did not pick among them,
    /// so that a rank with no file is worth a word.
    pub fn new(files: Vec<RunFile>, is_whole_folder: bool) -> Self {
        let summaries = || files.iter().map(|it| &it.summary);
        let ends: Vec<_> = summaries().filter_map(|it| it.end).collect();
        let is_dry_run = summaries().flat_map(|it| &it.devices).any(|it| it.report.simulated);
        let end = JobEnd::of(&ends, is_whole_folder && !is_dry_run);
        let (unreadable, earlier, launch_notes) = Default::default();
        let mut run = Self {
            summaries: Vec::new(),
            unreadable,
            earlier,
            launch_notes,
            end,
            guessed_ranks: false,
        };
        files.into_iter().for_each(|file| run.add(file));
        run
    }

    fn add(&mut self, RunFile { path, rank, rank_is_known, mut summary }: RunFile) {
        self.guessed_ranks |= !rank_is_known;
        (summary.file.path, summary.file.rank) = (path, rank);
        let came_through = self.end.outcome.is_success() && self.end.is_recorded_to_the_end;
        for device in &mut summary.devices {
            device.report.rank = rank;
            device.leaks.leaks.iter_mut().for_each(|leak| leak.rank = rank);
            if let Some(fit) = &mut device.report.fit {
                fit.fits = fit.fits.or(came_through.then_some(true));
            }
        }
        let file = Some(self.summaries.len());
        summary.findings.iter_mut().for_each(|finding| (finding.rank, finding.file) = (rank, file));
        self.summaries.push(summary);
    }

    /// Whether no file was read.
    pub fn is_empty(&self) -> bool {
        self.summaries.is_empty()
    }

    /// Whether some process is still recording.
    pub fn is_running(&self) -> bool {
        self.summaries.iter().filter_map(|it| it.end).any(|it| it.ending == Ending::Running)
    }

    /// Whether any file is of a rank other than 0.
    pub fn has_ranks(&self) -> bool {
        self.summaries.iter().any(|it| it.file.rank != 0)
    }

    fn summaries(&self) -> impl Iterator<Item = &DeviceSummary> {
        self.summaries.iter().flat_map(|summary| &summary.devices)
    }

    /// The files that were read, by rank.
    pub fn files(&self) -> impl Iterator<Item = &FileReport> {
        self.summaries.iter().map(|it| &it.file)
    }

    /// Every device with all of its holders.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceReport> {
        self.summaries().map(|it| &it.report)
    }

    /// [`Self::devices`], each with its file.
    pub fn files_and_devices(&self) -> impl Iterator<Item = (&FileReport, &DeviceReport)> {
        self.summaries
            .iter()
            .flat_map(|it| it.devices.iter().map(|device| (&it.file, &device.report)))
    }

    /// The file of `rank`, or else that of the worst device.
    pub fn file_of(&self, rank: Option<u32>) -> Option<&FileReport> {
        let mut files = self.files();
        let mut by_device = self.files_and_devices().map(|it| it.0);
        match rank {
            Some(rank) => files.find(|file| file.rank == rank),
            None => self.worst().and_then(|place| by_device.nth(place)).or(files.next()),
        }
    }

    /// For each of [`Self::devices`], its file, where ranks would not tell the files apart.
    pub fn telling_paths(&self) -> Option<Vec<&str>> {
        let repeated = self.summaries.windows(2).any(|pair| pair[0].file.rank == pair[1].file.rank);
        let paths = self.files_and_devices().map(|it| &*it.0.path);
        (self.summaries.len() > 1 && (self.guessed_ranks || repeated)).then(|| paths.collect())
    }

    /// The place in [`Self::devices`] of the one to look at first: one that ran out of memory, then
    /// an accelerator, then the highest peak.
    pub fn worst(&self) -> Option<usize> {
        let ranked = self.devices().enumerate().min_by_key(|(_, it)| Reverse(it.urgency()));
        ranked.map(|(place, _)| place)
    }

    fn gc(&self) -> (Option<GcPauses>, Option<Finding>) {
        let ranks: Vec<_> = self
            .summaries
            .iter()
            .filter_map(|it| Some((it.file.rank, it.pauses.as_ref()?)))
            .collect();
        pauses::of_job(&ranks).map(|(job, finding)| (Some(job), finding)).unwrap_or_default()
    }

    /// The most urgent kind first, and within a kind the largest.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let fullest = self
            .summaries
            .iter()
            .filter(|_| !self.guessed_ranks)
            .filter_map(|summary| Some((&summary.file, &summary.lead()?.report)));
        let mut findings: Vec<_> =
            self.summaries.iter().flat_map(|it| it.findings.clone()).collect();
        findings.extend(imbalance::find(&fullest.collect::<Vec<_>>()));
        findings.extend(self.gc().1);
        findings.sort_by_key(|it| {
            (it.kind, Reverse(it.bytes.filter(|_| it.kind != FindingKind::Truncated)))
        });
        findings
    }

    /// The answer of `memgauge report`.
    pub fn report(&self) -> Report {
        let abridged = |device: &DeviceReport| {
            let mut device = device.clone();
            holders::abridge(&mut device.holders, REPORTED_HOLDERS);
            device.kinds.iter_mut().for_each(|kind| kind.inside.clear());
            if let Some(oom) = &mut device.last_oom {
                holders::abridge(&mut oom.holders, REPORTED_HOLDERS);
                holders::abridge(&mut oom.culprits, REPORTED_HOLDERS);
            }
            device
        };
        Report {
            schema: SCHEMA,
            outcome: self.end.outcome,
            outcome_message: self.end.message(),
            devices: self.devices().map(abridged).collect(),
            findings: self.findings(),
            gc: self.gc().0,
            notes: self.set_up_note().into_iter().chain(self.notes(true)).collect(),
            other_notes: self.notes(false),
            files: self.summaries.iter().map(|summary| summary.file.clone()).collect(),
            unreadable: self.unreadable.clone(),
        }
    }

    /// The answer of `memgauge peak`.
    pub fn peak(&self, by: Grouping) -> Peak {
        let devices = self.summaries().map(|device| {
            let holders = match by {
                Grouping::Line | Grouping::File => {
                    holders::group(device.report.holders.clone(), by)
                }
                Grouping::Module => device.modules.clone(),
                Grouping::Kind => device.report.kinds.clone(),
                Grouping::Phase => device.phases.clone(),
            };
            DevicePeak { holders, ..bare_peak(&device.report) }
        });
        Peak { schema: SCHEMA, by, devices: devices.collect(), unreadable: self.unreadable.clone() }
    }

    /// The answer of `memgauge leaks`.
    pub fn leaks(&self) -> Leaks {
        let mut leaks: Vec<_> = self.summaries().flat_map(|it| it.leaks.leaks.clone()).collect();
        leaks.sort_by_key(|it| Reverse(it.bytes_per_step));
        let mut findings = self.findings();
        findings.retain(|it| {
            matches!(it.kind, FindingKind::Leak | FindingKind::Cycle | FindingKind::HostGrowth)
        });
        // Beside an accelerator, the CPU may have too few events to tell anything.
        let has_accelerator = self.devices().any(|it| it.device_type != "cpu");
        let told: Vec<_> = self
            .summaries()
            .filter(|it| (it.report.device_type != "cpu") == has_accelerator)
            .map(|it| &it.leaks)
            .collect();
        let told = told.into_iter();
        let doubts: Interner<_> = told.clone().filter_map(|it| it.doubt.clone()).collect();
        let mut notes: Vec<_> = doubts.into_iter().collect();
        notes.extend(self.worst().is_none().then(|| "No memory was recorded.".to_owned()));
        let longest = told.max_by_key(|it| it.steps);
        Leaks {
            schema: SCHEMA,
            conclusive: notes.is_empty(),
            steps: longest.map_or(0, |it| it.steps),
            steps_inferred: longest.is_some_and(|it| it.steps_inferred),
            leaks,
            findings,
            notes,
            unreadable: self.unreadable.clone(),
        }
    }

    /// The answer of `memgauge diff`, from this run to `later`. `None` unless both had memory.
    pub fn diff(&self, later: &Self) -> Option<Diff> {
        let (before, after) =
            (self.devices().nth(self.worst()?)?, later.devices().nth(later.worst()?)?);
        let mut notes = Vec::new();
        if before.device_type != after.device_type {
            notes.push(format!(
                "This compares {} with {}.",
                before.device_name(),
                after.device_name()
            ));
        }
        for (which, device) in [("first", before), ("second", after)] {
            if device.fatal_oom().is_some() {
                notes.push(format!(
                    "The {which} run ran out of memory, so it never reached its true peak."
                ));
            } else if device.events == 0 {
                notes.push(format!(
                    "The {which} has no history, so its peak is only the state at the dump."
                ));
            }
        }
        Some(Diff {
            schema: SCHEMA,
            before: bare_peak(before),
            after: bare_peak(after),
            delta_bytes: diff::delta(before.peak_requested_bytes, after.peak_requested_bytes),
            changes: diff::changes(&before.holders, &after.holders),
            notes,
            unreadable: [&self.unreadable[..], &later.unreadable].concat(),
        })
    }

    fn set_up_note(&self) -> Option<String> {
        let mut fits = self.devices().filter_map(|it| it.fit.as_ref()).peekable();
        let only_set_up =
            fits.peek().is_some() && fits.all(|it| it.fits == Some(true) && !it.saw_forward_pass);
        only_set_up.then(|| NO_FORWARD_PASS.to_owned())
    }

    /// Each note once, led by its ranks unless it holds for all.
    fn notes(&self, with_endings: bool) -> Vec<String> {
        let mut notes = Interner::<&str>::default();
        let mut ranks: Vec<Vec<u32>> = Vec::new();
        for summary in &self.summaries {
            let is_wanted = |it: &&String| with_endings || summary.ending_note.as_ref() != Some(it);
            for note in summary.notes.iter().filter(is_wanted) {
                let (place, _) = notes.insert_full(note);
                ranks.resize(ranks.len().max(place + 1), Vec::new());
                ranks[place].push(summary.file.rank);
            }
        }
        let shown = notes.iter().zip(ranks).map(|(note, ranks)| match ranks[..] {
            _ if ranks.len() == self.summaries.len() => (*note).to_owned(),
            [rank] => format!("Rank {rank}: {note}"),
            _ => format!("Rank {} and {} more: {note}", ranks[0], ranks.len() - 1),
        });
        let earlier = self.earlier.last().map(|latest| match self.earlier.len() {
            1 => format!("A capture of an earlier run was left out: {latest}"),
            count => {
                format!("{count} captures of earlier runs were left out. The latest is {latest}")
            }
        });
        self.launch_notes.iter().cloned().chain(shown).chain(earlier).collect()
    }
}

fn bare_peak(device: &DeviceReport) -> DevicePeak {
    DevicePeak {
        rank: device.rank,
        pid: device.pid,
        device_type: device.device_type,
        device_index: device.device_index,
        peak_requested_bytes: device.peak_requested_bytes,
        peak_step: device.peak_step,
        kinds_inferred: device.kinds_inferred,
        holders: Vec::new(),
    }
}
