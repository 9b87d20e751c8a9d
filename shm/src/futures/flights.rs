//! What the futures of one lane share with its driver: the operations in flight, and the line of
//! those that cannot be posted yet.

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, Waker};

use crate::abi::clock::Moment;
use crate::abi::record::MAX_DEPTH;
use crate::op::What;
use crate::{Buffer, Client, Completion, Error, Lane, Op, OpId, Result, ThreadMode};

/// Of so many operations that end at once, one makes its task yield, so that a busy task starves no
/// other.
const BUDGET: u32 = 64;

pub(super) struct Shared<M: ThreadMode>(Mutex<Flights<M>>);

pub(super) struct Flights<M: ThreadMode> {
    /// For the driver, which must not keep the lane open. It holds this only under the lock.
    pub client: Weak<Client<M>>,
    /// By the context that each was posted with.
    places: Vec<Place>,
    free: Vec<usize>,
    /// How many of them the lane has.
    in_lane: usize,
    /// The local regions of the dropped operations that have not ended, each with its operation's place.
    unsettled: Vec<(u128, usize)>,
    /// By their tickets, which rise.
    line: BTreeMap<u64, (Option<Waker>, Moment)>,
    tickets: u64,
    /// No deadline in the line is earlier.
    pub alarm: Moment,
    /// The driver's, while it sleeps.
    pub driver: Option<Waker>,
    pub has_driver: bool,
    /// Whether a future has done anything since the driver last looked.
    pub is_active: bool,
    ended_at_once: u32,
    /// Woken once the lock is free, since a waker may do anything.
    woken: Vec<Waker>,
}

enum Place {
    Free,
    Posted(OpId, Option<Waker>),
    Done(Completion),
    Dropped { id: OpId, is_receive: bool },
}

/// What must be known of an operation to clear up after it.
#[derive(Default)]
pub(super) struct Traits {
    is_receive: bool,
    /// The ids of its local regions. One alone needs no allocation.
    regions: (Option<u128>, Vec<u128>),
}

impl Traits {
    pub fn of(op: &Op<'_>) -> Self {
        let (mut first, mut others) = (None, Vec::new());
        op.has_region(|region| {
            others.extend(first.replace(region.key().id));
            false
        });
        Self {
            is_receive: matches!(op.what, What::Recv { .. } | What::Claimed { .. }),
            regions: (first, others),
        }
    }
}

impl<M: ThreadMode> Shared<M> {
    pub fn new(client: &Arc<Client<M>>) -> Self {
        Self(Mutex::new(Flights {
            client: Arc::downgrade(client),
            places: Vec::new(),
            free: Vec::new(),
            in_lane: 0,
            unsettled: Vec::new(),
            line: BTreeMap::new(),
            tickets: 0,
            alarm: Moment::NEVER,
            driver: None,
            has_driver: true,
            is_active: false,
            ended_at_once: 0,
            woken: Vec::new(),
        }))
    }

    pub fn lock(&self) -> Guard<'_, M> {
        Guard(Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl<M: ThreadMode> Flights<M> {
    fn stir_driver(&mut self) {
        self.is_active = true;
        self.woken.extend(self.driver.take());
    }

    /// Says whether one more operation may end without a yield.
    pub fn spend_budget(&mut self) -> bool {
        self.ended_at_once = (self.ended_at_once + 1) % BUDGET;
        self.ended_at_once != 0
    }

    /// Tries `send`, unless that would overtake another operation or it is time to yield.
    pub fn send_at_once(&mut self, send: impl FnOnce() -> bool) -> bool {
        self.stir_driver();
        self.has_driver
            && self.line.is_empty()
            && self.ended_at_once + 1 < BUDGET
            && send()
            && self.spend_budget()
    }

    /// Whether an operation may be posted now. One with a `ticket` is in the line.
    pub fn admits(&self, ticket: Option<u64>, op: &Op<'_>) -> bool {
        self.line.keys().next().copied() == ticket
            && self.in_lane < MAX_DEPTH
            && !op.has_region(|region| self.unsettled.iter().any(|it| it.0 == region.key().id))
    }

    /// Takes a place in the line, or keeps the one that `ticket` names.
    pub fn queue(&mut self, ticket: Option<u64>, waker: &Waker, deadline: Moment) -> u64 {
        self.tickets += 1;
        let ticket = ticket.unwrap_or(self.tickets);
        self.line.insert(ticket, (Some(waker.clone()), deadline));
        if deadline < self.alarm {
            self.alarm = deadline;
            self.stir_driver();
        }
        ticket
    }

    pub fn leave_line(&mut self, ticket: u64) {
        self.line.remove(&ticket);
        self.wake_first_in_line();
    }

    fn wake_first_in_line(&mut self) {
        let first = self.line.values_mut().next();
        self.woken.extend(first.and_then(|(waker, _)| waker.take()));
    }

    /// Wakes those in the line whose deadline has passed.
    pub fn ring_alarm(&mut self) {
        if self.alarm == Moment::NEVER || Moment::now() < self.alarm {
            return;
        }
        let now = Moment::now();
        self.alarm = Moment::NEVER;
        for (waker, deadline) in self.line.values_mut() {
            match *deadline <= now {
                true => self.woken.extend(waker.take()),
                false => self.alarm = self.alarm.min(*deadline),
            }
        }
    }

    /// Posts an operation that is admitted, and gives its place.
    pub fn post(&mut self, lane: &Lane<M>, op: Op<'_>) -> Result<usize> {
        let place = self.free.last().copied().unwrap_or(self.places.len());
        let posted = Place::Posted(lane.post_beyond_depth(op.context(place as u64))?, None);
        match self.free.pop() {
            Some(_) => self.places[place] = posted,
            None => self.places.push(posted),
        }
        self.in_lane += 1;
        self.stir_driver();
        self.catch_up(lane, place);
        Ok(place)
    }

    /// Takes the completions that there are, up to that of `place`.
    fn catch_up(&mut self, lane: &Lane<M>, place: usize) {
        while matches!(
            self.places[place],
            Place::Posted(..) | Place::Dropped { .. }
        ) && let Some(completion) = lane.poll()
        {
            self.settle(lane, completion);
        }
    }

    pub fn settle(&mut self, lane: &Lane<M>, completion: Completion) {
        let place = completion.context as usize;
        match self.places.get_mut(place) {
            Some(Place::Posted(id, waker)) if *id == completion.id => {
                self.woken.extend(waker.take());
                self.places[place] = Place::Done(completion);
            }
            Some(&mut Place::Dropped { id, is_receive }) if id == completion.id => {
                self.unsettled.retain(|&(_, user)| user != place);
                self.vacate(place);
                give_back(lane, completion, is_receive);
            }
            _ => return,
        }
        self.in_lane -= 1;
        self.wake_first_in_line();
    }

    fn vacate(&mut self, place: usize) -> Place {
        self.free.push(place);
        mem::replace(&mut self.places[place], Place::Free)
    }

    pub fn is_done(&self, place: usize) -> bool {
        matches!(self.places[place], Place::Done(_))
    }

    pub fn poll(&mut self, place: usize, waker: &Waker) -> Poll<Completion> {
        if let Place::Posted(_, known) = &mut self.places[place] {
            known.get_or_insert_with(|| waker.clone()).clone_from(waker);
            return Poll::Pending;
        }
        match self.vacate(place) {
            Place::Done(completion) => Poll::Ready(completion),
            _ => unreachable!("a place is its future's until that has the completion"),
        }
    }

    pub fn cancel(&mut self, lane: &Lane<M>, place: usize) {
        if let Place::Posted(id, _) = self.places[place] {
            lane.cancel(id);
            self.stir_driver();
        }
    }

    /// Stops an operation that nobody will wait for.
    pub fn abandon(&mut self, lane: &Lane<M>, place: usize, traits: Traits) {
        let Traits {
            is_receive,
            regions,
        } = traits;
        self.cancel(lane, place);
        if let Place::Posted(id, _) = self.places[place] {
            self.places[place] = Place::Dropped { id, is_receive };
            let regions = regions.0.into_iter().chain(regions.1);
            self.unsettled.extend(regions.map(|region| (region, place)));
            // So that its message is back before the task's next receive.
            self.catch_up(lane, place);
        } else if let Place::Done(completion) = self.vacate(place) {
            give_back(lane, completion, is_receive);
            self.stir_driver();
        }
    }

    /// Ends the driver.
    pub fn close(&mut self) {
        self.client = Weak::new();
        self.stir_driver();
    }

    /// Has every future find out that there is no driver any more.
    pub fn lose_driver(&mut self) {
        self.has_driver = false;
        for place in &mut self.places {
            if let Place::Posted(_, waker) = place {
                self.woken.extend(waker.take());
            }
        }
        let line = self.line.values_mut();
        self.woken
            .extend(line.filter_map(|(waker, _)| waker.take()));
    }
}

/// Keeps the message of a dropped receive for the next.
fn give_back<M: ThreadMode>(lane: &Lane<M>, completion: Completion, is_receive: bool) {
    let Completion {
        result: Ok(()),
        peer: Some(peer),
        buffer: Some(buffer),
        tag,
        len,
        arrival,
        ..
    } = completion
    else {
        return;
    };
    let bytes = |buffer: Buffer| match buffer.grows() {
        true => Ok::<_, Error>(buffer.into_vec().unwrap_or_default()),
        false => Ok(buffer.part(0, len, &mut Vec::new())?.to_vec()),
    };
    if is_receive
        && let Err(error) = bytes(buffer).and_then(|it| lane.unreceive(&peer, tag, arrival, it))
    {
        let sender = peer.address();
        tracing::warn!("a dropped receive lost its message with tag {tag} from {sender}: {error}");
    }
}

pub(super) struct Guard<'a, M: ThreadMode>(Option<MutexGuard<'a, Flights<M>>>);

impl<M: ThreadMode> Deref for Guard<'_, M> {
    type Target = Flights<M>;

    fn deref(&self) -> &Flights<M> {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl<M: ThreadMode> DerefMut for Guard<'_, M> {
    fn deref_mut(&mut self) -> &mut Flights<M> {
        self.0.as_mut().expect("only dropping takes it")
    }
}

impl<M: ThreadMode> Drop for Guard<'_, M> {
    fn drop(&mut self) {
        let Some(last) = self.woken.pop() else { return };
        // A lone waker leaves the vector its memory.
        let others = (!self.woken.is_empty()).then(|| mem::take(&mut self.woken));
        self.0 = None;
        others.into_iter().flatten().for_each(Waker::wake);
        last.wake();
    }
}
