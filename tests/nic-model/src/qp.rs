//! A reliable connected queue pair: what its requester and responder halves share.

use std::fmt::Display;
use std::sync::atomic::Ordering::Acquire;

use crate::abi;
use crate::attributes::{Attributes, State};
use crate::context::Resources;
use crate::cq::Completion;
use crate::dma::Span;
use crate::events::AsyncEvent;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::timing::Passage;

/// What is fixed when a queue pair is created.
pub struct Shape {
    pub qpn: u32,
    pub created: abi::CreateQp,
    pub user_index: u32,
    pub doorbell_page: u32,
    /// Which of a bond's links it uses.
    pub link: usize,
    pub send_ring: Span,
    pub receive_ring: Span,
    pub receive_size: usize,
    pub record: Span,
    pub scatters_receives: bool,
    pub scatters_replies: bool,
}

pub struct Qp {
    pub shape: Shape,
    pub attributes: Attributes,
    pub requester: Requester,
    pub responder: Responder,
    /// Asynchronous events raised so far.
    pub events: u32,
}

impl Qp {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            attributes: Attributes::default(),
            requester: Requester::default(),
            responder: Responder::default(),
            events: 0,
        }
    }

    pub fn state(&self) -> State {
        self.attributes.state
    }

    pub fn modify(
        &mut self,
        change: &abi::ModifyQp,
        resources: &mut Resources,
    ) -> Result<(), String> {
        let from = self.state();
        self.attributes = self.attributes.modified(change, resources.nic)?;
        match self.state() {
            State::Reset => {
                self.responder.land_all();
                self.attributes = Attributes::default();
                self.requester = Requester::default();
                self.responder = Responder::default();
            }
            State::ReadyToReceive => self.responder.start(self.attributes.values.rq_psn),
            State::ReadyToSend if from != State::ReadyToSend => {
                self.requester.start(self.attributes.values.sq_psn);
            }
            State::Error => self.enter_error(resources),
            State::Init | State::ReadyToSend => {}
        }
        Ok(())
    }

    /// Stops the queue pair, and completes everything posted to it as flushed.
    pub fn enter_error(&mut self, resources: &mut Resources) {
        self.attributes.state = State::Error;
        self.responder.land_all();
        self.flush_sends(resources);
        self.flush_receives(resources);
    }

    /// How so many bytes of the memory of `key` pass the NIC.
    pub fn passage(&self, bytes: usize, key: u32, resources: &Resources) -> Passage {
        let own = resources.nic.settings.numa;
        Passage {
            bytes,
            mtu: self.attributes.mtu,
            link: self.shape.link,
            crosses: own >= 0 && resources.regions.node(key).is_some_and(|node| node != own),
        }
    }

    pub fn raise(&mut self, event: AsyncEvent, resources: &Resources) {
        self.events += 1;
        resources
            .events
            .raise(self.shape.created.user_handle, event);
    }

    pub fn violation(&self, resources: &Resources, rule: impl Display) {
        let qpn = self.shape.qpn;
        resources
            .nic
            .violation(format_args!("queue pair {qpn:#x}: {rule}"));
    }
}

impl Shape {
    /// The shared queue that takes the place of the receive ring.
    pub fn srq(&self) -> Option<u32> {
        (self.created.has_srq != 0).then_some(self.created.srq)
    }

    /// The doorbell record's count of receives.
    pub fn receives_posted(&self) -> u16 {
        u32::from_be(self.record.word(0).load(Acquire)) as u16
    }

    /// The doorbell record's count of send blocks.
    pub fn blocks_posted(&self) -> u16 {
        u32::from_be(self.record.word(1).load(Acquire)) as u16
    }

    /// A completion that names this queue pair and says nothing else.
    pub fn completion(&self) -> Completion<'static> {
        Completion {
            qpn: self.qpn,
            user_index: self.user_index,
            ..Completion::default()
        }
    }
}
