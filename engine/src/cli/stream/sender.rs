//! The sending end of a stream.

#![forbid(unsafe_code)]

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use corelane::{Buffer, Client, Completion, ErrorKind, Filter, Op, Options, Peer, Region};

use super::progress::Progress;
use super::{ACCEPT, CHUNK, DATA, END, HELLO, SLOTS, VERDICT, standard};
use crate::cli::{Failure, Outcome};

/// The context of the receive for the verdict. A `DATA` message's is its slot.
const AWAITS_VERDICT: u64 = u64::MAX;
/// How long a sender whose message failed waits to hear the receiver's reason.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(in crate::cli) fn send(address: &str, timeout: Duration) -> Outcome {
    let client: Client = Options::new().attach()?;
    let slots = client.alloc(SLOTS * CHUNK)?;
    let peer = greet(&client, address, timeout)?;
    standard::widen(io::stdin());
    let mut sender = Sender {
        client,
        peer,
        slots,
        free: (0..SLOTS).collect(),
        is_confirmed: false,
        progress: Progress::new(io::stdin().is_terminal()),
    };
    sender.stream()?;
    sender.progress.finish("sent", &sender.peer);
    Ok(())
}

/// Finds a receiver that accepts the stream. One that ends first was busy with another stream, and
/// may have a successor.
fn greet(client: &Client, address: &str, timeout: Duration) -> Outcome<Peer> {
    // Even a receiver that is there takes a moment to reach.
    let timeout = timeout.max(Duration::from_millis(250));
    let began = Instant::now();
    let left = || timeout.saturating_sub(began.elapsed());
    loop {
        let peer = client.peer(address)?;
        let answer = Op::recv(Filter::tag(ACCEPT).from(&peer), Vec::new());
        let hello = client.run(Op::send(&peer, HELLO, b"").timeout(left()));
        let has_appeared = hello.is_ok();
        let Err(error) = hello.and_then(|_| client.run(answer.timeout(left()))) else {
            return Ok(peer);
        };
        return Err(Failure::new(match error.kind() {
            ErrorKind::PeerLost | ErrorKind::EngineLost if !left().is_zero() => continue,
            ErrorKind::TimedOut if has_appeared => format!(
                "{address} did not accept the stream within {timeout:?}; it is busy with another, \
                 or is not a \"corelane recv\""
            ),
            ErrorKind::TimedOut => format!(
                "{address} did not appear within {timeout:?} ({error}); start \"corelane recv\" \
                 under that name, or raise --timeout"
            ),
            _ => format!("cannot reach {address}: {error}"),
        }));
    }
}

struct Sender {
    client: Client,
    peer: Peer,
    slots: Region,
    free: Vec<usize>,
    is_confirmed: bool,
    progress: Progress,
}

impl Sender {
    fn stream(&mut self) -> Outcome {
        let verdict = Op::recv(Filter::tag(VERDICT).from(&self.peer), Vec::new());
        self.post(verdict, AWAITS_VERDICT)?;
        loop {
            let slot = self.free_slot()?;
            let len = self.fill(slot)?;
            if len == 0 {
                let total = self.progress.total().to_le_bytes();
                self.post(Op::send(&self.peer, END, &total), slot as u64)?;
                break;
            }
            let data = self.slots.slice(slot * CHUNK, len);
            self.post(Op::send_buffer(&self.peer, DATA, data), slot as u64)?;
            self.progress.add(len);
        }
        while !self.is_confirmed {
            self.settle(Duration::MAX)?;
        }
        Ok(())
    }

    /// Nothing has a deadline: whatever reads the receiver's output may pause as long as it likes.
    fn post(&self, op: Op<'_>, context: u64) -> corelane::Result<()> {
        self.client
            .post(op.context(context).timeout(Duration::MAX))?;
        Ok(())
    }

    fn free_slot(&mut self) -> Outcome<usize> {
        while self.settle(Duration::ZERO)? {}
        loop {
            match self.free.pop() {
                Some(slot) => return Ok(slot),
                None => self.settle(Duration::MAX)?,
            };
        }
    }

    /// Reads into `slot` as soon as there is input, and keeps earlier messages moving until then.
    fn fill(&mut self, slot: usize) -> Outcome<usize> {
        loop {
            let room = self.slots.bytes().get(slot * CHUNK, CHUNK);
            let read = standard::read(room.expect("a slot lies in its region"))
                .map_err(|cause| Failure::new(format!("cannot read standard input: {cause}")))?;
            if let Some(len) = read {
                return Ok(len);
            }
            if !self.settle(Duration::ZERO)? && self.client.arm() {
                standard::await_input(self.client.as_fd());
            }
        }
    }

    /// Takes a completion, and says whether one came within `timeout`.
    fn settle(&mut self, timeout: Duration) -> Outcome<bool> {
        let Some(completion) = self.client.wait(timeout) else {
            return Ok(false);
        };
        match (completion.context, &completion.result) {
            (AWAITS_VERDICT, _) => self.take_verdict(completion)?,
            (slot, Ok(())) => self.free.push(slot as usize),
            (_, Err(error)) => {
                let mut rest = std::iter::from_fn(|| self.client.wait(LAST_WORDS));
                match rest.find(|completion| completion.context == AWAITS_VERDICT) {
                    Some(verdict) => self.take_verdict(verdict)?,
                    None => return Err(self.broken(error)),
                }
            }
        }
        Ok(true)
    }

    fn take_verdict(&mut self, verdict: Completion) -> Outcome {
        verdict.result.map_err(|error| self.broken(error))?;
        let complaint = verdict
            .buffer
            .and_then(Buffer::into_vec)
            .unwrap_or_default();
        if !complaint.is_empty() {
            let complaint = String::from_utf8_lossy(&complaint);
            return Err(self.broken(format!("the receiver says: {complaint}")));
        }
        self.is_confirmed = true;
        Ok(())
    }

    fn broken(&self, cause: impl std::fmt::Display) -> Failure {
        let address = self.peer.address();
        Failure::new(format!("the stream to {address} is incomplete: {cause}"))
    }
}
