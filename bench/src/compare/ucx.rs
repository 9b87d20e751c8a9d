//! Running UCX's own benchmark, `ucx_perftest`.

use std::collections::HashMap;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::peers::{PATIENCE, Peers, own_pass};
use crate::case::{Mode, Transport};
use crate::child::Child;
use crate::cpus::Cpus;
use crate::instructions::{self, Count, rdma};
use crate::model::{self, Fabric, Link};
use crate::row::Row;
use crate::tally::passes;

/// What UCX needs on the model, which has no UD queue pairs for its wire-up, and no DEVX, without
/// which it cannot make a strong fence.
const ON_MODEL: [(&str, &str); 4] = [
    ("UCX_FENCE_MODE", "weak"),
    ("UCX_TLS", "rc_mlx5,tcp"),
    ("UCX_NET_DEVICES", "mlx5_0:1,lo"),
    ("UCX_IB_MLX5_DEVX", "n"),
];

/// One run of `ucx_perftest`.
#[derive(Clone, Debug, PartialEq)]
pub struct Ucx {
    pub test: &'static str,
    pub transport: Transport,
    pub size: usize,
    pub mode: Mode,
    /// The one percentile that a run reports.
    pub rank: u8,
    /// The model's link, for `rc_mlx5`.
    pub link: Option<Link>,
    /// Operations in flight, if not its default.
    pub window: Option<usize>,
}

impl Ucx {
    pub fn new(test: &'static str, transport: Transport, size: usize) -> Self {
        Self {
            test,
            transport,
            size,
            mode: Mode::Single,
            rank: 50,
            link: None,
            window: None,
        }
    }

    /// Whether one operation ends before the next begins.
    fn is_alone(&self) -> bool {
        self.test.ends_with("_lat") || self.window == Some(1)
    }

    /// It takes a count and not a time, so short runs first find the count.
    pub fn run(&self, peers: &Peers, cpus: &Cpus, seconds: f64) -> Result<Option<Row>> {
        let Some(program) = peers.ucx_perftest() else {
            return Ok(None);
        };
        if let Some(link) = self.link {
            return self.on_model(&program, cpus, link);
        }
        let key = format!(
            "{} {} {} {}",
            self.test, self.transport, self.size, self.mode
        );
        let known = peers.ucx_rates.borrow().get(&key).copied();
        let rate = match known {
            Some(rate) => rate,
            None => {
                let iterations = ((64 << 20) / self.size.max(16 << 10)).max(16);
                self.iterate(&program, cpus, iterations as u64, None)?
                    .ops_per_s
            }
        };
        let row = self.iterate(&program, cpus, ((rate * seconds) as u64).max(16), None)?;
        peers
            .ucx_rates
            .borrow_mut()
            .insert(key, row.ops_per_s.max(rate));
        Ok(Some(row))
    }

    fn on_model(&self, program: &Path, cpus: &Cpus, link: Link) -> Result<Option<Row>> {
        if model::library().is_err() {
            return Ok(None);
        }
        let (fabric, is_alone) = (Fabric::new(Some(link))?, self.is_alone());
        let on_link = self.size as f64 / link.bytes_per_s();
        let least_each = on_link + if is_alone { link.round_trip_s() } else { 0.0 };
        let iterations = ((link.seconds(is_alone) / least_each) as u64).max(16);
        let row = self.iterate(program, cpus, iterations, Some(&fabric))?;
        fabric.check(iterations * self.size as u64)?;
        Ok(Some(link.judge(row, is_alone)))
    }

    fn iterate(
        &self,
        program: &Path,
        cpus: &Cpus,
        iterations: u64,
        fabric: Option<&Fabric>,
    ) -> Result<Row> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let command = |place| {
            let mut command = Command::new(program);
            command.args(["-p", &port.to_string(), "-c", &cpus.at(place).to_string()]);
            match fabric {
                Some(fabric) => command.envs(ON_MODEL).envs(fabric.host(place as u8 + 1)),
                None if self.transport == Transport::Shm => command.env("UCX_TLS", "sm"),
                // Its default rendezvous moves large messages at a fifth of this one's speed.
                None => command
                    .env("UCX_TLS", "tcp")
                    .env("UCX_NET_DEVICES", "lo")
                    .env("UCX_RNDV_SCHEME", "put_zcopy"),
            };
            command
        };
        let start = |command: &mut Command| {
            Child::start("ucx_perftest", command).map(|child| child.with_patience(PATIENCE))
        };
        let _server = start(&mut command(1))?;
        await_listener(port)?;

        let mut client = command(0);
        client.args(["127.0.0.1", "-f", "-v", "-t", self.test]);
        client.args(["-s", &self.size.to_string(), "-M", &self.mode.to_string()]);
        client.args([
            "-n",
            &iterations.to_string(),
            "-w",
            &(iterations / 5).to_string(),
        ]);
        client.args(["-R", &self.rank.to_string()]);
        if let Some(window) = self.window {
            client.args(["-O", &window.to_string()]);
        }
        // Else its receiver would not have the bytes. Eight of them it may read in place.
        if self.test.contains("_am_") && self.size > 8 {
            client.arg("-y");
        }
        let mut client = start(&mut client)?;
        let (names, values) = (client.after("iterations,")?, client.line()?);
        client.next_line()?;
        self.parse(&names, &values)
            .with_context(|| format!("ucx_perftest printed {values:?} under {names:?}"))
    }

    /// Reads its CSV, whose first name has been taken off.
    fn parse(&self, names: &str, values: &str) -> Option<Row> {
        let values = values.split(',').skip(1).map(|it| it.parse::<f64>().ok());
        let fields: HashMap<_, _> = names.split(',').zip(values).collect();
        let field = |name: &str| fields.get(name).copied().flatten();
        let nanos = field(&format!("{}.0_percentile_lat", self.rank))? * 1e3;
        let ops_per_s = field("overall_mr")?;
        // In a ping-pong it counts both directions, and each is half an iteration.
        let is_alone = self.is_alone();
        Some(Row {
            test: self.test.into(),
            transport: self.transport.to_string(),
            size: self.size,
            p50_ns: (is_alone && self.rank == 50).then_some(nanos),
            p99_ns: (is_alone && self.rank == 99).then_some(nanos),
            ops_per_s,
            bytes_per_s: ops_per_s * self.size as f64,
            ..Row::default()
        })
    }
}

/// Counts `bench/peers/ucx_model.c` on the NIC model; `None` if a program is missing.
pub fn instructions(peers: &Peers) -> Result<Option<Vec<Count>>> {
    let (Some(program), Ok(_)) = (peers.installed("ucx-model"), model::library()) else {
        return Ok(None);
    };
    let fabric = Fabric::new(None)?;
    let counts = instructions::under_callgrind("counted", |wrapper| {
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).arg(program);
        command.envs(ON_MODEL).envs(fabric.host(1));
        // So that no page waits in its list of pending requests.
        command.env("UCX_RC_MLX5_TX_QUEUE_LEN", "4096");
        // Left to itself, it copies each page through a buffer, at six times the instructions.
        command.env("UCX_ZCOPY_THRESH", "1024");
        Child::start("UCX", command.env("LD_BIND_NOW", "1"))
    })?;
    let check = |counts| fabric.check(rdma::PAYLOAD).map(|()| counts);
    counts.map(check).transpose()
}

/// A stream of 4 KiB pages by the same program, spread over this many endpoints.
pub fn pages(peers: &Peers, link: Link, read: bool, endpoints: usize) -> Result<Option<Row>> {
    let (Some(program), Ok(_)) = (peers.installed("ucx-model"), model::library()) else {
        return Ok(None);
    };
    let (fabric, seconds) = (Fabric::new(Some(link))?, link.seconds(false));
    let mut command = Command::new(program);
    command
        .args([if read { "read" } else { "write" }, &endpoints.to_string()])
        .args(passes(seconds).map(|it| it.to_string()))
        .envs(ON_MODEL)
        .envs(fabric.host(1))
        // Its default of 256 is too near the 122 pages of a 10 µs round trip.
        .env("UCX_RC_MLX5_TX_QUEUE_LEN", "1024");
    let row = own_pass("UCX", &mut command, Transport::RcMlx5, 4096, 1)?;
    // Both workers are on one NIC, which counts each byte as sent and as received.
    fabric.check((2.0 * row.bytes_per_s * seconds) as u64)?;
    Ok(Some(link.judge(row, false)))
}

/// The server takes only one connection, and its output is buffered, so the kernel is asked.
fn await_listener(port: u16) -> Result<()> {
    let (listening, began) = (format!(":{port:04X} 00000000:0000 0A"), Instant::now());
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        ensure!(
            began.elapsed().as_secs() < 10,
            "ucx_perftest does not listen"
        );
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_microseconds_become_nanoseconds_at_the_rank_that_was_asked_for() {
        let ucx = Ucx::new("tag_lat", Transport::Shm, 8);
        let names = "50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
        let values = "2000,0.125,0.122,0.122,62.68,62.68,8216070,8216071";
        let row = ucx.parse(names, values).unwrap();
        assert_eq!((row.p50_ns, row.p99_ns), (Some(125.0), None));
        assert_eq!((row.ops_per_s, row.bytes_per_s), (8216071.0, 65728568.0));
        assert!(Ucx { rank: 99, ..ucx }.parse(names, values).is_none());
    }
}
