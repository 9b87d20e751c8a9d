//! A private engine's place: a runtime folder that no other engine or client knows, and the
//! processes that run in it.

#![forbid(unsafe_code)]

use std::env;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::case::{Hosting, Setup};
use crate::child::Child;
use crate::role::Role;

/// Config keys, as the variables that override them.
pub type Overrides = Vec<(&'static str, String)>;

pub struct Site {
    /// First, so that it ends before its folder goes.
    daemon: Option<Child>,
    folder: TempDir,
    overrides: Overrides,
}

impl Site {
    /// Makes the folder, and starts the daemon unless the engines are inline.
    pub fn new(setup: &Setup, overrides: Overrides) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("corelane-bench-");
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        // Not in TMPDIR, whose path may be too long for a socket.
        let folder = builder.tempdir_in("/tmp").or_else(|_| builder.tempdir());
        let mut site = Self {
            daemon: None,
            folder: folder.context("cannot make a runtime folder; set TMPDIR")?,
            overrides,
        };
        if setup.hosting == Hosting::Daemon {
            let mut daemon = site.start(&Role::Engine(setup.clone()))?;
            daemon.line()?;
            site.daemon = Some(daemon);
        }
        Ok(site)
    }

    /// Starts this program again, in a role.
    pub fn start(&self, role: &Role) -> Result<Child> {
        let mut command = Command::new(env::current_exe()?);
        command
            .args(["role", &serde_json::to_string(role)?])
            .env("XDG_RUNTIME_DIR", self.folder.path())
            .env("CORELANE_SOCKET", self.folder.path().join("engine.sock"))
            .env_remove("CORELANE_NAMESPACE")
            .envs(self.overrides.iter().cloned());
        Child::start(role.name(), &mut command)
    }
}

/// Gives the engine one core, on `cpu`.
pub fn core_on(cpu: usize) -> Overrides {
    vec![
        ("CORELANE_CORE_CPU", cpu.to_string()),
        ("CORELANE_CORE_GPU", String::new()),
    ]
}
