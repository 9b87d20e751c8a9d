//! The `rc_verbs` back end: posts and polls through libibverbs, so it drives any RDMA NIC.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::{
    atomic_t, ibv_poll_cq, ibv_post_recv, ibv_post_send, ibv_post_srq_recv, ibv_qp_init_attr,
    ibv_qp_type, ibv_recv_wr, ibv_req_notify_cq, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc,
    ibv_wc_flags, ibv_wc_opcode, ibv_wc_status, ibv_wr_opcode, rdma_t,
};

use super::device::Device;
use super::error::{Fault, SetupError};
use super::facts::PortFacts;
use super::objects::{CompletionHandle, PairHandle, ReceiveHandle};
use super::queue::{
    Backend, Completion, CompletionQueue, Depths, Event, Local, MAX_INLINE, Payload, QueuePair,
    Remote, Request, SharedReceives, Signal, Sink, Ticket,
};
use super::window::Window;

/// The most requests or completions in one call to the library.
const BATCH: usize = 32;
/// Set in the id of every receive, since a failed completion has no valid opcode to tell it by.
const RECEIVE_ID: u64 = 1 << 63;

/// Creates queues that libibverbs drives.
pub struct Verbs {
    device: Arc<Device>,
}

impl Backend for Verbs {
    type Completions = VerbsCompletions;
    type Pair = VerbsPair;
    type Receives = VerbsReceives;

    fn new(device: &Arc<Device>) -> Result<Self, SetupError> {
        Ok(Self {
            device: device.clone(),
        })
    }

    fn completion_queue(&self, entries: u32) -> Result<VerbsCompletions, SetupError> {
        Ok(VerbsCompletions {
            handle: CompletionHandle::new(&self.device, entries)?,
            // SAFETY: the structure holds only numbers.
            batch: Box::new(unsafe { mem::zeroed() }),
            unread: 0..0,
            broken: false,
        })
    }

    fn shared_receives(
        &self,
        completions: &VerbsCompletions,
        count: u16,
    ) -> Result<(VerbsReceives, Sink), SetupError> {
        let handle = ReceiveHandle::new(&self.device, count)?;
        let sink = Sink {
            receives: Some(handle.clone()),
            ..completions.sink()
        };
        Ok((
            VerbsReceives {
                handle,
                refused: false,
            },
            sink,
        ))
    }

    fn queue_pair_on(
        &self,
        port: &PortFacts,
        sink: &Sink,
        depths: Depths,
    ) -> Result<VerbsPair, SetupError> {
        let depths = depths.within(port);
        let create = |inline: usize| {
            // SAFETY: the structure holds numbers and pointers that may be null.
            let mut wanted: ibv_qp_init_attr = unsafe { mem::zeroed() };
            wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
            wanted.send_cq = sink.completions.raw();
            wanted.recv_cq = sink.completions.raw();
            wanted.cap.max_send_wr = depths.send.into();
            wanted.cap.max_send_sge = 1;
            match &sink.receives {
                Some(shared) => wanted.srq = shared.raw(),
                None => {
                    (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (depths.receive.into(), 1)
                }
            }
            wanted.cap.max_inline_data = inline as u32;
            // SAFETY: the domain and the completion queue are live.
            let raw =
                unsafe { (self.device.verbs().ibv_create_qp)(self.device.domain(), &mut wanted) };
            let raw = self.device.created(raw, || "create a queue pair".into())?;
            Ok::<_, SetupError>((raw, MAX_INLINE.min(wanted.cap.max_inline_data as usize)))
        };
        // No query gives a device's inline limit; it only refuses what is too much.
        let (raw, max_inline) = create(MAX_INLINE)
            .or_else(|_| create(96))
            .or_else(|_| create(32))
            .or_else(|_| create(0))?;
        Ok(VerbsPair {
            // SAFETY: the pair was just created on this completion queue.
            handle: unsafe { PairHandle::adopt(raw, port, sink) }?,
            max_inline,
            window: Window::new(depths.send),
            // SAFETY: the structure holds numbers and pointers that may be null.
            staged: Box::new(unsafe { mem::zeroed() }),
            refused: false,
        })
    }
}

/// A completion queue that libibverbs polls.
pub struct VerbsCompletions {
    handle: Arc<CompletionHandle>,
    /// What the library last returned, and the part of it that has yet to be taken.
    batch: Box<[ibv_wc; BATCH]>,
    unread: Range<usize>,
    broken: bool,
}

impl VerbsCompletions {
    fn fetch_batch(&mut self) {
        // SAFETY: the queue is live, and the array has room for the count.
        let count =
            unsafe { ibv_poll_cq(self.handle.raw(), BATCH as i32, self.batch.as_mut_ptr()) };
        if count < 0 && !mem::replace(&mut self.broken, true) {
            tracing::error!(
                "the RDMA provider cannot poll a completion queue; its connections will time out"
            );
        }
        self.unread = 0..count.max(0) as usize;
    }
}

impl CompletionQueue for VerbsCompletions {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        if self.unread.is_empty() {
            self.fetch_batch();
        }
        self.unread.next().map(|at| decode(&self.batch[at]))
    }

    fn arm(&mut self) {
        // SAFETY: the queue is live.
        unsafe { ibv_req_notify_cq(self.handle.raw(), 0) };
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.handle.descriptor()
    }

    fn acknowledge(&mut self) {
        self.handle.take_events();
    }

    fn sink(&self) -> Sink {
        Sink {
            completions: self.handle.clone(),
            receives: None,
        }
    }
}

/// A shared receive queue that libibverbs posts to.
pub struct VerbsReceives {
    handle: Arc<ReceiveHandle>,
    refused: bool,
}

impl SharedReceives for VerbsReceives {
    #[inline]
    unsafe fn post(&mut self, id: u16, buffer: Local) {
        let mut scatter = segment(buffer);
        let mut receive = ibv_recv_wr {
            wr_id: RECEIVE_ID | u64::from(id),
            next: ptr::null_mut(),
            num_sge: (buffer.len != 0).into(),
            sg_list: &mut scatter,
        };
        // SAFETY: the request is well formed, and the caller answers for the buffer.
        let status =
            unsafe { ibv_post_srq_recv(self.handle.raw(), &mut receive, &mut ptr::null_mut()) };
        self.refused |= status != 0;
    }

    #[inline]
    fn ring(&mut self) -> Result<(), Fault> {
        (!self.refused).then_some(()).ok_or(Fault::LocalOperation)
    }

    #[inline]
    fn take(&mut self, receive: u16) -> u16 {
        receive
    }
}

/// Providers set only the fields that an entry's status and opcode give a meaning.
#[inline]
fn decode(entry: &ibv_wc) -> Completion {
    let ticket = Ticket(entry.wr_id as u16);
    let event = match (entry.status, entry.wr_id & RECEIVE_ID) {
        (ibv_wc_status::IBV_WC_SUCCESS, RECEIVE_ID) => {
            let len = entry.byte_len;
            // SAFETY: both members of the union are 32-bit numbers.
            let word = unsafe { entry.imm_data_invalidated_rkey_union.imm_data };
            let has_immediate = entry.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            match (entry.opcode, has_immediate.then_some(u32::from_be(word))) {
                (ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM, Some(immediate)) => {
                    Event::Written { len, immediate }
                }
                (_, immediate) => Event::Received { len, immediate },
            }
        }
        (ibv_wc_status::IBV_WC_SUCCESS, _) => Event::Done(ticket),
        (status, RECEIVE_ID) => Event::ReceiveFailed(fault(status)),
        (status, _) => Event::Failed(ticket, fault(status)),
    };
    Completion {
        pair: entry.qp_num,
        event,
        receive: entry.wr_id as u16,
    }
}

#[cold]
fn fault(status: ibv_wc_status::Type) -> Fault {
    match status {
        ibv_wc_status::IBV_WC_LOC_LEN_ERR => Fault::Length,
        ibv_wc_status::IBV_WC_LOC_QP_OP_ERR => Fault::LocalOperation,
        ibv_wc_status::IBV_WC_LOC_PROT_ERR => Fault::LocalProtection,
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Fault::Flushed,
        ibv_wc_status::IBV_WC_BAD_RESP_ERR => Fault::BadResponse,
        ibv_wc_status::IBV_WC_LOC_ACCESS_ERR => Fault::LocalAccess,
        ibv_wc_status::IBV_WC_REM_INV_REQ_ERR => Fault::InvalidRequest,
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => Fault::RemoteAccess,
        ibv_wc_status::IBV_WC_REM_OP_ERR => Fault::RemoteOperation,
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => Fault::Unreachable,
        ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => Fault::ReceiverNotReady,
        ibv_wc_status::IBV_WC_REM_ABORT_ERR => Fault::Aborted,
        other => Fault::Other(other as u8),
    }
}

/// Work that has been posted and not yet passed to the library. Pointers are set as it is passed.
struct Staged {
    requests: [ibv_send_wr; BATCH],
    gather: [ibv_sge; BATCH],
    inline: [[u8; MAX_INLINE]; BATCH],
    request_count: usize,
    receives: [ibv_recv_wr; BATCH],
    scatter: [ibv_sge; BATCH],
    receive_count: usize,
}

// SAFETY: the pointers lead only into the structure itself.
unsafe impl Send for Staged {}

/// A queue pair that libibverbs posts to.
pub struct VerbsPair {
    handle: PairHandle,
    max_inline: usize,
    window: Window,
    staged: Box<Staged>,
    /// The provider has refused work. Nothing later is passed on, since it would overtake that.
    refused: bool,
}

impl VerbsPair {
    fn submit_requests(&mut self) {
        let staged = &mut *self.staged;
        let count = mem::take(&mut staged.request_count);
        let mut next = ptr::null_mut();
        for ((request, gather), inline) in staged.requests[..count]
            .iter_mut()
            .zip(&mut staged.gather)
            .zip(&staged.inline)
            .rev()
        {
            if request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0 {
                gather.addr = inline.as_ptr() as u64;
            }
            request.num_sge = (gather.length != 0).into();
            request.sg_list = gather;
            request.next = next;
            next = request;
        }
        if count != 0 && !self.refused {
            // SAFETY: the list is well formed, and those who posted answer for the buffers.
            self.refused =
                unsafe { ibv_post_send(self.handle.raw(), next, &mut ptr::null_mut()) } != 0;
        }
    }

    fn submit_receives(&mut self) {
        let staged = &mut *self.staged;
        let count = mem::take(&mut staged.receive_count);
        let mut next = ptr::null_mut();
        for (receive, scatter) in staged.receives[..count]
            .iter_mut()
            .zip(&mut staged.scatter)
            .rev()
        {
            *receive = ibv_recv_wr {
                wr_id: RECEIVE_ID,
                next,
                num_sge: (scatter.length != 0).into(),
                sg_list: scatter,
            };
            next = receive;
        }
        if count != 0 && !self.refused {
            // SAFETY: the list is well formed, and those who posted answer for the buffers.
            self.refused =
                unsafe { ibv_post_recv(self.handle.raw(), next, &mut ptr::null_mut()) } != 0;
        }
    }

    fn health(&self) -> Result<(), Fault> {
        if self.refused {
            Err(Fault::LocalOperation)
        } else {
            Ok(())
        }
    }
}

impl QueuePair for VerbsPair {
    fn handle(&self) -> &PairHandle {
        &self.handle
    }

    fn max_inline(&self) -> usize {
        self.max_inline
    }

    #[inline]
    fn room(&self) -> usize {
        self.window.free().into()
    }

    #[inline]
    fn inline_room(&self) -> usize {
        self.room()
    }

    #[inline]
    unsafe fn post(&mut self, request: Request<'_>) -> Ticket {
        use ibv_wr_opcode::*;
        if self.staged.request_count == BATCH {
            self.submit_requests();
        }
        let ticket = self.window.advance(1);
        let staged = &mut *self.staged;
        let slot = staged.request_count;
        staged.request_count += 1;
        let entry = &mut staged.requests[slot];
        let target = |at: Remote| rdma_t {
            remote_addr: at.address,
            rkey: at.key,
        };
        let atomic = |at: Remote, compare_add, swap| atomic_t {
            remote_addr: at.address,
            rkey: at.key,
            compare_add,
            swap,
        };
        let (opcode, payload, immediate) = match request {
            Request::Send { payload, immediate } => (
                if immediate.is_some() {
                    IBV_WR_SEND_WITH_IMM
                } else {
                    IBV_WR_SEND
                },
                payload,
                immediate,
            ),
            Request::Write {
                payload,
                to,
                immediate,
            } => {
                entry.wr.rdma = target(to);
                (
                    if immediate.is_some() {
                        IBV_WR_RDMA_WRITE_WITH_IMM
                    } else {
                        IBV_WR_RDMA_WRITE
                    },
                    payload,
                    immediate,
                )
            }
            Request::Read { into, from } => {
                entry.wr.rdma = target(from);
                (IBV_WR_RDMA_READ, Payload::Registered(into), None)
            }
            Request::FetchAdd { old, at, add } => {
                entry.wr.atomic = atomic(at, add, 0);
                (IBV_WR_ATOMIC_FETCH_AND_ADD, Payload::Registered(old), None)
            }
            Request::CompareSwap {
                old,
                at,
                expected,
                new,
            } => {
                entry.wr.atomic = atomic(at, expected, new);
                (IBV_WR_ATOMIC_CMP_AND_SWP, Payload::Registered(old), None)
            }
        };
        entry.wr_id = ticket.0.into();
        entry.opcode = opcode;
        entry.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
        (entry.send_flags, staged.gather[slot]) = match payload {
            Payload::Registered(local) => (0, segment(local)),
            Payload::Inline(bytes) => {
                staged.inline[slot][..bytes.len()].copy_from_slice(bytes);
                (
                    ibv_send_flags::IBV_SEND_INLINE.0,
                    ibv_sge {
                        addr: 0,
                        length: bytes.len() as u32,
                        lkey: 0,
                    },
                )
            }
        };
        ticket
    }

    #[inline]
    fn ring(&mut self, signal: Signal) -> Result<(), Fault> {
        if let Some(last) = self.staged.request_count.checked_sub(1) {
            if self.window.close_burst(signal) {
                self.staged.requests[last].send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            self.submit_requests();
        }
        self.health()
    }

    #[inline]
    fn retire(&mut self, ticket: Ticket) {
        self.window.retire(ticket);
    }

    #[inline]
    unsafe fn post_receive(&mut self, buffer: Local) {
        if self.staged.receive_count == BATCH {
            self.submit_receives();
        }
        self.staged.scatter[self.staged.receive_count] = segment(buffer);
        self.staged.receive_count += 1;
    }

    #[inline]
    fn ring_receives(&mut self) -> Result<(), Fault> {
        self.submit_receives();
        self.health()
    }
}

#[inline]
fn segment(local: Local) -> ibv_sge {
    ibv_sge {
        addr: local.address,
        length: local.len,
        lkey: local.key,
    }
}
