//! `memgauge doctor --hardware`: runs small jobs for real and dry, and compares them.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use memgauge_api::{HardwareCheck, JobCheck, Machine, lock};
use memgauge_launch::{Python, SeparateRuns};
use memgauge_units::gpu::Gpu;

use crate::print_to_stderr;

/// The functions of `memgauge._hardware.jobs`. The slowest come first, so that they start first.
pub const JOBS: [&str; 8] =
    ["compiled", "nccl", "eager", "convolutions", "attention", "side_stream", "cuda_graph", "oom"];

/// The job that needs two GPUs.
const NCCL: &str = "nccl";

/// With the time to end the last jobs, the command stays within five minutes.
const TIME_LIMIT: Duration = Duration::from_secs(280);

/// Each job takes up to 3 GiB of the GPU, with its context.
const MAX_JOBS_AT_ONCE: usize = 4;

struct Checker<'a> {
    runs: SeparateRuns,
    python: &'a Python,
    folder: &'a Path,
}

/// Runs the jobs in `names`, or all of them if it is empty.
pub fn check(python: &Python, names: &[String]) -> Result<HardwareCheck> {
    let folder = tempfile::TempDir::with_prefix("memgauge-")?;
    let runs = SeparateRuns::new(python.clone())?.ending_at(Instant::now() + TIME_LIMIT);
    let checker = Checker { runs, python, folder: folder.path() };
    let machine = checker.measure().context("the GPU cannot be checked")?;

    let chosen =
        JOBS.into_iter().filter(|job| names.is_empty() || names.iter().any(|it| it == job));
    let mut jobs: Vec<_> =
        chosen.map(|name| JobCheck { name: name.into(), ..JobCheck::default() }).collect();
    let waiting = Mutex::new(jobs.iter_mut());
    let next = || lock(&waiting).next();
    let work = || std::iter::from_fn(next).for_each(|job| checker.check(job, machine.devices));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        (0..threads.min(MAX_JOBS_AT_ONCE)).for_each(|_| _ = scope.spawn(work))
    });
    ensure!(!checker.runs.is_interrupted(), "the checks were interrupted");

    let known = Gpu::named(&machine.gpu).ok();
    Ok(HardwareCheck {
        passed: jobs.iter().all(|job| job.passed != Some(false))
            && jobs.iter().any(|job| job.passed.is_some()),
        allowed_context_bytes: known.as_ref().map(|gpu| gpu.context_bytes),
        assumed_capacity_bytes: known.map(|gpu| gpu.capacity),
        machine,
        jobs,
    })
}

impl Checker<'_> {
    /// This runs alone, as other jobs would change its times and the memory that is in use.
    fn measure(&self) -> Result<Machine> {
        print_to_stderr("memgauge: measuring the CUDA context and the cost of recording");
        let result = self.folder.join("machine.json");
        let errors = self.runs.module("memgauge._hardware.machine", &[result.clone().into()])?;
        let json = std::fs::read(result).map_err(|_| {
            self.explain(anyhow!("{}", errors.lines().last().unwrap_or("Python stopped")), &errors)
        })?;
        Ok(serde_json::from_slice(&json)?)
    }

    fn check(&self, job: &mut JobCheck, devices: u32) {
        if job.name == NCCL && devices < 2 {
            job.error = Some("It was skipped, as it needs two GPUs.".into());
            return;
        }
        print_to_stderr(&format!("memgauge: running the job {}", job.name));
        job.error = self.run_twice(job).err().map(|error| format!("{error:#}"));
        job.decide();
    }

    fn run_twice(&self, job: &mut JobCheck) -> Result<()> {
        let [real, dry, snapshots] =
            ["real", "dry", "snapshots"].map(|it| self.folder.join(&job.name).join(it));
        let errors = self.run(&["run".as_ref()], &real, &job.name, &snapshots)?;
        memgauge_api::check_recording(job, &real, &snapshots)
            .map_err(|error| self.explain(error, &errors).context("The real run failed"))?;
        let command = ["dry-run", "--once", "--steps=1000", "--like"].map(OsStr::new);
        let errors =
            self.run(&[&command[..], &[real.as_ref()]].concat(), &dry, &job.name, &snapshots)?;
        memgauge_api::check_dry_run(job, &dry)
            .map_err(|error| self.explain(error, &errors).context("The dry run failed"))
    }

    fn run(&self, command: &[&OsStr], out: &Path, job: &str, snapshots: &Path) -> Result<String> {
        let mut words: Vec<OsString> = command.iter().map(Into::into).collect();
        words.extend([
            "--out".into(),
            out.into(),
            "--".into(),
            self.python.executable.clone().into(),
        ]);
        if job == NCCL {
            words.extend(
                [
                    "-m",
                    "torch.distributed.run",
                    "--standalone",
                    "--local-addr=127.0.0.1",
                    "--nproc-per-node=2",
                ]
                .map(Into::into),
            );
        }
        words.extend(["-m".into(), "memgauge._hardware".into(), job.into(), snapshots.into()]);
        Ok(self.runs.module("memgauge", &words)?)
    }

    /// Gives a better cause than `error`, if the time ran out or the job printed an exception.
    fn explain(&self, error: anyhow::Error, printed: &str) -> anyhow::Error {
        if self.runs.is_past_deadline() {
            return anyhow!("the checks had reached their limit of five minutes");
        }
        let exception =
            printed.lines().find(|line| !line.starts_with(' ') && line.contains("Error: "));
        exception.map_or(error, |line| anyhow!("{line}"))
    }
}
