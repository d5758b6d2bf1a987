//! The words of `advise`: how to apply each cure, and what it costs.

use memgauge_units::size::format;

use super::{causes, counted, cures, sentences};
use crate::cures::advisor::{Advisor, Peak, TOLERANCE};
use crate::cures::change::{Change, FORWARD_SHARE};
use crate::cures::checkpoint::{Checkpoint, has_switch, idle, repeated_share};
use crate::cures::chunk_loss::CHUNKS;
use crate::cures::job::Job;
use crate::cures::layer_groups::GroupName;
use crate::cures::optimizers::Optimizer;
use crate::cures::release::Released;
use crate::cures::remedies;
use crate::cures::shard::Shard;
use crate::cures::smaller_batch::SmallerBatch;
use crate::cures::unfinished::Coverage;
use crate::detect::causes::Problem;
use crate::detect::causes::held::Held;
use crate::detect::causes::kept::Kept;
use crate::detect::causes::outsized_tensor::OutsizedTensor;
use crate::index::batch::Batch;
use crate::index::kinds::Kind;
use crate::index::site::Site;

const MAX_PATTERNS: usize = 4;

const FREE: &str = "It costs nothing.";

/// A cure in words.
#[derive(Debug, Clone)]
pub struct Words {
    /// What to change, and where.
    pub action: String,
    /// What that costs in time, precision or GPUs.
    pub price: String,
    /// What happens to the peak.
    pub effect: String,
}

impl Words {
    /// All three parts.
    pub fn whole(&self) -> String {
        sentences![&*self.action, &*self.price, &*self.effect]
    }
}

/// Whether a range is wider than the error of any prediction.
pub fn is_wide(least: u64, likely: u64, most: u64) -> bool {
    (most - least) as f64 > likely as f64 * TOLERANCE
}

/// A peak, or its range if that is wide.
pub fn peak_or_range(least: u64, likely: u64, most: u64) -> String {
    match is_wide(least, likely, most) {
        true => format!("between {} and {}", format(least), format(most)),
        false => format(likely),
    }
}

pub(crate) fn of_change(
    advisor: &Advisor<'_>,
    change: &Change<'_>,
    site: Option<&Site>,
    before: u64,
    peak: Peak,
) -> Words {
    let (job, at) =
        (advisor.job, &site.map(|it| format!(" at {}", it.place())).unwrap_or_default());
    let (action, price) = match change {
        Change::Release(it) => (release(job, &it.what, at), FREE.into()),
        Change::Remedy(it) => (causes::describe(it.cause).whole(), FREE.into()),
        Change::NoGrad(_) => (
            format!(
                "Put the call{at} under `torch.no_grad()`, since no backward pass uses its graph."
            ),
            FREE.into(),
        ),
        Change::FusedOptimizer(it) => fused_optimizer(job, it, at),
        Change::Optimizer8Bit(it) => optimizer_8bit(job, it, at),
        Change::Autocast(_) => autocast(job, at),
        Change::SmallerBatch(it) => smaller_batch(job, it, at),
        Change::ChunkLoss(_) => chunk_loss(job, at),
        Change::Checkpoint(it) => {
            let percent = (FORWARD_SHARE * repeated_share(job, *it) * 100.0).round().max(1.0);
            let action = idle(job).map(|cause| causes::describe(cause).whole());
            (
                action.unwrap_or_else(|| checkpoint(job, it, at)),
                format!(
                    "The layers run twice, which adds about {percent}% to a step's arithmetic."
                ),
            )
        }
        Change::Shard(it) => shard(job, it, at),
        Change::Allocator(it) => {
            let variable = advisor.allocator().map_or("", |setup| setup.variable);
            let price = if it.settings.expandable {
                cures::LEGACY_IPC
            } else {
                "It may take more calls to the driver."
            };
            (cures::change(variable, &it.text).0, price.into())
        }
    };
    let after = peak_or_range(peak.least, peak.likely, peak.most);
    let effect = match change {
        Change::Allocator(_) => {
            format!("The job needs {} less.", format(before.saturating_sub(peak.likely)))
        }
        _ if advisor.coverage == Coverage::Partial => {
            format!("The peak as far as it is known falls from {} to {after}.", format(before))
        }
        _ => format!("The peak falls from {} to {after}.", format(before)),
    };
    Words { action, price, effect }
}

fn uses_lightning(job: &Job<'_>) -> bool {
    ["lightning/pytorch/trainer/", "pytorch_lightning/trainer/"]
        .iter()
        .any(|it| job.runs_code_in(it))
}

fn autocast(job: &Job<'_>, at: &str) -> (String, String) {
    let how = match () {
        _ if job.uses_trainer => format!("set `bf16=True`{at}"),
        _ if uses_lightning(job) => "give the Trainer `precision=\"bf16-mixed\"`".into(),
        _ => format!(
            "run every forward pass and its loss, starting with the call{at}, under \
             `torch.autocast(\"{}\", torch.bfloat16)`",
            job.index.device().kind.name()
        ),
    };
    let price = "Matrix products and convolutions get 8 bits of precision instead of 24, and are usually faster.";
    (format!("Compute in bfloat16: {how}."), price.into())
}

fn release(job: &Job<'_>, what: &Released, at: &str) -> String {
    match what {
        Released::Outputs(variable) => format!(
            "Delete what the call{at} returns before backward(), once the loss and any metrics are computed. \
             {} keeps it through the backward pass.",
            variable.as_ref().map_or("A variable".into(), |path| format!("`{path}`"))
        ),
        Released::Gradients => sentences![
            format!(
                "Call `zero_grad(set_to_none=True)` on every optimizer at the end of each step, and not{}.",
                if at.is_empty() { " later" } else { at }
            ),
            uses_lightning(job)
                .then_some("In Lightning, do so at the end of the module's `optimizer_step`."),
            "The old gradients now stay through the next forward pass.",
        ],
        Released::Cause(cause) => {
            let keeps_parts = matches!(
                cause.problem,
                Problem::Kept(Kept::Views { .. }) | Problem::Held(Held::View)
            );
            sentences![
                causes::describe(cause).whole(),
                keeps_parts.then_some("The copies add to the peak that is given here.")
            ]
        }
    }
}

fn fused_optimizer(job: &Job<'_>, optimizer: &Optimizer, at: &str) -> (String, String) {
    let class = optimizer.class.as_deref().unwrap_or("the optimizer");
    let action = match () {
        _ if !optimizer.has_fused_form() => {
            let action = format!(
                "Pass `foreach=False` to {class}{at}, so that it updates one weight at a time."
            );
            return (action, "The update launches more kernels, and is slower.".into());
        }
        _ if job.uses_trainer && class == "AdamW" => {
            format!("Set `optim=\"adamw_torch_fused\"`{at}")
        }
        _ => format!("Pass `fused=True` to {class}{at}"),
    };
    (format!("{action}, so that the update needs no temporaries."), FREE.into())
}

fn optimizer_8bit(job: &Job<'_>, optimizer: &Optimizer, at: &str) -> (String, String) {
    let class = optimizer.class.as_deref().unwrap_or_default();
    let how = match job.uses_trainer && class == "AdamW" {
        true => format!("install bitsandbytes and set `optim=\"adamw_8bit\"`{at}"),
        false => format!("use `bitsandbytes.optim.{class}8bit`{at}"),
    };
    (
        format!("Keep the optimizer's state in 8 bits: {how}."),
        "The state is rounded, so check that the loss falls as before.".into(),
    )
}

fn smaller_batch(job: &Job<'_>, batch: &SmallerBatch, at: &str) -> (String, String) {
    let SmallerBatch { parts, is_inference, .. } = *batch;
    let of = if is_inference { "the batch of inference" } else { "the batch" };
    let lower = match (batch.sizes(), batch.recorded) {
        (Some((old, new)), _) => format!("Lower {of} from {old} to {new}{at}"),
        (None, Batch::Unknown) => format!("If {of} is larger than 1, halve it{at}"),
        (None, _) => format!("Divide {of} by {parts}{at}"),
    };
    let action = match (is_inference, job.uses_trainer) {
        (true, true) => format!("{lower}, with `per_device_eval_batch_size`."),
        (true, false) => format!("{lower}."),
        (false, true) => format!(
            "{lower}, with `per_device_train_batch_size`, and multiply `gradient_accumulation_steps` by {parts}."
        ),
        (false, false) if uses_lightning(job) => {
            format!("{lower}, and multiply the Trainer's `accumulate_grad_batches` by {parts}.")
        }
        (false, false) => {
            format!(
                "{lower}, and accumulate the gradients of {parts} such batches in place of each."
            )
        }
    };
    let statistics = batch.has_batch_norm && !is_inference;
    let price = sentences![
        "Smaller batches may use the GPU less well.",
        statistics.then_some("Batch normalization sees fewer samples."),
    ];
    (action, price)
}

fn chunk_loss(job: &Job<'_>, at: &str) -> (String, String) {
    let action = match job.uses_trainer {
        true => format!(
            "Compute the head and the loss in chunks: install liger-kernel and set `use_liger_kernel=True`{at}. \
             Its other kernels may save more than is counted here."
        ),
        false => format!(
            "Compute the head and the loss{at} in {CHUNKS} chunks of positions, each under \
             `torch.utils.checkpoint`, or use a fused linear cross-entropy."
        ),
    };
    (action, "The head may run twice, and the job no longer gets the logits.".into())
}

fn checkpoint(job: &Job<'_>, &Checkpoint { group, count }: &Checkpoint<'_>, at: &str) -> String {
    let all = group.layers.len();
    let which =
        if count == all { format!("all {all}") } else { format!("the first {count} of the {all}") };
    let wrap = format!("call each through `torch.utils.checkpoint` with `use_reentrant=False`{at}");
    let switch_on = match job.uses_trainer {
        true => format!("set `gradient_checkpointing=True`{at}"),
        false => "call `model.gradient_checkpointing_enable()`".into(),
    };
    match &group.name {
        GroupName::Segments { path, count } => format!(
            "Checkpoint the layers of {}: run it through `checkpoint_sequential` with {count} segments{at}. \
             A segment must not start with an operator that works in place.",
            if path.is_empty() { "the model".into() } else { format!("`{path}`") }
        ),
        GroupName::Unnamed => {
            format!("Checkpoint {which} layers that are called in a row: {wrap}.")
        }
        GroupName::Class { class, patterns } => {
            // The layers of a model that is itself a list have no names to give.
            let is_telling = patterns.len() <= MAX_PATTERNS && patterns.iter().any(|it| it != "*");
            let paths = Vec::from_iter(patterns.iter().map(|it| format!("`{it}`"))).join(", ");
            let paths = if is_telling { format!(" ({paths})") } else { String::new() };
            let how = match () {
                _ if !has_switch(job, group) => wrap,
                _ if count == all => switch_on,
                _ if job.uses_trainer => format!("{switch_on}, which checkpoints the others too"),
                _ => format!(
                    "{switch_on}, and then set `gradient_checkpointing = False` on the last {}",
                    all - count
                ),
            };
            format!("Checkpoint {which} {class} layers{paths}: {how}.")
        }
    }
}

fn shard(job: &Job<'_>, shard: &Shard<'_>, at: &str) -> (String, String) {
    let units = match shard.units.map(|group| &group.name) {
        Some(GroupName::Class { class, .. }) => format!("each {class} and then to the model"),
        Some(_) => "each layer and then to the model".into(),
        None => "the model".into(),
    };
    let how = match job.uses_trainer {
        true => format!("turn on `fsdp`{at}, which applies `fully_shard` to {units}"),
        false if uses_lightning(job) => {
            format!(
                "give the Trainer a `ModelParallelStrategy`, and apply `fully_shard` to {units}"
            )
        }
        false if job.of_kind(Kind::Communication).next().is_some() => {
            format!("apply `fully_shard` to {units}, in place of DDP{at}")
        }
        false => format!("apply `fully_shard` to {units}{at}, before it is moved to the GPU"),
    };
    let ranks = shard.ranks;
    let action =
        format!("Shard the weights, gradients and optimizer state over {ranks} GPUs: {how}.");
    let price = match ranks - shard.recorded_ranks {
        0 => "Each step sends half as much again between the GPUs.".into(),
        more => format!(
            "It takes {}, each with a batch of this size.",
            counted(more.into(), "more GPU")
        ),
    };
    (action, price)
}

pub(crate) fn plan(
    fits: Option<bool>,
    changes: &[&Change<'_>],
    capacity: u64,
    peak: Peak,
    needed: Option<u64>,
) -> String {
    let (capacity, peak) = (format(capacity), peak_or_range(peak.least, peak.likely, peak.most));
    let needs =
        needed.map(|it| format!(", and it needs a device of {}", format(it))).unwrap_or_default();
    match (fits, changes.len()) {
        (None, _) => format!("The job failed too early to tell what makes it fit in {capacity}."),
        (Some(false), 0) => format!("memgauge knows no cure that makes it fit in {capacity}."),
        (Some(false), _) => format!(
            "No combination of these cures fits in {capacity}. With {} at their strongest, the peak is \
             {peak}{needs}.",
            Vec::from_iter(changes.iter().map(|change| change.name())).join(", ")
        ),
        (Some(true), 0) => format!("The job fits in {capacity} as it is."),
        (Some(true), count) => format!(
            "To fit in {capacity}, make {}. The peak is then {peak}{needs}.",
            if count == 1 { "this change".into() } else { format!("these {count} changes") }
        ),
    }
}

pub(crate) fn notes(advisor: &Advisor<'_>, has_plan: bool) -> Vec<String> {
    let index = advisor.job.index;
    let outside = advisor.allocator().map(|setup| setup.outside);
    let notes = [
        (
            advisor.coverage == Coverage::Partial && !index.history.simulated,
            "The recording ends at the failure, so the real peaks may be much higher. For whole figures, \
             run the job under `memgauge dry-run`, and ask for advice on that.",
        ),
        (
            advisor.coverage == Coverage::Partial && index.history.simulated,
            "The dry run did not reach its end with no limit, so the real peaks may be much higher.",
        ),
        (
            advisor.coverage == Coverage::Extrapolated,
            "The iteration that failed is taken to go on as an earlier one did, at its own size.",
        ),
        (
            index.history.event_count() == 0,
            "There is no history, so this is the state when the snapshot was taken, and not a true peak.",
        ),
        (
            index.trace.capture().is_none(),
            "A snapshot has no shapes, layers or calls, so some cures are missing and others are ranges. \
             `memgauge run` records them.",
        ),
        (
            advisor.job.of_kind(Kind::BeforeRecording).next().is_some(),
            "No cure applies to memory from before the recording, since it is not known what that holds.",
        ),
        (
            has_plan && outside == Some(None),
            "The memory that CUDA and NCCL take is not known, so all of the capacity goes to tensors.",
        ),
    ];
    let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned());
    let others = advisor.job.claims.iter().map(|claim| &claim.cause).filter(|cause| {
        let has_no_cure = match cause.problem {
            Problem::Distributed(_) | Problem::OutsizedIteration(_) => true,
            Problem::OutsizedTensor(tensor) => !matches!(tensor, OutsizedTensor::Logits { .. }),
            _ => false,
        };
        has_no_cure && remedies::means(cause).is_none()
    });
    let others = others.map(|cause| {
        format!(
            "This is not replayed, and no figure above counts on it: {}",
            causes::describe(cause).whole()
        )
    });
    others.chain(notes).collect()
}

/// The first line of `advise`.
pub fn headline(peak: u64, is_lower_bound: bool, place: &str) -> String {
    let at_least = if is_lower_bound { "at least " } else { "" };
    format!("Tensors peak at {at_least}{} on {place}.", format(peak))
}

/// What stands in place of an empty list of cures.
pub const NO_CURE: &str = "No single cure that memgauge knows lowers that by more than 1%.";
