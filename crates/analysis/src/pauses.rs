//! The time that Python's collector took: on each rank, and from the job as a whole.

use std::collections::BTreeMap;

use memgauge_trace::{Trace, fact, stat};
use serde::Serialize;

use crate::{Finding, FindingKind, total};

/// A shorter pause is not kept by its step: every rank has some of those in every step.
const LONG_US: u64 = 1000;

/// What Python's collector cost the job. The first step is left out, as it is start-up.
#[derive(Debug, Clone, Serialize)]
pub struct GcPauses {
    /// From the end of the first step to the end of the last.
    pub elapsed_us: u64,
    /// The longest pause of any rank in each step, added up, as the others wait for it.
    pub lost_us: u64,
    /// Each process.
    pub ranks: Vec<RankPauses>,
}

/// One process's pauses.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct RankPauses {
    /// Its rank.
    pub rank: u32,
    /// Their sum.
    pub pause_us: u64,
    /// The most in one step.
    pub longest_us: u64,
}

/// What a summary keeps of them.
#[derive(Debug)]
pub struct Pauses {
    elapsed_us: u64,
    short_us: u64,
    /// By step.
    long_us: Vec<(u64, u64)>,
    /// In full collections that something called for.
    asked_us: u64,
    /// The value of `gc`, if memgauge ran the collector.
    schedule: Option<String>,
}

impl Pauses {
    pub fn of(trace: &Trace) -> Option<Self> {
        let (series, ends) =
            (trace.steps.series(None, stat::GC_PAUSE_US)?, &trace.steps.end_times_us);
        let by_step =
            series.steps.iter().copied().zip(series.values.iter().copied()).filter(|it| it.0 > 1);
        let (long_us, short): (Vec<_>, Vec<_>) = by_step.partition(|it| it.1 >= LONG_US);
        // Under a size cap, steps may be missing.
        let consecutive =
            (1..ends.steps.len()).filter(|&it| ends.steps[it] - ends.steps[it - 1] == 1);
        let span = *ends.values.first()?..*ends.values.last()?;
        let asked = trace.gc_pauses.iter().filter(|it| it.asked && span.contains(&it.start_us));
        let pauses = Self {
            elapsed_us: total(
                consecutive.map(|it| ends.values[it].saturating_sub(ends.values[it - 1])),
            ),
            short_us: total(short.iter().map(|it| it.1)),
            long_us,
            asked_us: total(asked.map(|it| it.duration_us)),
            schedule: trace.fact(None, fact::GC).map(str::to_owned),
        };
        (pauses.elapsed_us > 0).then_some(pauses)
    }

    fn total_us(&self) -> u64 {
        total(self.long_us.iter().map(|it| it.1)).saturating_add(self.short_us)
    }
}

/// The job's figures, and a finding if they matter.
pub fn of_job(ranks: &[(u32, &Pauses)]) -> Option<(GcPauses, Option<Finding>)> {
    let &(worst_rank, worst) = ranks.iter().rev().max_by_key(|it| it.1.total_us())?;
    let mut by_step = BTreeMap::<u64, u64>::new();
    for &(step, pause_us) in ranks.iter().flat_map(|it| &it.1.long_us) {
        by_step.entry(step).and_modify(|it| *it = pause_us.max(*it)).or_insert(pause_us);
    }
    let short_us = ranks.iter().map(|it| it.1.short_us).max()?;
    let of_rank = |&(rank, pauses): &(u32, &Pauses)| RankPauses {
        rank,
        pause_us: pauses.total_us(),
        longest_us: pauses.long_us.iter().map(|it| it.1).max().unwrap_or(0),
    };
    let job = GcPauses {
        elapsed_us: ranks.iter().map(|it| it.1.elapsed_us).max()?,
        lost_us: total(by_step.values().copied()).saturating_add(short_us),
        ranks: ranks.iter().map(of_rank).collect(),
    };

    // One long pause says nothing of how often they come.
    let longest_us = by_step.values().copied().max().unwrap_or(0);
    let matters = job.lost_us - longest_us >= (job.elapsed_us / 50).max(50_000);
    let seconds = |micros: u64| format!("{:.2} s", micros as f64 / 1e6);
    let mut message = format!(
        "Python's collector cost the job {} of {} ({:.0}%), in pauses of up to {}.",
        seconds(job.lost_us),
        seconds(job.elapsed_us),
        job.lost_us as f64 / job.elapsed_us as f64 * 100.0,
        seconds(longest_us),
    );
    if ranks.len() > 1 {
        message += &format!(
            " No rank paused for more than {}, but each waits for all the others.",
            seconds(worst.total_us())
        );
    }
    message += match &worst.schedule {
        None if worst.asked_us > worst.total_us() / 2 => {
            " Most is in the job's own calls of gc.collect(). Remove them, and run with --gc auto."
        }
        _ => " Run with --gc auto, or give gc=\"auto\" to the session, to save most of it.",
    };
    let is_cured = worst.schedule.as_deref() == Some("auto");
    let finding =
        Finding { rank: worst_rank, ..Finding::new(FindingKind::GcStall, None, None, message) };
    Some((job, (matters && !is_cured).then_some(finding)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_in_the_same_step_cost_the_job_once_and_others_add_up() {
        let rank = |steps: [u64; 2]| Pauses {
            elapsed_us: 10_000_000,
            short_us: 7,
            long_us: steps.map(|step| (step, 150_000)).to_vec(),
            asked_us: 0,
            schedule: None,
        };
        let lost =
            |a, b| of_job(&[(0, &rank(a)), (1, &rank(b))]).map(|it| (it.0.lost_us, it.1.is_some()));
        assert_eq!(lost([4, 8], [4, 8]), Some((300_007, false)));
        assert_eq!(lost([4, 8], [5, 9]), Some((600_007, true)));
    }
}
