//! What operators see of a daemon: `top`, the metrics, the manual and the supervisor's messages.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Command;

use corelane::{Client, Op, Piece};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::{Process, run};
use corelane_tests::skip;
use corelane_tests::waiting::{PATIENCE, eventually};

use crate::LISTEN;

const METRICS: &str = "metrics.listen = '127.0.0.1:0'\n";
const AWKWARD_NAME: &str = r#"a"}\n"#;
const WRITE: u64 = 64 << 10;

/// Two daemons on the model, and a way to write from a client of the first to one of the second.
fn with_traffic(body: impl FnOnce(&Daemon, &Daemon, &dyn Fn())) {
    let fabric = Fabric::new();
    let [near, far] = [METRICS, LISTEN].map(|config| {
        let host = fabric.host([Nic::default()]);
        Site::new()
            .config(config)
            .start_with(|command| host.apply(command))
    });
    let writer: Client = near.options().name(AWKWARD_NAME).attach().unwrap();
    let owner: Client = far.options().name("owner").attach().unwrap();
    let [source, target] = [&writer, &owner].map(|client| client.alloc(WRITE as usize).unwrap());
    let (peer, key) = (writer.peer(&owner.address()).unwrap(), target.key());
    let piece = Piece {
        local: 0,
        remote: 0,
        len: WRITE,
    };
    body(&near, &far, &|| {
        drop(writer.run(Op::write(&peer, &source, &key, piece)).unwrap())
    });
}

fn request(daemon: &Daemon, head: &str) -> (String, String) {
    let mut stream = TcpStream::connect(daemon.metrics_address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
        .write_all(format!("{head} HTTP/1.1\r\nHost: here\r\n\r\n").as_bytes())
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.lines().next().unwrap().into(), body.into())
}

/// The one that `.ci/promtool` unpacks, or else the host's.
fn promtool() -> Option<PathBuf> {
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("promtool/promtool");
    let runs = |program: &PathBuf| Command::new(program).arg("--version").output().is_ok();
    [unpacked, "promtool".into()].into_iter().find(runs)
}

#[test]
fn top_shows_rates_and_latencies_by_core_rail_and_client() {
    with_traffic(|near, far, write| {
        let top = Process::capturing(&mut near.command(&["top", "--interval", "0.3"]));
        let has_row = |start: &[&str], fragments: &[&str]| {
            top.output().lines().any(|line| {
                line.split_whitespace()
                    .take(start.len())
                    .eq(start.iter().copied())
                    && fragments.iter().all(|fragment| line.contains(fragment))
            })
        };
        eventually("frames with traffic", || {
            write();
            let is_timed = has_row(&["0"], &["iB", " us"]) || has_row(&["0"], &["iB", " ms"]);
            let has_rail = has_row(&[far.address(), "0", "mlx5_0:1"], &["iB"]);
            let has_client = has_row(&[AWKWARD_NAME], &["iB", "owner@", "(rc_mlx5)"]);
            (is_timed && has_rail && has_client).then_some(())
        });
        let two = run(&mut near.command(&["top", "--interval", "0", "--count", "2"])).success();
        assert_eq!(two.matches("PACKETS/s  TRANSFERS/s").count(), 4, "{two}");
        assert!(!two.contains('\u{1b}'));
    });
}

#[test]
fn the_metrics_count_the_traffic_and_promtool_accepts_them() {
    with_traffic(|near, far, write| {
        (0..40).for_each(|_| write());
        let (bytes, remote) = (40 * WRITE, far.address());
        let expected = [
            r#"corelane_lane_transfers_total{client="a\"}\\n",lane="0"} 40"#.to_owned(),
            format!(r#"corelane_core_bytes_total{{core="0"}} {bytes}"#),
            format!(r#"corelane_connections{{remote="{remote}",transport="rc_mlx5"}} 1"#),
            format!(
                r#"corelane_rail_written_bytes_total{{remote="{remote}",rail="mlx5_0:1"}} {bytes}"#
            ),
            r#"corelane_core_transfer_duration_seconds_count{core="0"} 3"#.into(),
            r#"corelane_core_transfer_duration_seconds_bucket{core="0",le="0.000000256"} 0"#.into(),
            "corelane_network_handshakes_total 1".into(),
        ];
        let (status, page) = request(near, "GET /metrics");
        assert_eq!(status, "HTTP/1.1 200 OK");
        for sample in expected {
            assert!(
                page.lines().any(|line| line == sample),
                "no {sample} in\n{page}"
            );
        }

        let Some(promtool) = promtool() else {
            skip!("the format is not checked without promtool; run .ci/promtool");
        };
        let file = near.folder().join("page");
        fs::write(&file, page).unwrap();
        run(Command::new(promtool)
            .args(["check", "metrics"])
            .stdin(File::open(file).unwrap()))
        .success();
    });
}

#[test]
fn the_endpoint_serves_one_page_beside_a_stalled_request() {
    let daemon = Site::new().config(METRICS).start();
    let mut stalled = TcpStream::connect(daemon.metrics_address()).unwrap();
    stalled.write_all(b"GET /met").unwrap();
    for (head, status, has_body) in [
        ("GET /metrics?a=b", "200", true),
        ("HEAD /metrics", "200", false),
        ("GET /", "404", true),
        ("POST /metrics", "405", true),
    ] {
        let (line, body) = request(&daemon, head);
        assert!(
            line.contains(status) && body.is_empty() != has_body,
            "{head}: {line}"
        );
    }

    let other = Site::new();
    for (address, code, fragment) in [
        (daemon.metrics_address(), 1, "in use"),
        ("127.0.0.1", 2, "names no port"),
    ] {
        run(other
            .command(&["run"])
            .env("CORELANE_METRICS_LISTEN", address))
        .failure(code, fragment);
    }
}

#[test]
fn reading_the_statistics_wakes_no_core() {
    let daemon = Site::new().config(METRICS).start();
    let sleeps = || daemon.stat()["cores"][0]["sleeps"].as_u64().unwrap();
    let before = eventually("the core to sleep", || {
        Some(sleeps()).filter(|&count| count > 0)
    });
    for _ in 0..20 {
        request(&daemon, "GET /metrics");
    }
    assert_eq!(sleeps(), before);
}

#[test]
fn the_supervisor_hears_when_the_engine_is_ready_and_when_it_stops() {
    let site = Site::new();
    let path = site.folder().join("notify").display().to_string();
    let addresses = [
        SocketAddr::from_pathname(&path),
        SocketAddr::from_abstract_name(&path),
    ];
    for (address, name) in addresses
        .into_iter()
        .zip([path.clone(), format!("@{path}")])
    {
        let supervisor = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        supervisor.set_read_timeout(Some(PATIENCE)).unwrap();
        let hear = || {
            let mut state = [0; 64];
            let len = supervisor.recv(&mut state).unwrap();
            String::from_utf8_lossy(&state[..len]).into_owned()
        };
        let daemon = site.clone().env("NOTIFY_SOCKET", name).start();
        assert_eq!(hear(), "READY=1");
        daemon.stop().success();
        assert_eq!(hear(), "STOPPING=1");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let site = Site::new();
    let script = run(&mut site.command(&["completions", "bash"])).success();
    let complete = r#"
        COMP_WORDS=(corelane "$@") COMP_CWORD=$#
        _corelane corelane "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    for (words, expected) in [
        (&["doc"][..], "doctor\n"),
        (&["send", "--t"], "--timeout\n"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", &format!("{script}{complete}"), "bash"])
            .args(words);
        assert_eq!(run(&mut bash).success(), expected);
    }
}

#[test]
fn the_manual_page_and_the_docs_have_every_command() {
    let site = Site::new();
    let page = run(&mut site.command(&["manual"])).success();
    let help = run(&mut site.command(&["--help"])).success();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = commands
        .map_while(|line| line.split_whitespace().next())
        .collect();
    assert!(commands.len() > 10, "{help}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert!(
            page.contains(&format!("\\fBcorelane {command}")),
            "{command}"
        );
        assert!(
            include_str!("../../../docs/commands.md").contains(&format!("`{command}")),
            "{command}"
        );
    }
}
