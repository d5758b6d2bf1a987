//! Finds a run's files in a folder that may also hold logs, checkpoints and earlier runs.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use memgauge_snapshot::Error as SnapshotError;
use memgauge_trace::capture;

use crate::archive::Archive;
use crate::{Problem, attempts, open, rank};

#[derive(Default)]
pub struct Listing {
    pub current: Vec<PathBuf>,
    pub earlier: Vec<PathBuf>,
    /// A default output folder inside this folder. It is set only if this folder itself has no
    /// snapshot or capture.
    pub output_subfolder: Option<PathBuf>,
}

/// Lists the snapshots and captures in `folder`. With a `launch`, only the captures of that launch
/// are listed.
pub fn list(folder: &Path, launch: Option<&str>) -> io::Result<Listing> {
    let listing = list_among(files(folder, true)?, None, launch);
    let defaults = ["memgauge", "memgauge-out"].map(|it| folder.join(it));
    let output_subfolder = defaults
        .into_iter()
        .filter(|it| it.is_dir())
        .find(|_| launch.is_none() && listing.current.iter().all(|it| is_foreign(it, None)));
    Ok(Listing { output_subfolder, ..listing })
}

/// Lists the run at `path` in an archive. The run may lie in any folder below it, if there is only one.
pub fn list_archived(archive: &Archive, path: &Path) -> Result<Listing, Problem> {
    let mut by_folder = BTreeMap::<_, Vec<_>>::new();
    for file in archive.files.keys().filter(|file| file.starts_with(path)) {
        let folder = file.parent().unwrap_or(path);
        let is_of_a_rank = folder != path && rank::in_name(&name(folder)).is_some();
        let folder = folder.parent().filter(|_| is_of_a_rank).unwrap_or(folder);
        by_folder.entry(folder).or_default().push(file.clone());
    }
    let listings = by_folder.into_iter().map(|(folder, mut paths)| {
        paths.sort_by_cached_key(|path| natural_order(&path.to_string_lossy()));
        (folder, list_among(paths, Some(archive), None))
    });
    let mut runs: Vec<_> = listings.collect();
    if runs.len() > 1 {
        runs.retain(|(_, run)| !run.current.iter().all(|it| is_foreign(it, Some(archive))));
    }
    if runs.len() > 1 && runs[0].0 != path {
        return Err(Problem::SeveralRuns { count: runs.len(), first: runs[0].0.into() });
    }
    let run = runs.into_iter().map(|(_, run)| run).find(|run| !run.current.is_empty());
    run.ok_or(Problem::EmptyArchive)
}

fn list_among(paths: Vec<PathBuf>, archive: Option<&Archive>, launch: Option<&str>) -> Listing {
    let (mut captures, mut others) = (Vec::new(), Vec::new());
    for path in paths {
        let peeked = open::peek(&path, archive).ok();
        let plausible = peeked.as_ref().is_some_and(|(start, _)| could_be_ours(start));
        match peeked.and_then(|(_, input)| capture::read_header(input).ok()?) {
            Some(header) if launch.is_none_or(|it| it == header.metadata.launch) => {
                captures.push((header, path));
            }
            None if launch.is_none() && (plausible || has_our_extension(&path)) => {
                others.push(path)
            }
            _ => {}
        }
    }
    let (current, earlier) = attempts::split_latest(captures);
    Listing { current: [current, others].concat(), earlier, output_subfolder: None }
}

/// The visible files of a folder, and of its subfolders that are named for a rank.
fn files(folder: &Path, descend: bool) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = name(&path);
        if is_hidden(&path) {
            continue;
        }
        // A broken symlink is listed, so that it is reported.
        if path.is_file() || !path.exists() {
            paths.push(path);
        } else if descend && path.is_dir() && rank::in_name(&name).is_some() {
            paths.extend(files(&path, false)?);
        }
    }
    paths.sort_by_cached_key(|path| natural_order(&path.to_string_lossy()));
    Ok(paths)
}

/// Pads each number, so that `9` comes before `10`.
fn natural_order(name: &str) -> Vec<u8> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let padding =
        |run: &[u8]| if run[0].is_ascii_digit() { 20usize.saturating_sub(run.len()) } else { 0 };
    runs.flat_map(|run| std::iter::repeat_n(b'0', padding(run)).chain(run.iter().copied()))
        .collect()
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn is_hidden(path: &Path) -> bool {
    name(path).starts_with('.')
}

pub fn could_be_ours(start: &[u8]) -> bool {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    capture::has_magic(start) || matches!(text.first(), Some(0x80 | b'{' | b'[' | b'<'))
}

pub fn has_our_extension(path: &Path) -> bool {
    name(path).split('.').skip(1).any(|part| ["pickle", "pkl", "memgauge"].contains(&part))
}

fn is_foreign(path: &Path, archive: Option<&Archive>) -> bool {
    let is_capture = open::peek(path, archive).is_ok_and(|(start, _)| capture::has_magic(&start));
    !is_capture
        && open::trace(path, archive, &|_| {}).is_err_and(|problem| is_unrelated(path, &problem))
}

/// Returns whether a file that could not be read was never meant to be a snapshot, such as a
/// `config.json` or a `vocab.pkl`.
pub fn is_unrelated(path: &Path, problem: &Problem) -> bool {
    use SnapshotError::*;
    let name = name(path);
    let is_named_as_ours = rank::in_name(&name).is_some()
        || ["snapshot", "memgauge"].iter().any(|word| name.contains(word));
    match problem {
        Problem::Snapshot(CutOff | Malformed(_) | Limit(_)) => false,
        // These errors mean a complete file of another kind. It is reported only if both its name
        // and its extension suggest a snapshot.
        Problem::Snapshot(NotASnapshot | Code(_) | Checkpoint(_) | ProfilerTrace | Other(_)) => {
            !(has_our_extension(path) && is_named_as_ours)
        }
        Problem::Snapshot(_) => !has_our_extension(path),
        _ => false,
    }
}
