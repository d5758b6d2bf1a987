//! The search for one GPU and one combination of listed values.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroU32;

use anyhow::{Result, bail, ensure};
use memgauge_api::{FitResult, FitTrial, FitValue, FitValues, RangeSearch, text};
use memgauge_launch::{GPUS_PER_MACHINE, SeparateRuns, Target};
use memgauge_units::size;
use rayon::prelude::*;

use super::trial::Trial;
use super::variables::fill;
use super::{Machine, Margin, Options};
use crate::print_to_stderr;

pub struct Search<'a> {
    options: &'a Options,
    runs: &'a SeparateRuns,
    machine: &'a Machine,
    listed: &'a FitValues,
    /// Without a range, there is one row with no name.
    range: (Option<&'a str>, Vec<u64>),
    capacity: u64,
    margin: u64,
    /// Whether there is no other search, so that its captures need no folder of their own.
    is_only: bool,
}

/// A run that fit or ran out of memory, with its retries.
type Decided = (Trial, u64);

impl<'a> Search<'a> {
    pub fn new(
        options: &'a Options,
        runs: &'a SeparateRuns,
        machine: &'a Machine,
        listed: &'a FitValues,
        is_only: bool,
    ) -> Result<Self> {
        let capacity = options.capacity.unwrap_or(machine.gpu.capacity);
        let margin = match options.margin {
            Margin::Bytes(bytes) => bytes,
            Margin::Percent(percent) => (capacity as f64 * percent / 100.0) as u64,
        };
        let overhead = options.overhead.unwrap_or(machine.gpu.context_bytes);
        if margin.saturating_add(overhead) >= capacity {
            let [capacity, margin, overhead] = [capacity, margin, overhead].map(size::format);
            bail!("a margin of {margin} and an overhead of {overhead} leave nothing of {capacity}");
        }
        let range =
            options.range().map_or((None, vec![0]), |(name, numbers)| (Some(name), numbers));
        let search = Self { options, runs, machine, listed, range, capacity, margin, is_only };
        for row in [0, search.range.1.len() - 1] {
            search.world_size(&search.values(row))?;
        }
        Ok(search)
    }

    fn values(&self, row: usize) -> FitValues {
        let varied =
            self.range.0.map(|name| (name.to_owned(), FitValue::Number(self.range.1[row])));
        self.listed.clone().into_iter().chain(varied).collect()
    }

    fn world_size(&self, values: &FitValues) -> Result<Option<NonZeroU32>> {
        let Some(given) = &self.options.world_size else { return Ok(None) };
        let filled = fill(given.as_ref(), values).to_string_lossy().into_owned();
        let size = filled.trim().parse().ok();
        ensure!(size.is_some(), "--world-size must be a whole number, 1 or more, and not {filled}");
        Ok(size)
    }

    fn job(&self, values: &FitValues) -> Vec<OsString> {
        self.options.job.iter().map(|word| fill(word, values)).collect()
    }

    fn dry_run_options(&self, row: usize) -> Result<Vec<OsString>> {
        let Options { overhead, devices, steps, max_time, allow_write, .. } = self.options;
        let numbers = [
            ("capacity", Some(self.capacity - self.margin)),
            ("overhead", *overhead),
            ("world-size", self.world_size(&self.values(row))?.map(|it| it.get().into())),
            ("devices", devices.map(|it| it.get().into())),
            ("steps", steps.map(Into::into)),
        ];
        let numbers =
            numbers.into_iter().filter_map(|(name, it)| Some(format!("--{name}={}", it?)));
        let time = max_time.map(|time| format!("--max-time={}", time.as_secs_f64()));
        // If even the smallest value fails, `advise` needs the second run that has no limit.
        let once = (row > 0).then(|| "--once".to_owned());
        let words = numbers.chain(time).chain(once).chain([self.machine.option.clone()]);
        let paths = allow_write.iter().flat_map(|path| ["--allow-write".into(), path.into()]);
        Ok(words.map(OsString::from).chain(paths).collect())
    }

    pub fn run(&self) -> FitResult {
        let mut result = FitResult {
            gpu: self.machine.name.clone(),
            values: self.listed.clone(),
            margin_bytes: self.margin,
            ..FitResult::default()
        };
        let mut search =
            RangeSearch::new(self.range.1.clone(), [self.capacity - self.margin, self.capacity]);
        let mut decided = BTreeMap::new();
        let ended = self.search(&mut search, &mut decided, &mut result.trials);
        if let Err(error) = ended.and_then(|()| self.answer(&search, &decided, &mut result)) {
            result.error = Some(format!("{error:#}"));
        }
        result
    }

    fn search(
        &self,
        search: &mut RangeSearch,
        decided: &mut BTreeMap<usize, Decided>,
        trials: &mut Vec<FitTrial>,
    ) -> Result<()> {
        loop {
            let rows = search.next_rows();
            if rows.is_empty() {
                return Ok(());
            }
            let mut first_error = Ok(());
            for (&row, ran) in
                rows.iter().zip(rows.par_iter().map(|&row| self.try_row(row)).collect::<Vec<_>>())
            {
                let (trial, attempt) = ran?;
                let values = self.values(row);
                // A job whose data do not fill one batch ends at once, and that is no fit.
                let is_idle = attempt.fits
                    && !trial.ran_a_model()
                    && decided.values().any(|(other, _)| other.ran_a_model());
                let fits = trial.fits().filter(|_| !is_idle).map(|_| attempt.fits);
                if fits.is_none() && first_error.is_ok() {
                    first_error = Err(anyhow::anyhow!(text::fit_failure(
                        &values,
                        &trial.run,
                        is_idle,
                        &trial.last_output()
                    )));
                }
                trials.push(FitTrial {
                    values,
                    fits,
                    peak_reserved_bytes: trial.peak_reserved_bytes(),
                });
                decided.insert(row, (trial, attempt.retries()));
                search.add(row, attempt);
            }
            ensure!(!self.runs.is_interrupted(), "The search was interrupted.");
            first_error?;
        }
    }

    fn try_row(&self, row: usize) -> Result<(Trial, memgauge_api::Attempt)> {
        ensure!(!self.runs.is_interrupted(), "The search was interrupted.");
        let values = self.values(row);
        let name = format!("memgauge: {}", text::fit_name(&self.machine.name, &values));
        print_to_stderr(&format!("{name}: running"));
        let (trial, mut attempt) =
            Trial::run(self.runs, self.dry_run_options(row)?, self.job(&values))?;
        attempt.fits &= self.margin == 0 || attempt.succeeds_on(self.capacity);
        let verdict = match trial.fits().map(|_| attempt.fits) {
            Some(true) => format!(
                "fits, with {} reserved",
                size::format(trial.peak_reserved_bytes().unwrap_or(0))
            ),
            Some(false) => "does not fit".to_owned(),
            None => "has no verdict".to_owned(),
        };
        print_to_stderr(&format!("{name}: {verdict}"));
        Ok((trial, attempt))
    }

    fn answer(
        &self,
        search: &RangeSearch,
        decided: &BTreeMap<usize, Decided>,
        result: &mut FitResult,
    ) -> Result<()> {
        let (row, fits) = (search.largest().unwrap_or(0), search.largest().is_some());
        let (trial, retries) = &decided[&row];
        result.values = self.values(row);
        result.fits = Some(fits);
        if fits {
            result.peak_reserved_bytes = trial.peak_reserved_bytes();
            result.spare_bytes = trial.spare_bytes().map(|bytes| bytes + self.margin);
            result.retries = Some(*retries);
            result.values_without_retries =
                search.largest_without_retries().map(|row| self.values(row));
            result.command = self.command(&result.values)?;
            let mut peaks = decided.values().map(|(other, _)| other.peak_requested_bytes());
            let has_no_effect =
                decided.len() > 1 && peaks.all(|it| it == trial.peak_requested_bytes());
            let is_last = row + 1 == self.range.1.len();
            result.notes =
                text::fit_notes(&trial.run, self.range.0.filter(|_| is_last), has_no_effect);
        } else {
            result.advice = memgauge_api::advise(&trial.run, None).ok();
        }

        let name = text::fit_name(&self.machine.name, &result.values);
        let name = name.split(|c: char| !c.is_alphanumeric()).filter(|it| !it.is_empty());
        // A folder such as `rank_8` would be taken for the folder of that rank.
        let name = name.collect::<Vec<_>>().join(".").chars().take(100).collect::<String>();
        let folder =
            if self.is_only { self.options.out.clone() } else { self.options.out.join(name) };
        match trial.keep(&folder) {
            Ok(()) => result.capture = Some(folder.display().to_string()),
            Err(error) => result
                .notes
                .push(format!("The capture cannot be kept in {}: {error}.", folder.display())),
        }
        Ok(())
    }

    /// The command line that runs the job for real.
    fn command(&self, values: &FitValues) -> Result<Option<String>> {
        let launcher = match self.world_size(values)?.map(NonZeroU32::get) {
            None => "python".to_owned(),
            Some(ranks) => {
                let per_machine =
                    self.options.devices.map_or(GPUS_PER_MACHINE, NonZeroU32::get).min(ranks);
                let machines = Some(ranks.div_ceil(per_machine)).filter(|&it| it > 1);
                let machines = machines.map(|it| format!(" --nnodes {it}")).unwrap_or_default();
                format!("torchrun{machines} --nproc-per-node {per_machine}")
            }
        };
        Ok(Target::parse(self.job(values)).map(|target| {
            let (start, words) = match target {
                Target::Script(words) => (launcher + " ", words),
                Target::Module(words) => (launcher + " -m ", words),
                Target::Command(words) => (String::new(), words),
            };
            start
                + &Vec::from_iter(words.iter().map(|it| text::shell_word(&it.to_string_lossy())))
                    .join(" ")
        }))
    }
}
