//! The network thread's loop. It sleeps until a socket, a command or a deadline needs it, and with
//! no connections it has no deadlines.

mod admitting;
mod connected;
mod dialling;
mod opening;
mod reconnecting;
mod relinking;

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::discriminant;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use corelane_drivers::protocol::{NewPath, PathEnd};
use mio::{Events, Poll, Token, Waker};

use super::channel::Letter;
use super::error::Failure;
use super::handshake::{Credentials, Handshake, Progress, Ticket};
use super::ledger::Ledger;
use super::setup::{Built, Round, Workshop};
use super::{ConnectionId, EngineId, Event};
use admitting::Door;
use connected::Connection;
use dialling::Dial;

const MAILBOX: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);
/// Deadlines closer together than this share a sweep, which visits every connection.
const SWEEP_GAP: Duration = Duration::from_millis(20);

/// Work for the network thread.
pub(super) enum Command {
    Reach(String),
    Tell(ConnectionId, Letter),
    StopRepairs,
    Stop,
    /// From a resolver thread.
    Resolved(String, io::Result<Vec<SocketAddr>>),
    /// From a set-up thread: a value for the other engine's.
    Swap(Round, Letter),
    /// From a set-up thread: data sockets will present these.
    Admit(Round, usize, Vec<Ticket>),
    /// From a set-up thread: whichever end hangs up first, this is why.
    Doomed(ConnectionId, Failure),
    /// From a set-up thread that has finished.
    Built(Round, Result<Option<Built>, Failure>),
    /// From a path that has stopped using the links of that round.
    Unlinked(Round, PathEnd),
}

/// Where any thread posts commands. After the network thread has ended they are dropped.
#[derive(Clone)]
pub(super) struct Mailbox {
    commands: mpsc::Sender<Command>,
    waker: Arc<Waker>,
}

impl Mailbox {
    pub fn post(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _ = self.waker.wake();
        }
    }

    /// What a path calls when it stops using the links of `round`.
    fn on_end(&self, round: Round) -> impl FnOnce(PathEnd) + Send + 'static {
        let mailbox = self.clone();
        move |why| mailbox.post(Command::Unlinked(round, why))
    }
}

/// How results leave the network thread.
pub(super) struct Outlets {
    pub install: Box<dyn FnMut(usize, NewPath) + Send>,
    pub report: Box<dyn FnMut(Event) + Send>,
}

/// A socket whose other end has not proved the key yet.
struct Stranger {
    handshake: Handshake,
    at: SocketAddr,
    origin: Origin,
    deadline: Instant,
}

/// Why a socket exists.
#[derive(PartialEq, Eq)]
enum Origin {
    Accepted,
    /// To reach this address, spelt as it was asked for.
    Dial(String),
    /// To take over this connection.
    Redial(ConnectionId),
}

/// When the next sweep is due.
#[derive(Default)]
struct Alarm(Option<Instant>);

impl Alarm {
    /// Asks for a sweep at `deadline`, and returns it.
    fn set(&mut self, deadline: Instant) -> Instant {
        self.0 = Some(self.0.map_or(deadline, |due| due.min(deadline)));
        deadline
    }

    /// Whether `deadline` has passed. If not, there will be a sweep when it has.
    fn passed(&mut self, deadline: Instant, now: Instant) -> bool {
        if deadline > now {
            self.set(deadline.max(now + SWEEP_GAP));
        }
        deadline <= now
    }
}

pub(super) struct Switchboard {
    poll: Poll,
    mailbox: Mailbox,
    commands: mpsc::Receiver<Command>,
    outlets: Outlets,
    ledger: Arc<Ledger>,
    credentials: Credentials,
    workshop: Arc<Workshop>,
    handshake_timeout: Duration,
    alarm: Alarm,
    last_id: usize,
    paths_made: u64,
    door: Door,
    dials: HashMap<String, Dial>,
    strangers: HashMap<ConnectionId, Stranger>,
    connections: HashMap<ConnectionId, Connection>,
    /// The one connection that is kept for each engine.
    kept: HashMap<EngineId, ConnectionId>,
    /// Every spelling known to lead to an open connection.
    addresses: HashMap<String, ConnectionId>,
    /// Connections with messages to send before the thread sleeps.
    unflushed: HashSet<ConnectionId>,
    set_ups: Vec<JoinHandle<()>>,
    is_stopping: bool,
}

impl Switchboard {
    pub fn new(
        credentials: Credentials,
        listener: Option<std::net::TcpListener>,
        workshop: Workshop,
        outlets: Outlets,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (sender, commands) = mpsc::channel();
        Ok(Self {
            mailbox: Mailbox {
                commands: sender,
                waker: Arc::new(Waker::new(poll.registry(), MAILBOX)?),
            },
            door: Door::new(listener, poll.registry())?,
            poll,
            commands,
            outlets,
            ledger: Arc::default(),
            credentials,
            handshake_timeout: workshop.config.network.handshake_timeout,
            workshop: Arc::new(workshop),
            alarm: Alarm::default(),
            last_id: 0,
            paths_made: 0,
            dials: HashMap::new(),
            strangers: HashMap::new(),
            connections: HashMap::new(),
            kept: HashMap::new(),
            addresses: HashMap::new(),
            unflushed: HashSet::new(),
            set_ups: Vec::new(),
            is_stopping: false,
        })
    }

    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    pub fn ledger(&self) -> Arc<Ledger> {
        Arc::clone(&self.ledger)
    }

    pub fn run(mut self) {
        // Few events a round, so that a crowd of handshakes cannot hold up heartbeats.
        let mut events = Events::with_capacity(32);
        while self.obey_commands() {
            let now = Instant::now();
            if self.alarm.0.take_if(|due| *due <= now).is_some() {
                self.sweep(now);
            }
            self.flush_connections();
            let timeout = self.alarm.0.map(|due| due.saturating_duration_since(now));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    panic!("cannot wait for the control connections: {error}")
                }
                _ => events.iter().for_each(|event| self.serve(event.token())),
            }
        }
        self.say_goodbye();
        // Their connections are gone, so they end at their next step.
        for thread in self.set_ups {
            let _ = thread.join();
        }
    }

    /// Returns whether to go on.
    fn obey_commands(&mut self) -> bool {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Reach(address) => self.reach(address),
                Command::Tell(id, letter) => self.tell(id, &letter),
                Command::StopRepairs => self.is_stopping = true,
                Command::Stop => return false,
                Command::Resolved(address, found) => self.resolved(address, found),
                Command::Swap(..) if self.is_stopping => {}
                Command::Swap(round, letter) => self.swap(round, &letter),
                Command::Admit(round, first, tickets) => self.expect_sockets(round, first, tickets),
                Command::Doomed(id, failure) => self.doom(id, failure),
                Command::Built(round, outcome) => self.conclude(round, outcome),
                Command::Unlinked(round, why) => self.unlinked(round, why),
            }
        }
        true
    }

    fn serve(&mut self, token: Token) {
        let id = ConnectionId(token.0);
        if token == LISTENER {
            self.accept();
        } else if let Some(stranger) = self.strangers.remove(&id) {
            self.advance(id, stranger);
        } else {
            self.read(id);
        }
    }

    fn advance(&mut self, id: ConnectionId, stranger: Stranger) {
        let (at, origin) = (stranger.at, stranger.origin);
        let step = discriminant(&stranger.handshake);
        match stranger.handshake.advance(&self.credentials) {
            Ok(Progress::Waiting(handshake)) => {
                if discriminant(&handshake) != step {
                    self.door.note_step(id);
                }
                let stranger = Stranger {
                    handshake,
                    origin,
                    ..stranger
                };
                self.strangers.insert(id, stranger);
                return;
            }
            Ok(Progress::Proved(channel, theirs)) => match origin {
                Origin::Accepted if theirs.resumes => self.accept_redial(*channel, &theirs),
                Origin::Accepted => self.meet(id, *channel, theirs, at, None),
                Origin::Dial(address) => self.meet(id, *channel, theirs, at, Some(address)),
                Origin::Redial(connection) => self.redialled(connection, *channel, &theirs),
            },
            Ok(Progress::Joining(framed, ticket)) => self.admit_socket(framed, ticket, at),
            Err(failure) => match origin {
                Origin::Dial(address) => self.attempt_failed(address, failure),
                Origin::Redial(connection) => self.redial_failed(connection, failure),
                // Health checks connect and leave, and are not worth a line.
                Origin::Accepted if failure.retry => {
                    tracing::debug!("{at} left: {}", failure.reason)
                }
                Origin::Accepted => self.refuse(at, &failure.reason),
            },
        }
        self.door.forget(id);
    }

    fn sweep(&mut self, now: Instant) {
        let late = |alarm: &mut Alarm, stranger: &Stranger| alarm.passed(stranger.deadline, now);
        let expired: Vec<_> = (self.strangers)
            .extract_if(|_, stranger| late(&mut self.alarm, stranger))
            .collect();
        for (id, stranger) in expired {
            self.door.forget(id);
            let limit = corelane_config::format_duration(self.handshake_timeout);
            let reason = format!("no handshake within network.handshake_timeout ({limit})");
            match stranger.origin {
                Origin::Redial(_) => {}
                Origin::Dial(address) => self.attempt_failed(address, Failure::passing(reason)),
                Origin::Accepted => self.refuse(stranger.at, &reason),
            }
        }
        self.sweep_connections(now);
        self.sweep_links(now);
        self.sweep_dials(now);
        self.sweep_door(now);
    }

    fn new_id(&mut self) -> ConnectionId {
        self.last_id += 1;
        ConnectionId(self.last_id)
    }

    fn report(&mut self, event: Event) {
        (self.outlets.report)(event);
    }
}
