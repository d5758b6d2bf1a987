//! A report with its pictures, in one file. It has no script, so that it shows wherever it is attached.

mod pictures;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use memgauge_analysis::explore::{Explorer, Filter, Scene};
use memgauge_analysis::{Holder, Metric, NamedDevice, Report, Run, messages};
use memgauge_units::size;

const STYLE: &str =
    concat!(include_str!("../../../../viewer/src/theme.css"), include_str!("report.css"));
const FINDINGS: usize = 12;
const HOLDERS: usize = 12;

/// The page, or `None` if `explorer` does not have the history of `device`.
pub fn render(run: &Run, device: &NamedDevice<'_>, explorer: &Explorer) -> Option<String> {
    explorer.scene(&device.report.device.to_string()).map(|scene| page(run, device, &scene))
}

fn page(run: &Run, device: &NamedDevice<'_>, scene: &Scene<'_>) -> String {
    let (report, outline, heat) = (run.report(), scene.outline(), run.heat(Metric::Requested));
    let failure = device.report.fatal_oom().zip(outline.oom);
    let (when, moment, holders, bytes) = match failure {
        Some((oom, moment)) => ("at the failure", moment, &oom.holders, oom.requested_bytes),
        None => (
            "at the peak",
            outline.peak,
            &device.report.holders,
            device.report.peak_requested_bytes,
        ),
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (run.title()) " · memgauge" }
                style { (PreEscaped(STYLE)) }
            }
            body { main {
                p.brand { b { "memgauge" } span { (run.title()) } }
                (summary(run, &report, device))
                @if heat.rows.len() > 1 && heat.steps > 0 {
                    section.card { h2 { "Each rank's peak, step by step" } (pictures::heat(&heat)) }
                }
                section.card {
                    h2 { "Memory over time" @if outline.kinds_inferred { small { "Kinds are inferred from stacks and lifetimes" } } }
                    (pictures::timeline(scene, moment))
                }
                section.card { h2 { "What is live " (when) } (table(holders, bytes)) }
                section.card { h2 { "Calls " (when) } (pictures::flame(&scene.flame(Filter { moment, search: "" }, false))) }
                @if outline.caches {
                    section.card { h2 { "Segments " (when) } (pictures::segments(&scene.segments(moment))) }
                }
                ul.notes { @for note in report.remarks().take(FINDINGS) { li { (note) } } }
            } }
        }
    };
    page.into_string()
}

fn summary(run: &Run, report: &Report, device: &NamedDevice<'_>) -> Markup {
    let names = run.process_names();
    html! {
        h1.failed[device.report.fatal_oom().is_some()] { (device.headline()) }
        @if let Some(message) = &report.outcome_message { p.outcome.failed[report.outcome.is_failure()] { (message) } }
        dl.figures { @for (label, value) in device.figures() { div { dt { (label) } dd { (value) } } } }
        ul.findings {
            @for it in report.findings.iter().take(FINDINGS) {
                li.finding.fatal[it.evidence.is_fatal()] {
                    span.tag { (it.kind) @if let Some(name) = run.process_of(it, &names) { small { (name) } } }
                    span { @for (at, part) in it.message.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } }
                }
            }
            @if let Some(cure) = &device.report.best_cure { li.finding.advice { span.tag { (cure.kind) } span { (cure.message.replace('`', "")) } } }
            @for advice in device.advice() { li.finding.advice { span.tag { "advice" } span { (advice) } } }
        }
        @if report.findings.len() > FINDINGS { p.notes { "And " (report.findings.len() - FINDINGS) " more findings." } }
    }
}

fn table(holders: &[Holder], whole: u64) -> Markup {
    let listed = holders.iter().take(HOLDERS).fold(0, |sum: u64, it| sum.saturating_add(it.bytes));
    let share = |bytes: u64| format!("{:.0}%", bytes as f64 / whole.max(1) as f64 * 100.0);
    html! {
        table {
            tr { th.number { "Size" } th.number { "Share" } th { "Kind" } th { "Site" } th { "Code" } th { "Tensors" } }
            @for it in holders.iter().take(HOLDERS) {
                @let kind = it.kind.map_or("rest", |it| it.name());
                tr {
                    td.number { (size::format(it.bytes)) }
                    td.number { (share(it.bytes)) }
                    td { (pictures::swatch(kind)) (it.kind.map_or("", |it| it.name()).replace('_', " ")) }
                    td.code title=[it.site.as_ref().map(|it| &it.file)] { (messages::origin(it)) }
                    td.code.wide { (it.site.as_ref().and_then(|it| it.code.as_deref().or(it.function.as_deref())).unwrap_or_default()) }
                    td.code.wide { (messages::blocks::describe(&it.facts).unwrap_or_default()) }
                }
            }
            @if holders.len() > HOLDERS {
                @let rest = whole.saturating_sub(listed);
                tr {
                    td.number { (size::format(rest)) }
                    td.number { (share(rest)) }
                    td {}
                    td colspan="3" { (messages::counted((holders.len() - HOLDERS) as u64, "other site")) }
                }
            }
        }
    }
}
