//! A thread of the client's that serves a queue where no polling thread can: it drains a ring
//! onto a direct link, or turns an inline engine.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use corelane::abi::idle::Pacer;
use corelane::abi::inline::InlineCore;
use corelane::{
    Client, Completion, Error, ErrorKind, Idle, Lane, Op, Peer, Piece, Result, Serialized,
    ThreadMode,
};
use corelane_drivers::kernel::{Carrier, CommandRing, Failure, QueueMemory, Step};

use super::QueueOptions;

/// A GPU cannot wake a thread, so an idle one sleeps no longer than this.
const NAP: Duration = Duration::from_micros(200);

/// Stops its thread when dropped.
pub(super) struct Tender {
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Tender {
    pub fn turning(core: Arc<dyn InlineCore>) -> Result<Self> {
        Self::start(move || core.turn())
    }

    pub fn draining<M: ThreadMode>(
        client: &Client<M>,
        peer: &Peer,
        options: &QueueOptions,
        memory: &Arc<QueueMemory>,
    ) -> Result<Self> {
        let lane = client.open_lane::<Serialized>()?;
        let peer = lane.peer(peer.address())?;
        lane.run(Op::flush(&peer))?;
        let mut link = DirectLink {
            lane,
            peer,
            options: options.clone(),
            completions: Vec::new(),
            ended: VecDeque::new(),
        };
        let mut ring = CommandRing::new(memory.clone());
        Self::start(move || ring.turn(&mut link) | link.report(&mut ring))
    }

    fn start(mut turn: impl FnMut() -> bool + Send + 'static) -> Result<Self> {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let stops = is_stopping.clone();
        let tend = move || {
            let mut pacer = Pacer::new(Idle::default(), false);
            while !stops.load(Relaxed) {
                if turn() {
                    pacer.reset();
                } else if pacer.should_sleep() {
                    thread::sleep(NAP);
                }
            }
        };
        let thread = thread::Builder::new()
            .name("corelane-queue".into())
            .spawn(tend);
        let failed = |cause| {
            Error::new(
                ErrorKind::System,
                format!("cannot start a queue's thread: {cause}"),
            )
        };
        Ok(Self {
            is_stopping,
            thread: Some(thread.map_err(failed)?),
        })
    }
}

impl Drop for Tender {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct DirectLink {
    lane: Lane<Serialized>,
    peer: Peer,
    options: QueueOptions,
    completions: Vec<Completion>,
    /// Work that has ended, and of which the ring has not heard.
    ended: VecDeque<(Step, Result<(), Failure>)>,
}

impl DirectLink {
    /// Posts what `describe` makes, waiting for room if the lane has none.
    fn post<'a>(
        lane: &Lane<Serialized>,
        ended: &mut VecDeque<(Step, Result<(), Failure>)>,
        step: Step,
        describe: impl Fn() -> Option<Op<'a>>,
    ) {
        while let Some(op) = describe() {
            if lane
                .post(
                    op.context(step.0.into())
                        .stream(corelane::Stream::Unordered),
                )
                .is_ok()
            {
                return;
            }
            ended.extend(lane.wait(NAP).map(outcome));
        }
        ended.push_back((step, Err(Failure::Revoked)));
    }

    fn report(&mut self, ring: &mut CommandRing) -> bool {
        self.lane.poll_burst(&mut self.completions);
        self.ended.extend(self.completions.drain(..).map(outcome));
        let has_news = !self.ended.is_empty();
        for (step, outcome) in self.ended.drain(..) {
            ring.complete(step, outcome);
        }
        if self.peer.loss().is_some() {
            ring.fail(Failure::PeerLost);
        }
        has_news
    }
}

fn outcome(completion: Completion) -> (Step, Result<(), Failure>) {
    let failure = |error: Error| match error.kind() {
        ErrorKind::PeerLost => Failure::PeerLost,
        ErrorKind::TimedOut => Failure::TimedOut,
        ErrorKind::BadKey
        | ErrorKind::InvalidInput
        | ErrorKind::Denied
        | ErrorKind::OutOfBounds
        | ErrorKind::Unsupported => Failure::Revoked,
        _ => Failure::Transport,
    };
    (
        Step(completion.context as u8),
        completion.result.map_err(failure),
    )
}

impl Carrier for DirectLink {
    fn write(&mut self, step: Step, local: u16, remote: u16, pieces: &[Piece]) {
        let local = self.options.locals.get(usize::from(local));
        let key = self.options.remotes.get(usize::from(remote));
        let describe = || Some(Op::write_pages(&self.peer, local?, key?, pieces));
        Self::post(&self.lane, &mut self.ended, step, describe);
    }

    /// On one host, a write completes by landing.
    fn prove_landing(&mut self, step: Step) {
        self.ended.push_back((step, Ok(())));
    }

    fn add(&mut self, step: Step, remote: u16, offset: u64, addend: u64) {
        let key = self.options.remotes.get(usize::from(remote));
        let describe = || Some(Op::fetch_add(&self.peer, key?, offset, addend));
        Self::post(&self.lane, &mut self.ended, step, describe);
    }
}
