//! Replays a script as it was recorded: to settle what the trace leaves open, and to check the model.

use std::cmp::Reverse;

use memgauge_trace::Action;

use crate::model::Call;
use crate::replay::Player;
use crate::script::Op;
use crate::{Limits, Order, Outcome, Rules, Script, Settings};

/// Each doubt is tried on copies of the model. Past so much copying, the likeliest reading is taken.
const MAX_WORK: usize = 200_000_000;

/// Of a long run of late frees, only so many are tried as having finished by themselves.
const MAX_SPLITS: usize = 16;

/// How well the model reproduces what happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fidelity {
    /// The rules that reproduce it best.
    pub rules: Rules,
    /// And the limits.
    pub limits: Limits,
    /// How the replay went.
    pub outcome: Outcome,
    /// The requests.
    pub requests: u64,
    /// Those that got the recorded address, or failed as recorded.
    pub same_placements: u64,
    /// Those before which the calls of the driver were the recorded ones.
    pub same_calls: u64,
    /// Releases that looked like retries, and had to be read as the job's own.
    strains: u64,
}

impl Fidelity {
    /// Whether every address and every segment is as recorded.
    pub fn is_exact(&self) -> bool {
        self.same_placements == self.requests && self.same_calls == self.requests
    }
}

impl Script {
    /// Finds the rules that fit, and the limits: the `likely` ones, or the `possible`. `first` is
    /// the order to prefer where both do. `None` if over 20,000 blocks are free or waiting at once.
    pub fn calibrate(
        &mut self,
        settings: &Settings,
        (likely, possible): (Limits, Option<Limits>),
        first: Order,
        is_ascend: bool,
    ) -> Option<Fidelity> {
        let usual = Rules { order: first, padding: 0, aligns: false, descends: self.descends() };
        let other = if first == Order::Creation { Order::Address } else { Order::Creation };
        let [usual, other] = match is_ascend {
            true => [32, 0].map(|padding| Rules {
                order: Order::Address,
                padding,
                aligns: true,
                ..usual
            }),
            false => [usual, Rules { order: other, ..usual }],
        };
        let mut best = self.follow(settings, usual, likely)?;
        let others = possible.into_iter().flat_map(|it| [(usual, it), (other, it)]);
        for (rules, limits) in [(other, likely)].into_iter().chain(others) {
            if !best.0.is_exact() || best.0.strains > 0 {
                let next = self.follow(settings, rules, limits)?;
                best = std::cmp::max_by_key(next, best, |it| {
                    (it.0.same_placements + it.0.same_calls, Reverse(it.0.strains))
                });
            }
        }
        (self.ops, self.doubts) = (best.1, Vec::new());
        Some(best.0)
    }

    /// Gives the ops too, with every doubt settled.
    fn follow(
        &self,
        settings: &Settings,
        rules: Rules,
        limits: Limits,
    ) -> Option<(Fidelity, Vec<Op>)> {
        let requests = self.addresses.len() as u64;
        let mut fidelity = Fidelity {
            rules,
            limits,
            outcome: Outcome::default(),
            requests,
            same_placements: 0,
            same_calls: 0,
            strains: 0,
        };
        let mut ops = self.ops.clone();
        let mut player = Player::new(self, settings, rules, limits, true)?;
        player.allocator.log = Some(Vec::new());
        let (mut doubts, mut work) = (self.doubts.iter().peekable(), 0);
        let (mut request, mut calls, mut oom) = (0, &self.calls[..], false);
        for place in 0..ops.len() {
            (!player.is_tangled()).then_some(())?;
            let recorded = &calls[..calls.iter().take_while(|it| it.0 == request).count()];
            let taken = recorded
                .iter()
                .find(|it| matches!(it.1.0, Action::SegmentAlloc | Action::SegmentMap));
            player.allocator.hint = taken.map(|it| it.1.1);
            if let Some(doubt) = doubts.next_if(|it| it.ops.start == place) {
                let readings = readings(&ops[doubt.ops.clone()], doubt.is_likely);
                work += readings.len() * (request + 1000);
                let fits = |reading: &&Vec<Op>| {
                    let (mut player, retries) = (player.clone(), player.allocator.retries);
                    let mut answers = reading.iter().filter_map(|&op| Some((op, player.play(op)?)));
                    let is_placed =
                        answers.next().is_some_and(|it| self.is_as_recorded(request, it.0, it.1));
                    // Only a retry waits for streams.
                    let waits = matches!(reading.last(), Some(Op::Free(_)));
                    is_placed
                        && (!waits || player.allocator.retries > retries)
                        && same_calls(&mut player, recorded)
                };
                let found = readings.iter().filter(|_| work < MAX_WORK).find(fits);
                let reading = found.unwrap_or(&readings[0]);
                fidelity.strains += u64::from(doubt.is_likely && reading.contains(&Op::EmptyCache));
                ops[doubt.ops.clone()].copy_from_slice(reading);
            }
            let Some(address) = player.play(ops[place]) else { continue };
            fidelity.same_placements +=
                u64::from(self.is_as_recorded(request, ops[place], address));
            fidelity.same_calls += u64::from(same_calls(&mut player, recorded));
            oom |= address.is_none() && self.ends_the_job(ops[place], request);
            (request, calls) = (request + 1, &calls[recorded.len()..]);
        }
        Some((Fidelity { outcome: player.outcome(oom), ..fidelity }, ops))
    }

    #[inline]
    fn is_as_recorded(&self, number: usize, request: Op, address: Option<u64>) -> bool {
        address
            == Some(self.addresses[number])
                .filter(|_| !matches!(request, Op::Request { failed: true, .. }))
    }
}

/// Compares and empties the log. The order within a flush is not modelled.
#[inline]
fn same_calls(player: &mut Player, recorded: &[(usize, Call)]) -> bool {
    let Some(log) = player.allocator.log.as_mut().filter(|it| !it.is_empty()) else {
        return recorded.is_empty();
    };
    let mut recorded: Vec<_> = recorded.iter().map(|it| it.1).collect();
    recorded.sort_unstable();
    log.sort_unstable();
    log.drain(..).eq(recorded)
}

/// The ways to read a doubt's ops, the likeliest first.
fn readings(ops: &[Op], is_likely_pressure: bool) -> Vec<Vec<Op>> {
    let [frees @ .., _, request] = ops else { return vec![ops.to_vec()] };
    let splits = (0..frees.len().min(MAX_SPLITS)).chain([frees.len()]);
    let mut readings: Vec<_> =
        splits.map(|at| [&frees[..at], &[Op::Nothing, *request], &frees[at..]].concat()).collect();
    let failed = matches!(request, Op::Request { failed: true, .. });
    let own = [frees, &[Op::EmptyCache, *request]].concat();
    readings.insert(if is_likely_pressure || failed { readings.len() } else { 0 }, own);
    readings
}
