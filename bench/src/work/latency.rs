//! Ping-pong: back to back, at an offered rate, or with pauses in which the server falls asleep.

use std::thread;

use anyhow::Result;
use corelane::{ErrorKind, Op, ThreadMode};

use super::message::{Inbox, Payload};
use super::{DATA, END, End};
use crate::case::Test;
use crate::clock;
use crate::tally::{Pass, Tally};

/// Seconds before each message of the wake-up test; a receiver spins for a fifth of this.
pub const PAUSE: f64 = 1e-3;

/// The client's pass. It counts round trips.
pub fn ping<M: ThreadMode>(end: &End<'_, M>, seconds: f64) -> Result<Pass> {
    let case = end.case;
    let tally = match case.offered {
        Some(rate) => at_rate(end, rate, seconds)?,
        None if case.test == Test::Wake => with_pauses(end, seconds)?,
        None if case.size == 8 => back_to_back(end, [0; 8], seconds)?,
        None if case.is_in_place() => back_to_back(end, end.blank(), seconds)?,
        None => between_regions(end, seconds)?,
    };
    end.finish(tally)
}

fn back_to_back<M: ThreadMode>(
    end: &End<'_, M>,
    mut payload: impl Payload,
    seconds: f64,
) -> Result<Tally> {
    let mut inbox = Inbox::new(end, Tally::start(seconds));
    let (mut last, mut now) = (None, clock::now());
    while inbox.tally.goes_on(now) {
        payload.number(inbox.tally.ops);
        end.client.send(end.peer, DATA, &payload)?;
        // The trip before is recorded while this one is under way.
        if let Some(last) = last.replace(now) {
            inbox.tally.times.record(last, now);
        }
        end.client
            .recv_with(end.data(), |message| inbox.take(message))?;
        now = clock::now();
    }
    last.inspect(|&last| inbox.tally.times.record(last, now));
    Ok(inbox.tally)
}

/// Each trip is timed from when it was due, so a stall counts against every message it delays.
fn at_rate<M: ThreadMode>(end: &End<'_, M>, rate: f64, seconds: f64) -> Result<Tally> {
    let (mut payload, gap) = (end.blank(), clock::ticks(1.0) as f64 / rate);
    let (trips, patience) = ((rate * seconds).ceil() as u64, clock::ticks(20e-6));
    let mut inbox = Inbox::new(end, Tally::start(seconds));
    let (start, mut sent) = (inbox.tally.start, 0);
    let due = |trip: u64| start + (trip as f64 * gap) as u64;
    let mut last_progress = start;
    while inbox.tally.ops < trips {
        let now = clock::now();
        if sent < trips && now >= due(sent) {
            payload.number(sent);
            match end.client.try_send(end.peer, DATA, &payload) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => outcome.map(|()| sent += 1)?,
            }
        }
        let trip = inbox.tally.ops;
        if end
            .client
            .try_recv(end.data(), |message| inbox.take(message))?
            .is_some()
        {
            inbox.tally.times.record(due(trip), clock::now());
            last_progress = now;
        } else if trip < sent && now > last_progress.max(due(trip)) + patience {
            // The answer may be waiting for a thread that shares this CPU.
            thread::yield_now();
        }
    }
    Ok(inbox.tally)
}

/// The server times these messages, from the time in their tags.
fn with_pauses<M: ThreadMode>(end: &End<'_, M>, seconds: f64) -> Result<Tally> {
    let (mut payload, mut inbox) = (end.blank(), Inbox::new(end, Tally::start(seconds)));
    while inbox.tally.goes_on(clock::now()) {
        payload.number(inbox.tally.ops);
        clock::spin_for(PAUSE);
        end.client
            .send(end.peer, end.timed(clock::now()), &payload)?;
        end.client
            .recv_with(end.data(), |message| inbox.take(message))?;
    }
    Ok(inbox.tally)
}

fn between_regions<M: ThreadMode>(end: &End<'_, M>, seconds: f64) -> Result<Tally> {
    let mut tally = Tally::start(seconds);
    let mut now = clock::now();
    while tally.goes_on(now) {
        end.client
            .run(Op::send_buffer(end.peer, DATA, &end.source))?;
        let answer = end.client.run(Op::recv(end.data(), &end.sink))?;
        let began = std::mem::replace(&mut now, clock::now());
        tally.times.record(began, now);
        tally.is_sound &= answer.len == end.case.size;
        tally.ops += 1;
    }
    Ok(tally)
}

/// The server's pass.
pub fn pong<M: ThreadMode>(end: &End<'_, M>) -> Result<Tally> {
    match end.case.size {
        8 => echo(end, [0; 8]),
        _ if end.case.is_in_place() => echo(end, end.blank()),
        _ => echo_between_regions(end),
    }
}

fn echo<M: ThreadMode>(end: &End<'_, M>, mut payload: impl Payload) -> Result<Tally> {
    let mut inbox = Inbox::new(end, Tally::start(0.0));
    loop {
        payload.number(inbox.tally.ops);
        end.client
            .recv_with(end.data(), |message| inbox.take(message))?;
        if inbox.has_ended {
            return Ok(inbox.tally);
        }
        end.client.send(end.peer, DATA, &payload)?;
    }
}

fn echo_between_regions<M: ThreadMode>(end: &End<'_, M>) -> Result<Tally> {
    let mut tally = Tally::start(0.0);
    loop {
        let message = end.client.run(Op::recv(end.data(), &end.sink))?;
        if message.tag & END != 0 {
            return Ok(tally);
        }
        tally.is_sound &= message.len == end.case.size;
        tally.ops += 1;
        end.client
            .run(Op::send_buffer(end.peer, DATA, &end.source))?;
    }
}
