//! `memgauge run` and `memgauge dry-run`: launches the job, and prints its report.

use std::panic::AssertUnwindSafe;
use std::time::Instant;

use anyhow::Result;
use memgauge_api::{Outcome, Selection, text};
use memgauge_launch::{Ended, Exit, Launch, Mechanism, Options, Python, WrittenFiles};

use crate::{dry_run, load, print, print_to_stderr, print_unreadable, watch};

/// How many of a dry run's kept files the report names.
const NAMED_FILES: usize = 5;

/// The exit code after `--max-time`, which is that of the `timeout` command.
const EXIT_TIME_LIMIT: u8 = 124;

pub fn run(mut options: Options, python: &Python) -> Result<u8> {
    let launch = Launch::prepare(&options, python)?;
    if let Some(mechanism @ Mechanism::RedirectOnly) = launch.mechanism() {
        print_to_stderr(&format!("memgauge: warning: {}", describe(mechanism)));
    }
    let (start, is_dry_run) = (Instant::now(), options.simulation.is_some());
    let ended = if is_dry_run {
        watch::run_with_progress(launch)
    } else {
        watch::run_with_warning(launch)
    }?;
    if let Some((simulation, devices)) = options.simulation.as_mut().zip(ended.wanted_devices) {
        print_to_stderr(&format!(
            "memgauge: the job asks for {devices} GPUs, so it starts again with --devices {devices}"
        ));
        simulation.devices = Some(devices);
        return run(options, python);
    }
    let (status, mut cut_by) = (ended.status, ended.cut_by);
    // A fault in the report must not change how the job is seen to have ended.
    let report = AssertUnwindSafe(|| report(&options, python, ended, start, &mut cut_by));
    let outcome = std::panic::catch_unwind(report).ok();
    match cut_by {
        Some(Exit::TIME_LIMIT) => return Ok(EXIT_TIME_LIMIT),
        Some(Exit::Signal(signal)) if status.code() == Some(0) => return Ok(128 + signal),
        // The command is only rank 0, and another rank has failed.
        _ if is_dry_run && status.success() && outcome.is_some_and(Outcome::is_failure) => {
            return Ok(1);
        }
        _ => {}
    }
    let reached_step_limit = outcome == Some(Outcome::Stopped);
    if reached_step_limit && !status.success() {
        print_to_stderr(&format!("memgauge: after its last step, the job ended with {status}"));
    } else if status.code().is_none() {
        print_to_stderr(&format!("memgauge: the job ended with {status}"));
    } else if options.simulation.is_none()
        && options.steps.is_some()
        && status.success()
        && !reached_step_limit
    {
        print_to_stderr("memgauge: the job ended by itself, before it had taken that many steps");
    }
    Ok(if reached_step_limit { 0 } else { memgauge_launch::exit_with_status(status) })
}

/// Prints the report of a launch, and gives its outcome.
fn report(
    options: &Options,
    python: &Python,
    Ended { id, status, written, .. }: Ended,
    start: Instant,
    cut_by: &mut Option<Exit>,
) -> Outcome {
    let folder = &options.out;
    let written = written.transpose().unwrap_or_else(|error| {
        print_to_stderr(&text::error(&format!(
            "cannot save the job's files in {}: {error}",
            folder.display()
        )));
        None
    });
    let about_files = written.as_ref().and_then(note);
    let selection = Selection::of_launch(folder, &id);
    if selection.is_empty() {
        if *cut_by == Some(Exit::TIME_LIMIT) {
            print_to_stderr("memgauge: the job reached --max-time before it had made a tensor");
        }
        let why = ". The job made no tensor, ran Python with -I, -E or -S, or could not write its capture.";
        print_to_stderr(&format!(
            "memgauge: nothing was recorded{}",
            if status.success() { why } else { "" }
        ));
        about_files.inspect(|it| print_to_stderr(&format!("memgauge: {}", text::clean(it))));
        return Outcome::Unknown;
    }
    let mut run = load::with_progress(selection);
    if options.simulation.as_ref().is_some_and(|it| !it.runs_once)
        && cut_by.is_none()
        && dry_run::complete(options, python, &run, start, cut_by)
    {
        run = load::with_progress(Selection::of_launch(folder, &id));
    }
    if run.redundant_capture().is_some_and(|path| std::fs::remove_file(path).is_ok()) {
        run = load::with_progress(Selection::of_launch(folder, &id));
    }
    run.earlier.clear();
    run.launch_notes.extend(about_files);
    let text = format!("\n{}{}", text::report(&run), text::next_step(&run, &[folder.into()]));
    if !run.is_empty()
        && let Err(error) = print(&text)
    {
        print_to_stderr(&text::error(&format!("{error:#}")));
    }
    print_unreadable(&run);
    if options.simulation.is_some() && status.success() && !run.devices().any(|it| it.simulated) {
        print_to_stderr("memgauge: there is no verdict, as the job put nothing on the GPU");
    }
    run.end.outcome
}

/// `None` if the job wrote no file.
fn note(WrittenFiles { folder, kept: files, dropped }: &WrittenFiles) -> Option<String> {
    let mut note = "The job wrote to a private copy of your files.".to_owned();
    if !files.is_empty() {
        let mut names: Vec<_> =
            files.iter().take(NAMED_FILES).map(|it| it.display().to_string()).collect();
        names.extend(
            (files.len() > NAMED_FILES).then(|| format!("{} more", files.len() - NAMED_FILES)),
        );
        note +=
            &format!(" Its small files are kept in {}: {}.", folder.display(), names.join(", "));
    }
    if *dropped > 0 {
        note += &format!(" Files that were too large or too many to keep: {dropped}.");
    }
    (!files.is_empty() || *dropped > 0).then_some(note)
}

/// What a mechanism does for the user's files.
pub fn describe(mechanism: Mechanism) -> &'static str {
    match mechanism {
        Mechanism::Overlay => "an overlay mount gives a dry run a private copy of your files",
        Mechanism::Landlock => {
            "a dry run's writes are redirected to a private copy, and Landlock refuses any others"
        }
        Mechanism::RedirectOnly => {
            "this system allows neither an overlay mount nor Landlock, so the kernel does not protect \
             your files from a dry run. Writes through the C library are still redirected to a \
             private copy, but a static program or one that clears its environment can change real \
             files"
        }
    }
}
