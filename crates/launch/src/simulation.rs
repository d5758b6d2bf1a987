//! What `memgauge dry-run` adds to a run: the simulated GPU, and an environment that keeps the job's
//! false results out of caches and trackers.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::environment::variable;
use anyhow::{Result, bail, ensure};
use memgauge_units::gpu::{self, Gpu};
use memgauge_units::size;

use super::prepend;
use crate::Python;

/// The GPUs of one machine of a large job.
const MACHINE: u32 = 8;

/// Compiled kernels are tuned by timing them, and here every time is false. The last is a tracker's.
const CACHES: [&str; 6] = [
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TRACKIO_DIR",
];

const SWITCHES: [(&str, &str); 14] = [
    ("USE_PYTORCH_KERNEL_CACHE", "0"),
    ("PYTORCH_TUNABLEOP_ENABLED", "0"),
    ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE", "0"),
    ("TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE", "0"),
    // PyTorch's own Triton and CuTe kernels have twins in C++ that allocate the same.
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

/// The machine that a dry run pretends to have.
#[derive(Debug)]
pub struct Simulation {
    /// The model of each GPU.
    pub gpu: Gpu,
    /// The bytes of each that CUDA and NCCL take, if not the usual.
    pub overhead: Option<u64>,
    /// How many GPUs there are, if not one for each rank.
    pub devices: Option<NonZeroU32>,
    /// How many ranks the job has.
    pub world_size: Option<NonZeroU32>,
    /// The rank to play.
    pub rank: u32,
    /// What the job may really write to.
    pub allow_write: Vec<PathBuf>,
}

impl Simulation {
    /// Sets `command` up. `scratch` is an empty folder that outlives the job.
    pub(crate) fn prepare(
        &self,
        command: &mut Command,
        python: &Python,
        scratch: &Path,
    ) -> Result<()> {
        let library = python.package.join("libsimgpu.so");
        ensure!(cfg!(target_os = "linux") && library.is_file(), "dry-run works only on Linux");
        let world_size = self.world_size.map_or(1, NonZeroU32::get);
        ensure!(self.rank < world_size, "--rank must be below --world-size, which is {world_size}");
        let overhead = self.overhead.unwrap_or(gpu::usual_overhead(world_size));
        if overhead >= self.gpu.capacity {
            let [capacity, overhead] = [self.gpu.capacity, overhead].map(size::format);
            bail!(
                "a capacity of {capacity} leaves nothing after the {overhead} allowed for CUDA itself; lower --overhead"
            );
        }

        let [libraries, temporary, mlflow] =
            ["lib", "tmp", "mlruns"].map(|name| scratch.join(name));
        std::fs::create_dir(&libraries)?;
        std::fs::create_dir(&temporary)?;
        // Whatever asks the loader for the driver or for NVML finds us first, and never a real GPU.
        for name in ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"] {
            link(&library, &libraries.join(name))?;
        }
        link(&python.package.join("libredirect.so"), &libraries.join("libmemgauge-redirect.so"))?;
        prepend(command, "LD_LIBRARY_PATH", &[&libraries])?;
        prepend(command, "LD_PRELOAD", &["libcuda.so.1", "libmemgauge-redirect.so"])?;

        let devices = self.devices.map_or(world_size.min(MACHINE), NonZeroU32::get);
        command
            .env("MEMGAUGE_SIMGPU", self.gpu.describe(self.overhead, devices))
            .env(variable::SCRATCH, scratch)
            .env("TMPDIR", temporary)
            .env("TRITON_LIBCUDA_PATH", libraries)
            .env("MLFLOW_TRACKING_URI", mlflow)
            .envs(CACHES.map(|name| (name, scratch.join(name))))
            .envs(SWITCHES)
            .env_remove("CUDA_VISIBLE_DEVICES");
        if self.world_size.is_some() {
            command.envs(self.rank_variables(world_size, devices.min(world_size)));
        }
        Ok(())
    }

    /// What torchrun would set. Nothing listens at the address.
    fn rank_variables(&self, world_size: u32, per_machine: u32) -> Vec<(&'static str, OsString)> {
        let numbers = [
            ("RANK", self.rank),
            ("WORLD_SIZE", world_size),
            ("LOCAL_RANK", self.rank % per_machine),
            ("LOCAL_WORLD_SIZE", per_machine),
            ("GROUP_RANK", self.rank / per_machine),
            ("GROUP_WORLD_SIZE", world_size.div_ceil(per_machine)),
            ("MASTER_PORT", 29_500),
        ];
        let words =
            [("MASTER_ADDR", "127.0.0.1".into()), ("TORCHELASTIC_RUN_ID", "dry-run".into())];
        numbers
            .into_iter()
            .map(|(name, value)| (name, value.to_string().into()))
            .chain(words)
            .collect()
    }
}

#[cfg(unix)]
fn link(target: &Path, name: &Path) -> std::io::Result<()> {
    std::os::unix::fs::symlink(target, name)
}

#[cfg(not(unix))]
fn link(_: &Path, _: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
