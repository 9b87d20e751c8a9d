//! `hosts`: what one engine of one core and one modelled NIC pays for being connected to many others.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use corelane::{Client, Key, Op, Options, Piece};
use corelane_engine::Engine;

use crate::case::{Setup, Transport};
use crate::child::Child;
use crate::model::{self, Fabric};
use crate::role::{self, Role};
use crate::row::Row;
use crate::site::Site;
use crate::{pattern, rig};

/// How many other engines there are at each of two looks.
pub const PEERS: [usize; 2] = [16, 160];
/// Those run so many to a process, with too little locked memory for full-sized buffers.
const GROUP: usize = 8;
const GROUP_MEMLOCK: usize = 11 << 20;
const LEN: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(300);

/// Starts the other engines, and the process that measures.
pub fn run(peers: [usize; 2]) -> Result<Row> {
    let fabric = Fabric::new(None)?;
    let site = |host: usize, memlock: Option<usize>| {
        let mut overrides = rig::on_loopback(Transport::RcMlx5);
        overrides.extend(fabric.host(host as u8));
        overrides.extend(memlock.map(|bytes| ("NIC_MODEL_MEMLOCK", bytes.to_string())));
        Site::without_daemon(overrides)
    };
    let (mut groups, mut targets) = (Vec::<(Child, Site)>::new(), Vec::new());
    while targets.len() < peers[1] {
        let site = site(2 + groups.len(), Some(GROUP_MEMLOCK))?;
        let mut group = site.start(&Role::Hosts)?;
        for _ in 0..GROUP {
            targets.push(group.line()?);
        }
        groups.push((group, site));
    }
    let site = site(1, None)?;
    let row = site.start(&Role::AmongHosts { targets, peers })?.line()?;
    fabric.check((peers[1] * LEN) as u64)?;
    Ok(serde_json::from_str(&row)?)
}

fn start() -> Result<(Client, Engine)> {
    let engine = role::started(Engine::inline(&role::config(&Setup::default())?))?;
    Ok((engine.attach(&Options::new())?, engine))
}

/// The work of a group of other engines. Prints the address and a key of each.
pub fn serve() -> Result<()> {
    let hosts = (0..GROUP).map(|_| start()).collect::<Result<Vec<_>>>()?;
    let mut regions = Vec::new();
    for (client, _) in &hosts {
        let region = client.alloc(LEN)?;
        println!(
            "{}",
            serde_json::json!((client.address(), region.key().to_bytes()))
        );
        regions.push(region);
    }
    loop {
        hosts.iter().for_each(|(client, _)| _ = client.poll());
        thread::sleep(Duration::from_millis(5));
    }
}

/// What the measured engine costs at one moment.
struct Cost {
    locked: f64,
    descriptors: f64,
    turn_ns: f64,
}

impl Cost {
    fn now(client: &Client) -> Result<Self> {
        const TURNS: u32 = 1000;
        let batch = |_| {
            let began = Instant::now();
            (0..TURNS).for_each(|_| _ = client.poll());
            began.elapsed() / TURNS
        };
        // The least of many, which no other thread has interrupted.
        let turn = (0..500).map(batch).min().unwrap_or_default();
        Ok(Self {
            locked: model::locked_bytes()? as f64,
            descriptors: fs::read_dir("/proc/self/fd")?.count() as f64,
            turn_ns: turn.as_nanos() as f64,
        })
    }
}

/// The work of the measured engine: messages to more and more of `targets`, then data to all.
pub fn measure(targets: &[String], peers: [usize; 2]) -> Result<Row> {
    let (client, _engine) = start()?;
    let (bytes, source, sink) = (
        pattern::bytes(0, LEN),
        client.alloc(LEN)?,
        client.alloc(LEN)?,
    );
    source.write(0, &bytes)?;
    let (mut known, mut costs) = (Vec::new(), Vec::new());
    for count in peers {
        for target in &targets[known.len()..count] {
            let (address, key): (String, Vec<u8>) = serde_json::from_str(target)?;
            let (peer, key) = (client.peer(&address)?, Key::from_bytes(&key)?);
            client.run(Op::fetch_add(&peer, &key, 0, 1).timeout(PATIENCE))?;
            ensure!(
                peer.transport() == Some("rc_mlx5"),
                "a peer is not on rc_mlx5"
            );
            known.push((peer, key));
        }
        costs.push(Cost::now(&client)?);
    }
    let whole = Piece {
        len: LEN as u64,
        ..Piece::default()
    };
    let mut verified = true;
    for (peer, key) in &known {
        sink.bytes().fill(0);
        client.run(Op::write(peer, &source, key, whole).timeout(PATIENCE))?;
        client.run(Op::read(peer, &sink, key, whole).timeout(PATIENCE))?;
        verified &= sink.bytes().view().to_vec() == bytes;
    }
    let (few, many, with_rails) = (&costs[0], &costs[1], Cost::now(&client)?);
    let (added, kib) = ((peers[1] - peers[0]) as f64, 1024.0);
    let path = (many.locked - few.locked) / added / kib;
    let rail = (with_rails.locked - many.locked) / peers[1] as f64 / kib;
    let descriptors = (with_rails.descriptors - few.descriptors) / added;
    let turn_growth = with_rails.turn_ns / few.turn_ns;
    let row = Row {
        test: "hosts".into(),
        transport: "rc_mlx5".into(),
        size: LEN,
        p50_ns: Some(with_rails.turn_ns),
        nic_model: true,
        verified,
        ..Row::default()
    };
    let variant = format!(
        "{} to {} peers: {:.1} to {:.1} MiB locked, {path:.0} KiB and {descriptors:.2} descriptors \
         a peer, {rail:.0} KiB an open rail, an idle turn {turn_growth:.2} times as long",
        peers[0],
        peers[1],
        few.locked / kib / kib,
        many.locked / kib / kib,
    );
    Ok((row.variant(variant))
        .with("path_kib", path)
        .with("rail_kib", rail)
        .with("descriptors", descriptors)
        .with("turn_growth", turn_growth))
}
