//! `memgauge view`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use clap::Args;
use memgauge_api::{Detail, Files, lock};
use memgauge_server::{Server, Serving};

use crate::{EXIT_BAD_INPUT, load, print, print_to_stderr, print_unreadable, text};

/// The port is the same each time, so that one ssh tunnel can be reused.
const USUAL_PORT: u16 = 8741;

/// Once this much has been read without an error, the browser loads the page while the rest is read.
const PLAUSIBLE_BYTES: u64 = 2 << 20;

#[derive(Args)]
pub struct Options {
    /// Snapshots, captures, or folders of either
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The port on 127.0.0.1; 0 picks a free one [default: 8741 if it is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Only print the address, and open no browser
    #[arg(long)]
    no_open: bool,
}

pub fn run(options: Options) -> Result<u8> {
    let server = match (Server::bind(options.port.unwrap_or(USUAL_PORT)), options.port) {
        (Err(error), None) if error.kind() == ErrorKind::AddrInUse => Server::bind(0),
        (result, _) => result,
    };
    let server = server.with_context(|| {
        format!(
            "cannot listen on port {} (--port 0 picks a free one)",
            options.port.unwrap_or(USUAL_PORT)
        )
    })?;
    let files = Files::new(options.paths, Detail::PICTURES);
    let (server, serving, bytes_read) =
        (Mutex::new(Some(server)), OnceLock::new(), AtomicU64::new(0));
    let start = || {
        serving.get_or_init(|| lock(&server).take().map(|it| announce(it, !options.no_open)));
    };
    let mut run = load::with_bar(files.selection(), |selection, progress| {
        files.summarise(selection, &|bytes| {
            if bytes_read.fetch_add(bytes, Relaxed) > PLAUSIBLE_BYTES {
                start();
            }
            progress(bytes);
        })
    });
    if files.selection().may_appear() {
        run.unreadable.clear();
        print_to_stderr(
            "Nothing has been recorded there yet. The page shows the job once it starts.",
        );
    } else {
        print_unreadable(&run);
        if run.is_empty() {
            return Ok(EXIT_BAD_INPUT);
        }
    }
    start();
    let serving = serving.into_inner().flatten().context("the server did not start")??;
    serving.show(files, run).context("the server stopped")?;
    Ok(0)
}

/// Prints the address, opens the browser, and starts the server.
fn announce(server: Server, may_open: bool) -> Result<Serving> {
    let (port, host) = (server.port(), text::clean(&gethostname::gethostname().to_string_lossy()));
    print(&format!(
        "{}\nFrom another machine, first run: ssh -L {port}:127.0.0.1:{port} {host}\n",
        server.url()
    ))?;
    print_to_stderr("Whoever has that address can read the trace. Ctrl-C stops the server.");
    if may_open && has_screen() {
        _ = server
            .open_browser()
            .inspect_err(|error| print_to_stderr(&format!("No browser could be opened: {error}")));
    }
    server.start().context("the server did not start")
}

/// Without a screen, opening a page might start a text browser in the terminal.
fn has_screen() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|it| !it.is_empty());
    !cfg!(target_os = "linux") || is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")
}
