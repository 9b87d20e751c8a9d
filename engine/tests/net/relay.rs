//! A TCP relay that records what diallers send, and can fall silent as a dead switch does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Default)]
pub struct Relay {
    pub address: String,
    /// What the dialler sent on each connection, in the order of their arrival.
    pub recorded: Mutex<Vec<Vec<u8>>>,
    pub silent: AtomicBool,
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
            for (number, near) in listener.incoming().flatten().enumerate() {
                let far = TcpStream::connect(&target).unwrap();
                shared.recorded.lock().unwrap().push(Vec::new());
                shared.copy(&near, &far, Some(number));
                shared.copy(&far, &near, None);
            }
        });
        relay
    }

    fn copy(self: &Arc<Self>, from: &TcpStream, to: &TcpStream, record_as: Option<usize>) {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        let relay = Arc::clone(self);
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            loop {
                let len = from.read(&mut bytes).unwrap_or(0);
                while relay.silent.load(Ordering::SeqCst) {
                    thread::park();
                }
                if let Some(number) = record_as {
                    relay.recorded.lock().unwrap()[number].extend(&bytes[..len]);
                }
                if len == 0 || to.write_all(&bytes[..len]).is_err() {
                    return drop(to.shutdown(Shutdown::Write));
                }
            }
        });
    }
}
