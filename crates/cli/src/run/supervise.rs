//! Stands between a job and whoever started us, so that the job gets each signal exactly once.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// How long a signal for the whole group may take to reach the witness.
const WITNESS_PATIENCE: Duration = Duration::from_millis(150);

/// Runs the job to its end.
pub fn run(mut command: Command) -> io::Result<ExitStatus> {
    // A signal that we were told to ignore, as by nohup, stays ignored for the job.
    let ignored = ignored_signals();
    let handled: Vec<_> = FORWARDED.into_iter().filter(|it| ignored & 1 << (it - 1) == 0).collect();
    let over = Arc::new(AtomicBool::new(false));
    for &signal in &handled {
        signal_hook::flag::register_conditional_default(signal, over.clone())?;
    }
    let mut signals = Signals::new(handled.into_iter().chain([SIGCHLD]))?;

    let mut job = command.spawn()?;
    let mut witness = Witness::new(&job);
    let status = loop {
        if let Some(status) = job.try_wait()? {
            break status;
        }
        let received: Vec<_> = signals.wait().filter(|&signal| signal != SIGCHLD).collect();
        if received.is_empty() {
            continue;
        }
        if witness.as_mut().is_some_and(Witness::was_hit) {
            witness = Witness::new(&job);
            continue;
        }
        for signal in received.into_iter().filter_map(Signal::from_named_raw) {
            // We have not reaped the job, so the id is still its own.
            _ = kill_process(Pid::from_child(&job), signal);
        }
    };
    over.store(true, SeqCst);
    Ok(status)
}

/// Dies of the signal that the job died of, or else gives its exit code.
pub fn exit_like(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // A core file of ours could overwrite the job's.
    _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    _ = signal_hook::low_level::emulate_default_handler(signal);
    128 + signal as u8
}

/// A bit for each ignored signal. Only Linux tells.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok()).unwrap_or(0)
}

/// An idle shell in our process group.
///
/// Ctrl-C, `killpg` and schedulers signal the job as well as us, and a second SIGINT from us would
/// interrupt its clean-up. Nothing in a signal says who else got it, but then the witness dies too.
/// It also passes on the one signal that we cannot catch: if its input closes, we were killed.
struct Witness(Child);

impl Witness {
    fn new(job: &Child) -> Option<Self> {
        let script = format!("ulimit -c 0; read line; kill -KILL {}", job.id());
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", &script])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        shell.spawn().ok().map(Self)
    }

    fn was_hit(&mut self) -> bool {
        let start = Instant::now();
        while start.elapsed() < WITNESS_PATIENCE {
            if !matches!(self.0.try_wait(), Ok(None)) {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
