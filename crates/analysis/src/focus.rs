//! One device of a run, as a sentence names it.

use memgauge_units::size;

use crate::{DeviceReport, FileReport, Run};

/// A device, with what tells it from the run's others.
#[derive(Debug, Clone)]
pub struct Focus<'a> {
    /// The place of its file among the run's.
    pub place: usize,
    /// That file.
    pub file: &'a FileReport,
    /// Its figures.
    pub device: &'a DeviceReport,
    /// `rank 3 (cuda:3)`.
    pub name: String,
}

impl Run {
    /// Each of [`Self::devices`].
    pub fn focuses(&self) -> impl Iterator<Item = Focus<'_>> {
        let (by_file, has_ranks) = (self.telling_paths().is_some(), self.has_ranks());
        let devices = self.summaries.iter().enumerate().flat_map(|(place, summary)| {
            summary.devices.iter().map(move |it| (place, &summary.file, &it.report))
        });
        devices.map(move |(place, file, device)| {
            let name = format!(
                "{}{}",
                if device.simulated { "simulated " } else { "" },
                device.device_name()
            );
            let name = match file.stage() {
                _ if by_file => format!("{name} of {}", file.name()),
                Some(stage) if has_ranks => {
                    format!("rank {} ({name}, pipeline stage {stage})", device.rank)
                }
                None if has_ranks => format!("rank {} ({name})", device.rank),
                _ if name == "cpu" => "the CPU".to_owned(),
                _ => name,
            };
            Focus { place, file, device, name }
        })
    }

    /// The name of the program, or else of the file that a report leads with.
    pub fn title(&self) -> &str {
        let Some(file) = self.file_of(None) else { return "" };
        let program = file.program.as_deref().and_then(|it| it.rsplit(['/', '\\']).next());
        program.unwrap_or(file.name())
    }

    /// The device that a report leads with.
    pub fn lead(&self) -> Option<Focus<'_>> {
        self.focuses().nth(self.worst()?)
    }
}

impl Focus<'_> {
    /// `, in step 3`, or nothing.
    pub fn when(&self, step: Option<u64>) -> String {
        match step {
            Some(step) if step > self.device.steps => {
                format!(", after step {}", size::grouped(self.device.steps))
            }
            Some(step) => format!(", in step {}", size::grouped(step)),
            None => String::new(),
        }
    }

    /// Its peak, as a sentence.
    pub fn peak(&self) -> String {
        let Self { device, name, .. } = self;
        let bytes = size::format(device.peak_requested_bytes);
        match device.events {
            0 => format!("Tensors held {bytes} on {name}."),
            _ => format!("Tensors peaked at {bytes} on {name}{}.", self.when(device.peak_step)),
        }
    }

    /// The failure that ended it, or else its peak.
    pub fn headline(&self) -> String {
        let Some(oom) = self.device.fatal_oom() else { return self.peak() };
        format!("Out of memory on {}{}: {}.", self.name, self.when(oom.step), oom.cause_in_words())
    }

    /// Its advice, unless the finding of a failure has it.
    pub fn advice(&self) -> Vec<&str> {
        let advice = self.device.advice.iter().filter(|_| self.device.last_oom.is_none());
        advice.map(|it| &*it.message).collect()
    }

    /// Its main figures, each with a label.
    pub fn figures(&self) -> Vec<(&'static str, String)> {
        let (device, caches) = (self.device, self.device.device_type != "cpu");
        let figures = [
            ("Tensors at the peak", Some(size::format(device.peak_requested_bytes))),
            ("Reserved at most", caches.then(|| size::format(device.peak_reserved_bytes))),
            ("Headroom", device.headroom_bytes.filter(|_| caches).map(size::format)),
            ("Device", device.capacity_bytes.map(size::format)),
            ("Steps", (device.steps > 0).then(|| size::grouped(device.steps))),
            ("Events", Some(size::grouped(device.events))),
        ];
        figures.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
    }
}
