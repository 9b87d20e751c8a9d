//! The calls of `fi_rma` and `fi_atomic`, each put into the terms of an access.

use std::ffi::c_int;

use libc::iovec;

use super::Endpoint;
use super::message_calls::{Bytes, Desc, NO_DESC, calls};
use super::one_sided::{Access, Action};
use crate::abi::{AtomicMsg, AtomicOps, Context, Ioc, RmaMsg, RmaOps, fi, table};
use crate::atomic::{Atomic, Form};
use crate::failure::{INVALID, Result, status};
use crate::handle::array;
use crate::memory::Memory;

/// An array of elements in pieces, with their descriptors and their number.
type Elements = (*const Ioc, *const Desc, usize);

const NO_ELEMENTS: Elements = (std::ptr::null(), std::ptr::null(), 0);

impl Endpoint {
    /// An access with the default flags.
    fn at(&self, peer: u64, addr: u64, key: u64, context: Context) -> Access {
        Access {
            peer,
            key,
            addr,
            data: 0,
            context: Some(context),
            flags: self.tx_flags(),
        }
    }

    /// # Safety
    /// `msg` must be as libfabric's manual says.
    unsafe fn transfer(&self, msg: &RmaMsg, flags: u64, action: fn(Memory) -> Action) -> Result {
        // SAFETY: the caller's promise.
        let (memory, remote) = unsafe {
            (
                self.vector(msg.msg_iov, msg.desc, msg.iov_count)?,
                array(msg.rma_iov, msg.rma_iov_count),
            )
        };
        let &[remote] = remote else {
            return Err(INVALID);
        };
        if remote.len < memory.len() {
            return Err(INVALID);
        }
        let access = self.at(msg.addr, remote.addr, remote.key, msg.context);
        self.access(
            Access {
                data: msg.data,
                flags,
                ..access
            },
            action(memory),
        )
    }

    /// # Safety
    /// The arrays that `atomic` uses must be as libfabric's manual says.
    unsafe fn atomic(
        &self,
        access: Access,
        atomic: Atomic,
        [operands, compare, result]: [Elements; 3],
    ) -> Result {
        // SAFETY: the caller's promise.
        let memory = |(pieces, descs, count): Elements| unsafe {
            let in_bytes = |it: &Ioc| (it.addr, it.count.saturating_mul(atomic.size()));
            self.pieces(array(pieces, count).iter().map(in_bytes), descs)
        };
        let only_reads = atomic.op == fi::ATOMIC_READ;
        let operands = memory(if only_reads { NO_ELEMENTS } else { operands })?;
        let (compare, result) = (memory(compare)?, memory(result)?);
        let len = if only_reads {
            result.len()
        } else {
            operands.len()
        };
        self.access(
            access,
            Action::Atomic {
                atomic,
                len,
                operands,
                compare,
                result,
            },
        )
    }

    /// # Safety
    /// As for [`Endpoint::atomic`].
    unsafe fn atomic_message(
        &self,
        form: Form,
        msg: &AtomicMsg,
        compare: Elements,
        result: Elements,
        flags: u64,
    ) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            let &[remote] = array(msg.rma_iov, msg.rma_iov_count) else {
                return Err(INVALID);
            };
            let access = Access {
                data: msg.data,
                flags,
                ..self.at(msg.addr, remote.addr, remote.key, msg.context)
            };
            let operands = (msg.msg_iov, msg.desc, msg.iov_count);
            self.atomic(
                access,
                Atomic::new(form, msg.datatype, msg.op)?,
                [operands, compare, result],
            )
        }
    }
}

impl Access {
    fn injected(self) -> Self {
        Self {
            context: None,
            flags: fi::INJECT,
            ..self
        }
    }

    fn with_data(self, data: u64) -> Self {
        Self {
            data,
            flags: self.flags | fi::REMOTE_CQ_DATA,
            ..self
        }
    }
}

fn one(piece: &Ioc, desc: &Desc) -> Elements {
    (piece, desc, 1)
}

fn count_valid(form: Form, datatype: c_int, op: c_int, count: &mut usize) -> Result {
    Atomic::new(form, datatype, op).map(|atomic| *count = atomic.most())
}

pub const RMA: &RmaOps = table!(RmaOps {
    read: read,
    readv: readv,
    readmsg: readmsg,
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    writedata: writedata,
    injectdata: injectdata,
});

pub const ATOMICS: &AtomicOps = table!(AtomicOps {
    write: update,
    writev: updatev,
    writemsg: updatemsg,
    inject: inject_update,
    readwrite: fetch,
    readwritev: fetchv,
    readwritemsg: fetchmsg,
    compwrite: compare,
    compwritev: comparev,
    compwritemsg: comparemsg,
    writevalid: update_valid,
    readwritevalid: fetch_valid,
    compwritevalid: compare_valid,
});

calls! { |ep|
    fn read(buf: Bytes, len: usize, desc: Desc, peer: u64, addr: u64, key: u64, context: Context) {
        ep.access(ep.at(peer, addr, key, context), Action::Read(ep.memory(buf, len, desc)?))
    }
    fn readv(iov: *const iovec, descs: *const Desc, count: usize, peer: u64, addr: u64, key: u64, context: Context) {
        ep.access(ep.at(peer, addr, key, context), Action::Read(ep.vector(iov, descs, count)?))
    }
    fn readmsg(msg: &RmaMsg, flags: u64) {
        ep.transfer(msg, flags, Action::Read)
    }
    fn write(buf: Bytes, len: usize, desc: Desc, peer: u64, addr: u64, key: u64, context: Context) {
        ep.access(ep.at(peer, addr, key, context), Action::Write(ep.memory(buf, len, desc)?))
    }
    fn writev(iov: *const iovec, descs: *const Desc, count: usize, peer: u64, addr: u64, key: u64, context: Context) {
        ep.access(ep.at(peer, addr, key, context), Action::Write(ep.vector(iov, descs, count)?))
    }
    fn writemsg(msg: &RmaMsg, flags: u64) {
        ep.transfer(msg, flags, Action::Write)
    }
    fn inject(buf: Bytes, len: usize, peer: u64, addr: u64, key: u64) {
        ep.access(ep.at(peer, addr, key, 0).injected(), Action::Write(ep.memory(buf, len, NO_DESC)?))
    }
    fn writedata(buf: Bytes, len: usize, desc: Desc, data: u64, peer: u64, addr: u64, key: u64, context: Context) {
        let access = ep.at(peer, addr, key, context).with_data(data);
        ep.access(access, Action::Write(ep.memory(buf, len, desc)?))
    }
    fn injectdata(buf: Bytes, len: usize, data: u64, peer: u64, addr: u64, key: u64) {
        let access = ep.at(peer, addr, key, 0).injected().with_data(data);
        ep.access(access, Action::Write(ep.memory(buf, len, NO_DESC)?))
    }

    fn update(
        buf: Bytes, count: usize, desc: Desc,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let (operands, atomic) = (Ioc { addr: buf, count }, Atomic::new(Form::Update, datatype, op)?);
        ep.atomic(ep.at(peer, addr, key, context), atomic, [one(&operands, &desc), NO_ELEMENTS, NO_ELEMENTS])
    }
    fn updatev(
        iov: *const Ioc, descs: *const Desc, count: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let atomic = Atomic::new(Form::Update, datatype, op)?;
        ep.atomic(ep.at(peer, addr, key, context), atomic, [(iov, descs, count), NO_ELEMENTS, NO_ELEMENTS])
    }
    fn updatemsg(msg: &AtomicMsg, flags: u64) {
        ep.atomic_message(Form::Update, msg, NO_ELEMENTS, NO_ELEMENTS, flags)
    }
    fn inject_update(buf: Bytes, count: usize, peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int) {
        let (operands, atomic) = (Ioc { addr: buf, count }, Atomic::new(Form::Update, datatype, op)?);
        let arrays = [one(&operands, &NO_DESC), NO_ELEMENTS, NO_ELEMENTS];
        ep.atomic(ep.at(peer, addr, key, 0).injected(), atomic, arrays)
    }
    fn fetch(
        buf: Bytes, count: usize, desc: Desc, result: Bytes, result_desc: Desc,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let [operands, result] = [buf, result].map(|addr| Ioc { addr, count });
        let arrays = [one(&operands, &desc), NO_ELEMENTS, one(&result, &result_desc)];
        ep.atomic(ep.at(peer, addr, key, context), Atomic::new(Form::Fetch, datatype, op)?, arrays)
    }
    fn fetchv(
        iov: *const Ioc, descs: *const Desc, count: usize,
        results: *const Ioc, result_descs: *const Desc, result_count: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let arrays = [(iov, descs, count), NO_ELEMENTS, (results, result_descs, result_count)];
        ep.atomic(ep.at(peer, addr, key, context), Atomic::new(Form::Fetch, datatype, op)?, arrays)
    }
    fn fetchmsg(msg: &AtomicMsg, results: *const Ioc, result_descs: *const Desc, result_count: usize, flags: u64) {
        ep.atomic_message(Form::Fetch, msg, NO_ELEMENTS, (results, result_descs, result_count), flags)
    }
    fn compare(
        buf: Bytes, count: usize, desc: Desc, others: Bytes, other_desc: Desc, result: Bytes, result_desc: Desc,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let [operands, others, result] = [buf, others, result].map(|addr| Ioc { addr, count });
        let arrays = [one(&operands, &desc), one(&others, &other_desc), one(&result, &result_desc)];
        ep.atomic(ep.at(peer, addr, key, context), Atomic::new(Form::Compare, datatype, op)?, arrays)
    }
    fn comparev(
        iov: *const Ioc, descs: *const Desc, count: usize,
        others: *const Ioc, other_descs: *const Desc, other_count: usize,
        results: *const Ioc, result_descs: *const Desc, result_count: usize,
        peer: u64, addr: u64, key: u64, datatype: c_int, op: c_int, context: Context
    ) {
        let arrays = [(iov, descs, count), (others, other_descs, other_count), (results, result_descs, result_count)];
        ep.atomic(ep.at(peer, addr, key, context), Atomic::new(Form::Compare, datatype, op)?, arrays)
    }
    fn comparemsg(
        msg: &AtomicMsg, others: *const Ioc, other_descs: *const Desc, other_count: usize,
        results: *const Ioc, result_descs: *const Desc, result_count: usize, flags: u64
    ) {
        let (others, results) = ((others, other_descs, other_count), (results, result_descs, result_count));
        ep.atomic_message(Form::Compare, msg, others, results, flags)
    }
}

calls! { |_ep|
    fn update_valid(datatype: c_int, op: c_int, count: &mut usize) {
        count_valid(Form::Update, datatype, op, count)
    }
    fn fetch_valid(datatype: c_int, op: c_int, count: &mut usize) {
        count_valid(Form::Fetch, datatype, op, count)
    }
    fn compare_valid(datatype: c_int, op: c_int, count: &mut usize) {
        count_valid(Form::Compare, datatype, op, count)
    }
}
