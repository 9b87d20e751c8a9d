//! A rail's life: it is opened when work first needs it, and closed when it fails or has been idle.
//!
//! ```text
//! closed ─▶ Creating ─▶ Created ─▶ Connecting ─▶ Open ─▶ Destroying ─▶ Destroyed ─▶ closed
//!                  says Open   hears Open   says Ready              says Close  hears Close
//! ```
//!
//! Both ends go the same way, and either may start. An end posts once it has heard `Ready`. It
//! says `Close` once its queue pair is gone, so after both have, every write has landed or never will.

#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use super::track::{Lost, Track};
use super::{RailSet, Rails};
use crate::protocol::frame::{Kind, RailStep, Step, violation};
use crate::protocol::outbox::SmallOutbox;
use crate::protocol::{LinkError, Rail, RailFailure};
use crate::rdma::PairEndpoint;

/// The outcome of a step that another thread takes.
type Task<T> = Receiver<Result<T, LinkError>>;

fn outcome<T>(task: &Task<T>) -> Option<Result<T, LinkError>> {
    match task.try_recv() {
        Ok(outcome) => Some(outcome),
        Err(TryRecvError::Empty) => None,
        Err(TryRecvError::Disconnected) => Some(Err("the engine is stopping".into())),
    }
}

/// Dropping it waits, since the NIC may use the path's memory until then.
struct Destruction(Task<()>);

impl Drop for Destruction {
    fn drop(&mut self) {
        let _ = self.0.recv();
    }
}

enum Stage {
    Creating(Task<(Box<dyn Rail>, PairEndpoint)>),
    Created(Box<dyn Rail>),
    Connecting(Task<Box<dyn Rail>>),
    /// The queue pair is in the rail's track.
    Open,
    Destroying(Destruction),
    Destroyed,
}

/// A rail that is not closed.
pub(super) struct Life {
    stage: Stage,
    theirs: Option<PairEndpoint>,
    is_ready: bool,
    /// Whether this end has said `Idle`, and waits for the answer.
    is_retiring: bool,
    /// What this end will say once its queue pair is gone, if that has been decided.
    ending: Option<Step>,
    has_heard_close: bool,
    pub lost: Vec<Lost>,
    /// Counts the rail among the engine's.
    _counted: Option<Arc<()>>,
}

impl Life {
    /// Whether marks may yet come, or have been acknowledged for writes that have not landed.
    pub fn is_being_destroyed(&self) -> bool {
        matches!(self.stage, Stage::Destroying(_))
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Whether writes may have been posted whose fate is not yet known.
    pub fn is_in_doubt(&self) -> bool {
        self.is_retiring || self.ending.is_some()
    }
}

fn say(outbox: &mut SmallOutbox, rail: usize, step: Step, pair: Option<PairEndpoint>) {
    outbox.say(Kind::Rail, RailStep::new(rail, step, pair));
}

impl Rails {
    /// Has the usable ones among `rails` opened, and kept open.
    #[inline]
    pub fn want(&mut self, rails: RailSet) {
        self.wanted.0 |= rails.0;
        self.changing.0 |= rails.0 & !self.postable.0;
    }

    fn spawn<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> Result<T, LinkError> + Send + 'static,
    ) -> Task<T> {
        let (sender, task) = mpsc::channel();
        let step = move || drop(sender.send(step()));
        (self.worker).push(move |slow| slow.connecting.push(step));
        task
    }

    fn destroy(&self, doomed: impl Send + 'static) -> Stage {
        let (sender, task) = mpsc::channel();
        self.worker.push(move |_| {
            drop(doomed);
            let _ = sender.send(Ok(()));
        });
        Stage::Destroying(Destruction(task))
    }

    fn begin(&self, stage: Stage) -> Box<Life> {
        Box::new(Life {
            stage,
            theirs: None,
            is_ready: false,
            is_retiring: false,
            ending: None,
            has_heard_close: false,
            lost: Vec::new(),
            _counted: self.worker.open_rails.upgrade(),
        })
    }

    fn create(&self, rail: usize) -> Box<Life> {
        let source = self.slots[rail].source.clone();
        self.begin(Stage::Creating(self.spawn(move || source.create())))
    }

    /// Takes every step that can be taken, and returns whether there was one.
    pub fn advance_all(&mut self, outbox: &mut SmallOutbox) -> bool {
        (self.changing.iter()).fold(false, |any, rail| self.advance(rail, outbox) | any)
    }

    fn advance(&mut self, rail: usize, outbox: &mut SmallOutbox) -> bool {
        let mut moved = false;
        self.changing.remove(rail);
        self.postable.remove(rail);
        let Some(mut life) = self.slots[rail].life.take() else {
            let is_needed = self.wanted.and(self.usable()).contains(rail);
            if is_needed {
                self.slots[rail].life = Some(self.create(rail));
                self.changing.insert(rail);
            }
            return is_needed;
        };
        loop {
            let before = mem::discriminant(&life.stage);
            let stage = mem::replace(&mut life.stage, Stage::Destroyed);
            life.stage = self.next_stage(rail, stage, &mut life, outbox);
            if mem::discriminant(&life.stage) == before {
                break;
            }
            moved = true;
        }
        match life.stage {
            Stage::Destroyed if life.has_heard_close => {
                self.forget_marks(rail);
                self.lost.append(&mut life.lost);
                self.advance(rail, outbox);
                return true;
            }
            Stage::Open if life.is_ready && !life.is_retiring => self.postable.insert(rail),
            Stage::Creating(_) | Stage::Connecting(_) | Stage::Destroying(_) => {
                self.changing.insert(rail);
            }
            Stage::Created(_) | Stage::Open | Stage::Destroyed => {}
        }
        self.slots[rail].life = Some(life);
        moved
    }

    fn next_stage(
        &mut self,
        rail: usize,
        stage: Stage,
        life: &mut Life,
        outbox: &mut SmallOutbox,
    ) -> Stage {
        let closed = |outbox: &mut SmallOutbox, step| {
            say(outbox, rail, step, None);
            Stage::Destroyed
        };
        match stage {
            Stage::Creating(task) => match outcome(&task) {
                None => Stage::Creating(task),
                Some(Ok((pair, ours))) => {
                    say(outbox, rail, Step::Open, Some(ours));
                    Stage::Created(pair)
                }
                Some(Err(error)) => {
                    if self.refused.is_empty() {
                        let warn = move |_: &mut _| {
                            tracing::warn!("{error}; work goes without that rail, which is slower");
                        };
                        self.worker.push(warn);
                    }
                    self.refuse(rail);
                    closed(outbox, Step::Refused)
                }
            },
            Stage::Created(pair) if life.ending.is_some() => self.destroy(pair),
            Stage::Created(mut pair) => match life.theirs {
                None => Stage::Created(pair),
                Some(theirs) => {
                    Stage::Connecting(self.spawn(move || pair.connect(theirs).map(|()| pair)))
                }
            },
            Stage::Connecting(task) => match outcome(&task) {
                None => Stage::Connecting(task),
                Some(Ok(pair)) => {
                    let slot = &mut self.slots[rail];
                    slot.track = Some(Box::new(Track::new(pair, slot.counters.clone())));
                    self.open.insert(rail);
                    say(outbox, rail, Step::Ready, None);
                    Stage::Open
                }
                Some(Err(error)) => {
                    self.condemn(rail, error);
                    closed(outbox, Step::Failed)
                }
            },
            Stage::Open if life.ending.is_some() => {
                let track = self.slots[rail].track.take();
                life.lost = track.iter().flat_map(|track| track.unfinished()).collect();
                self.open.remove(rail);
                self.destroy(track)
            }
            Stage::Destroying(task) => match outcome(&task.0) {
                None => Stage::Destroying(task),
                Some(_) => closed(outbox, life.ending.unwrap_or(Step::Close)),
            },
            stage @ (Stage::Open | Stage::Destroyed) => stage,
        }
    }

    fn refuse(&mut self, rail: usize) {
        self.refused.insert(rail);
        self.has_shrunk = true;
    }

    /// Gives a rail no more work, nor any other that has one of its ports, since each of those
    /// might take as long to fail.
    fn condemn(&mut self, rail: usize, cause: LinkError) {
        if self.failed.contains(rail) {
            return;
        }
        let ports = self.slots[rail].ports;
        let slots = &self.slots;
        let shares = |&other: &usize| (0..2).any(|end| slots[other].ports[end] == ports[end]);
        self.failed.0 |= self.all().iter().filter(shares).collect::<RailSet>().0;
        self.has_shrunk = true;
        let left = self.all().without(self.failed);
        let ports_left = |end: usize| {
            let ports: RailSet = left.iter().map(|rail| slots[rail].ports[end]).collect();
            ports.0.count_ones() as usize
        };
        if left.is_empty() {
            self.last_failure = Some(cause);
        } else if let Some(report) = self.on_failure.clone() {
            let failure = RailFailure {
                names: slots[rail].counters.names(),
                ports_left: ports_left(0) + ports_left(1),
                cause,
            };
            self.worker.push(move |_| report(failure));
        }
    }

    /// Closes an open rail that has failed, unless the failure ends the whole path.
    #[cold]
    pub(super) fn fail(&mut self, rail: usize, error: LinkError) -> Result<(), LinkError> {
        if error.fatal.is_some() {
            return Err(error);
        }
        if let Some(life) = &mut self.slots[rail].life {
            life.ending = Some(Step::Failed);
        }
        self.open.remove(rail);
        self.postable.remove(rail);
        self.changing.insert(rail);
        self.condemn(rail, error);
        self.last_failure.take().map_or(Ok(()), Err)
    }

    /// Takes the other end's step. Work that is not yet posted `needs` some rails.
    pub fn hear(
        &mut self,
        said: RailStep,
        needs: impl FnOnce() -> RailSet,
        outbox: &mut SmallOutbox,
    ) -> Result<(), LinkError> {
        let (rail, step) = (usize::from(said.rail), said.step()?);
        let slot = self.slots.get_mut(rail);
        let slot = slot.ok_or_else(|| violation("it names a rail that there is not"))?;
        let is_idle = slot.track.as_ref().is_some_and(|track| track.is_idle());
        let mut life = match (slot.life.take(), step) {
            (Some(life), _) => life,
            (None, Step::Open) => self.create(rail),
            (None, Step::Refused) => {
                say(outbox, rail, Step::Close, None);
                self.begin(Stage::Destroyed)
            }
            (None, _) => return Err(violation("it took a step on a rail that is closed")),
        };
        match step {
            Step::Open => _ = life.theirs.get_or_insert(said.pair()),
            Step::Ready => (life.is_ready, life.is_retiring) = (true, false),
            Step::Idle if life.ending.is_some() => {}
            Step::Idle if is_idle && !needs().contains(rail) => {
                self.wanted.remove(rail);
                life.ending = Some(Step::Close);
            }
            Step::Idle => say(outbox, rail, Step::Ready, None),
            Step::Close | Step::Refused | Step::Failed => {
                life.ending.get_or_insert(Step::Close);
                life.has_heard_close = true;
            }
        }
        self.slots[rail].life = Some(life);
        match step {
            Step::Refused => self.refuse(rail),
            Step::Failed => self.condemn(rail, "the other engine gave up a rail".into()),
            _ => {}
        }
        self.advance(rail, outbox);
        Ok(())
    }

    /// While the engine has too many open rails, offers to close those that have been idle since
    /// the last call, and that no work `needs`. Returns whether any is left to look at again.
    pub fn retire_idle(
        &mut self,
        needs: impl FnOnce() -> RailSet,
        outbox: &mut SmallOutbox,
    ) -> bool {
        let is_crowded = self.worker.open_rails.strong_count() > self.worker.kept_rails + 1;
        let spare = match is_crowded {
            true => self.postable.without(needs()),
            false => RailSet::default(),
        };
        for rail in self.open.iter() {
            let slot = &mut self.slots[rail];
            let (Some(life), Some(track)) = (&mut slot.life, &mut slot.track) else {
                continue;
            };
            if spare.contains(rail) && track.is_idle() {
                life.is_retiring = true;
                self.postable.remove(rail);
                self.wanted.remove(rail);
                say(outbox, rail, Step::Idle, None);
            }
            track.was_used = false;
        }
        is_crowded && !self.open.is_empty()
    }
}
