//! The paths that a dry run may really write to.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

/// A list of paths that exist and contain no symlinks. On drop, the folders that it created are
/// removed if they are still empty, and no other dry run is using them.
#[derive(Debug, Default)]
pub struct Writable {
    paths: Vec<PathBuf>,
    /// The folders that [`Self::add`] created. Each comes after its parent.
    created: Vec<PathBuf>,
    /// A shared lock on each folder, which keeps another dry run from removing it.
    locks: Vec<File>,
}

impl Writable {
    /// Adds a file or a folder. The kernel can allow writes only to a path that exists, so a
    /// missing path is created as a folder.
    pub fn add(&mut self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing: Vec<_> = path.ancestors().take_while(|it| !it.exists()).collect();
        if !missing.is_empty() {
            self.created.extend(missing.into_iter().rev().map(Path::to_owned));
            std::fs::create_dir_all(&path)?;
        }
        let folder = path.is_dir().then(|| File::open(&path).ok()).flatten();
        self.locks.extend(folder.filter(|folder| folder.try_lock_shared().is_ok()));
        self.paths.push(path.canonicalize()?);
        Ok(())
    }

    pub(crate) fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

impl Drop for Writable {
    fn drop(&mut self) {
        self.locks.clear();
        for folder in self.created.iter().rev() {
            let file = File::open(folder);
            if !matches!(file.as_ref().map(File::try_lock), Ok(Err(TryLockError::WouldBlock))) {
                _ = std::fs::remove_dir(folder);
            }
        }
    }
}

fn from_env(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|it| !it.is_empty())?);
    Some(match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// The folder in which programs keep their caches, which is usually `~/.cache`.
pub fn cache_home() -> Option<PathBuf> {
    from_env("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// Where Hugging Face, `torch.hub` and ModelScope keep the models that they download.
///
/// The rest of `~/.cache` and the cache of `datasets` are left out, because they hold computed
/// values, which are fake in a dry run.
pub fn model_caches() -> Vec<PathBuf> {
    let (home, cache) = (std::env::home_dir(), cache_home());
    let subfolder = |parent: &Option<PathBuf>, name| Some(parent.as_ref()?.join(name));
    let hugging_face = from_env("HF_HOME").or(subfolder(&cache, "huggingface"));
    let torch = from_env("TORCH_HOME").or(subfolder(&cache, "torch"));
    let caches = [
        from_env("HF_HUB_CACHE")
            .or(from_env("HUGGINGFACE_HUB_CACHE"))
            .or(subfolder(&hugging_face, "hub")),
        from_env("HF_XET_CACHE").or(subfolder(&hugging_face, "xet")),
        from_env("TRANSFORMERS_CACHE"),
        subfolder(&torch, "hub"),
        from_env("MODELSCOPE_CACHE").or(subfolder(&home, ".cache/modelscope/hub")),
    ];
    // A cache that contains the working folder would leave the user's results unprotected.
    let working = std::env::current_dir().unwrap_or_default();
    let holds_working = |it: &PathBuf| it.canonicalize().is_ok_and(|it| working.starts_with(it));
    caches.into_iter().flatten().filter(|it| !holds_working(it)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_folder_stays_while_another_dry_run_uses_it() {
        let home = tempfile::tempdir().unwrap();
        let [shared, own] = ["cache/shared", "cache/own"].map(|it| home.path().join(it));
        let [mut first, mut second] = [Writable::default(), Writable::default()];
        [&shared, &own].iter().for_each(|path| first.add(path).unwrap());
        second.add(&shared).unwrap();
        drop(first);
        assert_eq!((shared.exists(), own.exists()), (true, false));
    }
}
