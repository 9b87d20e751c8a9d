//! A TCP relay that records what diallers send, and fails as networks do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::RangeBounds;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread;

/// Connections are numbered in the order of their arrival.
#[derive(Default)]
pub struct Relay {
    pub address: String,
    /// What the dialler sent on each connection.
    pub recorded: Mutex<Vec<Vec<u8>>>,
    /// Connections with a lower number carry nothing more, as behind a dead switch.
    pub silent_below: AtomicUsize,
    /// While set, new connections are closed at once.
    pub turns_away: AtomicBool,
    /// Has the next bytes from the first connection's dialler altered.
    pub garbles_once: AtomicBool,
    sockets: Mutex<Vec<[TcpStream; 2]>>,
}

impl Relay {
    pub fn to(target: &str) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Arc::new(Self {
            address: listener.local_addr().unwrap().to_string(),
            ..Self::default()
        });
        let (shared, target) = (Arc::clone(&relay), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if !shared.turns_away.load(SeqCst)
                    && let Ok(far) = TcpStream::connect(&target)
                {
                    let mut sockets = shared.sockets.lock().unwrap();
                    shared.recorded.lock().unwrap().push(Vec::new());
                    shared.copy(&near, &far, sockets.len(), true);
                    shared.copy(&far, &near, sockets.len(), false);
                    sockets.push([near, far]);
                }
            }
        });
        relay
    }

    pub fn connections(&self) -> usize {
        self.sockets.lock().unwrap().len()
    }

    /// Closes these connections at both ends, and loses what the relay holds of them.
    pub fn cut(&self, numbers: impl RangeBounds<usize>) {
        for (number, pair) in self.sockets.lock().unwrap().iter().enumerate() {
            for socket in pair.iter().filter(|_| numbers.contains(&number)) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
    }

    fn copy(self: &Arc<Self>, from: &TcpStream, to: &TcpStream, number: usize, records: bool) {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        let relay = Arc::clone(self);
        to.set_nodelay(true).unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            loop {
                let len = from.read(&mut bytes).unwrap_or(0);
                if number < relay.silent_below.load(SeqCst) {
                    return;
                }
                if records && number == 0 && len > 2 && relay.garbles_once.swap(false, SeqCst) {
                    bytes[2] ^= 1;
                }
                if records {
                    relay.recorded.lock().unwrap()[number].extend(&bytes[..len]);
                }
                if len == 0 || to.write_all(&bytes[..len]).is_err() {
                    return drop(to.shutdown(Shutdown::Write));
                }
            }
        });
    }
}
