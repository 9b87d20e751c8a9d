//! What becomes of transfers when one rail opens, fails or is retired while the others carry on.

#![forbid(unsafe_code)]

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Session;
use super::resume::LOST_ATOMIC;
use crate::protocol::LinkError;
use crate::protocol::frame::RailStep;
use crate::protocol::job::{Job, JobState, runs};
use crate::protocol::rails::{Lost, RailSet};
use crate::transport::Token;

/// The rails that some job may yet post on.
fn needed(jobs: &FxHashMap<Token, Job>) -> RailSet {
    let permits = jobs.values().filter_map(|job| job.permit.as_ref());
    RailSet(permits.fold(0, |rails, permit| rails | permit.rails.0))
}

impl Session {
    pub(super) fn on_rail_step(&mut self, said: RailStep) -> Result<(), LinkError> {
        (self.rails).hear(said, || needed(&self.jobs), &mut self.small)?;
        self.tend_rails().map(drop)
    }

    /// Fails the rails that have stalled and retires idle ones. Returns whether to look again.
    pub fn check_rails(&mut self, period: Duration) -> Result<bool, LinkError> {
        self.post_burst();
        let waits = self.rails.check(period)?;
        Ok((self.rails).retire_idle(|| needed(&self.jobs), &mut self.small) | waits)
    }

    /// Moves the rails' lives on, and their work with them. Returns whether anything changed.
    #[cold]
    pub(super) fn tend_rails(&mut self) -> Result<bool, LinkError> {
        let moved = self.rails.advance_all(&mut self.small);
        if self.rails.take_shrinkage()? {
            let usable = self.rails.usable();
            let is_stranded = |job: &Job| {
                matches!(job.state, JobState::Queued(_))
                    && (job.permit.as_ref()).is_some_and(|it| it.rails.and(usable).is_empty())
            };
            for token in self.tokens(is_stranded) {
                self.dequeue(token);
                if let Some(job) = self.jobs.get_mut(&token) {
                    job.lost.get_or_insert_default();
                }
                self.conclude_posting(token);
            }
        }
        for lost in self.rails.take_lost() {
            self.lose(lost);
        }
        Ok(moved)
    }

    fn lose(&mut self, lost: Lost) {
        let mut part = match lost {
            Lost::Mark(token) => return self.finish_part(token, None),
            Lost::Part(part) if self.bursts.has(&part) => return self.repeat_burst(part.token),
            Lost::Part(part) => part,
        };
        let job = self.jobs.get_mut(&part.token).expect("a part's job exists");
        let Some(copy) = job.copy() else {
            return self.finish_part(part.token, Some(Err(LOST_ATOMIC)));
        };
        let runs: Vec<_> = runs(
            &mut part.start,
            &copy.pieces,
            part.bytes as usize,
            usize::MAX,
        )
        .collect();
        job.lost.get_or_insert_default().extend(runs);
        self.finish_part(part.token, None);
    }

    /// For a job with nothing in flight: posts again what it has lost, and what it has yet to post.
    /// Returns whether there was any such thing.
    #[inline]
    pub(super) fn repeat_lost(&mut self, token: Token) -> bool {
        let job = self.jobs.get_mut(&token).expect("the job was just seen");
        let Some(lost) = job.lost.take().filter(|_| job.failure.is_none()) else {
            return false;
        };
        if let Some(fault) = job.stopped {
            job.fail(fault.not_started());
            return false;
        }
        job.narrow(lost);
        if let Some(permit) = job.permit.take() {
            self.leases.leave(permit.lease, &mut self.small);
        }
        self.place(token, true);
        true
    }
}
