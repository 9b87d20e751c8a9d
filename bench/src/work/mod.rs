//! The course of a case between its two ends.
//!
//! The client sends the case, the server answers with its keys, and both make two passes: a
//! warm-up and the measurement. The client ends each pass with an `END` message, which the server
//! acknowledges. Then the server checks its data and reports. All of it travels over Corelane.

#![forbid(unsafe_code)]

mod latency;
mod message;
mod one_sided;
mod rate;

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use corelane::{
    Client, Completion, ErrorKind, Filter, Key, Peer, Piece, Region, RegionOptions, ThreadMode,
};
use corelane_gpu::{Buffer, Context as GpuContext};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::{Case, Memory, Path, Setup, Test};
use crate::pattern;
use crate::row::{Row, format_rate};
use crate::tally::{Pass, Tally, passes};

pub use latency::PAUSE;

/// The name that the server attaches under.
pub const SERVER: &str = "bench-server";

// The tags of the messages around a pass.
const CASE: u64 = 1;
const KEYS: u64 = 2;
const ACK: u64 = 3;
const REPORT: u64 = 4;
/// Marks the tag of a message within a pass. The bits below `END` carry a time, or 0.
const DATA: u64 = 1 << 63;
/// Marks the last message of a pass. The bits below carry the number of operations before it.
const END: u64 = 1 << 62;

/// One end of a case.
struct End<'a, M: ThreadMode> {
    client: &'a Client<M>,
    peer: &'a Peer,
    case: &'a Case,
    /// Holds the pattern.
    source: Region,
    /// Starts as zeros.
    sink: Region,
    /// The buffers of messages in plain memory, while no operation has them.
    spare: RefCell<Vec<Vec<u8>>>,
    /// What holds the regions, for GPU memory.
    gpu: Option<Arc<GpuContext>>,
}

/// The first GPU; for the server the second, if there is one.
fn gpu_for(is_server: bool) -> Result<Arc<GpuContext>> {
    let context = match GpuContext::create(is_server.then_some("1")) {
        Err(corelane_gpu::Error::Name(_)) => GpuContext::create(None),
        context => context,
    };
    context.context("--memory gpu needs a GPU")
}

impl<'a, M: ThreadMode> End<'a, M> {
    fn new(client: &'a Client<M>, peer: &'a Peer, case: &'a Case, is_server: bool) -> Result<Self> {
        let (sends, receives) = match case.test {
            Test::Latency | Test::Wake => (true, true),
            _ if case.is_read() => (is_server, !is_server),
            _ => (!is_server, is_server),
        };
        let len = |is_used| if is_used { case.span().max(8) } else { 8 };
        let gpu = (case.memory == Memory::Gpu)
            .then(|| gpu_for(is_server))
            .transpose()?;
        let region = |bytes: Vec<u8>| {
            let region = match &gpu {
                Some(gpu) => Buffer::region(gpu, client, bytes.len(), &RegionOptions::new()),
                None if case.memory == Memory::Foreign => return client.register(bytes),
                None => client.alloc(bytes.len()),
            }?;
            region.write(0, &bytes).map(|()| region)
        };
        Ok(Self {
            client,
            peer,
            case,
            source: region(pattern::bytes(0, len(sends)))?,
            sink: region(vec![0; len(receives)])?,
            spare: RefCell::default(),
            gpu,
        })
    }

    /// The filter for the messages of a pass.
    #[inline(always)]
    fn data(&self) -> Filter<'a> {
        Filter::masked(DATA, DATA).from(self.peer)
    }

    fn say(&self, tag: u64, what: &impl Serialize) -> Result<()> {
        Ok(self
            .client
            .send(self.peer, tag, &serde_json::to_vec(what)?)?)
    }

    fn hear<T: DeserializeOwned>(&self, tag: u64) -> Result<T> {
        let message = self.client.recv(Filter::tag(tag).from(self.peer))?;
        serde_json::from_slice(&message.data).context("the other end is of another version")
    }

    /// Waits for a completion that has to succeed.
    #[inline]
    fn completion(&self) -> Result<Completion> {
        // Each operation's own deadline ends the wait.
        let completion = self.client.wait(std::time::Duration::MAX);
        let completion = completion.context("an operation never completed")?;
        completion.result.clone()?;
        Ok(completion)
    }

    /// Ends the client's pass, once the server has all of it.
    fn finish(&self, tally: Tally) -> Result<Pass> {
        self.say_end(tally.ops)?;
        Ok(tally.stop())
    }

    fn say_end(&self, ops: u64) -> Result<()> {
        self.client.send(self.peer, DATA | END | ops, &[])?;
        self.hear(ACK)
    }

    /// Whether the sink holds what the other end's source does.
    fn sink_is_right(&self) -> bool {
        let Case { test, size, .. } = *self.case;
        let is_message = matches!(test, Test::Latency | Test::Rate | Test::Wake);
        let pieces = match test {
            Test::Pages if self.case.read => {
                pattern::reversed(&pattern::scatter(self.case.pieces(), size))
            }
            Test::Pages => pattern::scatter(self.case.pieces(), size),
            // The sequence numbers were checked as they came.
            _ if is_message && self.case.is_in_place() => vec![straight(size.min(8), size)],
            _ => vec![straight(0, size)],
        };
        let source = pattern::bytes(0, self.case.span());
        self.sunk()
            .is_ok_and(|sink| pattern::arrived(&source, (&sink).into(), &pieces))
    }

    /// The sink's bytes.
    fn sunk(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.sink.len()];
        self.sink.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// The bytes from `start` to `end`, at the same place on both sides.
fn straight(start: usize, end: usize) -> Piece {
    Piece {
        local: start as u64,
        remote: start as u64,
        len: (end - start) as u64,
    }
}

/// Runs a case against a server.
pub fn measure<M: ThreadMode>(
    client: &Client<M>,
    server: &Peer,
    case: &Case,
    setup: &Setup,
) -> Result<Row> {
    let end = End::new(client, server, case, false)?;
    end.say(CASE, case)?;
    let key = Key::from_bytes(&end.hear::<Vec<u8>>(KEYS)?)?;
    let (mut pass, mut earlier_ops, mut is_sound) = (Pass::default(), 0, true);
    for seconds in passes(case.seconds) {
        pass = match case.test {
            Test::Latency | Test::Wake => latency::ping(&end, seconds)?,
            Test::Rate => rate::send(&end, seconds)?,
            _ => one_sided::drive(&end, &key, earlier_ops, seconds)?,
        };
        earlier_ops += pass.ops;
        is_sound &= pass.is_sound;
    }
    let theirs: Pass = end.hear(REPORT)?;
    let has_received = matches!(case.test, Test::Latency | Test::Wake) || case.is_read();
    pass.is_sound = is_sound && theirs.is_sound && (!has_received || end.sink_is_right());
    match case.test {
        Test::Latency => pass = pass.one_way(),
        Test::Rate | Test::Wake => pass.percentiles = theirs.percentiles,
        _ => {}
    }
    let is_direct = server.is_direct() && case.test != Test::Nop;
    let path = if is_direct {
        Path::Direct
    } else {
        Path::Engine
    };
    let transport = server.transport().context("the server has no transport")?;
    ensure!(pass.ops > 0, "no operation completed");
    let row = Row::new(
        &case.test.to_string(),
        transport,
        case.size,
        case.pieces(),
        pass,
    );
    Ok(row
        .variant(describe(&end, setup, transport, path))
        .with("burst", case.burst)
        .with("pages", case.pieces())
        .with("thread_mode", M::LEVEL.to_string())
        .with("path", path.to_string())
        .with("memory", case.memory.to_string())
        .with("engine", setup.hosting.to_string()))
}

fn describe<M: ThreadMode>(end: &End<'_, M>, setup: &Setup, transport: &str, path: Path) -> String {
    let case = end.case;
    let is_local = transport == "shm";
    let offered = case.offered.map(format_rate);
    let words = [
        (case.test == Test::Pages).then(|| {
            let verb = if case.read { "read" } else { "written" };
            format!("{verb} in lists of {}", case.pieces())
        }),
        (case.burst > 1).then(|| format!("bursts of {}", case.burst)),
        offered.map(|rate| format!("{rate} offered")),
        case.consume.then(|| "read by the target".into()),
        matches!(case.memory, Memory::Foreign | Memory::Plain)
            .then(|| format!("{} memory", case.memory)),
        setup.encrypted.then(|| "encrypted".into()),
        setup.staged.then(|| "staged".into()),
        end.gpu
            .as_ref()
            .map(|gpu| format!("{} memory", gpu.model().unwrap_or("GPU"))),
        (setup.mode != Default::default()).then(|| format!("{} mode", setup.mode)),
        (is_local && path == Path::Engine).then(|| "through the engine".into()),
        (!is_local).then(|| format!("{} engines", setup.hosting)),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Answers cases for ever. A client that is lost ends only its own case.
pub fn serve<M: ThreadMode>(client: &Client<M>) -> Result<()> {
    loop {
        let request = patiently(|| client.recv(Filter::tag(CASE)))?;
        let case = serde_json::from_slice(&request.data);
        let case: Case = case.context("a client is of another version")?;
        case.check()?;
        match answer(&End::new(client, &request.peer, &case, true)?) {
            Err(error) if request.peer.loss().is_some() => {
                tracing::warn!("a client left during its test: {error}");
                while client.poll().is_some() {}
            }
            outcome => outcome?,
        }
    }
}

fn answer<M: ThreadMode>(end: &End<'_, M>) -> Result<()> {
    let test = end.case.test;
    let target = if end.case.is_read() {
        &end.source
    } else {
        &end.sink
    };
    end.say(KEYS, &target.key().to_bytes())?;
    let (mut pass, mut ops, mut is_sound) = (Pass::default(), 0, true);
    for _ in passes(end.case.seconds) {
        let tally = match test {
            Test::Latency | Test::Wake => latency::pong(end)?,
            Test::Rate => rate::receive(end)?,
            _ => one_sided::stand_by(end)?,
        };
        end.say(ACK, &())?;
        pass = tally.stop();
        ops += pass.ops;
        is_sound &= pass.is_sound;
    }
    pass.is_sound = is_sound
        && match test {
            Test::Nop => true,
            _ if end.case.is_read() => true,
            Test::Atomic => end.sunk()? == ops.to_ne_bytes(),
            _ => end.sink_is_right(),
        };
    end.say(REPORT, &pass)
}

/// Repeats a wait that has no reason to end soon.
fn patiently<T>(mut wait: impl FnMut() -> corelane::Result<T>) -> corelane::Result<T> {
    loop {
        match wait() {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            outcome => return outcome,
        }
    }
}
