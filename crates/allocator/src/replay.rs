//! Plays a script on the model.

use crate::blocks::{BlockId, NONE};
use crate::model::Allocator;
use crate::script::Op;
use crate::{Limits, Rules, Script, Settings};

const MAX_LIST: usize = 20_000;

/// How a replay went.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The most that the allocator held.
    pub peak_reserved: u64,
    /// How often it gave back its whole cache to serve a request.
    pub retries: u64,
    /// Segments allocated, freed, mapped and unmapped.
    pub driver_calls: u64,
    /// Whether a request failed that the job had not been seen to get over. The replay ends there.
    pub oom: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Player {
    pub allocator: Allocator,
    /// The model's block for each of the script's that has been reached, while it is live.
    ids: Vec<BlockId>,
    /// The script's number for each of the allocator's pending blocks.
    waiting: Vec<u32>,
    /// Those of them whose streams have finished, as the next request will find.
    finished: Vec<u32>,
}

impl Player {
    /// With `as_recorded` it starts from the recorded segments, and otherwise from the live blocks.
    pub fn new(
        script: &Script,
        settings: &Settings,
        rules: Rules,
        limits: Limits,
        as_recorded: bool,
    ) -> Option<Self> {
        let lanes = script.lanes.iter().map(|it| (it.pool == (0, 0), it.pool == (0, 0))).collect();
        let mut allocator = Allocator::new(settings, rules, limits, lanes);
        let mut ids = if as_recorded {
            script.restore(&mut allocator)
        } else {
            script.rebuild(&mut allocator)?
        };
        ids.reserve(script.addresses.len());
        let mut player = Self { allocator, ids, waiting: Vec::new(), finished: Vec::new() };
        let pending = (0..).zip(&script.inherited).filter(|it| it.1.is_pending);
        pending.take(MAX_LIST + 1).for_each(|it| _ = player.play(Op::Wait(it.0)));
        Some(player)
    }

    /// For a request, gives the address of its block, or `Some(None)` if it failed.
    #[inline(always)]
    pub fn play(&mut self, op: Op) -> Option<Option<u64>> {
        if !self.finished.is_empty() && matches!(op, Op::Request { .. }) {
            std::mem::take(&mut self.finished).into_iter().for_each(|it| self.free(it));
        }
        let Self { allocator, ids, waiting, finished } = self;
        let mut answer = None;
        match op {
            Op::Request { size, lane, may_flush, failed } => {
                // The size of a failed request is recorded after its padding.
                let size = if failed { size.saturating_sub(allocator.rules.padding) } else { size };
                let id = allocator.allocate(size, lane, may_flush);
                answer = Some(id.map(|it| allocator.blocks[it].address));
                // What follows in the trace is how the job went on without it.
                id.filter(|_| failed).inspect(|&it| allocator.free(it));
                ids.push(id.filter(|_| !failed).unwrap_or(NONE));
                if std::mem::take(&mut allocator.has_waited) {
                    finished.clone_from(waiting);
                }
            }
            Op::Wait(number) if ids[number as usize] != NONE && !waiting.contains(&number) => {
                allocator.pending.push(ids[number as usize]);
                waiting.push(number);
            }
            Op::Free(number) => {
                self.free(number);
                return None;
            }
            Op::EmptyCache => {
                allocator.flush();
                allocator.has_waited = false;
            }
            Op::Abandon(lane) => allocator.lanes[lane as usize].1 = true,
            Op::Wait(_) | Op::Nothing => {}
        }
        // A flush has waited for them, and so freed them before their time.
        if allocator.pending.len() != waiting.len() {
            waiting.drain(..).for_each(|number| ids[number as usize] = NONE);
        }
        answer
    }

    #[inline(always)]
    fn free(&mut self, number: u32) {
        if let Some(place) = self.waiting.iter().position(|&it| it == number) {
            self.waiting.swap_remove(place);
            self.allocator.pending.swap_remove(place);
        }
        match std::mem::replace(&mut self.ids[number as usize], NONE) {
            NONE => {}
            id => self.allocator.free(id),
        }
    }

    /// Whether its lists are so long that each operation would be slow. Real ones have hundreds.
    pub fn is_tangled(&self) -> bool {
        self.waiting.len().max(self.allocator.blocks.longest).max(self.allocator.lanes.len())
            > MAX_LIST
    }

    pub fn outcome(&self, oom: bool) -> Outcome {
        let Allocator { peak_reserved, retries, driver_calls, .. } = self.allocator;
        Outcome { peak_reserved, retries, driver_calls, oom }
    }
}

impl Script {
    /// Replays the job as if it had been started under `settings`.
    pub fn replay(&self, settings: &Settings, rules: Rules, limits: Limits) -> Outcome {
        let Some(mut player) = Player::new(self, settings, rules, limits, false) else {
            return Outcome { oom: true, ..Outcome::default() };
        };
        let mut requests = 0;
        for &op in &self.ops {
            let Some(address) = player.play(op) else { continue };
            if address.is_none() && self.ends_the_job(op, requests) {
                return player.outcome(true);
            }
            requests += 1;
        }
        player.outcome(false)
    }

    /// Whether the job would not get over the failure of this request.
    pub(crate) fn ends_the_job(&self, request: Op, number: usize) -> bool {
        !matches!(request, Op::Request { failed: true, .. }) || self.fatal == Some(number)
    }
}
