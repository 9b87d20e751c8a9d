//! Other users, and containers that share only the socket.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use corelane::{Client, ErrorKind};
use corelane_tests::actor::REGION_LEN;
use corelane_tests::daemon::Site;
use corelane_tests::process::{Process, run};
use corelane_tests::waiting::eventually;
use corelane_tests::{artifacts, skip};
use tempfile::TempDir;

use crate::cast::*;

const NOBODY: u32 = 65_534;

/// A folder that every user can use, with copies of the programs: the build's may be private.
struct Commons(TempDir);

impl Commons {
    fn new() -> Self {
        let commons = Self(TempDir::with_prefix("commons-").unwrap());
        fs::set_permissions(commons.0.path(), Permissions::from_mode(0o777)).unwrap();
        commons
    }

    fn socket(&self) -> PathBuf {
        self.0.path().join("engine.sock")
    }

    fn program(&self, original: &Path) -> PathBuf {
        let copy = self.0.path().join(original.file_name().unwrap());
        // By another process, so that no thread of this one forks while the copy is open.
        run(Command::new("cp")
            .arg("--no-clobber")
            .arg(original)
            .arg(&copy));
        copy
    }

    fn stranger(&self, group: u32, name: &str) -> Process {
        let mut command = Command::new(self.program(ACTOR.as_ref()));
        Process::spawn(
            command
                .args([name, "direct"])
                .env_clear()
                .env("CORELANE_SOCKET", self.socket())
                .uid(NOBODY)
                .gid(group),
        )
    }

    fn site(&self, settings: &str) -> Site {
        Site::new()
            .config(&format!("[engine]\ngroup = '{NOBODY}'\n{settings}"))
            .env("CORELANE_SOCKET", self.socket())
    }

    fn client(&self, site: &Site) -> Client {
        eventually("the engine", || {
            site.options().socket(self.socket()).attach().ok()
        })
    }
}

macro_rules! needs_root {
    () => {
        if !rustix::process::geteuid().is_root() {
            skip!("becoming another user takes root");
        }
    };
}

#[test]
fn other_users_attach_by_group_and_are_kept_apart_by_default() {
    needs_root!();
    let commons = Commons::new();
    let daemon = commons.site("").start();
    commons
        .stranger(NOBODY - 1, "outsider")
        .finish()
        .failure(1, "engine.group");
    let (_member, me) = (commons.stranger(NOBODY, "member"), commons.client(&daemon));
    let error = me.send(&me.peer("member").unwrap(), 0, b"").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("engine.join_users"), "{error}");
}

#[test]
fn stat_shows_another_user_s_clients_only_to_the_engine_s_user() {
    needs_root!();
    let commons = Commons::new();
    let daemon = commons.site("").start();
    let (_member, me) = (commons.stranger(NOBODY, "member"), commons.client(&daemon));
    let stat = |user| {
        let mut command = Command::new(commons.program(artifacts::corelane()));
        daemon
            .apply(&mut command)
            .current_dir("/")
            .args(["stat", "--json"]);
        run(command.uid(user).gid(NOBODY)).json()
    };
    eventually("both clients", || stat(0)["clients"].get(1).cloned());
    let seen = stat(NOBODY);
    assert_eq!(seen["clients"][0]["name"], "member");
    assert_eq!(seen["hidden_clients"], 1);
    assert!(!seen.to_string().contains(me.name()), "{seen}");
}

#[test]
fn other_users_are_kept_apart_across_hosts() {
    needs_root!();
    let (commons, network) = (Commons::new(), "[network]\nlisten = '127.0.0.1:0'");
    let far = commons
        .site(&format!("join_users = true\n{network}"))
        .start();
    let (_member, near) = (commons.stranger(NOBODY, "member"), Site::new().start());
    let me = client(&near, "me");
    let error = me
        .send(
            &me.peer(&format!("member@{}", far.address())).unwrap(),
            0,
            b"",
        )
        .unwrap_err();
    assert!(error.to_string().contains("engine.join_users"), "{error}");
}

#[test]
fn joined_users_meet_through_the_engine() {
    needs_root!();
    let commons = Commons::new();
    let daemon = commons.site("join_users = true").start();
    let (_member, me) = (commons.stranger(NOBODY, "member"), commons.client(&daemon));
    let (peer, local) = (
        me.peer("member").unwrap(),
        me.register(vec![0; REGION_LEN]).unwrap(),
    );
    keys(&me, &peer)
        .iter()
        .for_each(|key| write_and_read_back(&me, &peer, &local, key, 3));
    assert!(!peer.is_direct());
}

/// Runs `program` unprivileged in namespaces of its own, with no `/dev/shm` and no other process.
fn contained(commons: &Commons, program: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "--net",
        "--ipc",
        "sh",
        "-c",
    ]);
    command
        .arg(r#"mount -t tmpfs -o ro none /dev/shm && mount -t tmpfs none /mnt && exec "$0" "$@""#)
        .arg(program);
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("XDG_RUNTIME_DIR", "/mnt");
    command
        .env("CORELANE_SOCKET", commons.socket())
        .current_dir("/");
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

#[test]
fn unprivileged_containers_need_share_only_the_socket() {
    let commons = Commons::new();
    let probe = run(&mut contained(&commons, "true".as_ref()));
    if !probe.status.success() {
        skip!(
            "this host has no unprivileged namespaces: {}",
            probe.log.trim()
        );
    }
    let (corelane, actor) = (
        commons.program(artifacts::corelane()),
        commons.program(ACTOR.as_ref()),
    );
    let engine = Process::capturing(
        contained(&commons, &corelane)
            .arg("run")
            .env("CORELANE_ENGINE_JOIN_USERS", "true"),
    );
    eventually("the engine", || {
        engine.output().starts_with("ready").then_some(())
    });

    let input = commons.0.path().join("input");
    let text = "0123456789abcde\n".repeat(1 << 18);
    fs::write(&input, &text).unwrap();
    let receiver = Process::capturing(contained(&commons, &corelane).args(["recv", "sink"]));
    run(contained(&commons, &corelane)
        .args(["send", "sink"])
        .stdin(fs::File::open(input).unwrap()))
    .success();
    assert!(receiver.finish().success() == text);

    // The engine cannot see this actor's process, so its foreign memory is staged.
    let _actor = Process::spawn(contained(&commons, &actor).args(["actor", "engine"]));
    let me = commons.client(&Site::new());
    let (peer, local) = (
        me.peer("actor").unwrap(),
        me.register(vec![0; REGION_LEN]).unwrap(),
    );
    keys(&me, &peer)
        .iter()
        .for_each(|key| write_and_read_back(&me, &peer, &local, key, 4));
    assert_eq!(
        engine.log().matches("is staged").count(),
        1,
        "{}",
        engine.log()
    );
}
