//! The connection manager: the network thread's loop, which passes each event to the handshake,
//! dial or connection that it is for. With none of those it has no deadlines.

mod accept;
mod clock;
mod connection;
mod dial;
mod replay;

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{self, Poll::Ready};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use corelane::abi::fork::CloseOnFork;
use corelane_config::format_duration;
use corelane_drivers::protocol::{NewPath, PathEnd, RailFailure};
use mio::net::TcpStream;
use mio::{Events, Poll, Token, Waker};

use super::channel::{Channel, Kind, Message};
use super::error::Failure;
use super::framed::Framed;
use super::handshake::{self, Credentials, Hello, Proved, Ticket};
use super::setup::{Built, Resources, Round};
use super::statistics::Statistics;
use super::{ConnectionId, EngineId, Event};
use accept::Acceptor;
use clock::Clock;
use connection::Connection;
use dial::Dial;

const COMMANDS: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);
const MOST_CONNECTIONS: usize = 1 << 14;
/// The log gets at most this many lines about incoming sockets in each `LOG_WINDOW`.
const MOST_LINES: u32 = 20;
const LOG_WINDOW: Duration = Duration::from_secs(10);

/// Work for the network thread.
pub(super) enum Command {
    Reach(String),
    Tell(ConnectionId, Message),
    StopRepairs,
    Stop,
    /// Accept connections here, and no longer where they were.
    Listen(CloseOnFork<TcpListener>),
    /// The engine's address has changed.
    Publish(String),
    /// From a resolver thread.
    Resolved(String, io::Result<Vec<SocketAddr>>),
    /// From a set-up thread: a value for the other engine's.
    Swap(Round, Message),
    /// From a set-up thread: data sockets will present these, which are numbered from there on.
    Admit(Round, usize, Vec<Ticket>),
    /// From a set-up thread: whichever end hangs up first, this is why.
    Doomed(ConnectionId, Failure),
    /// From a set-up thread that has finished.
    Built(Round, Result<Option<Built>, Failure>),
    /// From a path that has stopped using the links of that round.
    Unlinked(Round, PathEnd),
    /// From a path that carries on without one rail of that round.
    RailFailed(Round, RailFailure),
    /// From the watcher of a NIC.
    PortUp,
}

/// Where any thread posts commands. After the network thread has ended they are dropped.
#[derive(Clone)]
pub(super) struct CommandSender(mpsc::Sender<Command>, Arc<Waker>);

impl CommandSender {
    pub fn post(&self, command: Command) {
        if self.0.send(command).is_ok() {
            let _ = self.1.wake();
        }
    }
}

/// A socket whose other end has not proved the key yet.
struct Handshake {
    future: Pin<Box<dyn Future<Output = Result<Proved, Failure>> + Send>>,
    /// Set when the other end has completed a step.
    has_advanced: Arc<AtomicBool>,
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

/// All of the network thread's state that a connection may use.
struct Context {
    poll: Poll,
    clock: Clock,
    commands: CommandSender,
    install: Box<dyn FnMut(usize, NewPath) + Send>,
    report: Box<dyn FnMut(Event) + Send>,
    credentials: Arc<Credentials>,
    resources: Arc<Resources>,
    statistics: Arc<Statistics>,
    handshakes: HashMap<usize, Handshake>,
    set_ups: Vec<JoinHandle<()>>,
    ids_used: usize,
    /// When the present `LOG_WINDOW` began, and its lines so far.
    log_window: (Instant, u32),
    is_stopping: bool,
}

impl Context {
    /// A number for a socket, a connection or a path.
    fn new_id(&mut self) -> usize {
        self.ids_used += 1;
        self.ids_used
    }

    fn handshake_timeout(&self) -> Duration {
        self.resources.config.network.handshake_timeout
    }

    fn dial(&mut self, at: SocketAddr, origin: Origin) -> io::Result<usize> {
        self.statistics.lock().counters.dials += 1;
        self.greet(CloseOnFork::open(|| TcpStream::connect(at))?, at, origin)
    }

    /// Starts a handshake, and gives its id.
    fn greet(
        &mut self,
        socket: CloseOnFork<TcpStream>,
        at: SocketAddr,
        origin: Origin,
    ) -> io::Result<usize> {
        let (id, ours) = (self.new_id(), Arc::clone(&self.credentials));
        let framed = Framed::new(socket, self.poll.registry(), id)?;
        let has_advanced = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&has_advanced);
        let on_step = move || flag.store(true, Relaxed);
        let handshake = Handshake {
            future: match origin {
                Origin::Accepted => Box::pin(handshake::accept(framed, ours, on_step)),
                _ => Box::pin(handshake::dial(framed, ours)),
            },
            has_advanced,
            at,
            origin,
            deadline: self.clock.after(self.handshake_timeout()),
        };
        self.handshakes.insert(id, handshake);
        Ok(id)
    }

    fn cancel(&mut self, origin: &Origin) {
        self.handshakes.retain(|_, it| it.origin != *origin);
    }

    /// Sends a dialler's `Hello`.
    fn introduce(&self, channel: &mut Channel, id: ConnectionId, resumes: bool) {
        let hello = Hello {
            serial: id.0,
            resumes,
            ..self.credentials.hello()
        };
        // It is far too short to be refused.
        let _ = channel.queue(Kind::Hello, &Message::new(&hello));
    }

    fn refuse(&mut self, who: impl Display, reason: &str) {
        self.warn(format_args!("refused {who}: {reason}"));
        self.statistics.lock().counters.refused += 1;
    }

    /// Logs something that strangers can cause at will.
    fn warn(&mut self, line: impl Display) {
        let (opened, lines) = &mut self.log_window;
        if opened.elapsed() > LOG_WINDOW {
            (*opened, *lines) = (Instant::now(), 0);
        }
        *lines = lines.saturating_add(1);
        if *lines < MOST_LINES {
            tracing::warn!("{line}");
        } else if *lines == MOST_LINES {
            tracing::warn!("{line} (further refusals are only counted for a few seconds)");
        }
    }
}

pub(super) struct ConnectionManager {
    context: Context,
    commands: mpsc::Receiver<Command>,
    acceptor: Acceptor,
    dials: HashMap<String, Dial>,
    /// Each resolver thread holds a clone.
    resolvers: Arc<()>,
    connections: HashMap<ConnectionId, Connection>,
}

impl ConnectionManager {
    pub fn new(
        credentials: Credentials,
        resources: Resources,
        install: impl FnMut(usize, NewPath) + Send + 'static,
        report: impl FnMut(Event) + Send + 'static,
    ) -> io::Result<(Self, CommandSender)> {
        let (poll, (sender, commands)) = (Poll::new()?, mpsc::channel());
        let sender = CommandSender(sender, Arc::new(Waker::new(poll.registry(), COMMANDS)?));
        let commands_of_nics = sender.clone();
        (resources.nics).on_port_up(move || commands_of_nics.post(Command::PortUp));
        let context = Context {
            poll,
            clock: Clock::new(),
            commands: sender.clone(),
            install: Box::new(install),
            report: Box::new(report),
            statistics: Arc::clone(&credentials.statistics),
            credentials: Arc::new(credentials),
            resources: Arc::new(resources),
            handshakes: HashMap::new(),
            set_ups: Vec::new(),
            ids_used: 0,
            log_window: (Instant::now(), 0),
            is_stopping: false,
        };
        let manager = Self {
            context,
            commands,
            acceptor: Acceptor::default(),
            dials: HashMap::new(),
            resolvers: Arc::default(),
            connections: HashMap::new(),
        };
        Ok((manager, sender))
    }

    pub fn run(mut self) {
        // Few events a round, so that a crowd of handshakes cannot hold up heartbeats.
        let mut events = Events::with_capacity(32);
        'running: loop {
            let Context { poll, clock, .. } = &mut self.context;
            match clock.sleep(|timeout| poll.poll(&mut events, timeout)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    panic!("cannot wait for the control connections: {error}")
                }
                _ => {}
            }
            while let Ok(command) = self.commands.try_recv() {
                match command {
                    Command::Stop => break 'running,
                    command => self.obey(command),
                }
            }
            for event in &events {
                match event.token() {
                    LISTENER => self.accept(),
                    Token(id) if self.context.handshakes.contains_key(&id) => self.advance(id),
                    Token(id) => self.drive(ConnectionId(id), Connection::read),
                }
            }
            if self.context.clock.take_sweep() {
                self.sweep();
            }
        }
        self.context.is_stopping = true;
        for (_, connection) in self.connections.drain() {
            let failure = Failure {
                is_stop: true,
                ..Failure::passing("the engine is stopping")
            };
            connection.end(failure, &mut self.context);
        }
        // Their connections are gone, so they end at their next step.
        for thread in self.context.set_ups {
            let _ = thread.join();
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Reach(address) => self.reach(address),
            Command::Tell(id, message) => self.drive(id, |connection, context| {
                context.statistics.lock().counters.control_exchanges += 1;
                connection.send(Kind::Control, message)
            }),
            Command::StopRepairs | Command::Stop => {
                self.context.is_stopping = true;
                (self.connections.values_mut()).for_each(Connection::abandon_round);
            }
            Command::Listen(socket) => {
                if let Err(error) = self.listen(socket) {
                    tracing::warn!("cannot listen at this host's new address: {error}");
                }
            }
            Command::Publish(address) => {
                self.context.statistics.lock().published = Some(address.clone());
                (self.context.report)(Event::Published(address));
            }
            Command::Resolved(address, found) => self.on_resolved(address, found),
            Command::Swap(round, message) if self.is_running(round) => {
                self.drive(round.connection, |it, _| it.send(Kind::SetUp, message));
            }
            Command::Admit(round, first, tickets) => self.expect_sockets(round, first, tickets),
            Command::Doomed(id, failure) => {
                (self.connections.entry(id)).and_modify(|it| it.foresee_end(failure));
            }
            Command::Built(round, built) if self.is_running(round) => self.conclude(round, built),
            Command::Swap(..) | Command::Built(..) => {}
            Command::RailFailed(Round { connection, number }, failure) => {
                self.drive(connection, |it, context| {
                    it.on_rail_failure(number, failure, context)
                });
            }
            Command::PortUp => {
                for id in self.connections.keys().copied().collect::<Vec<_>>() {
                    self.drive(id, Connection::on_port_up);
                }
            }
            Command::Unlinked(Round { connection, number }, why) => {
                self.drive(connection, |it, context| {
                    it.on_unlinked(number, why, context)
                });
            }
        }
    }

    /// Gives a connection an event, sends what that has queued, and ends the connection on failure.
    fn drive(
        &mut self,
        id: ConnectionId,
        event: impl FnOnce(&mut Connection, &mut Context) -> Result<(), Failure>,
    ) {
        let context = &mut self.context;
        if let Some(connection) = self.connections.get_mut(&id)
            && let Err(failure) =
                event(connection, context).and_then(|()| connection.flush(context))
            && let Some(connection) = self.connections.remove(&id)
        {
            context.cancel(&Origin::Redial(id));
            let engine = connection.theirs.engine;
            let failure = connection.end(failure, context);
            self.answer_dials(engine, Some(failure).filter(|it| !it.is_duplicate));
        }
    }

    fn connections_to(
        &self,
        engine: EngineId,
    ) -> impl Iterator<Item = (ConnectionId, &Connection)> {
        let all = self.connections.iter().map(|(&id, it)| (id, it));
        all.filter(move |(_, it)| it.theirs.engine == engine)
    }

    fn is_running(&self, round: Round) -> bool {
        (self.connections.get(&round.connection)).is_some_and(|it| it.feed(round.number).is_some())
    }

    fn conclude(&mut self, round: Round, built: Result<Option<Built>, Failure>) {
        let (id, engine) = (
            round.connection,
            self.connections[&round.connection].theirs.engine,
        );
        // The leader sets up no connection while it holds another.
        let is_stale = |&(other, it): &(_, &Connection)| other != id && it.is_open();
        let stale = self.connections_to(engine).find(is_stale).map(|(id, _)| id);
        if let (Some(old), Ok(_)) = (stale, &built) {
            let reason = "it gave up the connection and made a new one";
            self.drive(old, |_, _| Err(Failure::passing(reason)));
        }
        self.drive(id, |connection, context| {
            connection.conclude(built, context)
        });
        self.answer_dials(engine, None);
    }

    fn advance(&mut self, id: usize) {
        let Some(mut handshake) = self.context.handshakes.remove(&id) else {
            return;
        };
        let no_waker = &mut task::Context::from_waker(task::Waker::noop());
        if let Ready(outcome) = handshake.future.as_mut().poll(no_waker) {
            return self.finish(id, handshake, outcome);
        }
        if handshake.has_advanced.swap(false, Relaxed) {
            self.acceptor.pending.insert(id, self.context.clock.now);
        }
        self.context.handshakes.insert(id, handshake);
    }

    fn finish(&mut self, id: usize, handshake: Handshake, outcome: Result<Proved, Failure>) {
        self.acceptor.pending.remove(&id);
        let (id, at) = (ConnectionId(id), handshake.at);
        match (handshake.origin, outcome) {
            (_, Ok(Proved::Data(framed, ticket))) => self.admit_socket(framed, ticket, at),
            (Origin::Accepted, Ok(Proved::Control(channel, theirs))) if theirs.resumes => {
                self.accept_redial(*channel, &theirs, at);
            }
            (Origin::Accepted, Ok(Proved::Control(channel, theirs))) => {
                self.meet(id, *channel, theirs, (at, Vec::new()));
            }
            // Health checks connect and leave, and are not worth a line.
            (Origin::Accepted, Err(failure)) if failure.io.is_some() => {
                tracing::debug!("{at} left: {}", failure.reason);
            }
            (Origin::Accepted, Err(failure)) => self.context.refuse(at, &failure.reason),
            (Origin::Dial(address), Ok(Proved::Control(channel, theirs))) => {
                self.on_answer(address, id, *channel, theirs, at);
            }
            (Origin::Dial(address), Err(failure)) => self.on_failed_attempt(address, at, failure),
            (Origin::Redial(id), outcome) => self.drive(id, |it, context| match outcome {
                Ok(Proved::Control(mut channel, theirs)) if theirs.engine == it.theirs.engine => {
                    context.cancel(&Origin::Redial(id));
                    context.introduce(&mut channel, id, true);
                    it.resume(*channel, at, context)
                }
                Ok(_) => {
                    let failure = Failure::lasting("another engine has taken its place");
                    it.on_failed_redial(at, failure, context)
                }
                Err(failure) => it.on_failed_redial(at, failure, context),
            }),
        }
    }

    /// Two engines may find themselves with several connections: both dialled at once, or one was
    /// dialled under two names. The leader keeps the first that it sees. The other does not wait to
    /// hear which that is, since set-up goes nowhere without the leader.
    fn meet(
        &mut self,
        id: ConnectionId,
        channel: Channel,
        theirs: Hello,
        way: (SocketAddr, Vec<SocketAddr>),
    ) {
        let engine = theirs.engine;
        let leads = self.context.credentials.engine <= engine;
        let is_duplicate = leads && self.connections_to(engine).next().is_some();
        let is_full = self.connections.len() >= MOST_CONNECTIONS;
        let connection = Connection::new(id, channel, theirs, way, &self.context);
        self.connections.insert(id, connection);
        self.drive(id, |connection, context| {
            if is_duplicate || is_full {
                let reason = Failure::passing("there are too many connections");
                return Err(Failure {
                    is_duplicate,
                    ..reason
                });
            }
            connection.start_round(0, None, context)?;
            connection.watch(context)?;
            connection.on_timer(context)
        });
    }

    fn sweep(&mut self) {
        let Context {
            handshakes, clock, ..
        } = &mut self.context;
        let late: Vec<_> = handshakes
            .extract_if(|_, it| clock.passed(it.deadline))
            .collect();
        for (id, handshake) in late {
            self.finish(id, handshake, Err(self.handshake_expiry()));
        }
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.drive(id, Connection::on_timer);
        }
        self.sweep_dials();
        self.resume_accepting();
    }

    fn handshake_expiry(&self) -> Failure {
        let limit = format_duration(self.context.handshake_timeout());
        Failure::passing(format!(
            "no handshake within network.handshake_timeout ({limit})"
        ))
    }
}
