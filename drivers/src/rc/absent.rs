//! The set-up interface of a build without RDMA, in which every attempt says so.

#![allow(missing_docs)]

use std::time::Instant;

use corelane_config::{Config, Transport};

use super::{PathEndpoint, ProbeEndpoint};
use crate::protocol::{RailPlan, Wires};
use crate::rdma::{Absence, Fault, Lookups, PortFacts, SetupError};

pub struct Nics(());

impl Nics {
    pub fn new(_: &Config) -> Self {
        Self(())
    }

    pub fn on_port_up(&self, _: impl Fn() + Send + Sync + 'static) {}

    pub fn watch(&self, _: &PortFacts) {}

    pub fn prepare(
        &self,
        _: usize,
        _: Transport,
        _: &[&PortFacts],
    ) -> Result<(Half, PathEndpoint), SetupError> {
        Err(Absence::NotBuilt.into())
    }

    pub fn probe(&self, _: &PortFacts) -> Result<(Probe, ProbeEndpoint), SetupError> {
        Err(Absence::NotBuilt.into())
    }
}

pub struct Half(());

impl Half {
    pub fn connect(self, _: &PathEndpoint) -> Result<(Wires, Vec<RailPlan>), SetupError> {
        Err(Absence::NotBuilt.into())
    }
}

pub struct Probe(());

impl Probe {
    pub fn connect(&mut self, _: &ProbeEndpoint, _: Lookups) -> Result<(), SetupError> {
        Err(Absence::NotBuilt.into())
    }

    pub fn start(&mut self) {}

    pub fn poll(&mut self) -> Option<Result<(), Fault>> {
        Some(Err(Fault::Unreachable))
    }

    pub fn wait(&mut self, _: Instant) -> Result<(), Fault> {
        Err(Fault::Unreachable)
    }
}
