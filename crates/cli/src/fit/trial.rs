//! One dry run of a search, and what it showed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memgauge_api::{Attempt, DeviceReport, Run, Selection};
use memgauge_launch::SeparateRuns;
use tempfile::TempDir;

/// How many lines of a failed job's output are shown.
const ERROR_LINES: usize = 20;

pub struct Trial {
    pub run: Run,
    /// The end of the job's error output.
    errors: String,
    folder: TempDir,
}

impl Trial {
    /// `options` are those of `dry-run`, and `job` follows them. Also returns the run's requests.
    pub fn run(
        runs: &SeparateRuns,
        options: Vec<OsString>,
        job: Vec<OsString>,
    ) -> Result<(Self, Attempt)> {
        let folder =
            TempDir::with_prefix(".memgauge-").context("cannot create a temporary folder")?;
        let out = vec!["--out".into(), folder.path().into()];
        let errors =
            runs.dry_run(&[options, out, job].concat()).context("cannot start a dry run")?;
        let (run, devices) = memgauge_api::summarise_with_requests(Selection::of(&[folder.path()]));
        let trial = Self { run, errors, folder };
        let fits = trial.fits() == Some(true);
        Ok((trial, Attempt { fits, devices }))
    }

    fn gpus(&self) -> impl Iterator<Item = &DeviceReport> {
        self.run.devices().filter(|device| device.simulated)
    }

    /// It is `None` if the job ended for any other reason than memory, or never used the GPU.
    pub fn fits(&self) -> Option<bool> {
        match self.gpus().any(|device| device.fatal_oom().is_some()) {
            true => Some(false),
            false => {
                (self.run.end.is_complete_success() && self.gpus().next().is_some()).then_some(true)
            }
        }
    }

    pub fn ran_a_model(&self) -> bool {
        self.gpus().any(|device| device.fit.as_ref().is_some_and(|fit| fit.saw_forward_pass))
    }

    pub fn peak_reserved_bytes(&self) -> Option<u64> {
        self.gpus().map(|device| device.peak_reserved_bytes).max()
    }

    pub fn peak_requested_bytes(&self) -> Option<u64> {
        self.gpus().map(|device| device.peak_requested_bytes).max()
    }

    pub fn spare_bytes(&self) -> Option<u64> {
        self.gpus().filter_map(|device| Some(device.fit.as_ref()?.spare_bytes)).min()
    }

    /// The last lines that the job printed, without our own progress.
    pub fn last_output(&self) -> String {
        let is_progress = |line: &&str| line.starts_with("memgauge: step ");
        let lines: Vec<_> = self.errors.lines().filter(|line| !is_progress(line)).collect();
        lines[lines.len().saturating_sub(ERROR_LINES)..].join("\n")
    }

    /// Copies the captures into `folder`, and replaces no file there.
    pub fn keep(&self, folder: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(folder)?;
        for path in Selection::of(&[self.folder.path()]).paths().map(PathBuf::from) {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            std::fs::copy(&path, memgauge_job::unused_name(folder, &stem, ".memgauge"))?;
        }
        Ok(())
    }
}
