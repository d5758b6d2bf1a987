//! Files that are summarised and then explored, and that may grow meanwhile.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memgauge_analysis::explore::Explorer;
use memgauge_analysis::{Detail, Run, Summary};
use memgauge_input::{OpenArchives, Selection};
use memgauge_trace::capture::{Follower, Keep};
use memgauge_trace::{Ending, Trace, lock};

use crate::live::{Stamp, stamp};
use crate::load::{Progress, run_of};

/// What is known of one file from an earlier summary.
struct Known {
    stamp: Stamp,
    rank: Option<u32>,
    summary: Summary,
    /// For a running job, the reader of its figures, and the number of events that were summarised.
    running: Option<(Follower, u64)>,
}

/// The files behind a viewer or an export. A single file is read only once, because it may be a pipe.
pub struct Files {
    /// The paths as the user gave them.
    pub paths: Vec<PathBuf>,
    detail: Detail,
    known: Mutex<HashMap<PathBuf, Known>>,
    /// The file that was explored last, if its job is running, with the reader of all its events.
    shown: Mutex<Option<(PathBuf, Follower)>>,
    /// A file that has just been summarised, and that will be explored next.
    ready: Mutex<Option<(PathBuf, Explorer)>>,
    archives: Mutex<OpenArchives>,
}

fn events(trace: &Trace) -> u64 {
    trace.devices.iter().fold(0, |sum, device| sum.saturating_add(device.event_count()))
}

fn is_running(trace: &Trace) -> bool {
    trace.capture().is_some_and(|capture| capture.ending == Ending::Running)
}

/// Opens one file, for pictures of it.
pub fn explore_file(path: &str) -> Result<Explorer, memgauge_input::Unreadable> {
    memgauge_input::read(path.as_ref()).map(Explorer::new)
}

impl Files {
    /// Takes note of the paths, without reading anything yet.
    pub fn new(paths: Vec<PathBuf>, detail: Detail) -> Self {
        let (known, shown, ready, archives) = Default::default();
        Self { paths, detail, known, shown, ready, archives }
    }

    /// The files that the paths stand for now.
    pub fn selection(&self) -> Selection {
        let selection = Selection::of(&self.paths);
        *lock(&self.archives) = selection.open_archives();
        selection
    }

    /// Analyses a [`Self::selection`].
    ///
    /// A file that has not changed is not read again. Of a running job, each process gets its latest
    /// steps from what is new in its file. The process that is being explored is analysed anew, and so
    /// is one other whose history has doubled.
    pub fn summarise(&self, selection: Selection, progress: Progress<'_>) -> Run {
        let (is_single, may_read_one) = (selection.paths().len() == 1, AtomicBool::new(true));
        let earlier = Mutex::new(std::mem::take(&mut *lock(&self.known)));
        let remembered = |path: &Path| {
            let mut known = lock(&earlier).remove(path)?;
            self.update(path, &mut known, &may_read_one)?;
            let result = (known.rank, known.summary.clone());
            lock(&self.known).insert(path.into(), known);
            Some(result)
        };
        run_of(selection.load_unless(progress, remembered, |path, rank, trace| {
            let running =
                is_running(&trace).then(|| (Follower::new(path, Keep::Figures), events(&trace)));
            // A running job's file is read again when it ends, whatever its stamp says.
            let stamp = stamp(path).filter(|_| running.is_none());
            let summary = if is_single {
                self.prepare(path, trace)
            } else {
                Summary::of(&trace, self.detail)
            };
            lock(&self.known)
                .insert(path.into(), Known { stamp, rank, summary: summary.clone(), running });
            summary
        }))
    }

    /// Summarises a trace, and keeps it for [`Self::explore`].
    fn prepare(&self, path: &Path, trace: Trace) -> Summary {
        let (summary, explorer) = Explorer::with_summary(trace, self.detail);
        *lock(&self.ready) = Some((path.into(), explorer));
        summary
    }

    /// Brings a summary up to date. It returns `None` if the file must be read whole.
    fn update(&self, path: &Path, known: &mut Known, may_read_one: &AtomicBool) -> Option<()> {
        let Some((figures, summarised)) = &mut known.running else {
            return (known.stamp == stamp(path)).then_some(());
        };
        figures.advance().ok().filter(|&is_running| is_running)?;
        known.rank = Some(figures.trace().rank.map_or(0, |rank| rank.rank));
        if let Some((_, all)) = lock(&self.shown).as_mut().filter(|(shown, _)| shown == path) {
            all.advance().ok().filter(|&is_running| is_running)?;
            let trace = all.trace().into_owned();
            (*summarised, known.summary) = (events(&trace), self.prepare(path, trace));
        } else if events(&figures.trace()) / 2 > *summarised && may_read_one.swap(false, Relaxed) {
            return None;
        } else {
            known.summary.add_latest_steps(&figures.trace());
        }
        Some(())
    }

    /// Opens one of the files of the latest summary.
    pub fn explore(&self, path: &str) -> Result<Explorer, memgauge_input::Unreadable> {
        let (read, path) = (|| explore_file(path), Path::new(path));
        let ready = lock(&self.ready).take_if(|(ready, _)| ready == path);
        let explorer = ready.map_or_else(read, |(_, explorer)| Ok(explorer))?;
        let mut shown = lock(&self.shown);
        let earlier = shown.take().filter(|(shown, _)| shown == path);
        let follower = || earlier.unwrap_or_else(|| (path.into(), Follower::new(path, Keep::All)));
        *shown = is_running(explorer.trace()).then(follower);
        Ok(explorer)
    }

    /// A number that changes when a file is added, removed or modified.
    pub fn fingerprint(selection: &Selection) -> u64 {
        let mut hasher = DefaultHasher::new();
        selection.paths().for_each(|path| (path, stamp(path)).hash(&mut hasher));
        hasher.finish()
    }
}
