//! A case's clients, driven from one thread, with a check that each operation completes once.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::thread;
use std::time::{Duration, Instant};

use corelane::{
    Buffer, Client, Completion, Error, ErrorKind, Filter, Op, OpId, Options, Peer, WouldBlock,
};

use super::memory::assert_bytes;
use super::{Host, Rig};

/// Polls before the first pause, which lets the engines' threads run on a crowded machine.
const EAGER_POLLS: u32 = 16;

/// Calls `attempt` until it has a result, and fails if `what` has not happened in time.
#[track_caller]
pub(super) fn until<T>(rig: &Rig, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let (began, mut attempts) = (Instant::now(), 0);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        // Longer than an operation's own deadline, whose error says more.
        let is_late = began.elapsed() > rig.patience + Duration::from_secs(1);
        assert!(!is_late, "timed out waiting for {what}");
        attempts += 1;
        if attempts > EAGER_POLLS {
            thread::sleep(Duration::from_micros(20));
        }
    }
}

/// A client, and its account of operations.
pub(super) struct Side {
    client: Client,
    in_flight: RefCell<HashSet<OpId>>,
    completed: RefCell<HashMap<OpId, Completion>>,
}

impl Side {
    #[track_caller]
    pub fn new(host: &Host, options: &Options, name: &str) -> Self {
        let client = host.attach(&options.clone().name(name));
        Self {
            client: client.expect("attaching"),
            in_flight: RefCell::default(),
            completed: RefCell::default(),
        }
    }

    #[track_caller]
    pub fn peer_for(&self, other: &Client) -> Peer {
        self.peer(&other.address()).expect("a client's address")
    }

    pub fn try_start(&self, op: Op<'_>) -> Result<OpId, WouldBlock> {
        self.client.post(op).inspect(|&id| self.expect(id))
    }

    #[track_caller]
    pub fn start(&self, op: Op<'_>) -> OpId {
        self.try_start(op).expect("a post")
    }

    /// Notes an operation that was posted on the client itself.
    pub fn expect(&self, id: OpId) {
        let is_new = self.in_flight.borrow_mut().insert(id);
        assert!(is_new, "{id:?} was given out twice");
    }

    pub fn turn(&self) {
        let mut completions = Vec::new();
        self.poll_burst(&mut completions);
        for completion in completions {
            let was_due = self.in_flight.borrow_mut().remove(&completion.id);
            assert!(was_due, "a second completion, or a stray: {completion:?}");
            let mut completed = self.completed.borrow_mut();
            completed.insert(completion.id, completion);
        }
    }

    pub fn take(&self, id: OpId) -> Option<Completion> {
        self.completed.borrow_mut().remove(&id)
    }

    pub fn is_pending(&self, id: OpId) -> bool {
        self.in_flight.borrow().contains(&id)
    }

    /// Waits for a completion, with no call by any other client.
    #[track_caller]
    pub fn finish_alone(&self, rig: &Rig, id: OpId) -> Completion {
        until(rig, "a completion", || {
            self.turn();
            self.take(id)
        })
    }
}

impl Deref for Side {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// `a` on the near host and `b` on the far one, connected.
pub(super) struct Pair<'r> {
    pub rig: &'r Rig,
    pub options: Options,
    pub a: Side,
    pub b: Side,
    /// `b`, as `a` sees it.
    pub to_b: Peer,
    pub to_a: Peer,
}

impl<'r> Pair<'r> {
    pub fn new(rig: &'r Rig) -> Self {
        Self::with(rig, rig.options())
    }

    pub fn with(rig: &'r Rig, options: Options) -> Self {
        let a = Side::new(&rig.near, &options, "a");
        let b = Side::new(&rig.far, &options, "b");
        let pair = Self {
            to_b: a.peer_for(&b),
            to_a: b.peer_for(&a),
            rig,
            options,
            a,
            b,
        };
        pair.round_trip();
        for (peer, transport) in [&pair.to_b, &pair.to_a].into_iter().zip(rig.transports) {
            let path = (peer.transport(), peer.is_direct());
            assert_eq!(path, (Some(transport), rig.is_direct), "the path");
        }
        pair
    }

    /// Calls `attempt`, and turns both sides, until it has a result.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        until(self.rig, what, || {
            attempt().or_else(|| {
                self.a.turn();
                self.b.turn();
                attempt()
            })
        })
    }

    #[track_caller]
    pub fn finish(&self, side: &Side, id: OpId) -> Completion {
        self.until("a completion", || {
            side.turn();
            side.take(id)
        })
    }

    #[track_caller]
    pub fn succeed(&self, side: &Side, id: OpId) -> Completion {
        let completion = self.finish(side, id);
        assert_eq!(completion.result, Ok(()));
        completion
    }

    #[track_caller]
    pub fn fail(&self, side: &Side, id: OpId, kind: ErrorKind) -> Error {
        expect_error(self.finish(side, id).result, kind)
    }

    /// Has `a` carry out an operation that must succeed.
    #[track_caller]
    pub fn run(&self, op: Op<'_>) -> Completion {
        self.succeed(&self.a, self.a.start(op))
    }

    /// Has `a` post an operation that must fail with no effect.
    #[track_caller]
    pub fn refuse(&self, op: Op<'_>, kind: ErrorKind) {
        let error = self.fail(&self.a, self.a.start(op), kind);
        assert!(!error.outcome_is_unknown(), "{error:?}");
    }

    /// Has `b` receive a message that must have this tag and these bytes.
    #[track_caller]
    pub fn expect_message(&self, filter: Filter<'_>, tag: u64, bytes: &[u8]) {
        let id = self.b.start(Op::recv(filter, Vec::new()));
        expect_received(self.succeed(&self.b, id), tag, bytes);
    }

    /// A message each way. Afterwards each side has seen all that the other sent before.
    #[track_caller]
    pub fn round_trip(&self) {
        const TAG: u64 = 0xec40_0000_0000_0000;
        let (a, b) = (&self.a, &self.b);
        for (sender, peer, receiver) in [(a, &self.to_b, b), (b, &self.to_a, a)] {
            let received = receiver.start(Op::recv(Filter::tag(TAG), Vec::new()));
            self.succeed(sender, sender.start(Op::send(peer, TAG, b"echo")));
            expect_received(self.succeed(receiver, received), TAG, b"echo");
        }
    }

    /// Fails if `a` has sent `b` anything that has not been received.
    #[track_caller]
    pub fn expect_silence(&self) {
        self.round_trip();
        let tag = self.b.try_recv(Filter::any(), |message| message.tag);
        assert_eq!(tag, Ok(None), "a message that should not have come");
    }
}

#[track_caller]
pub(super) fn expect_error<T>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let Err(error) = result else {
        panic!("it succeeded, and should have failed with {kind:?}");
    };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Checks the completion of a receive into a vector.
#[track_caller]
pub(super) fn expect_received(completion: Completion, tag: u64, bytes: &[u8]) {
    assert_eq!(completion.result, Ok(()));
    let found = (completion.tag, completion.len);
    assert_eq!(found, (tag, bytes.len()), "the tag and the length");
    let vec = completion.buffer.and_then(Buffer::into_vec);
    assert_bytes(&vec.expect("the vector comes back"), bytes, "a message");
}

/// `None` for a call that would block; fails for any other error.
#[track_caller]
pub(super) fn unless_blocked<T>(result: Result<T, Error>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        other => Some(other.expect("sending")),
    }
}
