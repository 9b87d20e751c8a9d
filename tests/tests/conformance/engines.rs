//! Engines in the test's own process.

use corelane_engine::conformance::Rig;
use corelane_engine::{Config, Engine};
use corelane_tests::process::allowed_cpus;

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub fn config(settings: Settings) -> Config {
    let mut config = Config::default();
    let patient = [
        ("network.peer_timeout", "60s"),
        ("network.handshake_timeout", "60s"),
        ("network.link_timeout", "20s"),
    ];
    for (key, value) in patient.iter().chain(settings) {
        config.set(key, value).unwrap();
    }
    config
}

pub fn embedded() -> Engine {
    Engine::embedded(&config(&[])).unwrap()
}

/// As [`config`], with two cores; on one CPU if the process may use no more.
pub fn two_cores(settings: Settings) -> Config {
    let mut config = config(settings);
    for cpu in allowed_cpus().into_iter().take(2) {
        let mut one = Config::default();
        one.set("core.cpu", &cpu.to_string()).unwrap();
        config.cores.extend(one.cores);
    }
    config
}

/// The settings of an engine that serves only remote peers, over `transport`.
pub fn remote(transport: &str) -> [(&str, &str); 2] {
    [
        ("network.listen", "127.0.0.1:0"),
        ("select.transports", transport),
    ]
}

/// Two engines that meet over `transport`, the second with two cores.
pub fn across(transport: &'static str) -> Rig {
    let near = Engine::embedded(&config(&remote(transport))).unwrap();
    let far = Engine::embedded(&two_cores(&remote(transport))).unwrap();
    Rig::between(near, far, transport)
}
