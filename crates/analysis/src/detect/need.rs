//! How much memory a job that failed would have needed.

use std::collections::BTreeMap;

use super::causes::general;
use super::causes::scene::Scene;
use crate::index::kinds::Kind;
use crate::index::lifetimes::Lifetime;
use crate::index::total;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Need {
    /// The peak of the job's tensors. Depending on `basis`, it may be an estimate or a lower bound.
    pub bytes: u64,
    pub basis: Basis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// The dry run was repeated with no limit.
    Rerun { is_complete: bool },
    /// The rest of the iteration is taken to go as an earlier one did.
    EarlierIteration,
    /// The job has yet to create these bytes of gradients and optimizer state.
    StillToCome(u64),
    /// Only what was live and the failed request are known.
    Unknown,
}

impl Need {
    pub fn of(scene: &Scene<'_, '_>, is_fatal: bool) -> Self {
        if let Some(rerun) = scene.index.rerun().filter(|_| is_fatal) {
            // With no limit, an earlier attempt succeeds, and the job may never need all it does here.
            return Self {
                bytes: rerun.peak_requested_bytes,
                basis: Basis::Rerun { is_complete: rerun.is_complete },
            };
        }
        let state = general::model_state(scene);
        let present =
            total([Kind::Gradients, Kind::OptimizerState].map(|kind| scene.bytes_of_kind(kind)));
        let to_come = total([state.gradients, state.optimizer_state]).saturating_sub(present);
        let lasting = [Kind::Communication, Kind::Other, Kind::BeforeRecording]
            .map(|kind| scene.bytes_of_kind(kind));
        let at_update =
            total([state.parameters, state.gradients, state.optimizer_state, total(lasting)]);
        let is_before_first_update = scene.index.trace.steps.count() == 0 && to_come > 0;
        match rise_in_an_earlier_iteration(scene).map(|rise| scene.bytes.saturating_add(rise)) {
            bytes if is_before_first_update && at_update > bytes.unwrap_or(scene.bytes) => {
                Self { bytes: at_update, basis: Basis::StillToCome(to_come) }
            }
            Some(bytes) => Self { bytes, basis: Basis::EarlierIteration },
            None => Self { bytes: scene.bytes, basis: Basis::Unknown },
        }
    }

    /// Whether the figure covers the rest of the iteration.
    pub fn is_whole(self) -> bool {
        matches!(self.basis, Basis::Rerun { is_complete: true } | Basis::EarlierIteration)
    }
}

/// The request of an earlier iteration that corresponds to the failed one.
pub struct EarlierRequest<'a> {
    pub block: &'a Lifetime,
    /// How many times as large the failed request is. It is at least 1.
    pub scale: f64,
}

pub fn same_request_earlier<'a>(scene: &Scene<'a, '_>) -> Option<EarlierRequest<'a>> {
    let (index, request) = (scene.index, &scene.request.as_ref()?.lifetime);
    let is_alike = |block: &&Lifetime| {
        (block.stack, block.details.context) == (request.stack, request.details.context)
    };
    let earlier = index.allocated_between(0, scene.iteration_start);
    let latest =
        earlier.iter().rfind(is_alike).filter(|_| index.roles.of(request.stack).has_python)?;
    let position = index
        .allocated_between(scene.iteration_start, scene.moment)
        .iter()
        .filter(is_alike)
        .count();
    let that_iteration =
        index.allocated_between(index.iteration_start(latest.from), scene.iteration_start);
    let block = that_iteration.iter().filter(is_alike).nth(position).unwrap_or(latest);
    Some(EarlierRequest { block, scale: (request.size as f64 / block.size.max(1) as f64).max(1.0) })
}

/// How far memory went on rising after the same request in an earlier iteration, scaled to this one.
fn rise_in_an_earlier_iteration(scene: &Scene<'_, '_>) -> Option<u64> {
    let EarlierRequest { block: same, scale } = same_request_earlier(scene)?;
    let earlier = scene.index.allocated_between(0, scene.iteration_start);

    // What is still live, such as optimizer state, is counted already and will not be allocated again.
    let mut changes = BTreeMap::<u64, i128>::new();
    for block in earlier.iter().filter(|it| it.until > same.from && it.until <= scene.moment) {
        if block.from > same.from {
            *changes.entry(block.from).or_default() += i128::from(block.size);
        }
        *changes.entry(block.until).or_default() -= i128::from(block.size);
    }
    let levels = changes.values().scan(0, |level, change| {
        *level += change;
        Some(*level)
    });
    Some((levels.max().unwrap_or(0).max(0) as f64 * scale) as u64)
}
