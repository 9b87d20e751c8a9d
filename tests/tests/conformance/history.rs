//! What a simulation's clients were promised, and the check of what they got against it.

use std::collections::{HashMap, HashSet, VecDeque};

use corelane::{Error, OpId};

/// One life of one client.
pub type Life = u64;

/// How an operation ended, as far as its effect goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Whole,
    None,
    Unknown,
}

impl Effect {
    pub fn of(result: &Result<(), Error>) -> Self {
        match result {
            Ok(()) => Self::Whole,
            Err(error) if error.outcome_is_unknown() => Self::Unknown,
            Err(_) => Self::None,
        }
    }
}

struct Message {
    from: Life,
    to: Life,
    is_ordered: bool,
    /// `Unknown` until its operation completes.
    effect: Effect,
    is_met: bool,
}

/// Messages and notifications, by their tags, which are all different.
#[derive(Default)]
pub struct History {
    messages: HashMap<u64, Message>,
    /// What each pair has sent that has not been checked off, in order.
    streams: HashMap<(Life, Life), VecDeque<u64>>,
    /// Each receive that met a message since the last audit.
    meetings: Vec<(Life, OpId, u64)>,
    pub dead: HashSet<Life>,
}

impl History {
    pub fn post(&mut self, tag: u64, from: Life, to: Life, is_ordered: bool) {
        let message = Message {
            from,
            to,
            is_ordered,
            effect: Effect::Unknown,
            is_met: false,
        };
        self.messages.insert(tag, message);
        if is_ordered {
            self.streams.entry((from, to)).or_default().push_back(tag);
        }
    }

    pub fn complete(&mut self, tag: u64, effect: Effect) {
        self.messages.get_mut(&tag).expect("it was posted").effect = effect;
    }

    /// Notes that a receive met a message, and returns its sender.
    pub fn meet(&mut self, by: Life, receive: OpId, tag: u64, is_delivered: bool) -> Life {
        let message = self.messages.get_mut(&tag);
        let message = message.unwrap_or_else(|| panic!("message {tag:#x} is made up, or repeated"));
        assert!(!message.is_met, "message {tag:#x} came twice");
        assert_eq!(message.to, by, "message {tag:#x} went astray");
        // One whose receive failed goes to the next receive, behind those that were matched meanwhile.
        message.is_met = is_delivered;
        if !is_delivered {
            message.is_ordered = false;
            self.streams
                .entry((message.from, by))
                .or_default()
                .retain(|&other| other != tag);
        }
        if message.is_ordered {
            self.meetings.push((by, receive, tag));
        }
        message.from
    }

    /// A message that was sent between two live clients, and has not come.
    pub fn owed(&self) -> Option<u64> {
        let is_owed = |it: &Message| {
            it.effect == Effect::Whole
                && !it.is_met
                && !self.dead.contains(&it.from)
                && !self.dead.contains(&it.to)
        };
        self.messages
            .iter()
            .find(|(_, it)| is_owed(it))
            .map(|(&tag, _)| tag)
    }

    /// For when no operation is in flight: checks order, gaps and deliveries of failed sends.
    pub fn audit(&mut self) {
        self.meetings.sort_unstable();
        for (by, _, tag) in self
            .meetings
            .drain(..)
            .filter(|it| !self.dead.contains(&it.0))
        {
            let stream = self
                .streams
                .entry((self.messages[&tag].from, by))
                .or_default();
            let position = stream.iter().position(|&it| it == tag);
            let position = position.unwrap_or_else(|| panic!("message {tag:#x} was overtaken"));
            for skipped in stream.drain(..=position).take(position) {
                let effect = self
                    .messages
                    .remove(&skipped)
                    .expect("it was posted")
                    .effect;
                assert_ne!(
                    effect,
                    Effect::Whole,
                    "message {tag:#x} came before {skipped:#x}"
                );
            }
        }
        self.messages.retain(|tag, it| {
            let is_sound = !(it.is_met && it.effect == Effect::None);
            assert!(
                is_sound,
                "message {tag:#x} failed with no effect, and was delivered"
            );
            !it.is_met && !self.dead.contains(&it.to)
        });
        self.streams
            .retain(|(_, to), stream| !self.dead.contains(to) && !stream.is_empty());
    }
}

/// The fetch-adds of 1 on one word.
#[derive(Default)]
pub struct Tally {
    pub posted: u64,
    without_effect: u64,
    seen: HashSet<u64>,
}

impl Tally {
    pub fn complete(&mut self, effect: Effect, value: u64) {
        match effect {
            Effect::Whole => assert!(self.seen.insert(value), "two atomics saw {value}"),
            Effect::None => self.without_effect += 1,
            Effect::Unknown => {}
        }
    }

    pub fn audit(&self, word: u64) {
        let possible = self.seen.len() as u64..=self.posted - self.without_effect;
        assert!(
            possible.contains(&word),
            "{possible:?} atomics added {word}"
        );
    }
}
