//! Starts and supervises a job, real or simulated, and returns how it ended. It prints nothing.
//!
//! The job is a real `python` process with our `sitecustomize` on its path, so we do not have to
//! imitate Python's start-up.

#[cfg(target_os = "linux")]
mod descendants;
pub mod environment;
mod exits;
mod protection;
mod python;
mod rerun;
mod separate;
mod simulation;
#[cfg_attr(not(unix), path = "supervise_elsewhere.rs")]
mod supervise;
mod target;

use std::ffi::OsStr;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use environment::variable;
use memgauge_input::Selection;
use memgauge_job::gc::Every;
pub use memgauge_sandbox::{Mechanism, is_really_writable};
pub use memgauge_trace::Exit;
use protection::Protection;
pub use protection::{WrittenFiles, available_mechanism};
pub use python::Python;
pub use rerun::{UnlimitedRun, rerun_without_limit};
pub use separate::SeparateRuns;
pub use simulation::{GPUS_PER_MACHINE, Guessing, MAX_DEVICES, Simulation};
pub use supervise::{exit_with_status, interruption_flag};
pub use target::Target;

/// What to run, and how to record it.
#[derive(Debug, Clone)]
pub struct Options {
    /// The folder for the captures.
    pub out: PathBuf,
    /// When to run Python's garbage collector. `None` leaves that to Python.
    pub gc: Option<Every>,
    /// The step after which to end the job.
    pub steps: Option<NonZeroU64>,
    /// The cap on each capture, in bytes.
    pub max_size: u64,
    /// `python`, or `all` for C++ frames too.
    pub stacks: String,
    /// The job.
    pub target: Target,
    /// The simulated machine, if this is a dry run.
    pub simulation: Option<Simulation>,
}

/// A job that is ready to start.
pub struct Launch {
    command: Command,
    id: String,
    out: PathBuf,
    /// The folder that the job writes its captures to. In a dry run it may differ from `out`.
    captures: PathBuf,
    protection: Option<Protection>,
    time_limit: Option<Duration>,
}

/// A job that has ended.
#[derive(Debug)]
pub struct Ended {
    /// The launch id, which the job's captures record as `launch`.
    pub id: String,
    /// How its command ended.
    pub status: ExitStatus,
    /// What ended a dry run early: Ctrl-C or its time limit.
    pub cut_by: Option<Exit>,
    /// The number of GPUs that a dry run's job asked for, if it had too few. Its captures are deleted.
    pub wanted_devices: Option<NonZeroU32>,
    /// After a dry run, the result of saving the files that the job wrote.
    pub written: Option<std::io::Result<WrittenFiles>>,
}

impl Launch {
    /// Checks the options and sets the job up, but does not start it.
    pub fn prepare(options: &Options, python: &Python) -> Result<Self> {
        let mut command = options.target.command(python)?;
        if options.out.is_file() {
            bail!(
                "--out must name a folder, but {} is a file; choose another path",
                options.out.display()
            );
        }
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let id = format!("{}-{}", since_epoch.as_nanos(), std::process::id());
        prepend(&mut command, "PYTHONPATH", &[python.package.join("_boot")])?;
        let out = std::path::absolute(&options.out).context("--out is not a usable path")?;
        let protection = (options.simulation.as_ref())
            .map(|simulation| Protection::start(&mut command, simulation, python, &out))
            .transpose()?;
        let captures = protection.as_ref().map_or(&*out, Protection::capture_folder).to_owned();
        command
            .env(variable::GC, options.gc.map(|it| it.to_string()).unwrap_or_default())
            .env(variable::STACKS, &options.stacks)
            .env(variable::OUT, &captures)
            .env(variable::LAUNCH, &id)
            .env(variable::MAX_SIZE, options.max_size.to_string())
            .env(variable::STEPS, options.steps.map_or(0, NonZeroU64::get).to_string())
            .env_remove(variable::CLAIMED);
        let time_limit = options.simulation.as_ref().and_then(|it| it.max_time);
        Ok(Self { command, id, out: options.out.clone(), captures, protection, time_limit })
    }

    /// The launch id, which the job's captures record.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The folder that the captures are in while the job runs.
    pub fn capture_folder(&self) -> &Path {
        &self.captures
    }

    /// The mechanism that will protect the user's files, if this is a dry run.
    pub fn mechanism(&self) -> Option<Mechanism> {
        self.protection.as_ref().map(Protection::mechanism)
    }

    /// Runs the job to its end. It fails only if the job cannot be started.
    pub fn run(self) -> Result<Ended> {
        let Self { command, id, out, captures, protection, time_limit } = self;
        let program = command.get_program().to_string_lossy().into_owned();
        let scratch = protection.as_ref().map(Protection::scratch);
        let (pid, status, cut_by) = supervise::run(command, scratch, time_limit)
            .with_context(|| format!("cannot run {program}"))?;
        let wanted_devices = scratch.and_then(simulation::wanted_devices);
        // The job has ended. From here on, an error or a panic in our code must not change the exit
        // status that is reported.
        let written = std::panic::catch_unwind(|| {
            exits::record(&captures, &id, pid, status, cut_by);
            if wanted_devices.is_some() {
                Selection::of_launch(&captures, &id)
                    .paths()
                    .for_each(|it| _ = std::fs::remove_file(it));
                return None;
            }
            protection.as_ref().map(|it| it.finish(&out, pid))
        });
        Ok(Ended { id, status, cut_by, wanted_devices, written: written.unwrap_or_default() })
    }
}

/// Puts `first` at the front of a search path in the job's environment.
fn prepend(command: &mut Command, variable: &str, first: &[impl AsRef<OsStr>]) -> Result<()> {
    let inherited = std::env::var_os(variable).filter(|it| !it.is_empty());
    let paths =
        first.iter().map(PathBuf::from).chain(inherited.iter().flat_map(std::env::split_paths));
    command.env(
        variable,
        std::env::join_paths(paths)
            .with_context(|| format!("cannot add memgauge's paths to {variable}"))?,
    );
    Ok(())
}
