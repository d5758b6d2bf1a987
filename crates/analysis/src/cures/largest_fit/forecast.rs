//! Predicts a dry run from two others that differ from it in one number.
//!
//! The two runs make the same requests with other sizes. Each dimension of each tensor is extrapolated,
//! and the result is replayed, so the prediction includes fragmentation.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use memgauge_allocator::{Outcome, Script};
use memgauge_trace::{Action, EstimateCause, Event, StackId, Trace};

use crate::cures::allocator_settings::{self, setup::Setup};
use crate::index::device::{DeviceIndex, ProcessIndex, StackIndex};

/// A size that grows faster than this power of the number is taken to follow a power law, as the
/// pixels of an image follow its side. Any other is taken to be linear.
const MAX_LINEAR_EXPONENT: f64 = 1.25;

struct Request {
    /// What the request has in common with the same one in another run.
    key: u64,
    size: u64,
    /// The dimensions of its tensor, or else just its size.
    dimensions: Box<[u64]>,
    /// Whether it is for a workspace that cuDNN can do without.
    is_optional: bool,
}

/// What one simulated device was asked for in a dry run.
pub struct Requests {
    setup: Setup,
    requests: Vec<Request>,
    /// How often the allocator released its cache, or refused a request that the job did without.
    pub(super) retries: u64,
}

impl std::fmt::Debug for Requests {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} requests", self.requests.len())
    }
}

impl Requests {
    /// One entry for each simulated device of a trace.
    pub fn of(trace: &Trace) -> Vec<Self> {
        let stacks = StackIndex::new(trace, false);
        let devices = ProcessIndex::new(&stacks).devices;
        devices.iter().filter(|it| it.history.simulated).filter_map(Self::of_device).collect()
    }

    fn of_device(index: &DeviceIndex<'_>) -> Option<Self> {
        let (trace, setup) = (index.trace, allocator_settings::setup_of(index)?);
        let estimates = trace.estimates().into_iter();
        let workspaces = estimates.filter(|it| it.cause == EstimateCause::Convolution);
        let workspaces: foldhash::HashSet<_> = workspaces.map(|it| it.block_bytes).collect();
        let mut lines = HashMap::<StackId, u64>::default();
        let request = |event: Event| {
            let line = *lines.entry(event.stack).or_insert_with(|| {
                let frames = trace.stacks.frames(event.stack).map(|it| (it.name, it.line));
                FixedState::default().hash_one(frames.collect::<Vec<_>>())
            });
            let context = trace.contexts.get(event.details.context);
            let path = |layer| Some(&trace.modules.get(&trace.named_module(layer)?)?.path);
            let shape = trace.contexts.shape(event.details.shape);
            let form = shape.map(|it| (&it.dtype, it.sizes.len()));
            let key = (line, path(context.layer), path(context.forward_layer), form);
            Request {
                key: FixedState::default().hash_one(key),
                size: event.size,
                dimensions: shape.map_or([event.size].into(), |shape| shape.sizes.clone()),
                is_optional: workspaces.contains(&event.size),
            }
        };
        let position = setup.fatal_failure.map_or(index.usage.highest, |failure| failure.position);
        let events = index.history.stretches[position.stretch].events.iter();
        let events = events.filter(|event| matches!(event.action, Action::Alloc | Action::Oom));
        let retries = setup.fidelity.outcome.retries.max(index.usage.failures.len() as u64);
        Some(Self { requests: events.map(request).collect(), retries, setup })
    }

    /// Whether the same requests succeed on a device of another size.
    pub(super) fn succeed_on(&self, capacity: u64) -> bool {
        let script = self.script(self.requests.iter().map(|request| request.size));
        !self.replay(&script, capacity).oom
    }

    fn script(&self, sizes: impl Iterator<Item = u64>) -> Script {
        self.setup.script.resized(sizes.zip(self.requests.iter().map(|it| it.is_optional)))
    }

    fn replay(&self, script: &Script, capacity: u64) -> Outcome {
        let setup = &self.setup;
        setup.replay_other(script, &setup.settings, setup.limits_on_a_device_of(capacity))
    }
}

/// A device's requests in two runs. The run that is nearer to the answer gives their order.
pub(super) struct Forecast<'a> {
    near: &'a Requests,
    /// For each of those requests, the same one in the other run.
    partners: Vec<Option<&'a Request>>,
    /// The number in the near run, and in the other.
    numbers: [f64; 2],
}

impl<'a> Forecast<'a> {
    pub fn new(near: &'a Requests, far: &'a Requests, numbers: [f64; 2]) -> Self {
        let mut by_key = HashMap::<u64, (usize, Vec<&Request>)>::default();
        far.requests.iter().for_each(|it| by_key.entry(it.key).or_default().1.push(it));
        let partner = |request: &Request| {
            // One run may repeat a loop more often, as when it accumulates more gradients.
            let (used, same) = by_key.get_mut(&request.key)?;
            Some(same[std::mem::replace(used, *used + 1) % same.len()])
        };
        Self { near, partners: near.requests.iter().map(partner).collect(), numbers }
    }

    /// How a run with `number` would go on devices of these sizes.
    pub fn replay<const N: usize>(&self, number: f64, capacities: [u64; N]) -> [Outcome; N] {
        let sizes = self.near.requests.iter().zip(&self.partners).map(|(request, partner)| {
            let pairs = request.dimensions.iter().zip(partner.iter().flat_map(|it| &it.dimensions));
            let changed = pairs.filter(|&(near, far)| near != far && *near > 0);
            let growth = changed.map(|(&near, &far)| {
                extrapolate([near as f64, far as f64], self.numbers, number) / near as f64
            });
            (request.size as f64 * growth.product::<f64>()).round() as u64
        });
        let script = self.near.script(sizes);
        capacities.map(|capacity| self.near.replay(&script, capacity))
    }
}

/// The size at `number`, given the sizes at two other numbers.
fn extrapolate([near, far]: [f64; 2], [at_near, at_far]: [f64; 2], number: f64) -> f64 {
    let exponent = (near / far).ln() / (at_near / at_far).ln();
    let size = match exponent {
        _ if exponent.is_finite() && exponent > MAX_LINEAR_EXPONENT => {
            near * (number / at_near).powf(exponent)
        }
        // A size that falls is one that varies by chance.
        _ if exponent < 0.0 => near,
        _ => near + (near - far) / (at_near - at_far) * (number - at_near),
    };
    size.round().max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dimension_follows_a_line_or_a_power() {
        let at_100 = |sizes| extrapolate(sizes, [4.0, 2.0], 100.0);
        assert_eq!(at_100([4096.0, 2048.0]), 102_400.0);
        assert_eq!(at_100([5.0, 3.0]), 101.0);
        assert_eq!(at_100([16.0, 4.0]), 10_000.0);
        assert_eq!(at_100([7.0, 9.0]), 7.0);
    }
}
