//! Puts a dry run into its sandbox, and saves what is to outlive that.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result};
use memgauge_job::unused_name;
use memgauge_sandbox::{Kept, Mechanism, Sandbox, Writable, model_caches};
use tempfile::TempDir;

use super::Simulation;
use crate::Python;

/// What became of the files that a dry run wrote.
#[derive(Debug)]
pub struct WrittenFiles {
    /// The folder of the copies. It exists only if there are some.
    pub folder: PathBuf,
    /// The copies, relative to that folder.
    pub kept: Vec<PathBuf>,
    /// How many were too large or too many to keep.
    pub dropped: usize,
}

/// The fields are dropped in this order, and the sandbox's store is in the scratch folder.
pub struct Protection {
    sandbox: Sandbox,
    captures: PathBuf,
    /// Whether the captures are written into the scratch folder, and moved at the end.
    moves_captures: bool,
    _scratch: TempDir,
}

impl Protection {
    /// Sets `command` up for a dry run that records into the absolute path `out`.
    pub fn start(
        command: &mut Command,
        simulation: &Simulation,
        python: &Python,
        out: &Path,
    ) -> Result<Self> {
        let (scratch, mut writable) = scratch_folder().context("cannot make a temporary folder")?;
        simulation.prepare(command, python, scratch.path())?;
        // With `--out .`, making the output folder writable would leave the user's results unprotected.
        let working = std::env::current_dir().context("cannot find the working folder")?;
        let moves_captures = out.canonicalize().is_ok_and(|out| working.starts_with(out));
        let captures = if moves_captures { scratch.path().join("captures") } else { out.into() };
        writable.add(&captures).with_context(|| format!("cannot make {}", captures.display()))?;
        for path in &simulation.allow_write {
            writable
                .add(path)
                .with_context(|| format!("cannot use --allow-write {}", path.display()))?;
        }
        // A cache that cannot be made is one that the job could not have written to either.
        model_caches().iter().for_each(|cache| _ = writable.add(cache));

        let sandbox = Sandbox::around(command, scratch.path(), writable)
            .context("cannot set up the job's private view of the files")?;
        Ok(Self { sandbox, captures, moves_captures, _scratch: scratch })
    }

    /// Where the job records.
    pub fn capture_folder(&self) -> &Path {
        &self.captures
    }

    pub fn mechanism(&self) -> Mechanism {
        self.sandbox.mechanism
    }

    /// Saves into `out` what is to outlive the sandbox.
    pub fn finish(&self, out: &Path, pid: u32) -> io::Result<WrittenFiles> {
        self.move_captures(out)?;
        let folder = unused_name(out, &format!("written-{pid}"), "");
        let Kept { files, dropped } = self.sandbox.keep_small_files(&folder)?;
        Ok(WrittenFiles { folder, kept: files, dropped })
    }

    fn move_captures(&self, out: &Path) -> io::Result<()> {
        for entry in self.captures.read_dir()?.filter(|_| self.moves_captures) {
            let path = entry?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            fs::copy(&path, unused_name(out, &stem, ".memgauge"))?;
        }
        Ok(())
    }
}

/// A new folder whose path has no links, and a list of writable places that has it.
fn scratch_folder() -> io::Result<(TempDir, Writable)> {
    // The dot keeps it from a job's `rm -r /tmp/*`.
    let scratch = TempDir::with_prefix_in(".memgauge-", std::env::temp_dir().canonicalize()?)?;
    let mut writable = Writable::default();
    writable.add(scratch.path())?;
    Ok((scratch, writable))
}

/// The mechanism that a dry run from this folder would get.
pub fn available_mechanism() -> io::Result<Mechanism> {
    let (scratch, writable) = scratch_folder()?;
    Ok(Sandbox::around(&mut Command::new("true"), scratch.path(), writable)?.mechanism)
}
