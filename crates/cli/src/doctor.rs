//! `memgauge doctor`. The checks run in a process of their own, as importing torch can crash.

use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use memgauge_api::{HardwareCheck, SCHEMA, text};
use memgauge_launch::{Mechanism, Python, available_mechanism};
use serde::{Deserialize, Serialize};

use crate::run::describe;
use crate::{hardware, json, print};

/// Comes before each check, as libraries print things too when they are imported.
const PREFIX: &str = "memgauge-check ";

/// What `memgauge doctor` says.
#[derive(Debug, Serialize)]
pub struct Checkup {
    pub schema: u32,
    pub checks: Vec<Check>,
    pub hardware: Option<HardwareCheck>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
}

/// With `jobs`, the GPU is checked too, and the exit code tells whether it passed.
pub fn run(python: Option<Python>, jobs: Option<&[String]>, as_json: bool) -> Result<u8> {
    let mut checkup = examine(Python::or_find(python.clone()));
    if !as_json {
        print(&text::doctor(checkup.checks.iter().map(|it| (it.ok, &*it.name, &*it.detail))))?;
    }
    checkup.hardware =
        jobs.map(|jobs| hardware::check(&Python::or_find(python)?, jobs)).transpose()?;
    if as_json {
        print(&json(&checkup)?)?;
    } else if let Some(hardware) = &checkup.hardware {
        print(&format!("\n{}", text::hardware(hardware)))?;
    }
    Ok(checkup.hardware.is_some_and(|it| !it.passed).into())
}

fn examine(python: Result<Python>) -> Checkup {
    let detail =
        format!("{}; reading snapshots and captures needs nothing else", env!("CARGO_PKG_VERSION"));
    let mut checks = vec![Check { name: "memgauge".into(), ok: true, detail }];
    if let Err(error) = python.and_then(|python| ask(&python, &mut checks)) {
        checks.push(Check { name: "recording".into(), ok: false, detail: format!("{error:#}") });
    }
    if cfg!(target_os = "linux") {
        let (ok, detail) = match available_mechanism() {
            Ok(it) => (it != Mechanism::RedirectOnly, describe(it).to_owned()),
            Err(error) => (false, format!("a dry run cannot be set up here: {error}")),
        };
        checks.push(Check { name: "dry_run_files".into(), ok, detail });
    }
    Checkup { schema: SCHEMA, checks, hardware: None }
}

fn ask(python: &Python, checks: &mut Vec<Check>) -> Result<()> {
    let mut command = Command::new(&python.executable);
    // Off the path, no file of the working folder can shadow a module.
    command.args([
        "-c",
        "import sys; del sys.path[0]; import memgauge._doctor as d; d.main(sys.argv[1])",
    ]);
    let output = command.arg(PREFIX).stdin(Stdio::null()).output()?;
    let lines = String::from_utf8_lossy(&output.stdout);
    checks.extend(
        lines.lines().filter_map(|line| serde_json::from_str(line.strip_prefix(PREFIX)?).ok()),
    );
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let last = errors.lines().last().unwrap_or("it printed nothing");
        bail!("Python stopped during the checks ({}): {last}", output.status);
    }
    Ok(())
}
