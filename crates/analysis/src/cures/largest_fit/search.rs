//! Chooses which values of a range to run, so that few runs find the largest that fits.
//!
//! Two small values give a forecast. The largest value that it expects to fit with no retries is run
//! next, which makes the forecast better. Then the largest that it expects to fit at all is run, and
//! the value after that. A forecast that proves wrong gives way to bisection.

use std::collections::BTreeMap;

use super::forecast::{Forecast, Requests};

/// In a longer range, only this many values are replayed at first, and then those near the best.
const MAX_REPLAYS: usize = 256;

/// A search that has taken this many runs makes no more just to improve the value with no retries.
const USUAL_RUNS: usize = 6;

/// How one run went.
#[derive(Debug)]
pub struct Attempt {
    /// Whether it ran to its end.
    pub fits: bool,
    /// What each of its devices was asked for, by rank.
    pub devices: Vec<Requests>,
}

impl Attempt {
    /// How often the allocator had to release its cache, on the worst device.
    pub fn retries(&self) -> u64 {
        self.devices.iter().map(|device| device.retries).max().unwrap_or(0)
    }

    /// Whether its requests also succeed on devices of this size. A larger one can be worse.
    pub fn succeeds_on(&self, capacity: u64) -> bool {
        self.devices.iter().all(|device| device.succeed_on(capacity))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Expected {
    fits: bool,
    retries: bool,
}

/// A search through values that are in the order of the memory that they take. It refers to each by
/// its row.
#[derive(Debug)]
pub struct RangeSearch {
    numbers: Vec<u64>,
    /// The memory that each run has, and that of the real device.
    capacities: [u64; 2],
    runs: BTreeMap<usize, Attempt>,
    /// Whether the forecast expected each run to fit, where there was one.
    expected_to_fit: BTreeMap<usize, bool>,
}

impl RangeSearch {
    /// `numbers` must not be empty. If they fall, there is no forecast.
    pub fn new(numbers: Vec<u64>, capacities: [u64; 2]) -> Self {
        Self { numbers, capacities, runs: BTreeMap::new(), expected_to_fit: BTreeMap::new() }
    }

    /// Takes note of a run that [`Self::next_rows`] asked for.
    pub fn add(&mut self, row: usize, attempt: Attempt) {
        self.runs.insert(row, attempt);
    }

    /// The largest value that has been seen to fit.
    pub fn largest(&self) -> Option<usize> {
        self.runs.iter().rfind(|(_, run)| run.fits).map(|(&row, _)| row)
    }

    /// The largest that has been seen to fit with no retries.
    pub fn largest_without_retries(&self) -> Option<usize> {
        self.runs.iter().rfind(|(_, run)| run.fits && run.retries() == 0).map(|(&row, _)| row)
    }

    /// The rows to run next, which may run at the same time. There are none once the answer is known.
    pub fn next_rows(&mut self) -> Vec<usize> {
        let forecasts = self.forecasts();
        let expect = |row: usize| {
            let replays =
                forecasts.iter().map(|it| it.replay(self.numbers[row] as f64, self.capacities));
            let replays: Vec<_> = replays.collect();
            Expected {
                fits: replays.iter().flatten().all(|replay| !replay.oom),
                retries: replays.iter().any(|[limited, _]| limited.retries > 0),
            }
        };
        let forecast = (!forecasts.is_empty()).then_some(&expect as &dyn Fn(usize) -> Expected);
        let rows = self.choose(forecast);
        let expected = rows.iter().filter_map(|&row| Some((row, forecast?(row).fits)));
        self.expected_to_fit.extend(expected.collect::<Vec<_>>());
        rows
    }

    /// One for each device, from the two largest runs that fit.
    fn forecasts(&self) -> Vec<Forecast<'_>> {
        let mut fitting = self.runs.iter().rev().filter(|(_, run)| run.fits);
        let (Some((&row, near)), Some((&far_row, far))) = (fitting.next(), fitting.next()) else {
            return Vec::new();
        };
        let numbers = [row, far_row].map(|row| self.numbers[row] as f64);
        let is_usable = numbers[0] > numbers[1] && near.devices.len() == far.devices.len();
        let devices = near.devices.iter().zip(&far.devices).filter(|_| is_usable);
        devices.map(|(near, far)| Forecast::new(near, far, numbers)).collect()
    }

    fn choose(&self, forecast: Option<&dyn Fn(usize) -> Expected>) -> Vec<usize> {
        let is_new = |row: &usize| *row < self.numbers.len() && !self.runs.contains_key(row);
        let Some(best) = self.largest() else {
            let first = if self.runs.is_empty() { self.first_rows() } else { vec![0] };
            return first.into_iter().filter(is_new).collect();
        };
        let above = || self.runs.range(best + 1..).map(|(&row, _)| row);
        let nearest_failure = above().next().unwrap_or(self.numbers.len());
        let Some(forecast) = forecast else {
            return Vec::from_iter(Some(best.midpoint(nearest_failure)).filter(is_new));
        };

        let surprises = |fits: bool| {
            let runs = self.runs.iter().filter(|(_, run)| run.fits == fits);
            runs.filter(|(row, _)| self.expected_to_fit.get(row) == Some(&!fits)).count() as u32
        };
        let leap = |surprises: u32| 1usize << surprises.saturating_sub(1).min(usize::BITS - 2);
        // Beyond a failure that the forecast does not explain, it is not trusted.
        let unexplained = above().find(|&row| forecast(row).fits);
        let end = match unexplained {
            Some(row) => row.saturating_sub(leap(surprises(false))).max(best.midpoint(row)) + 1,
            None => self.numbers.len(),
        };
        let largest = |start: usize, end: usize, is_good: &dyn Fn(Expected) -> bool| {
            last_where(start..end, |row| is_new(&row) && is_good(forecast(row)))
        };
        let smooth = self.largest_without_retries();
        let smoother =
            |end| largest(smooth.map_or(0, |row| row + 1), end, &|it| it.fits && !it.retries);

        if self.expected_to_fit.is_empty()
            && let Some(row) = smoother(end)
        {
            return vec![row];
        }
        if let Some(row) = largest(best + 1, end, &|expected| expected.fits) {
            let next = Some(row + 1)
                .filter(|next| is_new(next) && unexplained.is_none() && !forecast(*next).fits);
            return [row].into_iter().chain(next).collect();
        }
        let next = (best + leap(surprises(true))).min(best.midpoint(nearest_failure)).max(best + 1);
        if is_new(&next) {
            return vec![next];
        }
        // The first such run may have had retries after all, and then a second one is due in any case.
        let retried = self.runs.values().filter(|run| run.fits && run.retries() > 0).count();
        let has_none_near = smooth.is_none_or(|row| !self.expected_to_fit.contains_key(&row));
        let is_due = self.runs.len() < USUAL_RUNS || has_none_near && retried < USUAL_RUNS / 2;
        Vec::from_iter(is_due.then(|| smoother(best)).flatten())
    }

    /// A batch of 1 takes other paths through PyTorch than larger ones, so it is no base for a forecast.
    fn first_rows(&self) -> Vec<usize> {
        let from = |least: u64| self.numbers.iter().position(|&number| number >= least);
        let first = from(2).unwrap_or(0);
        let second = from(self.numbers[first].saturating_mul(2)).unwrap_or(self.numbers.len() - 1);
        [first].into_iter().chain(Some(second).filter(|&row| row != first)).collect()
    }
}

/// The last of `rows` that is good. Good rows need not be consecutive, since a larger request can leave
/// less fragmentation.
fn last_where(
    rows: std::ops::Range<usize>,
    is_good: impl Fn(usize) -> bool + Copy,
) -> Option<usize> {
    let stride = rows.len().div_ceil(MAX_REPLAYS).max(1);
    if stride == 1 {
        return rows.rev().find(|&row| is_good(row));
    }
    let coarse = rows.clone().step_by(stride).rev().find(|&row| is_good(row));
    let start = coarse.unwrap_or(rows.start);
    last_where(start..rows.end.min(start + 2 * stride), is_good).or(coarse)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches 1 to 256 with a forecast that does not learn. Returns the answer and the number of runs.
    fn search(
        fits: impl Fn(u64) -> bool,
        expects: Option<&dyn Fn(u64) -> bool>,
    ) -> (Option<u64>, usize) {
        let mut search = RangeSearch::new((1..=256).collect(), [0, 0]);
        loop {
            let has_two = search.runs.values().filter(|run| run.fits).count() >= 2;
            let expect = |row: usize| Expected {
                fits: expects.is_some_and(|it| it(row as u64 + 1)),
                retries: false,
            };
            let forecast =
                (has_two && expects.is_some()).then_some(&expect as &dyn Fn(usize) -> Expected);
            let rows = search.choose(forecast);
            if rows.is_empty() {
                return (search.largest().map(|row| row as u64 + 1), search.runs.len());
            }
            for row in rows {
                assert!(!search.runs.contains_key(&row));
                search.expected_to_fit.extend(forecast.map(|it| (row, it(row).fits)));
                search.add(row, Attempt { fits: fits(row as u64 + 1), devices: Vec::new() });
            }
        }
    }

    #[test]
    fn a_true_forecast_finds_a_fit_beyond_a_failure_in_few_runs() {
        let fits = |batch| batch <= 90 || batch == 93;
        assert_eq!(search(fits, Some(&fits)), (Some(93), 4));
    }

    #[test]
    fn every_boundary_is_found_however_wrong_the_forecast_is() {
        for limit in 0..=256 {
            let answer = Some(limit).filter(|&limit| limit > 0);
            assert_eq!(search(|batch| batch <= limit, None).0, answer);
            for expected in
                [0, limit / 2, limit.saturating_sub(1), limit, limit + 1, limit + 40, 256]
            {
                let (found, runs) =
                    search(|batch| batch <= limit, Some(&|batch| batch <= expected));
                assert_eq!(found, answer, "{limit} {expected}");
                assert!(
                    runs <= if limit.abs_diff(expected) <= 1 { 6 } else { 20 },
                    "{limit} {expected} {runs}"
                );
            }
        }
    }

    #[test]
    fn a_long_range_is_searched_coarsely_first() {
        assert_eq!(last_where(0..1_000_000, |row| row <= 654_321), Some(654_321));
        assert_eq!(last_where(5..1_000_000, |_| false), None);
    }
}
