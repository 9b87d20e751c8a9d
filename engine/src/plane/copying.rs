//! One-sided work between two clients of this engine. Small work is done at once. The rest is cut
//! into slices, and the lanes take turns by weight.

#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::task::{Poll, ready};

use corelane::abi::access::Terms;
use corelane::abi::stage::pack;
use corelane_drivers::transport::{
    AtomicDomain, CopyWork, Cursor, Direction, Failure, Fault, Host, Piece, Region, RegionId,
    Rights, Ticket, Transfer, Work,
};

use super::ClientId;
use super::switch::Switch;

/// A copy of at most so many bytes waits for no other.
const SMALL: u64 = 4 << 10;
/// The most pieces in one slice.
pub(super) const RUNS: usize = 128;

/// Room for a slice's pieces, and for them again as they lie in a bounce buffer.
pub(super) type Runs = [[Piece; RUNS]; 2];

pub(super) struct Job {
    pub transfer: Transfer,
    remote: Arc<Region>,
    /// Stays before the slice in hand until that is done, so that it can be cut again.
    cursor: Cursor,
    ticket: Ticket,
    /// Holds a slice between two regions of which the engine can address neither.
    bounce: Vec<u8>,
    is_bounced: bool,
    has_started: bool,
    stop: Option<Fault>,
}

enum Step {
    /// So many bytes have moved, and more remain.
    Moved(u64),
    Done {
        bytes: u64,
        value: u64,
    },
}

fn opposite(direction: Direction) -> Direction {
    match direction {
        Direction::Read => Direction::Write,
        Direction::Write => Direction::Read,
    }
}

fn swap_sides(runs: &mut [Piece]) {
    runs.iter_mut()
        .for_each(|run| mem::swap(&mut run.local, &mut run.remote));
}

impl Job {
    fn step(&mut self, slice: u64, [runs, in_remote]: &mut Runs) -> Poll<Result<Step, Fault>> {
        if let Some(fault) = self.stop {
            // The lane must not get its buffer back while its own service thread may write it.
            return if self.may_write_local() {
                Poll::Pending
            } else {
                Poll::Ready(Err(fault))
            };
        }
        self.has_started = true;
        let copy = match &self.transfer.work {
            Work::Copy(copy) => copy,
            Work::Atomic { offset, atomic, .. } => {
                let progress = self
                    .remote
                    .memory
                    .atomic(&mut self.ticket, *offset, *atomic);
                return progress.map_ok(|value| Step::Done { bytes: 0, value });
            }
            Work::Flush => unreachable!("a local flush has nothing to wait for"),
        };
        let mut cursor = self.cursor;
        let runs = cursor.take_many(&copy.pieces, slice, runs);
        let bytes = runs.iter().map(|run| run.len).sum();
        let (local, remote, ticket) = (&copy.local.memory, &self.remote.memory, &mut self.ticket);
        if let Some(buffer) = local.bytes() {
            ready!(remote.copy(ticket, copy.direction, buffer, runs))?;
        } else if let Some(buffer) = remote.bytes() {
            swap_sides(runs);
            ready!(local.copy(ticket, opposite(copy.direction), buffer, runs))?;
        } else {
            pack(runs, |index, half| in_remote[index] = half);
            swap_sides(runs);
            let mut ends = [(local, &*runs), (remote, &in_remote[..runs.len()])];
            if copy.direction == Direction::Read {
                ends.reverse();
            }
            let [(source, from), (sink, into)] = ends;
            self.bounce.resize(self.bounce.len().max(bytes as usize), 0);
            if !self.is_bounced {
                ready!(source.copy(
                    ticket,
                    Direction::Read,
                    self.bounce.as_mut_slice().into(),
                    from
                ))?;
                self.is_bounced = true;
            }
            ready!(sink.copy(
                ticket,
                Direction::Write,
                self.bounce.as_mut_slice().into(),
                into
            ))?;
            self.is_bounced = false;
        }
        self.cursor = cursor;
        Poll::Ready(Ok(if cursor.at_end(&copy.pieces) {
            Step::Done { bytes, value: 0 }
        } else {
            Step::Moved(bytes)
        }))
    }

    fn may_write_local(&self) -> bool {
        let Work::Copy(CopyWork {
            direction: Direction::Read,
            local,
            ..
        }) = &self.transfer.work
        else {
            return false;
        };
        let is_writing = local.memory.bytes().is_none()
            && (self.is_bounced || self.remote.memory.bytes().is_some());
        is_writing && self.ticket.is_with_owner()
    }
}

/// Checks work against the region that it names, and says whether it is small.
fn check(work: &Work, remote: &Region, rights: Rights) -> Result<bool, Failure> {
    let terms = Terms {
        len: remote.memory.size(),
        rights,
        has_cpu_atomics: remote.domain == AtomicDomain::Cpu,
    };
    match work {
        Work::Copy(copy) => {
            terms.allow_copy(copy.direction, &copy.pieces)?;
            let bytes = || copy.pieces.iter().map(|piece| piece.len).sum::<u64>();
            Ok(copy.pieces.len() <= RUNS && bytes() <= SMALL)
        }
        Work::Atomic { offset, .. } => terms.allow_atomic(*offset).map(|()| true),
        Work::Flush => Ok(true),
    }
}

impl Switch {
    pub fn start_local(&mut self, index: usize, owner: ClientId, transfer: Transfer) {
        let (Work::Copy(CopyWork { remote, .. }) | Work::Atomic { remote, .. }) = &transfer.work
        else {
            return self.complete(transfer, Ok(0));
        };
        let found = self
            .regions
            .of_client(&self.shared.directory, owner, *remote)
            .map_err(Fault::not_started);
        let checked = found.and_then(|(region, rights)| {
            Ok((check(&transfer.work, region, *rights)?, Arc::clone(region)))
        });
        let (is_small, remote) = match checked {
            Ok(checked) => checked,
            Err(failure) => return self.complete(transfer, Err(failure)),
        };
        let job = Job {
            transfer,
            remote,
            cursor: Cursor::default(),
            ticket: Ticket::default(),
            bounce: Vec::new(),
            is_bounced: false,
            has_started: false,
            stop: None,
        };
        let unfinished = if is_small {
            self.work_on(job).0
        } else {
            Some(job)
        };
        if let Some(job) = unfinished {
            if self.lane(index).jobs.is_empty() {
                self.copying.push_back(index);
            }
            self.lane(index).jobs.push_back(job);
        }
    }

    /// Takes one step of a job. Gives the job back unless it has ended, and says whether it moved.
    fn work_on(&mut self, mut job: Job) -> (Option<Job>, bool) {
        let is_foreign = |region: &Region| region.memory.bytes().is_none();
        if let Work::Copy(copy) = &job.transfer.work
            && job.bounce.capacity() == 0
            && is_foreign(&copy.local)
            && is_foreign(&job.remote)
        {
            job.bounce = self.spare_bounces.pop().unwrap_or_default();
        }
        let copied = &self.shared.cores[self.index].counters.bytes_copied;
        let outcome = match job.step(self.shared.slice, &mut self.runs) {
            Poll::Pending => return (Some(job), false),
            Poll::Ready(Ok(Step::Moved(bytes))) => {
                copied.add(bytes);
                return (Some(job), true);
            }
            Poll::Ready(Ok(Step::Done { bytes, value })) => {
                copied.add(bytes);
                Ok(value)
            }
            Poll::Ready(Err(fault)) if job.has_started => Err(fault.outcome_unknown()),
            Poll::Ready(Err(fault)) => Err(fault.not_started()),
        };
        if job.bounce.capacity() > 0 {
            self.spare_bounces.push(job.bounce);
        }
        if let (
            Ok(_),
            Work::Copy(CopyWork {
                notice: Some(notice),
                ..
            }),
        ) = (&outcome, &job.transfer.work)
        {
            self.arrive(
                job.transfer.to,
                notice.kind,
                notice.word,
                (&notice.payload).into(),
            );
        }
        self.complete(job.transfer, outcome);
        (None, true)
    }

    /// Copies one slice, for the lane whose turn it is, and says whether anything moved.
    #[inline]
    pub fn copy_a_slice(&mut self) -> bool {
        !self.copying.is_empty() && (0..self.copying.len()).any(|_| self.serve_next_lane())
    }

    fn serve_next_lane(&mut self) -> bool {
        let Some(index) = self.copying.pop_front() else {
            return false;
        };
        let mut moved = false;
        // A job that waits for a paused owner goes to the back, so that it delays no other.
        for _ in 0..self.lane(index).jobs.len().min(16) {
            let Some(job) = self.lane(index).jobs.pop_front() else {
                break;
            };
            let unfinished;
            (unfinished, moved) = self.work_on(job);
            match unfinished {
                Some(job) if moved => self.lane(index).jobs.push_front(job),
                Some(job) => self.lane(index).jobs.push_back(job),
                None => {}
            }
            if moved {
                break;
            }
        }
        let lane = self.lane(index);
        lane.served = if moved {
            (lane.served + 1) % lane.weight
        } else {
            0
        };
        match (lane.jobs.is_empty(), lane.served) {
            (true, _) => lane.served = 0,
            (false, 0) => self.copying.push_back(index),
            (false, _) => self.copying.push_front(index),
        }
        moved
    }

    /// Has those of a lane's jobs that pass `test` fail, ahead of the others.
    pub fn stop_jobs(&mut self, index: usize, fault: Fault, test: impl Fn(&Job) -> bool) {
        let jobs = &mut self.lane(index).jobs;
        for position in 0..jobs.len() {
            if test(&jobs[position])
                && let Some(mut job) = jobs.remove(position)
            {
                job.stop.get_or_insert(fault);
                jobs.push_front(job);
            }
        }
    }

    pub fn stop_jobs_on(&mut self, retired: RegionId, fault: Fault) {
        for index in self.copying.clone() {
            self.stop_jobs(index, fault, |job| {
                job.remote.id == retired && job.remote.is_retired()
            });
        }
    }
}
