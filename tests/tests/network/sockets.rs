//! Who can hold or reach an engine's TCP sockets: no forked child, and with no key no other user.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use corelane::{Client, ErrorKind, Options};
use corelane_engine::{Config, Engine};
use corelane_tests::daemon::Daemon;
use corelane_tests::process::run;
use corelane_tests::{artifacts, namespaces, skip};
use rustix::process::{Pid, Signal, WaitOptions, geteuid, kill_process, waitpid};

use crate::addresses::{attach, exchange};
use crate::hosts::site;

fn sockets_of(pid: u32) -> HashSet<PathBuf> {
    let all = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = all.filter_map(|fd| fs::read_link(fd.path()).ok());
    targets
        .filter(|it| it.to_string_lossy().starts_with("socket:"))
        .collect()
}

#[test]
fn a_child_forked_at_any_moment_of_connecting_holds_no_tcp_socket() {
    // In a process of its own, whose sockets are all this test's.
    namespaces::inside(|_| {
        let config = "network.listen = '127.0.0.1:0'\nselect.transports = 'tcp'\n\
                      network.peer_timeout = '120s'";
        let config: Config = config.parse().unwrap();
        let engines = [(); 2].map(|()| Engine::embedded(&config).unwrap());
        let talk = std::thread::spawn(move || {
            let [asker, worker]: [Client; 2] =
                (engines.each_ref()).map(|it| it.attach(&Options::new()).unwrap());
            exchange(&asker, &worker.address(), &worker);
            drop((asker, worker));
            engines
        });
        let mut is_last = false;
        while !is_last {
            is_last = talk.is_finished();
            // SAFETY: the child makes only async-signal-safe calls.
            let child = unsafe {
                match libc::fork() {
                    0 => libc::_exit(libc::raise(libc::SIGSTOP)),
                    child => child,
                }
            };
            let pid = Pid::from_raw(child).unwrap();
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
            let (held, table) = (
                sockets_of(child as u32),
                fs::read_to_string("/proc/net/tcp"),
            );
            kill_process(pid, Signal::KILL).unwrap();
            waitpid(Some(pid), WaitOptions::empty()).unwrap();
            let table = table.unwrap();
            let inodes = table
                .lines()
                .skip(1)
                .filter_map(|row| row.split_whitespace().nth(9));
            let tcp: HashSet<PathBuf> = inodes.map(|it| format!("socket:[{it}]").into()).collect();
            assert!(
                tcp.len() >= 2 && held.is_disjoint(&tcp),
                "{held:?} of {tcp:?}"
            );
        }
        talk.join().unwrap();
    });
}

const NOBODY: u32 = 65534;

#[test]
fn with_no_key_engines_of_different_users_refuse_each_other() {
    if !geteuid().is_root() {
        skip!("only root can start another user's engine");
    }
    let (ours, theirs) = (site("").start(), site(""));
    fs::set_permissions(theirs.folder(), Permissions::from_mode(0o777)).unwrap();
    let program = theirs.folder().join("program");
    run(Command::new("cp").arg(artifacts::corelane()).arg(&program)).success();
    let mut command = Command::new(program);
    theirs.apply(&mut command).uid(NOBODY).gid(NOBODY);
    command.args(["run", "--config", "engine.toml"]);
    let theirs: Daemon = theirs.start_with(|given| {
        *given = command;
        given
    });
    for (from, to) in [(&theirs, &ours), (&ours, &theirs)] {
        let (asker, worker) = (attach(from, "asker"), attach(to, "worker"));
        let peer = asker.peer(&worker.address()).unwrap();
        let error = asker.send(&peer, 0, b"let me in").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("another user's"), "{error}");
        assert!(to.process.await_log("refused").contains("another user's"));
        assert_eq!(to.stat()["network"]["counters"]["handshakes"], 0);
    }
}
