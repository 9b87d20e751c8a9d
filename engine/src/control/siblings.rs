//! Siblings: this user's other engines on the host. Their clients and ours get direct links.
//!
//! Of two engines, the one with the lower id makes every link, and sends it over its own connection.
//! So two lanes that dial each other at once see their links in the same order.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use corelane::abi::VERSION;
use corelane::abi::address::{Address, LaneName};
use corelane::abi::channel::{Channel, Incoming};
use corelane::abi::control::{Introduction, Reply};
use corelane::abi::duplex::Side;
use corelane::abi::fork::NoFork;
use serde::{Deserialize, Serialize};

use super::Control;
use super::descriptors::{Spare, explain};
use super::folder::Folder;
use super::joining::{Card, direct_link, nobody};
use crate::net::EngineId;
use crate::plane::LaneKey;

/// So many unsent notes mean that a sibling is paused. Dials are repeated, so they can be dropped.
const BUSY: usize = 64;

/// The forms of `Seek` and `Absent` never change, so that releases can name their versions.
#[derive(Serialize, Deserialize)]
enum Note {
    /// `from` and `to` are to be joined, because one of them made `dial`.
    Seek {
        version: u32,
        engine: EngineId,
        from: Card,
        to: LaneName,
        dial: Dial,
    },
    /// Comes with the descriptors of a link for the lane `to`.
    Join { to: Card, peer: Introduction },
    Absent {
        dial: Dial,
        reason: String,
        retry: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
struct Dial {
    by: LaneName,
    address: Address,
}

pub(super) struct Siblings {
    pub folder: Folder,
    channels: HashMap<u64, Channel>,
    /// The token of the connection that this engine made to each sibling.
    outgoing: HashMap<EngineId, u64>,
    spare: Spare,
}

impl Siblings {
    pub fn new(folder: Folder) -> Self {
        Self {
            folder,
            channels: HashMap::new(),
            outgoing: HashMap::new(),
            spare: Spare::new(),
        }
    }
}

impl Control {
    pub(super) fn accept_siblings(&mut self) {
        let token = self.new_token();
        if let Some(siblings) = &mut self.siblings
            && let Some(socket) = siblings.spare.accept(&siblings.folder.listener.socket)
            && let Ok(channel) = Channel::new(socket, &self.poller, token)
        {
            siblings.channels.insert(token, channel);
        }
    }

    /// Says whether the note is on its way.
    fn tell_sibling(&mut self, engine: EngineId, note: &Note, fds: Vec<OwnedFd>) -> bool {
        let token = self.new_token();
        let Some(siblings) = &mut self.siblings else {
            return false;
        };
        if !siblings.outgoing.contains_key(&engine) {
            let channel = siblings
                .folder
                .connect(engine)
                .and_then(|socket| Channel::new(socket, &self.poller, token));
            let Ok(channel) = channel else { return false };
            siblings.channels.insert(token, channel);
            siblings.outgoing.insert(engine, token);
        }
        let channel = &siblings.channels[&siblings.outgoing[&engine]];
        let has_room = channel.backlog() < BUSY;
        if has_room {
            channel.send(note, fds);
        }
        has_room
    }

    /// Passes a dial on to the sibling that has that name, and says whether there is one.
    pub(super) fn seek(&mut self, lane: LaneKey, address: &Address) -> bool {
        let engine = self
            .siblings
            .as_ref()
            .and_then(|siblings| siblings.folder.find(&address.lane));
        let (Some(engine), Some(from)) = (engine, self.card(lane).filter(|_| self.is_own(lane)))
        else {
            return false;
        };
        let dial = Dial {
            by: from.address.lane.clone(),
            address: address.clone(),
        };
        let seek = Note::Seek {
            version: VERSION,
            engine: self.id,
            from,
            to: address.lane.clone(),
            dial,
        };
        self.tell_sibling(engine, &seek, Vec::new())
    }

    /// A direct link is never given to another user.
    fn is_own(&self, lane: LaneKey) -> bool {
        self.clients[&lane.client].user.owns_engine
    }

    pub(super) fn hear_sibling(&mut self, token: u64) {
        while let Some(siblings) = &mut self.siblings
            && let Some(channel) = siblings.channels.get(&token)
        {
            channel.flush();
            // A note may bring sockets, or have some made.
            let _guard = NoFork::begin();
            match channel.receive() {
                Incoming::Message(note, fds) => self.take_note(note, fds),
                Incoming::Nothing => return,
                Incoming::Nudge | Incoming::Closed | Incoming::Garbage => {
                    channel.close();
                    siblings.channels.remove(&token);
                    siblings.outgoing.retain(|_, other| *other != token);
                }
            }
        }
    }

    fn take_note(&mut self, note: Note, fds: Vec<OwnedFd>) {
        match note {
            Note::Seek {
                version: VERSION,
                engine,
                from,
                to,
                dial,
            } => {
                if let Err(reason) = self.answer_seek(engine, from, &to, &dial) {
                    self.refuse_seek(engine, dial, reason, true);
                }
            }
            Note::Seek {
                version,
                engine,
                dial,
                ..
            } => {
                let reason = format!(
                    "the engine of {} has shared-memory version {VERSION}, and this one has \
                     {version}; use releases that agree",
                    dial.address
                );
                self.refuse_seek(engine, dial, reason, false);
            }
            Note::Join { to, peer } => {
                let is_it = |&lane: &LaneKey| {
                    self.is_own(lane) && self.card(lane).is_some_and(|card| card.id == to.id)
                };
                if let Some(LaneKey { client, lane }) =
                    self.find_lane(&to.address.lane).filter(is_it)
                {
                    self.clients[&client].channel.send(
                        &Reply::Joined {
                            lane,
                            side: Side::Far,
                            peer,
                        },
                        fds,
                    );
                }
            }
            Note::Absent {
                dial,
                reason,
                retry,
            } => {
                if let Some(lane) = self.find_lane(&dial.by) {
                    self.report_absence(lane, dial.address, reason, retry);
                }
            }
        }
    }

    fn refuse_seek(&mut self, engine: EngineId, dial: Dial, reason: String, retry: bool) {
        let absent = Note::Absent {
            dial,
            reason,
            retry,
        };
        self.tell_sibling(engine, &absent, Vec::new());
    }

    fn answer_seek(
        &mut self,
        engine: EngineId,
        from: Card,
        to: &LaneName,
        dial: &Dial,
    ) -> Result<(), String> {
        let lane = self.find_lane(to).filter(|&lane| self.is_own(lane));
        let (lane, card) = lane
            .and_then(|lane| Some((lane, self.card(lane)?)))
            .ok_or_else(|| nobody(to, "on this host"))?;
        if self.is_busy(lane) {
            return Err(format!("{to} does not answer; it may be paused"));
        }
        if engine < self.id {
            let seek = Note::Seek {
                version: VERSION,
                engine: self.id,
                from: card,
                to: from.address.lane,
                dial: dial.clone(),
            };
            self.tell_sibling(engine, &seek, Vec::new());
            return Ok(());
        }
        let dialled_by = |name: &LaneName| (dial.by == *name).then(|| dial.address.clone());
        let [near, far] = direct_link().map_err(|cause| explain("open a link", &cause))?;
        let joined = Reply::Joined {
            lane: lane.lane,
            side: Side::Near,
            peer: from.introduction(dialled_by(to), true),
        };
        let join = Note::Join {
            peer: card.introduction(dialled_by(&from.address.lane), true),
            to: from,
        };
        if self.tell_sibling(engine, &join, far) {
            self.clients[&lane.client].channel.send(&joined, near);
        }
        Ok(())
    }
}
