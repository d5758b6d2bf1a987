//! Colours, columns, numbers and the one-line picture.

use anstyle::{AnsiColor, Style};
use textwrap::core::display_width;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const ACCENT: Style = AnsiColor::Cyan.on_default();

/// The width that text is laid out for.
pub const WIDTH: usize = 100;

pub fn paint(style: Style, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{style}{text}{style:#}") }
}

/// Escapes the characters that could control a terminal, in text that comes from a file.
pub fn clean(text: &str) -> String {
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::new(), |mut out, c| {
        if is_control(c) {
            out.extend(c.escape_default())
        } else {
            out.push(c)
        }
        out
    })
}

/// [`clean`], cut to at most `len` characters.
pub fn clip(text: &str, len: usize) -> String {
    let text = clean(text);
    if text.chars().count() <= len {
        return text;
    }
    text.chars().take(len.saturating_sub(1)).chain(['…']).collect()
}

pub fn paragraph(text: &str) -> String {
    paragraph_of_width(text, WIDTH)
}

pub fn paragraph_of_width(text: &str, width: usize) -> String {
    fill(text, textwrap::Options::new(width))
}

/// A paragraph with a short label in a column of its own.
pub fn labelled(style: Style, label: &str, text: &str) -> String {
    hanging(&format!("{style}{label:7}{style:#}"), text)
}

/// A paragraph whose lines all start where the first does, after `prefix`.
pub fn hanging(prefix: &str, text: &str) -> String {
    let indent = " ".repeat(display_width(prefix));
    fill(text, textwrap::Options::new(WIDTH).initial_indent(prefix).subsequent_indent(&indent))
}

fn fill(text: &str, options: textwrap::Options<'_>) -> String {
    let options = options.break_words(false);
    textwrap::fill(text, options.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}

/// The sections that are not empty, with a blank line between them.
pub fn join(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Indented columns, of which those at `right` are aligned to the right. The last cell of a row
/// may run on under the columns that the row lacks.
pub fn table(rows: Vec<Vec<String>>, right: &[usize]) -> String {
    let width = |column: usize| {
        let bounded = rows.iter().filter(|row| column + 1 < row.len() || right.contains(&column));
        bounded.filter_map(|row| row.get(column)).map(|cell| display_width(cell)).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let mut out = String::new();
    for row in &rows {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            let padding = " ".repeat(widths[column].saturating_sub(display_width(cell)));
            let (before, after) =
                if right.contains(&column) { (&*padding, "") } else { ("", &*padding) };
            line += &format!("  {before}{cell}{after}");
        }
        out += line.trim_end();
        out.push('\n');
    }
    out
}

/// Rows of a [`table`] that leave `columns` cells empty, and then hold `text` in lines of `width`.
pub fn continued_rows(text: &str, columns: usize, width: usize) -> Vec<Vec<String>> {
    // A line breaks only between two facts, and never inside a shape.
    let (mut lines, mut depth) = (vec![String::new()], 0);
    let is_break = |c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    };
    for part in text.split_inclusive(is_break) {
        match lines
            .last_mut()
            .filter(|line| line.is_empty() || display_width(line) + display_width(part) <= width)
        {
            Some(line) => line.push_str(part),
            None => lines.push(part.trim_start().to_owned()),
        }
    }
    let row = |line: &String| {
        [vec![String::new(); columns], vec![paint(DIM, &format!("  {line}"))]].concat()
    };
    lines.iter().map(row).collect()
}

/// One bar for each value, from zero to `top`. A dot stands for an unknown value.
pub fn sparkline(values: &[Option<u64>], top: u64) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let bar = |value: u64| BARS[((value as f64 / top.max(1) as f64 * 7.0).round() as usize).min(7)];
    values.iter().map(|value| value.map_or('·', bar)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_control_the_terminal() {
        assert_eq!(clean("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn the_picture_runs_from_zero_to_the_peak() {
        assert_eq!(sparkline(&[Some(0), Some(30), None, Some(70)], 70), "▁▄·█");
    }
}
