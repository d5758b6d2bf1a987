//! The text of a site's line.

use std::path::Path;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use memgauge_trace::Metadata;

const MAX_FILE_LEN: u64 = 4 << 20;
const MAX_FILES: usize = 256;

/// Whether a process was recorded on this machine.
pub fn is_local(metadata: &Metadata) -> bool {
    gethostname::gethostname().to_string_lossy() == metadata.host
}

/// Reads only Python files, for a capture of this machine, that are older than the capture. Any
/// other text could be of a different line, and a wrong line is worse than none.
pub struct Sources<'a> {
    metadata: Option<&'a Metadata>,
    files: HashMap<&'a str, Option<String>>,
}

impl<'a> Sources<'a> {
    pub fn new(metadata: Option<&'a Metadata>) -> Self {
        Self { metadata: metadata.filter(|it| is_local(it)), files: HashMap::default() }
    }

    pub fn line(&mut self, file: &'a str, line: u32) -> Option<String> {
        let metadata = self.metadata?;
        if self.files.len() < MAX_FILES {
            self.files.entry(file).or_insert_with(|| read(metadata, file));
        }
        let text = self.files.get(file)?.as_ref()?;
        let code = text.lines().nth(line.checked_sub(1)? as usize)?;
        Some(code.trim_start_matches('\u{feff}').trim().to_owned())
    }
}

fn read(metadata: &Metadata, file: &str) -> Option<String> {
    let path = Path::new(&metadata.directory).join(file).canonicalize().ok()?;
    let status = path.metadata().ok()?;
    let started =
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(metadata.start_time_us))?;
    let usable = path.extension()? == "py"
        && status.is_file()
        && status.len() <= MAX_FILE_LEN
        && status.modified().ok()? <= started;
    usable.then(|| Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned()))?
}
