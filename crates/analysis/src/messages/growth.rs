//! Words for memory that keeps growing, in tensors or elsewhere on the host.

use memgauge_units::size::{format, grouped};

use super::{blocks, counted, sentences, subject};
use crate::detect::host_growth::{HostGrowth, Rise};
use crate::detect::leak::{Harmless, Keeping, Leak, PLAUSIBLE_STEPS};
use crate::detect::outside_growth::OutsideGrowth;
use crate::index::site::Site;

/// No job runs for this many steps, so a leak that takes longer to fill the device gets no forecast.
const MAX_FORECAST_STEPS: u64 = 100_000_000;

const DETACH: &str =
    "Store .item() or .detach() instead of the tensor, and evaluate under torch.no_grad().";

pub fn holder_of_leak(leak: &Leak) -> Option<String> {
    leak.holder.clone().or_else(|| leak.kept_by.as_ref().map(blocks::keeper))
}

/// `a step` and `step`, or the same for iterations.
fn unit(leak: &Leak) -> (&'static str, &'static str) {
    if leak.is_per_iteration { ("an iteration", "iteration") } else { ("a step", "step") }
}

fn stored_at(line: Option<&Site>) -> Option<String> {
    line.map(|site| format!("It is added at {}.", site.place()))
}

pub fn leak(leak: &Leak) -> String {
    let (place, (each, unit)) = (subject(leak.site.as_ref()), unit(leak));
    let [rate, bytes] = [leak.bytes_per_step, leak.bytes].map(format);
    let device = if leak.device.has_caching_allocator() { "the device" } else { "the host" };
    // If the graphs' nodes take far more than their tensors, the tensors' rate would mislead.
    let of_nodes = leak.host_bytes_per_step.filter(|&bytes| bytes > leak.bytes_per_step);
    let forecast = leak.steps_until_full.filter(|steps| (1..MAX_FORECAST_STEPS).contains(steps));
    let forecast = forecast.filter(|_| of_nodes.is_none() || leak.device.has_caching_allocator());
    sentences![
        match of_nodes.map(format) {
            Some(of_nodes) => format!(
                "The autograd graph of each {unit} is kept. That leaks about {of_nodes} of host memory \
                 {each}, and {rate} of tensors from {place}."
            ),
            None => format!("{place} leaks {rate} {each}, and has leaked {bytes} so far."),
        },
        holder_of_leak(leak).map(|holder| format!("The memory is kept by {holder}.")),
        stored_at(leak.stored_at.as_ref().filter(|_| leak.keeping != Keeping::CyclingIterator)),
        forecast.map(|steps| {
            format!(
                "Counting all its leaks, {device} will be full in about {}.",
                counted(steps, unit)
            )
        }),
        match (leak.keeping, &leak.stored_at) {
            (Keeping::Graphs, _) => Some(DETACH.to_owned()),
            (Keeping::Views, _) => {
                Some(
                    "Each view keeps its whole tensor alive, so call .clone() on the slice."
                        .to_owned(),
                )
            }
            (Keeping::CyclingIterator, line) => Some(format!(
                "itertools.cycle at {} saves every batch of its first round. Loop over the loader again instead.",
                subject(line.as_ref()),
            )),
            (Keeping::Tensors, _) =>
                holder_of_leak(leak)
                    .map(|_| "Clear it when its values have been used, or limit its length."
                        .to_owned()),
        },
    ]
}

/// A note on growth that does no harm.
pub fn harmless(leak: &Leak) -> Option<String> {
    let (place, (each, unit)) = (subject(leak.site.as_ref()), unit(leak));
    let kept_by = holder_of_leak(leak).map(|holder| format!(", kept by {holder}"));
    Some(sentences![
        format!(
            "{place} gains {}{} {each}{}.",
            format(leak.bytes_per_step),
            if leak.device.has_caching_allocator() { "" } else { " of host memory" },
            kept_by.unwrap_or_default()
        ),
        match leak.harmless? {
            Harmless::TooSlow => format!(
                "That is too little to matter, even after {}.",
                counted(PLAUSIBLE_STEPS, unit)
            ),
            Harmless::Results =>
                "The job has finished, so that is a leak only if you do not use those tensors."
                    .to_owned(),
            Harmless::Bounded { max_len } =>
                format!("That ends at its maxlen of {}.", grouped(max_len)),
        },
    ])
}

pub fn host(growth: &HostGrowth) -> String {
    let who = match growth.workers {
        Some(1) => format!("The data-loader worker of process {}", growth.pid),
        Some(count) => {
            format!("The {} of process {}", counted(count, "data-loader worker"), growth.pid)
        }
        None => format!("Apart from its tensors, process {}", growth.pid),
    };
    let Rise { from, to } = growth.rise;
    sentences![
        format!(
            "{who} grew from {} to {} of host memory (PSS) between steps {} and {}.",
            format(from.bytes),
            format(to.bytes),
            grouped(from.step),
            grouped(to.step),
        ),
        growth.host.map(|host| {
            let [peak, limit] = [host.peak_bytes, host.limit_bytes].map(format);
            format!("The host had up to {peak} in use, out of a limit of {limit}.")
        }),
        match (&growth.holder_of_graphs, growth.workers) {
            (_, Some(_)) => sentences![
                "A forked worker copies each page of Python objects that it reads, so keep the \
                 dataset's index in arrays or tensors, not in lists or dicts.",
                growth
                    .line
                    .as_ref()
                    .map(|site| format!("The dataset fills such a container at {}.", site.place())),
            ],
            (Some(holder), None) => sentences![
                format!("The autograd graph of each step is kept by {holder}."),
                stored_at(growth.line.as_ref()),
                DETACH,
            ],
            (None, None) => sentences![
                "If Python objects are growing, tracemalloc can say where. Otherwise it may be the cache \
                 of a native library. For example, oneDNN keeps a CPU kernel for each new shape."
            ],
        },
    ]
}

pub fn outside(growth: &OutsideGrowth) -> String {
    let Rise { from, to } = growth.rise;
    let forecast = growth.steps_until_full.filter(|steps| (1..MAX_FORECAST_STEPS).contains(steps));
    sentences![
        format!(
            "The memory of {} that is in use outside PyTorch's allocator grew from {} at step {} to {} at step {}.",
            growth.device,
            format(from.bytes),
            grouped(from.step),
            format(to.bytes),
            grouped(to.step),
        ),
        forecast
            .map(|steps| format!("The device will be full in about {}.", counted(steps, "step"))),
        match growth.is_of_other_processes {
            true => "Most of that belongs to other processes, which `nvidia-smi` lists.",
            false =>
                "Look for process groups, CUDA graphs, streams or compiled kernels that are created again and again.",
        },
    ]
}
