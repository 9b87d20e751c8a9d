//! `corelane selftest --peer` between two modelled servers, healthy and with each fault that it names.

use std::fs;

use corelane_tests::daemon::Site;
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::run;
use corelane_tests::server::{Server, nic_beside, selftest};
use serde_json::{Value, json};

/// A link then carries 100 MB/s. A loaded machine can only make a transfer slower still.
const SLOWDOWN: u32 = 500;

/// Two servers on InfiniBand, with `fault` in the second one's NIC beside GPU 5.
fn servers(fabric: &Fabric, fault: impl Fn(Nic) -> Nic) -> [Server; 2] {
    [None, Some(5)].map(|faulty| {
        Server::new(fabric, |gpu, nic| match faulty == Some(gpu) {
            true => fault(nic.infiniband()),
            false => nic.infiniband(),
        })
    })
}

/// What is printed for the checks whose names contain `path`, and the report.
fn check(servers: &[Server; 2], path: &str) -> (String, Value) {
    let site = Site::new();
    let printed = selftest(
        servers,
        &site,
        SLOWDOWN,
        &["--path", path, "--seconds", "0.01"],
    )
    .success();
    let report = fs::read(site.folder().join("corelane-selftest.json")).unwrap();
    assert_eq!(servers[0].host.violations(), [""; 0]);
    (printed, serde_json::from_slice(&report).unwrap())
}

/// Checks that both directions from GPU 1 to GPU 5 have this one cause, and gives the writes' row.
fn blames(servers: &[Server; 2], kind: &str, words: &str) -> Value {
    let (printed, report) = check(servers, "GPU 1 to GPU 5");
    assert!(printed.contains(words), "{printed}");
    let [write, read] = &report["checks"].as_array().unwrap()[..] else {
        panic!("{printed}")
    };
    for row in [write, read] {
        let causes = row["causes"].as_array().unwrap();
        assert!(causes.len() == 1 && causes[0]["kind"] == kind, "{printed}");
    }
    write.clone()
}

fn assert_held_to(row: &Value, gbps: f64) {
    assert!(
        row["result"] == "slow" && row["gbps"].as_f64().unwrap() < gbps,
        "{row}"
    );
}

#[test]
fn healthy_servers_have_every_nic_checked_and_nothing_blamed() {
    let fabric = Fabric::new();
    let (printed, report) = check(&servers(&fabric, |nic| nic), "");
    let rows = report["checks"].as_array().unwrap();
    assert!(
        rows.iter()
            .all(|row| row["causes"] == json!([]) && row["gbps"].is_f64()),
        "{printed}"
    );
    let row = |name: &str| rows.iter().find(|row| row["name"] == name).expect(name);
    assert_eq!(
        row("GPU 1 to GPU 5")["rails"],
        json!([["mlx5_3:1", "mlx5_7:1"]])
    );
    for (name, rails, link) in [
        ("host memory to host memory", 4, 1600.0),
        ("all GPUs at once, crosswise", 8, 3200.0),
        ("host memory over mlx5_1:1 alone", 2, 100.0),
    ] {
        let row = row(name);
        assert!(
            row["rails"].as_array().unwrap().len() == rails && row["link_gbps"] == link,
            "{row}"
        );
    }
    assert!(printed.contains("NIC model's speeds"), "{printed}");
    assert_eq!(report["there"]["nics"][9]["pcie"]["lanes"], 16);
}

#[test]
fn a_far_nic_is_named() {
    let fabric = Fabric::new();
    let isolated =
        [(); 2].map(|()| Server::new(&fabric, |gpu, nic| nic.infiniband().rail(gpu as u8)));
    let words = "GPU 5 there went through a far NIC, mlx5_3:1 (another NUMA node); mlx5_7:1 is nearer, but no rail";
    assert_held_to(&blames(&isolated, "far_nic", words), 201.0);

    let fabric = Fabric::new();
    let servers = servers(&fabric, |nic| nic);
    servers[1].host.nic(nic_beside(5)).set_port_up(false);
    blames(&servers, "far_nic", "mlx5_7:1 is nearer, but is not active");
}

#[test]
fn a_narrow_pcie_link_is_named() {
    let fabric = Fabric::new();
    let servers = servers(&fabric, |nic| nic.with("lanes", 8));
    assert_held_to(
        &blames(&servers, "pcie", "mlx5_7:1 there has PCIe x8"),
        252.0,
    );
}

#[test]
fn a_small_mtu_is_named() {
    let fabric = Fabric::new();
    let servers = servers(&fabric, |nic| nic.mtu(256));
    assert_held_to(
        &blames(&servers, "mtu", "mlx5_7:1 there has an MTU of 256"),
        320.0,
    );
}

#[test]
fn staging_is_named() {
    let fabric = Fabric::new();
    let [here, there] = servers(&fabric, |nic| nic);
    let gpus = there.gpus.lacking("dma_buf").lacking("peer_memory");
    blames(
        &[here, Server { gpus, ..there }],
        "staging",
        "GPU 5 there: it exports no DMA-BUF",
    );
}

#[test]
fn a_server_needs_an_address() {
    run(&mut Site::new().command(&["selftest", "--serve"])).failure(2, "say where to listen");
}
