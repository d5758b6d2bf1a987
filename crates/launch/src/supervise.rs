//! Runs a job and forwards signals to it, so that the job gets each signal exactly once.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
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

#[cfg(target_os = "linux")]
use crate::descendants::{Descendants, has_running_ranks};
use crate::environment::variable::SCRATCH;

/// All the signals that people and schedulers send, except those for job control, which stop us
/// together with the process group.
const FORWARDED: [i32; 13] = [
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU,
    SIGVTALRM, SIGPROF, SIGWINCH,
];

/// How long a signal for the whole group may take to reach the witness.
const WITNESS_TIMEOUT: Duration = Duration::from_millis(200);

/// While no job runs, a signal has its default effect on this process.
static IS_IDLE: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// How long a dry run's job may take to end after Ctrl-C.
const GRACE: Duration = Duration::from_secs(3);

/// The ranks that a dry run has started get this many times as long as its command took, or
/// [`MIN_TIME_FOR_RANKS`], to end after it. One may be waiting for what will never come.
const TIME_FACTOR_FOR_RANKS: u32 = 10;
const MIN_TIME_FOR_RANKS: Duration = Duration::from_secs(120);

const POLL: Duration = Duration::from_millis(10);

/// Runs the job to its end. Returns its process id, its exit status, and what cut it short.
///
/// A dry run has a `scratch` folder. It is killed after `time_limit`, and so is any process that it
/// leaves behind.
pub fn run(
    mut command: Command,
    scratch: Option<&Path>,
    time_limit: Option<Duration>,
) -> io::Result<(u32, ExitStatus, Option<Exit>)> {
    // A signal that we were told to ignore, as by nohup, stays ignored for the job.
    let ignored = ignored_signals();
    let handled: Vec<_> =
        FORWARDED.into_iter().filter(|signal| ignored & 1 << (signal - 1) == 0).collect();
    IS_IDLE.store(false, SeqCst);
    for &signal in &handled {
        signal_hook::flag::register_conditional_default(signal, IS_IDLE.clone())?;
    }
    let mut signals = Signals::new(&handled)?;

    #[cfg(target_os = "linux")]
    let _descendants = scratch.map(|_| Descendants::adopt());
    let mut job = command.spawn()?;
    let pid = Pid::from_child(&job);
    let mut witness = Witness::new(&command, &job, scratch, &handled);
    let (handle, cut) = (signals.handle(), OnceLock::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            match scratch {
                Some(scratch) => wait_for_dry_run(pid, scratch, time_limit, &cut),
                None => _ = has_ended(pid, WaitIdOptions::empty()),
            }
            handle.close();
        });
        for signal in signals.forever() {
            if scratch.is_some() && [SIGINT, SIGTERM].contains(&signal) {
                cut.get_or_init(|| (Exit::Signal(signal as u8), Instant::now() + GRACE));
            }
            let went_to_all = witness.as_mut().is_some_and(|it| it.also_got(signal));
            let job_got_it = went_to_all && getpgid(Some(pid)) == Ok(getpgrp());
            if let Some(signal) = Signal::from_named_raw(signal).filter(|_| !job_got_it) {
                _ = kill_process(pid, signal);
            }
        }
    });
    drop(witness);
    IS_IDLE.store(true, SeqCst);
    Ok((job.id(), job.wait()?, cut.get().map(|&(by, _)| by)))
}

fn has_ended(pid: Pid, options: WaitIdOptions) -> bool {
    // `NOWAIT` leaves the job unreaped, so its pid cannot be reused while we may still signal it.
    let options = options | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    !matches!(retry_on_intr(|| waitid(WaitId::Pid(pid), options)), Ok(None))
}

/// Waits for the command, and then for its ranks. `cut` says what ends them early, and when.
fn wait_for_dry_run(
    pid: Pid,
    scratch: &Path,
    time_limit: Option<Duration>,
    cut: &OnceLock<(Exit, Instant)>,
) {
    let start = Instant::now();
    let pause = || {
        thread::sleep(POLL);
        if time_limit.is_some_and(|limit| start.elapsed() > limit) {
            cut.get_or_init(|| (Exit::TIME_LIMIT, Instant::now()));
        }
    };
    while !has_ended(pid, WaitIdOptions::NOHANG) {
        pause();
        if cut.get().is_some_and(|&(_, when)| Instant::now() >= when) {
            _ = kill_process(pid, Signal::KILL);
        }
    }
    let end = Instant::now() + MIN_TIME_FOR_RANKS.max(start.elapsed() * TIME_FACTOR_FOR_RANKS);
    #[cfg(target_os = "linux")]
    while cut.get().is_none() && Instant::now() < end && has_running_ranks(scratch) {
        pause();
    }
}

/// A flag that Ctrl-C and SIGTERM set from now on, in place of ending this process.
pub fn interruption_flag() -> io::Result<Arc<AtomicBool>> {
    let (flag, ignored) = (Arc::default(), ignored_signals());
    for signal in [SIGINT, SIGTERM].into_iter().filter(|signal| ignored & 1 << (signal - 1) == 0) {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

/// Asks a process to end, so that it can clean up.
pub fn terminate(child: &mut Child) {
    _ = kill_process(Pid::from_child(child), Signal::TERM);
}

/// Converts an exit status to the form that a capture stores.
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

/// If a signal killed the job, kills this process with the same signal. Otherwise returns the job's
/// exit code.
pub fn exit_with_status(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // A core file of ours could overwrite the job's.
    _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    _ = signal_hook::low_level::emulate_default_handler(signal);
    128 + signal as u8
}

/// Returns a mask with a bit for each ignored signal. Only Linux reports this; elsewhere it is 0.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok()).unwrap_or(0)
}

/// An idle shell in our process group, which tells us of each signal that it gets.
///
/// Ctrl-C, `killpg`, `pkill -f` and schedulers signal the job as well as us, and a second SIGINT
/// from us would interrupt the job's clean-up. A signal does not say who else got it, but these
/// senders reach the witness too.
///
/// The witness also forwards SIGKILL, which we cannot catch. If its input ends, we were killed, so
/// it kills the job.
struct Witness {
    shell: Child,
    reports: mpsc::Receiver<(i32, Instant)>,
    unmatched: Vec<(i32, Instant)>,
}

impl Witness {
    fn new(
        command: &Command,
        job: &Child,
        scratch: Option<&Path>,
        signals: &[i32],
    ) -> Option<Self> {
        let traps: String = signals
            .iter()
            .map(|signal| format!("trap 'echo {signal}; again=1' {signal}; "))
            .collect();
        let wait = "again=1; while [ $again ]; do again=; read line; done";
        // Each process of a dry run has the scratch folder in its environment.
        let find = format!(r#"grep -lsxzF "{SCRATCH}=$FOLDER" /proc/[0-9]*/environ"#);
        let ranks = scratch.map(|_| format!("$({find} | cut -d/ -f3)")).unwrap_or_default();
        let mut shell = Command::new("/bin/sh")
            .args(["-c", &format!("{traps}{wait}; kill -KILL {} {ranks}", job.id())])
            .envs(scratch.map(|folder| ("FOLDER", folder)))
            // The shell ignores these arguments. They make `pkill -f` match the witness whenever it
            // matches the job.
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
        let deadline = Instant::now() + WITNESS_TIMEOUT;
        loop {
            self.unmatched.retain(|(_, when)| when.elapsed() < 5 * WITNESS_TIMEOUT);
            if let Some(index) = self.unmatched.iter().position(|&(reported, _)| reported == signal)
            {
                self.unmatched.remove(index);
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
