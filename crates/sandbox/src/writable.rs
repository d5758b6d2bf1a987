//! The places that a dry run may really write to.

use std::io;
use std::path::{Path, PathBuf};

/// Paths that exist and have no links in them. Folders that were made for this are removed again
/// if they stay empty.
#[derive(Debug, Default)]
pub struct Writable {
    paths: Vec<PathBuf>,
    /// Each comes after its parent.
    made: Vec<PathBuf>,
}

impl Writable {
    /// Adds a file or a folder. The kernel can make an exception only for what exists, so a path
    /// that does not is made a folder.
    pub fn add(&mut self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing: Vec<_> = path.ancestors().take_while(|it| !it.exists()).collect();
        if !missing.is_empty() {
            self.made.extend(missing.into_iter().rev().map(Path::to_owned));
            std::fs::create_dir_all(&path)?;
        }
        self.paths.push(path.canonicalize()?);
        Ok(())
    }

    pub(crate) fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

impl Drop for Writable {
    fn drop(&mut self) {
        self.made.iter().rev().for_each(|folder| _ = std::fs::remove_dir(folder));
    }
}

/// Where Hugging Face, `torch.hub` and ModelScope keep the models that they download.
///
/// The rest of `~/.cache` is left out, as is the cache of `datasets`: those hold computed values.
pub fn model_caches() -> Vec<PathBuf> {
    let home = std::env::home_dir();
    let named = |name: &str| {
        let path = PathBuf::from(std::env::var_os(name).filter(|it| !it.is_empty())?);
        Some(match (path.strip_prefix("~"), &home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        })
    };
    let cache = named("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
    let below = |parent: &Option<PathBuf>, name| Some(parent.as_ref()?.join(name));
    let hugging_face = named("HF_HOME").or(below(&cache, "huggingface"));
    let torch = named("TORCH_HOME").or(below(&cache, "torch"));
    let caches = [
        named("HF_HUB_CACHE").or(named("HUGGINGFACE_HUB_CACHE")).or(below(&hugging_face, "hub")),
        named("HF_XET_CACHE").or(below(&hugging_face, "xet")),
        named("TRANSFORMERS_CACHE"),
        below(&torch, "hub"),
        named("MODELSCOPE_CACHE").or(below(&home, ".cache/modelscope/hub")),
    ];
    // A cache that holds the working folder would leave the job's own results unprotected.
    let working = std::env::current_dir().unwrap_or_default();
    let holds_working = |it: &PathBuf| it.canonicalize().is_ok_and(|it| working.starts_with(it));
    caches.into_iter().flatten().filter(|it| !holds_working(it)).collect()
}
