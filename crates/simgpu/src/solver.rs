//! Simulates cuSOLVER and cuBLAS's batched solvers, which serve most of `torch.linalg`.
//!
//! A workspace is estimated as a number of copies of the matrix. Only those for eigenvalues and
//! singular values rest on public figures.

use std::ffi::c_int;

use crate::estimates;
use crate::ffi::{Out, Skip, Status};

const NOT_SUPPORTED: Status = 9;

/// The copies of a matrix that a workspace holds.
const FACTORISATION: u64 = 1;
const SINGULAR_VALUES: u64 = 3;
const EIGENVALUES: u64 = 4;

/// The factorisations of Cholesky and of LU work in place, on panels of about this many columns.
const PANEL: u64 = 256;

/// The newer solver for batches of eigenvalues took 307 KiB for each 16 by 16 matrix on an H100. Other
/// sizes were not measured, so this only widens the range, to about twice that.
const MAX_BYTES_PER_BATCHED_MATRIX: u64 = 640 << 10;

/// The size of one element of a `cudaDataType`.
pub fn item_bytes(data_type: c_int) -> u64 {
    match data_type {
        0 => 4,     // float
        1 | 4 => 8, // double, complex float
        5 => 16,    // complex double
        _ => 2,     // half
    }
}

fn product(sizes: &[u32]) -> u64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
}

/// The older interface counts a workspace in elements.
fn put_elements(out: Out<c_int>, item_bytes: u64, elements: u64) -> Status {
    let bytes = estimates::workspace("solver", elements.saturating_mul(item_bytes));
    out.put((bytes / item_bytes).try_into().unwrap_or(c_int::MAX))
}

fn put_bytes(device: Out<u64>, host: Out<u64>, data_type: c_int, elements: u64) -> Status {
    host.put(0);
    device.put(estimates::workspace("solver", elements.saturating_mul(item_bytes(data_type))))
}

/// Exports a routine that does nothing, and its query for a workspace, for each type of number.
macro_rules! routines {
    ($($real:literal $complex:literal $arguments:tt $out:ident = $elements:expr;)*) => {$(
        routines!(@one "S" $real 4 $arguments $out $elements);
        routines!(@one "D" $real 8 $arguments $out $elements);
        routines!(@one "C" $complex 8 $arguments $out $elements);
        routines!(@one "Z" $complex 16 $arguments $out $elements);
    )*};
    (@one $letter:literal $name:literal $item:literal ($($argument:tt: $type:ty),*) $out:ident $elements:expr) => {
        const _: () = {
            #[unsafe(export_name = concat!("cusolverDn", $letter, $name))]
            extern "C" fn run() -> Status {
                crate::ffi::SUCCESS
            }

            #[unsafe(export_name = concat!("cusolverDn", $letter, $name, "_bufferSize"))]
            extern "C" fn workspace(_: usize, $($argument: $type),*) -> Status {
                put_elements($out, $item, $elements)
            }
        };
    };
}

routines! {
    "geqrf" "geqrf" (m: u32, n: u32, _: Skip, _: Skip, out: Out<c_int>) out = FACTORISATION * product(&[m, n]);
    "getrf" "getrf" (m: u32, _: u32, _: Skip, _: Skip, out: Out<c_int>) out = PANEL * product(&[m]);
    "potrf" "potrf" (_: Skip, n: u32, _: Skip, _: Skip, out: Out<c_int>) out = PANEL * product(&[n]);
    "sytrf" "sytrf" (n: u32, _: Skip, _: Skip, out: Out<c_int>) out = PANEL * product(&[n]);
    "orgqr" "ungqr" (m: u32, n: u32, _: Skip, _: Skip, _: Skip, _: Skip, out: Out<c_int>)
        out = FACTORISATION * product(&[m, n]);
    "ormqr" "unmqr" (
        _: Skip, _: Skip, m: u32, n: u32, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, out: Out<c_int>
    ) out = FACTORISATION * product(&[m, n]);
    "gesvd" "gesvd" (m: u32, n: u32, out: Out<c_int>) out = SINGULAR_VALUES * product(&[m, n]);
    "gesvdj" "gesvdj" (
        _: Skip, _: Skip, m: u32, n: u32, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, out: Out<c_int>
    ) out = SINGULAR_VALUES * product(&[m, n]);
    "gesvdjBatched" "gesvdjBatched" (
        _: Skip, m: u32, n: u32, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, out: Out<c_int>,
        _: Skip, batch: u32
    ) out = SINGULAR_VALUES * product(&[m, n, batch]);
    "gesvdaStridedBatched" "gesvdaStridedBatched" (
        _: Skip, _: Skip, m: u32, n: u32, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        _: Skip, _: Skip, _: Skip, out: Out<c_int>, batch: u32
    ) out = SINGULAR_VALUES * product(&[m, n, batch]);
    "syevd" "heevd" (_: Skip, _: Skip, n: u32, _: Skip, _: Skip, _: Skip, out: Out<c_int>)
        out = EIGENVALUES * product(&[n, n]);
    "syevj" "heevj" (_: Skip, _: Skip, n: u32, _: Skip, _: Skip, _: Skip, out: Out<c_int>)
        out = EIGENVALUES * product(&[n, n]);
    "syevjBatched" "heevjBatched" (
        _: Skip, _: Skip, n: u32, _: Skip, _: Skip, _: Skip, out: Out<c_int>, _: Skip, batch: u32
    ) out = EIGENVALUES * product(&[n, n, batch]);
}

/// Exports cuBLAS's batched solvers, which write a status to the host after the given arguments.
macro_rules! batched_solvers {
    (@one $name:ident, ($($argument:tt)*)) => {
        entry_points! { fn $name($($argument: Skip,)* status: Out<c_int>) { status.put(0) } }
    };
    ($arguments:tt $($name:ident)*) => { $(batched_solvers!(@one $name, $arguments);)* };
}

batched_solvers!((_ _ _ _ _ _) cublasSgeqrfBatched cublasDgeqrfBatched cublasCgeqrfBatched cublasZgeqrfBatched);
batched_solvers!((_ _ _ _ _ _ _ _ _) cublasSgetrsBatched cublasDgetrsBatched cublasCgetrsBatched cublasZgetrsBatched);
batched_solvers!((_ _ _ _ _ _ _ _ _) cublasSgelsBatched cublasDgelsBatched cublasCgelsBatched cublasZgelsBatched);

entry_points! {
    fn cusolverDnXgeqrf_bufferSize(
        _: Skip, _: Skip, m: u64, n: u64, kind: c_int, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        device: Out<u64>, host: Out<u64>,
    ) {
        put_bytes(device, host, kind, FACTORISATION * m * n)
    }

    fn cusolverDnXpotrf_bufferSize(
        _: Skip, _: Skip, _: Skip, n: u64, kind: c_int, _: Skip, _: Skip, _: Skip, device: Out<u64>, host: Out<u64>,
    ) {
        put_bytes(device, host, kind, PANEL * n)
    }

    fn cusolverDnXsytrs_bufferSize(
        _: Skip, _: Skip, n: u64, _: Skip, kind: c_int, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        device: Out<u64>, host: Out<u64>,
    ) {
        put_bytes(device, host, kind, PANEL * n)
    }

    fn cusolverDnXsyevd_bufferSize(
        _: Skip, _: Skip, _: Skip, _: Skip, n: u64, kind: c_int, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        device: Out<u64>, host: Out<u64>,
    ) {
        put_bytes(device, host, kind, EIGENVALUES * n * n)
    }

    fn cusolverDnXsyevBatched_bufferSize(
        _: Skip, _: Skip, _: Skip, _: Skip, n: u64, kind: c_int, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        device: Out<u64>, host: Out<u64>, batch: u64,
    ) {
        estimates::add("solver", 0, 0, MAX_BYTES_PER_BATCHED_MATRIX * batch);
        put_bytes(device, host, kind, EIGENVALUES * n * n * batch)
    }

    fn cusolverDnXgeev_bufferSize(
        _: Skip, _: Skip, _: Skip, _: Skip, n: u64, kind: c_int, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip,
        _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, _: Skip, device: Out<u64>, host: Out<u64>,
    ) {
        put_bytes(device, host, kind, EIGENVALUES * n * n)
    }
}

makes_handle! {
    cusolverDnCreate cusolverDnCreateParams cusolverDnCreateGesvdjInfo cusolverDnCreateSyevjInfo
}

no_effect! {
    cusolverDnDestroy cusolverDnDestroyParams cusolverDnDestroyGesvdjInfo cusolverDnDestroySyevjInfo
    cusolverDnSetStream cusolverDnXgesvdjSetMaxSweeps cusolverDnXgesvdjSetSortEig
    cusolverDnXgesvdjSetTolerance cusolverDnXsyevjSetSortEig cusolverDnXgeqrf cusolverDnXpotrf
    cusolverDnXpotrs cusolverDnXsytrs cusolverDnXsyevd cusolverDnXsyevBatched cusolverDnXgeev
    cusolverDnSgetrs cusolverDnDgetrs cusolverDnCgetrs cusolverDnZgetrs cusolverDnSpotrs
    cusolverDnDpotrs cusolverDnCpotrs cusolverDnZpotrs cusolverDnSpotrfBatched cusolverDnDpotrfBatched
    cusolverDnCpotrfBatched cusolverDnZpotrfBatched cusolverDnSpotrsBatched cusolverDnDpotrsBatched
    cusolverDnCpotrsBatched cusolverDnZpotrsBatched cublasSgetrfBatched cublasDgetrfBatched
    cublasCgetrfBatched cublasZgetrfBatched
}

unsupported! { NOT_SUPPORTED; cusolverSpCreate }
