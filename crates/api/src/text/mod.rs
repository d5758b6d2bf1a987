//! Answers as text. It carries colour codes, which are taken out unless it goes to a terminal.

mod advise;
mod compare;
mod findings;
mod fit;
mod hardware;
mod holders;
mod layout;
mod leaks;
mod logs;
mod picture;
mod ranks;
mod report;
mod top;
mod tune;

use std::path::PathBuf;

pub use advise::advise;
pub use compare::{NOTHING_TO_COMPARE, check, diff};
pub use fit::{fit, fit_failure, fit_name, fit_notes};
pub use hardware::hardware;
pub use layout::clean;
use layout::{BAD, BOLD, DIM, GOOD, paint, table};
pub use leaks::leaks;
use memgauge_analysis::Run;
pub use report::{peak, report};
pub use top::{Screen, top};
pub use tune::tune;

/// `text` without its colour codes.
pub fn plain(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
}

/// An error message, as a line for standard error.
pub fn error(message: &str) -> String {
    format!("memgauge: {} {}", paint(BAD, "error:"), clean(message))
}

/// The command to try after `report`.
pub fn next_step(run: &Run, paths: &[PathBuf]) -> String {
    let ([path], Some(lead)) = (paths, run.lead()) else { return String::new() };
    let path = shell_word(&path.to_string_lossy());
    let has_advice = lead.report.advice.iter().any(|advice| advice.setting.is_some());
    let command = match run.leaks().leaks.len() {
        2.. => "leaks",
        _ if has_advice => "tune",
        _ if lead.report.best_cure.is_some() => "advise",
        _ => "view",
    };
    format!("\n{} memgauge {command} {path}\n", paint(DIM, "Next:"))
}

/// Text as one word of a command that the user may paste into a shell.
pub fn shell_word(text: &str) -> String {
    let word = clean(text);
    match !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "/._-+=:,@".contains(c)) {
        true => word,
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// The text of `memgauge doctor`. Each check has whether it passed, its name and its detail.
pub fn doctor<'a>(checks: impl Iterator<Item = (bool, &'a str, &'a str)>) -> String {
    let rows = checks.map(|(ok, name, detail)| {
        let mark = if ok { paint(GOOD, "ok") } else { paint(BAD, "no") };
        vec![mark, paint(BOLD, &clean(&name.replace('_', " "))), clean(detail)]
    });
    table(rows.collect(), &[])
}
