//! The page's questions. `viewer/src/types.d.ts` has the shapes of the answers.

use memgauge_analysis::explore::{Axis, Filter, Stacking, Target};
use memgauge_analysis::{Finding, Focus, Metric};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::state::{State, Version};

const MAX_COLUMNS: usize = 4096;
const MAX_FINDINGS: usize = 200;
const MAX_NOTES: usize = 20;

/// Those of all queries. A file is named by its place in the run, and never by a path.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    file: usize,
    device: String,
    axis: Option<Axis>,
    stack: Option<Stacking>,
    from: f64,
    to: Option<f64>,
    columns: usize,
    at: u64,
    search: String,
    row: usize,
    frames: bool,
    metric: Option<Metric>,
    finding: Option<usize>,
    first_step: u64,
    last_step: u64,
}

fn json(value: &impl Serialize) -> Result<Vec<u8>, String> {
    serde_json::to_vec(value).map_err(|error| error.to_string())
}

pub fn answer(state: &State, name: &str, it: &Arguments) -> Result<Vec<u8>, String> {
    if name == "version" {
        state.refresh();
    }
    let version = state.current();
    match name {
        "version" => return json(&version.number),
        "run" => return json(&overview(&version)),
        "heat" => return json(&version.run.heat(it.metric.unwrap_or(Metric::Requested))),
        _ => {}
    }
    let explorer = version.explorer(it.file)?;
    let scene = explorer.scene(&it.device).ok_or("there is no such device")?;
    let filter = Filter { moment: it.at, search: &it.search };
    match name {
        "outline" => json(&scene.outline()),
        "window" => json(&scene.window(
            it.axis.unwrap_or(Axis::Events),
            (it.from, it.to.unwrap_or(f64::INFINITY)),
            it.columns.min(MAX_COLUMNS),
            it.stack.unwrap_or(Stacking::Kind),
        )),
        "moment" => json(&scene.moment(filter)),
        "stacks" => json(&scene.stacks(filter, it.row)),
        "flame" => json(&scene.flame(filter, it.frames)),
        "segments" => json(&scene.segments(it.at)),
        "locate" => json(&scene.locate(match it.finding {
            Some(place) => Target::Finding(
                version.report.findings.get(place).ok_or("there is no such finding")?,
            ),
            None => Target::Steps(it.first_step, it.last_step),
        })),
        _ => Err("there is no such query".into()),
    }
}

fn overview(version: &Version) -> Value {
    let (run, report) = (&version.run, &version.report);
    let focuses: Vec<_> = run.focuses().collect();
    let device = |it: &Focus<'_>| {
        json!({
            "file": it.place,
            "device": it.device.device_name(),
            "name": it.name,
            "product": it.device.name,
            "headline": it.headline(),
            "failed": it.device.fatal_oom().is_some(),
            "figures": it.figures(),
            "advice": it.advice(),
        })
    };
    let finding = |it: &Finding| {
        let is_its = |focus: &Focus<'_>| {
            it.file.map_or(focus.device.rank == it.rank, |file| file == focus.place)
                && it.device.is_none_or(|device| device.to_string() == focus.device.device_name())
        };
        let own = focuses.iter().enumerate().filter(|(_, focus)| is_its(focus));
        json!({
            "kind": it.kind,
            "fatal": it.kind.is_fatal(),
            "rank": run.has_ranks().then_some(it.rank),
            "message": it.message,
            "device": own.max_by_key(|it| it.1.device.urgency()).map(|it| it.0),
        })
    };
    json!({
        "version": version.number,
        "title": run.title(),
        "running": run.is_running(),
        "outcome": report.outcome,
        "outcome_message": report.outcome_message,
        "ranks": report.files.len(),
        "lead": run.worst(),
        "devices": Vec::from_iter(focuses.iter().map(device)),
        "findings": Vec::from_iter(report.findings.iter().take(MAX_FINDINGS).map(finding)),
        "notes": Vec::from_iter(report.remarks().take(MAX_NOTES)),
    })
}
