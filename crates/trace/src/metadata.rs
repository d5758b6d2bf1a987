use serde::{Deserialize, Serialize};

/// A process's place in a distributed job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    /// Its global rank.
    pub rank: u32,
    /// How many ranks the job has, if known.
    pub world_size: Option<u32>,
}

/// Facts about a recorded process. A capture holds them as JSON, so keys can be added freely.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    /// The version of memgauge that recorded it.
    pub memgauge: String,
    /// The version of Python.
    pub python: String,
    /// The version of PyTorch.
    pub torch: String,
    /// The machine's name.
    pub host: String,
    /// The process id.
    pub pid: u32,
    /// When recording began, in microseconds since the Unix epoch.
    pub start_time_us: u64,
    /// The script or module. Its arguments are left out, as they can hold secrets.
    pub program: String,
    /// The working directory.
    pub directory: String,
    /// Shared by the processes that one command started on one machine.
    pub launch: String,
    /// The scheduler's and the elastic launcher's name for this attempt at the job. May be empty.
    pub job: String,
    /// Folders that hold the standard library and installed packages.
    pub library_roots: Vec<String>,
    /// The limit on the file's size, in bytes.
    pub size_cap: u64,
    /// What the recorder could not record, each as a sentence.
    pub missing: Vec<String>,
}
