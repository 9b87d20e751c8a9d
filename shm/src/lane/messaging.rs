//! Messages without completions: sent and read in place, or by calls that block.

use super::book::CORE;
use super::store::Arrival;
use super::{Lane, State, Way};
use crate::abi::record::{self, MAX_EAGER};
use crate::abi::ring::{Class, Label, Record, units_for};
use crate::{
    Buffer, Error, ErrorKind, Filter, Message, Op, Peer, Received, Result, ThreadMode, View,
    ViewMut,
};

impl<M: ThreadMode> Lane<M> {
    /// Sends a message of at most [`MAX_IN_PLACE`](crate::MAX_IN_PLACE) bytes, with no completion.
    /// It is the fastest way to send.
    ///
    /// It fails with [`ErrorKind::WouldBlock`], having made progress, while the peer has no room or
    /// has not been found.
    #[inline(always)]
    pub fn try_send<'a>(&self, peer: &Peer, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        let data = data.into();
        if data.len() <= MAX_EAGER
            && let Some(way) = self.clear_way(peer)
            && push::<M>(way, tag, data)
        {
            return Ok(());
        }
        self.try_send_slowly(peer, tag, data)
    }

    #[cold]
    #[inline(never)]
    fn try_send_slowly(&self, peer: &Peer, tag: u64, data: View<'_>) -> Result<()> {
        let way = self.find_way(peer, data.len())?;
        if push::<M>(way, tag, data) {
            Ok(())
        } else {
            Err(ErrorKind::WouldBlock.into())
        }
    }

    /// As [`Lane::try_send`], but `fill` builds the message where it will travel. It must write all
    /// `len` bytes, which hold what earlier messages left, and be quick: later messages wait for it.
    #[inline]
    pub fn try_send_with(
        &self,
        peer: &Peer,
        tag: u64,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>),
    ) -> Result<()> {
        let reserve = |way| {
            let slot = match M::SHARED {
                true => Way::reserve::<true>(way, Class::Message, len),
                false => Way::reserve::<false>(way, Class::Message, len),
            };
            Some((way, slot?))
        };
        let (way, slot) = match self
            .clear_way(peer)
            .filter(|_| len <= MAX_EAGER)
            .and_then(reserve)
        {
            Some(room) => room,
            None => reserve(self.find_way(peer, len)?).ok_or(ErrorKind::WouldBlock)?,
        };
        // If `fill` panics the slot becomes padding, for which no credit would ever come.
        let refund = OnUnwind(|| {
            way.refund(units_for(len));
            way.wake();
        });
        // Bound again so that it is dropped first: the reader must be woken to free its room.
        let slot = { slot };
        fill(slot.payload());
        std::mem::forget(refund);
        slot.publish(Label {
            kind: record::MESSAGE,
            route: way.route(),
            word: tag,
        });
        way.wake();
        Ok(())
    }

    /// As [`Lane::try_send`] for each of `messages`, given as tag and bytes, until one would block.
    /// Returns how many were sent; an error means that none was.
    #[inline]
    pub fn try_send_burst<T: AsRef<[u8]>>(
        &self,
        peer: &Peer,
        messages: &[(u64, T)],
    ) -> Result<usize> {
        let mut sent = 0;
        while let Some((tag, data)) = messages.get(sent) {
            let count = self
                .clear_way(peer)
                .map_or(0, |way| push_many::<M, T>(way, &messages[sent..]));
            sent += count;
            if count == 0 {
                match self.try_send(peer, *tag, data) {
                    Ok(()) => sent += 1,
                    Err(_) if sent > 0 => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(sent)
    }

    /// Sends a message of any length, and waits until `data` is free again: for room if the message
    /// is small, and for its receiver if it is longer than [`MAX_IN_PLACE`](crate::MAX_IN_PLACE).
    #[inline(always)]
    pub fn send<'a>(&self, peer: &Peer, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        let data = data.into();
        let is_sent = data.len() <= MAX_EAGER
            && self
                .clear_way(peer)
                .is_some_and(|way| push::<M>(way, tag, data));
        if !is_sent {
            self.send_slowly(peer, tag, data)?;
        }
        if let Some(core) = &self.session.core {
            core.turn();
        }
        Ok(())
    }

    #[inline(never)]
    fn send_slowly(&self, peer: &Peer, tag: u64, data: View<'_>) -> Result<()> {
        // SAFETY: a send only reads, and `run_borrowed` ends it before `data` can go.
        let buffer = unsafe { Buffer::from_raw(data.as_ptr().cast_mut(), data.len()) };
        self.run_borrowed(Op::send_buffer(peer, tag, buffer))
            .map(drop)
    }

    fn run_borrowed(&self, op: Op<'_>) -> Result<crate::Completion> {
        // Panics, harmlessly, if this is a call from within `try_recv`.
        self.check_process().map(|()| drop(self.lock()))?;
        let abort = OnUnwind(|| std::process::abort());
        let outcome = self.run(op);
        std::mem::forget(abort);
        outcome
    }

    #[inline(always)]
    fn clear_way<'p>(&self, peer: &'p Peer) -> Option<&'p Way> {
        peer.open_way(self.id)
            .filter(|_| !self.mailbox.has_mail() && !self.birthplace.is_forked())
    }

    /// Makes progress towards a send, and gives its way if nothing but room can stop it.
    fn find_way<'p>(&self, peer: &'p Peer, len: usize) -> Result<&'p Way> {
        self.check_process()?;
        self.check_peer(peer)?;
        if len > MAX_EAGER {
            let why = format!(
                "a message sent in place may have {MAX_EAGER} bytes, not {len}; use send or post"
            );
            return Err(Error::new(ErrorKind::InvalidInput, why));
        }
        if let Some(mut state) = self.try_lock() {
            state.turn(None);
            if let Some(index) = state.book.index_of(peer) {
                state.book.dial(index);
            }
        }
        let blocked = || peer.report_loss().unwrap_or(ErrorKind::WouldBlock.into());
        // An alias is always barred once; any more is a send that has yet to reach the real peer's queue.
        let real = Some(peer.resolved()).filter(|real| peer.is(real) || peer.backlog() <= 1);
        real.and_then(|real| real.open_way(self.id))
            .ok_or_else(blocked)
    }

    /// Has `read` read the first message that passes `filter` where it lies, if one has come and no
    /// posted receive takes it. It is the fastest way to receive.
    ///
    /// A message longer than [`MAX_IN_PLACE`](crate::MAX_IN_PLACE) gives [`ErrorKind::Truncated`],
    /// and stays for a receive with a buffer.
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
        let (mut read, mut result) = (Some(read), None);
        self.read(&mut self.lock(), &filter, 1, |message| {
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
        self.read(&mut self.lock(), &filter, most, read)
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
        let (mut read, mut state) = (Some(read), self.lock());
        // An answer that comes within a microsecond is taken with the least work after its arrival.
        for _ in 0..4 {
            if !state.book.stocked.is_empty() {
                break;
            }
            let (most, mut result) = (state.credit.min(1) as usize, None);
            state.read_current(&filter, most, &mut |message| {
                result = read.take().map(|read| read(message))
            });
            if let Some(result) = result {
                return Ok(result);
            }
            if !state.turn(Some(&filter)) {
                if !self.lingers() {
                    break;
                }
                state.linger();
            }
        }
        drop(state);
        self.await_message(filter, read)
    }

    #[inline(never)]
    fn await_message<R>(
        &self,
        filter: Filter<'_>,
        mut read: Option<impl FnOnce(Message<'_>) -> R>,
    ) -> Result<R> {
        let outcome = self.wait_for(self.timeout(), |state| {
            let mut result = None;
            let count = self.read(state, &filter, 1, |message| {
                result = read.take().map(|read| read(message))
            });
            count.map(|_| result).transpose()
        });
        match (outcome, read) {
            (Some(Err(error)), Some(read)) if error.kind() == ErrorKind::Truncated => {
                let Received { peer, tag, data } = self.recv(filter)?;
                Ok(read(Message {
                    peer: &peer,
                    tag,
                    data: (&data).into(),
                }))
            }
            (Some(outcome), _) => outcome,
            (None, _) => Err(match filter.peer {
                Some(peer) => {
                    Error::from(ErrorKind::TimedOut).because(self.lock().book.explain_wait(peer))
                }
                None => ErrorKind::TimedOut.into(),
            }),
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

    #[inline(always)]
    fn read(
        &self,
        state: &mut State,
        filter: &Filter<'_>,
        most: usize,
        mut read: impl FnMut(Message<'_>),
    ) -> Result<usize> {
        let (mut count, mut has_turned) = (0, false);
        while count < most {
            if let Some((index, position)) = state.book.find_stored(filter) {
                match state.read_stored(index, position, &mut read) {
                    Ok(()) => count += 1,
                    Err(_) if count > 0 => break,
                    Err(error) => return Err(error),
                }
                continue;
            }
            let allowed = (most - count).min(state.credit as usize);
            let got = state.read_current(filter, allowed, &mut read);
            count += got;
            if got == allowed && got > 0 {
                continue;
            }
            if has_turned || count > 0 {
                break;
            }
            state.turn(Some(filter));
            has_turned = true;
        }
        if count == 0 && (filter.peer.is_some() || !state.book.stocked.is_empty()) {
            self.check_source(state, filter.peer)?;
        }
        Ok(count)
    }

    /// Finds out whether a message that has not come still can.
    #[inline]
    fn check_source(&self, state: &mut State, peer: Option<&Peer>) -> Result<()> {
        if let Some(peer) = peer.filter(|peer| peer.open_way(self.id).is_none()) {
            self.check_peer(peer)?;
            peer.report_loss().map_or(Ok(()), Err)?;
            state
                .book
                .index_of(peer)
                .into_iter()
                .for_each(|index| state.book.dial(index));
        }
        if state.book.stocked.is_empty() {
            Ok(())
        } else {
            state.book.stall(peer).map_or(Ok(()), Err)
        }
    }
}

impl State {
    /// Reads up to `most` messages from the head of the ring in which one was last found.
    #[inline(always)]
    fn read_current(
        &mut self,
        filter: &Filter<'_>,
        most: usize,
        read: &mut impl FnMut(Message<'_>),
    ) -> usize {
        let (ring, book) = (self.current, &mut self.book);
        let Some(inlet) = self.rings.get(ring) else {
            return 0;
        };
        let mut count = 0;
        while count < most
            && let Ok(Some(Record { label, payload })) = inlet.ring().peek()
            && label.kind == record::MESSAGE
            && filter.takes_tag(label.word)
            && let Some(index) = book.sender(ring, label.route)
            && book.first_receive(index, label.word).is_none()
            && let peer = &book.link(index).peer
            && filter.takes_from(peer)
        {
            read(Message {
                peer,
                tag: label.word,
                data: payload,
            });
            if ring == CORE {
                book.count_inflow(index, payload.len());
            }
            inlet.ring().advance();
            count += 1;
        }
        inlet.release();
        self.credit -= count as u32;
        count
    }

    fn read_stored(
        &mut self,
        index: usize,
        position: usize,
        read: &mut impl FnMut(Message<'_>),
    ) -> Result<()> {
        let link = self.book.link(index);
        match link.store.get(position) {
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
        self.book.note_removal(index);
        Ok(())
    }
}

#[inline(always)]
fn push<M: ThreadMode>(way: &Way, tag: u64, data: View<'_>) -> bool {
    match M::SHARED {
        true => way.push::<true>(Class::Message, record::MESSAGE, tag, data),
        false => way.push::<false>(Class::Message, record::MESSAGE, tag, data),
    }
}

/// Sends the first few messages with one claim on the ring, and says how many; 0 if there is no room.
#[inline(always)]
fn push_many<M: ThreadMode, T: AsRef<[u8]>>(way: &Way, messages: &[(u64, T)]) -> usize {
    let (mut units, mut count) = (0, 0);
    for (_, data) in messages {
        let (len, more) = (data.as_ref().len(), units + units_for(data.as_ref().len()));
        if len > MAX_EAGER || more > units_for(MAX_EAGER) {
            break;
        }
        (units, count) = (more, count + 1);
    }
    let has_credit = count > 0
        && if M::SHARED {
            way.take_credit::<true>(Class::Message, units)
        } else {
            way.take_credit::<false>(Class::Message, units)
        };
    if !has_credit {
        return 0;
    }
    let route = way.route();
    let records = messages[..count].iter().map(|(tag, data)| Record {
        label: Label {
            kind: record::MESSAGE,
            route,
            word: *tag,
        },
        payload: data.into(),
    });
    let is_sent = if M::SHARED {
        way.ring().push_all::<true>(units, records)
    } else {
        way.ring().push_all::<false>(units, records)
    };
    if !is_sent {
        way.refund(units);
        return 0;
    }
    way.wake();
    count
}

/// Runs a closure if it is dropped and not forgotten.
struct OnUnwind<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnUnwind<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
