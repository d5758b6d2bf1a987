//! The viewer's queries. `viewer/types.d.ts` has the shapes of the answers.

use memgauge_api::explore::{Axis, Filter, Stacking, Target};
use memgauge_api::{Finding, Metric, NamedDevice, advise_on};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::state::{State, Version};

const MAX_COLUMNS: usize = 4096;
const MAX_FINDINGS: usize = 200;
const MAX_NOTES: usize = 20;

/// The arguments of all queries. A file is named by its index in the run, and never by a path.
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

pub fn answer(state: &State, name: &str, arguments: &Arguments) -> Result<Vec<u8>, String> {
    if name == "version" {
        state.refresh();
    }
    let version = state.current();
    match name {
        "version" => return json(&version.number),
        "run" => return json(&overview(&version)),
        "heat" => return json(&version.run.heat(arguments.metric.unwrap_or(Metric::Requested))),
        _ => {}
    }
    let explorer = version.explorer(arguments.file)?;
    if name == "cures" {
        let mut devices = version.run.named_devices().filter(|it| it.file_index == arguments.file);
        let device = devices.find(|it| it.report.device.to_string() == arguments.device);
        let cures = device.and_then(|it| advise_on(explorer.trace(), it.report, None));
        return json(&cures.ok_or("there is no such device")?);
    }
    let scene = explorer.scene(&arguments.device).ok_or("there is no such device")?;
    let filter = Filter { moment: arguments.at, search: &arguments.search };
    match name {
        "outline" => json(&scene.outline()),
        "window" => json(&scene.window(
            arguments.axis.unwrap_or(Axis::Events),
            (arguments.from, arguments.to.unwrap_or(f64::INFINITY)),
            arguments.columns.min(MAX_COLUMNS),
            arguments.stack.unwrap_or(Stacking::Kind),
        )),
        "moment" => json(&scene.moment(filter)),
        "stacks" => json(&scene.stacks(filter, arguments.row)),
        "flame" => json(&scene.flame(filter, arguments.frames)),
        "segments" => json(&scene.segments(arguments.at)),
        "locate" => json(&scene.locate(match arguments.finding {
            Some(place) => Target::Finding(
                version.report.findings.get(place).ok_or("there is no such finding")?,
            ),
            None => Target::Steps(arguments.first_step, arguments.last_step),
        })),
        _ => Err("there is no such query".into()),
    }
}

fn overview(version: &Version) -> Value {
    let (run, report) = (&version.run, &version.report);
    let devices: Vec<_> = run.named_devices().collect();
    let device = |device: &NamedDevice<'_>| {
        json!({
            "file": device.file_index,
            "device": device.report.device.to_string(),
            "name": device.name,
            "product": device.report.name,
            "headline": device.headline(),
            "failed": device.report.fatal_oom().is_some(),
            "figures": device.figures(),
            "advice": device.advice(),
        })
    };
    let finding = |finding: &Finding| {
        let subjects = (0..devices.len()).filter(|&index| devices[index].is_subject_of(finding));
        json!({
            "kind": finding.kind,
            "fatal": finding.evidence.is_fatal(),
            "rank": run.has_ranks().then_some(finding.rank),
            "message": finding.message,
            "device": subjects.max_by_key(|&index| devices[index].report.urgency()),
        })
    };
    json!({
        "version": version.number,
        "title": run.title(),
        "running": run.is_running(),
        "outcome": report.outcome,
        "outcome_message": report.outcome_message,
        "ranks": report.files.len(),
        "lead": run.lead_index(),
        "devices": Vec::from_iter(devices.iter().map(device)),
        "findings": Vec::from_iter(report.findings.iter().take(MAX_FINDINGS).map(finding)),
        "notes": Vec::from_iter(report.remarks().take(MAX_NOTES)),
    })
}
