//! Entry points that are asked for by name, and calls that arrive by way of the real runtime.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex};

use crate::errors::unsupported;
use crate::ffi::{NOT_SUPPORTED, Out, Status, Text, lock};

const RTLD_LAZY_NOLOAD: c_int = 1 | 4;

#[repr(C)]
struct Location {
    file: *const c_char,
    base: usize,
    symbol: *const c_char,
    address: usize,
}

unsafe extern "C" {
    fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    fn dladdr(address: usize, location: *mut Location) -> c_int;
    fn backtrace(addresses: *mut usize, len: c_int) -> c_int;
}

/// A symbol of a library that is loaded already.
fn find(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: both names end in NUL, and nothing new is loaded.
    let address = unsafe {
        let library = dlopen(library.as_ptr(), RTLD_LAZY_NOLOAD);
        if library.is_null() { 0 } else { dlsym(library, name.as_ptr()) }
    };
    (address != 0).then_some(address)
}

/// The version of the runtime that PyTorch came with. It knows that without a driver.
pub fn runtime_version() -> c_int {
    static VERSION: LazyLock<c_int> = LazyLock::new(|| {
        let real =
            [c"libcudart.so.13", c"libcudart.so.12"].map(|it| find(it, c"cudaRuntimeGetVersion"));
        let mut version = 12_000;
        if let Some(address) = real.into_iter().flatten().next() {
            // SAFETY: this is its signature.
            unsafe {
                std::mem::transmute::<usize, extern "C" fn(&mut c_int) -> Status>(address)(
                    &mut version,
                )
            };
        }
        version
    });
    *VERSION
}

/// The names that the [`REFUSERS`] stand for, in order.
static REFUSED: Mutex<Vec<CString>> = Mutex::new(Vec::new());

extern "C" fn refuse<const ROW: usize, const COLUMN: usize>() -> Status {
    let name = lock(&REFUSED).get(ROW * 8 + COLUMN).cloned();
    unsupported(&name.as_deref().unwrap_or(c"a driver call").to_string_lossy(), NOT_SUPPORTED)
}

macro_rules! refusers {
    ($($row:literal)*) => { [$(
        refuse::<$row, 0>, refuse::<$row, 1>, refuse::<$row, 2>, refuse::<$row, 3>,
        refuse::<$row, 4>, refuse::<$row, 5>, refuse::<$row, 6>, refuse::<$row, 7>,
    )*] };
}

/// PyTorch looks up all the driver calls that it might make, so a lookup must succeed even where the
/// call will not. Each of these fails by one such name; the last is for any beyond.
static REFUSERS: [extern "C" fn() -> Status; 128] =
    refusers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

fn entry_point(name: &CStr) -> usize {
    find(c"libcuda.so.1", name).unwrap_or_else(|| {
        let mut refused = lock(&REFUSED);
        if !refused.iter().any(|it| **it == *name) && refused.len() + 1 < REFUSERS.len() {
            refused.push(name.to_owned());
        }
        REFUSERS[refused.iter().position(|it| **it == *name).unwrap_or(refused.len())] as usize
    })
}

/// The function of NVIDIA's libraries that the job called to get here, if it is one of the runtime's.
fn outermost_runtime_call() -> Option<String> {
    let mut addresses = [0; 32];
    // SAFETY: it writes at most that many addresses.
    let len = unsafe { backtrace(addresses.as_mut_ptr(), addresses.len() as c_int) };
    addresses[..len.max(0) as usize].iter().rev().find_map(|&address| {
        let mut location =
            Location { file: std::ptr::null(), base: 0, symbol: std::ptr::null(), address: 0 };
        // SAFETY: on success the two names are null or belong to a loaded library.
        let (file, symbol) = unsafe {
            (dladdr(address, &mut location) != 0
                && !location.file.is_null()
                && !location.symbol.is_null())
            .then(|| (CStr::from_ptr(location.file), CStr::from_ptr(location.symbol)))?
        };
        file.to_string_lossy().contains("libcudart").then(|| symbol.to_string_lossy().into_owned())
    })
}

/// A call that we do not define goes to NVIDIA's own library, which comes here first for its driver.
/// Refusing keeps it from any real GPU. Some only look, and get by without, so those are not named.
fn refuse_real_library() -> Status {
    outermost_runtime_call().map_or(NOT_SUPPORTED, |name| unsupported(&name, NOT_SUPPORTED))
}

entry_points! {
    fn cudaGetDriverEntryPoint(name: Text, out: Out<usize>, _flags: u64, found: Out<c_int>) {
        found.put(0);
        out.put(entry_point(name.get()))
    }

    fn cudaGetDriverEntryPointByVersion(name: Text, out: Out<usize>, _version: u32, flags: u64, found: Out<c_int>) {
        cudaGetDriverEntryPoint(name, out, flags, found)
    }

    fn cuGetProcAddress(_: Text, out: Out<usize>) {
        out.put(0);
        refuse_real_library()
    }

    fn cuGetProcAddress_v2(name: Text, out: Out<usize>) {
        cuGetProcAddress(name, out)
    }

    fn cuGetExportTable(out: Out<usize>) {
        out.put(0);
        refuse_real_library()
    }
}
