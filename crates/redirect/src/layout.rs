//! What the library and the command that preloads it must agree on. Both compile this file.

use std::path::Path;

/// Names the sandbox's store, which holds the entries below.
pub const STORE_VARIABLE: &str = "MEMGAUGE_RUN_SANDBOX";

/// The folder of the mirror.
pub const MIRROR: &str = "mirror";

/// The folder of the overlays. It exists only if they do the work, and then there is no mirror.
pub const OVERLAY: &str = "overlay";

/// A file that lists the paths that may really be written, each ending in NUL.
pub const WRITABLE_LIST: &str = "writable";

/// How the names of our own files inside the mirror start.
pub const OWN_PREFIX: &str = ".memgauge-mirror-";

/// The mode bit that marks a file or a folder of the mirror as a placeholder for a real one.
pub const PLACEHOLDER_BIT: u32 = 0o1000;

/// They hold no files of the user's, and the job gets them as they are.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Whether a path is of devices or of the kernel's own files. `/dev/shm` holds ordinary files.
pub fn is_of_the_kernel(path: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|it| path.starts_with(it)) && !path.starts_with("/dev/shm")
}
