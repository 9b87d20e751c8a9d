//! Starting, idling and stopping the daemon.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use corelane::{Client, ErrorKind, Filter, Single};
use corelane_tests::artifacts;
use corelane_tests::daemon::Site;
use corelane_tests::process::{Signal, run};

fn proc_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()
}

#[test]
fn the_program_starts_with_no_libibverbs_cuda_or_nvml() {
    let optional = [
        "libibverbs.so.1",
        "libmlx5.so.1",
        "librdmacm.so.1",
        "libcuda.so.1",
        "libnvidia-ml.so.1",
    ];
    let linked = run(Command::new("ldd").arg(artifacts::corelane())).success();
    assert!(
        linked.contains("libc.so") && !optional.iter().any(|name| linked.contains(name)),
        "{linked}"
    );

    // The loader finds these first, and gives up on them.
    let site = Site::new().config("[[core]]\ngpu = 'all'");
    for name in optional {
        symlink(site.config_file(), site.folder().join(name)).unwrap();
    }
    let site = site.clone().env("LD_LIBRARY_PATH", site.folder());
    let info = run(&mut site.configured(&["info"])).success();
    assert!(
        info.contains("libibverbs cannot be loaded") && info.contains("libcuda"),
        "{info}"
    );
    let daemon = site.start();
    let client: Client = daemon.options().attach().unwrap();
    client.run(corelane::Op::nop()).unwrap();
}

#[test]
fn a_second_engine_is_refused_and_a_stale_socket_is_replaced() {
    let site = Site::new();
    let first = site.start();
    run(&mut site.configured(&["run"])).failure(1, site.socket().to_str().unwrap());
    assert_eq!(first.stat()["pid"], first.process.id());

    drop(first);
    assert!(site.socket().exists(), "SIGKILL leaves the socket");
    let second = site.start();
    assert_eq!(second.stat()["pid"], second.process.id());
}

#[test]
fn a_file_in_the_socket_s_place_is_left_alone() {
    let site = Site::new();
    let site = site
        .clone()
        .env("CORELANE_SOCKET", site.config_file())
        .config("# mine");
    let ended = run(&mut site.configured(&["run"]));
    assert!(
        !ended.status.success() && ended.log.contains("engine.toml"),
        "{ended:#?}"
    );
    assert_eq!(fs::read_to_string(site.config_file()).unwrap(), "# mine");
}

#[test]
fn with_no_engine_every_client_says_how_to_start_one() {
    let site = Site::new();
    let check = || {
        let error = site.options().attach::<Single>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoEngine);
        assert!(error.to_string().contains("\"corelane run\""), "{error}");
        for args in [&["stat"][..], &["send", "a"], &["recv", "a"]] {
            run(&mut site.command(args)).failure(1, "start one with \"corelane run\"");
        }
    };
    check();
    drop(site.start());
    check();
}

#[test]
fn either_signal_stops_the_engine_cleanly_with_clients_attached() {
    for signal in [Signal::TERM, Signal::INT] {
        let site = Site::new();
        let daemon = site.start();
        let _client: Client = daemon.options().attach().unwrap();
        daemon.process.signal(signal);
        let output = daemon.process.finish().success();
        assert_eq!(
            output,
            format!("ready socket={}\n", site.socket().display())
        );
        assert!(!site.socket().exists());
    }
}

#[test]
fn the_engine_raises_its_descriptor_limit() {
    let site = Site::new();
    let mut shell = Command::new("sh");
    site.apply(&mut shell)
        .args(["-c", "ulimit -S -n 64 && exec \"$0\" run"])
        .arg(artifacts::corelane());
    let daemon = site.start_with(|command| {
        *command = shell;
        command
    });
    let limits = proc_file(daemon.process.id(), "limits");
    let line = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max open files"));
    let soft_and_hard: Vec<_> = line.unwrap().split_whitespace().collect();
    assert_eq!(soft_and_hard[0], soft_and_hard[1]);
}

#[test]
fn an_idle_engine_with_clients_takes_little_cpu_and_memory() {
    const CLIENTS: u64 = 16;
    let daemon = Site::new().start();
    let pid = daemon.process.id();
    let resident_kib = || -> u64 {
        let status = proc_file(pid, "status");
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
    };
    assert!(resident_kib() < 32 << 10, "{} KiB", resident_kib());

    let attach = |n| {
        daemon
            .options()
            .name(format!("c{n}"))
            .direct(false)
            .attach()
            .unwrap()
    };
    let clients: Vec<Client> = (0..CLIENTS).map(attach).collect();
    for pair in clients.chunks(2) {
        pair[0]
            .send(&pair[0].peer(pair[1].name()).unwrap(), 0, b"once")
            .unwrap();
        pair[1].recv(Filter::any()).unwrap();
    }
    assert!(
        resident_kib() < (32 + 4 * CLIENTS) << 10,
        "{} KiB",
        resident_kib()
    );

    let busy = || -> Duration {
        let stat = proc_file(pid, "stat");
        let times = stat
            .rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2);
        let ticks: u32 = times.map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32
    };
    let (began, before) = (Instant::now(), busy());
    std::thread::sleep(Duration::from_secs(3));
    let used = busy() - before;
    assert!(
        used < began.elapsed() / 100,
        "{used:?} of {:?}",
        began.elapsed()
    );
}
