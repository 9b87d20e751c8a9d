//! What the hardware and the kernel allow: a cache line's trip, a copy, a socket, and a pipe's
//! wake-up.

#![forbid(unsafe_code)]

use std::hint::{black_box, spin_loop};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use anyhow::Result;
use corelane::Piece;

use crate::cpus::{Cpus, pin};
use crate::row::Row;
use crate::tally::{Pass, Tally, passes};
use crate::work::PAUSE;
use crate::{clock, pattern};

/// A word with its cache line, and the neighbour that is fetched with it, to itself.
#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

const STOP: u64 = u64::MAX;

/// Runs `client` and `server` on their CPUs. Both run even if one cannot be pinned, so that
/// neither waits for ever.
fn on_two_cpus<A: Send, B: Send>(
    cpus: &Cpus,
    client: impl FnOnce() -> A + Send,
    server: impl FnOnce() -> B + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let client = scope.spawn(|| (pin(cpus.at(0)), client()));
        let server = scope.spawn(|| (pin(cpus.at(1)), server()));
        let client = client.join().expect("the client's thread does not panic");
        let server = server.join().expect("the server's thread does not panic");
        client.0.and(server.0).map(|()| (client.1, server.1))
    })
}

/// One way between the two CPUs, by the best of four forms: one line for both directions or one
/// for each, polled with the CPU's pause hint or without.
pub fn cache_line(cpus: &Cpus, seconds: f64) -> Result<Row> {
    let lines: [Line; 6] = Default::default();
    let ([a, b, c, d, e, f], seconds) = (lines.each_ref().map(|line| &line.0), seconds / 4.0);
    let forms = [
        bounce::<false>(cpus, a, a, seconds)?,
        bounce::<false>(cpus, b, c, seconds)?,
        bounce::<true>(cpus, d, d, seconds)?,
        bounce::<true>(cpus, e, f, seconds)?,
    ];
    let best = forms
        .into_iter()
        .min_by_key(|pass| pass.percentiles.at(50.0).map(|nanos| nanos as u64));
    let pass = best.expect("there are four");
    let row = Row::new("floor", "cpu", 8, 1, pass.one_way()).variant("cache line, one way");
    let oversubscribed = cpus.count() < 2;
    Ok(Row {
        oversubscribed,
        ..row
    })
}

fn bounce<const PAUSES: bool>(
    cpus: &Cpus,
    out: &AtomicU64,
    back: &AtomicU64,
    seconds: f64,
) -> Result<Pass> {
    let client = || {
        let mut number = 0;
        let [_, pass] = passes(seconds).map(|seconds| {
            let mut tally = Tally::start(seconds);
            let (mut last, mut now) = (None, clock::now());
            while tally.goes_on(now) {
                out.store(number + 1, Release);
                if let Some(last) = last.replace(now) {
                    tally.times.record(last, now);
                }
                let answer = await_above::<PAUSES>(back, number + 1);
                now = clock::now();
                number += 2;
                tally.is_sound &= answer == number;
                tally.ops += 1;
            }
            last.inspect(|&last| tally.times.record(last, now));
            tally.stop()
        });
        out.store(STOP, Release);
        pass
    };
    let server = || {
        let mut number = 0;
        while let ping = await_above::<PAUSES>(out, number)
            && ping != STOP
        {
            number = ping + 1;
            back.store(number, Release);
        }
    };
    Ok(on_two_cpus(cpus, client, server)?.0)
}

#[inline(always)]
fn await_above<const PAUSES: bool>(word: &AtomicU64, old: u64) -> u64 {
    loop {
        for _ in 0..1 << 14 {
            let value = word.load(Acquire);
            if value > old {
                return value;
            }
            if PAUSES {
                spin_loop();
            }
        }
        // The other thread may share this CPU.
        thread::yield_now();
    }
}

/// `memcpy` of `size` bytes, or of that many scattered `pages` of that size, as `write` and
/// `pages` move them.
pub fn memcpy(cpus: &Cpus, size: usize, pages: Option<usize>, seconds: f64) -> Result<Row> {
    let whole = Piece {
        len: size as u64,
        ..Piece::default()
    };
    let pieces = pages.map_or(vec![whole], |pages| pattern::scatter(pages, size));
    let span = size * pages.map_or(1, |pages| 2 * pages);
    // Short copies are timed in batches, or the clock would be most of what is measured.
    let batch = (4096 / (size * pieces.len()).max(64)).max(1) as u64;
    let copy = || {
        let mut memory = [(); 2].map(|()| vec![1u8; span + 4096]);
        let [source, sink] = memory.each_mut().map(|bytes| {
            let padding = bytes.as_ptr().align_offset(4096);
            &mut bytes[padding..][..span]
        });
        source.copy_from_slice(&pattern::bytes(0, span));
        let [_, mut pass] = passes(seconds).map(|seconds| {
            let (mut tally, mut now) = (Tally::start(seconds), clock::now());
            while tally.goes_on(now) {
                for piece in (0..batch).flat_map(|_| &pieces) {
                    let from = &source[piece.local as usize..][..size];
                    black_box(&mut sink[piece.remote as usize..][..size]).copy_from_slice(from);
                }
                let began = std::mem::replace(&mut now, clock::now());
                tally.times.record(0, now.saturating_sub(began) / batch);
                tally.ops += batch;
            }
            tally.stop()
        });
        pass.is_sound = pattern::arrived(source, (&*sink).into(), &pieces);
        pass
    };
    let pass = on_two_cpus(cpus, copy, || ())?.0;
    let variant = pages.map_or("memcpy".into(), |it| {
        format!("memcpy, {it} scattered pages")
    });
    Ok(Row::new("floor", "memcpy", size, pieces.len(), pass).variant(variant))
}

/// One plain socket on loopback, which carries `size` bytes from one buffer to another, again and
/// again.
pub fn socket(cpus: &Cpus, size: usize, seconds: f64) -> Result<Row> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut near = TcpStream::connect(listener.local_addr()?)?;
    let (mut far, _) = listener.accept()?;
    let (source, mut sink) = (&pattern::bytes(0, size), vec![1; size]);
    let into = &mut sink;
    // It ends when the receiver has had enough, and closes the socket.
    let client = move || while near.write_all(source).is_ok() {};
    let server = move || {
        let mut pass = Pass::default();
        for seconds in passes(seconds) {
            let mut tally = Tally::start(seconds);
            while tally.goes_on(clock::now()) {
                far.read_exact(into)?;
                tally.ops += 1;
            }
            pass = tally.stop();
        }
        io::Result::Ok(pass)
    };
    let mut pass = on_two_cpus(cpus, client, server)?.1?;
    pass.is_sound = *source == sink;
    Ok(Row::new("floor", "tcp", size, 1, pass).variant("one plain socket"))
}

/// From a write into a pipe until the thread that slept on it has the bytes.
pub fn pipe(cpus: &Cpus, seconds: f64) -> Result<Row> {
    let (mut reader, mut writer) = io::pipe()?;
    let client = move || {
        let mut tally = Tally::start(seconds);
        while tally.goes_on(clock::now()) {
            clock::spin_for(PAUSE);
            writer.write_all(&clock::now().to_le_bytes())?;
            tally.ops += 1;
        }
        io::Result::Ok(tally.ops)
    };
    let server = move || {
        let (mut tally, mut sent) = (Tally::start(seconds), [0; 8]);
        while reader.read_exact(&mut sent).is_ok() {
            tally.times.record(u64::from_le_bytes(sent), clock::now());
            tally.ops += 1;
        }
        tally.stop()
    };
    let (sent, mut pass) = on_two_cpus(cpus, client, server)?;
    pass.is_sound = sent? == pass.ops;
    Ok(Row::new("floor", "pipe", 8, 1, pass).variant("waking a thread"))
}
