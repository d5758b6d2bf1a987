//! Runs a job where there are no Unix signals to pass on.

use std::io;
use std::process::{Command, ExitStatus};

use memgauge_trace::Exit;

pub fn run(mut command: Command) -> io::Result<(u32, ExitStatus)> {
    let mut job = command.spawn()?;
    Ok((job.id(), job.wait()?))
}

/// A code that does not fit in a byte is given as 1.
pub fn exit_of(status: ExitStatus) -> Exit {
    Exit::Code(status.code().and_then(|code| code.try_into().ok()).unwrap_or(1))
}

/// It is never known here.
pub fn is_gone(_pid: u32) -> bool {
    false
}

/// Exit codes are 32 bits wide here, and only the process's own exit can give one whole.
pub fn exit_like(status: ExitStatus) -> u8 {
    std::process::exit(status.code().unwrap_or(1))
}
