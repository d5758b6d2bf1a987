//! Runs a job on systems that have no Unix signals to forward.

use std::io;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use memgauge_trace::Exit;

/// Only a dry run has a time limit, and these systems have no dry runs.
pub fn run(
    mut command: Command,
    _scratch: Option<&Path>,
    _time_limit: Option<Duration>,
) -> io::Result<(u32, ExitStatus, Option<Exit>)> {
    let mut job = command.spawn()?;
    Ok((job.id(), job.wait()?, None))
}

/// Nothing sets this flag, so Ctrl-C ends the process as usual.
pub fn interruption_flag() -> io::Result<Arc<AtomicBool>> {
    Ok(Arc::default())
}

/// These systems cannot ask a process to end.
pub fn terminate(child: &mut Child) {
    _ = child.kill();
}

/// An exit code that does not fit in a byte becomes 1.
pub fn exit_of(status: ExitStatus) -> Exit {
    Exit::Code(status.code().and_then(|code| code.try_into().ok()).unwrap_or(1))
}

/// On these systems we cannot tell whether a process is gone.
pub fn is_gone(_pid: u32) -> bool {
    false
}

/// Exit codes are 32 bits wide here and do not fit the return type, so this exits directly.
pub fn exit_with_status(status: ExitStatus) -> u8 {
    std::process::exit(status.code().unwrap_or(1))
}
