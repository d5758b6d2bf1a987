//! Error codes, and failing by name.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::sync::Mutex;

use crate::ffi::{
    INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, NOT_READY, NOT_SUPPORTED, OUT_OF_MEMORY, Out,
    SUCCESS, Status, lock,
};
use crate::report;

thread_local! {
    static LAST: Cell<Status> = const { Cell::new(SUCCESS) };
}

/// The words for [`NOT_SUPPORTED`], which name the latest call that failed so.
static LATEST_REFUSAL: Mutex<&CStr> = Mutex::new(c"operation not supported");

/// Gives `status`, and keeps it for `cudaGetLastError` as the runtime does.
pub fn fail(status: Status) -> Status {
    LAST.set(status);
    status
}

/// Refuses the call `name`. Libraries may swallow the status, so it is printed as well.
pub fn unsupported(name: &str, status: Status) -> Status {
    let words = format!("memgauge dry-run cannot simulate {name}");
    if report::note(&format!(
        "The job called {name}, which cannot be simulated and was made to fail."
    )) {
        _ = writeln!(std::io::stderr(), "memgauge: warning: dry-run cannot simulate {name}");
    }
    let mut latest = lock(&LATEST_REFUSAL);
    if latest.to_bytes() != words.as_bytes() {
        // Callers may keep an error string for ever.
        *latest = Box::leak(CString::new(words).unwrap_or_default().into_boxed_c_str());
    }
    status
}

fn describe(status: Status) -> (&'static CStr, &'static CStr) {
    match status {
        SUCCESS => (c"cudaSuccess", c"no error"),
        INVALID_VALUE => (c"cudaErrorInvalidValue", c"invalid argument"),
        OUT_OF_MEMORY => (c"cudaErrorMemoryAllocation", c"out of memory"),
        NO_DEVICE => (c"cudaErrorNoDevice", c"no CUDA-capable device is detected"),
        INVALID_DEVICE => (
            c"cudaErrorInvalidDevice",
            c"invalid device ordinal (for more simulated GPUs, give dry-run --devices)",
        ),
        NOT_READY => (c"cudaErrorNotReady", c"device not ready"),
        // Any other code comes from a real library that found no real driver.
        NOT_SUPPORTED => (c"cudaErrorNotSupported", *lock(&LATEST_REFUSAL)),
        _ => (c"cudaErrorUnknown", *lock(&LATEST_REFUSAL)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(status: Status) -> *const c_char {
    describe(status).0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(status: Status) -> *const c_char {
    describe(status).1.as_ptr()
}

entry_points! {
    fn cudaGetLastError() {
        LAST.replace(SUCCESS)
    }

    fn cudaPeekAtLastError() {
        LAST.get()
    }

    fn cuGetErrorName(status: Status, out: Out<*const c_char>) {
        out.put(cudaGetErrorName(status))
    }

    fn cuGetErrorString(status: Status, out: Out<*const c_char>) {
        out.put(cudaGetErrorString(status))
    }
}
