//! Stands between a job and whoever started us, so that the job gets each signal exactly once.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use memgauge_trace::Exit;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, getpgid, getpgrp, kill_process,
    setrlimit, test_kill_process, waitid,
};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;

/// All that people and schedulers send, but for those of job control, which stop us with the group.
const FORWARDED: [i32; 13] = [
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU,
    SIGVTALRM, SIGPROF, SIGWINCH,
];

/// How long a signal for the whole group may take to reach the witness.
const WITNESS_PATIENCE: Duration = Duration::from_millis(200);

/// Runs the job to its end, and gives its process id and its status.
pub fn run(mut command: Command) -> io::Result<(u32, ExitStatus)> {
    // A signal that we were told to ignore, as by nohup, stays ignored for the job.
    let ignored = ignored_signals();
    let handled: Vec<_> = FORWARDED.into_iter().filter(|it| ignored & 1 << (it - 1) == 0).collect();
    let over = Arc::new(AtomicBool::new(false));
    for &signal in &handled {
        signal_hook::flag::register_conditional_default(signal, over.clone())?;
    }
    let mut signals = Signals::new(&handled)?;

    let mut job = command.spawn()?;
    let pid = Pid::from_child(&job);
    let mut witness = Witness::new(&command, &job, &handled);
    let handle = signals.handle();
    thread::spawn(move || {
        // It is not reaped yet, so its id stays its own for as long as we may signal it.
        _ = retry_on_intr(|| {
            waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
        });
        handle.close();
    });
    for signal in signals.forever() {
        let went_to_all = witness.as_mut().is_some_and(|it| it.also_got(signal));
        let job_got_it = went_to_all && getpgid(Some(pid)) == Ok(getpgrp());
        if let Some(signal) = Signal::from_named_raw(signal).filter(|_| !job_got_it) {
            _ = kill_process(pid, signal);
        }
    }
    drop(witness);
    over.store(true, SeqCst);
    Ok((job.id(), job.wait()?))
}

/// A status in the form that a capture holds.
pub fn exit_of(status: ExitStatus) -> Exit {
    match status.signal() {
        Some(signal) => Exit::Signal(signal as u8),
        None => Exit::Code(status.code().unwrap_or(1) as u8),
    }
}

/// Whether no process has this id.
pub fn is_gone(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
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

/// An idle shell in our process group, which tells us of each signal that it gets.
///
/// Ctrl-C, `killpg`, `pkill -f` and schedulers signal the job as well as us, and a second SIGINT
/// from us would interrupt its clean-up. Nothing in a signal says who else got it, but those reach
/// the witness too. It also passes on the one that we cannot catch: if its input ends, we were killed.
struct Witness {
    shell: Child,
    reports: mpsc::Receiver<(i32, Instant)>,
    unmatched: Vec<(i32, Instant)>,
}

impl Witness {
    fn new(command: &Command, job: &Child, signals: &[i32]) -> Option<Self> {
        let traps: String =
            signals.iter().map(|it| format!("trap 'echo {it}; again=1' {it}; ")).collect();
        let wait = "again=1; while [ $again ]; do again=; read line; done";
        let mut shell = Command::new("/bin/sh")
            .args(["-c", &format!("{traps}{wait}; kill -KILL {}", job.id())])
            // Unused, but whatever finds the job by its command line then finds the witness too.
            .arg(command.get_program())
            .args(command.get_args())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        let lines = BufReader::new(shell.stdout.take()?).lines();
        let (sender, reports) = mpsc::channel();
        thread::spawn(move || {
            let mut signals = lines.map_while(|line| line.ok()?.parse().ok());
            signals.try_for_each(|signal| sender.send((signal, Instant::now())))
        });
        Some(Self { shell, reports, unmatched: Vec::new() })
    }

    fn also_got(&mut self, signal: i32) -> bool {
        let deadline = Instant::now() + WITNESS_PATIENCE;
        loop {
            self.unmatched.retain(|(_, when)| when.elapsed() < 5 * WITNESS_PATIENCE);
            if let Some(place) = self.unmatched.iter().position(|it| it.0 == signal) {
                self.unmatched.remove(place);
                return true;
            }
            match self.reports.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(report) => self.unmatched.push(report),
                Err(_) => return false,
            }
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.shell.kill();
        _ = self.shell.wait();
    }
}
