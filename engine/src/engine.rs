//! Starting and stopping an engine.

#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use corelane::abi::fork::Birthplace;
use corelane::abi::inline::InlineCore;
use corelane::abi::socket::Socket;
use corelane::{Client, ErrorKind, Options, ThreadMode};
use corelane_config::Config;

use crate::Error;
use crate::control::{Control, Kind, News, Postbox};
use crate::metrics::Endpoint;

/// A running engine: its polling cores and its control thread.
///
/// Dropping it lets the work in flight finish, for at most `engine.drain`, and stops it.
///
/// ```
/// use corelane::{Filter, Options, Single};
/// use corelane_engine::{Config, Engine};
///
/// let engine = Engine::embedded(&Config::default())?;
/// let a = engine.attach::<Single>(&Options::new())?;
/// let b = engine.attach::<Single>(&Options::new())?;
/// a.send(&a.peer(&b.address())?, 0, b"hello")?;
/// assert_eq!(b.recv(Filter::any())?.data, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Engine {
    postbox: Arc<Postbox>,
    socket: Option<PathBuf>,
    advertised: Option<String>,
    inline_core: Option<Arc<dyn InlineCore>>,
    control: Option<JoinHandle<()>>,
    metrics: Option<Endpoint>,
    birthplace: Birthplace,
}

impl Engine {
    /// Starts the host's engine, to which other processes attach through `engine.socket`.
    pub fn daemon(config: &Config) -> Result<Self, Error> {
        Self::start(config, Kind::Daemon)
    }

    /// Starts an engine for this process alone. Its NICs reach the process's own memory directly,
    /// and its clients still meet those of this user's other engines on the host.
    pub fn embedded(config: &Config) -> Result<Self, Error> {
        Self::start(config, Kind::Embedded)
    }

    /// As [`Engine::embedded`], with one core and no polling thread: the clients' own calls turn it.
    ///
    /// That saves a hop between CPUs. But work that goes through the engine, including what remote
    /// peers ask of it, moves only while some client polls, waits, receives or makes a blocking
    /// call; a `try_send` or a post alone only queues.
    pub fn inline(config: &Config) -> Result<Self, Error> {
        Self::start(config, Kind::Inline)
    }

    fn start(config: &Config, kind: Kind) -> Result<Self, Error> {
        let mut control = Control::new(config, kind)?;
        let listen = config.metrics.listen.as_ref();
        let metrics = match listen.map(|listen| Endpoint::start(listen, &control.postbox())) {
            // The processes of a job often share their settings.
            Some(Err(error)) if kind != Kind::Daemon && !error.is_bad_config() => {
                tracing::warn!("this engine serves no metrics: {error}");
                None
            }
            metrics => metrics.transpose()?,
        };
        control.metrics = metrics.as_ref().map(|it| it.address.clone());
        let mut engine = Self {
            metrics,
            postbox: control.postbox(),
            socket: control.socket().map(Into::into),
            advertised: control.advertised().map(Into::into),
            inline_core: control.inline_core(),
            control: None,
            birthplace: Birthplace::here(),
        };
        let thread = thread::Builder::new()
            .name("corelane-control".into())
            .spawn(|| control.run());
        engine.control = Some(thread.map_err(Error::starting)?);
        Ok(engine)
    }

    /// Attaches a client in this process, in the thread mode `M`. The socket in `options` is not
    /// used. Drop the client before the engine.
    pub fn attach<M: ThreadMode>(&self, options: &Options) -> corelane::Result<Client<M>> {
        if self.birthplace.is_forked() {
            return Err(ErrorKind::Forked.into());
        }
        let (ours, theirs) = Socket::pair().map_err(|cause| {
            corelane::Error::new(ErrorKind::System, format!("cannot attach: {cause}"))
        })?;
        self.postbox.post(News::Embedded(ours.into()));
        options.attach_embedded(theirs, self.inline_core.clone())
    }

    /// The core of an inline engine, which any thread may turn.
    #[doc(hidden)]
    pub fn inline_core(&self) -> Option<Arc<dyn InlineCore>> {
        self.inline_core.clone()
    }

    /// The attach socket of a daemon.
    pub fn socket(&self) -> Option<&Path> {
        self.socket.as_deref()
    }

    /// The `host:port` at which other engines reach this one, if it listens.
    pub fn advertised(&self) -> Option<&str> {
        self.advertised.as_deref()
    }

    /// The `host:port` at which it serves metrics, if `metrics.listen` is set.
    pub fn metrics_address(&self) -> Option<&str> {
        self.metrics.as_ref().map(|it| it.address.as_str())
    }

    /// The cores, clients, peers and counters, as `corelane stat --json` prints them. Fields may be
    /// added. It waits up to a second for the clients to say what waits, and is null in a forked child.
    pub fn stat(&self) -> serde_json::Value {
        if self.birthplace.is_forked() {
            return serde_json::Value::Null;
        }
        self.postbox.stat().unwrap_or_default()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let (control, metrics) = (self.control.take(), self.metrics.take());
        if self.birthplace.is_forked() {
            return mem::forget((control, metrics));
        }
        self.postbox.post(News::Stop);
        drop(control.map(JoinHandle::join));
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("socket", &self.socket)
            .field("advertised", &self.advertised)
            .finish_non_exhaustive()
    }
}
