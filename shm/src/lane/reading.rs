//! Receiving without completions: messages read in place, or by calls that block.

use super::explaining::Caller;
use super::store::{Arrival, Body, Header, Stored};
use super::worker::CORE;
use super::{Lane, State};
use crate::abi::record::{self, MAX_EAGER, Run};
use crate::abi::ring::Record;
use crate::{Buffer, Error, ErrorKind, Filter, Message, Op, Peer, Received, Result, ThreadMode};

impl<M: ThreadMode> Lane<M> {
    /// Has `read` read the first message that passes `filter` where it lies, if one has come and no
    /// posted receive takes it. It is the fastest way to receive.
    ///
    /// A message longer than [`MAX_IN_PLACE`](crate::MAX_IN_PLACE) gives [`ErrorKind::Truncated`]
    /// once, and stays for a receive with a buffer.
    ///
    /// # Panics
    /// If `read` calls this lane for anything but [`Lane::try_send`] and its variants.
    #[inline(always)]
    pub fn try_recv<R>(
        &self,
        filter: Filter<'_>,
        read: impl FnOnce(Message<'_>) -> R,
    ) -> Result<Option<R>> {
        self.check_process()?;
        let mut state = self.lock();
        match state.read_next(&filter, read) {
            Ok(result) => Ok(Some(result)),
            // The copies keep the filter and the fast path's result in registers.
            Err(read) => Ok(self.read_one(&mut state, &{ filter }, MAX_EAGER, &mut Some(read))?),
        }
    }

    /// Takes `read` if there is a message for it.
    #[inline(never)]
    fn read_one<R>(
        &self,
        state: &mut State,
        filter: &Filter<'_>,
        room: usize,
        read: &mut Option<impl FnOnce(Message<'_>) -> R>,
    ) -> Result<Option<R>> {
        let mut result = None;
        self.read(state, filter, room, 1, |message| {
            result = read.take().map(|read| read(message))
        })?;
        Ok(result)
    }

    /// As [`Lane::try_recv`], for up to `most` messages. Returns how many were read; an error means
    /// that none was.
    #[inline]
    pub fn try_recv_burst(
        &self,
        filter: Filter<'_>,
        most: usize,
        read: impl FnMut(Message<'_>),
    ) -> Result<usize> {
        self.check_process()?;
        self.read(&mut self.lock(), &filter, MAX_EAGER, most, read)
    }

    /// Waits for a message of any length, and has `read` read it: in place if it is small.
    ///
    /// # Panics
    /// As [`Lane::try_recv`] does.
    #[inline(always)]
    pub fn recv_with<R>(
        &self,
        filter: Filter<'_>,
        read: impl FnOnce(Message<'_>) -> R,
    ) -> Result<R> {
        self.check_process()?;
        let (mut read, mut state) = (read, self.lock());
        // An answer that comes within a microsecond is taken with the least work after its arrival.
        for _ in 0..4 {
            read = match state.read_next(&filter, read) {
                Ok(result) => return Ok(result),
                Err(read) => read,
            };
            if !self.lingers() || !state.may_read_directly() {
                break;
            }
            if !state.turn(Some(&{ filter })) {
                state.linger();
            }
        }
        drop(state);
        self.await_message(filter, Some(read))
    }

    #[inline(never)]
    fn await_message<R>(
        &self,
        filter: Filter<'_>,
        mut read: Option<impl FnOnce(Message<'_>) -> R>,
    ) -> Result<R> {
        let mut caller = Caller::new(self);
        let outcome = self.wait_for(self.timeout(), |state| {
            let outcome = self
                .read_one(state, &filter, usize::MAX, &mut read)
                .transpose();
            if outcome.is_none() {
                caller.note_miss(&mut state.worker, &filter);
            }
            outcome
        });
        match (outcome, read) {
            (Some(Err(error)), Some(read)) if error.kind() == ErrorKind::Truncated => {
                drop(caller);
                let Received { peer, tag, data } = self.recv(filter)?;
                Ok(read(Message {
                    peer: &peer,
                    tag,
                    data: (&data).into(),
                }))
            }
            (Some(outcome), _) => outcome,
            (None, _) => Err(caller.time_out(&filter)),
        }
    }

    /// Waits for a message of any length.
    pub fn recv(&self, filter: Filter<'_>) -> Result<Received> {
        let completion = self.run(Op::recv(filter, Vec::new()))?;
        Ok(Received {
            peer: completion.peer.expect("a message has a sender"),
            tag: completion.tag,
            data: completion
                .buffer
                .and_then(Buffer::into_vec)
                .unwrap_or_default(),
        })
    }

    /// Waits for a message that fits into `buffer`. The completion says who sent how much.
    pub fn recv_into(&self, filter: Filter<'_>, buffer: &mut [u8]) -> Result<crate::Completion> {
        // SAFETY: `run_borrowed` ends the receive while `buffer` is still borrowed, and the handle
        // to it is dropped below.
        let buffer = unsafe { Buffer::from_raw(buffer.as_mut_ptr(), buffer.len()) };
        let completion = self.run_borrowed(Op::recv(filter, buffer))?;
        Ok(crate::Completion {
            buffer: None,
            ..completion
        })
    }

    /// Gives back a message that a receive has delivered, for the next receive that takes it. It goes
    /// before the later messages of its sender that no receive has met. `arrival` is its completion's.
    #[doc(hidden)]
    pub fn unreceive(&self, peer: &Peer, tag: u64, arrival: u64, data: Vec<u8>) -> Result<()> {
        self.check_process()?;
        self.check_peer(peer)?;
        let mut state = self.lock();
        state.read_events();
        let index = state.worker.link_for_store(peer);
        let header = Header {
            tag,
            number: arrival,
            has_truncated: false,
            stored: Default::default(),
            is_claimed: false,
        };
        state.worker.put_back(
            index,
            Stored {
                header,
                body: Body::Returned(data),
            },
        );
        state.worker.drop_if_spent(index);
        Ok(())
    }

    /// `room` is the longest message that the caller can go on to receive in another way.
    #[inline(always)]
    fn read(
        &self,
        state: &mut State,
        filter: &Filter<'_>,
        room: usize,
        most: usize,
        mut read: impl FnMut(Message<'_>),
    ) -> Result<usize> {
        if !state.worker.gated.is_empty() && state.worker.holds_receive() {
            state.turn(None);
            return Ok(0);
        }
        let (mut count, mut has_turned) = (0, false);
        while count < most {
            if let Some((index, position)) = state.worker.find_stored(filter, room) {
                match state.read_stored(index, position, &mut read) {
                    Ok(()) => count += 1,
                    Err(_) if count > 0 => break,
                    Err(error) => {
                        state.worker.link(index).store.note_truncation(position);
                        return Err(error);
                    }
                }
                continue;
            }
            count += state.read_current(filter, most - count, &mut read);
            if has_turned || count > 0 {
                break;
            }
            state.turn(Some(filter));
            has_turned = true;
        }
        if count == 0 && (filter.peer.is_some() || !state.worker.stocked.is_empty()) {
            self.check_source(state, filter.peer)?;
        }
        Ok(count)
    }

    /// Finds out whether a message that has not come still can.
    #[inline]
    pub(super) fn check_source(&self, state: &mut State, peer: Option<&Peer>) -> Result<()> {
        if let Some(peer) = peer.filter(|peer| peer.open_way(self.id).is_none()) {
            self.check_peer(peer)?;
            peer.report_loss().map_or(Ok(()), Err)?;
            state
                .worker
                .index_of(peer)
                .into_iter()
                .for_each(|index| state.worker.dial(index));
        }
        if state.worker.stocked.is_empty() {
            Ok(())
        } else {
            state.worker.stall(peer).map_or(Ok(()), Err)
        }
    }
}

impl State {
    /// Whether a message in the ring that was last in use needs no matching.
    #[inline(always)]
    fn may_read_directly(&self) -> bool {
        self.current != CORE
            && self.worker.stocked.is_empty()
            && self.worker.receives.is_empty()
            && self.worker.gated.is_empty()
    }

    /// The fast path: reads a lone message from the direct ring that was last in use, or gives
    /// `read` back.
    #[inline(always)]
    fn read_next<R, F>(&mut self, filter: &Filter<'_>, read: F) -> Result<R, F>
    where
        F: FnOnce(Message<'_>) -> R,
    {
        let mut read = Some(read);
        if self.credit > 0
            && self.may_read_directly()
            && let Some(inlet) = self.rings.get(self.current)
            && let Some(Some(link)) = self.worker.links.get(self.current)
            && filter.takes_from(&link.peer)
            && let Some(result) = inlet.ring().take_kind(
                record::MESSAGE,
                #[inline(always)]
                |record| {
                    let (peer, tag, data) = (&link.peer, record.label.word, record.payload);
                    let read = read.take_if(|_| filter.takes_tag(tag))?;
                    Some(read(Message { peer, tag, data }))
                },
            )
        {
            self.credit -= 1;
            inlet.release();
            return Ok(result);
        }
        Err(read.expect("it is taken only for a result"))
    }

    /// Reads up to `most` messages from the head of the ring in which one was last found.
    #[inline(always)]
    fn read_current(
        &mut self,
        filter: &Filter<'_>,
        most: usize,
        read: &mut impl FnMut(Message<'_>),
    ) -> usize {
        let (ring, worker) = (self.current, &mut self.worker);
        let Some(inlet) = self.rings.get(ring) else {
            return 0;
        };
        let mut count = 0;
        while count < most
            && self.credit > 0
            && let Ok(Some(Record { label, payload })) = inlet.ring().peek()
            && matches!(label.kind, record::MESSAGE | record::RUN)
            && filter.takes_tag(label.word)
            && let Some(index) = worker.sender(ring, label.route)
            && worker.receives.first(index, label.word).is_none()
            && let link = worker.link(index)
            && filter.takes_from(&link.peer)
        {
            let (peer, tag) = (&link.peer, label.word);
            if label.kind == record::MESSAGE {
                let data = payload;
                read(Message { peer, tag, data });
                count += 1;
            } else {
                let Some(mut run) = Run::of(payload, link.run_taken) else {
                    break;
                };
                while count < most
                    && let Some(data) = run.next()
                {
                    read(Message { peer, tag, data });
                    link.run_taken += data.len();
                    count += 1;
                }
                if run.has_more() {
                    break;
                }
                link.run_taken = 0;
            }
            if ring == CORE {
                worker.count_inflow(index, payload.len());
            }
            inlet.ring().advance();
            self.credit -= 1;
        }
        inlet.release();
        count
    }

    fn read_stored(
        &mut self,
        index: usize,
        position: usize,
        read: &mut impl FnMut(Message<'_>),
    ) -> Result<()> {
        let link = self.worker.link(index);
        let stored = link.store.get(position);
        match (stored.header.tag, stored.arrival()) {
            (tag, Arrival::Whole(data)) => read(Message {
                peer: &link.peer,
                tag,
                data,
            }),
            (_, Arrival::Offer(offer)) => {
                let why = format!(
                    "a message of {} bytes cannot be read in place; use recv or post",
                    offer.len
                );
                return Err(Error::new(ErrorKind::Truncated, why));
            }
        }
        link.store.remove(position);
        self.worker.note_removal(index);
        Ok(())
    }
}
