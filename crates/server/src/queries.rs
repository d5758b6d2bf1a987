//! The viewer's queries. `viewer/types.d.ts` has the shapes of the answers.

use memgauge_api::explore::{Axis, Filter, Stacking, Target};
use memgauge_api::{Diff, Finding, Metric, NamedDevice, advise_on};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::state::{State, Version};

const MAX_COLUMNS: usize = 4096;
const MAX_FINDINGS: usize = 200;
const MAX_CHANGES: usize = 30;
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
    block: usize,
    /// The two devices to compare, by their indices among the run's.
    before: usize,
    after: usize,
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
        "compare" => return json(&compare(&version, arguments)?),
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
        "window" => {
            let axis = arguments.axis.unwrap_or(Axis::Events);
            let mut window = scene.window(
                axis,
                (arguments.from, arguments.to.unwrap_or(f64::INFINITY)),
                arguments.columns.min(MAX_COLUMNS),
                arguments.stack.unwrap_or(Stacking::Kind),
            );
            scene.narrow(&mut window, axis, &arguments.search);
            json(&window)
        }
        "block" => json(&scene.block(arguments.block)),
        "layers" => json(&scene.layer_tree(filter)),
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

/// The timelines of two devices on one scale, and how their peaks differ.
fn compare(version: &Version, arguments: &Arguments) -> Result<Value, String> {
    let side = |row: usize| {
        let device = version.run.named_devices().nth(row).ok_or("there is no such device")?;
        let explorer = version.explorer(device.file_index)?;
        let scene =
            explorer.scene(&device.report.device.to_string()).ok_or("there is no such device")?;
        let columns = arguments.columns.min(MAX_COLUMNS);
        let window = scene.window(Axis::Events, (0.0, f64::INFINITY), columns, Stacking::Kind);
        Ok::<_, String>((device, scene.outline(), window))
    };
    let mut sides = [side(arguments.before)?, side(arguments.after)?];
    let ceiling = sides[0].2.ceiling.max(sides[1].2.ceiling);
    sides.iter_mut().for_each(|(_, _, window)| window.scale_to(ceiling));
    let mut diff = Diff::of(sides[0].0.report, sides[1].0.report);
    diff.changes.truncate(MAX_CHANGES);
    let sides = sides.map(|(device, outline, window)| {
        json!({ "headline": device.headline(), "outline": outline, "window": window })
    });
    Ok(json!({ "sides": sides, "diff": diff }))
}

fn overview(version: &Version) -> Value {
    let (run, report) = (&version.run, &version.report);
    let (devices, names) = (Vec::from_iter(run.named_devices()), run.process_names());
    let device = |device: &NamedDevice<'_>| {
        json!({
            "file": device.file_index,
            "path": device.file.path,
            "device": device.report.device.to_string(),
            "name": device.name,
            "product": device.report.name,
            "headline": device.headline(),
            "failed": device.report.fatal_oom().is_some(),
            "figures": device.figures(),
            "advice": device.advice(),
            "causes": Vec::from_iter(device.report.fatal_oom().iter().flat_map(|oom| &oom.causes).map(|it| [&it.explanation, &it.fix])),
        })
    };
    let finding = |finding: &Finding| {
        let subjects = (0..devices.len()).filter(|&index| devices[index].is_subject_of(finding));
        json!({
            "kind": finding.kind,
            "fatal": finding.evidence.is_fatal(),
            "process": run.process_of(finding, &names),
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
        "is_one_job": !run.needs_file_names(),
        "lead": run.lead_index(),
        "devices": Vec::from_iter(devices.iter().map(device)),
        "findings": Vec::from_iter(report.findings.iter().take(MAX_FINDINGS).map(finding)),
        "notes": Vec::from_iter(report.remarks().take(MAX_NOTES)),
    })
}
