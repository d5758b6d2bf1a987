//! Gives a dry run a private view of the file system where no overlay can be mounted.
//!
//! It is preloaded into every process of the job, and stands in front of the C library's functions
//! that take a path. What the job changes goes into a mirror in the scratch folder, and all its
//! processes then see it there. This is not what keeps the user's files safe: Landlock refuses the
//! writes that pass it by.
//!
//! Under an overlay it has one job: to finish the renames that the overlay refuses.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod allocator;
mod ffi;
mod hooks;
mod layout;
mod mirror;
mod view;
