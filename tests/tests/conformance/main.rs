//! Whole engines and their clients: the conformance suite on every path, steady-state allocation,
//! and the seeded simulation.

mod allocation;
mod engines;
mod futures;
mod history;
mod networks;
mod on_gpus;
mod paths;
mod selftest;
mod simulation;
mod world;
