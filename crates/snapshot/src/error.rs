use std::io;

/// Why a file cannot be read as a snapshot. Each message follows the file's name and a colon.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It has no bytes.
    #[error("the file is empty (0 bytes); whatever was writing it stopped before it began")]
    Empty,
    /// It ends in the middle.
    #[error("the file is cut off (truncated): it was not written or copied to its end")]
    CutOff,
    /// It holds weights.
    #[error("it is a model checkpoint ({0}), not a memory snapshot")]
    Checkpoint(&'static str),
    /// It is what `export_chrome_trace` writes.
    #[error(
        "it is a profiler trace (Chrome trace format), not a memory snapshot; open it in Perfetto"
    )]
    ProfilerTrace,
    /// It is a known kind of file that cannot hold a snapshot as it is.
    #[error("it is {0}")]
    Other(&'static str),
    /// It is nothing that we know.
    #[error("it is neither a PyTorch memory snapshot (pickle, JSON or HTML) nor a capture")]
    Unknown,
    /// It is well-formed data of another shape.
    #[error("it holds data, but not a memory snapshot: it has no 'segments' or 'device_traces'")]
    NotASnapshot,
    /// Loading it in Python would import and call something.
    #[error(
        "it is a pickle that would run code ({0}), and a memory snapshot holds only data; \
         nothing was run"
    )]
    Code(String),
    /// The pickle's opcodes make no sense.
    #[error("the pickle is corrupt at byte {at}: {problem}")]
    Pickle {
        /// The offset of the opcode.
        at: u64,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// The JSON is not well-formed.
    #[error("the JSON is not valid: {0}")]
    Json(String),
    /// A part of the snapshot has the wrong type or lacks a field.
    #[error("the snapshot is malformed: {0}")]
    Malformed(String),
    /// It is far larger than any real snapshot.
    #[error("it is past a limit of the reader: {0}")]
    Limit(&'static str),
    /// The operating system or a decompressor refused.
    #[error("it cannot be read: {0}")]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutOff,
            _ => Self::Io(error),
        }
    }
}
