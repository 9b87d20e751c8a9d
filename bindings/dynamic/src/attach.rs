//! Attaching to a daemon or to an embedded engine, whichever was asked for or is there.

#![forbid(unsafe_code)]

use std::env;
use std::path::PathBuf;
use std::sync::Once;

use corelane::{ErrorKind, Options, ThreadLevel, ThreadMode};

use crate::embedded::Embedded;
use crate::{AnyLane, Failure, Owner, Typed};

/// Which engine a client uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineChoice {
    /// An embedded engine if there are settings for one. Else the daemon, if a socket is named or
    /// one is running. Else an embedded engine.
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
            match options.attach() {
                Err(error) if error.kind() == ErrorKind::NoEngine && !needs_daemon && !is_named => {
                }
                outcome => return Ok(AnyLane::new(typed(Owner::Client(outcome?)), None)),
            }
        }
        let engine = Embedded::share(self.config_file.as_deref(), &self.settings)?;
        let client = engine.attach(&self.options)?;
        Ok(AnyLane::new(typed(Owner::Client(client)), Some(engine)))
    }
}

/// Does what a Rust application would do in its `main`.
fn prepare_process() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        corelane_gpu::enable();
        corelane_engine::cli::log_warnings();
    });
}
