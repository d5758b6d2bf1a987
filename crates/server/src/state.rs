//! The run as it was last read, and the few of its traces that are open.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memgauge_analysis::explore::Explorer;
use memgauge_analysis::{Report, Run};
use memgauge_trace::Trace;

const OPEN_TRACES: usize = 3;

/// Between two looks at the files lies at least this, and four times what the last one took.
const REST: Duration = Duration::from_millis(900);

/// The files that the user named.
pub trait Source: Send + Sync + 'static {
    /// Reads them all, with each step's figures and no line of code.
    fn run(&self) -> Run;
    /// Reads one of a run's files.
    fn trace(&self, path: &str) -> Result<Trace, String>;
    /// Changes when a file comes, goes or is replaced.
    fn stamp(&self) -> u64;
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One reading.
pub struct Version {
    pub number: u64,
    pub run: Run,
    pub report: Report,
    source: Arc<dyn Source>,
    /// Each with the place of its file, the latest used last.
    open: Mutex<Vec<(usize, Arc<Explorer>)>>,
}

impl Version {
    fn new(number: u64, source: Arc<dyn Source>, run: Run) -> Arc<Self> {
        Arc::new(Self { number, report: run.report(), run, source, open: Mutex::default() })
    }

    pub fn explorer(&self, file: usize) -> Result<Arc<Explorer>, String> {
        let path = &self.report.files.get(file).ok_or("there is no such file")?.path;
        // Held while it reads, so that a file is read once however many ask.
        let mut open = lock(&self.open);
        let explorer = match open.iter().position(|it| it.0 == file) {
            Some(place) => open.remove(place).1,
            None => Arc::new(Explorer::new(self.source.trace(path)?)),
        };
        if open.len() == OPEN_TRACES {
            open.remove(0);
        }
        open.push((file, explorer.clone()));
        Ok(explorer)
    }

    /// Indexes the device that the page opens on.
    pub fn prepare(&self) -> Option<()> {
        let lead = self.run.lead()?;
        self.explorer(lead.place).ok()?.scene(&lead.device.device_name()).map(drop)
    }
}

pub struct State {
    current: Mutex<Arc<Version>>,
    /// When to look again, and the stamp of the last look.
    watch: Mutex<(Instant, u64)>,
}

impl State {
    pub fn new(source: Box<dyn Source>, run: Run) -> Self {
        let watch = Mutex::new((Instant::now() + REST, source.stamp()));
        Self { current: Mutex::new(Version::new(1, source.into(), run)), watch }
    }

    pub fn current(&self) -> Arc<Version> {
        lock(&self.current).clone()
    }

    /// Reads the files again if they may have changed. Meanwhile others get the earlier reading.
    pub fn refresh(&self) {
        let (Ok(mut watch), start) = (self.watch.try_lock(), Instant::now()) else { return };
        if start < watch.0 {
            return;
        }
        let old = self.current();
        let stamp = old.source.stamp();
        if stamp != watch.1 || old.run.is_running() {
            let new = Version::new(old.number + 1, old.source.clone(), old.source.run());
            // Files that have vanished are better shown as they were.
            if !new.run.is_empty() {
                let shown = lock(&old.open).last().map(|it| it.0);
                shown.inspect(|&file| drop(new.explorer(file).map(|it| it.scenes().count())));
                *lock(&self.current) = new;
            }
        }
        *watch = (Instant::now() + REST.max(start.elapsed() * 4), stamp);
    }
}
