//! How the two set-up threads of a connection talk: in lockstep, through their network threads.

use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Round;
use crate::net::channel::Letter;
use crate::net::error::Failure;
use crate::net::switchboard::{Command, Mailbox};

/// The network thread's end. Dropping it stops the set-up at its next step.
pub(in crate::net) struct Feed {
    pub letters: Sender<Letter>,
    /// Data sockets that presented a ticket, each with the ticket's number.
    pub sockets: Sender<(usize, TcpStream)>,
}

/// The set-up thread's end.
pub(super) struct Exchange {
    pub round: Round,
    pub mailbox: Mailbox,
    /// How long one step may take.
    pub patience: Duration,
    letters: Receiver<Letter>,
    sockets: Receiver<(usize, TcpStream)>,
}

impl Exchange {
    pub fn new(round: Round, mailbox: Mailbox, patience: Duration) -> (Self, Feed) {
        let (letters, sockets) = (mpsc::channel(), mpsc::channel());
        let exchange = Self {
            round,
            mailbox,
            patience,
            letters: letters.1,
            sockets: sockets.1,
        };
        let feed = Feed {
            letters: letters.0,
            sockets: sockets.0,
        };
        (exchange, feed)
    }

    pub fn send(&self, value: &impl Serialize) {
        let letter = Letter::new(&(self.round.number, value));
        self.mailbox.post(Command::Swap(self.round, letter));
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let (_, value): (u32, T) = self.wait(&self.letters)?.expect()?;
        Ok(value)
    }

    pub fn receive_socket(&self) -> Result<(usize, TcpStream), Failure> {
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
