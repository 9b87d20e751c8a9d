//! Asks the other end's core to carry out slices and atomics, and takes its answers.

use std::collections::hash_map::Entry;
use std::mem;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::direct::WRONG_NIC;
use super::{Keeper, Landing, Purpose, Session};
use crate::protocol::frame::{
    Answer, AtomicTail, COMPARE_SWAP, Extent, FETCH_ADD, Header, Kind, Request, USE_NIC, violation,
};
use crate::protocol::inbox::Next;
use crate::protocol::job::{Class, Job, JobState, served_runs};
use crate::protocol::staging::{Access, Buffer};
use crate::protocol::{LinkError, Span};
use crate::transport::{
    Atomic, Cursor, Direction, Failure, Fault, Piece, RouteId, Token, ViewMut, Work,
};

/// What a bulk slice costs beside its bytes, so that a window holds a bounded number of slices.
const SLICE_OVERHEAD: u64 = 4 << 10;

/// A part of a transfer that the other end serves. Its job cannot complete while it exists,
/// unless it is abandoned.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Slice {
    pub token: Token,
    route: RouteId,
    class: Class,
    /// Where in the pieces it starts.
    start: Cursor,
    len: usize,
    /// Whether success comes as `Data`, not as an `Answer`.
    pub reads: bool,
    /// Whether only its place in the window is left of it.
    pub is_abandoned: bool,
}

impl Slice {
    /// Its runs, given its transfer's pieces.
    pub fn runs(mut self, pieces: &[Piece]) -> Vec<Piece> {
        served_runs(&mut self.start, pieces).collect()
    }

    fn cost(&self) -> u64 {
        match self.class {
            Class::Small => 1,
            _ => self.len as u64 + SLICE_OVERHEAD,
        }
    }
}

/// A run's bytes in the local region.
fn local_part<'a>(region: ViewMut<'a>, run: Piece) -> ViewMut<'a> {
    region
        .get(run.local as usize, run.len as usize)
        .expect("the core checks local pieces")
}

/// The start of a slice's request. A copy's extents are left in `extents`.
fn describe(job: &Job, slice: &Slice, tag: u32, extents: &mut Vec<Extent>) -> Request {
    let extent = |run: Piece| Extent {
        offset: run.remote.into(),
        len: (run.len as u32).into(),
    };
    extents.clear();
    let region = match &job.transfer.work {
        Work::Copy(copy) => {
            extents.extend(served_runs(&mut { slice.start }, &copy.pieces).map(extent));
            copy.remote
        }
        Work::Atomic { remote, .. } => *remote,
        Work::Flush => unreachable!("a flush has no slices"),
    };
    Request {
        tag: tag.into(),
        route: slice.route.0.into(),
        region: region.0.into(),
        transfer: job.serial.into(),
        reach: job.reach.into(),
    }
}

impl Session {
    pub(super) fn post_requests(&mut self) {
        while let Some(token) = self.schedules[Class::Small as usize].next() {
            self.post_slice(token, Class::Small);
        }
        // A short backlog leaves the order to the schedule, not to whoever came first.
        while self.bulk.has_room()
            && let Some(token) = self.schedules[Class::Bulk as usize].next()
        {
            self.post_slice(token, Class::Bulk);
        }
    }

    fn post_slice(&mut self, token: Token, class: Class) {
        let job = self.jobs.get_mut(&token).expect("a scheduled job exists");
        let route = job.transfer.to;
        let mut slice = Slice {
            token,
            route,
            class,
            start: job.cursor,
            len: 0,
            reads: false,
            is_abandoned: false,
        };
        let (mut is_last, mut staged) = (true, None);
        if let Work::Copy(copy) = &job.transfer.work {
            slice.reads = copy.direction == Direction::Read;
            slice.len = served_runs(&mut job.cursor, &copy.pieces)
                .map(|run| run.len as usize)
                .sum();
            is_last = job.cursor.at_end(&copy.pieces);
            if !slice.reads && copy.local.memory.bytes().is_none() {
                let mut cursor = slice.start;
                let ranges = served_runs(&mut cursor, &copy.pieces).map(|run| (run.local, run.len));
                staged = Some((copy.local.clone(), self.spares.take(ranges)));
            }
        }
        job.unfinished += 1;
        job.has_sent |= staged.is_none();
        if is_last {
            job.state = JobState::Posted;
        }
        self.schedules[class as usize].charge(route, slice.cost(), is_last);
        if class == Class::Bulk {
            self.bulk_window.post(slice.cost(), Instant::now);
        }
        match staged {
            Some((region, buffer)) => {
                self.staging.push(
                    region,
                    Access::Copy(Direction::Read, buffer),
                    Purpose::Send(slice),
                );
            }
            None => self.send_request(slice),
        }
    }

    /// Gives a slice the tag that its answer will bear.
    fn tag(&mut self, slice: Slice) -> u32 {
        loop {
            self.next_tag = self.next_tag.wrapping_add(1);
            if let Entry::Vacant(entry) = self.slices.entry(self.next_tag) {
                entry.insert(slice);
                return self.next_tag;
            }
        }
    }

    fn send_request(&mut self, slice: Slice) {
        let tag = self.tag(slice);
        let job = self
            .jobs
            .get_mut(&slice.token)
            .expect("a slice's job exists");
        let request = describe(job, &slice, tag, &mut self.lists.extents);
        let (request, extents) = (request.as_bytes(), self.lists.extents.as_bytes());
        let copy = match &job.transfer.work {
            Work::Copy(copy) => copy,
            Work::Atomic { offset, atomic, .. } => {
                let (operation, operands) = match *atomic {
                    Atomic::FetchAdd(add) => (FETCH_ADD, [add, 0]),
                    Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, [expected, new]),
                };
                let tail = AtomicTail {
                    offset: (*offset).into(),
                    operation,
                    operands: operands.map(Into::into),
                };
                (self.small).push_numbered(Kind::Atomic, request, tail.as_bytes().into());
                return;
            }
            Work::Flush => unreachable!("a flush has no slices"),
        };
        let Some(region) = copy.local.memory.bytes().filter(|_| !slice.reads) else {
            return self.small.push(Kind::Read.into(), request, extents);
        };
        let header = Kind::Write.with_data(slice.len);
        let mut cursor = slice.start;
        let data = served_runs(&mut cursor, &copy.pieces).map(|run| local_part(region, run));
        if slice.class == Class::Small {
            self.small.push(header, request, extents);
            data.for_each(|part| self.small.push_data(part.view()));
        } else {
            self.lists.spans.clear();
            data.for_each(|part| Span::from(part).append_to(&mut self.lists.spans));
            self.bulk.push(header, request, extents);
            job.unfinished += 1;
            // SAFETY: the job holds the region, and stays until this loan is counted as finished
            // or the wires are gone.
            unsafe { self.bulk.lend(&self.lists.spans, Keeper::Job(slice.token)) }
        }
    }

    /// Sends a write's slice whose bytes have been copied out of the local region.
    pub(super) fn send_staged(&mut self, slice: Slice, buffer: Buffer) {
        let tag = self.tag(slice);
        let job = self
            .jobs
            .get_mut(&slice.token)
            .expect("a slice's job exists");
        job.has_sent = true;
        let mut extents = mem::take(&mut self.lists.extents);
        let request = describe(job, &slice, tag, &mut extents);
        let (header, body) = (
            Kind::Write.with_data(slice.len),
            [request.as_bytes(), extents.as_bytes()],
        );
        self.send_buffer(slice.class == Class::Bulk, header, body, buffer);
        self.lists.extents = extents;
    }

    /// Sends a frame with a buffer's bytes as its data.
    pub(super) fn send_buffer(
        &mut self,
        on_bulk: bool,
        header: Header,
        [head, tail]: [&[u8]; 2],
        mut buffer: Buffer,
    ) {
        if on_bulk {
            self.bulk.push(header, head, tail);
            let data = buffer.span();
            // SAFETY: the keeper is the buffer, whose bytes do not move with it.
            unsafe { self.bulk.lend(&[data], Keeper::Buffer(buffer)) }
        } else {
            self.small.push(header, head, tail);
            self.small.push_data(buffer.bytes().into());
            self.spares.put(buffer);
        }
    }

    fn answered(&mut self, tag: u32) -> Result<Slice, LinkError> {
        self.slices
            .remove(&tag)
            .ok_or_else(|| violation("an answer has no request"))
    }

    pub(super) fn on_data(
        &mut self,
        tag: u32,
        len: usize,
        into: &mut Vec<Span>,
    ) -> Result<Next<Landing>, LinkError> {
        let slice = self.answered(tag)?;
        if !slice.reads || len != slice.len {
            return Err(violation("data does not match its request"));
        }
        if slice.is_abandoned {
            self.refund(slice);
            return Ok(Next::Data(len, Landing::Discarded));
        }
        let job = self
            .jobs
            .get_mut(&slice.token)
            .expect("a slice's job exists");
        job.has_effect = true;
        let copy = job.copy().expect("only copies read");
        let mut cursor = slice.start;
        let runs = served_runs(&mut cursor, &copy.pieces);
        let landing = match copy.local.memory.bytes() {
            Some(region) => {
                runs.for_each(|run| Span::from(local_part(region, run)).append_to(into));
                Landing::Read(slice)
            }
            None => {
                let mut buffer = self.spares.take(runs.map(|run| (run.local, run.len)));
                buffer.span().append_to(into);
                Landing::Staged(copy.local.clone(), buffer, Purpose::Keep(slice))
            }
        };
        Ok(Next::Data(slice.len, landing))
    }

    pub(super) fn on_answer(&mut self, answer: Answer) -> Result<(), LinkError> {
        let slice = self.answered(answer.tag.get())?;
        if slice.is_abandoned {
            self.refund(slice);
            return Ok(());
        }
        let job = self
            .jobs
            .get_mut(&slice.token)
            .expect("a slice's job exists");
        let outcome = match (answer.fault, job.stopped) {
            (0, _) if slice.reads => return Err(violation("a read succeeded without data")),
            (0, _) => Ok(answer.value.get()),
            (USE_NIC, None) if job.copy().is_none() && !self.rails.is_empty() => {
                (job.unfinished, job.has_sent) = (0, false);
                self.refund(slice);
                self.place(slice.token, true);
                return Ok(());
            }
            (USE_NIC, None) => Err(WRONG_NIC),
            (code, stopped) => {
                let is_our_doing = code == USE_NIC || code == Fault::Cancelled as u8;
                let fault = stopped
                    .filter(|_| is_our_doing)
                    .unwrap_or(Fault::from_code(code));
                Err(Failure {
                    fault,
                    started: answer.started != 0,
                    detail: "",
                })
            }
        };
        self.finish_slice(slice, outcome);
        Ok(())
    }

    pub(super) fn refund(&mut self, slice: Slice) {
        if slice.class == Class::Bulk {
            self.bulk_window.finish(slice.cost(), Instant::now);
            self.schedules[Class::Bulk as usize].set_growth(self.bulk_window.growth());
        }
        self.schedules[slice.class as usize].refund(slice.route, slice.cost());
    }

    pub(super) fn finish_slice(&mut self, slice: Slice, outcome: Result<u64, Failure>) {
        self.refund(slice);
        self.finish_part(slice.token, Some(outcome));
    }
}
