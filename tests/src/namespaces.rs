//! Hosts made of network namespaces, joined by virtual cables and switches that a test can break.
//!
//! ```no_run
//! corelane_tests::namespaces::inside(|network| {
//!     let (a, b) = (network.host(1), network.host(1));
//!     b.link(0).set_loss(0.01);
//!     let mut ping = std::process::Command::new("ping");
//!     a.apply(&mut ping).arg(b.address(0).to_string()).status().unwrap();
//! });
//! ```
//!
//! The namespaces have no names and no way out, and end with the test's process.

use std::cell::Cell;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, panic, process, thread};

use crate::link::{Link, iproute, iproute_command};
use crate::rerun::{Marker, this_test};
use crate::skip;

const INSIDE: Marker = Marker("TEST_IN_NAMESPACES");

/// Whether this process is a test that [`inside`] has started again.
pub fn is_inside() -> bool {
    INSIDE.is_set()
}

/// Runs `body` where it can make hosts, with a loopback interface of its own. Skips the test if
/// this user may not make namespaces.
///
/// The calling test is started again in a child process, so call this once, as its whole body.
pub fn inside(body: impl FnOnce(&Network)) {
    if INSIDE.is_set() {
        iproute(&["ip", "link", "set", "lo", "up"]);
        return body(&Network::default());
    }
    let ways = [&["--net"][..], &["--net", "--map-root-user"]];
    let works = |flags: &&[&str]| {
        let cable = ["ip", "link", "add", "type", "veth"];
        let trial = iproute_command(&[&["unshare"], *flags, &cable].concat()).output();
        trial.is_ok_and(|output| output.status.success())
    };
    let Some(flags) = ways.into_iter().find(works) else {
        skip!("\"unshare --net --map-root-user ip link add type veth\" fails on this host");
    };
    INSIDE.run(Command::new("unshare").args(flags).args(this_test()));
}

/// One switch for each rail. Nothing routes between rails.
#[derive(Default)]
pub struct Network {
    hosts: Cell<u8>,
    switches: Cell<u8>,
}

impl Network {
    /// Adds a host that has `eth0` on the first rail, `eth1` on the second, and so on.
    pub fn host(&self, rails: u8) -> Host {
        self.hosts.set(self.hosts.get() + 1);
        let host = Host {
            number: self.hosts.get(),
            namespace: new_namespace(),
        };
        let namespace = format!("/proc/{}/fd/{}", process::id(), host.namespace.as_raw_fd());
        host.enter(|| iproute(&["ip", "link", "set", "lo", "up"]));
        for rail in 0..rails {
            let (switch, port) = (format!("rail{rail}"), host.link(rail).0);
            let (interface, address) = (format!("eth{rail}"), format!("{}/24", host.address(rail)));
            if rail == self.switches.get() {
                iproute(&["ip", "link", "add", &switch, "up", "type", "bridge"]);
                self.switches.set(rail + 1);
            }
            let near = ["ip", "link", "add", &port, "up", "master", &switch];
            let far = ["type", "veth", "peer", &interface, "netns", &namespace];
            iproute(&[&near[..], &far].concat());
            host.enter(|| {
                iproute(&["ip", "address", "add", &address, "dev", &interface]);
                iproute(&["ip", "link", "set", &interface, "up"]);
            });
        }
        host
    }
}

fn new_namespace() -> File {
    let made = thread::spawn(|| {
        // SAFETY: the call takes no pointer, and moves only this thread, which is about to end.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
        File::open("/proc/thread-self/ns/net")
    });
    made.join().unwrap().expect("a network namespace")
}

/// A network namespace. Files and processes are shared with every other host.
pub struct Host {
    number: u8,
    namespace: File,
}

impl Host {
    /// The host's address on a rail.
    pub fn address(&self, rail: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, rail, 0, self.number)
    }

    /// The switch's end of the host's cable on a rail.
    pub fn link(&self, rail: u8) -> Link {
        Link(format!("host{}-{rail}", self.number))
    }

    /// Makes `command` run on this host.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let namespace = self.namespace.try_clone().expect("a free descriptor");
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || join(namespace.as_raw_fd())) }
    }

    /// Runs `action` on this host. The sockets, threads and processes that it makes stay there.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        let on_host = || {
            join(self.namespace.as_raw_fd()).expect("a thread joins the namespace");
            action()
        };
        let outcome = thread::scope(|scope| scope.spawn(on_host).join());
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

fn join(namespace: RawFd) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::setns(namespace, libc::CLONE_NEWNET) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
