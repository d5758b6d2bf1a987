//! Follows the captures of a running job, for `top` and for the warnings of `run`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memgauge_analysis::{Detail, Finding, RankStatus, Run, RunFile, Summary};
use memgauge_input::{OpenArchives, Selection, in_parallel, rank_in_path};
use memgauge_trace::capture::{Follower, Keep};
use memgauge_trace::{Rank, Trace};

/// What tells that a file has changed.
pub(crate) type Stamp = Option<(u64, Option<SystemTime>)>;

/// A file in an archive has the archive's stamp.
pub(crate) fn stamp(path: &Path) -> Stamp {
    let status =
        path.ancestors().find_map(|it| it.metadata().ok()).filter(|status| status.is_file())?;
    Some((status.len(), status.modified().ok()))
}

/// One file, and what has been worked out from it. It is followed for as long as it is being written,
/// and from then on it is read whole, but only when it has changed.
struct Watched<T> {
    path: PathBuf,
    follower: Follower,
    read_at: Stamp,
    value: Option<T>,
}

impl<T> Watched<T> {
    fn new(path: &Path, keep: Keep) -> Self {
        Self { path: path.into(), follower: Follower::new(path, keep), read_at: None, value: None }
    }

    fn refresh(&mut self, reduce: impl Fn(&Trace) -> Option<T>) {
        if self.follower.advance().unwrap_or(false) {
            (self.read_at, self.value) = (None, reduce(&self.follower.trace()));
        } else if let now @ Some(_) = stamp(&self.path)
            && now != self.read_at
        {
            self.value = memgauge_input::read(&self.path).ok().and_then(|mut trace| {
                if trace.capture().is_none() {
                    trace.rank =
                        rank_in_path(&self.path).map(|rank| Rank { rank, world_size: None });
                }
                reduce(&trace)
            });
            self.read_at = now;
        }
    }
}

/// The processes of a job.
#[derive(Default)]
pub struct Live {
    files: Vec<Watched<RankStatus>>,
    /// The one process whose events are kept.
    examined: Option<Watched<Run>>,
    archives: OpenArchives,
}

impl Live {
    /// Reads what is new in these files, and forgets any others.
    pub fn refresh(&mut self, selection: &Selection) {
        self.archives = selection.open_archives();
        let mut known: BTreeMap<_, _> =
            self.files.drain(..).map(|it| (it.path.clone(), it)).collect();
        let files = selection
            .paths()
            .map(|it| known.remove(it).unwrap_or_else(|| Watched::new(it, Keep::Figures)));
        self.files = in_parallel(files.collect(), |mut file| {
            file.refresh(RankStatus::of);
            file
        });
    }

    /// Each process that has had memory, with its file. The worst comes first.
    pub fn ranks(&self) -> Vec<(&Path, &RankStatus)> {
        let ranks = self.files.iter().filter_map(|file| Some((&*file.path, file.value.as_ref()?)));
        let mut ranks: Vec<_> = ranks.collect();
        ranks.sort_by_key(|(_, status)| status.order());
        ranks
    }

    /// Analyses the latest events of one process.
    pub fn examine(&mut self, path: &Path) -> Option<&Run> {
        self.examined.take_if(|examined| examined.path != path);
        let examined = self.examined.get_or_insert_with(|| Watched::new(path, Keep::Recent));
        examined.refresh(|trace| {
            let (path, summary) = (
                path.display().to_string(),
                Summary::of(trace, Detail { smallest_device: false, ..Detail::default() }),
            );
            let rank = trace.rank.map_or(0, |rank| rank.rank);
            Some(Run::new(vec![RunFile { path, rank, rank_is_known: true, summary }], false))
        });
        examined.value.as_ref()
    }

    /// What [`Self::examine`] last gave for that process.
    pub fn examined(&self, path: &Path) -> Option<&Run> {
        self.examined.as_ref().filter(|examined| examined.path == path)?.value.as_ref()
    }

    /// Looks at one of the running processes whose memory is rising, and gives a finding by which it
    /// will fill its device or its host. Each `turn` takes the next such process.
    pub fn find_filling_leak(&mut self, turn: usize) -> Option<Finding> {
        let mut growing = self.ranks();
        growing.retain(|(_, status)| status.is_growing() && status.is_running());
        let path = growing.get(turn.checked_rem(growing.len())?)?.0.to_owned();
        let findings = self.examine(&path)?.report().findings;
        findings.into_iter().find(|finding| finding.evidence.will_fill_memory())
    }
}
