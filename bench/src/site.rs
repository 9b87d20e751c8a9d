//! A private engine's place: a runtime folder that no other engine or client knows, and the
//! processes that run in it.

#![forbid(unsafe_code)]

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::case::{Hosting, Setup};
use crate::child::Child;
use crate::role::Role;

/// Variables of the environment, most of which override config keys.
pub type Overrides = Vec<(&'static str, String)>;

pub struct Site {
    /// First, so that it ends before its folder goes.
    daemon: Option<Child>,
    folder: TempDir,
    sweeper: Option<process::Child>,
    overrides: Overrides,
}

impl Site {
    /// Makes the folder, and starts the daemon unless the engines are inline.
    pub fn new(setup: &Setup, overrides: Overrides) -> Result<Self> {
        let mut site = Self::without_daemon(overrides)?;
        if setup.hosting == Hosting::Daemon {
            let mut daemon = site.start(&Role::Engine(setup.clone()))?;
            daemon.line()?;
            site.daemon = Some(daemon);
        }
        Ok(site)
    }

    /// For processes that embed their engines.
    pub fn without_daemon(overrides: Overrides) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("corelane-bench-");
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        // TMPDIR comes second, as its path may be too long for a socket.
        let folder = builder.tempdir_in("/tmp").or_else(|_| builder.tempdir());
        let folder = folder.context("cannot make a runtime folder; set TMPDIR")?;
        Ok(Self {
            daemon: None,
            sweeper: sweeper(folder.path()),
            folder,
            overrides,
        })
    }

    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("engine.sock")
    }

    /// Starts this program again, in a role.
    pub fn start(&self, role: &Role) -> Result<Child> {
        self.start_under(&[], role)
    }

    /// As [`Site::start`], behind the words of another command.
    pub fn start_under(&self, wrapper: &[String], role: &Role) -> Result<Child> {
        let mut words: Vec<OsString> = wrapper.iter().map(Into::into).collect();
        words.push(env::current_exe()?.into());
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(["role", &serde_json::to_string(role)?])
            .env("XDG_RUNTIME_DIR", self.folder.path())
            .env("CORELANE_SOCKET", self.socket())
            .env_remove("CORELANE_NAMESPACE")
            .envs(self.overrides.iter().cloned());
        Child::start(role.name(), &mut command)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(sweeper) = &mut self.sweeper {
            // Both fail only if it has ended already.
            let _ = sweeper.kill();
            let _ = sweeper.wait();
        }
    }
}

/// A shell that removes `folder` if this process is killed, which is how a server always ends.
fn sweeper(folder: &Path) -> Option<process::Child> {
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", r#"read -r _; command -p rm -rf -- "$1""#, "sh"])
        .arg(folder);
    shell
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // In a group of its own, which Ctrl-C does not reach.
    shell.process_group(0).spawn().ok()
}

/// Gives the engine one core, on `cpu`.
pub fn core_on(cpu: usize) -> Overrides {
    vec![
        ("CORELANE_CORE_CPU", cpu.to_string()),
        ("CORELANE_CORE_GPU", String::new()),
    ]
}
