//! The capture format, version 2, which only adds to version 1. `docs/capture-format.md` is its specification.
//!
//! This module turns facts into bytes and files into a [`Trace`](crate::Trace). Deciding what to
//! write and when is the recorder's job.

mod amend;
mod assemble;
mod chunk;
mod decode;
mod definitions;
mod encode;
mod follow;
mod header;
mod liveness;
mod read;
mod record;
mod ring;
pub mod ring_file;
pub mod stage;
mod varint;

pub use amend::Amendment;
pub use chunk::{Chunk, StreamKind};
pub use encode::Encoder;
pub use follow::{Follower, Keep};
pub use header::{Header, MAGIC, Status, VERSION, has_magic};
pub use liveness::{HEARTBEAT, RecorderState};
pub use read::{read, read_header, read_stretches};
pub use record::{DeviceRecord, MAX_RECORD_LEN, MAX_STRETCH_LEN, Record, StepRecord};
pub use ring::Position;

/// Why a capture cannot be opened at all. Damage further in is reported on the trace instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file does not start with [`MAGIC`].
    #[error("it is not a memgauge capture")]
    NotACapture,
    /// The file was written by a later release.
    #[error(
        "it is a capture in format version {0}, and this memgauge reads up to version {VERSION}; \
         upgrade memgauge"
    )]
    Version(u32),
    /// The header fails its checksum or holds impossible figures.
    #[error("it is a memgauge capture whose header is damaged")]
    Header,
    /// Reading the file failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
