//! One pass over a device's events, for its peaks and the shape of its memory over time.

use memgauge_trace::{Action, DeviceTrace, Event, State, Steps, Usage, stat};

/// The width of the timeline.
const BUCKETS: u64 = 40;

/// The point after `count` events of a stretch.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub stretch: usize,
    pub count: usize,
}

impl Moment {
    pub fn state(self, history: &DeviceTrace) -> State {
        history.stretches[self.stretch].state_after(history.device, self.count)
    }

    /// How many events the device has had by then.
    pub fn ordinal(self, history: &DeviceTrace) -> u64 {
        history.stretches[self.stretch].first_ordinal.saturating_add(self.count as u64)
    }

    /// The step of the event that led here. `None` before the first event.
    pub fn step(self, history: &DeviceTrace, steps: &Steps) -> Option<u64> {
        steps.step_of(history.device, self.ordinal(history).checked_sub(1)?)
    }
}

pub struct Scan {
    /// Over the whole recording, kept or not.
    pub peak: Usage,
    /// The first moment at which the events that were kept have their most requested bytes.
    pub highest: (Moment, u64),
    pub end: (Moment, Usage),
    pub ooms: u64,
    pub last_oom: Option<(Moment, Event)>,
    /// The most requested bytes in each equal share of the events, where it is known.
    pub timeline: Vec<Option<u64>>,
}

pub fn scan(history: &DeviceTrace, steps: &Steps) -> Scan {
    let total = history.event_count();
    let start = Moment { stretch: 0, count: 0 };
    let mut scan = Scan {
        peak: history.earlier.peak,
        highest: (start, 0),
        end: (start, Usage::default()),
        ooms: 0,
        last_oom: None,
        timeline: vec![None; BUCKETS.min(total) as usize],
    };
    let buckets = scan.timeline.len() as u128;
    let bucket_of =
        |ordinal: u64| (u128::from(ordinal) * buckets / u128::from(total.max(1))) as usize;
    let bucket_end =
        |bucket: usize| ((bucket as u128 + 1) * u128::from(total)).div_ceil(buckets.max(1)) as u64;

    for (index, stretch) in history.stretches.iter().enumerate() {
        let mut usage = stretch.start.usage;
        let mut count = 0;
        scan.note(Moment { stretch: index, count }, usage);
        while count < stretch.events.len() {
            let ordinal = stretch.first_ordinal.saturating_add(count as u64);
            let bucket = bucket_of(ordinal);
            let len = bucket_end(bucket).saturating_sub(ordinal).max(1) as usize;
            let mut most = if ordinal == 0 { usage.requested } else { 0 };
            let rows = count..stretch.events.len().min(count.saturating_add(len));
            count = rows.end;
            for row in rows {
                let event = stretch.events.get(row);
                let moment = Moment { stretch: index, count: row + 1 };
                usage.apply(history.device, event.action, event.size);
                most = most.max(usage.requested);
                scan.note(moment, usage);
                if event.action == Action::Oom {
                    scan.ooms += 1;
                    scan.last_oom = Some((moment, event));
                }
            }
            if let Some(value) = scan.timeline.get_mut(bucket) {
                *value = (*value).max(Some(most));
            }
        }
        scan.end = (Moment { stretch: index, count }, usage);
    }

    // Where the events are gone, each step's own peak still shows the shape.
    let series = |name| steps.series(Some(history.device), name);
    if let (Some(ends), Some(peaks)) = (series(stat::EVENTS), series(stat::PEAK_REQUESTED)) {
        let mut begin = (0, 0);
        for ((&step, &end), &peak) in ends.steps.iter().zip(&ends.values).zip(&peaks.values) {
            scan.peak.requested = scan.peak.requested.max(peak);
            let first =
                if begin.0 == step.saturating_sub(1) { begin.1 } else { end.saturating_sub(1) };
            let after = history.stretches.partition_point(|it| it.first_ordinal <= first);
            let kept = after > 0 && end <= history.stretches[after - 1].end_ordinal();
            if !kept && first < end {
                let range = scan.timeline.iter_mut().take(bucket_of(end - 1).saturating_add(1));
                range.skip(bucket_of(first)).for_each(|value| *value = (*value).max(Some(peak)));
            }
            begin = (step, end);
        }
    }
    scan
}

impl Scan {
    #[inline]
    fn note(&mut self, moment: Moment, usage: Usage) {
        self.peak = self.peak.max(usage);
        if usage.requested > self.highest.1 {
            self.highest = (moment, usage.requested);
        }
    }
}
