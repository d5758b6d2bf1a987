//! The GPUs that `dry-run` can simulate.

mod names;

use std::borrow::Cow;

pub use names::UnknownGpu;

pub(crate) const MIB: u64 = 1 << 20;

/// The device memory that a CUDA context uses, including the kernels that a training job loads.
const CONTEXT_BYTES: u64 = 600 * MIB;

/// A T4's context is far smaller.
const TURING_CONTEXT_BYTES: u64 = 120 * MIB;

/// Measured on an H100, once cuBLAS and cuDNN have run.
const HOPPER_CONTEXT_BYTES: u64 = 768 * MIB;

/// The additional memory that NCCL's buffers use in a job with more than one rank.
const NCCL_BYTES: u64 = 1536 * MIB;

/// The memory that CUDA and NCCL usually use on each device, in a job with this many ranks.
pub fn usual_overhead(world_size: u32) -> u64 {
    CONTEXT_BYTES + if world_size > 1 { NCCL_BYTES } else { 0 }
}

/// A model of GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// The name that `--gpu` accepts.
    pub id: &'static str,
    /// The name that the driver reports.
    pub name: Cow<'static, str>,
    /// The bytes that PyTorch sees. Versions of the driver differ by about 0.1 GiB.
    pub capacity: u64,
    /// Its compute capability, by which PyTorch chooses kernels.
    pub capability: (u32, u32),
    /// The number of its multiprocessors.
    pub processors: u32,
    /// The size of its L2 cache.
    pub l2_cache_bytes: u64,
    /// The device memory that a CUDA context takes on it.
    pub context_bytes: u64,
}

pub(crate) const fn usual_context(capability: (u32, u32)) -> u64 {
    match capability {
        (7, 5) => TURING_CONTEXT_BYTES,
        (9, _) => HOPPER_CONTEXT_BYTES,
        _ => CONTEXT_BYTES,
    }
}

const fn gpu(
    id: &'static str,
    name: &'static str,
    mib: u64,
    capability: (u32, u32),
    processors: u32,
    l2_cache_mib: u64,
) -> Gpu {
    let (capacity, l2_cache_bytes) = (mib * MIB, l2_cache_mib * MIB);
    Gpu {
        id,
        name: Cow::Borrowed(name),
        capacity,
        capability,
        processors,
        l2_cache_bytes,
        context_bytes: usual_context(capability),
    }
}

/// All the GPU models that can be simulated.
pub const GPUS: [Gpu; 27] = [
    gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", 40_339, (8, 0), 108, 40),
    gpu("a100-80gb", "NVIDIA A100-SXM4-80GB", 81_050, (8, 0), 108, 40),
    gpu("a100-pcie-40gb", "NVIDIA A100-PCIE-40GB", 40_326, (8, 0), 108, 40),
    gpu("a100-pcie-80gb", "NVIDIA A100 80GB PCIe", 81_038, (8, 0), 108, 40),
    gpu("h100", "NVIDIA H100 80GB HBM3", 81_008, (9, 0), 132, 50),
    gpu("h100-pcie", "NVIDIA H100 PCIe", 81_008, (9, 0), 114, 50),
    gpu("h100-nvl", "NVIDIA H100 NVL", 95_320, (9, 0), 132, 60),
    gpu("h20", "NVIDIA H20", 97_285, (9, 0), 78, 60),
    gpu("h200", "NVIDIA H200", 143_072, (9, 0), 132, 60),
    gpu("gh200", "NVIDIA GH200 480GB", 97_280, (9, 0), 132, 60),
    gpu("b200", "NVIDIA B200", 182_632, (10, 0), 148, 126),
    gpu("gb200", "NVIDIA GB200", 188_730, (10, 0), 152, 129),
    gpu("b300", "NVIDIA B300 SXM6 AC", 274_101, (10, 3), 148, 126),
    gpu("l4", "NVIDIA L4", 22_478, (8, 9), 58, 48),
    gpu("l40s", "NVIDIA L40S", 45_458, (8, 9), 142, 96),
    gpu("a10", "NVIDIA A10", 22_513, (8, 6), 72, 6),
    gpu("a10g", "NVIDIA A10G", 22_503, (8, 6), 80, 6),
    gpu("a40", "NVIDIA A40", 45_416, (8, 6), 84, 6),
    gpu("t4", "Tesla T4", 14_918, (7, 5), 40, 4),
    gpu("v100-16gb", "Tesla V100-SXM2-16GB", 16_144, (7, 0), 80, 6),
    gpu("v100-32gb", "Tesla V100-SXM2-32GB", 32_494, (7, 0), 80, 6),
    gpu("a6000", "NVIDIA RTX A6000", 48_676, (8, 6), 84, 6),
    gpu("rtx6000-ada", "NVIDIA RTX 6000 Ada Generation", 48_622, (8, 9), 142, 96),
    gpu("rtx-pro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_250, (12, 0), 188, 128),
    gpu("rtx3090", "NVIDIA GeForce RTX 3090", 24_135, (8, 6), 82, 6),
    gpu("rtx4090", "NVIDIA GeForce RTX 4090", 24_091, (8, 9), 128, 72),
    gpu("rtx5090", "NVIDIA GeForce RTX 5090", 32_102, (12, 0), 170, 96),
];

impl Gpu {
    /// A GPU that a capture describes. It has no id.
    pub fn recorded(
        name: &str,
        capacity: u64,
        capability: (u32, u32),
        processors: u32,
        l2_cache_bytes: u64,
    ) -> Self {
        // The name goes into a list of settings, which these characters would break.
        let name = name.replace(|c: char| c == ';' || c.is_control(), " ").into();
        Self {
            id: "",
            name,
            capacity,
            capability,
            processors,
            l2_cache_bytes,
            context_bytes: usual_context(capability),
        }
    }

    /// Returns the value for `MEMGAUGE_SIMGPU`. `overhead` replaces the default memory for both the
    /// CUDA context and NCCL.
    pub fn describe(&self, overhead: Option<u64>, devices: u32) -> String {
        let Self { name, capacity, capability: (major, minor), processors, .. } = self;
        let (context, includes_nccl) =
            (overhead.unwrap_or(self.context_bytes), u8::from(overhead.is_some()));
        // These are the resident threads, resident blocks and KiB of shared memory per
        // multiprocessor.
        let (threads, blocks, shared_kib) = match self.capability {
            (7, 0) => (2048, 32, 96),
            (7, _) => (1024, 16, 64),
            (8, 0) => (2048, 32, 164),
            (8, 6) => (1536, 16, 100),
            (8 | 12, _) => (1536, 24, 100),
            _ => (2048, 32, 228),
        };
        format!(
            "name={name};capacity={capacity};context={context};includes_nccl={includes_nccl};\
             major={major};minor={minor};\
             processors={processors};threads={threads};blocks={blocks};shared={};l2={};devices={devices}",
            shared_kib << 10,
            self.l2_cache_bytes,
        )
    }
}
