//! A stream of messages, timed until the receiver has the last. Some carry the time of their
//! sending, which shows how long the stream's queues make a message wait.

use std::time::Duration;

use anyhow::Result;
use corelane::{Buffer, Error, ErrorKind, Op, Region, ThreadMode};

use super::message::{Inbox, Payload};
use super::{DATA, END, End};
use crate::case::Memory;
use crate::clock;
use crate::tally::{Pass, Tally};

/// Messages between two looks at the clock. It is prime, so as not to keep step with a ring.
const BATCH: usize = 509;
/// How often a sender tries again before it waits in a way that can sleep.
const RETRIES: usize = 256;

/// The client's pass.
pub fn send<M: ThreadMode>(end: &End<'_, M>, seconds: f64) -> Result<Pass> {
    let tally = match (end.case.size, end.case.burst) {
        _ if !end.case.is_in_place() => send_from_region(end, seconds)?,
        (8, 1) => send_singly(end, [0; 8], seconds)?,
        (_, 1) => send_singly(end, end.blank(), seconds)?,
        (8, _) => send_bursts(end, [0; 8], seconds)?,
        _ => send_bursts(end, end.blank(), seconds)?,
    };
    end.finish(tally)
}

fn send_singly<M: ThreadMode>(
    end: &End<'_, M>,
    mut payload: impl Payload,
    seconds: f64,
) -> Result<Tally> {
    let (lane, peer, mut tally) = (&**end.client, end.peer, Tally::start(seconds));
    while let now = clock::now()
        && tally.goes_on(now)
    {
        let mut tag = end.timed(now);
        for number in tally.ops..tally.ops + BATCH as u64 {
            payload.number(number);
            if let Err(error) = lane.try_send(peer, tag, &payload) {
                insist(end, tag, payload.as_ref(), error)?;
            }
            tag = DATA;
        }
        tally.ops += BATCH as u64;
    }
    Ok(tally)
}

fn send_bursts<M: ThreadMode>(
    end: &End<'_, M>,
    payload: impl Payload,
    seconds: f64,
) -> Result<Tally> {
    let (mut burst, mut tally) = (vec![(DATA, payload); end.case.burst], Tally::start(seconds));
    while let now = clock::now()
        && tally.goes_on(now)
    {
        burst[0].0 = end.timed(now);
        for _ in 0..BATCH.div_ceil(burst.len()) {
            for ((_, payload), number) in burst.iter_mut().zip(tally.ops..) {
                payload.number(number);
            }
            let mut rest = &burst[..];
            while let [(tag, payload), ..] = rest {
                let sent = end.client.try_send_burst(end.peer, rest);
                let insist = |error| insist(end, *tag, payload.as_ref(), error).map(|()| 1);
                rest = &rest[sent.or_else(insist)?..];
            }
            burst[0].0 = DATA;
            tally.ops += burst.len() as u64;
        }
    }
    Ok(tally)
}

/// Sends a message that was refused with `error`.
#[cold]
fn insist<M: ThreadMode>(end: &End<'_, M>, tag: u64, data: &[u8], error: Error) -> Result<()> {
    let mut outcome = Err(error);
    for _ in 0..RETRIES {
        match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return Ok(outcome?),
        }
        outcome = end.client.try_send(end.peer, tag, data);
    }
    Ok(outcome.or_else(|_| end.client.send(end.peer, tag, data))?)
}

impl<M: ThreadMode> End<'_, M> {
    /// The buffer for a large message: `region`, or in plain memory a copy of it.
    fn buffer(&self, region: &Region) -> Buffer {
        if self.case.memory != Memory::Plain {
            return region.into();
        }
        let spare = self.spare.borrow_mut().pop();
        spare
            .unwrap_or_else(|| region.bytes().view().to_vec())
            .into()
    }

    fn take_back(&self, buffer: Option<Buffer>) {
        self.spare
            .borrow_mut()
            .extend(buffer.and_then(Buffer::into_vec));
    }
}

/// Unless memory is plain, all messages leave one buffer and land in one, as `ucx_perftest`'s do.
fn send_from_region<M: ThreadMode>(end: &End<'_, M>, seconds: f64) -> Result<Tally> {
    let window = end.case.window(true) as u64;
    let buffers: Vec<_> = (0..window).map(|_| end.buffer(&end.source)).collect();
    buffers.into_iter().for_each(|it| end.take_back(Some(it)));
    let mut tally = Tally::start(seconds);
    let complete = || end.completion().map(|sent| end.take_back(sent.buffer));
    let mut completed = 0;
    while let now = clock::now()
        && tally.goes_on(now)
    {
        let op = Op::send_buffer(end.peer, end.timed(now), end.buffer(&end.source));
        end.client.post(op)?;
        tally.ops += 1;
        if tally.ops - completed == window {
            complete()?;
            completed += 1;
        }
    }
    (completed..tally.ops).try_for_each(|_| complete())?;
    Ok(tally)
}

/// The server's pass.
pub fn receive<M: ThreadMode>(end: &End<'_, M>) -> Result<Tally> {
    if !end.case.is_in_place() {
        return receive_into_region(end);
    }
    let (lane, filter, burst) = (&**end.client, end.data(), end.case.burst);
    let mut inbox = Inbox::new(end, Tally::start(0.0));
    while !inbox.has_ended {
        let has_read = match burst {
            1 => lane
                .try_recv(filter, |message| inbox.take(message))?
                .is_some(),
            _ => lane.try_recv_burst(filter, burst, |message| inbox.take(message))? > 0,
        };
        if !has_read {
            lane.recv_with(filter, |message| inbox.take(message))?;
        }
    }
    Ok(inbox.tally)
}

fn receive_into_region<M: ThreadMode>(end: &End<'_, M>) -> Result<Tally> {
    let post = || end.client.post(Op::recv(end.data(), end.buffer(&end.sink)));
    let (mut posted, mut last) = (Vec::new(), None);
    let (mut tally, mut total) = (Tally::start(0.0), u64::MAX);
    // A large message can complete after the `END` that was sent behind it.
    while tally.ops < total {
        while posted.len() < end.case.window(true) {
            posted.push(post()?);
        }
        let message = end.completion()?;
        posted.retain(|&id| id != message.id);
        let value = message.tag & (END - 1);
        if message.tag & END != 0 {
            total = value;
            end.take_back(message.buffer);
            continue;
        }
        if value != 0 {
            tally.times.record(value, clock::now());
        }
        tally.is_sound &= message.len == end.case.size;
        tally.ops += 1;
        let plain = message.buffer.and_then(Buffer::into_vec);
        end.spare
            .borrow_mut()
            .extend(std::mem::replace(&mut last, plain));
    }
    for id in posted {
        end.client.cancel(id);
        let cancelled = end.client.wait(Duration::MAX);
        tally.is_sound &= cancelled.as_ref().is_some_and(|it| it.result.is_err());
        end.take_back(cancelled.and_then(|it| it.buffer));
    }
    // The sink is what is checked.
    last.map_or(Ok(()), |bytes| end.sink.write(0, &bytes))?;
    Ok(tally)
}
