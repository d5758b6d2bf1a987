//! The C library's functions that we stand in front of. Each has the contract of its namesake.

mod names;
mod one_path;
mod programs;
mod sockets;
mod status;

use std::ffi::{c_char, c_int};

type Any = *mut std::ffi::c_void;
type Text = *const c_char;

const AT_SYMLINK_NOFOLLOW: c_int = 0x100;

fn follows(flags: c_int) -> bool {
    flags & AT_SYMLINK_NOFOLLOW == 0
}

/// Defines functions that share a signature and a body. In the body, `next(arguments)` calls the C
/// library's own, and `?` sets `errno` and returns the failure.
macro_rules! hook {
    ($($($name:ident)|+: $signature:tt -> $result:ty $body:block)*) => {
        $($($crate::hooks::hook!(@one $name $signature -> $result $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(clippy::redundant_closure_call, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            static NEXT: $crate::ffi::Next = $crate::ffi::Next::new(concat!(stringify!($name), "\0"));
            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = {
                extern "C" fn look_up() {
                    NEXT.address();
                }
                look_up
            };
            #[allow(dead_code)]
            unsafe fn next($($argument: $type),*) -> $result {
                type Function = Option<unsafe extern "C-unwind" fn($($type),*) -> $result>;
                // SAFETY: it has our own signature. The caller passes what it was given, or paths
                // that it has prepared.
                unsafe {
                    match std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.address()) {
                        Some(function) => function($($argument),*),
                        None => $crate::ffi::fail(std::io::ErrorKind::Unsupported.into()),
                    }
                }
            }
            // SAFETY: our caller keeps the contract of the C function of this name.
            let result = (|| -> std::io::Result<$result> { Ok(unsafe { $body }) })();
            result.unwrap_or_else($crate::ffi::fail)
        }
    };
}
use hook;
