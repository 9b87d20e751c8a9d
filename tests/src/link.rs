//! Faults on a network interface that a test has made: random packet loss, and a pulled cable.

use std::process::Command;
use std::{env, fs};

/// One end of a virtual cable, in the network namespace of the test's own thread.
pub struct Link(pub(crate) String);

impl Link {
    /// Pulls the cable or plugs it in. The other end loses its carrier and keeps its address.
    pub fn set_up(&self, up: bool) {
        let state = if up { "up" } else { "down" };
        iproute(&["ip", "link", "set", &self.0, state]);
    }

    /// Drops this share of the packets in each direction, at random. At 1 the link stays up and
    /// carries nothing, as when a host has gone silent.
    pub fn set_loss(&self, share: f64) {
        assert!((0.0..=1.0).contains(&share), "{share} is not a share");
        // Small kernels lack netem. In classic BPF: draw a number; pass at or above the bar, else drop.
        let bar = (share * f64::from(u32::MAX)) as u32;
        let program = format!("4,32 0 0 4294963256,53 0 1 {bar},6 0 0 0,6 0 0 2");
        iproute(&["tc", "qdisc", "replace", "dev", &self.0, "clsact"]);
        for direction in ["ingress", "egress"] {
            let place = ["tc", "filter", "replace", "dev", &self.0, direction];
            let filter = [
                "pref", "1", "handle", "1", "bpf", "da", "bytecode", &program,
            ];
            iproute(&[&place[..], &filter].concat());
        }
    }

    /// Limits what reaches the host to a rate as `tc` writes it, such as `100mbit`.
    pub fn set_rate(&self, rate: &str) {
        let place = ["tc", "qdisc", "replace", "dev", &self.0, "root"];
        iproute(
            &[
                &place[..],
                &["tbf", "rate", rate, "burst", "32kb", "limit", "4mb"],
            ]
            .concat(),
        );
    }

    /// Loses the first ARP request of each lookup, and sends the next one only after the second
    /// for which an RDMA connection waits.
    pub fn lose_first_lookups(&self) {
        // The kernel hands this many requests to an ARP daemon, and there is none.
        for (setting, value) in [("app_solicit", "1"), ("retrans_time_ms", "1200")] {
            let file = format!("/proc/sys/net/ipv4/neigh/{}/{setting}", self.0);
            fs::write(&file, value).unwrap_or_else(|error| panic!("{file}: {error}"));
        }
    }

    /// The packets that [`Self::set_loss`] has dropped so far.
    pub fn lost(&self) -> u64 {
        let report = iproute(&["tc", "-json", "-stats", "qdisc", "show", "dev", &self.0]);
        let queues: Vec<serde_json::Value> = serde_json::from_str(&report).expect("tc's JSON");
        let lossy = queues.iter().find(|queue| queue["kind"] == "clsact");
        lossy.map_or(0, |queue| queue["drops"].as_u64().expect("a count"))
    }
}

/// Runs one of iproute2's programs, which must succeed, and returns what it printed.
pub(crate) fn iproute(line: &[&str]) -> String {
    let output = iproute_command(line).output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {line:?}: {error}"));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{line:?}: {complaint}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Only root has these programs on the `PATH`.
pub(crate) fn iproute_command(line: &[&str]) -> Command {
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut command = Command::new(line[0]);
    command.args(&line[1..]).env("PATH", path);
    command
}
