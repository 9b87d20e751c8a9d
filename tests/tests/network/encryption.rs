//! What someone on the way between two daemons can read of `tcp`, and what altering it does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use corelane::{Filter, Op, Peer};
use corelane_tests::daemon::{Daemon, Site};

use crate::hosts::{Application, contents, patterned, whole};

const SECRET: &[u8] = b"a prompt that nobody else should read";
/// A data socket's preamble and ticket.
const JOINING: usize = 32 + 2 + 16;

#[derive(Default)]
struct Tap {
    /// Both directions of every data socket.
    streams: Vec<Vec<u8>>,
    /// A byte is flipped once this many more have passed.
    flip_after: Option<usize>,
}

fn carry(mut from: TcpStream, mut to: TcpStream, tap: Option<Arc<Mutex<Tap>>>, skip: usize) {
    let stream = tap.as_ref().map(|tap| {
        let streams = &mut tap.lock().unwrap().streams;
        streams.push(Vec::new());
        streams.len() - 1
    });
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let (mut bytes, mut skip) = (vec![0; 64 << 10], skip);
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            if let Some((tap, stream)) = tap.as_ref().zip(stream) {
                let (mut tap, skipped) = (tap.lock().unwrap(), skip.min(len));
                skip -= skipped;
                if let Some(after) = tap.flip_after.take() {
                    match bytes[skipped..len].get_mut(after) {
                        Some(byte) => *byte ^= 0x40,
                        None => tap.flip_after = Some(after - (len - skipped)),
                    }
                }
                tap.streams[stream].extend(&bytes[skipped..len]);
            }
            if to.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

/// Two daemons with a key, the first of which reaches the second through a tap on loopback.
struct Tapped {
    near: Application,
    far: Application,
    peer: Peer,
    tap: Arc<Mutex<Tap>>,
    engines: [Daemon; 2],
}

impl Tapped {
    fn start(settings: [&str; 2]) -> Self {
        let keeper = Site::new();
        let key = keeper.make_key("key");
        let engines = settings.map(|settings| {
            let network = "listen = '127.0.0.1:0'\npeer_timeout = '120s'";
            let config = format!("[network]\n{network}\nkey_file = {key:?}\n{settings}");
            Site::new().config(&config).start()
        });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("far@{}", listener.local_addr().unwrap());
        let (tap, target) = (Arc::default(), engines[1].address().to_owned());
        let shared = Arc::clone(&tap);
        thread::spawn(move || {
            for (number, near) in listener.incoming().flatten().enumerate() {
                let Ok(far) = TcpStream::connect(&target) else {
                    return;
                };
                let tap = (number > 0).then(|| Arc::clone(&shared));
                let [near_too, far_too] = [&near, &far].map(|it| it.try_clone().unwrap());
                carry(near, far_too, tap.clone(), JOINING);
                carry(far, near_too, tap, 0);
            }
        });
        let [near, far]: [Application; 2] = [(0, "near"), (1, "far")]
            .map(|(end, name)| engines[end].options().name(name).attach().unwrap());
        Self {
            peer: near.peer(&address).unwrap(),
            near,
            far,
            tap,
            engines,
        }
    }

    /// Moves the secret in a message, a write and a read, and checks every byte.
    fn exchange(&self, seed: usize) {
        let [source, original] = [&self.near, &self.far].map(|it| patterned(it, seed, 200_000));
        let [copy, target] = [&self.near, &self.far].map(|it| it.alloc(200_000).unwrap());
        source.bytes().write(100, SECRET);
        original.bytes().write(100, SECRET);
        let (peer, keys) = (&self.peer, [target.key(), original.key()]);
        for op in [
            Op::send(peer, 1, SECRET),
            Op::write(peer, &source, &keys[0], whole(&source)),
            Op::read(peer, &copy, &keys[1], whole(&copy)),
        ] {
            self.near.run(op).unwrap();
        }
        assert_eq!(self.far.recv(Filter::tag(1)).unwrap().data, SECRET);
        assert!(contents(&target) == contents(&source) && contents(&copy) == contents(&original));
    }
}

#[test]
fn payloads_are_readable_only_if_both_ends_turn_encryption_off() {
    let off = "encrypt = false";
    for (settings, is_encrypted) in [
        (["", ""], true),
        ([off, ""], true),
        (["", off], true),
        ([off, off], false),
    ] {
        let tapped = Tapped::start(settings);
        tapped.exchange(1);
        let seen = tapped.tap.lock().unwrap().streams.concat();
        let found = seen.windows(SECRET.len()).filter(|it| *it == SECRET);
        assert!(seen.len() > 400_000);
        assert_eq!(found.count(), if is_encrypted { 0 } else { 3 });
        for engine in &tapped.engines {
            let connection = engine.stat()["network"]["connections"][0].take();
            assert_eq!(connection["encrypted"], is_encrypted, "{settings:?}");
        }
    }
}

#[test]
fn an_altered_byte_ends_its_link_and_the_work_is_replayed() {
    let tapped = Tapped::start(["", ""]);
    tapped.exchange(0);
    let counter = |name: &str| {
        let stat = tapped.engines[0].stat();
        stat["network"]["counters"][name].as_u64().unwrap()
    };
    // A record's length, its complement, a frame, and the data of the write and of the read.
    for (seed, after) in [0, 1, 5, 20, 70_000, 300_000].into_iter().enumerate() {
        let before = counter("relinks");
        tapped.tap.lock().unwrap().flip_after = Some(after);
        tapped.exchange(seed);
        assert!(counter("relinks") > before, "after {after} bytes");
    }
    assert_eq!(counter("handshakes"), 1);
}
