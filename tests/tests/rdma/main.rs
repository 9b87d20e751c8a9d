//! The RDMA driver on the NIC model: its facts, both back ends' queues, and the wires and rails.

mod allocation;
mod devices;
mod end;
mod foreign_peer;
mod links;
mod queues;

use corelane_tests::model::{self, Host, Nic};

/// Runs `test` on a host with `mlx5_0` and `mlx5_1`, and holds it to the model's rules.
fn on_two_nics(test: impl FnOnce(&Host)) {
    breaking_rules(0, test);
}

/// The same, for a test that breaks the rules `count` times on purpose.
fn breaking_rules(count: usize, test: impl FnOnce(&Host)) {
    model::inside([Nic::default(), Nic::default().mtu(1024)], |host| {
        test(host);
        assert_eq!(host.violations().len(), count, "{:?}", host.violations());
    });
}

/// Bytes that differ with each position and each seed.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (seed * 131 + at * 7 + (at >> 8) + (seed >> 8)) as u8)
        .collect()
}
