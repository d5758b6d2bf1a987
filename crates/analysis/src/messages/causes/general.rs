//! Words for the memory that a job needs as it is written. Each fix offers only what applies.

use memgauge_units::size::format;

use super::{Phrases, Words};
use crate::detect::causes::general::{General, ModelState};
use crate::index::batch::Batch;
use crate::messages::sentences;

pub fn describe(general: General, phrases: &Phrases) -> Words {
    let Phrases { bytes, from, shape, in_layer, at, .. } = phrases;
    let most = if from.is_empty() { String::new() } else { format!(", the largest share{from}") };
    let kept_by = phrases.variable.as_ref().map(|variable| format!("It is kept by {variable}."));
    match general {
        General::Activations { batch, is_checkpointed, is_float32 } => Words::new(
            format!("The activations of one iteration take {bytes}{in_layer}{most}."),
            one_of(&[
                (!is_checkpointed).then_some("activation checkpointing"),
                Some(smaller_input(batch, "a smaller batch with gradient accumulation")),
                is_float32.then_some("torch.autocast with a 16-bit dtype"),
            ]),
        ),
        General::Temporaries { batch } => Words::new(
            format!("One call of the model computes with {bytes}{in_layer}{most}{shape}."),
            one_of(&[Some(smaller_input(batch, "a smaller batch")), Some("doing that work in chunks")]),
        ),
        General::ModelState(state) => model_state(state, phrases),
        General::ModelCache { batch } => Words::new(
            sentences![format!("The model keeps a cache of {bytes} between its calls{most}."), kept_by],
            one_of(&[Some(smaller_input(batch, "a smaller batch")), Some("a quantized or offloaded cache")]),
        ),
        General::Tensors => Words::new(
            sentences![format!("Tensors outside any model take {bytes}{most}{shape}."), kept_by],
            "Delete those that you no longer need, keep them on the CPU, or work in chunks.",
        ),
        General::Fragmentation => Words::new(
            format!("{bytes} of the allocator's cache is unused, but in pieces that cannot serve the request."),
            match &**from {
                "" => "Allocate long-lived tensors before the short-lived ones, or keep sizes constant.".to_owned(),
                from => format!("Allocate the long-lived tensors{from} before the short-lived ones, or keep sizes constant."),
            },
        ),
        General::PendingFrees => Words::new(
            format!("{bytes} of freed tensors{from} was still waiting for another stream."),
            "Instead of calling record_stream(), wait for that stream before dropping such tensors.",
        ),
        General::OutsideAllocator => Words::new(
            format!("{bytes} more than usual was in use on the device outside PyTorch's allocator{at}."),
            "Stop the other process, or limit the library that takes it.",
        ),
    }
}

fn smaller_input(batch: Batch, smaller_batch: &'static str) -> &'static str {
    match batch {
        Batch::One => "a shorter or smaller input",
        Batch::Many(_) | Batch::Either(_) => smaller_batch,
        Batch::Unknown => "a smaller input in each call",
    }
}

fn model_state(state: ModelState, Phrases { bytes, from, .. }: &Phrases) -> Words {
    let ModelState { parameters, gradients, optimizer_state, is_sharded, is_float32 } = state;
    let is_trained = gradients > 0 || optimizer_state > 0;
    let explanation = match is_trained {
        true => format!(
            "The model's state takes {bytes}, whatever the batch: {} of weights, {} of gradients and {} of \
             optimizer state.",
            format(parameters),
            format(gradients),
            format(optimizer_state),
        ),
        false => format!("The weights{from} take {bytes}, whatever the batch."),
    };
    let fix = one_of(&[
        is_float32.then_some("weights in bfloat16"),
        (optimizer_state > parameters).then_some("an 8-bit optimizer"),
        is_trained.then_some("training fewer weights, as LoRA does"),
        (!is_trained).then_some("quantized weights"),
        Some(match (is_sharded, is_trained) {
            (true, _) => "sharding over more ranks",
            (false, true) => "sharding over several GPUs with FSDP",
            (false, false) => "splitting the model over several GPUs",
        }),
    ]);
    Words::new(explanation, fix)
}

/// `Try a, b, or c.`
fn one_of(options: &[Option<&str>]) -> String {
    match &options.iter().copied().flatten().collect::<Vec<_>>()[..] {
        [others @ .., last] if !others.is_empty() => {
            format!("Try {}, or {last}.", others.join(", "))
        }
        only => format!("Try {}.", only.concat()),
    }
}
