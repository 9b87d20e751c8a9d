//! Multi-receive buffers: each takes untagged messages, one after another, until it is nearly full.
//!
//! The library has one receive posted for each buffer that is open, so whatever it delivers has a place.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use corelane::{Filter, Op};

use super::client::Arrival;
use super::jobs::{Job, State, context_of};
use super::messages::Receive;
use super::packet::{Envelope, UNTAGGED};
use super::{Endpoint, QUEUE_SIZE, Receipt};
use crate::abi::{Context, fi};
use crate::cq::Trouble;
use crate::failure::{AGAIN, Errno, Failure, INVALID, Result};
use crate::memory::Memory;

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Open,
    Full,
    Cancelled,
}

struct Pool {
    id: u64,
    receipt: Receipt,
    memory: Memory,
    used: usize,
    /// How many of its messages have not been reported.
    landing: usize,
    life: Life,
}

#[derive(Default)]
pub(super) struct Pools {
    /// In the order of their posts.
    all: Vec<Pool>,
    /// How many receives the library has for them.
    pub posted: usize,
}

impl Pools {
    fn open(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.all.iter_mut().filter(|pool| pool.life == Life::Open)
    }
}

impl Endpoint {
    pub(super) fn add_pool(&self, Receive { receipt, into, .. }: Receive) -> Result {
        into.part(0, 0).ok_or(INVALID)?;
        self.state.write(|state| {
            if state.pools.all.len() >= QUEUE_SIZE {
                return Err(AGAIN);
            }
            state.number += 1;
            let (id, life) = (state.number, Life::Open);
            state.pools.all.push(Pool {
                id,
                receipt,
                memory: into,
                used: 0,
                landing: 0,
                life,
            });
            self.post_backlog(state);
            Ok(())
        })
    }

    /// Says whether the library had room.
    pub(super) fn post_pooled(&self, state: &mut State) -> bool {
        for _ in state.pools.posted..state.pools.open().count() {
            let op = Op::recv(Filter::tag(UNTAGGED), state.spare());
            let Ok(id) = self.client.post(op, context_of(state.next_index(), 0)) else {
                return false;
            };
            state.add(Job::Pooled(id));
            state.pools.posted += 1;
        }
        true
    }

    pub(super) fn deliver_to_pool(&self, state: &mut State, arrival: &Arrival) {
        let pool = state
            .pools
            .open()
            .next()
            .expect("each receive has an open buffer");
        let room = pool.memory.len() - pool.used;
        let len = Envelope::read(&arrival.bytes).map_or(0, |it| it.len.min(room));
        let into = pool
            .memory
            .part(pool.used, len)
            .expect("a vector was refused");
        let mut receipt = pool.receipt;
        receipt.entry.buf = into.address();
        (pool.used, pool.landing) = (pool.used + len, pool.landing + 1);
        if room - len < self.least_multi_receive.load(Relaxed).max(1) {
            pool.life = Life::Full;
        }
        let pool = Some(pool.id);
        self.deliver(
            state,
            Receive {
                receipt,
                into,
                pool,
            },
            arrival,
        );
    }

    /// Reports a message, and with the last one that the buffer is the application's again.
    pub(super) fn report_in_pool(
        &self,
        state: &mut State,
        id: u64,
        mut receipt: Receipt,
        trouble: Option<Box<Trouble>>,
    ) {
        let pool = state.pools.all.iter_mut().find(|pool| pool.id == id);
        let pool = pool.expect("a buffer stays until its messages have landed");
        pool.landing -= 1;
        if (pool.life, pool.landing) == (Life::Full, 0) {
            receipt.entry.flags |= fi::MULTI_RECV;
            receipt.is_wanted = true;
        }
        self.report(receipt, trouble);
        self.release_pools(state);
    }

    fn release_pools(&self, state: &mut State) {
        let has_ended = |pool: &mut Pool| pool.life != Life::Open && pool.landing == 0;
        for mut pool in state.pools.all.extract_if(.., has_ended) {
            if pool.life == Life::Cancelled {
                pool.receipt.entry.flags |= fi::MULTI_RECV;
                let cancelled = Failure::expected(libc::ECANCELED, "the operation was cancelled");
                self.report(pool.receipt, Some(cancelled.into()));
            }
        }
    }

    pub(super) fn cancel_pool(&self, state: &mut State, context: Context) -> Result {
        loop {
            self.advance(state);
            let has_spare = state.pools.posted < state.pools.open().count();
            let found = state
                .pools
                .open()
                .find(|pool| pool.receipt.entry.op_context == context);
            let pool = found.ok_or(Errno(libc::ENOENT))?;
            // One receive has to go with the buffer. If each has met a message, those come first.
            let stop = |job: &Job| matches!(job, Job::Pooled(id) if self.client.cancel(*id));
            if has_spare || state.jobs.iter().any(stop) {
                pool.life = Life::Cancelled;
                self.release_pools(state);
                return Ok(());
            }
        }
    }
}
