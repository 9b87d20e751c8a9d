//! The conversation with the engine: attaching, its answers, and its end.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::parking::not_resumed;
use super::{Context, Event, HEARD_AT_ONCE, State};
use crate::abi::VERSION;
use crate::abi::channel::{Channel, Incoming};
use crate::abi::control::{Reply, Request};
use crate::abi::device::GpuWay;
use crate::abi::duplex::{self, Side, Waker};
use crate::abi::fork::NoFork;
use crate::abi::socket::Socket;
use crate::abi::stage::Stage;
use crate::{Error, ErrorKind, Result};

/// The longest wait for an engine that has closed its socket to finish exiting.
const EXIT: Duration = Duration::from_millis(700);

/// The connection to one life of the engine.
pub(super) struct Attachment {
    pub channel: Channel,
    pub token: u64,
    pub is_accepted: bool,
    stage: Stage,
    /// By lane: each wakes its core, which may be waiting for the stage.
    pub wakers: BTreeMap<u32, Waker>,
    /// The engine's process, where it can be seen from here.
    process: Option<OwnedFd>,
    /// When its socket closed. Its NIC queues may outlive that, but not its process.
    closed_at: Option<Instant>,
}

impl Attachment {
    pub fn is_dying(&self) -> bool {
        self.closed_at.is_some()
    }

    fn has_exited(&self) -> bool {
        self.process.as_ref().is_none_or(|process| {
            let mut watched = [PollFd::new(process, PollFlags::IN)];
            rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        })
    }
}

pub(super) fn out_of_descriptors() -> std::io::Error {
    rustix::io::Errno::MFILE.into()
}

impl Context {
    /// Introduces the client, with all that it already has, without waiting for answers.
    pub(super) fn greet(&self, state: &mut State, socket: Socket) -> Result<()> {
        let failed = |cause| Error::system("attach", cause);
        let (stage, stage_fd) = Stage::create().map_err(failed)?;
        let table = self.table.as_fd().try_clone_to_owned().map_err(failed)?;
        let pid = socket.peer_credentials().map_err(failed)?.1;
        let pid = pid
            .filter(|&pid| pid != std::process::id() as i32)
            .and_then(Pid::from_raw);
        let token = state.new_token();
        let channel = Channel::new(socket, &self.poller, token).map_err(failed)?;
        channel.send(&Request::Hello { version: VERSION }, Vec::new());
        channel.send(
            &Request::Attach(self.identity.clone()),
            vec![stage_fd, table],
        );
        // Regions go first, so that a peer that finds a lane also finds its keys working.
        state.regions.present_all(&channel);
        for (&lane, entry) in &state.lanes {
            channel.send(
                &Request::OpenLane { lane, id: entry.id },
                entry.parked_fds(),
            );
            if let is_full @ true = entry.is_full {
                channel.send(&Request::Full { lane, is_full }, Vec::new());
            }
        }
        for contact in state.contacts.values() {
            channel.send(&contact.announcement(), Vec::new());
        }
        state.engine = Some(Attachment {
            channel,
            token,
            is_accepted: false,
            stage,
            wakers: BTreeMap::new(),
            process: pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()),
            closed_at: None,
        });
        Ok(())
    }

    pub(super) fn hear_engine(&self, state: &mut State, token: u64) {
        let mut heard = 0..HEARD_AT_ONCE;
        while heard.next().is_some()
            && let Some(engine) = state
                .engine
                .as_mut()
                .filter(|it| it.token == token && !it.is_dying())
        {
            engine.channel.flush();
            // A message may bring sockets.
            let _guard = NoFork::begin();
            match engine.channel.receive() {
                Incoming::Message(reply, fds) => self.take_reply(state, reply, fds),
                Incoming::Nudge => {}
                Incoming::Nothing => break,
                Incoming::Closed | Incoming::Garbage => {
                    engine.channel.close();
                    engine.closed_at = Some(Instant::now());
                    if let Some(process) = &engine.process {
                        // Without it, the exit is noticed at the next retry.
                        let _ = self.poller.add(process, token);
                    }
                }
            }
        }
        // Whatever was heard: a nudge is dropped when the socket is full of other messages.
        if let Some(engine) = state
            .engine
            .as_ref()
            .filter(|it| it.token == token && !it.is_dying())
        {
            // The engine checks rights itself, and reaches this client's own buffers too.
            let admit = |id, _| {
                let entry = state.regions.ready(id);
                entry.map_ok(|entry| entry.take(GpuWay::Staged, Some(engine)))
            };
            let wake = || engine.wakers.values().for_each(Waker::wake);
            let served = engine.stage.serve_some(admit, wake);
            state
                .regions
                .unfinished
                .extend(served.is_pending().then_some(token));
        }
    }

    fn take_reply(&self, state: &mut State, reply: Reply, fds: Vec<OwnedFd>) {
        let refused = |why| Error::new(ErrorKind::Refused, why);
        match reply {
            Reply::Attached { host, in_flight } => {
                state.in_flight = in_flight as usize;
                (state.host, state.absence) = (host, None);
                state
                    .engine
                    .iter_mut()
                    .for_each(|engine| engine.is_accepted = true);
            }
            Reply::Refused { reason } => {
                let was_accepted = state.engine.as_ref().is_some_and(|it| it.is_accepted);
                state.lose_engine(match was_accepted {
                    true => state.loss(&reason),
                    false => refused(reason),
                });
            }
            Reply::Stopping => {
                let why = "the engine is stopping; attach again when the next one is running";
                state.lose_engine(Error::new(ErrorKind::NoEngine, why));
            }
            Reply::Parked { lane, terms } => state.park(lane, terms, fds),
            Reply::Resumed { lane } => state.unpark(lane),
            Reply::Lane { lane, refusal } => {
                let Some(entry) = state.lanes.get_mut(&lane) else {
                    return;
                };
                entry.give_up(&not_resumed());
                let open = || {
                    let fds = fds.try_into().map_err(|_| out_of_descriptors());
                    fds.and_then(|fds| duplex::open(fds, Side::Near))
                        .map_err(|cause| Error::system("open a lane", cause))
                };
                let rings = refusal.map_or_else(open, |why| Err(refused(why)));
                if let (Ok((outlet, _)), Some(engine)) = (&rings, &mut state.engine) {
                    engine.wakers.insert(lane, outlet.waker());
                }
                entry.verdict = Some(rings.as_ref().map(drop).map_err(Error::clone));
                entry
                    .events
                    .post(
                        rings.map_or_else(Event::EngineLost, |(outlet, inlet)| Event::Engine {
                            outlet,
                            inlet,
                            in_flight: state.in_flight,
                        }),
                    );
            }
            Reply::Joined { lane, side, peer } => self.meet(state, lane, side, peer, fds),
            Reply::Absent {
                lane,
                address,
                reason,
                retry,
            } => {
                if let Some(entry) = state.lanes.get(&lane) {
                    entry.events.post(Event::Absent {
                        address,
                        reason,
                        retry,
                    });
                }
            }
            Reply::Registered { id, refusal } => state.regions.judge(id, refusal.map(refused)),
            Reply::Lent { link, id } => {
                if let Some(contact) = state.contacts.get(&link) {
                    contact.take_loan_by_engine(id, &fds);
                }
            }
            Reply::Released { id } => state.regions.release_by_engine(id),
            Reply::KernelQueue { queue, answer } => state.answer_kernel_line(queue, answer),
            Reply::WhatWaits { lane } => {
                state.tell_engine(&Request::Waits {
                    lane,
                    account: None,
                });
                if let Some(entry) = state.lanes.get(&lane) {
                    entry.events.post(Event::WhatWaits);
                }
            }
            Reply::Stat => {}
        }
    }
}

impl State {
    /// Gives up a dead engine, once its process is gone too.
    pub(super) fn outwait_engine(&mut self) {
        if let Some(engine) = &self.engine
            && engine
                .closed_at
                .is_some_and(|at| engine.has_exited() || at.elapsed() >= EXIT)
        {
            self.lose_engine(self.loss("the engine died"));
        }
    }

    /// The error for an engine that had accepted this client, with what happens next.
    fn loss(&self, why: &str) -> Error {
        let sequel = match self.has_daemon {
            true => "this client attaches again when one is running",
            false => "it was embedded, so only direct links carry on",
        };
        Error::new(ErrorKind::EngineLost, format!("{why}; {sequel}"))
    }

    fn lose_engine(&mut self, cause: Error) {
        if let Some(engine) = self.engine.take() {
            engine.channel.close();
            // An embedded engine is stopped by the application itself.
            if engine.is_accepted && self.has_daemon {
                tracing::warn!("{cause}");
            }
        }
        self.regions.forget_engine();
        self.cut_kernel_lines();
        for entry in self.lanes.values_mut() {
            entry.verdict.get_or_insert(Ok(()));
            if entry.parked.is_none() {
                entry.events.post(Event::EngineLost(cause.clone()));
            } else if cause.kind() == ErrorKind::Refused {
                entry.give_up(&Error::new(ErrorKind::EngineLost, cause.to_string()));
            }
        }
        self.absence = Some(cause);
    }
}
