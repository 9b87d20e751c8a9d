//! `trips`: the round trips that each kind of work takes over `tcp`, between two daemons that a
//! relay sets far apart. A message's time includes a one-byte answer, so 1 is the least for all.

#![forbid(unsafe_code)]

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use corelane::{Client, Filter, Key, Op, Options, Peer, Piece, Region};
use serde::{Deserialize, Serialize};

use crate::case::{Setup, Transport};
use crate::role::Role;
use crate::row::Row;
use crate::site::Site;
use crate::tally::Pass;
use crate::{pattern, relay, rig};

const MIB: usize = 1 << 20;
const LARGEST: usize = 16 * MIB;
const RTT_MS: u64 = 100;
const PAGE: usize = 4096;
/// Windows may grow with use, so the best of this many counts.
const TRIES: usize = 3;

// The tags of messages: one that needs no answer, one that does, and the last.
const MORE: u64 = 0;
const ANSWER: u64 = 1;
const LAST: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Work {
    Small,
    Medium,
    Large,
    LargeFromRegion,
    Stream,
    PagesWritten,
    PagesRead,
}

pub const FIRST_CONTACT: &str = "first contact";

impl Work {
    pub fn name(self) -> &'static str {
        match self {
            Self::Small => "a message of 32 KiB",
            Self::Medium => "a message of 1 MiB",
            Self::Large => "a message of 16 MiB",
            Self::LargeFromRegion => "a message of 16 MiB from a region",
            Self::Stream => "2,048 messages of 8 KiB",
            Self::PagesWritten => "16 MiB of 4 KiB pages written",
            Self::PagesRead => "16 MiB of 4 KiB pages read",
        }
    }

    /// The size of a message or a page, and how many there are.
    fn shape(self) -> (usize, usize) {
        match self {
            Self::Small => (32 << 10, 1),
            Self::Medium => (MIB, 1),
            Self::Large | Self::LargeFromRegion => (LARGEST, 1),
            Self::Stream => (8 << 10, 2048),
            Self::PagesWritten | Self::PagesRead => (PAGE, LARGEST / PAGE),
        }
    }
}

#[derive(Args, Clone, Debug, Serialize, Deserialize)]
#[group(id = "trips")]
pub struct Flags {
    /// What to time after first contact [default: all]
    pub works: Vec<Work>,
    /// The relay's round trip
    #[arg(long, value_name = "MS", default_value_t = RTT_MS, value_parser = clap::value_parser!(u64).range(1..=2000))]
    pub rtt_ms: u64,
}

impl Default for Flags {
    fn default() -> Self {
        Self {
            works: Vec::new(),
            rtt_ms: RTT_MS,
        }
    }
}

impl Flags {
    pub fn works(&self) -> &[Work] {
        match &self.works[..] {
            [] => Work::value_variants(),
            chosen => chosen,
        }
    }
}

/// Starts the daemons, and a process with the relay and both clients.
pub fn run(flags: &Flags, mut report: impl FnMut(Row) -> Result<()>) -> Result<()> {
    let site = || Site::new(&Setup::default(), rig::on_loopback(Transport::Tcp));
    let (near, far) = (site()?, site()?);
    let mut clients = near.start(&Role::Trips {
        flags: flags.clone(),
        far: far.socket(),
    })?;
    while let Some(line) = clients.next_line()? {
        report(serde_json::from_str(&line)?)?;
    }
    Ok(())
}

/// That process's work. The second daemon's socket is `far`.
pub fn measure(flags: &Flags, far: &Path, print: impl Fn(Row) -> Result<()>) -> Result<()> {
    let round_trip = Duration::from_millis(flags.rtt_ms);
    let (near, far): (Client, Client<corelane::Serialized>) = (
        Options::new().attach()?,
        Options::new().socket(far).attach()?,
    );
    let (bytes, target) = (pattern::bytes(0, 2 * LARGEST), far.alloc(2 * LARGEST)?);
    let asker = Asker {
        peer: near.peer(&through_relay(&far.address(), round_trip)?)?,
        source: near.alloc(bytes.len())?,
        sink: near.alloc(bytes.len())?,
        pieces: pattern::scatter(LARGEST / PAGE, PAGE),
        key: target.key(),
        client: near,
        target,
        bytes,
    };
    asker.source.write(0, &asker.bytes)?;
    let answering = thread::spawn(move || answer(&far));

    let report = |name: &str, (size, pieces), (time, is_sound): (Duration, bool)| {
        let pass = Pass {
            seconds: time.as_secs_f64(),
            ops: 1,
            is_sound,
            ..Pass::default()
        };
        let trips = time.div_duration_f64(round_trip);
        let row = Row::new("trips", "tcp", size, pieces, pass);
        print(
            row.variant(format!("{name}: {trips:.1} round trips"))
                .with("work", name)
                .with("round_trips", trips),
        )
    };
    let began = Instant::now();
    let is_sound = asker.exchange(asker.message(ANSWER, 1))?;
    report(FIRST_CONTACT, (1, 1), (began.elapsed(), is_sound))?;
    for &work in flags.works() {
        let (mut best, mut is_sound) = (Duration::MAX, true);
        for _ in 0..TRIES {
            let (time, was_right) = asker.time(work)?;
            (best, is_sound) = (best.min(time), is_sound && was_right);
        }
        report(work.name(), work.shape(), (best, is_sound))?;
    }
    asker.exchange(asker.message(LAST, 1))?;
    answering.join().expect("the answerer does not panic")
}

/// The address of a client on loopback, with a relay's port in place of its engine's.
fn through_relay(address: &str, round_trip: Duration) -> Result<String> {
    let parts = address.split_once("@127.0.0.1:").and_then(|(name, rest)| {
        let digits = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        Some((name, digits.parse().ok()?))
    });
    let (name, port) = parts.with_context(|| format!("{address} is not on loopback"))?;
    let port = relay::start(port, round_trip)?;
    Ok(format!("{name}@127.0.0.1:{port}"))
}

/// Answers with whether every message since the last answer was right.
fn answer(client: &Client<corelane::Serialized>) -> Result<()> {
    let expected = pattern::bytes(0, LARGEST);
    let (mut buffer, mut is_sound) = (vec![0; LARGEST], true);
    loop {
        let receive = Op::recv(Filter::any(), buffer).timeout(Duration::from_secs(3600));
        let message = client.run(receive)?;
        let returned = message.buffer.and_then(|it| it.into_vec());
        buffer = returned.context("a receive kept its buffer")?;
        is_sound &= buffer[..message.len] == expected[..message.len];
        if message.tag != MORE {
            let peer = message.peer.context("a message has no sender")?;
            client.send(&peer, 0, &[u8::from(is_sound)])?;
            is_sound = true;
            if message.tag == LAST {
                client.run(Op::flush(&peer))?;
                return Ok(());
            }
        }
        buffer[..message.len].fill(0);
    }
}

/// The near client.
struct Asker {
    source: Region,
    sink: Region,
    /// The far client's region, which this process can also look at.
    target: Region,
    key: Key,
    peer: Peer,
    client: Client,
    bytes: Vec<u8>,
    pieces: Vec<Piece>,
}

impl Asker {
    fn message(&self, tag: u64, len: usize) -> Op<'_> {
        Op::send(&self.peer, tag, &self.bytes[..len])
    }

    fn exchange(&self, send: Op<'_>) -> Result<bool> {
        self.client.run(send)?;
        Ok(self.client.recv(Filter::any())?.data == [1])
    }

    /// How long the work takes, and whether its data arrived.
    fn time(&self, work: Work) -> Result<(Duration, bool)> {
        let Self {
            client,
            peer,
            key,
            pieces,
            ..
        } = self;
        let ((size, count), zeros) = (work.shape(), || vec![0; self.bytes.len()]);
        match work {
            Work::PagesWritten => self.target.write(0, &zeros())?,
            Work::PagesRead => {
                self.target.write(0, &self.bytes)?;
                self.sink.write(0, &zeros())?;
            }
            _ => {}
        }
        let began = Instant::now();
        let is_sound = match work {
            Work::PagesWritten => {
                client.run(Op::write_pages(peer, &self.source, key, pieces))?;
                let time = began.elapsed();
                let found = self.target.bytes().view();
                return Ok((time, pattern::arrived(&self.bytes, found, pieces)));
            }
            Work::PagesRead => {
                client.run(Op::read_pages(peer, &self.sink, key, pieces))?;
                let time = began.elapsed();
                let (found, pieces) = (self.sink.bytes().view(), pattern::reversed(pieces));
                return Ok((time, pattern::arrived(&self.bytes, found, &pieces)));
            }
            Work::LargeFromRegion => {
                self.exchange(Op::send_buffer(peer, ANSWER, self.source.slice(0, size)))?
            }
            _ => {
                (1..count).try_for_each(|_| client.send(peer, MORE, &self.bytes[..size]))?;
                self.exchange(self.message(ANSWER, size))?
            }
        };
        Ok((began.elapsed(), is_sound))
    }
}
