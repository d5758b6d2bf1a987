//! The command line.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use memgauge_analysis::Grouping;
use memgauge_job::gc::Every;
use memgauge_launch::{self as launch, Simulation, Target};
use memgauge_units::gpu::{GPUS, Gpu};
use memgauge_units::size;

use crate::{check, export, tune, view};

/// The optimizer's state appears in the first step, the peak in the second, and the third confirms it.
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
    /// Record a training job, unchanged, and print its report
    #[command(override_usage = "memgauge run [OPTIONS] SCRIPT.py [ARGS]...\n       \
        memgauge run [OPTIONS] -m MODULE [ARGS]...\n       \
        memgauge run [OPTIONS] -- COMMAND [ARGS]...")]
    Run(RunArguments),
    /// Run a job on a simulated GPU for three steps, and say whether it fits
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
    /// Say where the memory went, and what went wrong
    Report {
        /// Snapshots, captures, or folders of either
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// List what holds the memory at the peak
    Peak {
        /// A snapshot, a capture, or a folder of either
        path: PathBuf,
        /// What to add the memory up by
        #[arg(long, default_value = "line", value_parser = grouping())]
        by: Grouping,
        #[command(flatten)]
        format: Format,
    },
    /// List the lines whose memory grows from step to step
    Leaks {
        /// A snapshot, a capture, or a folder of either
        path: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Say how two peaks differ, line by line
    Diff {
        /// A snapshot, a capture, or a folder of either
        before: PathBuf,
        /// Another
        after: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Hold a run to limits, as a gate in CI: exit 0 if it keeps them, and 1 if not
    Check(check::Options),
    /// Replay a trace under other allocator settings, and say which is best
    Tune(tune::Options),
    /// Explore a run in the browser: its timeline, any moment, and its ranks
    View(view::Options),
    /// Write a trace in another tool's format
    Export(export::Options),
    /// Say what works in this environment, and why the rest does not
    Doctor {
        #[command(flatten)]
        format: Format,
    },
    /// Print a script that completes this command's arguments in a shell
    Completions {
        /// The shell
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
    /// The folder for the captures, one for each process
    #[arg(long, value_name = "DIR", default_value = "memgauge-out")]
    out: PathBuf,
    /// Run Python's collector on all ranks together: every N steps, or as `auto` finds best
    #[arg(long, value_name = "auto|N", value_parser = str::parse::<Every>)]
    gc: Option<Every>,
    /// End the job after this many steps
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>)]
    steps: Option<NonZeroU64>,
    /// The most disk space that each capture may take
    #[arg(long, value_name = "SIZE", default_value = size::DEFAULT_CAP, value_parser = size::parse_cap)]
    max_size: u64,
    /// With `all`, stacks on an accelerator have C++ frames too, at a far higher cost
    #[arg(long, default_value = "python", value_parser = ["python", "all"])]
    stacks: String,
}

#[derive(Args)]
struct GpuArguments {
    #[arg(long, value_parser = Gpu::named, help = format!("The GPU: {}", GPUS.map(|it| it.id).join(", ")))]
    gpu: Gpu,
    /// The memory of each GPU, in place of the model's own
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    capacity: Option<u64>,
    /// What to allow for the CUDA context and NCCL [default: 600MiB, and 1.5GiB more with several ranks]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    overhead: Option<u64>,
    /// Play one rank of a job of this many
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU32>)]
    world_size: Option<NonZeroU32>,
    /// The rank to play
    #[arg(long, value_name = "R", default_value = "0")]
    rank: u32,
    /// How many GPUs the machine has [default: one for each rank, up to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16))]
    devices: Option<u32>,
    /// A file or folder that the job may really write to; may be repeated
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
}

impl From<GpuArguments> for Simulation {
    fn from(arguments: GpuArguments) -> Self {
        let GpuArguments { mut gpu, capacity, overhead, world_size, rank, devices, allow_write } =
            arguments;
        gpu.capacity = capacity.unwrap_or(gpu.capacity);
        Self {
            gpu,
            overhead,
            devices: devices.and_then(NonZeroU32::new),
            world_size,
            rank,
            allow_write,
        }
    }
}

fn positive<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.trim().parse().map_err(|_| "it must be a whole number, 1 or more")
}

fn grouping() -> impl TypedValueParser<Value = Grouping> {
    PossibleValuesParser::new(Grouping::ALL.map(|it| it.0))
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
    let job = match subcommand.filter(|it| matches!(it.get_name(), "run" | "dry-run")) {
        Some(subcommand) => arguments.split_off(job_start(subcommand, &arguments)),
        None => Vec::new(),
    };
    let (RunArguments { out, gc, steps, max_size, stacks }, simulation) =
        match Arguments::try_parse_from(arguments)?.command {
            Subcommands::Other(command) => return Ok(command),
            Subcommands::Run(run) => (run, None),
            Subcommands::DryRun { gpu, run } => {
                (RunArguments { steps: run.steps.or(DRY_RUN_STEPS), ..run }, Some(gpu.into()))
            }
        };
    let target = Target::parse(job).ok_or_else(|| {
        let mut usage = subcommand.unwrap_or(&definition).clone();
        usage.error(
            ErrorKind::MissingRequiredArgument,
            "name a script, a module or a command to run",
        )
    })?;
    Ok(Command::Run(launch::Options { out, gc, steps, max_size, stacks, target, simulation }))
}

/// Where our options end. All that follows is the job's, exactly as typed, even `--` and `--help`,
/// so clap must not see it.
fn job_start(subcommand: &clap::Command, arguments: &[OsString]) -> usize {
    let mut at = 1;
    while let Some(word) = arguments.get(at).map(|it| it.to_string_lossy()) {
        if word == "--" || word.starts_with("-m") || !word.starts_with('-') {
            break;
        }
        let mut options = subcommand.get_arguments().filter(|it| it.get_action().takes_values());
        at += 1 + usize::from(options.any(|it| it.get_long() == word.strip_prefix("--")));
    }
    at.min(arguments.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn the_jobs_arguments_reach_it_untouched() {
        let cases = [
            (
                "run --steps 3 t.py --out x -- --help",
                Target::Script(words("t.py --out x -- --help")),
            ),
            ("run --steps=3 -m pkg.train --steps 9", Target::Module(words("pkg.train --steps 9"))),
            ("run --steps 3 -mpkg.train -h", Target::Module(words("pkg.train -h"))),
            ("run --steps 3 -- torchrun -m t -- x", Target::Command(words("torchrun -m t -- x"))),
            ("run --steps 3 -- t.py 1", Target::Script(words("t.py 1"))),
        ];
        for (line, target) in cases {
            let Ok(Command::Run(options)) = parse(words(line)) else { panic!("{line}") };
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
            assert!(parse(words(line)).is_err_and(|error| error.use_stderr()), "{line}");
        }
    }
}
