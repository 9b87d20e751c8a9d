//! The receiving end of a stream.

#![forbid(unsafe_code)]

use std::io::{self, IsTerminal};
use std::time::Duration;

use corelane::{Client, Completion, ErrorKind, Filter, Op, Peer, Region};

use super::progress::Progress;
use super::{ACCEPT, CHUNK, DATA, END, HELLO, SLOTS, VERDICT, standard};
use crate::cli::{Failure, Outcome};

pub(in crate::cli) fn recv(name: &str, timeout: Duration) -> Outcome {
    let client = corelane::attach(name)?;
    let slots = client.alloc(SLOTS * CHUNK)?;
    tracing::info!(address = client.address(), "waiting for a sender");
    let hello = client.run(Op::recv(Filter::tag(HELLO), Vec::new()).timeout(timeout));
    let hello = hello.map_err(|error| match error.kind() {
        ErrorKind::TimedOut => Failure::new(format!(
            "no sender came within {timeout:?}; run \"corelane send {}\"",
            client.address()
        )),
        _ => error.into(),
    })?;
    standard::widen(io::stdout());
    let receiver = Receiver {
        client,
        peer: hello.peer.expect("a message has a sender"),
        slots,
        progress: Progress::new(io::stdout().is_terminal()),
    };
    let outcome = receiver.stream();
    receiver.answer(outcome.as_ref().err().map_or("", String::as_str));
    outcome.map_err(|cause| {
        let (address, total) = (receiver.peer.address(), receiver.progress.total());
        Failure::new(format!(
            "the stream from {address} broke off after {total} bytes: {cause}"
        ))
    })?;
    receiver.progress.finish("received", &receiver.peer);
    Ok(())
}

struct Receiver {
    client: Client,
    peer: Peer,
    slots: Region,
    progress: Progress,
}

impl Receiver {
    fn stream(&self) -> Result<(), String> {
        let text = |error: corelane::Error| error.to_string();
        (0..SLOTS)
            .try_for_each(|slot| self.offer(slot))
            .map_err(text)?;
        self.client.send(&self.peer, ACCEPT, b"").map_err(text)?;

        // Messages match the slots in order, but may complete in any.
        let mut arrived: [Option<Completion>; SLOTS] = Default::default();
        let mut slot = 0;
        loop {
            let Some(message) = arrived[slot].take() else {
                if let Some(completion) = self.client.wait(Duration::MAX) {
                    let filled = completion.context as usize;
                    arrived[filled] = Some(completion);
                }
                continue;
            };
            message.result.map_err(text)?;
            let data = self.slots.bytes().view().get(slot * CHUNK, message.len);
            let data = data.expect("a message that was received fits its slot");
            match message.tag {
                DATA => standard::write(data)
                    .map_err(|cause| format!("cannot write to standard output: {cause}"))?,
                END if data.to_vec() == self.progress.total().to_le_bytes() => return Ok(()),
                END => return Err("the sender counts another length".into()),
                tag => {
                    return Err(format!(
                        "a message with tag {tag:#x} is no part of a stream"
                    ));
                }
            }
            self.progress.add(message.len);
            self.offer(slot).map_err(text)?;
            slot = (slot + 1) % SLOTS;
        }
    }

    /// Posts a receive with no deadline: the sender's input may pause as long as it likes.
    fn offer(&self, slot: usize) -> corelane::Result<()> {
        let room = self.slots.slice(slot * CHUNK, CHUNK);
        let receive = Op::recv(Filter::any().from(&self.peer), room);
        self.client
            .post(receive.context(slot as u64).timeout(Duration::MAX))?;
        Ok(())
    }

    /// A sender that does not get the verdict fails by itself, so there is nothing to report.
    fn answer(&self, complaint: &str) {
        if self.client.send(&self.peer, VERDICT, complaint).is_ok() {
            let _ = self.client.run(Op::flush(&self.peer));
        }
    }
}
