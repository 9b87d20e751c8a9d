//! A forwarded port, as NAT or a proxy makes, which counts how often the talk changes direction.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

pub struct Forwarder {
    pub address: SocketAddr,
    listener: TcpListener,
    /// For each end, the longest chain of one-way trips that has led to it, over all sockets.
    trips: Arc<[AtomicU32; 2]>,
}

impl Forwarder {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Self {
            address: listener.local_addr().unwrap(),
            listener,
            trips: Arc::default(),
        }
    }

    pub fn lead_to(&self, target: String) {
        let (listener, trips) = (self.listener.try_clone().unwrap(), Arc::clone(&self.trips));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let ends = [near, TcpStream::connect(&target).unwrap()];
                for from in 0..2 {
                    let [source, sink] = [from, 1 - from].map(|end| ends[end].try_clone().unwrap());
                    let trips = Arc::clone(&trips);
                    thread::spawn(move || carry(source, sink, &trips[from], &trips[1 - from]));
                }
            }
        });
    }

    /// The one-way trips behind the last bytes that reached the dialler.
    pub fn trips(&self) -> u32 {
        self.trips[0].load(SeqCst)
    }
}

fn carry(mut source: TcpStream, mut sink: TcpStream, behind: &AtomicU32, ahead: &AtomicU32) {
    let mut bytes = [0; 4096];
    sink.set_nodelay(true).unwrap();
    while let Ok(len @ 1..) = source.read(&mut bytes) {
        ahead.fetch_max(behind.load(SeqCst) + 1, SeqCst);
        let _ = sink.write_all(&bytes[..len]);
    }
    let _ = sink.shutdown(Shutdown::Write);
}
