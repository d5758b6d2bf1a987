//! Which names belong to checkpoints, so that a dry run can keep its garbage away from them.

/// Nothing else has these extensions.
const EXTENSIONS: [&str; 6] = ["ckpt", "distcp", "nemo", "pt", "pth", "safetensors"];

/// Weights come in these, and so do other things.
const SHARED_EXTENSIONS: [&str; 12] = [
    "bin", "h5", "hdf5", "joblib", "keras", "msgpack", "npy", "npz", "onnx", "pb", "pickle", "pkl",
];

/// Files that describe the weights beside them.
const COMPANIONS: [&str; 8] = [
    ".metadata",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "latest",
    "latest_checkpointed_iteration.txt",
    "metadata.json",
    "trainer_state.json",
];

/// Whether a file of this name is a checkpoint, or a temporary form of one like `last.ckpt.tmp`.
pub fn is_weights(name: &str) -> bool {
    let name = name.to_lowercase();
    let stem = ["tmp", "temp", "part", "new"]
        .iter()
        .find_map(|it| name.strip_suffix(it)?.strip_suffix('.'));
    stem.unwrap_or(&name).rsplit_once('.').is_some_and(|(_, it)| EXTENSIONS.contains(&it))
}

/// Whether a file of this name could be a checkpoint, and so must not be replaced or deleted.
pub fn may_be_weights(name: &str) -> bool {
    name.to_lowercase()
        .split('.')
        .skip(1)
        .any(|it| SHARED_EXTENSIONS.contains(&it) || EXTENSIONS.contains(&it))
}

/// Whether a file of this name is part of a checkpoint, if it lies beside one.
pub fn is_companion(name: &str) -> bool {
    COMPANIONS.contains(&name) || name.ends_with(".index.json")
}

/// Whether a folder of this name is one that trainers resume from, like `checkpoint-500`.
pub fn is_numbered_folder(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let word = stem.trim_end_matches(['-', '_', '=']);
    stem.len() < name.len()
        && ["checkpoint", "ckpt", "epoch", "iter", "step"].iter().any(|it| word.ends_with(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_apart() {
        assert_eq!(
            ["a.PT", "last.ckpt.tmp", "pt", "a.pt.log", "train.bin"].map(is_weights),
            [true, true, false, false, false]
        );
        assert_eq!(
            ["checkpoint-500", "global_step9", "checkpoints", "run3"].map(is_numbered_folder),
            [true, true, false, false]
        );
    }
}
