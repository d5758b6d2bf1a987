//! What the sandbox asks of Linux.

#![allow(unsafe_code)]

mod landlock;
mod mounts;
mod namespace;
mod overlay;

use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub use self::landlock::use_landlock;
pub use self::overlay::use_overlay;
use crate::Mechanism::{self, Landlock, Overlay};
use crate::layout::PLACEHOLDER_BIT;

/// An overlay is a poor fit for a cluster's file systems. It hides what is mounted on demand, it
/// waits for every server, and without privileges it cannot copy the files of a project's group.
pub fn preferred_order() -> [Mechanism; 2] {
    let is_cluster = mounts::list().is_ok_and(|all| all.iter().any(mounts::Mount::is_shared));
    if is_cluster { [Landlock, Overlay] } else { [Overlay, Landlock] }
}

/// Whether a file in a layer only stands for a real one, which was renamed or had its mode changed.
pub fn is_placeholder(path: &Path, status: &Metadata) -> bool {
    status.permissions().mode() & PLACEHOLDER_BIT != 0
        || rustix::fs::getxattr(path, "trusted.overlay.metacopy", &mut [0u8; 0]).is_ok()
}

/// Overlays, and jobs too, make folders that their owner may not enter.
pub fn make_removable(folder: &Path) {
    _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            make_removable(&entry.path());
        }
    }
}
