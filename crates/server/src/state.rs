//! The run as it was last read, and the few of its traces that are open.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use memgauge_api::explore::Explorer;
use memgauge_api::{Files, Report, Run, lock};

const OPEN_TRACES: usize = 3;

/// The least time between two checks of the files. A slow check is followed by four times its length.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(900);

/// The run as it was read at one time.
pub struct Version {
    pub number: u64,
    pub run: Run,
    pub report: Report,
    files: Arc<Files>,
    /// The open traces, each with the index of its file. The one that was used last comes last.
    open: Mutex<Vec<(usize, Arc<Explorer>)>>,
}

impl Version {
    fn new(number: u64, files: Arc<Files>, run: Run) -> Arc<Self> {
        Arc::new(Self { number, report: run.report(), run, files, open: Mutex::default() })
    }

    pub fn explorer(&self, file: usize) -> Result<Arc<Explorer>, String> {
        let path = &self.report.files.get(file).ok_or("there is no such file")?.path;
        // The lock is held during the read, so that a file is read once however many queries want it.
        let mut open = lock(&self.open);
        let (_, explorer) = match open.iter().position(|&(index, _)| index == file) {
            Some(row) => open.remove(row),
            None => (file, Arc::new(self.files.explore(path).map_err(|error| error.to_string())?)),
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
        self.explorer(lead.file_index).ok()?.scene(&lead.report.device.to_string()).map(drop)
    }
}

/// The result of the last check of the files.
struct LastCheck {
    fingerprint: u64,
    next_due: Instant,
}

pub struct State {
    current: Mutex<Arc<Version>>,
    last_check: Mutex<LastCheck>,
}

impl State {
    pub fn new(files: Files, run: Run) -> Self {
        let next_due = Instant::now() + MIN_REFRESH_INTERVAL;
        let last_check =
            Mutex::new(LastCheck { fingerprint: Files::fingerprint(&files.selection()), next_due });
        Self { current: Mutex::new(Version::new(1, files.into(), run)), last_check }
    }

    pub fn current(&self) -> Arc<Version> {
        lock(&self.current).clone()
    }

    /// Reads the files again if they may have changed. Meanwhile, other queries get the old version.
    pub fn refresh(&self) {
        let (Ok(mut last_check), start) = (self.last_check.try_lock(), Instant::now()) else {
            return;
        };
        if start < last_check.next_due {
            return;
        }
        let old = self.current();
        let selection = old.files.selection();
        let fingerprint = Files::fingerprint(&selection);
        if fingerprint != last_check.fingerprint || old.run.is_running() {
            let run = old.files.summarise(selection, &|_| {});
            let new = Version::new(old.number + 1, old.files.clone(), run);
            // If the files have vanished, it is better to go on showing them as they were.
            if !new.run.is_empty() {
                let shown = lock(&old.open).last().map(|&(file, _)| file);
                // A new rank may have taken that file's place in the list.
                let path = shown.map(|file| &old.report.files[file].path);
                let shown = new.report.files.iter().position(|file| Some(&file.path) == path);
                shown.inspect(|&file| drop(new.explorer(file).map(|it| it.scenes().count())));
                *lock(&self.current) = new;
            }
        }
        let next_due = Instant::now() + MIN_REFRESH_INTERVAL.max(start.elapsed() * 4);
        *last_check = LastCheck { fingerprint, next_due };
    }
}
