//! Simulates cuBLAS and cuFFT. NCCL fails when it is initialized.
//!
//! PyTorch gives cuBLAS a workspace of a fixed size, so matrix products need no simulated memory.

use std::ffi::c_int;

use crate::ffi::{In, Out, Status, new_handle};
use crate::{estimates, memory, solver};

const CUBLAS_NOT_SUPPORTED: Status = 15;
const NCCL_INVALID_USAGE: Status = 5;

makes_handle! {
    cublasCreate_v2 cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate
    cublasLtMatrixLayoutCreate
}

no_effect! {
    cublasDestroy_v2 cublasSetMathMode cublasSetPointerMode_v2 cublasSetSmCountTarget
    cublasSetStream_v2 cublasSetWorkspace_v2 cublasGemmEx cublasGemmStridedBatchedEx cublasSgemmEx
    cublasSgemm_v2 cublasDgemm_v2 cublasCgemm_v2 cublasZgemm_v2 cublasSgemv_v2
    cublasDgemv_v2 cublasCgemv_v2 cublasZgemv_v2 cublasSgemmStridedBatched cublasDgemmStridedBatched
    cublasCgemmStridedBatched cublasZgemmStridedBatched cublasStrsm_v2 cublasDtrsm_v2 cublasCtrsm_v2
    cublasZtrsm_v2 cublasStrsmBatched cublasDtrsmBatched cublasCtrsmBatched cublasZtrsmBatched
    cublasLtDestroy cublasLtMatmul cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute cublasLtMatrixLayoutDestroy
    cublasLtMatrixLayoutSetAttribute cufftDestroy cufftSetAutoAllocation cufftSetStream
    cufftSetWorkArea cufftXtExec
}

unsupported! { CUBLAS_NOT_SUPPORTED;
    cublasLtMatmulAlgoCheck
    cublasLtMatmulAlgoInit cublasLtMatmulAlgoConfigGetAttribute cublasLtMatmulAlgoConfigSetAttribute
}

unsupported! { NCCL_INVALID_USAGE;
    ncclGetUniqueId ncclCommInitAll ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable
    ncclMemAlloc
}

/// Exports dot products. Each name is followed by the size of its result, which is set to zero if
/// it is in host memory.
macro_rules! dot_products {
    ($($name:ident $len:literal)*) => { entry_points! { $(
        fn $name(_: usize, _: c_int, _: usize, _: c_int, _: usize, _: c_int, result: u64) {
            // SAFETY: the C caller is responsible for its addresses, as with the real function.
            unsafe { memory::copy(result, memory::ADDRESSES.start, $len) }
        }
    )* } };
}

dot_products! { cublasSdot_v2 4 cublasDdot_v2 8 cublasCdotc_v2 8 cublasCdotu_v2 8 cublasZdotc_v2 16 cublasZdotu_v2 16 }

/// cuFFT has kernels for the prime factors up to 127.
fn has_large_prime_factor(mut len: u64) -> bool {
    for factor in 2..=127 {
        while len > 1 && len.is_multiple_of(factor) {
            len /= factor;
        }
    }
    len > 1
}

entry_points! {
    fn cublasDotEx(
        _: usize, _: c_int, _: usize, _: c_int, _: c_int, _: usize, _: c_int, _: c_int, result: u64, kind: c_int,
    ) {
        let len = solver::item_bytes(kind) as usize;
        // SAFETY: the C caller is responsible for its addresses, as with the real function.
        unsafe { memory::copy(result, memory::ADDRESSES.start, len) }
    }

    fn cublasGetMathMode(_: usize, out: Out<c_int>) {
        out.put(0)
    }

    fn cublasGetPointerMode_v2(_: usize, out: Out<c_int>) {
        out.put(0)
    }

    /// Returns one result of all zeros, which means an algorithm that succeeds and needs no
    /// workspace.
    fn cublasLtMatmulAlgoGetHeuristic(
        _: usize, _: usize, _: usize, _: usize, _: usize, _: usize, _: usize, _wanted: c_int,
        results: Out<[u8; 96]>, found: Out<c_int>,
    ) {
        results.put([0; 96]);
        found.put(1)
    }

    fn cufftCreate(out: Out<c_int>) {
        out.put((new_handle() >> 3) as c_int & c_int::MAX)
    }

    /// A short transform needs no workspace, and a long one about as much as its data. A length with
    /// a large prime factor takes Bluestein's algorithm, which needs up to eight times as much.
    fn cufftXtMakePlanMany(
        _: c_int, dimensions: u32, sizes: In, _: usize, _: i64, _: i64, _: c_int, _: usize, _: i64, _: i64,
        result_type: c_int, batch: u64, workspace: Out<u64>,
    ) {
        let sizes = sizes.read::<u64>(dimensions as usize);
        let copies = if sizes.iter().copied().any(has_large_prime_factor) { 8 } else { 1 };
        let elements = copies * sizes.iter().product::<u64>() * batch;
        estimates::add("fft", 0, 0, elements * solver::item_bytes(result_type));
        workspace.put(0)
    }
}
