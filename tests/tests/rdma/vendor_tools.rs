//! Debian's own RDMA programs on the model. Nobody here wrote them, so they are its judges.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use corelane_tests::model::{Fabric, Host, Nic};
use corelane_tests::{namespaces, skip};

fn start(host: &Host, line: &str) -> Child {
    let mut command = Command::new("timeout");
    command.arg("120").args(line.split(' '));
    let command = host.apply(&mut command).stdout(Stdio::piped());
    command.spawn().unwrap()
}

fn output(program: Child) -> String {
    let output = program.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}:\n{text}", output.status);
    text
}

/// Runs each line as a server on one host and a client on another, and checks that the client's
/// NIC was given at least `requests` and moved at least `bytes`.
fn run_pairs(lines: &[(&str, u64, u64)]) {
    run_pairs_on(&Nic::default(), Duration::ZERO, lines);
}

/// The same on any NIC, where each client must take at least so long. A slow machine only adds.
fn run_pairs_on(nic: &Nic, least: Duration, lines: &[(&str, u64, u64)]) {
    let program = lines[0].0.split(' ').next().unwrap();
    if skip::is_missing(program) {
        skip!("{program} is not installed");
    }
    // These servers listen on a fixed port of every interface.
    namespaces::inside(|_| {
        for &(line, requests, bytes) in lines {
            let fabric = Fabric::new();
            let [far, near] = [(); 2].map(|()| fabric.host([nic.clone()]));
            let mut server = start(&far, line);
            while !is_anyone_listening() {
                assert_eq!(server.try_wait().unwrap(), None, "{line}");
                std::thread::sleep(Duration::from_millis(10));
            }
            let began = Instant::now();
            let report = output(start(&near, &format!("{line} 127.0.0.1")));
            assert!(began.elapsed() >= least, "{line}: {report}");
            let report = report + &output(server);
            assert!(!report.contains("invalid data"), "{line}: {report}");
            let seen = near.nic(0).counters();
            let moved = seen.bytes_sent + seen.bytes_received;
            assert!(seen.work_requests >= requests, "{line}: {seen:?}");
            assert!(moved >= bytes, "{line}: {seen:?}");
            assert_eq!(seen.error_completions, 0, "{line}");
            assert_eq!(fabric.violations(), [""; 0], "{line}");
        }
    });
}

fn is_anyone_listening() -> bool {
    const LISTEN: &str = "0A";
    let sockets = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let mut sockets = sockets.iter().flatten().flat_map(|table| table.lines());
    sockets.any(|socket| socket.split_whitespace().nth(3) == Some(LISTEN))
}

#[test]
fn ibv_devinfo_describes_each_nic_and_labels_it() {
    if skip::is_missing("ibv_devinfo") {
        skip!("ibv_devinfo is not installed");
    }
    let host = Fabric::new().host([Nic::default().mtu(1024), Nic::default().infiniband()]);
    host.nic(1).set_port_up(false);
    let roce = ["PORT_ACTIVE", "1024 (3)", "Ethernet", "10.0.1.1, RoCE v2"];
    let native = ["PORT_DOWN", "4096 (5)", "\tInfiniBand\n", "ATOMIC_HCA"];
    for (name, facts) in [("mlx5_0", roce), ("mlx5_1", native)] {
        let report = output(start(&host, &format!("ibv_devinfo -v -d {name}")));
        for fact in facts.into_iter().chain(["CORELANE_MODEL"]) {
            assert!(report.contains(fact), "no {fact:?} in {report}");
        }
    }
}

#[test]
fn ibv_rc_pingpong_passes_by_polling_by_events_and_with_the_new_posting_calls() {
    run_pairs(&[
        ("ibv_rc_pingpong -g 3 -c -n 20 -s 4096", 20, 40 * 4096),
        ("ibv_rc_pingpong -g 3 -c -n 600 -s 1 -e", 600, 1200),
        (
            "ibv_rc_pingpong -g 3 -c -n 20 -s 99999 -e -N",
            20,
            40 * 99999,
        ),
    ]);
}

#[test]
fn perftest_writes() {
    run_pairs(&[
        ("ib_write_bw -F -n 200 -s 65536", 200, 200 * 65536),
        ("ib_write_lat -F -n 20 -s 8", 20, 20 * 8),
    ]);
}

#[test]
fn perftest_reads() {
    run_pairs(&[
        ("ib_read_bw -F -n 200 -s 65536", 200, 200 * 65536),
        ("ib_read_lat -F -n 20 -s 8", 20, 20 * 8),
    ]);
}

#[test]
fn perftest_sends() {
    run_pairs(&[
        ("ib_send_bw -F -n 200 -s 65536", 200, 200 * 65536),
        ("ib_send_lat -F -n 20 -s 8", 20, 20 * 8),
    ]);
}

#[test]
fn perftest_atomics() {
    run_pairs(&[
        ("ib_atomic_bw -F -n 200 -A FETCH_AND_ADD", 200, 200 * 8),
        ("ib_atomic_lat -F -n 20 -A CMP_AND_SWAP", 20, 20 * 8),
    ]);
}

#[test]
fn queue_pairs_share_a_receive_queue() {
    run_pairs(&[
        ("ibv_srq_pingpong -g 3 -c -q 4 -r 8 -n 600 -s 1", 600, 600),
        (
            "ibv_srq_pingpong -g 3 -c -q 4 -n 20 -s 99999",
            20,
            20 * 99999,
        ),
    ]);
}

/// What the work of each test below takes on its link. An untimed model needs a fraction of it.
const ON_THE_LINK: Duration = Duration::from_secs(2);

#[test]
fn writes_and_reads_on_any_number_of_queue_pairs_are_never_faster_than_the_link() {
    const BYTES: u64 = 200 * 50_000;
    run_pairs_on(
        &Nic::default().link(0.04, 100.0),
        ON_THE_LINK,
        &[
            ("ib_write_bw -F -q 4 -n 50 -s 50000", 200, BYTES),
            ("ib_read_bw -F -q 4 -n 50 -s 50000", 200, BYTES),
        ],
    );
}

#[test]
fn a_read_takes_a_round_trip_and_only_16_are_in_flight() {
    run_pairs_on(
        &Nic::default().link(400.0, 100_000.0),
        ON_THE_LINK,
        &[
            ("ib_read_lat -F -n 20 -s 8", 20, 20 * 8),
            ("ib_read_bw -F -n 320 -s 8", 320, 320 * 8),
        ],
    );
}
