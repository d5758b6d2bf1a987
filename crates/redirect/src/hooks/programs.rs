//! Functions that start a program or load a library, which the job may have made itself.

use std::ffi::{OsStr, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Any, Text, hook};
use crate::ffi::{AT_FDCWD, Given, Prepared};
use crate::view::Intent::Look;

unsafe extern "C" {
    fn getenv(name: Text) -> Text;
}

/// A name with no slash is looked for along a search path, which is left to the C library.
///
/// # Safety
/// `name` must be null or a C string, here and below.
unsafe fn for_search(name: Text) -> io::Result<Prepared> {
    // SAFETY: promised by the caller.
    let given = unsafe { Given::new(AT_FDCWD, name) };
    given.prepare_with(|view, path| {
        let is_path = given.bytes().contains(&b'/') && !given.bytes().contains(&b'$');
        let stored =
            (is_path && view.has_changes()).then(|| view.prepare(path, Look, true))?.ok()?;
        // A program may find its own files from the path that it was started by.
        (std::fs::canonicalize(path).ok().as_ref() != Some(&stored)).then_some(Ok(stored))
    })
}

/// As [`for_search`], but a program that the job has put on its `PATH` is found too.
unsafe fn for_program(name: Text) -> io::Result<Prepared> {
    // SAFETY: promised by the caller.
    let given = unsafe { Given::new(AT_FDCWD, name) };
    if given.bytes().contains(&b'/') {
        // SAFETY: promised by the caller.
        return unsafe { for_search(name) };
    }
    given.prepare_with(|view, _| {
        // SAFETY: it gives null or a C string. Unlike `std::env`, it takes no lock that a fork could
        // have caught held.
        let folders = unsafe { Given::new(AT_FDCWD, getenv(c"PATH".as_ptr())) };
        let mut candidates = folders.bytes().split(|&byte| byte == b':').filter_map(|folder| {
            let path = Path::new(OsStr::from_bytes(folder)).join(OsStr::from_bytes(given.bytes()));
            view.prepare(&std::path::absolute(path).ok()?, Look, true).ok()
        });
        let found = view.has_changes().then(|| candidates.find(|it| it.is_file()))??;
        view.is_in_mirror(&found).then_some(Ok(found))
    })
}

hook! {
    execv: (path: Text, words: Any) -> c_int { next(for_search(path)?.as_ptr(), words) }
    execvp: (name: Text, words: Any) -> c_int { next(for_program(name)?.as_ptr(), words) }
    execve: (path: Text, words: Any, variables: Any) -> c_int {
        next(for_search(path)?.as_ptr(), words, variables)
    }
    execvpe: (name: Text, words: Any, variables: Any) -> c_int {
        next(for_program(name)?.as_ptr(), words, variables)
    }
    posix_spawn: (pid: Any, path: Text, actions: Any, options: Any, words: Any, env: Any) -> c_int {
        next(pid, for_search(path)?.as_ptr(), actions, options, words, env)
    }
    posix_spawnp: (pid: Any, name: Text, actions: Any, options: Any, words: Any, env: Any) -> c_int {
        next(pid, for_program(name)?.as_ptr(), actions, options, words, env)
    }
}

/// The loader searches from the library that called it, which it knows by the return address. So
/// this replaces the path, and then jumps.
#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlopen(_path: Text, _flags: c_int) -> Any {
    /// It is returned in `rax` and `rdx`.
    #[repr(C)]
    struct PathAndFunction(Text, Any);

    unsafe extern "C" fn prepare(path: Text) -> PathAndFunction {
        static NEXT: crate::ffi::Next = crate::ffi::Next::new("dlopen\0");
        // SAFETY: the path is as `dlopen` was given it.
        unsafe {
            // The jump leaves no chance to free a replacement.
            let replacement = for_search(path).ok().and_then(|it| it.replacement);
            PathAndFunction(replacement.map_or(path, |it| it.into_raw()), NEXT.address())
        }
    }
    std::arch::naked_asm!("push rsi", "call {}", "pop rsi", "mov rdi, rax", "jmp rdx", sym prepare)
}
