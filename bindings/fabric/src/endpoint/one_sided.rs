//! Reads, writes and atomics. libfabric's keys have 64 bits and its atomics many types, so the
//! initiator sends a request, and the target's provider checks it and serves it during its progress.

#![forbid(unsafe_code)]

use std::sync::{Arc, PoisonError};

use corelane::{Filter, Op};
use zerocopy::{FromBytes, IntoBytes};

use super::client::Arrival;
use super::jobs::{Job, State, context_of, garbled};
use super::packet::{self, HAS_BODY, Head, INLINE, REQUEST, Request};
use super::transfer::{Part, Transfer};
use super::{Endpoint, Receipt};
use crate::abi::{Context, fi};
use crate::atomic::{Atomic, Form};
use crate::failure::{BAD_FLAGS, Errno, Failure, INVALID, Result};
use crate::info::TX_FLAGS;
use crate::memory::{Memory, element};
use crate::mr::Mr;

/// How many requests one poll can find.
pub const LISTENERS: usize = 16;

/// What every one-sided call names.
pub(super) struct Access {
    pub peer: u64,
    pub key: u64,
    pub addr: u64,
    pub data: u64,
    /// `None` for an inject.
    pub context: Option<Context>,
    pub flags: u64,
}

pub(super) enum Action {
    Read(Memory),
    Write(Memory),
    Atomic {
        atomic: Atomic,
        len: usize,
        operands: Memory,
        compare: Memory,
        result: Memory,
    },
}

impl Endpoint {
    pub(super) fn access(&self, access: Access, action: Action) -> Result {
        let flags = access.flags;
        if flags & !(TX_FLAGS | fi::REMOTE_CQ_DATA | fi::MORE) != 0 {
            return Err(BAD_FLAGS);
        }
        let mut bytes = vec![0; size_of::<Request>()];
        let (mut body, mut into, mut arithmetic) = (None, Memory::EMPTY, (0, 0));
        let (kind, len, kind_flags) = match action {
            Action::Read(memory) => {
                into = memory;
                (packet::READ, into.len(), fi::RMA | fi::READ)
            }
            Action::Write(memory) => {
                let len = memory.len();
                match len {
                    0..=INLINE => memory.append_to(&mut bytes)?,
                    _ if flags & fi::INJECT != 0 => return Err(Errno(libc::EMSGSIZE)),
                    _ => body = Some(memory),
                }
                (packet::WRITE, len, fi::RMA | fi::WRITE)
            }
            Action::Atomic {
                atomic,
                len,
                operands,
                compare,
                result,
            } => {
                if len > atomic.most() * atomic.size() {
                    return Err(Errno(libc::EMSGSIZE));
                }
                let fetched = if atomic.form == Form::Update { 0 } else { len };
                let arguments = &[operands, compare][..atomic.arguments()];
                if arguments.iter().any(|it| it.len() != len) || result.len() != fetched {
                    return Err(INVALID);
                }
                arguments
                    .iter()
                    .try_for_each(|it| it.append_to(&mut bytes))?;
                (into, arithmetic) = (result, (atomic.datatype as u8, atomic.op as u8));
                match atomic.form {
                    Form::Update => (packet::UPDATE, len, fi::ATOMIC | fi::WRITE),
                    Form::Fetch => (packet::FETCH, len, fi::ATOMIC | fi::READ),
                    Form::Compare => (packet::COMPARE, len, fi::ATOMIC | fi::READ),
                }
            }
        };
        let data = (flags & fi::REMOTE_CQ_DATA != 0).then_some(access.data);
        let receipt = self.receipt(kind_flags, access.context, flags);
        self.with_peer(access.peer, |peer| {
            self.state.write(|state| {
                state.number += 1;
                let number = state.number;
                let request = Request {
                    head: Head::new(data, body.as_ref().map_or(0, |_| HAS_BODY)),
                    number: number.into(),
                    key: access.key.into(),
                    addr: access.addr.into(),
                    len: (len as u64).into(),
                    kind,
                    datatype: arithmetic.0,
                    op: arithmetic.1,
                };
                bytes[..size_of::<Request>()].copy_from_slice(request.as_bytes());
                let (mut transfer, expected) = (Transfer::new(peer, Some(receipt)), into.len());
                let reply = Part::Reply(number, transfer.incoming(&self.client, into, expected));
                let body = body
                    .map(|it| transfer.outgoing(&self.client, &it))
                    .transpose()?;
                let body = body.map(|body| Part::Send(packet::body_tag(number), body));
                self.launch(
                    state,
                    transfer,
                    (REQUEST, bytes),
                    body.into_iter().chain([reply]),
                )
            })?;
            self.note_send(peer, access.peer);
            Ok(())
        })
    }

    /// Says whether the library had room.
    pub(super) fn post_listeners(&self, state: &mut State) -> bool {
        while state.listeners_due > 0 {
            let op = Op::recv(Filter::tag(REQUEST), state.spare());
            if self
                .client
                .post(op, context_of(state.next_index(), 0))
                .is_err()
            {
                return false;
            }
            state.add(Job::Listener);
            state.listeners_due -= 1;
        }
        true
    }

    pub(super) fn serve(&self, state: &mut State, arrival: &Arrival) {
        let Ok((request, inline)) = Request::read_from_prefix(&arrival.bytes) else {
            garbled(&arrival.peer);
            return;
        };
        let Err(Errno(errno)) = self.try_serve(state, arrival, &request, inline) else {
            return;
        };
        let (number, mut transfer) = (request.number.get(), Transfer::new(&arrival.peer, None));
        transfer.owes_reply = Some(number);
        transfer.trouble = Some(Failure::expected(errno, "").into());
        // The initiator's send of it completes only if somebody takes it.
        let len = request.len.get() as usize;
        let body = (request.head.has(HAS_BODY))
            .then(|| Part::Body(number, transfer.incoming(&self.client, Memory::EMPTY, len)));
        self.start(state, transfer, body);
    }

    fn try_serve(
        &self,
        state: &mut State,
        arrival: &Arrival,
        request: &Request,
        inline: &[u8],
    ) -> Result {
        const MALFORMED: Errno = Errno(libc::EPROTO);
        let (peer, number, len) = (
            &arrival.peer,
            request.number.get(),
            request.len.get() as usize,
        );
        let atomic = |form| Atomic::new(form, request.datatype.into(), request.op.into());
        let atomic = match request.kind {
            packet::READ | packet::WRITE => None,
            packet::UPDATE => Some(atomic(Form::Update)?),
            packet::FETCH => Some(atomic(Form::Fetch)?),
            packet::COMPARE => Some(atomic(Form::Compare)?),
            _ => return Err(MALFORMED),
        };
        let (rights, event) = match request.kind {
            packet::READ => (fi::REMOTE_READ, fi::REMOTE_READ),
            packet::WRITE | packet::UPDATE => (fi::REMOTE_WRITE, fi::REMOTE_WRITE),
            _ if i32::from(request.op) == fi::ATOMIC_READ => (fi::REMOTE_READ, fi::REMOTE_READ),
            _ => (fi::REMOTE_READ | fi::REMOTE_WRITE, fi::REMOTE_WRITE),
        };
        let keys = &self.domain.keys;
        let (mr, memory) = keys.reach(
            &self.client,
            request.key.get(),
            request.addr.get(),
            len as u64,
            rights,
        )?;

        let mut receipt = Receipt::new(atomic.map_or(fi::RMA, |_| fi::ATOMIC) | event, 0, false);
        if let Some(data) = request.head.data() {
            (receipt.entry.data, receipt.entry.len, receipt.is_wanted) = (data, len, true);
            receipt.entry.flags |= fi::REMOTE_CQ_DATA;
        }
        let serving = || {
            let mut transfer = Transfer::new(peer, Some(receipt));
            transfer.mr = Some(Arc::clone(&mr));
            transfer
        };
        let mut answer = Vec::new();
        match (request.kind, atomic) {
            (_, Some(atomic)) => {
                let size = atomic.size();
                let is_whole = len.is_multiple_of(size) && len <= atomic.most() * size;
                if !is_whole || inline.len() != len * atomic.arguments() {
                    return Err(MALFORMED);
                }
                let (operands, compare) = inline.split_at(len.min(inline.len()));
                let _alone = keys.atomics.lock().unwrap_or_else(PoisonError::into_inner);
                let old = memory.update(size, |index, value| {
                    atomic.apply(
                        value,
                        element(operands, index, size),
                        element(compare, index, size),
                    )
                })?;
                answer = if atomic.form == Form::Update {
                    answer
                } else {
                    old
                };
            }
            (packet::READ, _) if len <= INLINE => memory.append_to(&mut answer)?,
            (packet::READ, _) => {
                let mut transfer = serving();
                let bytes = transfer.outgoing(&self.client, &memory)?;
                transfer.owes_refusal = Some(number);
                self.start(
                    state,
                    transfer,
                    [Part::Send(packet::reply_tag(number, 0), bytes)],
                );
                return Ok(());
            }
            _ if request.head.has(HAS_BODY) => {
                let mut transfer = serving();
                transfer.owes_reply = Some(number);
                let body = Part::Body(number, transfer.incoming(&self.client, memory, len));
                self.start(state, transfer, [body]);
                return Ok(());
            }
            _ if inline.len() == len => memory.fill(inline)?,
            _ => return Err(MALFORMED),
        }
        self.reply(state, peer, packet::reply_tag(number, 0), answer);
        self.report_access(&mr, receipt);
        Ok(())
    }

    /// Tells the target's application of a peer's access.
    pub(super) fn report_access(&self, mr: &Mr, receipt: Receipt) {
        if let Some(counter) = mr
            .counter
            .get()
            .filter(|_| receipt.entry.flags & fi::REMOTE_WRITE != 0)
        {
            counter.note(false);
        }
        self.report(receipt, None);
    }
}
