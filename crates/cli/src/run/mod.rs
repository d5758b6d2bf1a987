//! `memgauge run`: starts the job with our `sitecustomize` on its path, waits, and reports.
//!
//! The job is a real `python` process, so there is nothing of Python's start-up to imitate.

mod exits;
pub mod protection;
mod simulation;
#[cfg_attr(not(unix), path = "supervise_elsewhere.rs")]
mod supervise;

use std::ffi::{OsStr, OsString};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use memgauge_analysis::Outcome;
use memgauge_input::Selection;
use memgauge_policy::gc::Every;
use memgauge_policy::launch::variable;

use self::protection::Protection;
pub use self::simulation::Simulation;
use crate::{Python, complain, load, print, say, text};

#[derive(Debug)]
pub struct Options {
    pub out: PathBuf,
    pub gc: Option<Every>,
    pub steps: Option<NonZeroU64>,
    pub max_size: u64,
    /// `python`, or `all` for C++ frames too.
    pub stacks: String,
    pub target: Target,
    /// Set for a dry run.
    pub simulation: Option<Simulation>,
}

/// What to run, then its arguments. Never empty.
#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    Script(Vec<OsString>),
    Module(Vec<OsString>),
    Command(Vec<OsString>),
}

impl Target {
    pub fn parse(mut words: Vec<OsString>) -> Option<Self> {
        let first = words.first()?.to_string_lossy().into_owned();
        let kind = match (first.as_str(), first.strip_prefix("-m")) {
            ("--", _) => {
                words.remove(0);
                let is_script = Path::new(words.first()?).extension().is_some_and(|it| it == "py");
                if is_script { Self::Script } else { Self::Command }
            }
            (_, Some(module)) => {
                words.splice(..1, Some(module.into()).filter(|_| !module.is_empty()));
                Self::Module
            }
            _ => Self::Script,
        };
        (!words.is_empty()).then(|| kind(words))
    }

    fn command(&self, python: &Python) -> Result<Command> {
        let mut command = Command::new(&python.executable);
        match self {
            Self::Script(words) if !Path::new(&words[0]).exists() => {
                let name = words[0].to_string_lossy();
                if name.ends_with(".py") {
                    bail!("{name}: no such script");
                }
                bail!(
                    "{name}: no such script; to run a command, write: memgauge run -- {name} ..."
                );
            }
            Self::Script(words) => command.args(words),
            Self::Module(words) => command.arg("-m").args(words),
            Self::Command(words) => {
                command = Command::new(&words[0]);
                command.args(&words[1..])
            }
        };
        Ok(command)
    }
}

pub fn run(options: Options, python: &Python) -> Result<u8> {
    let mut command = options.target.command(python)?;
    if options.out.is_file() {
        bail!("--out must name a folder, and {} is a file", options.out.display());
    }
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let launch = format!("{}-{}", since_epoch.as_nanos(), std::process::id());
    prepend(&mut command, "PYTHONPATH", &[python.package.join("_boot")])?;
    let out = std::path::absolute(&options.out).context("--out is not a usable path")?;
    let protection = (options.simulation.as_ref())
        .map(|simulation| Protection::start(&mut command, simulation, python, &out))
        .transpose()?;
    let captures = protection.as_ref().map_or(&*out, Protection::capture_folder);
    command
        .env(variable::GC, options.gc.map(|it| it.to_string()).unwrap_or_default())
        .env(variable::STACKS, &options.stacks)
        .env(variable::OUT, captures)
        .env(variable::LAUNCH, &launch)
        .env(variable::MAX_SIZE, options.max_size.to_string())
        .env(variable::STEPS, options.steps.map_or(0, NonZeroU64::get).to_string())
        .env_remove(variable::CLAIMED);
    let program = command.get_program().to_string_lossy().into_owned();
    let (pid, status) = supervise::run(command).with_context(|| format!("cannot run {program}"))?;

    // From here on, nothing of ours may change how the job is seen to have ended.
    let outcome = std::panic::catch_unwind(|| {
        exits::record(captures, &launch, pid, status);
        let about_files = protection.as_ref().and_then(|it| it.finish(&options.out, pid));
        report(&options, &launch, status, about_files)
    });
    drop(protection);
    let reached_step_limit = outcome.is_ok_and(|it| it == Outcome::Stopped);
    if reached_step_limit && !status.success() {
        say(&format!("memgauge: after its last step, the job ended with {status}"));
    } else if status.code().is_none() {
        say(&format!("memgauge: the job ended with {status}"));
    } else if options.simulation.is_none()
        && options.steps.is_some()
        && status.success()
        && !reached_step_limit
    {
        say("memgauge: the job ended by itself, before it had taken that many steps");
    }
    Ok(if reached_step_limit { 0 } else { supervise::exit_like(status) })
}

/// Puts `first` at the front of a search path in the job's environment.
fn prepend(command: &mut Command, variable: &str, first: &[impl AsRef<OsStr>]) -> Result<()> {
    let inherited = std::env::var_os(variable).filter(|it| !it.is_empty());
    let paths =
        first.iter().map(PathBuf::from).chain(inherited.iter().flat_map(std::env::split_paths));
    command.env(
        variable,
        std::env::join_paths(paths).with_context(|| format!("cannot extend {variable}"))?,
    );
    Ok(())
}

/// Prints the report of a launch, and gives its outcome.
fn report(
    options: &Options,
    launch: &str,
    status: ExitStatus,
    about_files: Option<String>,
) -> Outcome {
    let folder = &options.out;
    let selection = Selection::of_launch(folder, launch);
    if selection.is_empty() {
        let why = ". The job made no tensor, ran Python with -I, -E or -S, or could not write its capture.";
        say(&format!("memgauge: nothing was recorded{}", if status.success() { why } else { "" }));
        about_files.inspect(|it| say(&format!("memgauge: {}", text::clean(it))));
        return Outcome::Unknown;
    }
    let mut run = load::with_progress(selection);
    run.earlier.clear();
    run.launch_notes.extend(about_files);
    let text = format!("\n{}{}", text::report(&run), text::next_step(&run, &[folder.into()]));
    if !run.is_empty()
        && let Err(error) = print(&text)
    {
        say(&text::error(&format!("{error:#}")));
    }
    complain(&run);
    if options.simulation.is_some() && status.success() && !run.devices().any(|it| it.simulated) {
        say("memgauge: there is no verdict, as the job put nothing on the GPU");
    }
    run.end.outcome
}
