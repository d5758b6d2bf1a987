//! What the user asked to run.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

use crate::Python;

/// What to run, then its arguments. Never empty.
#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    /// A Python script.
    Script(Vec<OsString>),
    /// A Python module, as with `-m`.
    Module(Vec<OsString>),
    /// Any program.
    Command(Vec<OsString>),
}

impl Target {
    /// Reads the words that follow our own options. `None` if they name nothing.
    pub fn parse(mut words: Vec<OsString>) -> Option<Self> {
        let first = words.first()?.to_string_lossy().into_owned();
        let kind = match (first.as_str(), first.strip_prefix("-m")) {
            ("--", _) => {
                words.remove(0);
                let is_script = Path::new(words.first()?).extension().is_some_and(|it| it == "py");
                if is_script { Self::Script } else { Self::Command }
            }
            (_, Some(module)) => {
                words.splice(..1, Some(module.into()).filter(|_| !module.is_empty()));
                Self::Module
            }
            _ => Self::Script,
        };
        (!words.is_empty()).then(|| kind(words))
    }

    pub(crate) fn command(&self, python: &Python) -> Result<Command> {
        let mut command = Command::new(&python.executable);
        match self {
            Self::Script(words) if !Path::new(&words[0]).exists() => {
                let name = words[0].to_string_lossy();
                if name.ends_with(".py") {
                    bail!("{name}: no such script");
                }
                bail!(
                    "{name}: no such script; to run a command, write: memgauge run -- {name} ..."
                );
            }
            Self::Script(words) => command.args(words),
            Self::Module(words) => command.arg("-m").args(words),
            Self::Command(words) => {
                command = Command::new(&words[0]);
                command.args(&words[1..])
            }
        };
        Ok(command)
    }
}
