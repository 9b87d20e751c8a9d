//! Everything that the NICs of this process hold, and one turn of their work.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use crate::context::{Context, Resources};
use crate::events::CompletionEvents;
use crate::fabric::{Arrival, Fabric, LinkId, Slot};
use crate::host::Host;
use crate::packet::{Answer, Loss, Packet};
use crate::qp::Qp;

/// A request that waits for its NIC.
struct Waiting {
    since: Instant,
    link: LinkId,
    request: Packet,
}

pub struct Model {
    pub host: &'static Host,
    pub fabric: Fabric,
    /// By the descriptor of the device file.
    pub contexts: BTreeMap<RawFd, Context>,
    /// By the program's descriptor.
    pub channels: BTreeMap<RawFd, Arc<CompletionEvents>>,
    /// The source of handles and keys.
    pub objects_made: u32,
    pub qps_made: u32,
    /// One queue for each NIC.
    waiting: Vec<VecDeque<Waiting>>,
}

impl Model {
    pub fn new(host: &'static Host) -> io::Result<Self> {
        Ok(Self {
            host,
            fabric: Fabric::join(&host.settings.fabric)?,
            contexts: BTreeMap::new(),
            channels: BTreeMap::new(),
            objects_made: 0,
            qps_made: 0,
            waiting: host.nics.iter().map(|_| VecDeque::new()).collect(),
        })
    }

    /// Does all that can be done now; returns whether there was anything.
    pub fn turn(&mut self) -> bool {
        let arrivals = self.fabric.receive();
        let mut busy = !arrivals.is_empty();
        arrivals.into_iter().for_each(|arrival| self.take(arrival));
        busy |= self.serve_requests();
        for context in self.contexts.values_mut() {
            busy |= context.turn(&mut self.fabric);
        }
        self.channels.values().for_each(|channel| channel.flush());
        self.fabric.flush();
        busy
    }

    pub fn find_qp(&mut self, qpn: u32) -> Option<(&mut Qp, &mut Resources)> {
        let mut contexts = self.contexts.values_mut();
        contexts.find_map(|context| Some((context.qps.get_mut(&qpn)?, &mut context.resources)))
    }

    fn take(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Packet(LinkId::Dialled(_), reply) => {
                if let Some((qp, resources)) = self.find_qp(reply.header.requester) {
                    qp.take_reply(reply, resources);
                }
            }
            Arrival::Packet(link, request) => match self.find_qp(request.header.responder) {
                Some((_, resources)) => {
                    let (nic, since) = (resources.nic.index, Instant::now());
                    self.waiting[nic].push_back(Waiting {
                        since,
                        link,
                        request,
                    });
                }
                None => self.serve(link, request),
            },
            Arrival::Gone(slot) => {
                let qps = self
                    .contexts
                    .values_mut()
                    .flat_map(|it| it.qps.values_mut());
                qps.filter(|qp| Slot::of_qpn(qp.attributes.values.dest_qpn) == slot)
                    .for_each(Qp::peer_gone);
            }
        }
    }

    fn serve_requests(&mut self) -> bool {
        let mut busy = false;
        for nic in &self.host.nics {
            while self.waiting[nic.index]
                .front()
                .is_some_and(|it| nic.is_due(it.since))
                && let Some(Waiting { link, request, .. }) = self.waiting[nic.index].pop_front()
            {
                self.serve(link, request);
                busy = true;
            }
        }
        busy
    }

    fn serve(&mut self, link: LinkId, request: Packet) {
        let header = request.header;
        let answer = match self.find_qp(header.responder) {
            Some((qp, resources)) => qp.respond(request, resources),
            None => Answer::Lost(Loss::NoQueuePair),
        };
        self.fabric.send(link, &answer.into_reply(header));
    }
}
