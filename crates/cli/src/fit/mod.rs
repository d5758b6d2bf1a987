//! `memgauge fit`: its options, and the searches that they ask for.

mod search;
mod trial;
mod variables;

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use memgauge_api::{FitSearch, SCHEMA, text};
use memgauge_launch::{Python, SeparateRuns};
use memgauge_units::gpu::Gpu;
use memgauge_units::size;
use rayon::prelude::*;
use search::Search;
use variables::{Values, Variable};

use crate::arguments::{Format, duration, positive};
use crate::{EXIT_BAD_INPUT, json, print};

/// Each dry run takes gigabytes of the host's memory, so many cores do not mean as many runs.
const MAX_USUAL_JOBS: usize = 8;

/// The exit code after Ctrl-C.
const EXIT_INTERRUPTED: u8 = 130;

#[derive(Args)]
pub struct Options {
    /// The GPUs to simulate, separated by commas; see `dry-run --help` for their names
    #[arg(long, value_delimiter = ',', value_parser = named_gpu, required_unless_present = "like")]
    gpu: Vec<Machine>,
    /// Simulate the GPU and the overhead that a capture of a real run has, in place of --gpu
    #[arg(long, value_name = "CAPTURE", value_parser = recorded_gpu, conflicts_with = "gpu")]
    like: Option<Machine>,
    /// What to put in place of {NAME}: the largest that fits of a range such as 1..256 or
    /// 512..8192:512, or each of a list such as A,B; can be repeated, with at most one range
    #[arg(long, value_name = "NAME=VALUES", value_parser = Variable::parse, required = true)]
    vary: Vec<Variable>,
    /// The memory to leave free, as a size or as a share of the GPU
    #[arg(long, value_name = "SIZE", default_value = "2%", value_parser = margin)]
    margin: Margin,
    /// The memory of each GPU [default: the real memory of that GPU model]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    capacity: Option<u64>,
    /// The memory to set aside for the CUDA context and NCCL [default: an estimate]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    overhead: Option<u64>,
    /// Simulate a job that has N ranks; for a range in {NAME}, the fewest that fit are searched for
    #[arg(long, value_name = "N|{NAME}")]
    world_size: Option<String>,
    /// How many GPUs the machine has [default: one for each rank, up to 8]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU32>)]
    devices: Option<NonZeroU32>,
    /// End each run after this many steps [default: 3]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>)]
    steps: Option<NonZeroU64>,
    /// Give up if one run takes longer than this, such as 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_time: Option<std::time::Duration>,
    /// A file or folder that the job may really write to, outside the sandbox; can be repeated
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
    /// How many runs to make at once [default: one for each core, up to 8; 1 with --allow-write]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroUsize>)]
    jobs: Option<NonZeroUsize>,
    /// The folder to keep the captures of the answers in
    #[arg(long, value_name = "DIR", default_value = "memgauge-out")]
    out: PathBuf,
    #[command(flatten)]
    format: Format,
    /// The job, with its placeholders.
    #[arg(skip)]
    pub job: Vec<OsString>,
}

#[derive(Debug, Clone)]
struct Machine {
    name: String,
    /// The option of `dry-run` that simulates it.
    option: String,
    gpu: Gpu,
}

fn named_gpu(name: &str) -> Result<Machine> {
    let gpu = Gpu::named(name).map_err(anyhow::Error::msg)?;
    Ok(Machine { name: name.trim().to_owned(), option: format!("--gpu={name}"), gpu })
}

fn recorded_gpu(path: &str) -> Result<Machine> {
    let gpu = memgauge_api::recorded_gpu(path).map_err(anyhow::Error::msg)?.gpu;
    Ok(Machine { name: gpu.name.to_string(), option: format!("--like={path}"), gpu })
}

#[derive(Debug, Clone, Copy)]
enum Margin {
    Bytes(u64),
    Percent(f64),
}

fn margin(text: &str) -> Result<Margin> {
    let Some(percent) = text.trim().strip_suffix('%') else {
        return Ok(Margin::Bytes(size::parse(text)?));
    };
    let percent = percent.trim().parse().ok().filter(|it| (0.0..100.0).contains(it));
    percent.map(Margin::Percent).context("a share must be at least 0% and under 100%")
}

impl Options {
    /// The name of the range, and its values in the order of the memory that they take.
    fn range(&self) -> Option<(&str, Vec<u64>)> {
        self.vary.iter().find_map(|variable| {
            let Values::Range(mut numbers) = variable.values.clone() else { return None };
            if self.world_size.as_ref().is_some_and(|it| it.contains(&variable.placeholder())) {
                numbers.reverse();
            }
            Some((&*variable.name, numbers))
        })
    }

    fn check(&self) -> Result<()> {
        for (row, variable) in self.vary.iter().enumerate() {
            let (name, placeholder) = (&variable.name, variable.placeholder());
            ensure!(self.vary[..row].iter().all(|it| it.name != *name), "--vary has {name} twice");
            let mut words =
                self.job.iter().filter_map(|it| it.to_str()).chain(self.world_size.as_deref());
            ensure!(
                words.any(|word| word.contains(&placeholder)),
                "nothing uses {name}; write {placeholder} among the job's arguments, where its value belongs"
            );
        }
        let ranges = self.vary.iter().filter(|it| matches!(it.values, Values::Range(_)));
        ensure!(
            ranges.count() <= 1,
            "only one --vary can be a range; give the others as lists, such as 1,2,4"
        );
        if self.out.is_file() {
            bail!(
                "--out must name a folder, but {} is a file; choose another path",
                self.out.display()
            );
        }
        Ok(())
    }
}

pub fn run(options: &Options, python: Python) -> Result<u8> {
    options.check()?;
    let runs = SeparateRuns::new(python)?;
    let (machines, combinations) =
        (options.gpu.iter().chain(&options.like), variables::combinations(&options.vary));
    let searches = machines.flat_map(|machine| combinations.iter().map(move |it| (machine, it)));
    let searches: Vec<_> = searches.collect();
    let is_only = searches.len() == 1;
    let searches = searches
        .into_iter()
        .map(|(machine, listed)| Search::new(options, &runs, machine, listed, is_only));
    let searches: Vec<_> = searches.collect::<Result<_>>()?;

    // Runs that really write files could get in each other's way.
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let usual = if options.allow_write.is_empty() { cores.min(MAX_USUAL_JOBS) } else { 1 };
    let jobs = options.jobs.map_or(usual, NonZeroUsize::get);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(jobs).build()?;
    let results: Vec<_> =
        pool.install(|| searches.par_iter().with_max_len(1).map(Search::run).collect());

    let count = results.iter().map(|result| result.trials.len() as u64).sum();
    let answer = FitSearch { schema: SCHEMA, runs: count, results };
    print(&if options.format.json { json(&answer)? } else { text::fit(&answer) })?;
    let any = |fits| answer.results.iter().any(|result| result.fits == fits);
    Ok(match () {
        _ if runs.is_interrupted() => EXIT_INTERRUPTED,
        _ if any(None) => EXIT_BAD_INPUT,
        _ => u8::from(!any(Some(true))),
    })
}
