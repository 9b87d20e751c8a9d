//! A link's queues of one-sided work, which is carried out here on a direct link, and submitted to
//! the core on a route.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::link::{Life, Link};
use super::pending::{Kind, Stage, Token};
use super::worker::Worker;
use crate::Result;

pub(super) type Queue = fn(&mut Link) -> &mut VecDeque<Token>;

impl Worker {
    /// Starts the waiting transfers that can start, and says whether there were any.
    pub fn start_transfers(&mut self, index: usize) -> bool {
        self.start_queue(index, |link| &mut link.pulls)
            | self.start_queue(index, |link| &mut link.transfers)
    }

    fn start_queue(&mut self, index: usize, queue: Queue) -> bool {
        if matches!(self.link(index).life, Life::Direct(_)) {
            return self.advance_direct(index, queue);
        }
        let mut moved = false;
        while let Some(&token) = queue(self.link(index)).front()
            && self.may_start(index, token)
            && self.hand_over(index, token)
        {
            queue(self.link(index)).pop_front();
            moved = true;
        }
        moved
    }

    /// Whether the work at the head of a queue has nothing to wait for. Only a flush can have.
    pub fn may_start(&mut self, index: usize, token: Token) -> bool {
        if self.table.get(token).kind != Kind::Flush {
            return true;
        }
        let link = self.link(index);
        // Tokens rise in the order of the posts.
        link.with_core == 0
            && (link.is_established() || link.peer.way().is_some_and(|it| it.ring().is_unused()))
            && link.offered.front().is_none_or(|&send| send > token)
            && link.sends.iter().all(|&send| send > token)
    }

    /// Follows the end of work that the lane carried out itself, and has taken out of its queue.
    pub fn end_direct(&mut self, index: usize, token: Token, outcome: Result<u64>) {
        let pending = self.table.get(token);
        match outcome {
            _ if pending.kind == Kind::Recv => self.end_pull(token, index, outcome.map(drop)),
            Ok(_)
                if pending
                    .payload
                    .as_ref()
                    .is_some_and(|payload| payload.has_notice) =>
            {
                pending.stage = Stage::Notifying;
                self.link(index).sends.push_back(token);
                self.send_waiting(index);
            }
            Ok(value) => self.complete_with(token, Ok(()), value),
            Err(error) => self.complete(token, Err(error)),
        }
    }
}
