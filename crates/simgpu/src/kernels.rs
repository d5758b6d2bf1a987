//! Kernels, which are registered, asked about and launched, and do nothing.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::ffi::{Fields, NOT_SUPPORTED, Out, SUCCESS, Text, new_handle};
use crate::profile::PROFILE;
use crate::streams;

/// The kernel behind `torch.cuda._sleep`.
static SLEEP_KERNEL: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
#[repr(C)]
struct Dim3([u32; 3]);

thread_local! {
    /// What stood between `<<<` and `>>>`: the grid, the block, shared bytes and the stream.
    static CONFIGURATION: Cell<(Dim3, Dim3, usize, usize)> =
        const { Cell::new((Dim3([1; 3]), Dim3([1; 3]), 0, 0)) };
}

/// How many blocks fit on a processor, taking every kernel to use few registers.
///
/// CUB sizes its temporary buffers by this, and those come from PyTorch's allocator.
fn occupancy(threads: c_int, shared: u64) -> c_int {
    let by_threads = PROFILE.threads_per_processor / threads.max(1) as u64;
    let by_shared = PROFILE.shared_per_processor / shared.max(1);
    by_threads.min(by_shared).min(PROFILE.blocks_per_processor).max(1) as c_int
}

/// What the kernels that would run were compiled for. PyTorch has none for 8.9, which runs 8.6's.
fn architecture() -> u64 {
    PROFILE.major * 10 + PROFILE.minor.min(6)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> usize {
    // Only ever passed back to us. This runs as libraries load, so it touches no state.
    &raw const SLEEP_KERNEL as usize
}

entry_points! {
    fn __cudaRegisterFunction(_binary: usize, function: usize, name: Text) {
        let name = name.get().to_bytes();
        if name.starts_with(b"_ZN2at4cuda") && name.ends_with(b"11spin_kernelEl") {
            SLEEP_KERNEL.store(function, Relaxed);
        }
        SUCCESS
    }

    fn __cudaInitModule() {
        true.into()
    }

    fn __cudaGetKernel(out: Out<usize>, function: usize) {
        out.put(function)
    }

    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared: usize, stream: usize) {
        CONFIGURATION.set((grid, block, shared, stream));
        SUCCESS
    }

    fn __cudaPopCallConfiguration(grid: Out<Dim3>, block: Out<Dim3>, shared: Out<usize>, stream: Out<usize>) {
        let configuration = CONFIGURATION.get();
        grid.put(configuration.0);
        block.put(configuration.1);
        shared.put(configuration.2);
        stream.put(configuration.3)
    }

    fn cudaLaunchKernel(kernel: usize, _: Dim3, _: Dim3, arguments: *const *const i64, _: usize, stream: usize) {
        if kernel == SLEEP_KERNEL.load(Relaxed) {
            // SAFETY: by its mangled name, this kernel's one argument is a long.
            streams::sleep(stream, unsafe { **arguments }.max(0) as u64);
        }
        SUCCESS
    }

    fn __cudaLaunchKernel(kernel: usize, grid: Dim3, block: Dim3, arguments: *const *const i64, shared: usize, stream: usize) {
        cudaLaunchKernel(kernel, grid, block, arguments, shared, stream)
    }

    /// The most threads in a block, registers, the two versions, and the most shared bytes.
    fn cudaFuncGetAttributes(out: Out<u8>) {
        let mut fields = Fields::zeroed(144);
        fields.int(24, 1024).int(28, 32).int(32, architecture()).int(36, architecture()).int(44, 48 << 10);
        out.put_all(&fields.0)
    }

    fn cuFuncGetAttribute(out: Out<c_int>, attribute: c_int) {
        out.put(match attribute {
            0 => 1024,
            4 => 32,
            5 | 6 => architecture() as c_int,
            8 => 48 << 10,
            _ => 0,
        })
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<c_int>, _: usize, threads: c_int, shared: u64) {
        out.put(occupancy(threads, shared))
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Out<c_int>, _: usize, threads: c_int, shared: u64) {
        out.put(occupancy(threads, shared))
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<c_int>, _: usize, threads: c_int, shared: u64) {
        out.put(occupancy(threads, shared))
    }

    fn cuTensorMapEncodeTiled(out: Out<[u8; 128]>) {
        out.put([0; 128])
    }

    fn cudaLibraryGetKernelCount(out: Out<u32>) {
        out.put(1)
    }

    fn cuLinkCreate_v2(_: u32, _: usize, _: usize, out: Out<usize>) {
        out.put(new_handle())
    }

    fn cuLinkComplete(_: usize, binary: Out<usize>, len: Out<usize>) {
        binary.put(new_handle());
        len.put(8)
    }
}

makes_handle! {
    cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleGetFunction cudaLibraryLoadData
    cudaLibraryLoadFromFile cudaLibraryGetKernel
}

no_effect! {
    __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterVar cudaLaunchKernelExC
    cudaLaunchCooperativeKernel cudaFuncSetAttribute cudaFuncSetCacheConfig
    cudaKernelSetAttributeForDevice cudaLibraryUnload cuLaunchKernel cuLaunchKernelEx
    cuLaunchCooperativeKernel cuFuncSetAttribute cuFuncSetCacheConfig cuModuleUnload
    cuLinkAddData_v2
}

unsupported! { NOT_SUPPORTED;
    cudaLibraryGetGlobal cudaLibraryGetManaged cudaLibraryGetUnifiedFunction
}
