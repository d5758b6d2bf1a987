//! Reads the text of a site's line from its source file, or from the capture if it is in a notebook.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use memgauge_trace::{Metadata, Trace, fact};

const MAX_FILE_LEN: u64 = 4 << 20;
const MAX_FILES: usize = 256;

/// Whether a process was recorded on this machine.
pub fn is_local(metadata: &Metadata) -> bool {
    gethostname::gethostname().to_string_lossy() == metadata.host
}

/// Reads a Python file only if the capture is from this machine, and the file is older than the
/// capture. Otherwise the text could be that of another line, and a wrong line is worse than none.
pub struct Sources<'a> {
    trace: Option<&'a Trace>,
    metadata: Option<&'a Metadata>,
    files: RefCell<HashMap<String, Option<String>>>,
}

impl<'a> Sources<'a> {
    /// Without a trace, no line has a text.
    pub fn new(trace: Option<&'a Trace>) -> Self {
        let metadata = trace.and_then(Trace::capture).map(|capture| &capture.metadata);
        Self { trace, metadata: metadata.filter(|it| is_local(it)), files: RefCell::default() }
    }

    fn line_of_a_cell(&self, file: &str, line: u32) -> Option<&'a str> {
        self.trace?.fact(None, &format!("{}{file}:{line}", fact::CELL_LINE_PREFIX))
    }

    pub fn line(&self, file: &str, line: u32) -> Option<String> {
        if let Some(code) = self.line_of_a_cell(file, line) {
            return Some(code.trim().to_owned());
        }
        self.with_text(file, |text| {
            let code = text.lines().nth(line.checked_sub(1)? as usize)?;
            Some(code.trim_start_matches('\u{feff}').trim().to_owned())
        })?
    }

    /// Those of the lines with these numbers that the file has, as they are indented.
    pub fn lines(&self, file: &str, numbers: RangeInclusive<u32>) -> Vec<(u32, String)> {
        let found = self.with_text(file, |text| {
            let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
            let wanted = lines.filter(|(number, _)| numbers.contains(number));
            wanted.map(|(number, line)| (number, line.trim_end().to_owned())).collect()
        });
        let of_a_cell = |number| Some((number, self.line_of_a_cell(file, number)?.to_owned()));
        found.unwrap_or_else(|| numbers.filter_map(of_a_cell).collect())
    }

    /// The numbers of the lines whose code `matches`. Comments and docstrings are not code.
    pub fn find(&self, file: &str, matches: &dyn Fn(&str) -> bool) -> Vec<u32> {
        let found = self.with_text(file, |text| {
            let code = without_comments(text);
            let lines = (1..).zip(code.lines()).filter(|(_, line)| matches(line.trim()));
            lines.map(|(number, _)| number).collect()
        });
        found.unwrap_or_default()
    }

    fn with_text<T>(&self, file: &str, look: impl FnOnce(&str) -> T) -> Option<T> {
        let (metadata, mut files) = (self.metadata?, self.files.borrow_mut());
        if files.len() < MAX_FILES && !files.contains_key(file) {
            files.insert(file.to_owned(), read(metadata, file));
        }
        Some(look(files.get(file)?.as_ref()?))
    }
}

/// Python source without its comments and its strings in triple quotes. Every line keeps its number.
fn without_comments(mut source: &str) -> String {
    const TRIPLE_QUOTES: [&str; 2] = ["\"\"\"", "'''"];
    let mut code = String::new();
    while let Some(at) = source.find(['#', '"', '\'']) {
        code += &source[..at];
        let rest = &source[at..];
        let line = rest.split('\n').next().unwrap_or_default();
        let len = if let Some(quotes) = TRIPLE_QUOTES.into_iter().find(|it| rest.starts_with(it)) {
            let len = rest[3..].find(quotes).map_or(rest.len(), |end| end + 6);
            code.extend(rest[..len].matches('\n'));
            len
        } else if rest.starts_with('#') {
            line.len()
        } else {
            let len = line[1..].find(&line[..1]).map_or(line.len(), |end| end + 2);
            code += &line[..len];
            len
        };
        source = &rest[len..];
    }
    code + source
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_docstrings_are_left_out_and_lines_keep_their_numbers() {
        let source = "'''Calls é()\ntwice.'''\nf('#', \"'\")  # Or g('\nh(\"open\n";
        assert_eq!(without_comments(source), "\n\nf('#', \"'\")  \nh(\"open\n");
    }
}
