//! Carries out the other end's reads, writes and atomics, without the help of the region's owner
//! where the engine can address its memory.

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use super::{Keeper, Landing, MOST_HELD, Purpose, Session};
use crate::protocol::frame::{
    self, Answer, AtomicTail, COMPARE_SWAP, Extent, FETCH_ADD, Header, Kind, Request, SMALL_DATA,
    USE_NIC, body_as, head_as, violation,
};
use crate::protocol::inbox::Next;
use crate::protocol::job::check_access;
use crate::protocol::staging::{Access, Staged};
use crate::protocol::{LinkError, Span};
use crate::transport::{
    Atomic, AtomicDomain, Direction, Failure, Fault, Host, Region, RegionId, Rights, RouteId,
    ViewMut,
};

/// What an answer has to name.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Reply {
    pub tag: U32,
    transfer: U64,
    /// An atomic and its answer are numbered, so that it is carried out once whatever breaks.
    pub is_atomic: bool,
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
        request: &Request,
        needs: Rights,
    ) -> Option<(&'h Arc<Region>, Reply)> {
        let reply = Reply {
            tag: request.tag,
            transfer: request.transfer,
            is_atomic: needs == Rights::ATOMIC,
        };
        self.counters.requests_served.add(1);
        let found = host.region(RouteId(request.route.get()), RegionId(request.region.get()));
        let admitted = found.and_then(|(region, rights)| {
            check_access(rights, needs, region.memory.size(), request.reach.get())?;
            let is_swamped = self.staging.held() + self.bulk.backlog() > MOST_HELD;
            match is_swamped && region.memory.bytes().is_none() {
                true => Err(Fault::Transport),
                false => Ok((region, reply)),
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

    fn send_answer(&mut self, reply: Reply, fault: u8, started: bool, value: u64) {
        let answer = Answer {
            tag: reply.tag,
            fault,
            started: started.into(),
            value: value.into(),
        };
        if reply.is_atomic {
            (self.small).push_numbered(Kind::Fetched, &[], answer.as_bytes().into());
        } else {
            self.small.say(Kind::Answer, answer);
        }
    }

    pub(super) fn on_write(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
        into: &mut Vec<Span>,
    ) -> Result<Next<Landing>, LinkError> {
        let (request, extents, len) = frame::request(body)?;
        if len != header.data_len() {
            return Err(violation("a write's extents do not add up to its data"));
        }
        let Some((region, reply)) = self.admit(host, &request, Rights::WRITE) else {
            return Ok(Next::Data(len, Landing::Discarded));
        };
        if let Some(bytes) = region.memory.bytes() {
            parts(bytes, extents).for_each(|part| Span::from(part).append_to(into));
            return Ok(Next::Data(len, Landing::Served(region.clone(), reply)));
        }
        let mut buffer = self.spares.take(ranges(extents));
        buffer.span().append_to(into);
        let landing = Landing::Staged(region.clone(), buffer, Purpose::Reply(reply));
        Ok(Next::Data(len, landing))
    }

    pub(super) fn on_read(&mut self, body: &[u8], host: &mut dyn Host) -> Result<(), LinkError> {
        let (request, extents, len) = frame::request(body)?;
        let Some((region, reply)) = self.admit(host, &request, Rights::READ) else {
            return Ok(());
        };
        let (header, tag) = (Kind::Data.with_data(len), reply.tag.as_bytes());
        match region.memory.bytes() {
            Some(bytes) if len <= SMALL_DATA => {
                self.small.push(header, tag, &[]);
                parts(bytes, extents).for_each(|part| self.small.push_data(part.view()));
            }
            Some(bytes) => {
                let spans = &mut self.lists.spans;
                spans.clear();
                parts(bytes, extents).for_each(|part| Span::from(part).append_to(spans));
                self.bulk.push(header, tag, &[]);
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
        let (mut request, rest) = head_as::<Request>(body)?;
        let tail: AtomicTail = body_as(rest)?;
        self.inbound.accept(header)?;
        let atomic = match (tail.operation, tail.operands.map(u64::from)) {
            (FETCH_ADD, [add, _]) => Atomic::FetchAdd(add),
            (COMPARE_SWAP, [expected, new]) => Atomic::CompareSwap { expected, new },
            _ => return Err(violation("unknown atomic operation")),
        };
        let offset = tail.offset.get();
        request.reach = offset.saturating_add(8).into();
        let Some((region, reply)) = self.admit(host, &request, Rights::ATOMIC) else {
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
    pub(super) fn on_abandon(&mut self, transfer: U64) {
        let is_its = |staged: &Staged<Purpose>| matches!(staged.purpose, Purpose::Reply(reply) if reply.transfer == transfer);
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
