//! The data-path protocol between two cores that one thread turns, over TCP on loopback and over
//! wires and rails in memory.

mod fabric;
mod garbage;
mod pair;
mod rails;
mod steady;
mod transfers;
