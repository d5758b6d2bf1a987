//! Runs a job where there are no Unix signals to pass on.

use std::io;
use std::process::{Command, ExitStatus};

pub fn run(mut command: Command) -> io::Result<ExitStatus> {
    command.status()
}

/// Exit codes are 32 bits wide here, and only the process's own exit can give one whole.
pub fn exit_like(status: ExitStatus) -> u8 {
    std::process::exit(status.code().unwrap_or(1))
}
