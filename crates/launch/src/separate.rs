//! Runs `memgauge dry-run` in a process of its own.
//!
//! A process can supervise only one dry run at a time, because it adopts and kills all of its orphans.

use std::ffi::OsString;
use std::io::{self, Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::{Python, supervise};

const POLL: Duration = Duration::from_millis(20);

/// How much of the end of a run's error output is kept.
const TAIL_BYTES: u64 = 16 << 10;

/// Starts dry runs from any thread. Ctrl-C or SIGTERM ends them all, and not this process.
#[derive(Debug)]
pub struct SeparateRuns {
    python: Python,
    is_interrupted: Arc<AtomicBool>,
}

impl SeparateRuns {
    /// Takes over those two signals.
    pub fn new(python: Python) -> io::Result<Self> {
        Ok(Self { python, is_interrupted: supervise::interruption_flag()? })
    }

    /// Whether one of them has arrived.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst)
    }

    /// Runs the command with these arguments, and returns the end of its error output.
    pub fn dry_run(&self, arguments: &[OsString]) -> io::Result<String> {
        let mut errors = tempfile::tempfile()?;
        let mut child = Command::new(&self.python.executable)
            .args(["-m", "memgauge", "dry-run"])
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()?;
        while child.try_wait()?.is_none() {
            if self.is_interrupted() {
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
