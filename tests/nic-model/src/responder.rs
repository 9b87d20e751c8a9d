//! The receiving half of a queue pair: checks each arriving request and carries it out.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::attributes::State;
use crate::context::Resources;
use crate::cq::{Completion, Failure, Kind, syndrome};
use crate::dma::Span;
use crate::events::AsyncEvent;
use crate::host::{Nic, count};
use crate::packet::{Answer, Header, Loss, PSN_MASK, Packet};
use crate::qp::Qp;
use crate::regions::{self, LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::timing::{self, Time};
use crate::wqe::{self, Opcode, Segment};

/// More than a requester's window, so that any atomic it repeats is still remembered.
const ATOMICS_REMEMBERED: usize = 512;

/// A write that is acknowledged but not yet in memory.
struct Landing {
    acknowledged_at: Time,
    target: Span,
    bytes: Vec<u8>,
    /// Whether it may pass the writes before it.
    is_relaxed: bool,
}

#[derive(Default)]
pub struct Responder {
    expected_psn: u32,
    /// How many PSNs before the expected one were really received.
    history: u32,
    receives_taken: u16,
    /// The index of the receive that the arriving message has taken.
    receive: Option<u16>,
    /// Whether the program was told that this queue pair takes no more from its shared queue.
    has_left_srq: bool,
    /// The PSNs and results of recent atomics, which must not run twice.
    atomics: VecDeque<(u32, u64)>,
    landings: VecDeque<Landing>,
    /// When the last reply has left the port.
    pub ready_at: Time,
}

impl Responder {
    pub fn start(&mut self, psn: u32) {
        self.expected_psn = psn;
    }

    pub fn land_due(&mut self, nic: &Nic) {
        self.land_while(|landing| nic.may_land(landing.acknowledged_at));
    }

    pub fn land_all(&mut self) {
        self.land_while(|_| true);
    }

    /// Each relaxed write passes all that it may: the others that land now.
    fn land_while(&mut self, is_due: impl Fn(&Landing) -> bool) {
        let due = self.landings.iter().take_while(|it| is_due(it)).count();
        let (relaxed, strict): (Vec<_>, Vec<_>) =
            self.landings.drain(..due).partition(|it| it.is_relaxed);
        for landing in relaxed.iter().rev().chain(&strict) {
            landing.target.write(0, &landing.bytes);
        }
    }
}

impl Qp {
    pub fn respond(&mut self, request: Packet, resources: &mut Resources) -> Answer {
        let header = request.header;
        if let Err(loss) = self.check_arrival(&header, resources.nic) {
            return Answer::Lost(loss);
        }
        let behind = self.responder.expected_psn.wrapping_sub(header.psn) & PSN_MASK;
        let outcome = match Opcode::from_byte(header.opcode) {
            None => Err(invalid("its opcode is unknown")),
            Some(opcode) if behind == 0 => self.execute(opcode, request, resources),
            Some(opcode) if behind <= self.responder.history => {
                self.repeat(opcode, &header, resources)
            }
            Some(_) => Ok(Answer::Lost(Loss::WrongPsn)),
        };
        if let Ok(Answer::Done(payload)) = &outcome {
            count(&resources.nic.panel.bytes_sent, payload.len());
            if behind == 0 {
                let responder = &mut self.responder;
                responder.expected_psn = header.next_psn();
                responder.history = (responder.history + header.psn_count()).min(PSN_MASK / 2);
            }
        }
        outcome.unwrap_or_else(|failure| self.refuse(&header, failure, resources))
    }

    fn check_arrival(&self, header: &Header, nic: &Nic) -> Result<(), Loss> {
        nic.port.receives(&header.route)?;
        if !nic.is_up() {
            return Err(Loss::PortDown);
        }
        if !matches!(self.state(), State::ReadyToReceive | State::ReadyToSend) {
            return Err(Loss::NotReceiving);
        }
        let attributes = &self.attributes;
        if attributes.values.dest_qpn != header.requester
            || !attributes.route.answers(&header.route)
        {
            return Err(Loss::OtherPeer);
        }
        if !attributes.route.shares_partition(&header.route) {
            return Err(Loss::OtherPartition);
        }
        Ok(())
    }

    fn execute(
        &mut self,
        opcode: Opcode,
        request: Packet,
        resources: &mut Resources,
    ) -> Result<Answer, Failure> {
        let Packet { header, payload } = request;
        let (theirs, ours) = (header.mtu, self.attributes.mtu);
        if theirs != ours && header.message_len > theirs.min(ours) {
            return Err(invalid(format!(
                "its path MTU is {theirs} and ours is {ours}"
            )));
        }
        let needs_receive =
            opcode.is_send() || (opcode == Opcode::WriteImm && header.ends_message());
        if needs_receive && !self.take_receive(resources)? {
            count(&resources.nic.panel.rnr_naks, 1);
            let timer = self.attributes.values.min_rnr_timer;
            return Ok(Answer::NotReady { timer });
        }
        let is_relaxed = resources.regions.is_relaxed(header.remote_key);
        // With no delay, a relaxed write waits for the others of this turn, and lands before its reply leaves.
        let lands_late = opcode == Opcode::Write
            && (is_relaxed || resources.nic.panel.landing_delay_ns.load(Relaxed) != 0);
        if !lands_late {
            self.responder.land_all();
        }
        match opcode {
            Opcode::Read => return self.read(&header, resources),
            Opcode::CompareSwap | Opcode::FetchAdd => {
                return self.atomic(opcode, &header, resources);
            }
            Opcode::Send | Opcode::SendImm => self.receive(opcode, &header, &payload, resources)?,
            Opcode::Write | Opcode::WriteImm => {
                let target = self.target(&header, REMOTE_WRITE, resources)?;
                count(&resources.nic.panel.bytes_received, payload.len());
                match target {
                    Some(target) if lands_late => self.responder.landings.push_back(Landing {
                        acknowledged_at: timing::now(),
                        target,
                        bytes: payload,
                        is_relaxed,
                    }),
                    Some(target) => target.write(0, &payload),
                    None => {}
                }
                if needs_receive {
                    self.deliver(Kind::ReceivedWriteImm, &header, None, resources);
                }
            }
            Opcode::Nop => {}
        }
        Ok(Answer::Done(Vec::new()))
    }

    /// Answers a request whose first reply was lost. Only a read is carried out again.
    fn repeat(
        &self,
        opcode: Opcode,
        header: &Header,
        resources: &Resources,
    ) -> Result<Answer, Failure> {
        if opcode == Opcode::Read {
            return self.read(header, resources);
        }
        if !opcode.is_atomic() {
            return Ok(Answer::Done(Vec::new()));
        }
        let mut atomics = self.responder.atomics.iter().rev();
        match atomics.find(|(psn, _)| *psn == header.psn) {
            Some((_, old)) => Ok(Answer::Done(old.to_ne_bytes().into())),
            None => Err(invalid("it is an atomic with the PSN of another request")),
        }
    }

    /// The memory of a one-sided request's part, or `None` if the message is empty, in which case
    /// its key is not looked at.
    fn target(
        &self,
        header: &Header,
        right: u32,
        resources: &Resources,
    ) -> Result<Option<Span>, Failure> {
        let denied = |rule| Failure::new(syndrome::REMOTE_ACCESS, rule);
        let values = &self.attributes.values;
        if values.access & right == 0 {
            let name = regions::right_name(right);
            return Err(denied(format!("the queue pair does not allow {name}")));
        }
        let (depth, limit) = (header.max_rd_atomic.max(1), values.max_dest_rd_atomic);
        if right != REMOTE_WRITE && depth > limit.into() {
            return Err(invalid(format!(
                "its max_rd_atomic is {depth} and our max_dest_rd_atomic is {limit}"
            )));
        }
        if header.message_len == 0 {
            return Ok(None);
        }
        let segment = Segment {
            key: header.remote_key,
            address: header.remote_address,
            len: header.message_len as usize,
        };
        let message = resources
            .regions
            .translate(self.shape.created.pd, segment, right);
        let (offset, len) = header.part();
        Ok(Some(message.map_err(denied)?.part(offset, len)))
    }

    fn read(&self, header: &Header, resources: &Resources) -> Result<Answer, Failure> {
        let mut bytes = Vec::new();
        if let Some(source) = self.target(header, REMOTE_READ, resources)? {
            source.append_to(&mut bytes);
        }
        Ok(Answer::Done(bytes))
    }

    /// Target and result are in the host's byte order, as the kernel sets up a NIC that reports
    /// `IBV_ATOMIC_HCA`.
    fn atomic(
        &mut self,
        opcode: Opcode,
        header: &Header,
        resources: &Resources,
    ) -> Result<Answer, Failure> {
        let target = self.target(header, REMOTE_ATOMIC, resources)?;
        let word = target.as_ref().and_then(Span::atomic);
        let word = word.filter(|_| header.remote_address.is_multiple_of(8));
        let word = word.ok_or_else(|| invalid("its atomic is not aligned to 8 bytes"))?;
        let old = if opcode == Opcode::FetchAdd {
            word.fetch_add(header.swap_or_add, SeqCst)
        } else {
            let swapped = word.compare_exchange(header.compare, header.swap_or_add, SeqCst, SeqCst);
            swapped.unwrap_or_else(|found| found)
        };
        if self.responder.atomics.len() == ATOMICS_REMEMBERED {
            self.responder.atomics.pop_front();
        }
        self.responder.atomics.push_back((header.psn, old));
        Ok(Answer::Done(old.to_ne_bytes().into()))
    }

    fn receive(
        &mut self,
        opcode: Opcode,
        header: &Header,
        payload: &[u8],
        resources: &mut Resources,
    ) -> Result<(), Failure> {
        let shape = &self.shape;
        let index = self.responder.receive.expect("a receive was taken");
        let (pd, entry) = match shape.srq().map(|number| resources.srq(number)) {
            Some(srq) => (srq.pd, srq.scatter_list(index)),
            None => {
                let (ring, size) = (shape.receive_ring, shape.receive_size);
                let entry = ring.part(usize::from(index) * size % ring.len(), size);
                (shape.created.pd, entry)
            }
        };
        let list = wqe::decode_receive(entry);
        let (len, room) = (header.message_len as usize, wqe::total_len(&list));
        if len > room {
            self.fail_receive(syndrome::LOCAL_LENGTH, resources);
            return Err(invalid(format!(
                "its {len} bytes do not fit a receive of {room}"
            )));
        }
        let regions = &resources.regions;
        let spans = match regions.translate_list(pd, &list, LOCAL_WRITE, header.part()) {
            Ok(spans) => spans,
            Err(rule) => {
                self.fail_receive(syndrome::LOCAL_PROTECTION, resources);
                return Err(Failure::new(
                    syndrome::REMOTE_OPERATION,
                    format!("the receive's {rule}"),
                ));
            }
        };
        count(&resources.nic.panel.bytes_received, payload.len());
        let fits = (1..=resources.scatter_limit(shape.created.recv_cq)).contains(&len);
        let scattered = (shape.scatters_receives && fits).then_some(payload);
        if scattered.is_none() {
            regions::scatter(&spans, payload);
        }
        if header.ends_message() {
            let kind = match opcode {
                Opcode::SendImm => Kind::ReceivedSendImm,
                _ => Kind::ReceivedSend,
            };
            self.deliver(kind, header, scattered, resources);
        }
        Ok(())
    }

    /// Gives the arriving message a receive, unless it has one; returns false if none is posted.
    fn take_receive(&mut self, resources: &mut Resources) -> Result<bool, Failure> {
        if self.responder.receive.is_none() {
            self.responder.receive = match self.shape.srq() {
                Some(number) => resources.srq(number).take(),
                None => (self.receives_waiting()? > 0).then_some(self.responder.receives_taken),
            };
        }
        Ok(self.responder.receive.is_some())
    }

    fn receives_waiting(&self) -> Result<u16, Failure> {
        let waiting = self
            .shape
            .receives_posted()
            .wrapping_sub(self.responder.receives_taken);
        let entries = self.shape.receive_ring.len() / self.shape.receive_size;
        if usize::from(waiting) > entries {
            let rule = format!("receive ring overrun: {waiting} of {entries} entries are in use");
            return Err(Failure::new(syndrome::REMOTE_OPERATION, rule));
        }
        Ok(waiting)
    }

    fn refuse(
        &mut self,
        header: &Header,
        Failure { syndrome, rule }: Failure,
        resources: &mut Resources,
    ) -> Answer {
        let from = header.requester;
        self.violation(resources, format_args!("request from {from:#x}: {rule}"));
        let event = match syndrome {
            syndrome::REMOTE_ACCESS => AsyncEvent::QpAccessError,
            syndrome::INVALID_REQUEST => AsyncEvent::QpRequestError,
            _ => AsyncEvent::QpFatal,
        };
        self.raise(event, resources);
        self.enter_error(resources);
        Answer::Refused { syndrome }
    }

    pub fn flush_receives(&mut self, resources: &mut Resources) {
        if self.shape.srq().is_none() {
            for _ in 0..self.receives_waiting().unwrap_or(0) {
                self.fail_receive(syndrome::FLUSHED, resources);
            }
        } else if !std::mem::replace(&mut self.responder.has_left_srq, true) {
            if self.responder.receive.is_some() {
                self.fail_receive(syndrome::FLUSHED, resources);
            }
            self.raise(AsyncEvent::QpLastReceiveReached, resources);
        }
    }

    fn deliver(
        &mut self,
        kind: Kind,
        header: &Header,
        scattered: Option<&[u8]>,
        resources: &mut Resources,
    ) {
        let completion = Completion {
            kind,
            len: header.message_len as usize,
            immediate: if kind == Kind::ReceivedSend {
                0
            } else {
                header.immediate
            },
            source_qpn: header.requester,
            source_lid: header.route.source_lid,
            solicited: header.solicited != 0,
            scattered,
            ..self.shape.completion()
        };
        self.complete_receive(completion, resources);
    }

    fn fail_receive(&mut self, syndrome: u8, resources: &mut Resources) {
        let kind = Kind::ReceiveError;
        let completion = Completion {
            kind,
            syndrome,
            ..self.shape.completion()
        };
        self.complete_receive(completion, resources);
    }

    fn complete_receive(&mut self, mut completion: Completion, resources: &mut Resources) {
        let responder = &mut self.responder;
        completion.wqe_index = responder.receive.take().unwrap_or(responder.receives_taken);
        responder.receives_taken = responder.receives_taken.wrapping_add(1);
        resources.complete(self.shape.created.recv_cq, &completion);
    }
}

fn invalid(rule: impl Into<String>) -> Failure {
    Failure::new(syndrome::INVALID_REQUEST, rule)
}
