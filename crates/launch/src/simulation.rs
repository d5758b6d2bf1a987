//! Sets up what `memgauge dry-run` adds to a run: the simulated GPU, and environment variables that
//! keep the job's fake results out of caches and experiment trackers.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::environment::{rank_variables, variable};
use anyhow::{Result, bail, ensure};
use memgauge_sandbox::cache_home;
use memgauge_units::gpu::Gpu;
use memgauge_units::size;

use super::prepend;
use crate::Python;

/// The number of GPUs that one machine of a large job is assumed to have.
pub const GPUS_PER_MACHINE: u32 = 8;

/// These folders are moved into memgauge's own cache. Compiled kernels are tuned by timing them, and
/// every timing in a dry run is fake, so a real job must never find them.
const COMPILER_VARIABLES: [(&str, &str); 2] =
    [("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor")];

/// These folders are moved into the scratch folder. The last is an experiment tracker's.
const CACHE_VARIABLES: [&str; 4] =
    ["TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE", "TRACKIO_DIR"];

/// Variables that turn off shared caches and experiment trackers.
const OFFLINE_VARIABLES: [(&str, &str); 15] = [
    ("USE_PYTORCH_KERNEL_CACHE", "0"),
    ("PYTORCH_TUNABLEOP_ENABLED", "0"),
    ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE", "0"),
    // No kernel is built, so worker processes would only cost time.
    ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    // PyTorch's own Triton and CuTe kernels have C++ equivalents that allocate the same memory.
    ("TORCH_DISABLE_NATIVE_JIT", "1"),
    ("WANDB_MODE", "disabled"),
    ("COMET_MODE", "DISABLED"),
    ("COMET_START_ONLINE", "0"),
    ("NEPTUNE_MODE", "debug"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
    ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ("MLFLOW_ALLOW_FILE_STORE", "true"),
];

/// The most GPUs that a machine can have.
pub const MAX_DEVICES: u32 = 16;

/// Which guesses a dry run makes for the values that it does not know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guessing {
    /// Plausible ones.
    Usual,
    /// Those that take more memory: all tokens go to the same experts, and masks select all.
    More,
    /// Those that take less.
    Less,
}

/// The machine that a dry run pretends to have.
#[derive(Debug, Clone)]
pub struct Simulation {
    /// The model of each GPU.
    pub gpu: Gpu,
    /// The bytes that CUDA and NCCL use on each GPU. `None` means the usual amount.
    pub overhead: Option<u64>,
    /// The number of GPUs. `None` means one for each rank, up to 8.
    pub devices: Option<NonZeroU32>,
    /// How many ranks the job has.
    pub world_size: Option<NonZeroU32>,
    /// The only rank to simulate. `None` means one of each kind.
    pub rank: Option<u32>,
    /// The time after which the job is ended.
    pub max_time: Option<Duration>,
    /// How unknown values are guessed.
    pub guessing: Guessing,
    /// The paths that the job may really write to, outside the sandbox.
    pub allow_write: Vec<PathBuf>,
    /// Whether each GPU serves every request, although it reports its usual size.
    pub is_unlimited: bool,
    /// Whether the job runs only once, even if its verdict could use another run.
    pub runs_once: bool,
}

impl Simulation {
    /// The folder in which dry runs keep compiled code. What Inductor generates depends on the GPU,
    /// and on the choices that memgauge makes for it.
    pub(crate) fn compiler_cache(&self, python: &Python) -> Option<PathBuf> {
        let Gpu { capability: (major, minor), processors, l2_cache_bytes, .. } = self.gpu;
        let choices =
            std::fs::read(python.package.join("_dry_run/kernels/timed_choices.py")).ok()?;
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((
            choices,
            processors,
            l2_cache_bytes,
        ));
        let name = format!("sm{major}{minor}-{hash:016x}");
        std::path::absolute(cache_home()?.join("memgauge").join(name)).ok()
    }

    /// Sets `command` up. `scratch` is an empty folder that outlives the job, and `cache` is the
    /// folder for compiled code.
    pub(crate) fn prepare(
        &self,
        command: &mut Command,
        python: &Python,
        scratch: &Path,
        cache: &Path,
    ) -> Result<()> {
        let library = python.package.join("libsimgpu.so");
        ensure!(cfg!(target_os = "linux") && library.is_file(), "dry-run works only on Linux");
        let world_size = self.world_size.map_or(1, NonZeroU32::get);
        ensure!(
            self.rank.unwrap_or(0) < world_size,
            "--rank must be below --world-size, which is {world_size}"
        );
        let overhead = self.overhead.unwrap_or(self.gpu.context_bytes);
        if overhead >= self.gpu.capacity {
            let [capacity, overhead] = [self.gpu.capacity, overhead].map(size::format);
            bail!(
                "a capacity of {capacity} leaves nothing after the {overhead} allowed for CUDA itself; \
                 raise --capacity or lower --overhead"
            );
        }

        let [libraries, temporary, mlflow] =
            ["lib", "tmp", "mlruns"].map(|name| scratch.join(name));
        std::fs::create_dir(&libraries)?;
        std::fs::create_dir(&temporary)?;
        // Any code that loads the CUDA driver or NVML finds our library first, and never reaches a
        // real GPU. Only a CUDA toolkit has a runtime with no version in its name, and jobs load that too.
        for name in ["libcuda.so.1", "libcuda.so", "libcudart.so", "libnvidia-ml.so.1"] {
            link(&library, &libraries.join(name))?;
        }
        link(&python.package.join("libredirect.so"), &libraries.join("libmemgauge-redirect.so"))?;
        prepend(command, "LD_LIBRARY_PATH", &[&libraries])?;
        prepend(command, "LD_PRELOAD", &["libcuda.so.1", "libmemgauge-redirect.so"])?;

        let devices = self.devices.map_or(world_size.min(GPUS_PER_MACHINE), NonZeroU32::get);
        let profile = self.gpu.describe(self.overhead, devices);
        let max_devices = self.devices.map_or(MAX_DEVICES, NonZeroU32::get);
        let unlimited = u8::from(self.is_unlimited);
        let guess = match self.guessing {
            Guessing::Usual => "",
            Guessing::More => "more",
            Guessing::Less => "less",
        };
        command
            .env(
                "MEMGAUGE_SIMGPU",
                format!("{profile};unlimited={unlimited};max_devices={max_devices}"),
            )
            .env(variable::GUESS, guess)
            .env(variable::SCRATCH, scratch)
            .env("TMPDIR", temporary)
            .env("TRITON_LIBCUDA_PATH", libraries)
            .env("MLFLOW_TRACKING_URI", mlflow)
            .envs(COMPILER_VARIABLES.map(|(name, folder)| (name, cache.join(folder))))
            .envs(CACHE_VARIABLES.map(|name| (name, scratch.join(name))))
            .envs(OFFLINE_VARIABLES)
            .env_remove("CUDA_VISIBLE_DEVICES");
        if self.world_size.is_some() {
            let per_machine = devices.min(world_size);
            command.envs(rank_variables(self.rank.unwrap_or(0), world_size, per_machine));
            if self.rank.is_none() {
                command.env(variable::RANKS_PER_MACHINE, per_machine.to_string());
                command.env(variable::QUIET_RANKS, "1");
            }
        }
        Ok(())
    }
}

/// Returns the number of GPUs that the job has asked for, if its machine had too few.
pub(crate) fn wanted_devices(scratch: &Path) -> Option<NonZeroU32> {
    std::fs::read_to_string(scratch.join("devices")).ok()?.parse().ok()
}

#[cfg(unix)]
fn link(target: &Path, name: &Path) -> std::io::Result<()> {
    std::os::unix::fs::symlink(target, name)
}

#[cfg(not(unix))]
fn link(_: &Path, _: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
