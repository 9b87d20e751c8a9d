//! A simulation's inline engines and clients, the work that they post, and the check of each
//! completion. One thread turns them all.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};
use std::time::Duration;

use corelane::{
    Buffer, Client, Completion, ErrorKind, Filter, Op, OpId, Options, Peer, Piece, Region,
};
use corelane_engine::Engine;
use corelane_engine::conformance::pattern;

use crate::engines::config;
use crate::history::{Effect, History, Life, Tally};

/// Each client's engine. The first two engines are siblings, and the third is another host's.
pub const HOMES: [usize; 4] = [0, 0, 1, 2];
const BOARD: usize = 1 << 20;
/// What a board holds where nothing has been written, and where a buffer has been given back.
const BLANK: usize = 0;

/// A region, with a counter in its first word. The rest is handed out in slots.
pub struct Board {
    region: Region,
    used: Cell<usize>,
    tally: RefCell<Tally>,
    /// Whether an operation with an unknown outcome may still write to it.
    is_tainted: Cell<bool>,
}

/// One operation's own bytes of a board, which may have been dropped.
#[derive(Clone)]
struct Slot {
    board: Weak<Board>,
    offset: usize,
    len: usize,
}

impl Board {
    fn new(client: &Client, is_foreign: bool) -> Rc<Self> {
        let region = if is_foreign {
            client.register(vec![0; BOARD])
        } else {
            client.alloc(BOARD)
        };
        Rc::new(Self {
            region: region.unwrap(),
            used: 8.into(),
            tally: RefCell::default(),
            is_tainted: false.into(),
        })
    }

    fn slot(self: &Rc<Self>, len: usize, seed: usize) -> Option<Slot> {
        let offset = Some(self.used.get()).filter(|used| used + len <= BOARD)?;
        self.used.set(offset + len);
        let slot = Slot {
            board: Rc::downgrade(self),
            offset,
            len,
        };
        slot.fill(seed);
        Some(slot)
    }
}

impl Slot {
    fn fill(&self, seed: usize) {
        if let Some(board) = self.board.upgrade() {
            board
                .region
                .bytes()
                .write(self.offset, pattern(seed, self.len));
        }
    }

    #[track_caller]
    fn expect(&self, seed: usize, complaint: &str) {
        if let Some(board) = self.board.upgrade() {
            let bytes = board.region.bytes().view().get(self.offset, self.len);
            assert!(
                bytes.unwrap().to_vec() == pattern(seed, self.len),
                "{complaint}"
            );
        }
    }
}

enum Work {
    Send(u64),
    Receive,
    Copy {
        tag: u64,
        notifies: bool,
        is_read: bool,
        local: Slot,
        remote: Slot,
    },
    Add(Weak<Board>),
    Flush,
}

struct Posted {
    work: Work,
    to: Option<Life>,
    /// The failure that the client has asked for.
    stop: Option<ErrorKind>,
}

struct Member {
    life: Life,
    address: String,
    /// What peers use, and what the client's own operations do.
    open: Rc<Board>,
    own: Rc<Board>,
    peers: HashMap<Life, Peer>,
    posted: BTreeMap<OpId, Posted>,
    client: Client,
}

pub struct World {
    members: Vec<Member>,
    engines: Vec<Engine>,
    transport: &'static str,
    history: History,
    numbers_used: u64,
    /// The data that each notification speaks of, and the slots that must stay blank.
    notified: HashMap<u64, Slot>,
    blank: Vec<Slot>,
    pub outcomes: BTreeMap<String, u64>,
}

/// A tag holds a number that is never used again, and the length of its message.
fn message(tag: u64) -> &'static [u8] {
    pattern((tag >> 32) as usize, tag as u32 as usize)
}

impl World {
    pub fn new(transport: &'static str) -> Self {
        let mut world = Self {
            members: Vec::new(),
            engines: Vec::new(),
            transport,
            history: History::default(),
            numbers_used: 0,
            notified: HashMap::new(),
            blank: Vec::new(),
            outcomes: BTreeMap::new(),
        };
        world.engines = (0..3).map(|home| world.start(home)).collect();
        world.members = (0..HOMES.len()).map(|who| world.attach(who)).collect();
        world
    }

    fn start(&self, home: usize) -> Engine {
        let transports = format!("{}{}", self.transport, if home < 2 { ",shm" } else { "" });
        let settings = [
            ("network.listen", "127.0.0.1:0"),
            ("select.transports", &transports),
            ("engine.drain", "0s"),
            ("network.peer_timeout", "20s"),
            ("network.link_timeout", "1s"),
        ];
        Engine::inline(&config(&settings)).unwrap()
    }

    fn number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }

    fn attach(&mut self, who: usize) -> Member {
        let life = self.number();
        let options = Options::new()
            .name(format!("life-{life}"))
            .direct(who != 0)
            .timeout(Duration::MAX);
        let client = self.engines[HOMES[who]].attach(&options).unwrap();
        Member {
            life,
            address: client.address(),
            open: self.board(&client, life),
            own: self.board(&client, life / 2),
            peers: HashMap::new(),
            posted: BTreeMap::new(),
            client,
        }
    }

    /// A NIC's lease on foreign memory would have a detaching client wait for engines that only this
    /// thread turns.
    fn board(&self, client: &Client, choice: u64) -> Rc<Board> {
        Board::new(client, self.transport == "tcp" && choice % 2 == 1)
    }

    /// Has a client leave with its work in flight, and another take its place.
    pub fn replace_client(&mut self, who: usize) {
        let successor = self.attach(who);
        let gone = std::mem::replace(&mut self.members[who], successor);
        self.history.dead.insert(gone.life);
        self.members
            .iter()
            .for_each(|it| it.open.is_tainted.set(true));
    }

    /// Stops an engine under its clients, and starts another.
    pub fn replace_engine(&mut self, home: usize) {
        self.engines[home] = self.start(home);
        (0..HOMES.len())
            .filter(|&who| HOMES[who] == home)
            .for_each(|who| self.replace_client(who));
    }

    /// Drops the region that peers use, whatever they have in flight on it.
    pub fn replace_region(&mut self, who: usize) {
        let (choice, member) = (self.number(), &self.members[who]);
        self.members[who].open = self.board(&member.client, choice);
    }

    fn peer(&mut self, who: usize, to: usize) -> Peer {
        let (life, address) = (self.members[to].life, self.members[to].address.clone());
        let Member { peers, client, .. } = &mut self.members[who];
        peers
            .entry(life)
            .or_insert_with(|| client.peer(&address).unwrap())
            .clone()
    }

    fn post(&mut self, who: usize, to: Option<usize>, op: Op<'_>, work: Work) -> OpId {
        let to = to.map(|to| self.members[to].life);
        let member = &mut self.members[who];
        let id = member
            .client
            .post(op)
            .expect("a run stays within the lane's depth");
        let earlier = member.posted.insert(
            id,
            Posted {
                work,
                to,
                stop: None,
            },
        );
        assert!(earlier.is_none(), "an id was given out twice");
        id
    }

    pub fn send(&mut self, who: usize, to: usize, len: usize, from_region: bool, is_hasty: bool) {
        let (tag, peer) = (self.number() << 32 | len as u64, self.peer(who, to));
        let own = &self.members[who].own;
        let op = match from_region
            .then(|| own.slot(len, (tag >> 32) as usize))
            .flatten()
        {
            Some(slot) => Op::send_buffer(&peer, tag, own.region.slice(slot.offset, len)),
            None => Op::send(&peer, tag, message(tag)),
        };
        self.history
            .post(tag, self.members[who].life, self.members[to].life, true);
        let op = if is_hasty {
            op.timeout(Duration::ZERO)
        } else {
            op
        };
        let id = self.post(who, Some(to), op, Work::Send(tag));
        self.members[who].posted.get_mut(&id).unwrap().stop =
            is_hasty.then_some(ErrorKind::TimedOut);
    }

    pub fn receive(&mut self, who: usize) {
        self.post(
            who,
            None,
            Op::recv(Filter::any(), Vec::new()),
            Work::Receive,
        );
    }

    pub fn copy(&mut self, who: usize, to: usize, len: usize, is_read: bool, notifies: bool) {
        let (number, peer) = (self.number(), self.peer(who, to));
        let (own, open) = (self.members[who].own.clone(), self.members[to].open.clone());
        let (here, there) = if is_read {
            (BLANK, number as usize)
        } else {
            (number as usize, BLANK)
        };
        let (Some(local), Some(remote)) = (own.slot(len, here), open.slot(len, there)) else {
            return;
        };
        let part = |from: usize, to: usize| Piece {
            local: (local.offset + from) as u64,
            remote: (remote.offset + from) as u64,
            len: (to - from) as u64,
        };
        let (pieces, key, tag) = (
            [part(len / 3, len), part(0, len / 3)],
            open.region.key(),
            number << 32 | 5,
        );
        let copy = if is_read {
            Op::read_pages
        } else {
            Op::write_pages
        };
        let mut op = copy(&peer, &own.region, &key, &pieces);
        if notifies {
            op = op.notify(tag, message(tag));
            self.history
                .post(tag, self.members[who].life, self.members[to].life, false);
            self.notified.insert(tag, remote.clone());
        }
        self.post(
            who,
            Some(to),
            op,
            Work::Copy {
                tag,
                notifies,
                is_read,
                local,
                remote,
            },
        );
    }

    pub fn add(&mut self, who: usize, to: usize) {
        let (peer, open) = (self.peer(who, to), self.members[to].open.clone());
        open.tally.borrow_mut().posted += 1;
        let key = open.region.key();
        self.post(
            who,
            Some(to),
            Op::fetch_add(&peer, &key, 0, 1),
            Work::Add(Rc::downgrade(&open)),
        );
    }

    pub fn flush(&mut self, who: usize, to: usize) {
        let peer = self.peer(who, to);
        self.post(who, Some(to), Op::flush(&peer), Work::Flush);
    }

    /// Cancels one of the client's last few operations.
    pub fn cancel(&mut self, who: usize, from_last: usize) {
        let member = &mut self.members[who];
        if let Some((&id, posted)) = member
            .posted
            .iter_mut()
            .filter(|it| it.1.stop.is_none())
            .nth_back(from_last)
        {
            posted.stop = Some(ErrorKind::Cancelled);
            member.client.cancel(id);
        }
    }

    /// Turns a client and its engine, and says whether anything completed.
    pub fn turn(&mut self, who: usize) -> bool {
        let mut completions = Vec::new();
        self.members[who].client.poll_burst(&mut completions);
        completions
            .into_iter()
            .map(|it| self.judge(who, it))
            .count()
            > 0
    }

    fn judge(&mut self, who: usize, completion: Completion) {
        let posted = self.members[who].posted.remove(&completion.id);
        let Posted { work, mut to, stop } = posted.expect("an operation completed twice");
        let effect = Effect::of(&completion.result);
        let mut excuses: Vec<_> = stop.into_iter().collect();
        match work {
            Work::Send(tag) => self.history.complete(tag, effect),
            Work::Receive if completion.peer.is_some() => {
                let (life, tag) = (self.members[who].life, completion.tag);
                to = Some(
                    self.history
                        .meet(life, completion.id, tag, effect == Effect::Whole),
                );
                let bytes = completion.buffer.and_then(Buffer::into_vec).unwrap();
                assert!(
                    effect != Effect::Whole || bytes == message(tag),
                    "message {tag:#x} is damaged"
                );
                if let Some(slot) = self.notified.remove(&tag) {
                    slot.expect((tag >> 32) as usize, "a notification overtook its data");
                }
                excuses.extend(
                    (completion.len > corelane::MAX_IN_PLACE).then_some(ErrorKind::Cancelled),
                );
            }
            Work::Copy {
                tag,
                notifies,
                is_read,
                local,
                remote,
            } => {
                let target = if is_read { &local } else { &remote };
                match effect {
                    Effect::Whole => {
                        target.expect((tag >> 32) as usize, "a copy's bytes are wrong")
                    }
                    Effect::None => self.blank.push(target.clone()),
                    Effect::Unknown => remote
                        .board
                        .upgrade()
                        .iter()
                        .for_each(|it| it.is_tainted.set(true)),
                }
                if notifies {
                    self.history.complete(tag, effect);
                }
                if is_read && effect != Effect::None {
                    local.fill(BLANK);
                    self.blank.push(local);
                }
                excuses.extend((remote.board.strong_count() == 0).then_some(ErrorKind::BadKey));
            }
            Work::Add(board) => {
                match board.upgrade() {
                    Some(board) => board.tally.borrow_mut().complete(effect, completion.value),
                    None => excuses.push(ErrorKind::BadKey),
                }
                // An atomic is never replayed, so a broken link may leave its outcome unknown.
                excuses.extend((effect == Effect::Unknown).then_some(ErrorKind::Transport));
            }
            // A send that it waited for may have been stopped.
            Work::Flush => excuses.extend([ErrorKind::Cancelled, ErrorKind::TimedOut]),
            Work::Receive => {}
        }
        if to.is_some_and(|to| self.history.dead.contains(&to)) {
            excuses.extend([ErrorKind::PeerLost, ErrorKind::Unreachable]);
        }
        if let Err(error) = &completion.result {
            assert!(
                excuses.contains(&error.kind()),
                "no fault explains {error:?}"
            );
        }
        let outcome = completion
            .result
            .map_or_else(|it| format!("{:?}", it.kind()), |()| "Ok".into());
        *self.outcomes.entry(outcome).or_default() += 1;
    }

    /// Takes a step towards rest, and names something that is still awaited.
    pub fn unfinished(&mut self) -> Option<String> {
        let mut awaited = self.history.owed().map(|tag| format!("message {tag:#x}"));
        for who in 0..HOMES.len() {
            let Member {
                posted,
                peers,
                client,
                ..
            } = &mut self.members[who];
            let mut receives = 0;
            for (&id, posted) in posted {
                let Some(to) = posted.to else {
                    receives += 1;
                    continue;
                };
                // A peer that left before it was reached is one that has not appeared yet.
                if self.history.dead.contains(&to)
                    && peers[&to].transport().is_none()
                    && posted.stop.is_none()
                {
                    posted.stop = Some(ErrorKind::Cancelled);
                    client.cancel(id);
                }
                awaited
                    .get_or_insert_with(|| format!("{id:?} of client {who} for {:?}", peers[&to]));
            }
            (receives..2).for_each(|_| self.receive(who));
        }
        awaited
    }

    /// Cancels the receives that are left, and says whether all have ended.
    pub fn stop_receiving(&mut self) -> bool {
        for who in 0..HOMES.len() {
            (0..self.members[who].posted.len()).for_each(|_| self.cancel(who, 0));
        }
        self.members.iter().all(|it| it.posted.is_empty())
    }

    /// For when nothing is in flight: checks the history, and makes room for the next run.
    pub fn audit(&mut self) {
        self.history.audit();
        for slot in self.blank.drain(..) {
            slot.expect(
                BLANK,
                "memory changed after a completion, or for work that had no effect",
            );
        }
        for who in 0..HOMES.len() {
            let Member {
                open, own, peers, ..
            } = &mut self.members[who];
            let word = open.region.word(0).unwrap();
            open.tally
                .borrow()
                .audit(word.load(std::sync::atomic::Ordering::Acquire));
            peers.retain(|life, _| !self.history.dead.contains(life));
            [&open, &own].iter().for_each(|board| board.used.set(8));
            if open.is_tainted.get() {
                self.replace_region(who);
            }
        }
        self.notified.clear();
    }
}
