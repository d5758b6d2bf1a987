//! Which of the job's calls of its models are inference, and the loops that those make up.

use foldhash::{HashMap, HashSet};
use memgauge_trace::{
    Call, CallFlags, CallStart, DeviceTrace, Ending, ModuleId, Outcome, StackId, Trace,
};

use super::cursor::Cursor;

use super::step_bounds;

/// A place in the code that calls a module, or that replays a CUDA graph.
type CallSite = (StackId, Option<ModuleId>);

/// The calls that one device had events in.
pub struct Calls<'a> {
    all: &'a [Call],
    starts: &'a [CallStart],
    /// For each of `starts`, whether the call is inference.
    is_inference: Vec<bool>,
    cursor: Cursor,
}

/// Calls from one place that repeat with no step and no backward pass between them.
pub struct Loop {
    pub stack: StackId,
    pub module: Option<ModuleId>,
    pub iterations: u64,
    /// The flags of its latest call.
    pub flags: CallFlags,
    /// The moment before each iteration whose events were kept.
    pub starts: Vec<u64>,
}

/// `train` or `eval`, if the mode of a call is known.
pub fn mode(flags: CallFlags) -> Option<&'static str> {
    let modes = [(CallFlags::TRAIN_MODE, "train"), (CallFlags::EVAL_MODE, "eval")];
    modes.into_iter().find_map(|(flag, name)| flags.has(flag).then_some(name))
}

fn site_of(call: &Call) -> CallSite {
    (call.stack, call.module)
}

impl<'a> Calls<'a> {
    /// `caught_failure` is the moment of a failed request that the job survived.
    pub fn of(trace: &'a Trace, history: &'a DeviceTrace, caught_failure: Option<u64>) -> Self {
        let ran_backward =
            trace.calls.iter().filter(|call| call.flags.has(CallFlags::RAN_BACKWARD));
        // An attempt that failed never got as far as its backward pass.
        let starts = history.call_starts.iter();
        let cut_short = starts.take_while(|it| Some(it.ordinal) < caught_failure).last();
        let cut_short =
            cut_short.map(|it| &trace.calls[it.call]).filter(|it| it.flags.uses_autograd());
        let trained: HashSet<_> = ran_backward.chain(cut_short).map(site_of).collect();
        let ends = step_bounds::marked_ends(trace, history).unwrap_or_default();
        let last_step_end = ends.last().map_or(0, |end| end.moment);
        let has_finished =
            trace.capture().is_some_and(|it| it.ending == Ending::Closed(Outcome::Finished));
        let rerun = trace.reruns.iter().find(|it| it.device_index == history.device.index);
        let numbers = rerun.map_or(&[][..], |rerun| &rerun.calls_without_backward);
        let never_trained: HashSet<_> =
            trace.calls.iter().filter(|call| numbers.contains(&call.number)).map(site_of).collect();
        let has_no_optimizer =
            trace.training_setup().is_some_and(|it| it.parameter_groups.is_empty());
        let is_inference = history.call_starts.iter().map(|start| {
            let call @ Call { flags, .. } = &trace.calls[start.call];
            if !flags.uses_autograd() {
                // A frozen model builds no graph either, but only a loop makes that inference.
                return flags.has(CallFlags::STARTS_WITHOUT_AUTOGRAD) && call.module.is_some()
                    || flags.has(CallFlags::REPEATS) && !trained.contains(&site_of(call));
            }
            // A job that dies may have been about to run the graph, as a pipeline's first stage is.
            let had_its_chance = has_finished || start.ordinal < last_step_end;
            let is_evaluation = flags.has(CallFlags::EVAL_MODE)
                && (call.count > 1 || !ends.is_empty() || has_no_optimizer && rerun.is_none());
            !trained.contains(&site_of(call))
                && (had_its_chance || is_evaluation || never_trained.contains(&site_of(call)))
        });
        Self {
            cursor: Cursor::default(),
            all: &trace.calls,
            starts: &history.call_starts,
            is_inference: is_inference.collect(),
        }
    }

    /// The position, among this device's calls, of the latest one that began before `moment`.
    pub fn row_at(&self, moment: u64) -> Option<usize> {
        self.cursor.partition_point(self.starts, |start| start.ordinal < moment).checked_sub(1)
    }

    /// The latest call that began before `moment`, and whether it is inference.
    pub fn at(&self, moment: u64) -> Option<(&'a Call, bool)> {
        let row = self.row_at(moment)?;
        Some((&self.all[self.starts[row].call], self.is_inference[row]))
    }

    /// The moment at which the next call begins.
    pub fn next_start(&self, moment: u64) -> Option<u64> {
        self.starts.get(self.row_at(moment).map_or(0, |row| row + 1)).map(|start| start.ordinal)
    }

    /// Each call, with the moment before it and whether it is inference.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, &'a Call, bool)> {
        let calls = self.starts.iter().zip(&self.is_inference);
        calls.map(|(start, &is_inference)| (start.ordinal, &self.all[start.call], is_inference))
    }

    /// The moment before the first call of the iteration that `moment` is in, if there is a call since
    /// `step_start`. An iteration has each call once, and starts with the one that the job made first.
    pub fn iteration_start(&self, step_start: u64, moment: u64) -> Option<u64> {
        let mut starts = HashMap::default();
        let earlier = self.iter().rev().skip_while(|&(start, ..)| start >= moment);
        for (start, call, _) in earlier.take_while(|&(start, ..)| start >= step_start) {
            if *starts.entry(site_of(call)).or_insert(start) != start {
                break;
            }
        }
        self.iter().find_map(|(_, call, _)| starts.get(&site_of(call)).copied())
    }

    /// For each place that builds graphs and never runs them backward, the number of its first call.
    pub fn first_calls_without_backward(&self) -> Vec<u64> {
        let mut seen = HashSet::default();
        let unused = self.iter().filter(|&(_, call, is_inference)| {
            is_inference && call.flags.uses_autograd() && seen.insert(site_of(call))
        });
        unused.map(|(_, call, _)| call.number).collect()
    }

    /// Whether any call repeats within a step.
    pub fn has_repeats(&self) -> bool {
        self.all.iter().any(|call| call.flags.has(CallFlags::REPEATS))
    }

    /// The loops with no backward pass, the longest first.
    pub fn loops(&self) -> Vec<Loop> {
        let calls = self.starts.iter().map(|start| (start.ordinal, &self.all[start.call]));
        let mut loops = HashMap::<CallSite, Loop>::default();
        for ((_, call), _) in
            calls.clone().zip(&self.is_inference).filter(|(_, is_inference)| **is_inference)
        {
            if call.flags.has(CallFlags::REPEATS) {
                let Call { stack, module, flags, .. } = *call;
                loops.insert(
                    site_of(call),
                    Loop { stack, module, iterations: 0, flags, starts: Vec::new() },
                );
            }
        }
        for (moment, call) in calls.take_while(|_| !loops.is_empty()).collect::<Vec<_>>() {
            if let Some(found) = loops.get_mut(&site_of(call)) {
                found.iterations = found.iterations.max(call.count);
                found.starts.push(moment);
            }
        }
        let mut loops: Vec<_> = loops.into_values().collect();
        loops.sort_by_key(|it| (std::cmp::Reverse(it.iterations), it.starts.first().copied()));
        loops
    }
}
