//! `memgauge export`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use memgauge_input::Selection;

use crate::{EXIT_BAD_INPUT, complain, load, say};

#[derive(Args)]
pub struct Options {
    /// A snapshot, a capture, or a folder of either
    path: PathBuf,
    /// The format to write
    #[arg(long)]
    format: Format,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The rank to take from a folder [default: the one that the report leads with]
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A snapshot, for pytorch.org/memory_viz and torch.cuda._memory_viz
    Pickle,
}

pub fn run(options: Options) -> Result<u8> {
    let Options { mut path, format: Format::Pickle, output, rank } = options;
    let mut code = 0;
    if path.is_dir() || rank.is_some() {
        let run = load::with_progress(Selection::of(&[&path]));
        complain(&run);
        code = if run.unreadable.is_empty() { 0 } else { EXIT_BAD_INPUT };
        if run.is_empty() {
            return Ok(code);
        }
        let Some(file) = run.file_of(rank) else {
            bail!("{}: it has no such rank", path.display())
        };
        path = file.path.clone().into();
    }
    if output.canonicalize().is_ok_and(|it| path.canonicalize().is_ok_and(|input| input == it)) {
        bail!("{}: that is the file to be exported; choose another name", output.display());
    }
    let mut loaded =
        Selection::of(&[&path]).load(&|_| {}, |trace| memgauge_snapshot::save(&trace, &output));
    if let Some(problem) = loaded.unreadable.pop() {
        return Err(problem.into());
    }
    for file in loaded.files {
        file.value.with_context(|| format!("cannot write {}", output.display()))?;
    }
    let [path, output] = [path, output].map(|it| crate::text::clean(&it.to_string_lossy()));
    say(&format!(
        "Wrote {output} from {path}. Drop it on https://pytorch.org/memory_viz to see it."
    ));
    Ok(code)
}
