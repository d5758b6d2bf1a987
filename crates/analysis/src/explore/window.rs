//! A range of the timeline, at the resolution of a picture.

use std::cmp::Reverse;

use memgauge_trace::{Usage, lock, stat};
use serde::Serialize;

use super::bands::BANDS;
use super::{Axis, Band, Scene, Stacking};
use crate::index::kinds::Kind;
use crate::index::lifetimes::NEVER;
use crate::index::outside;
use crate::index::phases::PhaseSpan;
use crate::index::site::{Site, Sites};

/// Single allocations are listed if a window has at most this many moments.
const MAX_MOMENTS_FOR_ALLOCATIONS: u64 = 2000;
const MAX_ALLOCATIONS: usize = 400;

/// A shorter pause of the garbage collector is not drawn.
const LONG_PAUSE_US: u64 = 1000;

/// A range of the timeline in equal columns. Each column shows its moment with the most requested
/// bytes, so that no spike is lost.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Window {
    /// Where it begins on the axis.
    pub from: f64,
    /// Where it ends.
    pub to: f64,
    /// The bytes at the top of the picture. It includes the device's capacity, if that is near.
    pub ceiling: u64,
    /// The ticks of the vertical axis, with their labels.
    pub ticks: Vec<(u64, String)>,
    /// Each column's moment. It is `None` if the events were dropped, and only the steps' peak is known.
    pub moments: Vec<Option<u64>>,
    /// The requested bytes.
    pub requested: Vec<u64>,
    /// The most reserved bytes in each column.
    pub reserved: Vec<u64>,
    /// The memory in use outside the allocator at the end of each column's step. It is empty if it was
    /// never read.
    pub outside: Vec<Option<u64>>,
    /// The steps in which that memory jumped, with the bytes.
    pub jumps: Vec<Span<u64>>,
    /// Whether it has only the blocks that a search selects, in one band and on their own scale.
    pub is_search: bool,
    /// The same range on the other axis.
    pub on_other_axis: (f64, f64),
    /// The bands, from the bottom up.
    pub legend: Vec<Band>,
    /// The bytes of each band in each column.
    pub bands: Vec<Vec<u64>>,
    /// The time since the first event at each column's left edge. Empty without a clock.
    pub elapsed_us: Vec<u64>,
    /// The step of each column. Empty without steps.
    pub step_numbers: Vec<u64>,
    /// The steps. If they are too many to draw, it is every second, fifth or tenth one, and so on.
    pub steps: Vec<Span<u64>>,
    /// Phases, unless they are too many to see.
    pub phases: Vec<Span<&'static str>>,
    /// The longest pause of the collector in each column, with its microseconds.
    pub pauses: Vec<Span<u64>>,
    /// Failed requests, with their moments.
    pub ooms: Vec<Span<u64>>,
    /// In a short window, the largest blocks that are allocated or freed in it.
    pub allocations: Vec<Allocation>,
}

/// Something with a place on the axis.
#[derive(Debug, Clone, Serialize)]
pub struct Span<T> {
    /// Where it begins.
    pub from: f64,
    /// Where it ends.
    pub to: f64,
    /// What it is.
    pub value: T,
}

/// One block.
#[derive(Debug, Clone, Serialize)]
pub struct Allocation {
    /// The number that [`Scene::block`] knows it by.
    pub id: usize,
    /// Where its lifetime begins on the axis.
    pub from: f64,
    /// Where it ends.
    pub to: f64,
    /// Its first moment.
    pub moment: u64,
    /// Requested bytes.
    pub bytes: u64,
    /// Its place in the legend.
    pub band: u8,
    /// What it is for.
    pub kind: Kind,
    /// Its site.
    pub site: Option<Site>,
}

/// The highest point in a range.
#[derive(Clone, Copy)]
pub(super) struct Highest {
    /// The first moment with the most requested bytes.
    pub moment: u64,
    /// The maximum of each figure.
    usage: Usage,
}

/// Three to six ticks, spaced by one, two or five times a unit.
fn ticks(ceiling: u64) -> Vec<(u64, String)> {
    let (unit, name) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|&(unit, _)| ceiling >= 2 * unit)
        .unwrap_or((1u64, "B"));
    let stride = round_stride(ceiling / unit, 6);
    let counts = (0..=ceiling / unit / stride).map(|it| it * stride);
    counts
        .map(|it| (it * unit, if it == 0 { "0".into() } else { format!("{it} {name}") }))
        .collect()
}

/// The smallest of 1, 2, 5, 10 and so on that goes into `count` at most `times` times.
fn round_stride(count: u64, times: u64) -> u64 {
    let mut strides = (0..19).flat_map(|power| [1, 2, 5].map(|it| it * 10u64.pow(power)));
    strides.find(|it| count / it <= times).unwrap_or(u64::MAX)
}

impl Window {
    /// Sets the vertical axis, so that `bytes` fit under its top.
    pub fn scale_to(&mut self, bytes: u64) {
        self.ceiling = bytes.saturating_add(bytes.div_ceil(14));
        self.ticks = ticks(self.ceiling);
    }
}

impl Scene<'_> {
    /// Narrows a picture to the blocks that `search` selects, unless that is empty.
    pub fn narrow(&self, window: &mut Window, axis: Axis, search: &str) {
        if search.trim().is_empty() {
            return;
        }
        let mut latest = lock(&self.index.matches);
        if latest.search != search {
            *latest = self.matches(search);
        }
        let columns = window.moments.len();
        let edge = |column: usize| {
            window.from + (window.to - window.from) * column as f64 / columns as f64
        };
        let tops = (0..columns).map(|column| {
            let (first, last) = self.moments(axis, edge(column), edge(column + 1));
            let (moment, bytes) = latest.highest(first, last);
            (Some(moment).filter(|&moment| self.kept(moment) == moment), bytes)
        });
        (window.moments, window.requested) = tops.unzip();
        let band = Band {
            color: "site-0".into(),
            label: search.trim().into(),
            detail: None,
            unused: false,
        };
        (window.legend, window.bands) = (vec![band], vec![window.requested.clone()]);
        (window.is_search, window.outside, window.jumps) = (true, Vec::new(), Vec::new());
        let mut is_match = self.matcher(search);
        window.allocations.retain(|allocation| is_match(allocation.id));
        window.allocations.iter_mut().for_each(|allocation| allocation.band = 0);
        window.scale_to(window.requested.iter().fold(1, |most, &it| it.max(most)));
    }

    /// The picture of a range, which is clipped to the history.
    pub fn window(
        &self,
        axis: Axis,
        (from, to): (f64, f64),
        columns: usize,
        stacking: Stacking,
    ) -> Window {
        let (extent, columns) = (self.extent(axis), columns.max(1));
        let from = from.max(0.0).min(extent - 1.0);
        let to = to.min(extent).max(from + 1.0);
        let legend = self.index.legends[stacking as usize].clone();
        let mut window =
            Window { from, to, legend, bands: vec![Vec::new(); BANDS], ..Window::default() };
        let edge = |column: usize| from + (to - from) * column as f64 / columns as f64;
        for column in 0..columns {
            let (first, last) = self.moments(axis, edge(column), edge(column + 1));
            self.add_column(&mut window, first, last, stacking);
            let on_the_axis =
                self.index.clock.filter(|_| axis == Axis::Time).map(|_| edge(column) as u64);
            window.elapsed_us.extend(on_the_axis.or_else(|| self.elapsed_us(first)));
            window.step_numbers.extend(self.index.step(window.moments[column].unwrap_or(first)));
        }
        let (first, last) = self.moments(axis, from, to);
        self.add_marks(&mut window, axis, first, last);
        let other = if axis == Axis::Time { Axis::Events } else { Axis::Time };
        window.on_other_axis = (self.x_of(other, first), self.x_of(other, last.saturating_add(1)));
        if outside::readings(self.trace, self.history.device).next().is_some() {
            let at_step = |&step| outside::at_step(self.trace, self.history.device, step);
            window.outside = window.step_numbers.iter().map(at_step).collect();
        }
        let on_device = window
            .reserved
            .iter()
            .zip(&window.outside)
            .filter_map(|(it, outside)| it.checked_add((*outside)?));
        let most = window
            .requested
            .iter()
            .chain(&window.reserved)
            .copied()
            .chain(on_device)
            .fold(1, u64::max);
        window.scale_to(
            self.index.capacity.filter(|&it| it / 3 * 2 <= most).map_or(most, |it| it.max(most)),
        );
        if last - first <= MAX_MOMENTS_FOR_ALLOCATIONS {
            window.allocations = self.allocations(axis, (first, last), stacking, MAX_ALLOCATIONS);
        }
        window
    }

    /// The highest point among the kept moments from `first` to `last`.
    pub(super) fn highest(&self, first: u64, last: u64) -> Option<Highest> {
        let ((first_stretch, _), (last_stretch, _)) = (self.find(first), self.find(last));
        let tops = (first_stretch..=last_stretch).filter_map(|row| {
            let stretch = &self.history.stretches[row];
            let (first, last) = (first.max(stretch.first_ordinal), last.min(stretch.end_ordinal()));
            (first <= last).then(|| {
                let [first, last] = [first, last].map(|it| (it - stretch.first_ordinal) as usize);
                let top = self.index.levels[row].top(&stretch.events, first, last);
                Highest { moment: stretch.first_ordinal + top.count as u64, usage: top.usage }
            })
        });
        tops.reduce(|best, next| {
            let is_higher = next.usage.requested > best.usage.requested;
            let moment = if is_higher { next.moment } else { best.moment };
            Highest { moment, usage: best.usage.max(next.usage) }
        })
    }

    /// The maximum of a statistic, over the steps between two moments that have lost events.
    fn in_gaps(&self, name: &str, first: u64, last: u64) -> Option<u64> {
        let is_whole = |first, last| {
            self.find(first).0 == self.find(last).0
                && self.kept(first) == first
                && self.kept(last) == last
        };
        let series = self
            .trace
            .steps
            .series(Some(self.history.device), name)
            .filter(|_| !is_whole(first, last))?;
        let steps = &self.index.steps;
        let start_of = |row: usize| row.checked_sub(1).map_or(0, |before| steps[before].moment);
        let rows = self.index.step_rows(first, last);
        let lost = rows.filter(|&row| !is_whole(start_of(row), steps[row].moment));
        lost.filter_map(|row| {
            Some(series.values[series.steps.binary_search(&steps[row].number).ok()?])
        })
        .max()
    }

    fn add_column(&self, window: &mut Window, first: u64, last: u64, stacking: Stacking) {
        let top = self.highest(first, last);
        let level = top.map(|Highest { moment, .. }| {
            let (place, count) = self.find(moment);
            (moment, self.index.levels[place].at(&self.history.stretches[place].events, count))
        });
        let [lost, lost_reserved] = [stat::PEAK_REQUESTED, stat::PEAK_RESERVED]
            .map(|it| self.in_gaps(it, first, last).unwrap_or(0));
        let (moment, level) = level.filter(|(_, level)| level.usage.requested >= lost).unzip();
        let mut unknown = [0; BANDS];
        unknown[BANDS - 1] = lost;
        let bands = level.map_or(unknown, |level| level.bands(stacking as usize));
        window.bands.iter_mut().zip(bands).for_each(|(band, bytes)| band.push(bytes));
        window.moments.push(moment);
        window.requested.push(level.map_or(lost, |level| level.usage.requested));
        window.reserved.push(top.map_or(0, |top| top.usage.reserved).max(lost_reserved));
    }

    fn add_marks(&self, window: &mut Window, axis: Axis, first: u64, last: u64) {
        let (index, columns) = (self.index, window.moments.len());
        let x = |moment: u64| self.x_of(axis, moment);
        let column =
            |x: f64| ((x - window.from) / (window.to - window.from) * columns as f64) as usize;

        let steps = &index.steps;
        let rows = index.step_rows(first, last);
        let stride = round_stride(rows.len() as u64, columns as u64 / 36);
        let step = |row: usize| {
            let from =
                row.checked_sub(1).map_or(0, |before| steps[before].moment.saturating_add(1));
            Span {
                from: x(from),
                to: x(steps[row].moment.saturating_add(1)),
                value: steps[row].number,
            }
        };
        window.steps =
            rows.filter(|&row| steps[row].number.is_multiple_of(stride)).map(step).collect();

        let phases = &index.phases[index.phases.partition_point(|span| span.last < first)..];
        let phases = &phases[..phases.partition_point(|span| span.first <= last)];
        let phase = |span: &PhaseSpan| Span {
            from: x(span.first),
            to: x(span.last.saturating_add(1)),
            value: span.phase.name(),
        };
        window.phases = phases.iter().filter(|_| phases.len() <= columns / 6).map(phase).collect();

        let ooms = index.ooms.iter().filter(|it| (first..=last).contains(it));
        let mut ooms: Vec<_> = ooms.map(|&it| Span { from: x(it), to: x(it), value: it }).collect();
        ooms.dedup_by_key(|it| column(it.from));

        let mut pauses: Vec<_> =
            self.pauses(axis).filter(|it| it.to >= window.from && it.from <= window.to).collect();
        pauses.sort_by_key(|it| (column(it.from), Reverse(it.value)));
        pauses.dedup_by_key(|it| column(it.from));
        (window.ooms, window.pauses) = (ooms, pauses);

        let jumps =
            outside::jumps(self.trace, self.history.device).into_iter().filter_map(|jump| {
                let row = steps.binary_search_by_key(&jump.step, |end| end.number).ok()?;
                Some(Span { value: jump.bytes, ..step(row) })
            });
        window.jumps = jumps
            .filter(|it| it.to >= window.from && it.from <= window.to)
            .take(columns / 36)
            .collect();
    }

    fn pauses(&self, axis: Axis) -> impl Iterator<Item = Span<u64>> {
        let long = self.trace.gc_pauses.iter().filter(|it| it.duration_us >= LONG_PAUSE_US);
        long.filter_map(move |pause| {
            let clock = self.index.clock.filter(|clock| pause.start_us <= clock.last_us)?;
            let elapsed = pause.start_us.checked_sub(clock.first_us)?;
            let (from, width) = match axis {
                Axis::Time => (elapsed, pause.duration_us),
                Axis::Events => (self.moment_at(pause.start_us), 1),
            };
            Some(Span {
                from: from as f64,
                to: from as f64 + width as f64,
                value: pause.duration_us,
            })
        })
    }

    /// The largest blocks that are allocated between two moments, or freed there after a short life.
    pub fn allocations(
        &self,
        axis: Axis,
        (first, last): (u64, u64),
        stacking: Stacking,
        most: usize,
    ) -> Vec<Allocation> {
        let (lifetimes, sites) = (&self.index.lifetimes, Sites::new(self.trace, false));
        let [begin, end] = [first, last.saturating_add(1)]
            .map(|moment| lifetimes.partition_point(|it| it.from < moment));
        let is_here = |&row: &usize| {
            !lifetimes[row].inherited && row >= begin
                || (first..=last).contains(&lifetimes[row].until)
        };
        let mut rows: Vec<_> = (begin.saturating_sub(100_000)..end).filter(is_here).collect();
        rows.sort_by_key(|&row| Reverse(lifetimes[row].size));
        let allocation = |&row: &usize| {
            let lifetime = &lifetimes[row];
            Allocation {
                id: row,
                from: self.x_of(axis, lifetime.from),
                to: if lifetime.until == NEVER {
                    self.extent(axis)
                } else {
                    self.x_of(axis, lifetime.until)
                },
                moment: lifetime.from,
                bytes: lifetime.size,
                band: self.index.bands[row][stacking as usize],
                kind: self.index.kinds[row],
                site: sites.site(lifetime.stack),
            }
        };
        rows.iter().take(most).map(allocation).collect()
    }
}
