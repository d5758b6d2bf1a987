//! Loads traces from the paths that a user gives. It handles folders, archives, compression, formats, ranks
//! and restarts.

mod archive;
mod attempts;
mod folder;
mod log;
mod open;
mod rank;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::Archive;
pub use log::LogScanner;
use memgauge_trace::{LoggedFailure, Trace, capture};
pub use rank::from_path as rank_in_path;
use rayon::prelude::*;

/// Why a path cannot be loaded. Each message follows the path and a colon.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// The operating system returned an error.
    #[error("{}", describe(.0))]
    Io(#[from] std::io::Error),
    /// The file is not a snapshot, or is a broken one.
    #[error(transparent)]
    Snapshot(#[from] memgauge_snapshot::Error),
    /// The file is a capture that cannot be opened.
    #[error(transparent)]
    Capture(#[from] capture::Error),
    /// The file is a job's log, which has these failures.
    #[error("it is a log with an out-of-memory message, which only `memgauge report` can read")]
    Log(Vec<LoggedFailure>),
    /// The folder holds no snapshot or capture.
    #[error(
        "the folder holds no snapshot or capture \
         (subfolders are read only if their name has a rank, such as rank3)"
    )]
    EmptyFolder,
    /// The captures are in this subfolder, as in a trainer's output folder.
    #[error("the folder holds no snapshot or capture; try {}", .0.display())]
    Above(PathBuf),
    /// The archive, or the folder in it, holds no snapshot or capture.
    #[error(
        "the archive holds no snapshot or capture under this path (links and archives in it are not read)"
    )]
    EmptyArchive,
    /// The archive has runs in several folders.
    #[error("the archive holds {count} runs; name one, such as {}", first.display())]
    SeveralRuns {
        /// The number of folders.
        count: usize,
        /// The path of one of them.
        first: PathBuf,
    },
    /// The archive's files cannot be kept in memory.
    #[error("it needs more memory than 256 MiB plus 100 times its size; unpack it first")]
    ArchiveLimit,
    /// The file has more layers of compression than any real file.
    #[error("it is compressed several times over; unpack it first")]
    Nested,
    /// The file has a far higher compression ratio than any real file.
    #[error(
        "it unpacks to more than 256 MiB plus 5,000 times its size; \
         if you trust it, unpack it first"
    )]
    DecompressionLimit,
}

fn describe(error: &std::io::Error) -> String {
    match error.kind() {
        std::io::ErrorKind::NotFound => "no such file or folder".to_owned(),
        std::io::ErrorKind::UnexpectedEof => memgauge_snapshot::Error::CutOff.to_string(),
        _ => format!("it cannot be read: {error}"),
    }
}

/// A path that cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Unreadable {
    /// The path as it was named or found.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: Problem,
}

/// The result of loading one file.
#[derive(Debug)]
pub struct Loaded<T> {
    /// The file.
    pub path: PathBuf,
    /// The rank that the file records or that its name implies. If there is neither, this is the
    /// file's position in the list.
    pub rank: u32,
    /// False if `rank` is only the file's position.
    pub rank_is_known: bool,
    /// The result.
    pub value: T,
}

/// The results of loading all the files.
#[derive(Debug)]
pub struct Run<T> {
    /// The files that were read, sorted by rank.
    pub files: Vec<Loaded<T>>,
    /// The paths that could not be read.
    pub unreadable: Vec<Unreadable>,
    /// Captures in the folders that belong to earlier runs, and were left out.
    pub earlier: Vec<PathBuf>,
    /// Whether all files were found in folders, and none was named by itself.
    pub is_whole_folder: bool,
}

/// Reads one file.
pub fn read(path: &Path) -> Result<Trace, Unreadable> {
    let trace = Archive::holding(path).and_then(|it| open::trace(path, it.as_deref(), &|_| {}));
    trace.map_err(|problem| Unreadable { path: path.to_owned(), problem })
}

/// Does `work` on each item, on all cores.
pub fn in_parallel<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Send + Sync) -> Vec<R> {
    // We may be inside a Python process that forks, and rayon's global pool would not survive that.
    match (items.len() > 1).then(|| rayon::ThreadPoolBuilder::new().build().ok()).flatten() {
        Some(pool) => pool.install(|| items.into_par_iter().map(work).collect()),
        None => items.into_iter().map(work).collect(),
    }
}

/// The files to read for the paths that a user gave.
#[derive(Debug, Default)]
pub struct Selection {
    files: Vec<Candidate>,
    unreadable: Vec<Unreadable>,
    earlier: Vec<PathBuf>,
}

#[derive(Debug)]
struct Candidate {
    path: PathBuf,
    /// Whether the file was found in a folder, and not named by the user. Such a file may be
    /// unrelated to memgauge.
    found: bool,
    archive: Option<Arc<Archive>>,
}

/// While this lives, the archives of a [`Selection`] are not read again unless they change.
#[derive(Debug, Default)]
pub struct OpenArchives {
    _archives: Vec<Arc<Archive>>,
}

impl Selection {
    /// Selects each named file. From each folder, it selects the snapshots and the latest run's
    /// captures.
    pub fn of(paths: &[impl AsRef<Path>]) -> Self {
        let mut selection = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            if path.is_dir() {
                selection.add_folder(path, None);
            } else {
                selection.add_file(path);
            }
        }
        selection
    }

    /// Takes only the captures that one `memgauge run` left in `folder`, from its last attempt.
    pub fn of_launch(folder: &Path, launch: &str) -> Self {
        let mut selection = Self::default();
        selection.add_folder(folder, Some(launch));
        selection
    }

    fn add_file(&mut self, path: &Path) {
        match Archive::holding(path) {
            Ok(Some(archive)) if !archive.files.contains_key(path) => {
                self.add_listing(path, folder::list_archived(&archive, path), Some(archive));
            }
            Ok(archive) => self.files.push(Candidate { path: path.into(), found: false, archive }),
            Err(problem) => self.unreadable.push(Unreadable { path: path.into(), problem }),
        }
    }

    fn add_folder(&mut self, folder: &Path, launch: Option<&str>) {
        self.add_listing(folder, folder::list(folder, launch).map_err(Problem::from), None);
    }

    fn add_listing(
        &mut self,
        folder: &Path,
        listing: Result<folder::Listing, Problem>,
        archive: Option<Arc<Archive>>,
    ) {
        let problem = match listing {
            Ok(folder::Listing { output_subfolder: Some(output_subfolder), .. }) => {
                Problem::Above(output_subfolder)
            }
            Ok(listing) if listing.current.is_empty() => Problem::EmptyFolder,
            Ok(listing) => {
                let found = |path| Candidate { path, found: true, archive: archive.clone() };
                self.files.extend(listing.current.into_iter().map(found));
                return self.earlier.extend(listing.earlier);
            }
            Err(problem) => problem,
        };
        self.unreadable.push(Unreadable { path: folder.to_owned(), problem });
    }

    /// Keeps its archives in memory.
    pub fn open_archives(&self) -> OpenArchives {
        OpenArchives { _archives: self.files.iter().filter_map(|it| it.archive.clone()).collect() }
    }

    /// Whether there is no file to read.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Whether every path is a folder that a job has yet to record into, or may be one.
    pub fn may_appear(&self) -> bool {
        let is_future_folder = |file: &Candidate| {
            file.archive.is_none() && !file.path.exists() && file.path.extension().is_none()
        };
        self.files.iter().all(is_future_folder)
            && self.unreadable.iter().all(|it| matches!(it.problem, Problem::EmptyFolder))
    }

    /// The files to read.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.files.iter().map(|file| &*file.path)
    }

    /// The total size on disk of the files that [`Self::load`] will read.
    pub fn total_bytes(&self) -> u64 {
        let len = |file: &Candidate| match &file.archive {
            Some(archive) => Some(archive.files.get(&file.path)?.len() as u64),
            None => Some(file.path.metadata().ok()?.len()),
        };
        self.files.iter().filter_map(len).sum()
    }

    /// Reads the files in parallel. Each trace is passed to `reduce` and then dropped, so memory
    /// use does not grow with the number of files. `progress` is called with the size of each read.
    pub fn load<T: Send>(
        self,
        progress: &(dyn Fn(u64) + Sync),
        reduce: impl Fn(Trace) -> T + Sync,
    ) -> Run<T> {
        self.load_unless(progress, |_| None, |_, _, trace| reduce(trace))
    }

    /// The same, but a file is not read if `remembered` has its rank and its result. `reduce` is also
    /// given the file's path and its rank.
    pub fn load_unless<T: Send>(
        self,
        progress: &(dyn Fn(u64) + Sync),
        remembered: impl Fn(&Path) -> Option<(Option<u32>, T)> + Sync,
        reduce: impl Fn(&Path, Option<u32>, Trace) -> T + Sync,
    ) -> Run<T> {
        let read = |file: &Candidate| {
            if let Some(result) = remembered(&file.path) {
                return Ok(result);
            }
            let trace = open::trace(&file.path, file.archive.as_deref(), progress)?;
            let rank = match trace.capture() {
                Some(_) => Some(trace.rank.map_or(0, |it| it.rank)),
                None => rank::from_path(&file.path),
            };
            Ok((rank, reduce(&file.path, rank, trace)))
        };
        let results: Vec<Result<_, Problem>> = in_parallel(self.files.iter().collect(), read);

        let any_read = results.iter().any(Result::is_ok);
        let Self { files, unreadable, earlier } = self;
        let is_whole_folder = files.iter().all(|file| file.found);
        let mut run = Run { files: Vec::new(), unreadable, earlier, is_whole_folder };
        let mut position = 0;
        for (Candidate { path, found, .. }, result) in files.into_iter().zip(results) {
            match result {
                Ok((rank, value)) => run.files.push(Loaded {
                    path,
                    rank: rank.unwrap_or(position),
                    rank_is_known: rank.is_some(),
                    value,
                }),
                Err(problem) if found && any_read && folder::is_unrelated(&path, &problem) => {
                    continue;
                }
                Err(problem) => run.unreadable.push(Unreadable { path, problem }),
            }
            position += 1;
        }
        run.files.sort_by_key(|file| file.rank);
        run
    }
}
