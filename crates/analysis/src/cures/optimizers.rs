//! A fused optimizer, which has no temporaries, and an 8-bit one, which also has a smaller state.

use super::job::Job;
use super::schedule::{Block, Bound, Schedule, Slot, Time};
use crate::detect::causes::optimizer::{self, Temporaries};
use crate::index::kinds::Kind;
use crate::index::operations::Operation;
use crate::index::site::Site;

/// bitsandbytes keeps the state of a smaller tensor in float32.
const MIN_8BIT_ELEMENTS: u64 = 4096;

/// It keeps one float32 scale for each block of this many elements.
const ELEMENTS_PER_SCALE: u64 = 256;

/// The optimizers of torch that bitsandbytes has an 8-bit form of, with the file of each.
const WITH_8BIT_FORM: [(&str, &str); 5] = [
    ("AdamW", "torch/optim/adamw.py"),
    ("Adam", "torch/optim/adam.py"),
    ("SGD", "torch/optim/sgd.py"),
    ("RMSprop", "torch/optim/rmsprop.py"),
    ("Adagrad", "torch/optim/adagrad.py"),
];

#[derive(Debug, Clone)]
pub struct Optimizer {
    /// The class that updates the most weights, if that is known.
    pub class: Option<String>,
    pub site: Option<Site>,
}

impl Optimizer {
    pub fn of(job: &Job<'_>) -> Self {
        let class = match job.index.trace.training_setup() {
            Some(setup) => optimizer::largest_group(&setup).map(|group| group.optimizer.clone()),
            None => WITH_8BIT_FORM.iter().find(|it| job.runs_code_in(it.1)).map(|it| it.0.into()),
        };
        let line = class.as_ref().and_then(|class| job.line_to_change(&[&format!("{class}(")]));
        let mut state = job
            .blocks
            .iter()
            .filter(|block| block.kind == Kind::OptimizerState || is_temporary(job, block));
        Self { class, site: line.or_else(|| job.site(state.next()?)) }
    }

    pub fn has_fused_form(&self) -> bool {
        Temporaries { optimizer: self.class.clone() }.has_fused_form()
    }

    /// Without a fused form, only `foreach` can be turned off.
    pub fn can_drop_temporaries(&self, job: &Job<'_>) -> bool {
        job.blocks.iter().any(|block| {
            is_temporary(job, block)
                && (self.has_fused_form()
                    || operation(job, block) == Some(Operation::ForeachUpdate))
        })
    }

    /// FSDP1 and DeepSpeed flatten the weights, and bitsandbytes cannot update FSDP2's tensors.
    pub fn can_be_8bit(&self, job: &Job<'_>) -> bool {
        WITH_8BIT_FORM.iter().any(|(class, _)| self.class.as_deref() == Some(class))
            && job.index.device().kind == memgauge_trace::DeviceKind::Cuda
            && !job.index.is_sharded()
            && !job.runs_code_in("bitsandbytes/optim/")
    }

    pub fn fuse<'a>(&self, job: &Job<'a>, schedule: &mut Schedule<'a>) {
        for block in schedule.iter_mut().filter(|block| is_temporary(job, block)) {
            if self.has_fused_form() {
                block.size = 0;
            } else {
                // A loop over the weights still has the last weight's temporary while it makes the next.
                let next = job.before_next_block(block.from.moment) + 1;
                block.free_by(Time::after(next, Slot::Return));
            }
        }
    }
}

fn operation(job: &Job<'_>, block: &Block<'_>) -> Option<Operation> {
    job.index.roles.of(block.origin.stack).operation
}

fn is_temporary(job: &Job<'_>, block: &Block<'_>) -> bool {
    matches!(operation(job, block), Some(Operation::ForeachUpdate | Operation::LoopUpdate))
        && block.kind != Kind::OptimizerState
}

pub fn use_8bit<'a>(job: &Job<'a>, schedule: &mut Schedule<'a>, bound: Bound) {
    for block in schedule {
        if is_temporary(job, block) {
            block.size = 0;
        } else if block.kind == Kind::OptimizerState {
            // A snapshot has no dtypes, and the state may have 16 bits or 32.
            let unknown = if bound == Bound::Most { 2 } else { 4 };
            let known =
                job.shape(block).and_then(|it| block.origin.size.checked_div(it.elements()));
            let elements = block.size / known.unwrap_or(unknown).max(1);
            // The Trainer exempts embeddings, whose rare rows suffer most from rounding.
            let is_exempt =
                job.uses_trainer && job.layer(block).is_some_and(|it| it.class == "Embedding");
            block.size = match elements < MIN_8BIT_ELEMENTS || is_exempt {
                true => elements.saturating_mul(4),
                false => elements + elements.div_ceil(ELEMENTS_PER_SCALE) * 4,
            };
        }
    }
}
