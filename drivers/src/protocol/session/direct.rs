//! Transfers that the NICs carry out: getting keys for both ends, and posting slices on rails.

use std::mem;

use super::Session;
use crate::protocol::frame::{Header, Terms, body_as};
use crate::protocol::job::{Job, Permit, Stage, Way, runs};
use crate::protocol::lease::{LeaseId, Want};
use crate::protocol::rails::RailSet;
use crate::protocol::{self, LinkError, Remote, Stretch};
use crate::transport::{Atomic, Direction, Failure, Fault, Piece, Token, Work};

pub(super) const SLICE_BYTES: usize = 64 << 10;
const SLICE_RUNS: usize = 32;
/// What a work request costs in the schedule beside its bytes.
const REQUEST_OVERHEAD: u64 = 256;
/// A copy is served after this many setbacks, in case it is what makes its queue pairs fail.
const MOST_SETBACKS: u8 = 3;

pub(super) const WRONG_NIC: Failure = Failure {
    fault: Fault::Unsupported,
    started: false,
    detail: "the region's atomics belong to a NIC that this connection cannot use for them",
};

impl Session {
    /// Queues a copy or an atomic for the way that it can take, or sets it aside until that is
    /// known. `nic_atomic` says that the other end has declined to serve it.
    pub(super) fn place(&mut self, token: Token, nic_atomic: bool) {
        let is_running = self.is_running();
        let job = self.jobs.get_mut(&token).expect("the job was just seen");
        if !is_running {
            job.stage = Stage::AwaitsLinks;
            return;
        }
        let (route, served) = (job.transfer.to, job.served_way());
        let (want, local) = match &job.transfer.work {
            _ if self.rails.is_empty() || job.total == 0 => return self.enqueue(token, served),
            Work::Copy(_) if job.setbacks >= MOST_SETBACKS => return self.enqueue(token, served),
            Work::Copy(copy) if copy.local.nic_span().is_some() && !copy.local.is_retired() => {
                let (region, local) = (copy.remote, copy.local.clone());
                let pinning = self.pin(&local, self.rails.all());
                match pinning.keys().map(|keys| keys.rails) {
                    None => return self.set_aside(token, Stage::AwaitsKeys),
                    Some(rails) if rails.is_empty() => return self.enqueue(token, served),
                    Some(rails) => (
                        Want {
                            route,
                            region,
                            rails,
                        },
                        Some(pinning),
                    ),
                }
            }
            Work::Atomic { remote, .. } => {
                let want = Want {
                    route,
                    region: *remote,
                    rails: RailSet::default(),
                };
                if !nic_atomic && !self.leases.has(&want) {
                    return self.enqueue(token, served);
                }
                (want, None)
            }
            _ => return self.enqueue(token, served),
        };
        let (lease, terms) = self.leases.find(want, &mut self.small);
        let Some(terms) = terms else {
            return self.set_aside(token, Stage::AwaitsLease(lease));
        };
        let usable = match local {
            Some(_) => want.rails,
            None => self
                .rails
                .all()
                .iter()
                .filter(|&rail| self.rails.rail(rail).has_atomics())
                .collect(),
        };
        let rails = usable.and(RailSet(terms.rails));
        let job = self.jobs.get_mut(&token).expect("the job was just seen");
        match job.check(&terms) {
            Err(fault) => self.fail(token, fault.not_started()),
            Ok(()) if rails.is_empty() && local.is_some() => self.enqueue(token, served),
            Ok(()) if rails.is_empty() => self.fail(token, WRONG_NIC),
            Ok(()) => {
                job.permit = Some(Permit {
                    lease,
                    terms,
                    rails,
                    local,
                });
                self.leases.enter(lease);
                self.enqueue(token, Way::Rails);
            }
        }
    }

    fn set_aside(&mut self, token: Token, stage: Stage) {
        if let Some(job) = self.jobs.get_mut(&token) {
            job.stage = stage;
            self.waiting.push(token);
        }
    }

    /// Tries again whatever waited for a registration or a lease, if one has come.
    pub(super) fn resume_waiting(&mut self) -> bool {
        let unready = self.unready.len();
        self.unready.retain(|pinning| pinning.keys().is_none());
        if self.unready.len() < unready {
            self.send_grants();
        } else if !self.has_news {
            return false;
        }
        self.has_news = false;
        for token in mem::take(&mut self.waiting) {
            self.place(token, true);
        }
        true
    }

    pub(super) fn on_grant(&mut self, header: &Header, body: &[u8]) -> Result<(), LinkError> {
        let lease = LeaseId(header.id.get());
        if header.code == 0 {
            self.leases.granted(lease, body_as::<Terms>(body)?);
            self.has_news = true;
        } else {
            self.end_lease(lease, Fault::from_code(header.code));
        }
        Ok(())
    }

    pub(super) fn on_recall(&mut self, header: &Header) {
        self.end_lease(LeaseId(header.id.get()), Fault::BadKey);
    }

    /// Fails the transfers that have yet to post under a lease, which goes back after the rest.
    fn end_lease(&mut self, lease: LeaseId, fault: Fault) {
        self.leases.end(lease, &mut self.small);
        let needs_it = |job: &Job| match job.stage {
            Stage::AwaitsLease(awaited) => awaited == lease,
            Stage::Queued(_) => job
                .permit
                .as_ref()
                .is_some_and(|permit| permit.lease == lease),
            _ => false,
        };
        for token in self.tokens(needs_it) {
            self.fail(token, fault.not_started());
        }
    }

    pub(super) fn post_on_rails(&mut self) {
        self.post_marks();
        let mut skipped = 0;
        // With every rail busy nobody is passed over, or the weights would count for nothing.
        while skipped < self.schedules[Way::Rails as usize].contenders()
            && self.rails.has_room()
            && let Some(token) = self.schedules[Way::Rails as usize].next()
        {
            if self.post_on_a_rail(token) {
                skipped = 0;
            } else {
                self.schedules[Way::Rails as usize].skip();
                skipped += 1;
            }
        }
        self.post_marks();
    }

    /// Posts a job's next slice, unless all of its rails are busy.
    fn post_on_a_rail(&mut self, token: Token) -> bool {
        let job = self.jobs.get_mut(&token).expect("a scheduled job exists");
        let permit = job.permit.as_ref().expect("a job on rails has a permit");
        let Some(rail) = self.rails.least_busy(permit.rails) else {
            return false;
        };
        let remote = |offset: u64| Remote {
            address: permit.terms.address.get().wrapping_add(offset),
            rkey: permit.terms.rkeys[rail].get(),
        };
        let room = self.rails.rail(rail).room().min(SLICE_RUNS);
        let mut cost = 0;
        let mut post = |work, run: Piece| {
            // SAFETY: the job holds the local region and its registration, and stays until this
            // request is counted as finished or the rail has been dropped.
            unsafe { self.rails.post(rail, token, run, work) };
            job.unfinished += 1;
            cost += run.len + REQUEST_OVERHEAD;
        };
        let is_last = match &job.transfer.work {
            Work::Copy(copy) => {
                let keys = permit.local.as_ref().and_then(|pinning| pinning.keys());
                let lkey = keys.expect("a copy's permit has keys").lkeys[rail];
                let region = copy
                    .local
                    .nic_span()
                    .expect("registered memory is addressable");
                let writes = copy.direction == Direction::Write;
                for run in
                    runs(&mut job.cursor, &copy.pieces, SLICE_BYTES, room).filter(|run| run.len > 0)
                {
                    let local = region.part(run.local as usize, run.len as usize);
                    let stretch = Stretch {
                        local,
                        lkey,
                        remote: remote(run.remote),
                    };
                    post(
                        if writes {
                            protocol::Work::Write(stretch)
                        } else {
                            protocol::Work::Read(stretch)
                        },
                        run,
                    );
                }
                if writes && copy.notice.is_some() {
                    job.to_mark.insert(rail);
                }
                job.cursor.at_end(&copy.pieces)
            }
            Work::Atomic { offset, atomic, .. } => {
                let at = remote(*offset);
                let work = match *atomic {
                    Atomic::FetchAdd(add) => protocol::Work::FetchAdd { at, add },
                    Atomic::CompareSwap { expected, new } => {
                        protocol::Work::CompareSwap { at, expected, new }
                    }
                };
                post(
                    work,
                    Piece {
                        local: 0,
                        remote: *offset,
                        len: 8,
                    },
                );
                true
            }
            Work::Flush => unreachable!("a flush has no slices"),
        };
        (job.has_sent, job.has_effect) = (true, true);
        self.schedules[Way::Rails as usize].charge(job.transfer.to, cost, is_last);
        if is_last {
            job.stage = Stage::Posted;
            self.conclude_posting(token);
        }
        true
    }

    /// Has the marks of a job whose last slice has been posted follow it.
    pub(super) fn conclude_posting(&mut self, token: Token) {
        let job = self.jobs.get_mut(&token).expect("the job was just seen");
        if !job.to_mark.is_empty() {
            job.unfinished += job.to_mark.0.count_ones();
            job.needs_fence = true;
            self.marking.push_back(token);
        }
        if job.unfinished == 0 {
            self.settle(token);
        }
    }

    fn post_marks(&mut self) {
        // Marks of later jobs must not use up the receives that the oldest needs for its fence.
        while let Some(&token) = self.marking.front() {
            let job = self
                .jobs
                .get_mut(&token)
                .expect("a job stays until its marks finish");
            job.to_mark = job
                .to_mark
                .iter()
                .filter(|&rail| !self.rails.try_mark(rail, token))
                .collect();
            if !job.to_mark.is_empty() {
                break;
            }
            self.marking.pop_front();
        }
    }

    /// Takes the rails' completions. Returns whether there were any.
    pub fn poll_rails(&mut self) -> Result<bool, LinkError> {
        let mut finished = mem::take(&mut self.lists.finished);
        let polled = self.rails.poll(&mut finished);
        let any = !finished.is_empty();
        finished
            .drain(..)
            .for_each(|(token, value)| self.finish_part(token, Some(Ok(value))));
        self.lists.finished = finished;
        polled.map(|()| any)
    }
}
