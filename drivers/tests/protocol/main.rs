//! The data-path protocol between two cores that one thread turns, over TCP on loopback and over
//! wires and rails in memory.

mod fabric;
mod failover;
mod garbage;
mod pair;
mod rails;
mod simulation;
mod steady;
mod transfers;
