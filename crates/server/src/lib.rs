//! `memgauge view`: the page, and the answers that it asks for.
//!
//! The machine may be shared. So the server listens only on the loopback address, requires a token in
//! every path, changes nothing, and opens only the files that the user named.

mod assets;
mod guard;
mod queries;
mod routes;
mod state;

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use guard::Token;
use memgauge_api::{Files, Run};
use state::State;

/// The number of queries that are answered at the same time.
const WORKERS: usize = 4;

/// A server that has its port, and does not answer yet.
pub struct Server {
    listener: TcpListener,
    port: u16,
    token: Token,
}

impl Server {
    /// Binds a port. Port 0 picks a free one.
    pub fn bind(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        listener.set_nonblocking(true)?;
        Ok(Self { port: listener.local_addr()?.port(), listener, token: Token::new()? })
    }

    /// The port that was bound.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The page's address, with the token.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.token.as_str())
    }

    /// Opens the page in the user's browser.
    ///
    /// Anyone can read a command line, so the browser gets a private file that leads to the page.
    pub fn open_browser(&self) -> io::Result<()> {
        let mut file = tempfile::Builder::new().prefix("memgauge-").suffix(".html").tempfile()?;
        write!(
            file,
            r#"<!doctype html><meta http-equiv="refresh" content="0;url={}">"#,
            self.url()
        )?;
        open::that_detached(file.path())?;
        let remove_later = move || {
            std::thread::sleep(Duration::from_secs(20));
            drop(file);
        };
        std::thread::Builder::new().spawn(remove_later).map(drop)
    }

    /// Starts to answer, on a thread of its own. The page loads at once, and its queries wait for
    /// [`Serving::show`].
    pub fn start(self) -> io::Result<Serving> {
        let state = Arc::new(OnceLock::new());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(WORKERS)
            .build()?;
        let router = routes::router(state.clone(), self.token);
        let serve =
            async { axum::serve(tokio::net::TcpListener::from_std(self.listener)?, router).await };
        let thread = std::thread::Builder::new().spawn(move || runtime.block_on(serve))?;
        Ok(Serving { state, thread })
    }
}

/// A server that is answering.
pub struct Serving {
    state: Arc<OnceLock<State>>,
    thread: JoinHandle<io::Result<()>>,
}

impl Serving {
    /// Answers until the process ends. `run` is the first summary of `files`.
    pub fn show(self, files: Files, run: Run) -> io::Result<()> {
        self.state.get_or_init(|| State::new(files, run)).current().prepare();
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
