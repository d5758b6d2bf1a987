//! The command line.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use memgauge_api::{Grouping, RecordedGpu};
use memgauge_job::gc::Every;
use memgauge_launch::{self as launch, Guessing, MAX_DEVICES, Simulation, Target};
use memgauge_units::gpu::{GPUS, Gpu};
use memgauge_units::size;

use crate::{check, export, fit, hardware, top, tune, view};

/// The optimizer's state appears in the first step and the peak in the second. The third step
/// confirms the peak.
const DRY_RUN_STEPS: Option<NonZeroU64> = NonZeroU64::new(3);

/// Records and explains the memory of PyTorch training.
#[derive(Parser)]
#[command(name = "memgauge", version, no_binary_name = true, bin_name = "memgauge")]
struct Arguments {
    #[command(subcommand)]
    command: Subcommands,
}

#[derive(Subcommand)]
enum Subcommands {
    /// Record an unmodified training job and print its memory report
    #[command(override_usage = "memgauge run [OPTIONS] SCRIPT.py [ARGS]...\n       \
        memgauge run [OPTIONS] -m MODULE [ARGS]...\n       \
        memgauge run [OPTIONS] -- COMMAND [ARGS]...")]
    Run(RunArguments),
    /// Run a job on a simulated GPU for three steps, and report whether it fits in memory
    #[command(
        override_usage = "memgauge dry-run --gpu <GPU> [OPTIONS] SCRIPT.py [ARGS]...\n       \
        memgauge dry-run --gpu <GPU> [OPTIONS] -m MODULE [ARGS]...\n       \
        memgauge dry-run --gpu <GPU> [OPTIONS] -- COMMAND [ARGS]..."
    )]
    DryRun {
        #[command(flatten)]
        gpu: GpuArguments,
        #[command(flatten)]
        run: RunArguments,
    },
    #[command(flatten)]
    Other(Command),
}

#[derive(Subcommand)]
pub enum Command {
    #[command(skip)]
    Run(launch::Options),
    /// Find the largest batch, or other argument, with which a job fits on a simulated GPU
    #[command(
        override_usage = "memgauge fit --gpu <GPU> --vary batch=1..256 [OPTIONS] SCRIPT.py --batch-size {batch}\n       \
        memgauge fit --gpu <GPU> --vary <NAME=VALUES> [OPTIONS] -m MODULE [ARGS]...\n       \
        memgauge fit --gpu <GPU> --vary <NAME=VALUES> [OPTIONS] -- COMMAND [ARGS]..."
    )]
    Fit(Box<fit::Options>),
    /// Explain what used the memory and what went wrong
    Report {
        /// Snapshots, captures, folders that hold them, or logs with an out-of-memory message
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// List what would lower the peak, and the cheapest way to make the job fit
    Advise {
        /// A snapshot, a capture, or a folder that holds them
        path: PathBuf,
        /// The memory of the device to fit [default: that of the device, if the job ran out of it]
        #[arg(long, value_name = "SIZE", value_parser = size::parse)]
        capacity: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
    /// List what holds the memory at the peak
    Peak {
        /// A snapshot, a capture, or a folder that holds them
        path: PathBuf,
        /// How to group the memory
        #[arg(long, default_value = "line", value_parser = grouping())]
        by: Grouping,
        #[command(flatten)]
        format: Format,
    },
    /// List the source lines whose memory grows from step to step
    Leaks {
        /// A snapshot, a capture, or a folder that holds them
        path: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Compare the peak memory of two runs by source line
    Diff {
        /// The baseline: a snapshot, a capture, or a folder that holds them
        before: PathBuf,
        /// The snapshot, capture or folder to compare with the baseline
        after: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Check a run against memory limits, for CI: exit with 0 if it passes and 1 if it fails
    Check(check::Options),
    /// Replay a trace with other allocator settings, and recommend the best ones
    Tune(tune::Options),
    /// Watch the memory of every rank of a running job, in the terminal
    Top(top::Options),
    /// Explore a run's timeline, allocations and ranks in the browser
    View(view::Options),
    /// Write a trace in another tool's format
    Export(export::Options),
    /// Check which features work in this environment, and explain any that do not
    Doctor {
        /// Run small jobs on the GPU, and check their recordings and dry runs against it; this takes up
        /// to five minutes [default: all jobs]
        #[arg(long, value_name = "JOB", num_args = 0.., value_delimiter = ',', value_parser = hardware::JOBS)]
        hardware: Option<Vec<String>>,
        #[command(flatten)]
        format: Format,
    },
    /// Print a shell completion script for memgauge
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Format {
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
struct RunArguments {
    /// The folder to write the captures to; each process writes one capture
    #[arg(long, value_name = "DIR", default_value = "memgauge-out")]
    out: PathBuf,
    /// Run Python's garbage collector on all ranks together, every N steps; `auto` chooses the
    /// interval
    #[arg(long, value_name = "auto|N", value_parser = str::parse::<Every>)]
    gc: Option<Every>,
    /// End the job after this many steps
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>)]
    steps: Option<NonZeroU64>,
    /// The most disk space that each capture may take
    #[arg(long, value_name = "SIZE", default_value = size::DEFAULT_CAP, value_parser = size::parse_cap)]
    max_size: u64,
    /// The frames to record; `all` adds C++ frames on accelerators, and is much slower
    #[arg(long, default_value = "python", value_parser = ["python", "all"])]
    stacks: String,
}

#[derive(Args)]
struct GpuArguments {
    #[arg(long, value_parser = Gpu::named, required_unless_present = "like", help = format!(
        "The GPU to simulate, by the name that nvidia-smi prints or as one of: {}", GPUS.map(|it| it.id).join(", ")
    ))]
    gpu: Option<Gpu>,
    /// Simulate the GPU and the overhead that a capture of a real run has, in place of --gpu
    #[arg(long, value_name = "CAPTURE", value_parser = memgauge_api::recorded_gpu, conflicts_with = "gpu")]
    like: Option<RecordedGpu>,
    /// The memory of each GPU [default: the real memory of that GPU model]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    capacity: Option<u64>,
    /// The memory to set aside for the CUDA context and NCCL [default: an estimate from the GPU, and
    /// from the job's process groups and collectives]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    overhead: Option<u64>,
    /// Simulate a job that has N ranks, without its launcher
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU32>)]
    world_size: Option<NonZeroU32>,
    /// Simulate only this rank [default: one rank of each kind]
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// End the dry run after this time, such as 90s or 5m, and report the figures so far
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_time: Option<Duration>,
    /// How many GPUs the machine has [default: one for each rank, up to 8, or as many as the
    /// launcher asks for]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_DEVICES)))]
    devices: Option<u32>,
    /// A file or folder that the job may really write to, outside the sandbox; can be repeated
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
    /// For `memgauge fit`, which needs only the verdict
    #[arg(long, hide = true)]
    once: bool,
}

impl GpuArguments {
    /// clap has checked that there is a GPU.
    fn simulation(self) -> Option<Simulation> {
        let GpuArguments {
            gpu,
            like,
            capacity,
            overhead,
            world_size,
            rank,
            max_time,
            devices,
            allow_write,
            once,
        } = self;
        let overhead = overhead.or(like.as_ref().and_then(|it| it.overhead_bytes));
        let mut gpu = gpu.or(like.map(|it| it.gpu))?;
        gpu.capacity = capacity.unwrap_or(gpu.capacity);
        Some(Simulation {
            gpu,
            overhead,
            devices: devices.and_then(NonZeroU32::new),
            world_size,
            rank,
            max_time,
            guessing: Guessing::Usual,
            allow_write,
            is_unlimited: false,
            runs_once: once,
        })
    }
}

pub fn positive<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.trim().parse().map_err(|_| "it must be a whole number, 1 or more")
}

/// A number with no unit is in seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text).ok());
    duration.filter(|it| !it.is_zero()).ok_or("it must be a time such as 90s, 5m or 1h")
}

fn grouping() -> impl TypedValueParser<Value = Grouping> {
    PossibleValuesParser::new(Grouping::ALL.map(|(name, _)| name))
        .try_map(|name| Grouping::named(&name).ok_or("unknown"))
}

pub fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "memgauge", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub fn parse(mut arguments: Vec<OsString>) -> Result<Command, clap::Error> {
    let mut definition = Arguments::command();
    definition.build();
    let subcommand = arguments.first().and_then(|name| definition.find_subcommand(name));
    let job = match subcommand.filter(|it| matches!(it.get_name(), "run" | "dry-run" | "fit")) {
        Some(subcommand) => arguments.split_off(job_start(subcommand, &arguments)),
        None => Vec::new(),
    };
    let target = Target::parse(job.clone()).ok_or_else(|| {
        let mut usage = subcommand.unwrap_or(&definition).clone();
        usage.error(
            ErrorKind::MissingRequiredArgument,
            "there is nothing to run; give a script, `-m MODULE` or `-- COMMAND` after the options",
        )
    });
    let (RunArguments { out, gc, steps, max_size, stacks }, simulation) =
        match Arguments::try_parse_from(arguments)?.command {
            Subcommands::Other(Command::Fit(mut options)) => {
                options.job = job;
                return target.map(|_| Command::Fit(options));
            }
            Subcommands::Other(command) => return Ok(command),
            Subcommands::Run(run) => (run, None),
            Subcommands::DryRun { gpu, run } => {
                (RunArguments { steps: run.steps.or(DRY_RUN_STEPS), ..run }, gpu.simulation())
            }
        };
    let target = target?;
    Ok(Command::Run(launch::Options { out, gc, steps, max_size, stacks, target, simulation }))
}

/// Returns the index of the first argument after our own options. The rest belong to the job
/// exactly as typed, even `--` and `--help`, so clap must not see them.
fn job_start(subcommand: &clap::Command, arguments: &[OsString]) -> usize {
    let mut at = 1;
    while let Some(argument) = arguments.get(at).map(|text| text.to_string_lossy()) {
        if argument == "--" || argument.starts_with("-m") || !argument.starts_with('-') {
            break;
        }
        let mut options =
            subcommand.get_arguments().filter(|option| option.get_action().takes_values());
        at +=
            1 + usize::from(options.any(|option| option.get_long() == argument.strip_prefix("--")));
    }
    at.min(arguments.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn the_jobs_arguments_reach_it_untouched() {
        let cases = [
            (
                "run --steps 3 t.py --out x -- --help",
                Target::Script(split("t.py --out x -- --help")),
            ),
            ("run --steps=3 -m pkg.train --steps 9", Target::Module(split("pkg.train --steps 9"))),
            ("run --steps 3 -mpkg.train -h", Target::Module(split("pkg.train -h"))),
            ("run --steps 3 -- torchrun -m t -- x", Target::Command(split("torchrun -m t -- x"))),
            ("run --steps 3 -- t.py 1", Target::Script(split("t.py 1"))),
        ];
        for (line, target) in cases {
            let Ok(Command::Run(options)) = parse(split(line)) else { panic!("{line}") };
            assert_eq!((options.steps, options.target), (NonZeroU64::new(3), target));
            assert_eq!(options.out, PathBuf::from("memgauge-out"));
        }
    }

    #[test]
    fn a_run_with_no_job_or_a_bad_option_is_refused() {
        for line in [
            "run",
            "run --",
            "run -m",
            "run --out",
            "run --steps 0 t.py",
            "run --gc 0 t.py",
            "run --gc t.py",
            "run --stps 3 t.py",
        ] {
            assert!(parse(split(line)).is_err_and(|error| error.use_stderr()), "{line}");
        }
    }
}
