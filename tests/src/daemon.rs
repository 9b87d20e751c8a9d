//! Runs the `corelane` program with a config, an environment and a runtime folder of its own.
//!
//! ```no_run
//! # use corelane_tests::daemon::Site;
//! let daemon = Site::new().config("network.listen = '127.0.0.1:0'").start();
//! let client: corelane::Client = daemon.options().name("a").attach().unwrap();
//! assert_eq!(daemon.stat()["clients"][0]["name"], client.name());
//! ```

use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::artifacts;

/// How long anything may take on a loaded machine before it counts as a hang.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `probe` has a result.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    patiently(probe).unwrap_or_else(|| panic!("waited in vain for {what}"))
}

fn patiently<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match probe() {
            None if began.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(5)),
            result => return result,
        }
    }
}

/// One user on one host: a folder, a config and an environment. Clones share the folder.
#[derive(Clone)]
pub struct Site {
    folder: Arc<TempDir>,
    /// Tells apart the files of the engines that share the folder.
    name: String,
    variables: Vec<(OsString, OsString)>,
}

impl Site {
    /// An empty config, in a new folder.
    pub fn new() -> Self {
        // Built now, so that no test's deadline includes the build.
        artifacts::corelane();
        let site = Self {
            folder: Arc::new(TempDir::with_prefix("site-").expect("a temporary folder")),
            name: "engine".into(),
            variables: Vec::new(),
        };
        site.config("")
    }

    /// A site for another engine of the same user and host, with its own socket and an empty config.
    pub fn sibling(&self, name: &str) -> Self {
        let name = name.into();
        Self {
            name,
            ..self.clone()
        }
        .config("")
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
        self.folder().join(format!("{}.toml", self.name))
    }

    /// The attach socket.
    pub fn socket(&self) -> PathBuf {
        self.folder().join(format!("corelane/{}.sock", self.name))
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

/// A child whose standard error is kept. Dropping it kills it, and shows that if the test fails.
pub struct Process {
    child: Child,
    output: Option<File>,
    log: File,
}

impl Process {
    /// Starts `command`, with the standard output that it was given.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let (log, writer) = scratch();
        Self {
            child: command.stderr(writer).spawn().expect("the program starts"),
            output: None,
            log,
        }
    }

    /// Starts `command`, and keeps its standard output too.
    #[track_caller]
    pub fn capturing(command: &mut Command) -> Self {
        let (output, writer) = scratch();
        let mut process = Self::spawn(command.stdout(writer));
        process.output = Some(output);
        process
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The other end of a piped standard input.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is piped")
    }

    /// The other end of a piped standard output.
    pub fn stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("standard output is piped")
    }

    /// The standard output so far, if it is kept.
    pub fn output(&self) -> String {
        self.output.as_ref().map(contents).unwrap_or_default()
    }

    /// The standard error so far.
    pub fn log(&self) -> String {
        contents(&self.log)
    }

    /// Waits for a line of standard error that contains `fragment`.
    #[track_caller]
    pub fn await_log(&self, fragment: &str) -> String {
        let find = |log: String| {
            log.lines()
                .find(|line| line.contains(fragment))
                .map(Into::into)
        };
        eventually(fragment, || find(self.log()))
    }

    /// Sends a signal. Do not call it after [`Process::has_ended`] has said yes.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child exists");
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("a child").is_some()
    }

    /// Waits for the end.
    #[track_caller]
    pub fn finish(mut self) -> Ended {
        Ended {
            status: eventually("a program to end", || {
                self.child.try_wait().expect("a child")
            }),
            output: self.output(),
            log: self.log(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("standard error of process {}:\n{}", self.id(), self.log());
        }
    }
}

/// Runs `command` to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Ended {
    Process::capturing(command).finish()
}

/// What a program left.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output, if that was kept.
    pub output: String,
    /// Its standard error.
    pub log: String,
}

impl Ended {
    /// Checks that it succeeded, and gives its output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.output
    }

    /// As [`Ended::success`], for an output of JSON.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).expect("the output is JSON")
    }

    /// Checks that it exited with `code` and that its standard error contains `fragment`.
    #[track_caller]
    pub fn failure(&self, code: i32, fragment: &str) {
        assert_eq!(self.status.code(), Some(code), "{self:#?}");
        assert!(self.log.contains(fragment), "no {fragment:?} in {self:#?}");
    }
}

/// Two handles of a nameless file.
fn scratch() -> (File, File) {
    let file = tempfile::tempfile().expect("a temporary file");
    (file.try_clone().expect("a descriptor"), file)
}

/// Reads without moving the offset, which the writer shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("an open file").len() as usize];
    file.read_exact_at(&mut bytes, 0)
        .expect("a file that only grows");
    String::from_utf8_lossy(&bytes).into_owned()
}
