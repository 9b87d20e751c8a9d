//! A TCP relay on loopback that delays both directions, and does not limit their rate.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const CHUNK: usize = 256 << 10;
/// The reads that each direction holds: at most 1 GiB, and far more than any work has in flight.
const CHUNKS_HELD: usize = 4096;

/// Relays to `port` for as long as the process lives, and returns the port to dial in its place.
pub fn start(port: u16, round_trip: Duration) -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let own_port = listener.local_addr()?.port();
    let join = move |near: TcpStream| {
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        carry(near.try_clone()?, far.try_clone()?, round_trip / 2)?;
        carry(far, near, round_trip / 2)
    };
    thread::spawn(move || {
        for near in listener.incoming() {
            if let Err(error) = near.and_then(join) {
                return tracing::warn!("the relay has stopped: {error}");
            }
        }
    });
    Ok(own_port)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (hold, held) = mpsc::sync_channel(CHUNKS_HELD);
    thread::spawn(move || {
        let mut chunk = vec![0; CHUNK];
        while let Ok(len @ 1..) = from.read(&mut chunk)
            && let Ok(()) = hold.send((Instant::now() + delay, chunk[..len].to_vec()))
        {}
    });
    thread::spawn(move || {
        for (due, bytes) in held {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
