//! The bytes in each band at any moment, and the highest moment of any range, from checkpoints.

use memgauge_trace::{Action, Device, DeviceTrace, Event, Events, Usage};

use super::bands::{BANDS, REST};
use crate::index::lifetimes::Lifetime;
use crate::index::total;

/// The number of events between two checkpoints.
const STRIDE: usize = 128;

/// The bytes at one moment.
#[derive(Debug, Clone, Copy, Default)]
pub struct Level {
    pub usage: Usage,
    /// The bytes in each band of each stacking. The sums wrap, so that a free with no matching
    /// allocation cancels out.
    bands: [[u64; BANDS]; 2],
}

impl Level {
    #[inline]
    fn add(&mut self, bands: [u8; 2], bytes: u64) {
        for (sums, band) in self.bands.iter_mut().zip(bands) {
            sums[usize::from(band)] = sums[usize::from(band)].wrapping_add(bytes);
        }
    }

    #[inline(always)]
    fn apply(&mut self, device: Device, event: Event, bands: [u8; 2]) {
        self.usage.apply(device, event);
        let sign = u64::from(event.action == Action::Alloc)
            .wrapping_sub((event.action == Action::FreeCompleted).into());
        self.add(bands, event.size.wrapping_mul(sign));
    }

    /// The bands add up to the requested bytes. The last one includes what a capped capture left out.
    pub fn bands(&self, stacking: usize) -> [u64; BANDS] {
        let mut bands = self.bands[stacking].map(|it| it.cast_signed().max(0).cast_unsigned());
        bands[BANDS - 1] =
            self.usage.requested.saturating_sub(total(bands[..BANDS - 1].iter().copied()));
        bands
    }
}

/// The highest point in a range of events.
#[derive(Debug, Clone, Copy)]
pub struct Top {
    /// The first count of events with the most requested bytes.
    pub count: usize,
    /// The most of each figure.
    pub usage: Usage,
}

impl Top {
    #[inline]
    fn join(self, later: Self) -> Self {
        let count =
            if later.usage.requested > self.usage.requested { later.count } else { self.count };
        Self { count, usage: self.usage.max(later.usage) }
    }
}

struct Checkpoint {
    level: Level,
    top: Top,
}

/// The checkpoints of one stretch.
pub struct Levels {
    device: Device,
    /// The bands of each event's block.
    rows: Vec<[u8; 2]>,
    /// The level at each multiple of the stride, and the highest point up to the next multiple.
    checkpoints: Vec<Checkpoint>,
    /// The rows of the events that change segments.
    pub segment_rows: Vec<usize>,
}

impl Levels {
    pub fn of(history: &DeviceTrace, lifetimes: &[Lifetime], bands: &[[u8; 2]]) -> Vec<Self> {
        let stretches = &history.stretches;
        let mut rows: Vec<_> =
            stretches.iter().map(|it| vec![[REST; 2]; it.events.len()]).collect();
        // By how much each stretch's start differs from the one before.
        let mut changes = vec![Level::default(); stretches.len() + 1];
        for (lifetime, &bands) in lifetimes.iter().zip(bands) {
            for (moment, bytes) in
                [(lifetime.from, lifetime.size), (lifetime.until, lifetime.size.wrapping_neg())]
            {
                let next = stretches.partition_point(|it| it.first_ordinal < moment);
                changes[next].add(bands, bytes);
                let row = next.checked_sub(1).and_then(|place| {
                    rows[place].get_mut(
                        usize::try_from(
                            moment.checked_sub(stretches[place].first_ordinal)?.checked_sub(1)?,
                        )
                        .ok()?,
                    )
                });
                row.into_iter().for_each(|row| *row = bands);
            }
        }
        let mut start = Level::default();
        let levels = stretches.iter().zip(rows).zip(changes).map(|((stretch, rows), change)| {
            let sums = start.bands.as_flattened_mut().iter_mut().zip(change.bands.as_flattened());
            sums.for_each(|(sum, change)| *sum = sum.wrapping_add(*change));
            Self::new(
                history.device,
                &stretch.events,
                rows,
                Level { usage: stretch.start.usage, ..start },
            )
        });
        levels.collect()
    }

    fn new(device: Device, events: &Events, rows: Vec<[u8; 2]>, mut level: Level) -> Self {
        let checkpoint = |first: usize| {
            let range = first..rows.len().min(first + STRIDE);
            let (start, mut top) = (level, Top { count: first, usage: level.usage });
            let mut count = first;
            for event in events.rows(range) {
                level.apply(device, event, rows[count]);
                count += 1;
                if count < first + STRIDE {
                    top = top.join(Top { count, usage: level.usage });
                }
            }
            Checkpoint { level: start, top }
        };
        let checkpoints = (0..=rows.len()).step_by(STRIDE).map(checkpoint).collect();
        Self { device, segment_rows: events.segment_rows().collect(), rows, checkpoints }
    }

    /// The level after `count` of the stretch's events.
    pub fn at(&self, events: &Events, count: usize) -> Level {
        let mut level = self.checkpoints[count / STRIDE].level;
        (count - count % STRIDE..count)
            .for_each(|row| level.apply(self.device, events.get(row), self.rows[row]));
        level
    }

    /// The highest point among the counts of events from `first` to `last`.
    pub fn top(&self, events: &Events, first: usize, last: usize) -> Top {
        let mut usage = self.checkpoints[first / STRIDE].level.usage;
        for event in (first - first % STRIDE..first).map(|row| events.get(row)) {
            usage.apply(self.device, event);
        }
        let (mut count, mut top) = (first, Top { count: first, usage });
        while count < last {
            if count % STRIDE == 0 && count + STRIDE <= last {
                top = top.join(self.checkpoints[count / STRIDE].top);
                count += STRIDE;
                usage = self.checkpoints[count / STRIDE].level.usage;
            } else {
                let event = events.get(count);
                usage.apply(self.device, event);
                count += 1;
            }
            top = top.join(Top { count, usage });
        }
        top
    }
}
