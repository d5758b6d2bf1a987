//! Enters a mount namespace and carries out a plan. This runs between a fork and an exec, so it only
//! makes system calls.

use std::ffi::{CStr, CString};
use std::io;

use rustix::fs::{Access, Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// What to mount at a place in the job's root.
pub enum Cover {
    /// An overlay with these options. Where none can be mounted, the real folder, read-only.
    Overlay(CString),
    /// The real file or folder, read-only.
    ReadOnly,
    /// The real file or folder, with all that is mounted inside it.
    Real,
    /// The real socket, if it is still there.
    Socket,
}

pub struct Step {
    pub cover: Cover,
    pub real: CString,
    pub target: CString,
}

pub struct Plan {
    /// The lines that map our user and our group to themselves, if a user namespace is needed.
    pub id_maps: Option<[String; 2]>,
    pub steps: Vec<Step>,
    pub root: CString,
    pub working_folder: CString,
    /// Whether the working folder can be written to outside the sandbox, and so must be inside.
    pub is_working_folder_writable: bool,
}

impl Plan {
    pub fn carry_out(&self) -> io::Result<()> {
        let user =
            if self.id_maps.is_some() { UnshareFlags::NEWUSER } else { UnshareFlags::empty() };
        // SAFETY: the table of descriptors stays shared, which is the one hazard of this call.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | user) }?;
        if let Some([users, groups]) = &self.id_maps {
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", users)?;
            write(c"/proc/self/gid_map", groups)?;
        }
        // Without this, our mounts would appear in the namespace that we came from.
        mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        // The new root lies in the scratch folder, which the job gets. If it came along, a job that
        // cleans up `/tmp` would find the real `/dev` inside.
        mount::mount_bind(&*self.root, &*self.root)?;
        mount::mount_change(&*self.root, MountPropagationFlags::UNBINDABLE)?;
        self.steps.iter().try_for_each(Step::carry_out)?;
        rustix::process::chroot(&*self.root)?;
        rustix::process::chdir(&*self.working_folder)?;
        if self.is_working_folder_writable {
            rustix::fs::access(c".", Access::WRITE_OK)?;
        }
        Ok(())
    }
}

impl Step {
    fn carry_out(&self) -> io::Result<()> {
        let (real, target) = (&*self.real, &*self.target);
        match &self.cover {
            Cover::Overlay(options) => {
                mount::mount(c"overlay", target, c"overlay", MountFlags::empty(), &**options)
                    .or_else(|_| bind_read_only(real, target))
            }
            Cover::ReadOnly => bind_read_only(real, target),
            Cover::Real => Ok(mount::mount_bind_recursive(real, target)?),
            Cover::Socket => mount::mount_bind(real, target).or(Ok(())),
        }
    }
}

/// What we cannot reach, such as another user's FUSE mount, the job will simply not see.
fn bind_read_only(real: &CStr, target: &CStr) -> io::Result<()> {
    if mount::mount_bind_recursive(real, target).is_err() {
        return Ok(());
    }
    // `struct mount_attr`, which sets `MOUNT_ATTR_RDONLY` and changes nothing else.
    let attributes: [u64; 4] = [1, 0, 0, 0];
    let (call, len) = (libc::SYS_mount_setattr, size_of_val(&attributes));
    // SAFETY: the path and the attributes are live, and `len` is their size.
    let result = unsafe {
        libc::syscall(call, libc::AT_FDCWD, target.as_ptr(), libc::AT_RECURSIVE, &attributes, len)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, text.as_bytes()).map(drop)?)
}
