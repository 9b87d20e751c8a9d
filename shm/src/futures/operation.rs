//! The future of one operation.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use super::Owner;
use super::flights::{Flights, Traits};
use crate::abi::clock::Moment;
use crate::{Completion, Error, ErrorKind, Multi, Op, Result, ThreadMode};

/// The future that [`AsyncLane::run`](super::AsyncLane::run) gives. It may be dropped at any point.
///
/// Dropping cancels the operation. A receive then loses no message, and a send arrives whole or not at
/// all. A NIC or a core may go on with a read, a write or a large message for a moment. Later operations
/// on the same local region wait for that; before using its bytes directly, [`Operation::cancel`] and
/// await the operation in place of dropping it.
#[must_use = "an operation does nothing until it is awaited"]
pub struct Operation<'a, M: ThreadMode = Multi> {
    owner: &'a Owner<M>,
    step: Step<'a>,
    traits: Traits,
    /// The application's; the lane's is the operation's place.
    context: u64,
}

enum Step<'a> {
    /// With its ticket and its deadline, once it waits in the line.
    Unposted(Op<'a>, Option<(u64, Moment)>),
    Posted(usize),
    Cancelled,
    Ended,
}

impl<'a, M: ThreadMode> Operation<'a, M> {
    pub(super) fn new(owner: &'a Owner<M>, op: Op<'a>) -> Self {
        Self {
            owner,
            traits: Traits::of(&op),
            context: op.context,
            step: Step::Unposted(op, None),
        }
    }

    /// Asks the operation to stop. The future still ends: with [`ErrorKind::Cancelled`], or as it
    /// would have if that was too late. After that nothing touches the operation's memory.
    pub fn cancel(&mut self) {
        if self.owner.client.check_process().is_err() {
            return;
        }
        match self.step {
            Step::Posted(place) => self.owner.shared.lock().cancel(&self.owner.client, place),
            Step::Unposted(..) => {
                self.give_up(&mut self.owner.shared.lock());
                self.step = Step::Cancelled;
            }
            Step::Cancelled | Step::Ended => {}
        }
    }

    fn give_up(&mut self, flights: &mut Flights<M>) {
        match mem::replace(&mut self.step, Step::Ended) {
            Step::Unposted(_, Some((ticket, _))) => flights.leave_line(ticket),
            Step::Posted(place) => {
                flights.abandon(&self.owner.client, place, mem::take(&mut self.traits))
            }
            _ => {}
        }
    }

    /// Posts the operation if it is its turn, and else has it wait in the line.
    fn start(
        &self,
        flights: &mut Flights<M>,
        mut op: Op<'a>,
        wait: Option<(u64, Moment)>,
        context: &Context<'_>,
    ) -> Result<Step<'a>> {
        let (lane, ticket) = (&self.owner.client, wait.map(|(ticket, _)| ticket));
        if flights.admits(ticket, &op) {
            if let Some((ticket, deadline)) = wait {
                op.timeout = Some(deadline.remaining().unwrap_or(Duration::MAX));
                flights.leave_line(ticket);
            }
            return flights.post(lane, op).map(Step::Posted);
        }
        let deadline = match wait {
            Some((ticket, deadline)) if deadline <= Moment::now() => {
                flights.leave_line(ticket);
                return Err(Error::from(ErrorKind::TimedOut).because(
                    "the operation was never posted: the lane has 65,536 in flight, or waits for a \
                     dropped one to let go of its region",
                ));
            }
            Some((_, deadline)) => deadline,
            None => Moment::after(op.timeout.unwrap_or(lane.session().options.timeout)),
        };
        let ticket = flights.queue(ticket, context.waker(), deadline);
        Ok(Step::Unposted(op, Some((ticket, deadline))))
    }
}

impl<M: ThreadMode> Future for Operation<'_, M> {
    type Output = Result<Completion>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        this.owner.client.check_process()?;
        let mut flights = this.owner.shared.lock();
        if !flights.has_driver && !matches!(this.step, Step::Posted(it) if flights.is_done(it)) {
            this.give_up(&mut flights);
            let why = "the lane's driver has been dropped, as it is when its runtime shuts down";
            return Poll::Ready(Err(Error::new(ErrorKind::Cancelled, why).started(true)));
        }
        let is_new = matches!(this.step, Step::Unposted(..));
        this.step = match mem::replace(&mut this.step, Step::Ended) {
            Step::Unposted(op, wait) => this.start(&mut flights, op, wait, context)?,
            Step::Cancelled => return Poll::Ready(Err(ErrorKind::Cancelled.into())),
            Step::Ended => panic!("an operation was polled after its end"),
            posted => posted,
        };
        let Step::Posted(place) = this.step else {
            return Poll::Pending;
        };
        if is_new && flights.is_done(place) && !flights.spend_budget() {
            drop(flights);
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        flights.poll(place, context.waker()).map(|mut completion| {
            (this.step, completion.context) = (Step::Ended, this.context);
            completion.result.clone().map(|()| completion)
        })
    }
}

impl<M: ThreadMode> Drop for Operation<'_, M> {
    fn drop(&mut self) {
        let owner = self.owner;
        if matches!(self.step, Step::Posted(_) | Step::Unposted(_, Some(_)))
            && owner.client.check_process().is_ok()
        {
            self.give_up(&mut owner.shared.lock());
        }
    }
}

impl<M: ThreadMode> fmt::Debug for Operation<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
