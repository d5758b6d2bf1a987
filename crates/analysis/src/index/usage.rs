//! One pass over a device's events, for its peaks, its failed requests and its memory over time.

use memgauge_trace::{Action, DeviceTrace, Event, State, Steps, Usage, stat};

/// The number of values in the timeline.
const BUCKETS: u64 = 40;

/// The point in a history after `count` events of one stretch.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub stretch: usize,
    pub count: usize,
}

impl Position {
    pub fn state(self, history: &DeviceTrace) -> State {
        history.stretches[self.stretch].state_after(history.device, self.count)
    }

    pub fn moment(self, history: &DeviceTrace) -> u64 {
        history.stretches[self.stretch].first_ordinal.saturating_add(self.count as u64)
    }

    /// The step of the event that led here. It is `None` before the first event.
    pub fn step(self, history: &DeviceTrace, steps: &Steps) -> Option<u64> {
        steps.step_of(history.device, self.moment(history).checked_sub(1)?)
    }
}

/// A request that the allocator could not serve.
#[derive(Debug, Clone, Copy)]
pub struct FailedRequest {
    pub position: Position,
    pub event: Event,
    pub step: Option<u64>,
    /// Whether the job went on to finish that step.
    pub survived: bool,
}

#[derive(Default)]
pub struct UsageScan {
    /// The peaks of the whole recording, including the parts whose events were dropped.
    pub peak: Usage,
    /// The first position with the most requested bytes, among the events that were kept.
    pub highest: Position,
    /// The requested bytes at that position.
    pub highest_bytes: u64,
    pub end: Position,
    pub at_end: Usage,
    /// The moment of each failed request, in order.
    pub failures: Vec<u64>,
    pub last_failure: Option<FailedRequest>,
    /// The most requested bytes in each equal share of the events, where that is known.
    pub timeline: Vec<Option<u64>>,
}

/// Divides a history into equal shares of its events.
#[derive(Clone, Copy)]
struct Buckets {
    count: u128,
    events: u128,
}

impl Buckets {
    fn of(self, ordinal: u64) -> usize {
        (u128::from(ordinal) * self.count / self.events.max(1)) as usize
    }

    fn end(self, bucket: usize) -> u64 {
        ((bucket as u128 + 1) * self.events).div_ceil(self.count.max(1)) as u64
    }
}

impl UsageScan {
    pub fn of(history: &DeviceTrace, steps: &Steps) -> Self {
        let events = history.event_count();
        let timeline = vec![None; BUCKETS.min(events) as usize];
        let buckets = Buckets { count: timeline.len() as u128, events: events.into() };
        let mut scan = Self { peak: history.earlier.peak, timeline, ..Self::default() };
        for stretch in 0..history.stretches.len() {
            scan.add_stretch(history, steps, stretch, buckets);
        }
        scan.add_steps_without_events(history, steps, buckets);
        scan
    }

    fn add_stretch(&mut self, history: &DeviceTrace, steps: &Steps, at: usize, buckets: Buckets) {
        let stretch = &history.stretches[at];
        let (mut usage, mut count) = (stretch.start.usage, 0);
        self.raise_peaks(Position { stretch: at, count }, usage);
        while count < stretch.events.len() {
            let ordinal = stretch.first_ordinal.saturating_add(count as u64);
            let bucket = buckets.of(ordinal);
            let len = buckets.end(bucket).saturating_sub(ordinal).max(1) as usize;
            let rows = count..stretch.events.len().min(count.saturating_add(len));
            let mut most = if ordinal == 0 { usage } else { Usage::default() };
            for event in stretch.events.rows(rows) {
                count += 1;
                usage.apply(history.device, event);
                most = most.max(usage);
                if usage.requested > self.highest_bytes || event.action == Action::Oom {
                    self.note(history, steps, Position { stretch: at, count }, usage);
                }
            }
            self.peak = self.peak.max(most);
            if let Some(value) = self.timeline.get_mut(bucket) {
                *value = (*value).max(Some(most.requested));
            }
        }
        (self.end, self.at_end) = (Position { stretch: at, count }, usage);
    }

    /// Where a size cap dropped the events, each step's own peak still gives the timeline a value.
    fn add_steps_without_events(&mut self, history: &DeviceTrace, steps: &Steps, buckets: Buckets) {
        let series = |name| steps.series(Some(history.device), name);
        let (Some(ends), Some(peaks)) = (series(stat::EVENTS), series(stat::PEAK_REQUESTED)) else {
            return;
        };
        let (mut previous_step, mut previous_end) = (0, 0);
        for ((&step, &end), &peak) in ends.steps.iter().zip(&ends.values).zip(&peaks.values) {
            self.peak.requested = self.peak.requested.max(peak);
            let follows = previous_step == step.saturating_sub(1);
            let first = if follows { previous_end } else { end.saturating_sub(1) };
            let after = history.stretches.partition_point(|it| it.first_ordinal <= first);
            let is_kept = after > 0 && end <= history.stretches[after - 1].end_ordinal();
            if !is_kept && first < end {
                let values = self.timeline.iter_mut().take(buckets.of(end - 1).saturating_add(1));
                values.skip(buckets.of(first)).for_each(|value| *value = (*value).max(Some(peak)));
            }
            (previous_step, previous_end) = (step, end);
        }
    }

    /// Takes note of an event that is a new peak or a failed request.
    #[cold]
    fn note(&mut self, history: &DeviceTrace, steps: &Steps, position: Position, usage: Usage) {
        self.raise_peaks(position, usage);
        let event = history.stretches[position.stretch].events.get(position.count - 1);
        if event.action == Action::Oom {
            let step = position.step(history, steps);
            let survived = step.is_some_and(|step| step <= steps.count());
            self.failures.push(position.moment(history));
            self.last_failure = Some(FailedRequest { position, event, step, survived });
        }
    }

    fn raise_peaks(&mut self, position: Position, usage: Usage) {
        self.peak = self.peak.max(usage);
        if usage.requested > self.highest_bytes {
            (self.highest, self.highest_bytes) = (position, usage.requested);
        }
    }
}
