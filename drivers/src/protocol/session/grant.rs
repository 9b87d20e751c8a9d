//! This end's regions on rails: their registrations, and the leases granted on them.

#![forbid(unsafe_code)]

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U128;

use super::Session;
use crate::protocol::LinkError;
use crate::protocol::counters::PathCounters;
use crate::protocol::frame::{Header, Kind, Terms, body_as, violation};
use crate::protocol::lease::LeaseId;
use crate::protocol::outbox::SmallOutbox;
use crate::protocol::pinning::Pinning;
use crate::protocol::rails::RailSet;
use crate::transport::{AtomicDomain, Fault, Host, Region, RegionId, Rights, RouteId};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Waits for the registration.
    Asked,
    Granted,
    Recalled,
}

/// A registration that was made for some rails of one epoch.
pub(super) struct Pinned {
    epoch: u16,
    allowed: RailSet,
    pinning: Arc<Pinning>,
}

/// A lease that the other end has asked for. It holds the region until it is returned.
pub(super) struct Grant {
    pinning: Arc<Pinning>,
    rights: Rights,
    state: State,
}

impl Grant {
    fn send_if_ready(&mut self, lease: LeaseId, outbox: &mut SmallOutbox, counters: &PathCounters) {
        let Some(keys) = self.pinning.keys().filter(|_| self.state == State::Asked) else {
            return;
        };
        let region = &self.pinning.region;
        let address = region
            .nic_span()
            .filter(|_| !keys.rails.is_empty())
            .map(|span| span.start.addr());
        let terms = Terms {
            address: (address.unwrap_or(0) as u64).into(),
            len: region.memory.size().into(),
            rkeys: keys.rkeys.map(Into::into),
            rails: keys.rails.0,
            rights: self.rights.bits(),
        };
        outbox.push(
            Header::new(Kind::Grant, lease.0),
            &[terms.as_bytes().into()],
        );
        counters.leases_granted.add(1);
        self.state = State::Granted;
    }
}

fn refusal(lease: LeaseId, fault: Fault) -> Header {
    Header::new(Kind::Grant, lease.0).code(fault as u8)
}

impl Session {
    /// The registration of a region that has not been retired, started now if it is the first use.
    pub(super) fn pin(&mut self, region: &Arc<Region>, allowed: RailSet) -> Arc<Pinning> {
        let pinnings = self.pinnings.entry(region.id).or_default();
        let epoch = self.epoch;
        let is_it = |pinned: &&Pinned| {
            (pinned.epoch, pinned.allowed) == (epoch, allowed)
                && Arc::ptr_eq(&pinned.pinning.region, region)
        };
        if let Some(pinned) = pinnings.iter().find(is_it) {
            return pinned.pinning.clone();
        }
        let pinning = Pinning::start(region, &self.ports, allowed, &self.chores);
        // Dropped only now, so that the new one finds their NICs' registrations still there.
        pinnings.retain(|pinned| pinned.epoch == epoch);
        pinnings.push(Pinned {
            epoch,
            allowed,
            pinning: pinning.clone(),
        });
        self.unready.push(pinning.clone());
        pinning
    }

    pub(super) fn on_ask(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
    ) -> Result<(), LinkError> {
        let (lease, id) = (
            LeaseId(header.id.get()),
            RegionId(body_as::<U128>(body)?.get()),
        );
        if self.grants.contains_key(&lease) || self.rails.is_empty() {
            return Err(violation("it asked for a lease that it cannot have"));
        }
        let (region, rights) = match host.region(RouteId(header.route.get()), id) {
            Ok((region, rights)) if !region.is_retired() => (region, rights),
            found => {
                self.small
                    .push(refusal(lease, found.err().unwrap_or(Fault::BadKey)), &[]);
                return Ok(());
            }
        };
        let allowed = match RailSet(header.code) {
            asked if asked.is_empty() => self.atomic_rails(&region.domain),
            asked => asked.and(self.rails.all()),
        };
        let mut grant = Grant {
            pinning: self.pin(region, allowed),
            rights,
            state: State::Asked,
        };
        grant.send_if_ready(lease, &mut self.small, &self.counters);
        self.grants.insert(lease, grant);
        Ok(())
    }

    fn atomic_rails(&self, domain: &AtomicDomain) -> RailSet {
        let is_its = |&rail: &usize| matches!(domain, AtomicDomain::Nic(name) if name == self.ports[rail].nic.name());
        self.rails.all().iter().filter(is_its).collect()
    }

    pub(super) fn send_grants(&mut self) {
        for (&lease, grant) in &mut self.grants {
            grant.send_if_ready(lease, &mut self.small, &self.counters);
        }
    }

    pub(super) fn on_return(&mut self, header: &Header) {
        self.grants.remove(&LeaseId(header.id.get()));
    }

    /// Lets go of a retired region, as soon as its leases have come back. Returns whether this
    /// path knew it.
    pub fn recall(&mut self, region: RegionId) -> bool {
        if self.pinnings.remove(&region).is_none() {
            return false;
        }
        let of_region = |(_, grant): &(_, &mut Grant)| {
            grant.pinning.region.id == region && grant.state != State::Recalled
        };
        for (&lease, grant) in self.grants.iter_mut().filter(of_region) {
            let frame = match std::mem::replace(&mut grant.state, State::Recalled) {
                State::Asked => refusal(lease, Fault::BadKey),
                _ => Header::new(Kind::Recall, lease.0),
            };
            self.small.push(frame, &[]);
            self.counters.leases_recalled.add(1);
        }
        true
    }
}
