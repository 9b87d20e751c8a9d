//! Two cores joined by a path, with the clients that a test needs behind each.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use corelane::abi::segment::Segment;
use corelane::abi::socket::Socket;
use corelane::abi::stage::{Port, Stage};
use corelane_drivers::protocol::{
    Chores, Network, NewPath, PathCounters, PathId, PathStats, RailPlan, Rest, Wires,
};
use corelane_drivers::tcp;
use corelane_drivers::topology::Location;
use corelane_drivers::transport::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fabric::{FakeNic, Pipe, Track};

pub const PATH: PathId = PathId(7);
pub const ROUTE: RouteId = RouteId(0x0100_0005);
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub type Outcome = Result<u64, Failure>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Tcp,
    /// Wires in memory that hold so many bytes.
    Pipes(usize),
    /// Wires in memory, and two rails, on NUMA nodes 0 and 1.
    Rails,
}

/// The odd capacity cuts frames and data at every kind of place.
pub const LINKS: [Link; 3] = [Link::Tcp, Link::Pipes(1021), Link::Rails];

/// Bytes that differ from place to place and from seed to seed, and are never zero.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let cycle: Vec<u8> = (0..4099u64.min(len as u64))
        .map(|at| (((at + 1).wrapping_mul(2 * seed + 0x9e37_79b9_7f4a_7c15)) >> 40) as u8 | 1)
        .collect();
    let mut bytes = cycle.repeat(len.div_ceil(4099));
    bytes.truncate(len);
    bytes
}

pub fn whole(len: usize) -> Vec<Piece> {
    vec![Piece {
        local: 0,
        remote: 0,
        len: len as u64,
    }]
}

/// A region, and its owner's own view of it.
#[derive(Clone)]
pub struct Owned {
    pub region: Arc<Region>,
    segment: Arc<Segment>,
}

impl Owned {
    pub fn bytes(&self) -> ViewMut<'_> {
        self.segment
            .bytes()
            .get(0, self.region.memory.size() as usize)
            .unwrap()
    }

    pub fn contents(&self) -> Vec<u8> {
        self.bytes().view().to_vec()
    }

    pub fn id(&self) -> RegionId {
        self.region.id
    }
}

/// A packet, and the contents of the watched region when it was delivered.
#[derive(Debug, PartialEq)]
pub struct Delivered {
    pub to: RouteId,
    pub kind: u8,
    pub word: u64,
    pub payload: Vec<u8>,
    pub watched: Vec<u8>,
}

#[derive(Default)]
pub struct Clients {
    pub regions: HashMap<RegionId, (Arc<Region>, Rights)>,
    pub delivered: Vec<Delivered>,
    pub outcomes: HashMap<Token, Outcome>,
    pub order: Vec<Token>,
    pub watched: Option<Owned>,
}

impl Host for Clients {
    fn deliver(
        &mut self,
        Packet {
            to,
            kind,
            word,
            payload,
        }: Packet<'_>,
    ) {
        let watched = self
            .watched
            .as_ref()
            .map(Owned::contents)
            .unwrap_or_default();
        self.delivered.push(Delivered {
            to,
            kind,
            word,
            payload: payload.to_vec(),
            watched,
        });
    }

    fn region(&mut self, _: RouteId, id: RegionId) -> Result<(&Arc<Region>, Rights), Fault> {
        self.regions
            .get(&id)
            .map(|(region, rights)| (region, *rights))
            .ok_or(Fault::BadKey)
    }

    fn complete(&mut self, transfer: Transfer, outcome: Outcome) {
        assert!(
            self.outcomes.insert(transfer.token, outcome).is_none(),
            "completed twice"
        );
        self.order.push(transfer.token);
    }
}

pub struct End {
    network: Network,
    pub clients: Clients,
    pub ended: Arc<Mutex<Option<String>>>,
    /// Whether the owner of the staged regions leaves its requests unserved.
    pub is_paused: bool,
    counters: Arc<PathCounters>,
    rest: Rest,
    stage: Stage,
    port: Arc<Port>,
    staged: HashMap<u128, Arc<Segment>>,
    _owner: Socket,
}

impl End {
    fn new(wires: Wires, rails: Vec<RailPlan>) -> Self {
        let ended = Arc::new(Mutex::new(None));
        let report = ended.clone();
        let path = NewPath::new(PATH, wires, rails, move |end| {
            *report.lock().unwrap() = Some(end.to_string());
        });
        let counters = path.counters();
        let mut network = Network::new(Chores::start().unwrap()).unwrap();
        network.install(path);
        let (stage, fd) = Stage::create().unwrap();
        let (ours, owner) = Socket::pair().unwrap();
        Self {
            network,
            clients: Clients::default(),
            ended,
            is_paused: false,
            counters,
            rest: Rest::Busy,
            stage,
            port: Port::open(fd.as_fd(), Arc::new(ours.into())).unwrap(),
            staged: HashMap::new(),
            _owner: owner.into(),
        }
    }

    /// The network of a core that has been woken for a call.
    pub fn network(&mut self) -> &mut Network {
        self.rest = Rest::Busy;
        &mut self.network
    }

    pub fn stats(&self) -> PathStats {
        self.counters.snapshot()
    }

    pub fn region(&mut self, contents: &[u8]) -> Owned {
        self.region_with(contents, false, |_| ())
    }

    pub fn region_with(
        &mut self,
        contents: &[u8],
        staged: bool,
        adjust: impl FnOnce(&mut Region),
    ) -> Owned {
        let (len, id) = (contents.len(), 0xfeed << 100 | self.staged.len() as u128);
        let (segment, fd) = Segment::backed("test", len).unwrap();
        segment.bytes().write(0, contents);
        let memory = match staged {
            true => Memory::foreign(id, len, self.port.clone(), None),
            false => Memory::shared(Segment::map(fd.as_fd(), len).unwrap(), len),
        };
        let mut region = Region::new(RegionId(id), memory, AtomicDomain::Cpu);
        adjust(&mut region);
        let owned = Owned {
            region: Arc::new(region),
            segment: Arc::new(segment),
        };
        self.staged.insert(id, owned.segment.clone());
        self.clients
            .regions
            .insert(owned.id(), (owned.region.clone(), Rights::ALL));
        owned
    }

    pub fn deregister(&mut self, owned: &Owned) {
        self.clients.regions.remove(&owned.id());
        owned.region.retire();
        self.network().recall(owned.id());
    }

    /// One turn of a core that sleeps whenever it may, so that a lost wake-up stops the test.
    pub fn turn(&mut self) -> bool {
        if !self.is_paused {
            self.stage
                .serve(|id| self.staged.get(&id).map(|segment| segment.bytes()));
        }
        let naps = matches!(self.rest, Rest::For(time) if time <= Duration::from_millis(1));
        let mut fds = [PollFd::new(&self.network, PollFlags::IN)];
        if self.rest != Rest::Busy && !naps && poll(&mut fds, Some(&Timespec::default())) == Ok(0) {
            return false;
        }
        let worked = self.network.poll(&mut self.clients) | self.network.flush(&mut self.clients);
        self.rest = if worked {
            Rest::Busy
        } else {
            self.network.rest(&mut self.clients)
        };
        self.rest == Rest::Busy
    }
}

/// `a` starts the transfers, and `b` is their target.
pub struct Pair {
    pub a: End,
    pub b: End,
    /// The small and the bulk wire, if they are in memory.
    pub pipes: Vec<Arc<Pipe>>,
    pub tracks: Vec<Arc<Track>>,
    next_token: u64,
}

fn tcp_wires() -> [Wires; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let [(a0, b0), (a1, b1)] = [0, 1].map(|_| {
        (
            TcpStream::connect(address).unwrap(),
            listener.accept().unwrap().0,
        )
    });
    [[a0, a1], [b0, b1]].map(|streams| tcp::wires(streams, Duration::from_secs(5)).unwrap())
}

impl Pair {
    pub fn new(link: Link) -> Self {
        let (pipes, rails) = match link {
            Link::Tcp => (vec![], 0),
            Link::Pipes(capacity) => (vec![Pipe::new(capacity), Pipe::new(capacity)], 0),
            Link::Rails => (vec![Pipe::new(64 * KIB), Pipe::new(64 * KIB)], 2),
        };
        let [a, b] = match &pipes[..] {
            [small, bulk] => [0, 1].map(|side| Wires {
                small: small.end(side),
                bulk: bulk.end(side),
            }),
            _ => tcp_wires(),
        };
        let track = |rail| Track::new([0, 1].map(|_| FakeNic::new(format!("nic{rail}"))));
        let tracks: Vec<_> = (0..rails).map(track).collect();
        let plans = |side: usize| {
            let plan = |(track, node): (&Arc<Track>, u32)| RailPlan {
                rail: track.end(side),
                nic: track.nics[side].clone(),
                name: format!("nic{node}:1"),
                location: Location::of_numa_node(node),
            };
            tracks.iter().zip(0..).map(plan).collect()
        };
        Self {
            a: End::new(a, plans(0)),
            b: End::new(b, plans(1)),
            pipes,
            tracks,
            next_token: 0,
        }
    }

    /// Returns whether anything happened.
    pub fn turn(&mut self) -> bool {
        let stepped = self.tracks.iter().filter(|track| track.step()).count() > 0;
        stepped | self.a.turn() | self.b.turn()
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "nothing more happens");
            if !self.turn() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    /// Turns until nothing more happens without the test, or another thread.
    pub fn settle(&mut self) {
        while (0..3).filter(|_| self.turn()).count() > 0 {}
    }

    pub fn start_on(&mut self, flow: u32, work: Work) -> Token {
        self.next_token += 1;
        let (token, to) = (Token(self.next_token), RouteId(ROUTE.0 + flow));
        self.a.network().start(
            PATH,
            Transfer {
                token,
                flow: Flow(flow),
                to,
                work,
            },
        );
        token
    }

    pub fn start(&mut self, work: Work) -> Token {
        self.start_on(0, work)
    }

    pub fn cancel(&mut self, token: Token) {
        self.a.network().cancel(PATH, token);
    }

    pub fn is_complete(&self, token: Token) -> bool {
        self.a.clients.outcomes.contains_key(&token)
    }

    #[track_caller]
    pub fn finish(&mut self, token: Token) -> Outcome {
        self.run_until(|pair| pair.is_complete(token));
        self.a.clients.outcomes[&token]
    }

    #[track_caller]
    pub fn run(&mut self, work: Work) -> Outcome {
        let token = self.start(work);
        self.finish(token)
    }

    pub fn send(&mut self, word: u64, payload: &[u8]) {
        let packet = Packet {
            to: ROUTE,
            kind: word as u8,
            word,
            payload: payload.into(),
        };
        self.a.network().send(PATH, packet).unwrap();
    }
}

pub fn copy(direction: Direction, local: &Owned, remote: RegionId, pieces: Vec<Piece>) -> Work {
    Work::Copy(CopyWork {
        direction,
        local: local.region.clone(),
        remote,
        pieces,
        notice: None,
    })
}

pub fn write(local: &Owned, remote: &Owned, len: usize) -> Work {
    copy(Direction::Write, local, remote.id(), whole(len))
}

pub fn read(local: &Owned, remote: &Owned, len: usize) -> Work {
    copy(Direction::Read, local, remote.id(), whole(len))
}

pub fn notifying(mut work: Work, word: u64) -> Work {
    if let Work::Copy(copy) = &mut work {
        copy.notice = Some(Notice {
            kind: 9,
            word,
            payload: b"done".to_vec(),
        });
    }
    work
}

pub fn atomic(remote: &Owned, offset: u64, atomic: Atomic) -> Work {
    Work::Atomic {
        remote: remote.id(),
        offset,
        atomic,
    }
}

/// The cause of a failure, and whether the work may have had an effect.
#[track_caller]
pub fn failure(outcome: Outcome) -> (Fault, bool) {
    let failure = outcome.unwrap_err();
    (failure.fault, failure.started)
}
