//! Runs the `corelane` program with a config, an environment and a runtime folder of its own.
//!
//! ```no_run
//! # use corelane_tests::daemon::Site;
//! let daemon = Site::new().config("network.listen = '127.0.0.1:0'").start();
//! let client: corelane::Client = daemon.options().name("a").attach().unwrap();
//! assert_eq!(daemon.stat()["clients"][0]["name"], client.name());
//! ```

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

use crate::artifacts;
use crate::process::{Ended, Process, Signal, run};
use crate::waiting::eventually;
use crate::waiting::{PATIENCE, patiently};

/// One user on one host: a folder, a config and an environment. Clones share the folder.
#[derive(Clone)]
pub struct Site {
    folder: Arc<TempDir>,
    variables: Vec<(OsString, OsString)>,
}

impl Site {
    /// An empty config, in a new folder.
    pub fn new() -> Self {
        // Built now, so that no test's deadline includes the build.
        artifacts::corelane();
        let site = Self {
            folder: Arc::new(TempDir::with_prefix("site-").expect("a temporary folder")),
            variables: Vec::new(),
        };
        site.config("")
    }

    /// Replaces the config file. Its relative paths start from [`Site::folder`].
    pub fn config(self, toml: &str) -> Self {
        fs::write(self.config_file(), toml).expect("a writable folder");
        self
    }

    /// Sets a variable for the engine and every other command.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// The commands' working folder and `XDG_RUNTIME_DIR`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The config file.
    pub fn config_file(&self) -> PathBuf {
        self.folder().join("engine.toml")
    }

    /// The attach socket.
    pub fn socket(&self) -> PathBuf {
        self.folder().join("corelane/engine.sock")
    }

    /// Options with which this process attaches to the site's engine.
    pub fn options(&self) -> corelane::Options {
        let options = corelane::Options::new().namespace("");
        options.socket(self.socket()).timeout(PATIENCE)
    }

    /// Makes any program run at this site, free of the caller's own `CORELANE_` variables.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CORELANE_") && !text.starts_with("CORELANE_TEST_") {
                command.env_remove(name);
            }
        }
        command
            .current_dir(self.folder())
            .env_remove("NOTIFY_SOCKET")
            .env("XDG_RUNTIME_DIR", self.folder())
            .env("CORELANE_SOCKET", self.socket())
            .envs(self.variables.iter().cloned())
    }

    /// `corelane` with `args`, and no standard input.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(artifacts::corelane());
        self.apply(&mut command).args(args).stdin(Stdio::null());
        command
    }

    /// As [`Site::command`], with `--config` and the site's file.
    pub fn configured(&self, args: &[&str]) -> Command {
        let mut command = self.command(args);
        command.arg("--config").arg(self.config_file());
        command
    }

    /// Makes a network key called `name` in the site's folder, and gives its path.
    #[track_caller]
    pub fn make_key(&self, name: &str) -> PathBuf {
        run(&mut self.command(&["keygen", name])).success();
        self.folder().join(name)
    }

    /// Starts the engine and waits until it is ready. After one has ended, this starts the next.
    #[track_caller]
    pub fn start(&self) -> Daemon {
        self.start_with(|command| command)
    }

    /// As [`Site::start`], on a modelled host, say: `start_with(|command| host.apply(command))`.
    #[track_caller]
    pub fn start_with(&self, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Daemon {
        let mut process = Process::capturing(adjust(&mut self.configured(&["run"])));
        let ready = patiently(|| {
            let (has_ended, output) = (process.has_ended(), process.output());
            (has_ended || output.ends_with('\n')).then_some(output)
        });
        let ready = ready.filter(|line| line.starts_with("ready"));
        Daemon {
            ready: ready.unwrap_or_else(|| panic!("the engine did not start:\n{}", process.log())),
            process,
            site: self.clone(),
        }
    }
}

impl Default for Site {
    fn default() -> Self {
        Self::new()
    }
}

/// A running `corelane run`, which dereferences to its [`Site`]. Dropping it kills it.
pub struct Daemon {
    /// The engine's process, for its id, log and signals.
    pub process: Process,
    ready: String,
    site: Site,
}

impl Daemon {
    /// The `host:port` at which it listens.
    #[track_caller]
    pub fn address(&self) -> &str {
        self.announced("address=").expect("network.listen is set")
    }

    /// The `host:port` at which it serves metrics.
    #[track_caller]
    pub fn metrics_address(&self) -> &str {
        self.announced("metrics=").expect("metrics.listen is set")
    }

    fn announced(&self, name: &str) -> Option<&str> {
        self.ready
            .split_whitespace()
            .find_map(|field| field.strip_prefix(name))
    }

    /// What `corelane stat --json` would print.
    #[track_caller]
    pub fn stat(&self) -> Value {
        corelane_engine::stat(Some(&self.socket())).expect("the engine answers")
    }

    /// Waits until a client of this name has attached, and gives its entry in [`Daemon::stat`].
    #[track_caller]
    pub fn await_client(&self, name: &str) -> Value {
        eventually(name, || {
            let clients = self.stat()["clients"].as_array()?.clone();
            clients.into_iter().find(|client| client["name"] == name)
        })
    }

    /// Sends SIGTERM, and waits for the end.
    #[track_caller]
    pub fn stop(self) -> Ended {
        self.process.signal(Signal::TERM);
        self.process.finish()
    }
}

impl Deref for Daemon {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}
