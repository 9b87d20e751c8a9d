//! A first look: an engine on its defaults, two processes, and a short table.

#![forbid(unsafe_code)]

use anyhow::Result;

use crate::case::{Case, Setup, Test, Transport};
use crate::cpus::Cpus;
use crate::row::Printer;
use crate::{floor, rig};

pub fn run(cpus: &Cpus, seconds: f64, json: bool) -> Result<()> {
    let case = |test, size| Case::new(test, size, seconds);
    let local = [
        case(Test::Latency, 8),
        case(Test::Rate, 8),
        case(Test::Rate, 8).in_bursts(32),
        case(Test::Write, 1 << 20),
        case(Test::Pages, 4096),
        case(Test::Atomic, 8),
        case(Test::Nop, 0),
    ];
    let remote = [case(Test::Latency, 8), case(Test::Write, 1 << 20)];
    local.iter().try_for_each(Case::check)?;
    eprintln!("Starting an engine and two clients, and checking the data that they move.");
    let printer = Printer::new(json, local.len() + remote.len() + 2);
    printer.print(&floor::cache_line(cpus, seconds)?)?;
    printer.print(&floor::memcpy(cpus, 1 << 20, None, seconds)?)?;
    for (transport, cases) in [(Transport::Shm, &local[..]), (Transport::Tcp, &remote)] {
        let print = |row| printer.print(&row);
        rig::on_this_host(transport, &Setup::on(transport), cpus, cases, print)?;
    }
    drop(printer);
    eprintln!("Latency is one way; for rate, p50 and p99 are a message's wait in the full stream.");
    Ok(())
}
