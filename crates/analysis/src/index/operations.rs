//! Recognises, by their stacks, the operations of libraries that are known to take much memory.

use memgauge_trace::FrameView;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    LoadsFile,
    /// The update of many weights at once, which torch's optimizers do by default.
    ForeachUpdate,
    /// The update of one weight after another, which they do otherwise.
    LoopUpdate,
    /// Transformers adds to its cache of keys and values.
    FillsCache,
    DdpBuckets,
    /// FSDP gathers the weights of one unit into one block.
    GathersUnit,
    ZeroBuckets,
    CrossEntropy,
    BuildsBlockMask,
    /// The Trainer of Transformers joins the predictions of an evaluation.
    JoinsPredictions,
}

/// A part of a file's path, the start of a function's name in that file, and what it does.
const FUNCTIONS: &[(&str, &str, Operation)] = &[
    ("torch/serialization.py", "load", Operation::LoadsFile),
    ("safetensors/torch.py", "load", Operation::LoadsFile),
    ("torch/optim/", "_multi_tensor_", Operation::ForeachUpdate),
    ("torch/optim/", "_single_tensor_", Operation::LoopUpdate),
    ("transformers/cache_utils.py", "update", Operation::FillsCache),
    ("torch/nn/parallel/distributed.py", "_ddp_init_helper", Operation::DdpBuckets),
    ("torch/nn/parallel/distributed.py", "_pre_forward", Operation::DdpBuckets),
    ("/fsdp/", "_alloc_padded_unsharded_flat_param", Operation::GathersUnit),
    ("/fsdp/", "init_flat_param_attributes", Operation::GathersUnit),
    ("/fsdp/", "flatten_tensors_into_flat_param", Operation::GathersUnit),
    ("/fsdp/", "foreach_all_gather", Operation::GathersUnit),
    ("deepspeed/runtime/", "setup_buckets", Operation::ZeroBuckets),
    ("deepspeed/runtime/", "_setup_for_real_optimizer", Operation::ZeroBuckets),
    ("deepspeed/runtime/", "allreduce_bucket", Operation::ZeroBuckets),
    ("torch/nn/functional.py", "cross_entropy", Operation::CrossEntropy),
    ("/flex_attention.py", "create_block_mask", Operation::BuildsBlockMask),
    ("transformers/trainer_pt_utils.py", "torch_pad_and_concatenate", Operation::JoinsPredictions),
];

/// `frames` are innermost first, and the innermost one that has an entry decides.
pub fn of<'a>(mut frames: impl Iterator<Item = FrameView<'a>>) -> Option<Operation> {
    frames.find_map(|frame| {
        let mut named = FUNCTIONS.iter().filter(|(_, name, _)| frame.name.starts_with(name));
        let entry = named.find(|(path, ..)| frame.file.replace('\\', "/").contains(path));
        entry.map(|&(.., operation)| operation)
    })
}
