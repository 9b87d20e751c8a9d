//! Operations that need nothing of the server: writes, reads, page lists, atomics and nops. And
//! writes whose every byte it then reads.

use anyhow::{Result, ensure};
use corelane::{Completion, Key, Op, ThreadMode, View};

use super::{DATA, END, End, patiently, straight};
use crate::case::Test;
use crate::tally::{Pass, Tally};
use crate::{clock, pattern};

/// The client's pass, after `earlier_ops` operations on the region behind `key`.
pub fn drive<M: ThreadMode>(
    end: &End<'_, M>,
    key: &Key,
    earlier_ops: u64,
    seconds: f64,
) -> Result<Pass> {
    let End {
        peer,
        case,
        source,
        sink,
        ..
    } = end;
    let whole = straight(0, case.size);
    let tally = match case.test {
        Test::Write if case.consume => write_for_reader(end, key, seconds)?,
        Test::Write => pump(end, seconds, || Op::write(peer, source, key, whole))?.0,
        Test::Read => pump(end, seconds, || Op::read(peer, sink, key, whole))?.0,
        Test::Pages => {
            let pieces = pattern::scatter(case.pieces(), case.size);
            match case.read {
                true => pump(end, seconds, || Op::read_pages(peer, sink, key, &pieces))?.0,
                false => pump(end, seconds, || Op::write_pages(peer, source, key, &pieces))?.0,
            }
        }
        Test::Atomic => {
            let (mut tally, sum) = pump(end, seconds, || Op::fetch_add(peer, key, 0, 1))?;
            // In whatever order they ran, each count was fetched once.
            let below = |count: u64| (u128::from(count) * u128::from(count.max(1) - 1) / 2) as u64;
            tally.is_sound &=
                sum == below(earlier_ops + tally.ops).wrapping_sub(below(earlier_ops));
            tally
        }
        _ => pump(end, seconds, Op::nop)?.0,
    };
    // The last completion was the end of the work.
    let pass = tally.stop();
    end.say_end(pass.ops).map(|()| pass)
}

/// Keeps the window full of operations. Also returns the sum of their completions' values.
fn pump<'a, M: ThreadMode>(
    end: &End<'_, M>,
    seconds: f64,
    op: impl Fn() -> Op<'a>,
) -> Result<(Tally, u64)> {
    let (lane, burst) = (&**end.client, end.case.burst);
    let window = end.case.window(end.peer.is_direct());
    let (mut ops, mut ids, mut done) = (Vec::new(), Vec::new(), Vec::<Completion>::new());
    let (mut tally, mut in_flight, mut sum) = (Tally::start(seconds), 0, 0u64);
    let mut now = clock::now();
    loop {
        while in_flight + burst <= window && tally.goes_on(now) {
            // The last of each burst is timed.
            if burst == 1 {
                lane.post(op().context(now))?;
            } else {
                ops.extend((1..burst).map(|_| op()));
                ops.push(op().context(now));
                ids.clear();
                ensure!(
                    lane.post_burst(&mut ops, &mut ids) == burst,
                    "the lane is full"
                );
            }
            in_flight += burst;
        }
        if in_flight == 0 {
            return Ok((tally, sum));
        }
        if window == 1 || lane.poll_burst(&mut done) == 0 {
            done.push(end.completion()?);
        }
        now = clock::now();
        in_flight -= done.len();
        tally.ops += done.len() as u64;
        for completion in &done {
            completion.result.as_ref().map_err(Clone::clone)?;
            sum = sum.wrapping_add(completion.value);
            if completion.context != 0 {
                tally.times.record(completion.context, now);
            }
        }
        done.clear();
    }
}

/// Writes into the server's slots in turn, each once the server has answered with the sum of
/// what it last read there.
fn write_for_reader<M: ThreadMode>(end: &End<'_, M>, key: &Key, seconds: f64) -> Result<Tally> {
    let (size, slots) = (end.case.size, end.case.window(true));
    let sum_of = |slot| checksum(end.source.bytes().view(), slot * size, size);
    let (sums, mut began): (Vec<_>, _) = ((0..slots).map(sum_of).collect(), vec![0; slots]);
    let (mut tally, mut written) = (Tally::start(seconds), 0);
    loop {
        while let now = clock::now()
            && written < tally.ops as usize + slots
            && tally.goes_on(now)
        {
            let slot = written % slots;
            let piece = straight(slot * size, (slot + 1) * size);
            let write = Op::write(end.peer, &end.source, key, piece);
            end.client.run(write.notify(DATA | slot as u64, &[]))?;
            (began[slot], written) = (now, written + 1);
        }
        if written == tally.ops as usize {
            return Ok(tally);
        }
        let (slot, answer) = (tally.ops as usize % slots, end.client.recv(end.data())?);
        tally.times.record(began[slot], clock::now());
        tally.is_sound &= answer.data == sums[slot].to_le_bytes();
        tally.ops += 1;
    }
}

/// The server's pass: it reads the slots that it is told of, until the end.
pub fn stand_by<M: ThreadMode>(end: &End<'_, M>) -> Result<Tally> {
    let (size, mut tally) = (end.case.size, Tally::start(0.0));
    loop {
        let tag = patiently(|| end.client.recv_with(end.data(), |message| message.tag))?;
        let value = tag & (END - 1);
        if tag & END != 0 {
            tally.ops = value;
            return Ok(tally);
        }
        let slot = value as usize % end.case.window(true);
        let sum = checksum(end.sink.bytes().view(), slot * size, size);
        end.client.send(end.peer, DATA, &sum.to_le_bytes())?;
    }
}

/// Reads `len` bytes at `offset`, through a buffer that stays in the first-level cache.
fn checksum(bytes: View<'_>, offset: usize, len: usize) -> u64 {
    let (mut buffer, mut sum) = ([0; 4096], 0u64);
    for start in (0..len).step_by(buffer.len()) {
        let (part, rest) = buffer.split_at_mut((len - start).min(4096));
        bytes.read(offset + start, part);
        rest.fill(0);
        let words = buffer
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word));
        sum = words.fold(sum, u64::wrapping_add);
    }
    sum
}
