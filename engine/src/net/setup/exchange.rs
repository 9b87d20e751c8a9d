//! How the two set-up threads of a connection talk: in lockstep, through their network threads.

use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use corelane::abi::fork::CloseOnFork;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Round;
use crate::net::channel::Message;
use crate::net::connections::{Command, CommandSender};
use crate::net::error::Failure;

pub(super) type DataSocket = CloseOnFork<TcpStream>;

/// The network thread's end. Dropping it stops the set-up at its next step.
pub(in crate::net) struct Feed {
    pub messages: Sender<Message>,
    /// Data sockets that presented a ticket, each with the ticket's number.
    pub sockets: Sender<(usize, DataSocket)>,
}

/// The set-up thread's end.
pub(super) struct Exchange {
    pub round: Round,
    pub commands: CommandSender,
    /// How long one step may take.
    pub patience: Duration,
    messages: Receiver<Message>,
    sockets: Receiver<(usize, DataSocket)>,
}

impl Exchange {
    pub fn new(round: Round, commands: CommandSender, patience: Duration) -> (Self, Feed) {
        let (messages, sockets) = (mpsc::channel(), mpsc::channel());
        let exchange = Self {
            round,
            commands,
            patience,
            messages: messages.1,
            sockets: sockets.1,
        };
        let feed = Feed {
            messages: messages.0,
            sockets: sockets.0,
        };
        (exchange, feed)
    }

    pub fn send(&self, value: &impl Serialize) {
        let message = Message::new(&(self.round.number, value));
        self.commands.post(Command::Swap(self.round, message));
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let (_, value): (u32, T) = self.wait(&self.messages)?.expect()?;
        Ok(value)
    }

    pub fn receive_socket(&self) -> Result<(usize, DataSocket), Failure> {
        self.wait(&self.sockets)
    }

    /// Gives the other end `ours`, and returns its value for the same step.
    pub fn swap<T: Serialize + DeserializeOwned>(&self, ours: &T) -> Result<T, Failure> {
        self.send(ours);
        self.receive()
    }

    /// Swaps lists of equal length, a message an item, so that the lists may be of any size.
    pub fn swap_each<T: Serialize + DeserializeOwned>(
        &self,
        ours: &[T],
    ) -> Result<Vec<T>, Failure> {
        ours.iter().for_each(|item| self.send(item));
        ours.iter().map(|_| self.receive()).collect()
    }

    /// Waits in steps, so that a pause of this process uses up only one of them.
    fn wait<T>(&self, from: &Receiver<T>) -> Result<T, Failure> {
        const STEPS: u32 = 8;
        for _ in 0..STEPS {
            match from.recv_timeout(self.patience / STEPS) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::passing("the connection has ended"));
                }
            }
        }
        Err(Failure::passing(
            "set-up stalled for network.handshake_timeout",
        ))
    }
}
