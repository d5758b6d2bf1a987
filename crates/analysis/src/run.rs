use memgauge_trace::Interner;

use crate::{
    DevicePeak, DeviceReport, FileReport, Grouping, Peak, Report, SCHEMA, Summary, Unreadable,
    holders,
};

/// How many holders a report lists for each device. `peak` lists them all.
const REPORTED_HOLDERS: usize = 20;

/// The summaries of one run's processes.
#[derive(Debug, Default)]
pub struct Run {
    summaries: Vec<Summary>,
    /// The files that could not be read.
    pub unreadable: Vec<Unreadable>,
    /// The captures of earlier runs that were left out, oldest first.
    pub earlier: Vec<String>,
    /// Whether some rank is only a file's place among the others.
    guessed_ranks: bool,
}

impl Run {
    /// Adds the summary of the file at `path`.
    pub fn add(&mut self, path: String, rank: u32, rank_is_known: bool, mut summary: Summary) {
        self.guessed_ranks |= !rank_is_known;
        (summary.file.path, summary.file.rank) = (path, rank);
        summary.devices.iter_mut().for_each(|device| device.rank = rank);
        summary.gaps.findings.iter_mut().for_each(|finding| finding.rank = rank);
        self.summaries.push(summary);
    }

    /// Whether no file was read.
    pub fn is_empty(&self) -> bool {
        self.summaries.is_empty()
    }

    /// Whether `--steps` ended some process, and every process that took steps.
    pub fn reached_step_limit(&self) -> bool {
        let trained =
            |it: &&Summary| it.reached_step_limit || it.devices.iter().any(|it| it.steps > 0);
        let mut trainers = self.summaries.iter().filter(trained).peekable();
        trainers.peek().is_some() && trainers.all(|it| it.reached_step_limit)
    }

    /// Every device with all of its holders.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceReport> {
        self.summaries.iter().flat_map(|summary| &summary.devices)
    }

    /// The file of `rank`, or else that of the worst device.
    pub fn file_of(&self, rank: Option<u32>) -> Option<&FileReport> {
        let mut files = self.summaries.iter().map(|it| &it.file);
        let mut by_device =
            self.summaries.iter().flat_map(|it| it.devices.iter().map(|_| &it.file));
        match rank {
            Some(rank) => files.find(|file| file.rank == rank),
            None => self.worst().and_then(|place| by_device.nth(place)).or(files.next()),
        }
    }

    /// For each of [`Self::devices`], its file, where ranks would not tell the files apart.
    pub fn telling_paths(&self) -> Option<Vec<&str>> {
        let repeated = self.summaries.windows(2).any(|pair| pair[0].file.rank == pair[1].file.rank);
        let paths = self.summaries.iter().flat_map(|it| it.devices.iter().map(|_| &*it.file.path));
        (self.summaries.len() > 1 && (self.guessed_ranks || repeated)).then(|| paths.collect())
    }

    /// The place in [`Self::devices`] of the one to look at first: one that ran out of memory, then
    /// an accelerator, then the highest peak.
    pub fn worst(&self) -> Option<usize> {
        let urgency = |it: &DeviceReport| {
            (it.fatal_oom().is_some(), it.device_type != "cpu", it.peak_requested_bytes)
        };
        let ranked =
            self.devices().enumerate().min_by_key(|(_, it)| std::cmp::Reverse(urgency(it)));
        ranked.map(|(place, _)| place)
    }

    /// The answer of `memgauge report`.
    pub fn report(&self) -> Report {
        let abridged = |device: &DeviceReport| {
            let mut device = device.clone();
            device.holders.truncate(REPORTED_HOLDERS);
            device.last_oom.iter_mut().for_each(|oom| oom.holders.truncate(REPORTED_HOLDERS));
            device
        };
        let mut findings: Vec<_> =
            self.summaries.iter().flat_map(|it| it.gaps.findings.clone()).collect();
        findings.sort_by_key(|finding| finding.kind);
        Report {
            schema: SCHEMA,
            devices: self.devices().map(abridged).collect(),
            findings,
            notes: self.notes(),
            files: self.summaries.iter().map(|summary| summary.file.clone()).collect(),
            unreadable: self.unreadable.clone(),
        }
    }

    /// The answer of `memgauge peak`.
    pub fn peak(&self, by: Grouping) -> Peak {
        let devices = self.devices().map(|device| DevicePeak {
            rank: device.rank,
            pid: device.pid,
            device_type: device.device_type,
            device_index: device.device_index,
            peak_requested_bytes: device.peak_requested_bytes,
            peak_step: device.peak_step,
            holders: holders::group(device.holders.clone(), by),
        });
        Peak { schema: SCHEMA, by, devices: devices.collect(), unreadable: self.unreadable.clone() }
    }

    /// Each note once, led by its ranks unless it holds for all.
    fn notes(&self) -> Vec<String> {
        let mut notes = Interner::<&str>::default();
        let mut ranks: Vec<Vec<u32>> = Vec::new();
        for summary in &self.summaries {
            for note in &summary.gaps.notes {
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
        shown.chain(earlier).collect()
    }
}
