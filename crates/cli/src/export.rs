//! `memgauge export`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use memgauge_api::explore::Explorer;
use memgauge_api::{Detail, FileReport, Files, Run};
use memgauge_export::{html, parquet, perfetto, speedscope};
use memgauge_snapshot::replace;

use crate::{EXIT_BAD_INPUT, print_to_stderr, print_unreadable, text};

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
    /// The rank to take from a folder [default: all for perfetto and parquet, and otherwise the one
    /// that the report leads with]
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A snapshot, for pytorch.org/memory_viz and torch.cuda._memory_viz
    Pickle,
    /// Memory, steps and pauses of all ranks on one clock, for ui.perfetto.dev
    Perfetto,
    /// Flame graphs, for speedscope.app
    Speedscope,
    /// Events in FILE, with stacks and steps in two files beside it, for DuckDB or Spark
    Parquet,
    /// The report with its pictures, in one file that needs nothing else
    Html,
}

pub fn run(options: Options) -> Result<u8> {
    let Options { path, format, output, rank } = options;
    let files = Files::new(vec![path.clone()], Detail::PICTURES);
    let run = crate::load::files_with_progress(&files);
    print_unreadable(&run);
    if run.is_empty() {
        return Ok(EXIT_BAD_INPUT);
    }
    let lead =
        run.file_of(rank).with_context(|| format!("{}: it has no such rank", path.display()))?;
    let takes_all = rank.is_none() && matches!(format, Format::Perfetto | Format::Parquet);
    let chosen = if takes_all { run.files().collect() } else { vec![lead] };

    let mut outputs = vec![output.clone()];
    if format == Format::Parquet {
        outputs.extend(["stacks.parquet", "steps.parquet"].map(|it| output.with_extension(it)));
    }
    for output in outputs.iter().filter_map(|it| it.canonicalize().ok()) {
        // An archive is among the ancestors of its files.
        let mut sources = run.files().flat_map(|it| Path::new(&it.path).ancestors());
        if sources.any(|it| it.is_file() && it.canonicalize().is_ok_and(|it| it == output)) {
            bail!("{}: that is a file to be exported; choose another name", output.display());
        }
    }
    let export = Export { files: &files, run: &run, chosen: &chosen };
    export.write(format, &outputs).with_context(|| format!("cannot write {}", output.display()))?;

    let names: Vec<_> = outputs.iter().map(|it| it.to_string_lossy()).collect();
    let from = if chosen.len() == 1 { lead.path.as_str().into() } else { path.to_string_lossy() };
    let next = match format {
        Format::Pickle => "Drop it on https://pytorch.org/memory_viz to see it.",
        Format::Perfetto => "Drop it on https://ui.perfetto.dev to see it.",
        Format::Speedscope => "Drop it on https://www.speedscope.app to see it.",
        Format::Parquet => "They hold the events, the stacks and the steps.",
        Format::Html => "Any browser shows it.",
    };
    print_to_stderr(&text::clean(&format!("Wrote {} from {from}. {next}", names.join(", "))));
    Ok(if run.unreadable.is_empty() { 0 } else { EXIT_BAD_INPUT })
}

struct Export<'a> {
    files: &'a Files,
    run: &'a Run,
    /// The files to export. There is at least one, and they are read one at a time.
    chosen: &'a [&'a FileReport],
}

impl Export<'_> {
    fn open(&self, file: &FileReport) -> Result<Explorer> {
        Ok(self.files.explore(&file.path)?)
    }

    fn write(&self, format: Format, outputs: &[PathBuf]) -> Result<()> {
        replace(&outputs[0], |file| {
            let (first, mut out) = (self.chosen[0], BufWriter::new(file));
            match format {
                Format::Pickle => memgauge_snapshot::write(self.open(first)?.trace(), &mut out)?,
                Format::Speedscope => {
                    speedscope::write(&self.open(first)?, self.run.title(), &mut out)?
                }
                Format::Html => out.write_all(self.page(first)?.as_bytes())?,
                Format::Perfetto => self.perfetto(&mut out)?,
                Format::Parquet => replace(&outputs[1], |stacks| {
                    replace(&outputs[2], |steps| self.parquet([file, stacks, steps]))
                })?,
            }
            Ok(out.flush()?)
        })
    }

    fn page(&self, file: &FileReport) -> Result<String> {
        let devices = self.run.named_devices().filter(|device| device.file.path == file.path);
        let lead =
            devices.max_by_key(|it| it.report.urgency()).context("no memory was recorded")?;
        html::render(self.run, &lead, &self.open(file)?).context("the file has changed")
    }

    fn perfetto(&self, out: impl Write) -> Result<()> {
        let (mut writer, by_file) =
            (perfetto::Writer::new(out, self.chosen.len()), self.run.needs_file_names());
        for file in self.chosen {
            let name = if by_file { file.name().to_owned() } else { format!("rank {}", file.rank) };
            writer.add(&name, &self.open(file)?)?;
        }
        Ok(())
    }

    fn parquet(&self, outs: [&std::fs::File; 3]) -> Result<()> {
        let absolute = |path: &Path| {
            Ok::<_, std::io::Error>(
                std::path::absolute(path)?.components().as_path().display().to_string(),
            )
        };
        let (mut writer, run) = (parquet::Writer::new(outs)?, absolute(&self.files.paths[0])?);
        for file in self.chosen {
            writer.add(&run, &absolute(file.path.as_ref())?, file.rank, &self.open(file)?)?;
        }
        Ok(writer.finish()?)
    }
}
