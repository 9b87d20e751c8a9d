//! `alltoall`: every rank of a job sends a message to every other, again and again.
//!
//! Each rank has an inline engine. All tell rank 0 their addresses, and it tells them each other's.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::env;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use corelane::{Client, Filter, Op, Options, Peer, Region};
use corelane_config::{Config, parse_size};
use corelane_engine::Engine;
use serde::{Deserialize, Serialize};

use crate::case::{Setup, Transport};
use crate::launcher::{self, Place};
use crate::role::{self, Role};
use crate::row::{Printer, Row};
use crate::site::Site;
use crate::tally::{Pass, Tally, passes};
use crate::{Usage, clock, pattern};

const DEFAULT_PORT: u16 = 7473;
const MOST_RANKS: usize = 32_768;

// The tags. An exchange's also has its number, and from rank 0 whether it is the pass's last.
const HELLO: u64 = 1;
const ROSTER: u64 = 2;
const VERDICT: u64 = 3;
const GOODBYE: u64 = 4;
const EXCHANGE: u64 = 1 << 63;
const LAST: u64 = 1 << 62;

#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Flags {
    /// The bytes from each rank to each other
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size,
          default_value = "8,4KiB,128KiB,1MiB")]
    size: Vec<usize>,
    /// Where rank 0 runs, as HOST or HOST:PORT [default: MASTER_ADDR, or else 127.0.0.1; port 7473]
    #[arg(long)]
    root: Option<String>,
    /// Without a launcher, how many ranks to start on this host
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..=256))]
    ranks: u16,
    /// [default: the best for each pair]
    #[arg(long)]
    transport: Option<Transport>,
    /// The engines' config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(flags: &Flags, seconds: f64, json: bool) -> Result<()> {
    let place = launcher::place(|name| env::var(name).ok())?;
    let is_quiet = place.is_some_and(|it| it.rank > 0);
    let printer = (!is_quiet).then(|| Printer::new(json, flags.size.len()));
    let print = |row| printer.as_ref().map_or(Ok(()), |it| it.print(&row));
    if let Some(place) = place {
        return take_part(flags, place, seconds, print);
    }
    let root = Some(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string());
    let site = Site::without_daemon(Vec::new())?;
    let start = |rank| {
        let flags = Flags {
            root: root.clone(),
            ..flags.clone()
        };
        let place = Place {
            rank,
            ranks: flags.ranks.into(),
        };
        site.start(&Role::Rank {
            flags,
            place,
            seconds,
        })
    };
    let ranks: Result<Vec<_>> = (0..flags.ranks.into()).map(start).collect();
    for rank in &mut ranks? {
        while let Some(line) = rank.next_line()? {
            print(serde_json::from_str(&line)?)?;
        }
    }
    Ok(())
}

/// Plays one rank. Rank 0 reports a row for each size.
pub fn take_part(
    flags: &Flags,
    place: Place,
    seconds: f64,
    mut report: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let Place { rank, ranks } = place;
    let fits = |size: &usize| size.saturating_mul(ranks) <= 16 << 30;
    let why = format!("alltoall takes up to {MOST_RANKS} ranks, and 16 GiB of messages for each");
    ensure!(
        ranks <= MOST_RANKS && flags.size.iter().all(fits),
        Usage(why)
    );
    let (host, port) = root(flags)?;
    let config = config(flags, rank, &host, port)?;
    let engine = role::started(Engine::inline(&config))?;
    let options = Options::new().name(format!("rank{rank}")).depth(2 * ranks);
    let client = engine.attach(&options.namespace(format!("alltoall-{port}")))?;
    let job = Job::gather(&client, place, &format!("{host}:{port}"));
    let mut job =
        job.with_context(|| format!("cannot gather the ranks at {host}:{port}; see --root"))?;
    for &size in &flags.size {
        if let Some(mut row) = job.measure(size, seconds)? {
            row.nic_model = role::is_on_model(&row.transport, &config);
            report(row)?;
        }
    }
    job.leave()
}

fn root(flags: &Flags) -> Result<(String, u16)> {
    let root = flags.root.clone().or_else(|| env::var("MASTER_ADDR").ok());
    let root = root.as_deref().unwrap_or("127.0.0.1");
    if let Ok(IpAddr::V6(ip)) = root.parse() {
        return Ok((format!("[{ip}]"), DEFAULT_PORT));
    }
    let Some((host, port)) = root.rsplit_once(':').filter(|_| !root.ends_with(']')) else {
        return Ok((root.into(), DEFAULT_PORT));
    };
    let port = port.parse().ok().filter(|&port| port != 0);
    Ok((
        host.into(),
        port.ok_or(Usage(format!("--root {root} has no valid port")))?,
    ))
}

/// Rank 0 listens where the others look for it, and they on the address that leads there.
fn config(flags: &Flags, rank: usize, host: &str, port: u16) -> Result<Config> {
    let setup = Setup {
        config: flags.config.clone(),
        ..Setup::default()
    };
    let mut config = role::config(&setup)?;
    let bare = host.trim_matches(['[', ']']);
    let anywhere = if bare == host { "0.0.0.0" } else { "[::]" };
    let port_here = if rank == 0 { port } else { 0 };
    let mut settings = vec![];
    if host == "localhost" || bare.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        let loopback = if host == "localhost" {
            "127.0.0.1"
        } else {
            host
        };
        settings.push(("network.listen", format!("{loopback}:{port_here}")));
    } else {
        // Connecting a UDP socket sends nothing; it only asks for the route.
        let socket = UdpSocket::bind(format!("{anywhere}:0"))?;
        socket
            .connect((bare, port))
            .with_context(|| format!("cannot find a route to {host}"))?;
        let mut near = socket.local_addr()?;
        near.set_port(port_here);
        // A host's own name may lead to loopback, where other hosts cannot reach it.
        if near.ip().is_loopback() {
            settings.push(("network.listen", format!("{anywhere}:{port_here}")));
        } else {
            settings.push(("network.listen", near.to_string()));
        }
    }
    settings.extend(
        flags
            .transport
            .map(|it| ("select.transports", it.to_string())),
    );
    let applied = settings
        .iter()
        .try_for_each(|(key, value)| config.set(key, value));
    applied
        .and_then(|()| config.check())
        .map_err(|it| Usage(it.to_string()))?;
    Ok(config)
}

struct Job<'a> {
    client: &'a Client,
    place: Place,
    /// The other ranks, from the next one round, so that not all send to the same one first.
    others: Vec<(usize, Peer)>,
    exchanges: u64,
}

impl<'a> Job<'a> {
    fn gather(client: &'a Client, place: Place, root: &str) -> Result<Self> {
        let Place { rank, ranks } = place;
        let mut roster = vec![client.address(); ranks];
        if rank == 0 {
            let mut arrived = Vec::new();
            for _ in 1..ranks {
                let hello = client.recv(Filter::tag(HELLO));
                let hello =
                    hello.with_context(|| format!("only {} of {ranks} came", arrived.len() + 1))?;
                let (rank, address): (usize, _) = serde_json::from_slice(&hello.data)?;
                *roster
                    .get_mut(rank)
                    .context("a rank of a larger job came")? = address;
                arrived.push(hello.peer);
            }
            let text = serde_json::to_vec(&roster)?;
            arrived
                .iter()
                .try_for_each(|peer| client.send(peer, ROSTER, &text))?;
        } else {
            let root = client.peer(&format!("rank0@{root}"))?;
            client.send(
                &root,
                HELLO,
                &serde_json::to_vec(&(rank, client.address()))?,
            )?;
            roster = serde_json::from_slice(&client.recv(Filter::tag(ROSTER).from(&root))?.data)?;
            ensure!(
                roster.len() == ranks,
                "rank 0 belongs to a job of another size"
            );
            roster[0] = root.address().into();
        }
        let other = |step| (rank + step) % ranks;
        let others = (1..ranks)
            .map(other)
            .map(|it| Ok((it, client.peer(&roster[it])?)));
        let others = others.collect::<Result<_>>()?;
        Ok(Self {
            client,
            place,
            others,
            exchanges: 0,
        })
    }

    fn root(&self) -> &Peer {
        &self.others[self.place.ranks - self.place.rank - 1].1
    }

    fn measure(&mut self, size: usize, seconds: f64) -> Result<Option<Row>> {
        let (client, Place { rank, ranks }) = (self.client, self.place);
        let message = |from: usize, to: usize| pattern::bytes((from * ranks + to) as u64, size);
        let (source, sink) = (
            client.alloc((ranks * size).max(1))?,
            client.alloc((ranks * size).max(1))?,
        );
        (0..ranks).for_each(|to| source.bytes().write(to * size, &message(rank, to)));
        let mut pass = Pass::default();
        for seconds in passes(seconds) {
            sink.bytes().fill(0);
            pass = self.pass(&source, &sink, size, seconds)?;
        }
        let received = sink.bytes().view().to_vec();
        let is_right =
            |&(from, _): &(usize, _)| received[from * size..][..size] == message(from, rank);
        pass.is_sound &= self.others.iter().all(is_right);
        let transports = self.others.iter().filter_map(|it| it.1.transport());
        let mut transports: BTreeSet<_> = transports.map(String::from).collect();
        if rank > 0 {
            client.send(
                self.root(),
                VERDICT,
                &serde_json::to_vec(&(pass.is_sound, transports))?,
            )?;
            return Ok(None);
        }
        for (_, peer) in &self.others {
            let verdict = client.recv(Filter::tag(VERDICT).from(peer))?;
            let (is_sound, theirs): (bool, Vec<String>) = serde_json::from_slice(&verdict.data)?;
            pass.is_sound &= is_sound;
            transports.extend(theirs);
        }
        let transport = Vec::from_iter(transports).join("+");
        let row = Row::new("alltoall", &transport, size, ranks * (ranks - 1), pass);
        Ok(Some(
            row.variant(format!("{ranks} ranks")).with("ranks", ranks),
        ))
    }

    /// Exchanges until rank 0 marks one as the last.
    fn pass(&mut self, source: &Region, sink: &Region, size: usize, seconds: f64) -> Result<Pass> {
        let (mut tally, mut is_last) = (Tally::start(seconds), false);
        while !is_last {
            let (began, tag) = (clock::now(), EXCHANGE | self.exchanges);
            is_last = self.place.rank == 0 && !tally.goes_on(began);
            for (rank, peer) in &self.others {
                let filter = Filter::masked(tag, !LAST).from(peer);
                self.client
                    .post(Op::recv(filter, sink.slice(rank * size, size)))?;
            }
            for (rank, peer) in &self.others {
                let tag = if is_last { tag | LAST } else { tag };
                self.client
                    .post(Op::send_buffer(peer, tag, source.slice(rank * size, size)))?;
            }
            for _ in 0..2 * self.others.len() {
                // Each operation's own deadline ends the wait.
                let completion = self.client.wait(Duration::MAX);
                let completion = completion.context("an operation never completed")?;
                completion.result?;
                if completion.peer.is_some() {
                    is_last |= completion.tag & LAST != 0;
                    tally.is_sound &= completion.len == size;
                }
            }
            tally.times.record(began, clock::now());
            tally.ops += 1;
            self.exchanges += 1;
        }
        Ok(tally.stop())
    }

    /// No rank goes while another may still need its engine.
    fn leave(self) -> Result<()> {
        if self.place.rank > 0 {
            return Ok(self
                .client
                .recv(Filter::tag(GOODBYE).from(self.root()))
                .map(drop)?);
        }
        for (_, peer) in &self.others {
            self.client.send(peer, GOODBYE, &[])?;
            // It fails if the rank has the message and is gone already.
            let _ = self.client.run(Op::flush(peer));
        }
        Ok(())
    }
}
