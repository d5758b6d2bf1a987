//! The only place where evidence becomes English. No code reads a message.

pub mod advise;
pub mod blocks;
pub(crate) mod causes;
pub(crate) mod caveats;
pub(crate) mod check;
pub(crate) mod cures;
pub(crate) mod estimates;
pub(crate) mod findings;
pub(crate) mod growth;
pub(crate) mod guesses;
pub(crate) mod hardware;
pub mod headlines;
pub mod logged_failure;
pub(crate) mod out_of_memory;
pub(crate) mod outcome;
pub(crate) mod replay;
pub(crate) mod viewer;

use memgauge_units::size;

use crate::index::holders::{Attribution, Holder};
use crate::index::peak_changes::Change;
use crate::index::site::Site;

/// A count with its noun, as in `1 step` and `1,200 steps`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", size::grouped(count), if count == 1 { "" } else { "s" })
}

/// Where a holder's memory came from: its site, its group, or why it has neither.
pub fn origin(holder: &Holder) -> String {
    match &holder.name {
        Some(name) => name.replace('_', " "),
        None => site_or_reason(holder.site.as_ref(), holder.attribution),
    }
}

/// The same as [`origin`], for a site whose memory changed.
pub fn origin_of_change(change: &Change) -> String {
    site_or_reason(change.site.as_ref(), change.attribution)
}

fn site_or_reason(site: Option<&Site>, attribution: Attribution) -> String {
    match (site, attribution) {
        (Some(site), _) => site.place(),
        (None, Attribution::BeforeHistory) => "before the recording".to_owned(),
        (None, _) => "code with no Python stack".to_owned(),
    }
}

fn largest_share(holder: &Holder) -> String {
    format!("The largest share, {}, came from {}.", size::format(holder.bytes), origin(holder))
}

/// A site as the subject of a sentence.
fn subject(site: Option<&Site>) -> String {
    site.map_or("Code with no Python stack".into(), Site::place)
}

fn seconds(micros: u64) -> String {
    format!("{:.2} s", micros as f64 / 1e6)
}

/// ` in step 3`, or nothing if the step is not known.
fn in_step(step: Option<u64>) -> String {
    step.map(|step| format!(" in step {}", size::grouped(step))).unwrap_or_default()
}

/// Joins the sentences that apply. Each is a `String`, a `&str`, or an `Option` of either.
macro_rules! sentences {
    ($($sentence:expr),* $(,)?) => {
        [$($crate::messages::Sentence::text($sentence)),*].into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
}
use sentences;

trait Sentence {
    fn text(self) -> Option<String>;
}

impl Sentence for String {
    fn text(self) -> Option<String> {
        Some(self)
    }
}

impl Sentence for &str {
    fn text(self) -> Option<String> {
        Some(self.to_owned())
    }
}

impl<T: Sentence> Sentence for Option<T> {
    fn text(self) -> Option<String> {
        self?.text()
    }
}
