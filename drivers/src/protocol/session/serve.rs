//! Carries out the other end's reads, writes and atomics, without the help of the region's owner
//! where the engine can address its memory.

use std::sync::Arc;

use super::{Keeper, Landing, Purpose, Session};
use crate::protocol::frame::{
    self, AtomicRequest, COMPARE_SWAP, Extent, FETCH_ADD, Header, Kind, SMALL_DATA, USE_NIC,
    body_as, violation,
};
use crate::protocol::inbox::Next;
use crate::protocol::job::check_access;
use crate::protocol::staging::{Access, Staged};
use crate::protocol::{LinkError, Span};
use crate::transport::{
    Atomic, AtomicDomain, Direction, Failure, Fault, Host, Region, RegionId, Rights, RouteId,
    ViewMut,
};

/// The most memory that a path holds for requests that wait on their regions' owners. The other
/// end's windows keep it far below this, unless hundreds of its routes are stalled.
const STAGING_LIMIT: usize = 1 << 30;

/// What an answer has to name.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Reply {
    tag: u32,
    transfer: u64,
    /// An atomic and its answer are numbered, so that it is carried out once whatever breaks.
    pub is_atomic: bool,
}

impl Reply {
    /// The frame before a read's `len` bytes.
    pub fn data(self, len: usize) -> Header {
        Header::new(Kind::Data, self.tag).word(len as u64)
    }
}

fn ranges(extents: &[Extent]) -> impl Iterator<Item = (u64, u64)> {
    extents
        .iter()
        .map(|extent| (extent.offset.get(), extent.len.get().into()))
}

/// The bytes of extents whose reach is known to lie inside the region.
fn parts<'a>(region: ViewMut<'a>, extents: &[Extent]) -> impl Iterator<Item = ViewMut<'a>> {
    ranges(extents).map(move |(offset, len)| {
        region
            .get(offset as usize, len as usize)
            .expect("extents lie within their reach")
    })
}

impl Session {
    /// The region, if the request may be carried out; otherwise the request has been answered.
    fn admit<'h>(
        &mut self,
        host: &'h mut dyn Host,
        header: &Header,
        reply: Reply,
        (id, needs, reach): (u128, Rights, u64),
    ) -> Option<&'h Arc<Region>> {
        self.counters.requests_served.add(1);
        let found = host.region(RouteId(header.route.get()), RegionId(id));
        let admitted = found.and_then(|(region, rights)| {
            check_access(rights, needs, region.memory.size(), reach)?;
            let is_swamped = self.staging.held() + self.bulk.backlog() > STAGING_LIMIT;
            match is_swamped && region.memory.bytes().is_none() {
                true => Err(Fault::Transport),
                false => Ok(region),
            }
        });
        admitted
            .map_err(|fault| self.answer(reply, Err(fault.not_started())))
            .ok()
    }

    pub(super) fn answer(&mut self, reply: Reply, outcome: Result<u64, Failure>) {
        match outcome {
            Ok(value) => self.send_answer(reply, 0, false, value),
            Err(failure) => self.send_answer(reply, failure.fault as u8, failure.started, 0),
        }
    }

    fn send_answer(&mut self, reply: Reply, code: u8, started: bool, value: u64) {
        let header = |kind| {
            Header::new(kind, reply.tag)
                .code(code)
                .route(started.into())
                .word(value)
        };
        if reply.is_atomic {
            let tag = reply.tag.to_le_bytes();
            self.small
                .push_sequenced(header(Kind::Fetched), tag[..].into());
        } else {
            self.small.push(header(Kind::Answer), &[]);
        }
    }

    pub(super) fn on_write(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
        into: &mut Vec<Span>,
    ) -> Result<Next<Landing>, LinkError> {
        let (request, extents) = frame::request(header, body)?;
        let reply = Reply {
            tag: header.id.get(),
            transfer: request.transfer.get(),
            is_atomic: false,
        };
        let access = (request.region.get(), Rights::WRITE, request.reach.get());
        let landing =
            self.admit(host, header, reply, access)
                .map_or(Landing::Discarded, |region| {
                    if let Some(bytes) = region.memory.bytes() {
                        parts(bytes, extents).for_each(|part| Span::from(part).append_to(into));
                        return Landing::Served(region.clone(), reply);
                    }
                    let mut buffer = self.spares.take(ranges(extents));
                    buffer.span().append_to(into);
                    Landing::Staged(region.clone(), buffer, Purpose::Reply(reply))
                });
        Ok(Next::Data(header.word.get() as usize, landing))
    }

    pub(super) fn on_read(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
    ) -> Result<(), LinkError> {
        let (request, extents) = frame::request(header, body)?;
        let reply = Reply {
            tag: header.id.get(),
            transfer: request.transfer.get(),
            is_atomic: false,
        };
        let access = (request.region.get(), Rights::READ, request.reach.get());
        let Some(region) = self.admit(host, header, reply, access) else {
            return Ok(());
        };
        let len = header.word.get() as usize;
        match region.memory.bytes() {
            Some(bytes) if len <= SMALL_DATA => {
                self.small.push(reply.data(len), &[]);
                parts(bytes, extents).for_each(|part| self.small.push_data(part.view()));
            }
            Some(bytes) => {
                let spans = &mut self.lists.spans;
                spans.clear();
                parts(bytes, extents).for_each(|part| Span::from(part).append_to(spans));
                self.bulk.push(reply.data(len), &[]);
                // SAFETY: the spans lie in the region, which the keeper holds.
                unsafe { self.bulk.lend(spans, Keeper::Region(region.clone())) }
            }
            None => {
                let access = Access::Copy(Direction::Read, self.spares.take(ranges(extents)));
                self.staging
                    .push(region.clone(), access, Purpose::Reply(reply));
            }
        }
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
    ) -> Result<(), LinkError> {
        self.inbound
            .accept(header, size_of::<Header>() + body.len())?;
        let request: AtomicRequest = body_as(body)?;
        let atomic = match (header.code, request.operands.map(u64::from)) {
            (FETCH_ADD, [add, _]) => Atomic::FetchAdd(add),
            (COMPARE_SWAP, [expected, new]) => Atomic::CompareSwap { expected, new },
            _ => return Err(violation("unknown atomic operation")),
        };
        let reply = Reply {
            tag: header.word.get() as u32,
            transfer: request.transfer.get(),
            is_atomic: true,
        };
        let offset = request.offset.get();
        let access = (
            request.region.get(),
            Rights::ATOMIC,
            offset.saturating_add(8),
        );
        let Some(region) = self.admit(host, header, reply, access) else {
            return Ok(());
        };
        match (&region.domain, region.memory.bytes()) {
            (AtomicDomain::Cpu, Some(bytes)) => {
                self.answer(
                    reply,
                    atomic.apply(bytes, offset).map_err(Fault::not_started),
                );
            }
            (AtomicDomain::Cpu, None) => {
                self.staging.push(
                    region.clone(),
                    Access::Atomic(offset, atomic),
                    Purpose::Reply(reply),
                );
            }
            _ => self.send_answer(reply, USE_NIC, false, 0),
        }
        Ok(())
    }

    /// Answers at once the requests of a transfer that wait on their region's owner.
    pub(super) fn on_abandon(&mut self, header: &Header) {
        let is_its = |staged: &Staged<Purpose>| matches!(staged.purpose, Purpose::Reply(reply) if reply.transfer == header.word.get());
        for staged in self.staging.withdraw(is_its) {
            let started = !matches!(staged.access, Access::Copy(Direction::Read, _));
            self.conclude_staged(
                staged.purpose,
                Err(Failure {
                    started,
                    ..Fault::Cancelled.not_started()
                }),
            );
        }
    }
}
