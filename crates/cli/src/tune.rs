//! `memgauge tune`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use memgauge_analysis::{Run, Tune, TuneError};
use memgauge_input::Selection;
use memgauge_policy::size;

use crate::arguments::Format;
use crate::{EXIT_BAD_INPUT, complain, json, load, print, text};

#[derive(Args)]
pub struct Options {
    /// A snapshot, a capture, or a folder of either
    path: PathBuf,
    /// A value of PYTORCH_ALLOC_CONF to replay, in place of the search; may be repeated
    #[arg(long = "try", value_name = "ALLOC_CONF")]
    tries: Vec<String>,
    /// Replay on a device of this size
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    capacity: Option<u64>,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: Options) -> Result<u8> {
    let run = load::with_progress(Selection::of(&[&options.path]));
    complain(&run);
    if !run.is_empty() {
        let tune = tune(&run, &options.tries, options.capacity)?;
        print(&if options.format.json { json(&tune)? } else { text::tune(&tune) })?;
    }
    Ok(if run.unreadable.is_empty() { 0 } else { EXIT_BAD_INPUT })
}

/// Tunes the device that the report leads with. A run keeps no events, so its file is read again.
pub fn tune(run: &Run, tries: &[String], capacity: Option<u64>) -> Result<Tune> {
    let worst = run.worst().and_then(|place| run.files_and_devices().nth(place));
    let (file, device) = worst.context("no memory was recorded, so there is nothing to tune")?;
    let trace = memgauge_input::read(file.path.as_ref())?;
    match memgauge_analysis::tune(
        &trace,
        (device.device_type, device.device_index),
        tries,
        capacity,
    ) {
        Ok(tune) => Ok(Tune { rank: file.rank, unreadable: run.unreadable.clone(), ..tune }),
        Err(error @ (TuneError::Cpu | TuneError::NoHistory | TuneError::Tangled)) => {
            Err(anyhow!("{}: {error}", file.path))
        }
        Err(error) => Err(error.into()),
    }
}
