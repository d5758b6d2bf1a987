//! The `memgauge` command: its arguments, and what it prints.

mod arguments;
mod check;
mod doctor;
mod dry_run;
mod export;
mod fit;
mod hardware;
mod load;
mod run;
mod top;
mod tune;
mod view;
mod watch;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use arguments::Command;
use memgauge_api::{Run, Selection, text};
use memgauge_launch::Python;
use serde::Serialize;

/// Bad usage or unreadable input.
const EXIT_BAD_INPUT: u8 = 2;

/// Runs the command and gives its exit code. `python` is the interpreter that we are in, if any.
pub fn main(arguments: Vec<OsString>, python: Option<Python>) -> u8 {
    let command = match arguments::parse(arguments) {
        Ok(command) => command,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { EXIT_BAD_INPUT } else { 0 };
        }
    };
    dispatch(command, python).unwrap_or_else(|error| {
        print_to_stderr(&text::error(&format!("{error:#}")));
        EXIT_BAD_INPUT
    })
}

fn dispatch(command: Command, python: Option<Python>) -> Result<u8> {
    match command {
        Command::Run(options) => run::run(options, &Python::or_find(python)?),
        Command::Fit(options) => fit::run(&options, Python::or_find(python)?),
        Command::Report { paths, format } => {
            let mut run = load::with_progress(Selection::of(&paths));
            if !run.is_empty() || !run.logs.is_empty() {
                print(&match format.json {
                    true => json(&run.report())?,
                    false => text::report(&run) + &text::next_step(&run, &paths),
                })?;
            }
            run.unreadable = run.unreadable_except_logs();
            Ok(exit_code(&run))
        }
        Command::Advise { path, capacity, format } => answer(&[path], |run| {
            let cures = memgauge_api::advise(run, capacity)?;
            if format.json { json(&cures) } else { Ok(text::advise(run, &cures)) }
        }),
        Command::Peak { path, by, format } => answer(&[path], |run| match format.json {
            true => json(&run.peak(by)),
            false => Ok(text::peak(run, by)),
        }),
        Command::Leaks { path, format } => answer(&[path], |run| match format.json {
            true => json(&run.leaks()),
            false => Ok(text::leaks(&run.leaks())),
        }),
        Command::Diff { before, after, format } => {
            let runs = [before, after].map(|path| load::with_progress(Selection::of(&[path])));
            runs.iter().for_each(print_unreadable);
            if !runs.iter().any(Run::is_empty) {
                let diff = runs[0].diff(&runs[1]).context(text::NOTHING_TO_COMPARE)?;
                print(&if format.json { json(&diff)? } else { text::diff(&diff) })?;
            }
            Ok(if runs.iter().all(|it| it.unreadable.is_empty()) { 0 } else { EXIT_BAD_INPUT })
        }
        Command::Check(options) => check::run(options),
        Command::Top(options) => top::run(&options),
        Command::Tune(options) => tune::run(options),
        Command::View(options) => view::run(options),
        Command::Completions { shell } => print(&arguments::completions(shell)).map(|()| 0),
        Command::Export(options) => export::run(options),
        Command::Doctor { hardware, format } => {
            doctor::run(python, hardware.as_deref(), format.json)
        }
    }
}

/// Prints what `render` makes of the files that can be read, and an error for each that cannot.
fn answer(paths: &[PathBuf], render: impl FnOnce(&Run) -> Result<String>) -> Result<u8> {
    let run = load::with_progress(Selection::of(paths));
    if !run.is_empty() {
        print(&render(&run)?)?;
    }
    Ok(exit_code(&run))
}

/// Prints an error for each file that could not be read, and gives the exit code that follows.
fn exit_code(run: &Run) -> u8 {
    print_unreadable(run);
    if run.unreadable.is_empty() { 0 } else { EXIT_BAD_INPUT }
}

fn print_unreadable(run: &Run) {
    for file in &run.unreadable {
        print_to_stderr(&text::error(&format!("{}: {}", file.path, file.message)));
    }
}

fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Writes a result, in colour only on a terminal. A reader that has gone away is no error.
fn print(text: &str) -> Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error.
fn print_to_stderr(line: &str) {
    _ = writeln!(anstream::stderr(), "{line}");
}
