//! `doctor --hardware`.

use memgauge_analysis::{HardwareCheck, JobCheck, Peaks};
use memgauge_units::size::{format, grouped};

use super::layout::{BAD, BOLD, DIM, GOOD, clean, hanging, join, paint, paragraph, table};

/// The text of `memgauge doctor --hardware`.
pub fn hardware(check: &HardwareCheck) -> String {
    let machine = &check.machine;
    let title = format!(
        "{} x {}{}, torch {}, cuDNN {}",
        machine.devices,
        clean(&machine.gpu),
        if machine.simulated { " (simulated)" } else { "" },
        clean(&machine.torch),
        machine.cudnn.map_or("absent".into(), |version| version.to_string()),
    );
    let in_a_dry_run = |bytes: Option<u64>| match bytes {
        Some(bytes) => format!("a dry run assumes {}", format(bytes)),
        None => "--gpu does not know this GPU, so use --like".into(),
    };
    let step = |us: u64| format!("{:.1} ms", us as f64 / 1000.0);
    let added = |us| format!("{} with", change(machine.step_us, us));
    let facts = [
        ["capacity", &format(machine.capacity_bytes), &in_a_dry_run(check.assumed_capacity_bytes)],
        [
            "CUDA context",
            &format(machine.context_bytes),
            &in_a_dry_run(check.allowed_context_bytes),
        ],
        [
            "a step",
            &step(machine.step_us),
            &format!(
                "{} memgauge, {} PyTorch's recorder",
                added(machine.recorded_step_us),
                added(machine.torch_history_step_us)
            ),
        ],
    ]
    .map(|row| row.map(str::to_owned).to_vec());

    let heading = ["", "job", "events", "recording", "tensors", "dry run", "reserved", "dry run"];
    let mut rows = vec![heading.map(|it| paint(DIM, it)).to_vec()];
    rows.extend(check.jobs.iter().map(row));
    let problems = check.jobs.iter().flat_map(|job| {
        let is_far = (job.is_close == Some(false))
            .then_some("The real peak is over 2% outside the range that the dry run gave.");
        let problems =
            [job.mismatch.as_deref(), job.error.as_deref(), is_far].into_iter().flatten();
        problems.map(|problem| hanging(&format!("{}: ", job.name), &clean(problem)))
    });
    let verdict = match check.passed {
        true => {
            paint(GOOD, "Every recording equals PyTorch's history, and every dry run is close.")
        }
        false => paint(BAD, "Some checks failed. Please put all of this output in a bug report."),
    };
    join([
        paragraph(&paint(BOLD, &title)),
        table(facts.into(), &[1]),
        table(rows, &[2, 4, 5, 6, 7]),
        problems.collect(),
        paragraph(&verdict),
    ])
}

fn row(job: &JobCheck) -> Vec<String> {
    let mark = match job.passed {
        Some(true) => paint(GOOD, "ok"),
        Some(false) => paint(BAD, "no"),
        None => "-".into(),
    };
    let recording = match (&job.mismatch, job.events) {
        (Some(_), _) => "differs",
        (None, 0) => "-",
        (None, _) => "equal",
    };
    let figures: [fn(Peaks) -> u64; 2] =
        [|it| it.peak_requested_bytes, |it| it.peak_reserved_bytes];
    let peaks = figures.into_iter().flat_map(|figure| {
        let [real, dry] = [job.real, job.dry].map(|peaks| peaks.map(figure));
        [real.map(format), real.zip(dry).map(|(real, dry)| change(real, dry))]
    });
    let cells = [mark, job.name.clone(), grouped(job.events), recording.into()];
    cells.into_iter().chain(peaks.map(|cell| cell.unwrap_or_else(|| "-".into()))).collect()
}

fn change(from: u64, to: u64) -> String {
    format!("{:+.1}%", 100.0 * (to as f64 / from.max(1) as f64 - 1.0))
}
