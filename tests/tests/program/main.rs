//! The `corelane` program, run as a user runs it.

mod commands;
mod deployment;
mod doctor;
mod lifecycle;
mod monitoring;
mod pages;
mod placement;
mod readme;
mod runtime_folder;
mod streams;
mod waiting;
mod wire_up;

const LISTEN: &str = "network.listen = '127.0.0.1:0'\n";
