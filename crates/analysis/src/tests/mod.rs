//! Each detector and cure on small traces, with the text that the user would read.
//!
//! After a change to a message, `UPDATE_EXPECT=1 cargo test -p memgauge-analysis` rewrites that text.

mod builder;
mod check;
mod cures;
mod endings;
mod growth;
mod kinds;
mod out_of_memory;
mod ranks;

use expect_test::Expect;

use crate::answers::run::{Run, RunFile};
use crate::answers::summary::{Detail, Summary};

const MIB: u64 = 1 << 20;

/// The run in which each job is one rank.
fn run_of(ranks: impl IntoIterator<Item = builder::Job>) -> Run {
    let file = |(rank, job): (u32, builder::Job)| RunFile {
        path: format!("rank{rank}"),
        rank,
        rank_is_known: true,
        summary: Summary::of(&job.into_trace(), Detail { code: false, ..Detail::default() }),
    };
    Run::new((0..).zip(ranks).map(file).collect(), true)
}

/// Compares lines of text, each wrapped as a paragraph.
fn assert_text(lines: impl IntoIterator<Item = String>, expected: Expect) {
    let paragraphs = lines.into_iter().map(|line| textwrap::fill(&line, 88) + "\n");
    expected.assert_eq(&paragraphs.collect::<String>());
}

/// Compares the findings, each with its kind, bytes and site, and then the notes.
fn assert_report(run: &Run, expected: Expect) {
    let report = run.report();
    let findings = report.findings.iter().map(|finding| {
        let bytes = finding.bytes.map(memgauge_units::size::format);
        let site = finding.site.as_ref().map(|site| site.place());
        let head: Vec<_> =
            [Some(finding.kind.to_owned()), bytes, site].into_iter().flatten().collect();
        format!("[{}]\n{}", head.join(", "), finding.message)
    });
    assert_text(
        findings.chain(report.other_notes.iter().map(|note| format!("[note]\n{note}"))),
        expected,
    );
}

fn kinds(run: &Run) -> Vec<&'static str> {
    run.report().findings.iter().map(|finding| finding.kind).collect()
}
