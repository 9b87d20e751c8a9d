//! The sender's side of messages: queued sends, and the offer, fragments and confirmation of a
//! large one.

#![forbid(unsafe_code)]

use zerocopy::IntoBytes;

use super::SendPath;
use super::pending::{Kind, Pending, Stage, Token};
use super::worker::Worker;
use crate::abi::record::{self, MAX_EAGER, Offer};
use crate::abi::ring::Class;
use crate::{Error, ErrorKind};

/// Fragments sent in one turn, so that a peer that keeps up cannot keep the turn from ending.
const FRAGMENTS_A_TURN: usize = 16;

impl Worker {
    /// Sends what there is room for, and says whether there was any.
    pub fn send_waiting(&mut self, index: usize) -> bool {
        let link = self.link(index);
        if link.replies.is_empty() && link.sends.is_empty() && link.streams.is_empty() {
            return false;
        }
        let peer = link.peer.clone();
        let way = peer.way().expect("a live link has a way");
        self.send_replies(index, way)
            | self.send_messages(index, way)
            | self.send_streams(index, way)
    }

    /// Queues a control packet.
    pub fn reply(&mut self, index: usize, kind: u8, word: u64, token: Token) {
        let link = self.link(index);
        if link.is_live() {
            link.replies.push_back((kind, word, token));
            self.send_waiting(index);
            self.make_busy(index);
        }
    }

    fn send_replies(&mut self, index: usize, way: &SendPath) -> bool {
        let is_shared = self.is_shared;
        let replies = &mut self.link(index).replies;
        let before = replies.len();
        while let Some(&(kind, word, token)) = replies.front()
            && way.send(
                is_shared,
                Class::Control,
                kind,
                word,
                (&token.to_le_bytes()).into(),
            )
        {
            replies.pop_front();
        }
        replies.len() < before
    }

    fn send_messages(&mut self, index: usize, way: &SendPath) -> bool {
        let (is_shared, is_trusted) = (self.is_shared, self.link(index).is_trusted);
        let mut moved = false;
        while let Some(&token) = self.link(index).sends.front() {
            let pending = self.table.get(token);
            let len = pending.message_len();
            let is_whole = len <= MAX_EAGER;
            let is_sent = if is_whole {
                let message = match pending.message(0, len, &mut self.scratch) {
                    Ok(message) => message,
                    Err(error) => {
                        self.stop(token, error);
                        continue;
                    }
                };
                way.send(
                    is_shared,
                    Class::Message,
                    record::MESSAGE,
                    pending.tag,
                    message,
                )
            } else {
                let source = pending.buffer.as_ref().and_then(|buffer| buffer.region());
                let source =
                    source.filter(|(region, _)| is_trusted && region.is_live_in(&self.context));
                let (region, offset) =
                    source.map_or((0, 0), |(region, at)| (region.offer_id(), at as u64));
                let offer = Offer {
                    token: token.into(),
                    len: (len as u64).into(),
                    region: region.into(),
                    offset: offset.into(),
                };
                way.send(
                    is_shared,
                    Class::Message,
                    record::OFFER,
                    pending.tag,
                    offer.as_bytes().into(),
                )
            };
            if !is_sent {
                break;
            }
            if is_whole {
                self.complete(token, Ok(()));
            } else {
                pending.stage = Stage::Offered;
                pending.peer.iter().for_each(|peer| peer.unbar());
            }
            self.link(index).sends.pop_front();
            moved = true;
        }
        moved
    }

    fn send_streams(&mut self, index: usize, way: &SendPath) -> bool {
        let mut sent = 0;
        while let Some(&token) = self.link(index).streams.front()
            && sent < FRAGMENTS_A_TURN
        {
            let pending = self.table.get(token);
            let (total, done) = (pending.message_len(), pending.done);
            let (kind, to, len, end) = match pending.stage {
                Stage::Streaming(to) => {
                    let len = (total - done).min(MAX_EAGER);
                    (record::FRAGMENT, to, len, done + len)
                }
                Stage::Confirming(to) => (record::CONFIRM, to, 0, total),
                stage => unreachable!("a send that is {stage:?} is not streaming"),
            };
            let part = match pending.message(done, len, &mut self.scratch) {
                Ok(part) => part,
                Err(error) => {
                    self.stop(token, error);
                    continue;
                }
            };
            if !way.send(self.is_shared, Class::Control, kind, to, part) {
                break;
            }
            sent += 1;
            if end == total {
                self.link(index).streams.pop_front();
                self.complete(token, Ok(()));
            } else {
                pending.done = end;
            }
        }
        sent > 0
    }

    fn large_send(&mut self, index: usize, token: Token) -> Option<&mut Pending> {
        let peer = &self.links[index].as_ref()?.peer;
        let pending = self.table.find(token)?;
        (pending.kind == Kind::Send && pending.stage != Stage::Waiting && pending.is_for(peer))
            .then_some(pending)
    }

    /// Takes the receiver's answer to an offer: it asks for fragments, or has read the message.
    pub fn take_answer(&mut self, index: usize, token: Token, answer: Stage) {
        let Some(pending) = self
            .large_send(index, token)
            .filter(|it| it.stage == Stage::Offered)
        else {
            return self.reply(index, record::WITHDRAW, token, 0);
        };
        pending.stage = answer;
        match answer {
            Stage::Confirming(_) => self.link(index).streams.push_front(token),
            _ => self.link(index).streams.push_back(token),
        }
        self.make_busy(index);
    }

    pub fn take_decline(&mut self, index: usize, token: Token) {
        if self.large_send(index, token).is_some() {
            self.link(index).streams.retain(|&other| other != token);
            let why = "the receive that met this message failed or was cancelled";
            self.complete(token, Err(Error::new(ErrorKind::Cancelled, why)));
        }
    }
}
