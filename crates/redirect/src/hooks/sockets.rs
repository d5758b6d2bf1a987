//! Sockets that have a name in the file system.

use std::ffi::{CString, OsStr, c_int, c_uint};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Any, hook};
use crate::ffi::{AT_FDCWD, Given, with_view};
use crate::view::Intent::{self, Create, Look};

const AF_UNIX: u16 = 1;

/// `struct sockaddr_un`.
#[repr(C)]
struct SocketAddress {
    family: u16,
    path: [u8; 108],
}

/// Calls `call` with the address of a socket in the file system replaced, and any other as it is.
///
/// # Safety
/// `address` must be null, or point to `len` bytes.
unsafe fn with_socket(
    (address, len): (Any, c_uint),
    intent: Intent,
    call: impl FnOnce(Any, c_uint) -> c_int,
) -> io::Result<c_int> {
    // SAFETY: promised by the caller.
    let bytes =
        unsafe { address.cast::<u8>().as_ref().map(|it| std::slice::from_raw_parts(it, len as _)) };
    let path =
        bytes.and_then(|it| it.strip_prefix(&AF_UNIX.to_ne_bytes())?.split(|&it| it == 0).next());
    let Some(Ok(path)) = path.map(CString::new) else { return Ok(call(address, len)) };
    // SAFETY: it is a C string.
    let Some(stored) =
        unsafe { Given::new(AT_FDCWD, path.as_ptr()) }.prepare(intent, true)?.replacement
    else {
        return Ok(call(address, len));
    };
    let stored = Path::new(OsStr::from_bytes(stored.to_bytes()));
    // An address is short, so a socket in the mirror is named through its open folder.
    let folder =
        with_view(|view| stored.parent().filter(|it| view.is_in_mirror(it)).map(File::open));
    let (Some(folder), Some(name)) = (folder.transpose()?, stored.file_name()) else {
        return Ok(call(address, len));
    };
    let short =
        [format!("/proc/self/fd/{}/", folder.as_raw_fd()).as_bytes(), name.as_bytes()].concat();
    let mut new = SocketAddress { family: AF_UNIX, path: [0; _] };
    new.path.get_mut(..short.len()).ok_or(io::ErrorKind::InvalidFilename)?.copy_from_slice(&short);
    Ok(call((&raw mut new).cast(), size_of::<SocketAddress>() as c_uint))
}

hook! {
    bind: (socket: c_int, address: Any, len: c_uint) -> c_int {
        with_socket((address, len), Create, |address, len| next(socket, address, len))?
    }
    connect: (socket: c_int, address: Any, len: c_uint) -> c_int {
        with_socket((address, len), Look, |address, len| next(socket, address, len))?
    }
}
