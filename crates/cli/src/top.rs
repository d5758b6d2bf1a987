//! `memgauge top`.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::{cursor, execute, queue, terminal};
use memgauge_api::text::{self, Screen};
use memgauge_api::{Live, Selection};

use crate::{EXIT_BAD_INPUT, print, print_to_stderr};

const INTERVAL: Duration = Duration::from_secs(1);

/// After analysing the selected rank, the next analysis waits this many times as long.
const REST_FACTOR: u32 = 10;

/// `--once` lists this many ranks.
const ROWS_WHEN_PRINTED: usize = 32;

const KEYS: &str = "Up and Down select a rank, Home follows the worst, and q quits.";

#[derive(Args)]
pub struct Options {
    /// The folder that the job records into, or one capture
    path: PathBuf,
    /// Print the table once, and exit [default when the output is not a terminal]
    #[arg(long)]
    once: bool,
}

pub fn run(options: &Options) -> Result<u8> {
    let mut top = Top {
        path: &options.path,
        live: Live::default(),
        chosen: None,
        next_analysis: Instant::now(),
    };
    let selection = Selection::of(&[top.path]);
    if options.once || !std::io::stdout().is_terminal() {
        top.refresh();
        if top.live.ranks().is_empty() {
            return Ok(report_nothing(selection));
        }
        return print(&top.text(ROWS_WHEN_PRINTED, None)).map(|()| 0);
    }
    if !selection.may_appear() && !selection.paths().flat_map(Path::ancestors).any(Path::is_file) {
        return Ok(report_nothing(selection));
    }
    let interrupted = memgauge_launch::interruption_flag()?;
    let _screen = FullScreen::enter()?;
    let mut next_refresh = Instant::now();
    while !interrupted.load(std::sync::atomic::Ordering::SeqCst) {
        if Instant::now() >= next_refresh {
            top.refresh();
            next_refresh = Instant::now() + INTERVAL;
        }
        top.draw()?;
        if event::poll(next_refresh.saturating_duration_since(Instant::now()))?
            && let Event::Key(key) = event::read()?
            && !top.press(key)
        {
            break;
        }
    }
    Ok(0)
}

fn report_nothing(selection: Selection) -> u8 {
    let run = memgauge_api::summarise(selection, &|_| {});
    crate::print_unreadable(&run);
    if run.unreadable.is_empty() {
        print_to_stderr(&text::error("no memory has been recorded there yet"));
    }
    EXIT_BAD_INPUT
}

struct Top<'a> {
    path: &'a Path,
    live: Live,
    /// The file of the rank that the user has selected. Without one, the worst rank is selected.
    chosen: Option<PathBuf>,
    next_analysis: Instant,
}

impl Top<'_> {
    fn selected(&self) -> usize {
        let mut ranks = self.live.ranks().into_iter();
        ranks.position(|(path, _)| Some(path) == self.chosen.as_deref()).unwrap_or(0)
    }

    fn refresh(&mut self) {
        self.live.refresh(&Selection::of(&[self.path]));
        self.examine();
    }

    fn examine(&mut self) {
        let Some(path) = self.live.ranks().get(self.selected()).map(|it| it.0.to_owned()) else {
            return;
        };
        let start = Instant::now();
        if start >= self.next_analysis || self.live.examined(&path).is_none() {
            self.live.examine(&path);
            self.next_analysis = start + start.elapsed() * REST_FACTOR;
        }
    }

    fn text(&self, rows: usize, width: Option<usize>) -> String {
        let (ranks, selected) = (self.live.ranks(), self.selected());
        let Some((path, _)) = ranks.get(selected) else {
            return format!(
                "Waiting for a job to record into {}.\n",
                text::clean(&self.path.to_string_lossy())
            );
        };
        text::top(&Screen {
            ranks: &ranks,
            selected,
            examined: self.live.examined(path),
            rows,
            width,
        })
    }

    /// Returns false for a key that ends the command.
    fn press(&mut self, key: KeyEvent) -> bool {
        let row = match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Up | KeyCode::Char('k') => Some(self.selected().saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => Some(self.selected() + 1),
            KeyCode::Home => None,
            _ => return true,
        };
        let ranks = self.live.ranks();
        let chosen = row.and_then(|row| ranks.get(row).or(ranks.last()));
        self.chosen = chosen.map(|(path, _)| path.to_path_buf());
        self.examine();
        true
    }

    fn draw(&self) -> Result<()> {
        let (width, height) = terminal::size()?;
        // A terminal that does not know its size says 0.
        let (width, height) = (Some(width.into()).filter(|&it| it > 0), usize::from(height).max(2));
        // The ranks get up to a third of the screen, and the selected one's details the rest.
        let text = self.text(height / 3, width);
        let lines = text.lines().chain(std::iter::repeat("")).take(height - 1).chain([KEYS]);
        let mut frame = Vec::new();
        for (row, line) in (0..).zip(lines) {
            queue!(
                frame,
                cursor::MoveTo(0, row),
                terminal::Clear(terminal::ClearType::CurrentLine)
            )?;
            let line = if anstream::AutoStream::choice(&std::io::stdout())
                == anstream::ColorChoice::Never
            {
                text::plain(line)
            } else {
                line.to_owned()
            };
            frame.extend(console::truncate_str(&line, width.unwrap_or(usize::MAX), "…").as_bytes());
        }
        let mut out = std::io::stdout().lock();
        Ok(out.write_all(&frame).and_then(|()| out.flush())?)
    }
}

/// Gives the terminal back as it was, however the command ends.
struct FullScreen;

impl FullScreen {
    fn enter() -> Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(
            std::io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        _ = execute!(
            std::io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        _ = terminal::disable_raw_mode();
    }
}
