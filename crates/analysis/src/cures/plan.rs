//! The cheapest combination of cures that fits a device.
//!
//! More GPUs cost the most, then less precision, then time. Within those, fewer changes are better.

use super::advisor::{Advisor, Options, mildest};
use super::change::Change;
use super::schedule::Bound;

/// For each cure, the setting that is used.
type Choice<'a, 'b> = Vec<Option<&'b Change<'a>>>;

pub enum Plan<'a> {
    /// The list is empty if the job fits as it is.
    Fits(Vec<Change<'a>>),
    /// Nothing fits, and these changes come closest.
    NothingFits(Vec<Change<'a>>),
}

pub fn cheapest<'a>(advisor: &Advisor<'a>, capacity: u64) -> Plan<'a> {
    if advisor.fits(&[], capacity) {
        return Plan::Fits(Vec::new());
    }
    let mut cures = advisor.cures.clone();
    cures.extend(advisor.expandable_segments().map(|trial| vec![Change::Allocator(trial)]));
    let search = Search { advisor, cures: &cures, capacity };
    let starts = search.starts();
    let owned = |choice: Choice<'a, '_>| choice.into_iter().flatten().cloned().collect();
    let mut possible =
        starts.iter().filter(|it| search.corners(it).iter().any(|it| search.fits(it)));
    match possible.find_map(|start| search.fastest(start)) {
        Some(choice) => Plan::Fits(owned(search.pruned(choice))),
        None => {
            let corners = starts.iter().flat_map(|start| search.corners(start));
            let closest = corners.min_by_key(|choice| {
                let changes = changes(choice);
                advisor
                    .peak_at(&changes, Bound::Likely)
                    .saturating_add(advisor.added_overhead(&changes))
            });
            Plan::NothingFits(closest.map(owned).unwrap_or_default())
        }
    }
}

fn changes<'a, 'b>(choice: &Choice<'a, 'b>) -> Vec<&'b Change<'a>> {
    choice.iter().flatten().copied().collect()
}

struct Search<'a, 'b> {
    advisor: &'b Advisor<'a>,
    cures: &'b [Options<'a>],
    capacity: u64,
}

impl<'a, 'b> Search<'a, 'b> {
    fn fits(&self, choice: &Choice<'a, 'b>) -> bool {
        self.advisor.fits(&changes(choice), self.capacity)
    }

    /// Every choice that differs from `start` only in the cures that `varies` accepts. `settings` gives
    /// the settings to try for one of them, besides leaving it out.
    fn combinations(
        &self,
        start: &Choice<'a, 'b>,
        varies: impl Fn(&Change<'a>) -> bool,
        settings: impl Fn(&'b Options<'a>) -> &'b [Change<'a>],
    ) -> Vec<Choice<'a, 'b>> {
        let mut choices = vec![start.clone()];
        for (row, options) in self.cures.iter().enumerate().filter(|(_, it)| varies(&it[0])) {
            let settings = [None].into_iter().chain(settings(options).iter().map(Some));
            let with = |choice: &Choice<'a, 'b>, setting| {
                let mut choice = choice.clone();
                choice[row] = setting;
                choice
            };
            choices =
                settings.flat_map(|it| choices.iter().map(move |old| with(old, it))).collect();
        }
        choices
    }

    /// The choices of GPUs and precision, the cheapest first. All other cures are at their strongest.
    fn starts(&self) -> Vec<Choice<'a, 'b>> {
        let strongest = self.cures.iter().map(|options| options.last()).collect();
        let is_costly = |it: &Change<'_>| it.loses_precision() || matches!(it, Change::Shard(_));
        let mut starts = self.combinations(&strongest, is_costly, |options| options);
        // bitsandbytes cannot update sharded tensors.
        starts.retain(|choice| {
            let has = |name| choice.iter().flatten().any(|change| change.name() == name);
            !(has("shard") && has("optimizer_8bit"))
        });
        starts.sort_by_key(|choice| {
            let changes = choice.iter().flatten();
            let gpus: u32 = changes.clone().map(|change| change.added_gpus()).sum();
            let is_8bit = changes.clone().any(|it| matches!(it, Change::Optimizer8Bit(_)));
            (
                gpus,
                changes.clone().filter(|it| it.loses_precision()).count(),
                is_8bit,
                changes.count(),
            )
        });
        starts
    }

    /// Accumulation and chunks add gradients of their own, so the least memory may be without them.
    fn corners(&self, start: &Choice<'a, 'b>) -> Vec<Choice<'a, 'b>> {
        let mut corners = self.combinations(start, is_trade_off, |it| &it[it.len() - 1..]);
        corners.reverse();
        corners
    }

    fn time(&self, choice: &Choice<'a, 'b>) -> f64 {
        choice.iter().flatten().map(|change| change.added_time(self.advisor.job)).sum()
    }

    /// Tries each batch with and without chunks, with the fewest checkpoints that it needs.
    fn fastest(&self, start: &Choice<'a, 'b>) -> Option<Choice<'a, 'b>> {
        let checkpoint = self.cures.iter().position(|it| matches!(it[0], Change::Checkpoint(_)));
        let mut best: Option<(f64, Choice<'a, 'b>)> = None;
        for mut choice in self.combinations(start, is_trade_off, |options| options) {
            let mut without = choice.clone();
            checkpoint.inspect(|&row| without[row] = None);
            let is_faster = |time| best.as_ref().is_none_or(|(least, _)| time < *least);
            if is_faster(self.time(&without)) && self.fits(&choice) {
                checkpoint.inspect(|&row| self.weaken(&mut choice, row));
                let time = self.time(&choice);
                if is_faster(time) {
                    best = Some((time, choice));
                }
            }
        }
        best.map(|(_, choice)| choice)
    }

    /// Gives one cure its mildest setting that still fits, which may be none.
    fn weaken(&self, choice: &mut Choice<'a, 'b>, row: usize) {
        let Some(current) = choice[row] else { return };
        let milder = self.cures[row].iter().take_while(|&it| !std::ptr::eq(it, current));
        let settings: Vec<_> =
            [None].into_iter().chain(milder.chain([current]).map(Some)).collect();
        let with = |setting: &Option<&'b Change<'a>>| {
            let mut other = choice.clone();
            other[row] = *setting;
            self.fits(&other)
        };
        choice[row] =
            if with(&None) { None } else { *mildest(&settings, with).unwrap_or(&Some(current)) };
    }

    /// Leaves out what is not needed, starting with what costs time.
    fn pruned(&self, mut choice: Choice<'a, 'b>) -> Choice<'a, 'b> {
        let mut rows: Vec<_> = (0..self.cures.len()).rev().collect();
        rows.sort_by_key(|&row| self.cures[row][0].added_time(self.advisor.job) == 0.0);
        rows.into_iter().for_each(|row| self.weaken(&mut choice, row));
        choice
    }
}

fn is_trade_off(change: &Change<'_>) -> bool {
    match change {
        Change::SmallerBatch(batch) => !batch.is_inference,
        Change::ChunkLoss(_) => true,
        _ => false,
    }
}
