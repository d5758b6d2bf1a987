//! What the library and the command that preloads it must agree on. Both compile this file.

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
