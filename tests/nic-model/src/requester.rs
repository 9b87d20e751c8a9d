//! The sending half of a queue pair: fetches work requests, sends them, and retries go-back-N.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use zerocopy::FromZeros;

use crate::attributes::{State, rnr_delay};
use crate::context::Resources;
use crate::cq::{Completion, Failure, Kind, syndrome};
use crate::doorbell::Fetched;
use crate::events::AsyncEvent;
use crate::fabric::Fabric;
use crate::host::{Nic, count};
use crate::packet::{Answer, CHUNK, Header, Loss, Packet, Verdict};
use crate::qp::Qp;
use crate::regions::{LOCAL_READ, LOCAL_WRITE, scatter};
use crate::timing::{self, Time};
use crate::wqe::{self, BLOCK, Opcode, SendRequest};

/// The PSNs that may be unanswered, in packets of the path's MTU, beyond those that fill the link.
const WINDOW: u32 = 256;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// A fetched work request.
struct Work {
    index: u16,
    blocks: u16,
    fetched_at: Time,
    request: SendRequest,
    /// The syndrome with which it completes once everything before it has.
    doom: Option<u8>,
}

/// A position in the stream of requests.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// Counted from the oldest work request.
    work: usize,
    offset: usize,
    psn: u32,
}

#[derive(Default)]
enum Pace {
    #[default]
    Sending,
    /// Waiting to send again from the oldest unanswered request.
    RetryAt(Instant),
    FailAt(Instant, u8, &'static str),
    /// A request was lost and the queue pair has no timeout.
    Stuck,
}

#[derive(Default)]
pub struct Requester {
    queue: VecDeque<Work>,
    /// The first block not fetched.
    fetched: u16,
    /// The first block that no completion has given back to the program.
    released: u16,
    sent: Cursor,
    answered: Cursor,
    attempt: u64,
    pace: Pace,
    retries: u8,
    rnr_retries: u8,
    /// No packet leaves before this: the end of the last, or the event that the next waited for.
    ready_at: Time,
}

impl Requester {
    pub fn start(&mut self, psn: u32) {
        self.answered.psn = psn;
        self.go_back(Pace::Sending);
    }

    fn go_back(&mut self, pace: Pace) {
        // Unique in the process, so that replies from before a reset match nothing either.
        static ATTEMPTS: AtomicU64 = AtomicU64::new(1);
        self.attempt = ATTEMPTS.fetch_add(1, Relaxed);
        self.sent = self.answered;
        self.pace = pace;
    }

    /// When the link lets the next packet go, if that is what it waits for.
    pub fn next_due(&self) -> Option<Time> {
        (self.sent.work < self.queue.len() && self.ready_at > timing::now())
            .then_some(self.ready_at)
    }

    fn wait_until(&mut self, time: Time) {
        self.ready_at = self.ready_at.max(time);
    }

    fn unanswered(&self) -> u32 {
        self.sent.psn.wrapping_sub(self.answered.psn) & crate::packet::PSN_MASK
    }
}

impl Qp {
    /// Takes the requests that the doorbell record announces, and adds their bytes to `fetched`.
    pub fn fetch(&mut self, resources: &mut Resources, fetched: &mut Vec<Fetched>) {
        let posted = self.shape.blocks_posted();
        // After a reset the record is stale until the provider has cleared it.
        if self.state() == State::Reset || posted == self.requester.fetched {
            return;
        }
        let ring_blocks = self.shape.send_ring.len() / BLOCK;
        let in_use = posted.wrapping_sub(self.requester.released);
        let already = self.requester.fetched.wrapping_sub(self.requester.released);
        if usize::from(in_use) > ring_blocks || in_use < already {
            let rule = format!("send ring overrun: {in_use} of {ring_blocks} blocks are in use");
            self.violation(resources, rule);
            self.raise(AsyncEvent::QpFatal, resources);
            self.enter_error(resources);
            (self.requester.fetched, self.requester.released) = (posted, posted);
            return;
        }
        while self.requester.fetched != posted {
            let index = self.requester.fetched;
            let bytes = wqe::copy_request(self.shape.send_ring, index);
            let work = self.admit(&bytes, index, posted.wrapping_sub(index), resources);
            self.requester.fetched = index.wrapping_add(work.blocks);
            self.requester.queue.push_back(work);
            fetched.push((self.shape.qpn, bytes));
        }
    }

    fn admit(&self, bytes: &[u8], index: u16, announced: u16, resources: &Resources) -> Work {
        count(&resources.nic.panel.work_requests, 1);
        let blocks = bytes.len().div_ceil(BLOCK) as u16;
        let refuse = |rule| Err(Failure::new(syndrome::LOCAL_QP_OPERATION, rule));
        let decoded = match self.state() {
            _ if blocks > announced => refuse("the doorbell record ends inside it".to_owned()),
            State::ReadyToSend | State::Error => wqe::decode(bytes, self.shape.qpn, index),
            state => refuse(format!("it was posted in state {state:?}")),
        };
        let (request, doom) = match decoded {
            Ok(request) if self.state() == State::Error => (request, None),
            Ok(request) => (request, resources.nic.injected_failure()),
            Err(Failure { syndrome, rule }) => {
                self.violation(resources, format_args!("request {index}: {rule}"));
                (SendRequest::default(), Some(syndrome))
            }
        };
        Work {
            index,
            blocks: blocks.min(announced),
            fetched_at: timing::now(),
            request,
            doom,
        }
    }

    /// Sends what the window allows; returns whether anything happened.
    pub fn transmit(&mut self, resources: &mut Resources, fabric: &mut Fabric) -> bool {
        match self.requester.pace {
            Pace::Sending => {}
            Pace::RetryAt(time) if time <= Instant::now() => {
                self.requester.pace = Pace::Sending;
                self.requester.wait_until(timing::now());
            }
            Pace::FailAt(time, syndrome, reason) if time <= Instant::now() => {
                let qpn = self.shape.qpn;
                resources
                    .nic
                    .note(format_args!("queue pair {qpn:#x}: retries spent: {reason}"));
                self.fail_oldest(syndrome, resources);
                return true;
            }
            _ => return false,
        }
        let mut busy = false;
        while self.transmit_next(resources, fabric) {
            busy = true;
        }
        busy
    }

    fn transmit_next(&mut self, resources: &mut Resources, fabric: &mut Fabric) -> bool {
        let Requester { queue, sent, .. } = &self.requester;
        let sent = *sent;
        let Some(work) = queue.get(sent.work) else {
            return false;
        };
        let (nic, now) = (resources.nic, timing::now());
        if !nic.is_due(work.fetched_at) {
            self.requester.wait_until(now);
            return false;
        }
        let reads_in_flight = || {
            let earlier = queue.range(..sent.work);
            earlier.filter(|it| it.request.opcode.fetches()).count()
        };
        let most_reads = usize::from(self.attributes.values.max_rd_atomic.max(1));
        // With one packet each on the link or waiting for it, queue pairs take turns.
        let ready_at = self.requester.ready_at.max(work.fetched_at);
        if ready_at > now
            || self.requester.unanswered() >= self.window(nic)
            || (work.request.fenced && reads_in_flight() > 0)
            || (work.request.opcode.fetches() && reads_in_flight() >= most_reads)
        {
            return false;
        }
        if work.doom.is_some() || work.request.opcode == Opcode::Nop {
            match work.doom {
                _ if sent.work > 0 => return false,
                Some(syndrome) => self.fail_oldest(syndrome, resources),
                None => self.complete_oldest(None, resources),
            }
            return true;
        }
        let mut packet = match self.packet(&work.request, resources) {
            Ok(packet) => packet,
            Err(rule) => {
                self.violation(resources, format_args!("request {}: {rule}", work.index));
                self.requester.queue[sent.work].doom = Some(syndrome::LOCAL_PROTECTION);
                return true;
            }
        };
        if !resources.nic.is_up() {
            self.lose(Loss::PortDown);
            return false;
        }
        let passage = self.passage(packet.payload.len(), packet.header.local_key, resources);
        (self.requester.ready_at, packet.header.reaches_at) = nic.depart(ready_at, passage);
        if fabric.request(&packet).is_err() {
            self.lose(Loss::NoProcess);
            return false;
        }
        count(&resources.nic.panel.bytes_sent, packet.payload.len());
        let ends = packet.header.ends_message();
        self.requester.sent = Cursor {
            work: sent.work + usize::from(ends),
            offset: if ends { 0 } else { sent.offset + CHUNK },
            psn: packet.header.next_psn(),
        };
        true
    }

    fn window(&self, nic: &Nic) -> u32 {
        const MOST: f64 = (1 << 20) as f64;
        let packets = match nic.timing.bytes_in_flight() {
            Some(bytes) => 4.0 * bytes / f64::from(self.attributes.mtu.max(1)),
            None if nic.timing.is_timed() => MOST,
            None => 0.0,
        };
        WINDOW + packets.min(MOST) as u32
    }

    /// The next part of `request`. Its payload is read now, however long ago it was posted.
    fn packet(&self, request: &SendRequest, resources: &Resources) -> Result<Packet, String> {
        let Cursor { offset, psn, .. } = self.requester.sent;
        let len = CHUNK.min(request.len - offset);
        let fetches = request.opcode.fetches();
        let right = if fetches { LOCAL_WRITE } else { LOCAL_READ };
        let inline = request.inline.get(offset..).unwrap_or_default();
        let part = (
            offset.saturating_sub(request.inline.len()),
            len - inline.len(),
        );
        let pd = self.shape.created.pd;
        let spans = resources
            .regions
            .translate_list(pd, &request.list, right, part)?;
        let mut payload = inline.to_vec();
        if !fetches {
            spans.iter().for_each(|span| span.append_to(&mut payload));
        }
        let header = Header {
            route: self.attributes.route,
            attempt: self.requester.attempt,
            remote_address: request.remote_address,
            swap_or_add: request.swap_or_add,
            compare: request.compare,
            remote_key: request.remote_key,
            local_key: request.list.first().map_or(0, |segment| segment.key),
            immediate: request.immediate,
            requester: self.shape.qpn,
            responder: self.attributes.values.dest_qpn,
            psn,
            mtu: self.attributes.mtu,
            message_len: request.len as u32,
            offset: offset as u32,
            len: len as u32,
            max_rd_atomic: self.attributes.values.max_rd_atomic.into(),
            opcode: request.opcode as u8,
            solicited: request.solicited.into(),
            verdict: Verdict::None,
            ..Header::new_zeroed()
        };
        Ok(Packet { header, payload })
    }

    pub fn take_reply(&mut self, reply: Packet, arrived_at: Time, resources: &mut Resources) {
        let header = reply.header;
        if header.attempt != self.requester.attempt || self.state() != State::ReadyToSend {
            return;
        }
        self.requester.wait_until(arrived_at);
        match Answer::of_reply(reply) {
            _ if !resources.nic.is_up() => self.lose(Loss::PortDown),
            _ if resources.nic.panel.lose_replies.load(Relaxed) != 0 => self.lose(Loss::ReplyLost),
            Some(Answer::Done(payload)) => self.take_answered(&header, &payload, resources),
            Some(Answer::NotReady { timer }) => self.wait_for_receiver(rnr_delay(timer)),
            Some(Answer::Refused { syndrome }) => self.fail_oldest(syndrome, resources),
            Some(Answer::Lost(loss)) => self.lose(loss),
            None => self.fail_oldest(syndrome::BAD_RESPONSE, resources),
        }
    }

    fn take_answered(&mut self, header: &Header, payload: &[u8], resources: &mut Resources) {
        let Some(Work { request, index, .. }) = self.requester.queue.front() else {
            return;
        };
        let mut scattered = None;
        if request.opcode.fetches() {
            let (pd, regions) = (self.shape.created.pd, &resources.regions);
            let spans = match regions.translate_list(pd, &request.list, LOCAL_WRITE, header.part())
            {
                Ok(spans) => spans,
                Err(rule) => {
                    self.violation(resources, format_args!("request {index}: {rule}"));
                    return self.fail_oldest(syndrome::LOCAL_PROTECTION, resources);
                }
            };
            count(&resources.nic.panel.bytes_received, payload.len());
            let fits =
                (1..=resources.scatter_limit(self.shape.created.send_cq)).contains(&request.len);
            if self.shape.scatters_replies && request.signalled && fits {
                scattered = Some(payload);
            } else {
                scatter(&spans, payload);
            }
        }
        let requester = &mut self.requester;
        (requester.retries, requester.rnr_retries) = (0, 0);
        requester.answered.psn = header.next_psn();
        requester.answered.offset += CHUNK;
        if header.ends_message() {
            requester.answered.offset = 0;
            requester.sent.work -= 1;
            self.complete_oldest(scattered, resources);
        }
    }

    /// The process that was to answer this queue pair's requests has gone.
    pub fn peer_gone(&mut self) {
        if self.state() == State::ReadyToSend && self.requester.unanswered() > 0 {
            self.lose(Loss::NoProcess);
        }
    }

    fn lose(&mut self, loss: Loss) {
        let requester = &mut self.requester;
        let pace = match self.attributes.ack_timeout().map(|it| Instant::now() + it) {
            None => Pace::Stuck,
            Some(time) if requester.retries < self.attributes.values.retry_count => {
                requester.retries += 1;
                Pace::RetryAt(time)
            }
            Some(time) => Pace::FailAt(time, syndrome::RETRIES_SPENT, loss.reason()),
        };
        requester.go_back(pace);
    }

    fn wait_for_receiver(&mut self, delay: Duration) {
        let (requester, limit) = (&mut self.requester, self.attributes.values.rnr_retry);
        let pace = if limit == RNR_RETRY_FOR_EVER || requester.rnr_retries < limit {
            requester.rnr_retries = requester.rnr_retries.saturating_add(1);
            Pace::RetryAt(Instant::now() + delay)
        } else {
            let reason = "the peer has posted no receive";
            Pace::FailAt(Instant::now(), syndrome::RNR_RETRIES_SPENT, reason)
        };
        requester.go_back(pace);
    }

    fn complete_oldest(&mut self, scattered: Option<&[u8]>, resources: &mut Resources) {
        if let Some(work) = self.requester.queue.pop_front()
            && work.request.signalled
        {
            let len = work.request.len;
            let completion = Completion {
                len,
                scattered,
                ..self.shape.completion()
            };
            self.report(&work, completion, resources);
        }
    }

    fn fail_oldest(&mut self, syndrome: u8, resources: &mut Resources) {
        if let Some(work) = self.requester.queue.pop_front() {
            self.report_error(&work, syndrome, resources);
        }
        self.enter_error(resources);
    }

    pub fn flush_sends(&mut self, resources: &mut Resources) {
        self.requester.pace = Pace::Sending;
        while let Some(work) = self.requester.queue.pop_front() {
            self.report_error(&work, syndrome::FLUSHED, resources);
        }
    }

    fn report_error(&mut self, work: &Work, syndrome: u8, resources: &mut Resources) {
        let kind = Kind::RequestError;
        let completion = Completion {
            kind,
            syndrome,
            ..self.shape.completion()
        };
        self.report(work, completion, resources);
    }

    fn report(&mut self, work: &Work, mut completion: Completion, resources: &mut Resources) {
        self.requester.released = work.index.wrapping_add(work.blocks);
        completion.wqe_index = work.index;
        completion.wqe_opcode = work.request.opcode as u8;
        resources.complete(self.shape.created.send_cq, &completion);
    }
}
