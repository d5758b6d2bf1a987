//! What each fuzz target does with its bytes. None may panic, hang or fill the memory.

use std::io::{Read, sink};

use memgauge_analysis::explore::{Axis, Explorer, Filter, Stacking, Target};
use memgauge_analysis::{Detail, Grouping, Limits, Metric, Run, RunFile, Summary};
use memgauge_export::{html, perfetto, speedscope};
use memgauge_trace::{Trace, capture};

/// What follows a pickle's first two bytes.
pub fn pickle(data: &[u8]) {
    snapshot(b"\x80\x04", data);
}

/// What follows the opening brace.
pub fn json(data: &[u8]) {
    snapshot(b"{", data);
}

/// What follows the first tag.
pub fn html(data: &[u8]) {
    snapshot(b"<html>", data);
}

fn snapshot(start: &[u8], rest: &[u8]) {
    if let Ok(trace) = memgauge_snapshot::read_with_limit(start.chain(rest), &|| rest.len() as u64)
    {
        examine(trace);
    }
}

/// A whole file, whose header's checksums are mended first.
pub fn capture(data: &[u8]) {
    let mut file = data.to_vec();
    if file.len() >= 64 {
        let word = |at: usize| {
            data[at..at + 4].iter().rfold(0, |word, &byte| word << 8 | usize::from(byte))
        };
        let start =
            64 + if word(16) > 0 { capture::stage::ENTRIES * capture::stage::ENTRY_LEN } else { 0 };
        let metadata = data.get(start..start + word(12)).unwrap_or_default();
        file[24..28].copy_from_slice(&crc32fast::hash(metadata).to_le_bytes());
        let checksum = crc32fast::hash(&file[..28]);
        file[28..32].copy_from_slice(&checksum.to_le_bytes());
    }
    if let Ok(trace) = capture::read(&file[..], |_| Default::default()) {
        examine(trace);
    }
}

/// The records of a capture, as they are once unpacked.
pub fn records(data: &[u8]) {
    let mut trace = capture::read_stretches([data]);
    let ending = memgauge_trace::Ending::Abrupt;
    let info = memgauge_trace::CaptureInfo {
        metadata: Default::default(),
        exits: Default::default(),
        ending,
        capped: false,
        damaged: false,
    };
    trace.origin = memgauge_trace::Origin::Capture(info.into());
    examine(trace);
}

/// What users type: sizes, allocator settings and intervals.
pub fn text(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    if let Ok(bytes) = memgauge_units::size::parse(&text) {
        let again = memgauge_units::size::parse(&memgauge_units::size::format(bytes));
        assert!(again.map_or(bytes > u64::MAX / 2, |it| it.abs_diff(bytes) <= bytes / 100));
    }
    if memgauge_allocator::Settings::parse(&text).is_ok() {
        assert!(
            memgauge_allocator::Settings::parse(&memgauge_allocator::Settings::vary(&text, ""))
                .is_ok()
        );
    }
    _ = text.parse::<memgauge_job::gc::Every>();
}

/// A job's log. The pieces in which it arrives must make no difference.
pub fn log(data: &[u8]) {
    let [whole, in_pieces] = [usize::MAX, 7].map(|len| {
        let mut scanner = memgauge_input::LogScanner::default();
        data.chunks(len).for_each(|piece| scanner.push(piece));
        scanner.finish()
    });
    assert_eq!(whole, in_pieces);
    for failure in &whole {
        assert!(!memgauge_analysis::LoggedOom::new("a", failure).message.is_empty());
    }
}

/// Asks every question of a trace.
fn examine(trace: Trace) {
    let summary = Summary::of(&trace, Detail { code: false, steps: true, smallest_device: true });
    let file = RunFile { path: "a".into(), rank: 0, rank_is_known: true, summary };
    let run = Run::new(vec![file], true);
    let report = run.report();
    _ = (run.peak(Grouping::File), run.leaks(), run.diff(&run), run.heat(Metric::Duration));
    run.check(Limits {
        max_peak: Some(1),
        baseline: Some(&run),
        no_leaks: true,
        ..Limits::default()
    });
    _ = memgauge_snapshot::write(&trace, sink());

    let explorer = Explorer::new(trace);
    for named in run.named_devices().take(2) {
        let device = named.report.device;
        _ = memgauge_analysis::tune(
            explorer.trace(),
            device,
            &["expandable_segments:True".into()],
            None,
        );
        _ = memgauge_analysis::advise(explorer.trace(), device, Some(1 << 20), false);
        let Some(scene) = explorer.scene(&device.to_string()) else { continue };
        for axis in [Axis::Events, Axis::Time] {
            scene.window(axis, (scene.extent(axis) / 3.0, f64::INFINITY), 7, Stacking::Site);
        }
        let filter = Filter { moment: scene.outline().moments / 2, search: "py" };
        _ = (scene.stacks(filter, 0), scene.flame(filter, true), scene.segments(filter.moment));
        _ = (scene.layer_tree(filter), scene.block(1));
        scene.narrow(
            &mut scene.window(Axis::Time, (0.0, 9.0), 3, Stacking::Kind),
            Axis::Time,
            "py",
        );
        report
            .findings
            .iter()
            .map(Target::Finding)
            .chain([Target::Steps(2, 3)])
            .for_each(|it| _ = scene.locate(it));
        // These draw a thousand columns or more, however short the trace.
        if scene.history.kept_event_count() % 16 == 1 && scene.outline().moments < 5000 {
            html::render(&run, &named, &explorer);
            _ = perfetto::Writer::new(sink(), 100).add("a", &explorer);
            _ = speedscope::write(&explorer, "a", sink());
        }
    }
}
