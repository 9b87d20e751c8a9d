//! Asks the other end's core to carry out slices and atomics, and takes its answers.

use std::collections::hash_map::Entry;
use std::mem;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::direct::WRONG_NIC;
use super::{Keeper, Landing, Purpose, Session};
use crate::protocol::frame::{
    AtomicRequest, COMPARE_SWAP, Extent, FETCH_ADD, Header, Kind, Request, USE_NIC, body_as,
    violation,
};
use crate::protocol::inbox::Next;
use crate::protocol::job::{Job, Stage, Way, served_runs};
use crate::protocol::staging::{Access, Buffer};
use crate::protocol::{LinkError, Span};
use crate::transport::{
    Atomic, CopyWork, Cursor, Direction, Failure, Fault, Piece, RouteId, Token, View, ViewMut, Work,
};

/// What a bulk slice costs beside its bytes, so that a window holds a bounded number of slices.
const SLICE_OVERHEAD: u64 = 4 << 10;

/// A part of a transfer that the other end serves. Its job cannot complete while it exists.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Slice {
    pub token: Token,
    route: RouteId,
    way: Way,
    /// Where in the pieces it starts.
    start: Cursor,
    len: usize,
    /// Whether success comes as `Data`, not as an `Answer`.
    reads: bool,
}

impl Slice {
    /// Its runs, given its transfer's pieces.
    pub fn runs(mut self, pieces: &[Piece]) -> Vec<Piece> {
        served_runs(&mut self.start, pieces).collect()
    }

    fn cost(&self) -> u64 {
        match self.way {
            Way::Small => 1,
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

/// The header and body of the request for a copy's slice. The header still lacks its tag.
fn describe(
    job: &Job,
    copy: &CopyWork,
    slice: &Slice,
    extents: &mut Vec<Extent>,
) -> (Header, Request) {
    let extent = |run: Piece| Extent {
        offset: run.remote.into(),
        len: (run.len as u32).into(),
    };
    extents.clear();
    extents.extend(served_runs(&mut { slice.start }, &copy.pieces).map(extent));
    let kind = if slice.reads { Kind::Read } else { Kind::Write };
    let request = Request {
        region: copy.remote.0.into(),
        transfer: job.serial.into(),
        reach: job.reach.into(),
    };
    (
        Header::new(kind, 0)
            .route(slice.route.0)
            .word(slice.len as u64),
        request,
    )
}

impl Session {
    pub(super) fn post_requests(&mut self) {
        while let Some(token) = self.schedules[Way::Small as usize].next() {
            self.post_slice(token, Way::Small);
        }
        // A short backlog leaves the order to the schedule, not to whoever came first.
        while self.bulk.has_room()
            && let Some(token) = self.schedules[Way::Bulk as usize].next()
        {
            self.post_slice(token, Way::Bulk);
        }
    }

    fn post_slice(&mut self, token: Token, way: Way) {
        let job = self.jobs.get_mut(&token).expect("a scheduled job exists");
        let route = job.transfer.to;
        let mut slice = Slice {
            token,
            route,
            way,
            start: job.cursor,
            len: 0,
            reads: false,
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
            job.stage = Stage::Posted;
        }
        self.schedules[way as usize].charge(route, slice.cost(), is_last);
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
        let copy = match &job.transfer.work {
            Work::Copy(copy) => copy,
            Work::Atomic {
                remote,
                offset,
                atomic,
            } => {
                let (code, operands) = match *atomic {
                    Atomic::FetchAdd(add) => (FETCH_ADD, [add, 0]),
                    Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, [expected, new]),
                };
                let request = AtomicRequest {
                    region: remote.0.into(),
                    transfer: job.serial.into(),
                    offset: (*offset).into(),
                    operands: operands.map(Into::into),
                };
                let header = Header::new(Kind::Atomic, 0)
                    .word(tag.into())
                    .route(slice.route.0)
                    .code(code);
                self.small.push_sequenced(header, request.as_bytes().into());
                return;
            }
            Work::Flush => unreachable!("a flush has no slices"),
        };
        let (mut header, request) = describe(job, copy, &slice, &mut self.lists.extents);
        header.id = tag.into();
        let body = [
            request.as_bytes().into(),
            self.lists.extents.as_bytes().into(),
        ];
        let Some(region) = copy.local.memory.bytes().filter(|_| !slice.reads) else {
            return self.small.push(header, &body);
        };
        let mut cursor = slice.start;
        let data = served_runs(&mut cursor, &copy.pieces).map(|run| local_part(region, run));
        if slice.way == Way::Small {
            self.small.push(header, &body);
            data.for_each(|part| self.small.push_data(part.view()));
        } else {
            self.lists.spans.clear();
            data.for_each(|part| Span::from(part).append_to(&mut self.lists.spans));
            self.bulk.push(header, &body);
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
        let copy = job.copy().expect("only copies are staged");
        let mut extents = mem::take(&mut self.lists.extents);
        let (mut header, request) = describe(job, copy, &slice, &mut extents);
        header.id = tag.into();
        let body = [request.as_bytes().into(), extents.as_bytes().into()];
        self.send_buffer(slice.way == Way::Bulk, header, &body, buffer);
        self.lists.extents = extents;
    }

    /// Sends a frame with a buffer's bytes as its data.
    pub(super) fn send_buffer(
        &mut self,
        on_bulk: bool,
        header: Header,
        body: &[View<'_>],
        mut buffer: Buffer,
    ) {
        if on_bulk {
            self.bulk.push(header, body);
            let data = buffer.span();
            // SAFETY: the keeper is the buffer, whose bytes do not move with it.
            unsafe { self.bulk.lend(&[data], Keeper::Buffer(buffer)) }
        } else {
            self.small.push(header, body);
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
        header: &Header,
        into: &mut Vec<Span>,
    ) -> Result<Next<Landing>, LinkError> {
        let slice = self.answered(header.id.get())?;
        if !slice.reads || header.word.get() != slice.len as u64 {
            return Err(violation("data does not match its request"));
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

    pub(super) fn on_fetched(&mut self, header: &Header, body: &[u8]) -> Result<(), LinkError> {
        self.inbound
            .accept(header, size_of::<Header>() + body.len())?;
        self.on_answer(header, body_as::<U32>(body)?.get())
    }

    pub(super) fn on_answer(&mut self, header: &Header, tag: u32) -> Result<(), LinkError> {
        let slice = self.answered(tag)?;
        let job = self
            .jobs
            .get_mut(&slice.token)
            .expect("a slice's job exists");
        let outcome = match (header.code, job.stopped) {
            (0, _) if slice.reads => return Err(violation("a read succeeded without data")),
            (0, _) => Ok(header.word.get()),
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
                    started: header.route.get() != 0,
                    detail: "",
                })
            }
        };
        self.finish_slice(slice, outcome);
        Ok(())
    }

    pub(super) fn refund(&mut self, slice: Slice) {
        self.schedules[slice.way as usize].refund(slice.route, slice.cost());
    }

    pub(super) fn finish_slice(&mut self, slice: Slice, outcome: Result<u64, Failure>) {
        self.refund(slice);
        self.finish_part(slice.token, Some(outcome));
    }
}
