//! One engine's network side, with its events in a queue and its log lines in a string.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use corelane_config::Config;
use corelane_drivers::protocol::NewPath;
use corelane_drivers::topology::Location;
use corelane_engine::net::{ConnectionId, Counters, EngineId, Event, Identity, Net, Remote};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const LISTEN: (&str, &str) = ("network.listen", "127.0.0.1:0");

pub struct Node {
    pub net: Net,
    pub id: EngineId,
    pub installed: Receiver<(usize, NewPath)>,
    pub events: Receiver<Event>,
}

impl Node {
    pub fn new(settings: &[(&str, &str)]) -> Self {
        Self::with(settings, 1, None)
    }

    pub fn with(settings: &[(&str, &str)], cores: usize, runtime_folder: Option<&Path>) -> Self {
        let identity = Identity {
            id: EngineId::random(),
            runtime_folder: runtime_folder.map(Into::into),
            cores: vec![Location::default(); cores],
        };
        Self::start(settings, identity)
    }

    /// Of two engines, the one with the lower id decides which connection is kept.
    pub fn with_id(settings: &[(&str, &str)], id: u64) -> Self {
        let identity = Identity {
            id: EngineId(id),
            runtime_folder: None,
            cores: vec![Location::default()],
        };
        Self::start(settings, identity)
    }

    fn start(settings: &[(&str, &str)], identity: Identity) -> Self {
        static CAPTURE: Once = Once::new();
        CAPTURE.call_once(|| tracing_subscriber::fmt().with_writer(|| Log).init());
        let mut config = Config::default();
        let patient = [
            ("select.transports", "tcp,shm"),
            ("network.peer_timeout", "60s"),
            ("network.handshake_timeout", "60s"),
        ];
        for (key, value) in patient.iter().chain(settings) {
            config.set(key, value).unwrap();
        }
        let id = identity.id;
        let ((install, installed), (report, events)) = (mpsc::channel(), mpsc::channel());
        let install = move |core, path| drop(install.send((core, path)));
        let net = Net::start(&config, identity, install, move |e| drop(report.send(e))).unwrap();
        Self {
            net,
            id,
            installed,
            events,
        }
    }

    pub fn address(&self) -> &str {
        self.net.advertised().unwrap()
    }

    pub fn counters(&self) -> Counters {
        self.net.snapshot().counters
    }

    #[track_caller]
    pub fn event(&self) -> Event {
        let event = self.events.recv_timeout(PATIENCE);
        event.unwrap_or_else(|_| panic!("no event came; the log:\n{}", LOG.lock().unwrap()))
    }

    pub fn is_quiet_for(&self, time: Duration) -> bool {
        self.events.recv_timeout(time).is_err()
    }

    #[track_caller]
    pub fn connected(&self) -> Remote {
        match self.event() {
            Event::Connected(remote) => remote,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn reached(&self) -> ConnectionId {
        match self.event() {
            Event::Reached { connection, .. } => connection,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn told(&self) -> String {
        match self.event() {
            Event::Told { message, .. } => message.parse().unwrap(),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn lost(&self) -> String {
        match self.event() {
            Event::Lost { cause, .. } => cause,
            other => panic!("{other:?}"),
        }
    }

    /// Dials `other` at `address`, and returns the connection as this end and that one know it.
    #[track_caller]
    pub fn connect(&self, other: &Node, address: &str) -> (Remote, Remote) {
        self.net.reach(address);
        let ours = self.connected();
        assert_eq!(self.reached(), ours.connection);
        (ours, other.connected())
    }

    /// Dials in vain, and returns the reason and whether to retry.
    #[track_caller]
    pub fn fail_to_reach(&self, address: &str) -> (String, bool) {
        self.net.reach(address);
        match self.event() {
            Event::Unreachable { reason, retry, .. } => (reason, retry),
            other => panic!("{other:?}"),
        }
    }
}

static LOG: Mutex<String> = Mutex::new(String::new());

struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        *LOG.lock().unwrap() += &String::from_utf8_lossy(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits for a line, from any node of any test, that holds all of `words`.
#[track_caller]
pub fn logged(words: &[&str]) {
    let matches = |line: &str| words.iter().all(|word| line.contains(word));
    eventually(|| LOG.lock().unwrap().lines().any(matches));
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        let log = || LOG.lock().unwrap().clone();
        assert!(Instant::now() < deadline, "the log:\n{}", log());
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// An address at which nothing listens. The socket keeps others from being given its port, while
/// an engine that names the port can still take it.
pub fn unused_address() -> (OwnedFd, String) {
    use rustix::net::{self, AddressFamily, SocketType};
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
    (socket, address.to_string())
}
