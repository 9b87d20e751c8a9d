//! A polling core that a test turns, whose only work is to count packets to the other end.

use std::sync::Arc;

use corelane_drivers::protocol::{Chores, Network, PathId};
use corelane_drivers::transport::*;

use crate::node::Node;

pub struct Core {
    pub network: Network,
    pub received: Count,
    sent: u64,
}

/// Fails unless packets arrive once and in order.
pub struct Count(pub u64);

impl Core {
    pub fn new(chores: &Arc<Chores>) -> Self {
        Self {
            network: Network::new(Arc::clone(chores)).unwrap(),
            received: Count(0),
            sent: 0,
        }
    }

    pub fn turn(&mut self, node: &Node) {
        (node.installed.try_iter()).for_each(|(_, path)| self.network.install(path));
        self.network.poll(&mut self.received);
        self.network.flush(&mut self.received);
    }

    pub fn send(&mut self, path: PathId, payload: &[u8]) {
        let packet = Packet {
            to: RouteId(0),
            kind: 0,
            word: self.sent,
            payload: payload.into(),
        };
        self.network.send(path, packet).unwrap();
        self.sent += 1;
    }
}

impl Host for Count {
    fn complete_short(&mut self, _: &[Token], _: Result<(), Failure>) {
        unreachable!("no short copy is started");
    }

    fn deliver(&mut self, packet: Packet<'_>) {
        assert_eq!(packet.word, self.0);
        self.0 += 1;
    }

    fn region(&mut self, _: RouteId, _: RegionId) -> Result<(&Arc<Region>, Rights), Fault> {
        Err(Fault::BadKey)
    }

    fn complete(&mut self, transfer: Transfer, _: Result<u64, Failure>) {
        panic!("{transfer:?} was never started");
    }
}
