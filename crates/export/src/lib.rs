//! Traces in other tools' formats. PyTorch's own is written by `memgauge-snapshot`.

pub mod html;
pub mod parquet;
pub mod perfetto;
pub mod speedscope;
