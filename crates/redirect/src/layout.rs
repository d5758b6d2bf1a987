//! What the library and the command that preloads it must agree on. Both compile this file.

/// Names the mirror's folder. If it is empty, an overlay does the work.
pub const MIRROR_VARIABLE: &str = "MEMGAUGE_RUN_MIRROR";

/// A file beside the mirror that lists the paths that may really be written, each ending in NUL.
pub const WRITABLE_LIST: &str = "writable";

/// How the names of our own files inside the mirror start.
pub const OWN_PREFIX: &str = ".memgauge-mirror-";

/// The mode bit that marks a file or a folder of the mirror as a placeholder for a real one.
pub const PLACEHOLDER_BIT: u32 = 0o1000;
