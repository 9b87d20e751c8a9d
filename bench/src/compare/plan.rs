//! The rows of the comparison: what is set against what, and the target for each ratio.

use super::peers::NixlWay;
use super::probe::Probe;
use super::ucx::Ucx;
use super::verdict::{Comparison, Metric, Target};
use crate::case::Transport::{Shm, Tcp};
use crate::case::{Case, Hosting, Memory, Mode, Setup, Test, Transport};
use crate::row::format_bytes;
use crate::sharing::Trial;
use Metric::{Bandwidth, Field, P50, P99, Rate};
use Target::{AtLeast, AtMost, Between};

/// Rows whose probes run back to back.
pub struct Group {
    pub name: &'static str,
    pub rows: fn() -> Vec<Comparison>,
}

pub const GROUPS: &[Group] = &[
    Group {
        name: "latency",
        rows: latency,
    },
    Group {
        name: "rate",
        rows: rate,
    },
    Group {
        name: "sizes",
        rows: sizes,
    },
    Group {
        name: "write",
        rows: write,
    },
    Group {
        name: "pages",
        rows: pages,
    },
    Group {
        name: "nop",
        rows: nop,
    },
    Group {
        name: "wake",
        rows: wake,
    },
    Group {
        name: "tcp",
        rows: tcp,
    },
    Group {
        name: "tcp-pages",
        rows: tcp_pages,
    },
    Group {
        name: "sharing",
        rows: sharing,
    },
    Group {
        name: "instructions",
        rows: instructions,
    },
];

/// A case whose length is set when it is run.
fn case(test: Test, size: usize) -> Case {
    Case::new(test, size, 0.0)
}

fn shm(case: Case) -> Probe {
    Probe::Ours(Shm, Setup::on(Shm), case)
}

/// UCX's tag and active-message tests, of which the better counts.
fn ucx(metric: Metric, transport: Transport, size: usize, mode: Mode) -> Vec<Probe> {
    let tests = match metric {
        P50 | P99 => ["tag_lat", "ucp_am_lat"],
        _ => ["tag_bw", "ucp_am_bw"],
    };
    let rank = if metric == P99 { 99 } else { 50 };
    let probe = |test| {
        Probe::Ucx(Ucx {
            test,
            transport,
            size,
            mode,
            rank,
        })
    };
    tests.map(probe).into()
}

fn ucx_shm(metric: Metric, size: usize) -> Vec<Probe> {
    ucx(metric, Shm, size, Mode::Single)
}

fn nixl(transport: Transport, case: &Case) -> Vec<Probe> {
    let probe = |way| Probe::Nixl {
        transport,
        case: case.clone(),
        way,
    };
    let mut ways = vec![NixlWay::Polling, NixlWay::ProgressThread];
    if transport == Transport::Tcp {
        ways.push(NixlWay::LargeSegments);
    }
    ways.into_iter().map(probe).collect()
}

fn latency() -> Vec<Comparison> {
    let row = |work, metric| Comparison::new(work, metric, shm(case(Test::Latency, 8)));
    let (median, tail) = (
        row("`shm`, 8 B one way, p50", P50),
        row("`shm`, 8 B one way, p99", P99),
    );
    let loaded = shm(Case {
        offered: Some(1e6),
        ..case(Test::Latency, 8)
    });
    vec![
        median.against([Probe::CacheLine]).target(AtMost(1.2)),
        median.against(ucx_shm(P50, 8)).target(AtMost(1.0)),
        median.against([Probe::Iceoryx2]).target(AtMost(1.0)),
        tail.against([Probe::Iceoryx2]).target(AtMost(1.0)),
        tail.against(ucx_shm(P99, 8)).target(AtMost(1.0)),
        Comparison::new("`shm`, 8 B at 1 M/s offered, p50", P50, loaded.clone()),
        Comparison::new("`shm`, 8 B at 1 M/s offered, p99", P99, loaded),
    ]
}

fn rate() -> Vec<Comparison> {
    let ours = |mode, burst| {
        let setup = Setup {
            mode,
            ..Setup::on(Shm)
        };
        Probe::Ours(Shm, setup, case(Test::Rate, 8).in_bursts(burst))
    };
    let row = |work, mode, burst| Comparison::new(work, Rate, ours(mode, burst));
    let multi = || ucx(Rate, Shm, 8, Mode::Multi);
    vec![
        row(
            "`shm`, 8 B rate, `serialized` against `single`",
            Mode::Serialized,
            1,
        )
        .against([ours(Mode::Single, 1)])
        .target(AtLeast(0.95)),
        row("`shm`, 8 B rate, one call a message", Mode::Single, 1)
            .against(ucx_shm(Rate, 8))
            .target(AtLeast(4.0)),
        row("`shm`, 8 B rate, bursts of 32", Mode::Single, 32)
            .against(ucx_shm(Rate, 8))
            .target(AtLeast(10.0)),
        row("`shm`, 8 B rate, `multi`", Mode::Multi, 1)
            .against(multi())
            .target(AtLeast(1.5)),
        row("`shm`, 8 B rate, `multi`, bursts of 32", Mode::Multi, 32)
            .against(multi())
            .target(AtLeast(5.0)),
    ]
}

fn sizes() -> Vec<Comparison> {
    let sizes = [
        8,
        64,
        512,
        4 << 10,
        16 << 10,
        32 << 10,
        128 << 10,
        1 << 20,
        16 << 20,
    ];
    let row = |size| {
        let work = format!("`shm`, messages of {}", format_bytes(size));
        Comparison::new(work, Bandwidth, shm(case(Test::Rate, size)))
            .against(ucx_shm(Bandwidth, size))
            .target(AtLeast(1.0))
    };
    sizes.map(row).into()
}

fn write() -> Vec<Comparison> {
    let plain = case(Test::Write, 1 << 20);
    let read = Case {
        consume: true,
        ..plain.clone()
    };
    let row = |work, case| {
        Comparison::new(work, Bandwidth, shm(case)).against([Probe::Memcpy(plain.clone())])
    };
    vec![
        row("`shm`, 1 MiB write", plain.clone()).target(AtLeast(0.95)),
        row("`shm`, 1 MiB write, every byte read by the target", read),
    ]
}

fn pages() -> Vec<Comparison> {
    let pages = case(Test::Pages, 4096);
    let row = |memory| {
        let work = format!("`shm`, scattered 4 KiB pages, {memory} memory");
        Comparison::new(
            work,
            Bandwidth,
            shm(Case {
                memory,
                ..pages.clone()
            }),
        )
    };
    vec![
        row(Memory::Shared)
            .against([Probe::Memcpy(pages.clone())])
            .target(AtLeast(0.8)),
        row(Memory::Shared)
            .against(nixl(Shm, &pages))
            .target(AtLeast(15.0)),
        row(Memory::Foreign)
            .against(nixl(Shm, &pages))
            .target(AtLeast(6.0)),
    ]
}

fn nop() -> Vec<Comparison> {
    let nop = case(Test::Nop, 0);
    vec![
        Comparison::new(
            "`nop`, half its round trip, p50",
            Metric::HalfP50,
            shm(nop.clone()),
        )
        .against([Probe::CacheLine])
        .target(AtMost(1.3)),
        Comparison::new(
            "`nop` rate, bursts of 32",
            Rate,
            shm(Case {
                window: Some(128),
                ..nop.in_bursts(32)
            }),
        )
        .against(ucx_shm(Rate, 8))
        .target(AtLeast(5.0)),
    ]
}

fn wake() -> Vec<Comparison> {
    let row = Comparison::new(
        "first message to a sleeper, p50",
        P50,
        shm(case(Test::Wake, 8)),
    );
    vec![row.against([Probe::Pipe]).target(AtMost(1.2))]
}

/// A row with inline engines, which has the target, and one with daemons.
fn over_tcp(
    work: &str,
    metric: Metric,
    case: Case,
    peers: Vec<Probe>,
    target: Target,
) -> [Comparison; 2] {
    let row = |hosting| {
        let ours = Probe::Ours(
            Tcp,
            Setup {
                hosting,
                ..Setup::on(Tcp)
            },
            case.clone(),
        );
        Comparison::new(format!("`tcp`, {work}, {hosting}"), metric, ours).against(peers.clone())
    };
    [row(Hosting::Inline).target(target), row(Hosting::Daemon)]
}

fn tcp() -> Vec<Comparison> {
    let rows = |work, metric, test, size, target| {
        over_tcp(
            work,
            metric,
            case(test, size),
            ucx(metric, Tcp, size, Mode::Single),
            target,
        )
    };
    [
        rows("8 B one way, p50", P50, Test::Latency, 8, AtMost(0.9)),
        rows("8 B rate", Rate, Test::Rate, 8, AtLeast(25.0)),
        rows(
            "messages of 1 MiB",
            Bandwidth,
            Test::Rate,
            1 << 20,
            AtLeast(1.0),
        ),
    ]
    .concat()
}

fn tcp_pages() -> Vec<Comparison> {
    let rows = |size, ratio| {
        let pages = case(Test::Pages, size);
        let mut peers = nixl(Tcp, &pages);
        peers.extend([1, 4].map(|threads| Probe::Mooncake {
            case: pages.clone(),
            threads,
        }));
        let work = format!("scattered {} pages", format_bytes(size));
        over_tcp(&work, Bandwidth, pages, peers, AtLeast(ratio))
    };
    [rows(4 << 10, 10.0), rows(64 << 10, 3.0)].concat()
}

fn sharing() -> Vec<Comparison> {
    let row = |work, trial, field, target| {
        Comparison::new(work, Field(field), Probe::Sharing(trial)).target(target)
    };
    // Tenfold work may cost tenfold, and a tenth more for the noise between two single figures.
    let linear = AtMost(11.0);
    vec![
        row(
            "slices that an 8 B write waits beside 64 MiB writes, p99",
            Trial::Bulk,
            "slices_waited",
            AtMost(2.0),
        ),
        row(
            "shares of two clients weighted 3 to 1",
            Trial::Weights,
            "share",
            Between(2.7, 3.3),
        ),
        row(
            "slowdown of a pair by 1,000 idle clients",
            Trial::Idle,
            "slowdown",
            AtMost(1.1),
        ),
        row(
            "100 to 1,000 clients, growth of time",
            Trial::Clients,
            "time_growth",
            linear,
        ),
        row(
            "100 to 1,000 clients, growth of memory",
            Trial::Clients,
            "memory_growth",
            linear,
        ),
        row(
            "10,000 to 100,000 pages, growth of time",
            Trial::Pages,
            "time_growth",
            linear,
        ),
        row(
            "10,000 to 100,000 pages, growth of memory",
            Trial::Pages,
            "memory_growth",
            linear,
        ),
    ]
}

fn instructions() -> Vec<Comparison> {
    let work = "`rc_mlx5` on the NIC model, instructions an 8 B write, bursts of 16";
    let row = Comparison::new(work, Field("instructions"), Probe::Posting("rc_mlx5"));
    vec![
        row.against(["libmlx5, by pointer", "libmlx5, inline"].map(Probe::Posting))
            .target(AtMost(0.5)),
    ]
}
