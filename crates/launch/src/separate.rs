//! Runs `memgauge dry-run`, or another module, in a process of its own.
//!
//! A process can supervise only one dry run at a time, because it adopts and kills all of its orphans.

use std::ffi::OsString;
use std::io::{self, Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::{Python, supervise};

const POLL: Duration = Duration::from_millis(20);

/// How much of the end of a run's error output is kept.
const TAIL_BYTES: u64 = 16 << 10;

/// Starts dry runs from any thread. Ctrl-C or SIGTERM ends them all, and not this process.
#[derive(Debug)]
pub struct SeparateRuns {
    python: Python,
    is_interrupted: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl SeparateRuns {
    /// Takes over those two signals.
    pub fn new(python: Python) -> io::Result<Self> {
        Ok(Self { python, is_interrupted: supervise::interruption_flag()?, deadline: None })
    }

    /// Has all runs end at this time.
    #[must_use]
    pub fn ending_at(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Whether that time has come.
    pub fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Whether one of them has arrived.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst)
    }

    /// Runs the command with these arguments, and returns the end of its error output.
    pub fn dry_run(&self, arguments: &[OsString]) -> io::Result<String> {
        self.module("memgauge", &[&["dry-run".into()], arguments].concat())
    }

    /// The same for `python -m name`.
    pub fn module(&self, name: &str, arguments: &[OsString]) -> io::Result<String> {
        let mut errors = tempfile::tempfile()?;
        let mut child = Command::new(&self.python.executable)
            .args(["-m", name])
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()?;
        while child.try_wait()?.is_none() {
            if self.is_interrupted() || self.is_past_deadline() {
                supervise::terminate(&mut child);
                child.wait()?;
            }
            std::thread::sleep(POLL);
        }
        let (start, mut tail) = (errors.metadata()?.len().saturating_sub(TAIL_BYTES), Vec::new());
        errors.seek(SeekFrom::Start(start))?;
        errors.read_to_end(&mut tail)?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }
}
