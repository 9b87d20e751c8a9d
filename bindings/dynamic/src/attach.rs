//! Attaching to a daemon or to an embedded engine, whichever was asked for or is there.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use corelane::abi::folder::daemon_last_seen;
use corelane::{Client, ErrorKind, Options, ThreadLevel, ThreadMode};

use crate::embedded::Embedded;
use crate::{AnyLane, Failure, Owner, Typed};

/// How long after a daemon's end another is expected.
const RESTART: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(50);

/// Which engine a client uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineChoice {
    /// An embedded engine if there are settings for one. Else the daemon, if a socket is named or
    /// one is running or restarting. Else an embedded engine.
    #[default]
    Auto,
    /// The daemon.
    Daemon,
    /// An engine in this process.
    Embedded,
}

/// All that attaching takes, but the thread mode.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The client's own options.
    pub options: Options,
    /// Which engine to use.
    pub engine: EngineChoice,
    /// The daemon's socket.
    pub socket: Option<PathBuf>,
    /// An embedded engine's file of settings.
    pub config_file: Option<PathBuf>,
    /// Keys and values that override that file and the environment.
    pub settings: Vec<(String, String)>,
    /// Makes an embedded engine inline, with these further settings. They do not ask for one.
    pub inline: Option<Vec<(String, String)>>,
}

impl Request {
    /// Attaches, and gives the client as its first lane.
    pub fn attach(&self, level: impl FnOnce() -> ThreadLevel) -> Result<AnyLane, Failure> {
        prepare_process();
        match level() {
            ThreadLevel::Single => self.attach_as(Typed::Single),
            ThreadLevel::Serialized => self.attach_as(Typed::Serialized),
            _ => self.attach_as(Typed::Multi),
        }
    }

    fn attach_as<M: ThreadMode>(&self, typed: fn(Owner<M>) -> Typed) -> Result<AnyLane, Failure> {
        let has_settings = self.config_file.is_some() || !self.settings.is_empty();
        let embeds = has_settings || self.engine == EngineChoice::Embedded;
        let needs_daemon = self.socket.is_some() || self.engine == EngineChoice::Daemon;
        if embeds && needs_daemon {
            return Err(Failure::invalid(
                "the options ask for both the daemon and an embedded engine; a socket is the \
                 daemon's, and settings are an embedded engine's",
            ));
        }
        if !embeds {
            let options = self
                .socket
                .iter()
                .fold(self.options.clone(), Options::socket);
            let is_named = env::var_os("CORELANE_SOCKET").is_some_and(|path| !path.is_empty());
            let found = match needs_daemon || is_named {
                true => Some(options.attach()?),
                false => find_daemon(&options)?,
            };
            if let Some(client) = found {
                return Ok(AnyLane::new(typed(Owner::Client(client)), None));
            }
        }
        let settings = [&self.settings, self.inline.as_deref().unwrap_or_default()].concat();
        let engine = Embedded::share(
            self.config_file.as_deref(),
            &settings,
            self.inline.is_some(),
        )?;
        let client = engine.attach(&self.options)?;
        Ok(AnyLane::new(typed(Owner::Client(client)), Some(engine)))
    }
}

/// Attaches to the daemon if there is one, or soon will be again. An embedded engine in its place
/// would have neither its address nor its settings.
fn find_daemon<M: ThreadMode>(options: &Options) -> corelane::Result<Option<Client<M>>> {
    let (began, mut has_waited) = (Instant::now(), false);
    loop {
        let error = match options.attach() {
            Ok(client) => return Ok(Some(client)),
            Err(error) => error,
        };
        // A daemon that stops in the middle of an attach is as good as absent.
        let is_absent = matches!(error.kind(), ErrorKind::NoEngine | ErrorKind::EngineLost);
        let Some(ago) = daemon_last_seen().filter(|_| is_absent) else {
            return (error.kind() == ErrorKind::NoEngine)
                .then_some(None)
                .ok_or(error);
        };
        if ago >= RESTART {
            tracing::warn!(
                "this host's daemon was last seen {} s ago, so this client embeds an engine, which \
                 has none of the daemon's settings; choose the engine \"daemon\" or \"embedded\" to \
                 say which you mean",
                ago.as_secs()
            );
            return Ok(None);
        }
        // Still seen, and still not answering.
        if began.elapsed() >= 3 * RESTART {
            return Err(error);
        }
        if !mem::replace(&mut has_waited, true) {
            tracing::warn!("this host's daemon has just stopped; waiting {RESTART:?} for the next");
        }
        thread::sleep(RETRY);
    }
}

/// Does what a Rust application would do in its `main`.
pub fn prepare_process() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        corelane_gpu::enable();
        corelane_engine::cli::log_warnings();
    });
}
