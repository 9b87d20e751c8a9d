//! `corelane stat`: the state and totals of a user's running engines.

#![forbid(unsafe_code)]

use serde_json::Value;

use super::output::{self, Table, bits_per_second, bytes, items, nanos, plain, word};
use super::{Outcome, waits};

pub(super) fn show(as_json: bool) -> Outcome {
    let all = crate::stat_all(None)?;
    if as_json {
        return output::print_json(&all);
    }
    let pages: Vec<_> = engines(&all).map(page).collect();
    output::print(&(silent(&all) + &pages.join("\n")))
}

/// Each of the engines that [`crate::stat_all`] has found.
pub(super) fn engines(all: &Value) -> impl Iterator<Item = &Value> {
    [all].into_iter().chain(items(&all["other_engines"]))
}

/// A paragraph for each engine that did not answer.
pub(super) fn silent(all: &Value) -> String {
    let errors = items(&all["silent_engines"]).iter();
    errors
        .map(|it| plain(&word(&it["error"])) + "\n\n")
        .collect()
}

fn page(stat: &Value) -> String {
    let counters = stat["network"]["counters"]
        .as_object()
        .into_iter()
        .flatten();
    let counters: Vec<_> = counters
        .map(|(name, count)| format!("{} {count}", name.replace('_', " ")))
        .collect();
    let tables = [
        cores(stat).to_string(),
        clients(stat).to_string(),
        gpu_regions(stat).to_string(),
        peers(stat).to_string(),
        waits::table(stat, 0).to_string(),
        connections(stat).to_string(),
        health(stat).to_string(),
        rails(stat).to_string(),
    ];
    format!(
        "{}\n\n{}network: {}\n",
        headline(stat),
        tables.concat(),
        plain(&counters.join(", "))
    )
}

pub(super) fn headline(stat: &Value) -> String {
    let [version, pid] = ["version", "pid"].map(|key| word(&stat[key]));
    let listening = match stat["network"]["listening"].as_str() {
        Some(address) => format!("listening at {address}"),
        None => "not listening".into(),
    };
    let clients = items(&stat["clients"]).len();
    let plural = if clients == 1 { "" } else { "s" };
    let kind = stat["kind"]
        .as_str()
        .filter(|&kind| kind != "daemon")
        .map(|kind| format!("{kind} in "));
    let hidden = stat["hidden_clients"]
        .as_u64()
        .filter(|&count| count > 0)
        .map(|count| format!(" and {count} of other users"));
    let metrics = stat["metrics"]
        .as_str()
        .map(|at| format!(", metrics at {at}"));
    let [kind, hidden, metrics] = [kind, hidden, metrics].map(Option::unwrap_or_default);
    plain(&format!(
        "corelane {version}, {kind}pid {pid}, {listening}{metrics}, {clients} client{plural}{hidden}"
    ))
}

/// Each of a core's buckets of transfer times, as its limit in nanoseconds and its count.
pub(crate) fn latency_buckets(core: &Value) -> impl Iterator<Item = (u64, u64)> {
    let buckets = items(&core["latency"]["buckets"]).iter();
    buckets.filter_map(|bucket| Some((bucket[0].as_u64()?, bucket[1].as_u64()?)))
}

fn size(value: &Value) -> String {
    bytes(value.as_f64().unwrap_or(0.0))
}

fn cores(stat: &Value) -> Table<7> {
    let mut table = Table::new([
        "CORE",
        "CPU",
        "LANES",
        "PACKETS",
        "TRANSFERS",
        "COPIED",
        "SLEEPS",
    ]);
    for (index, core) in items(&stat["cores"]).iter().enumerate() {
        let [cpu, lanes, packets, transfers, sleeps] =
            ["cpu", "lanes", "packets", "transfers", "sleeps"].map(|key| word(&core[key]));
        let copied = size(&core["bytes_copied"]);
        table.row([
            index.to_string(),
            cpu,
            lanes,
            packets,
            transfers,
            copied,
            sleeps,
        ]);
    }
    table
}

fn clients(stat: &Value) -> Table<7> {
    let mut table = Table::new(["CLIENT", "PID", "UID", "MODE", "LANES", "REGIONS", "MEMORY"]);
    for client in items(&stat["clients"]) {
        let [name, pid, uid, mode, regions] =
            ["name", "pid", "uid", "thread_mode", "regions"].map(|key| word(&client[key]));
        let lanes = items(&client["lanes"]).len().to_string();
        table.row([
            name,
            pid,
            uid,
            mode,
            lanes,
            regions,
            size(&client["region_bytes"]),
        ]);
    }
    table
}

fn gpu_regions(stat: &Value) -> Table<4> {
    let mut table = Table::new(["CLIENT", "GPU", "REGION", "WAYS"]);
    for client in items(&stat["clients"]) {
        for region in items(&client["gpu_regions"]) {
            let ways: Vec<_> = items(&region["ways"]).iter().map(word).collect();
            let ways = if ways.is_empty() {
                "none yet".into()
            } else {
                ways.join(", ")
            };
            table.row([
                word(&client["name"]),
                word(&region["gpu"]),
                size(&region["bytes"]),
                ways,
            ]);
        }
    }
    table
}

fn peers(stat: &Value) -> Table<6> {
    let mut table = Table::new(["CLIENT", "LANE", "CORE", "PEER", "TRANSPORT", "PATH"]);
    for client in items(&stat["clients"]) {
        for lane in items(&client["lanes"]) {
            for peer in items(&lane["peers"]) {
                let own = [&client["name"], &lane["lane"], &lane["core"]];
                let [name, lane, core] = own.map(word);
                let [address, transport, path] =
                    ["address", "transport", "path"].map(|key| word(&peer[key]));
                table.row([name, lane, core, address, transport, path]);
            }
        }
    }
    table
}

fn connections(stat: &Value) -> Table<7> {
    let mut table = Table::new([
        "ENGINE",
        "TRANSPORT",
        "ENCRYPTED",
        "SENT",
        "RECEIVED",
        "TRANSFERS",
        "FAILED",
    ]);
    for connection in items(&stat["network"]["connections"]) {
        let total = |key: &str| {
            let paths = items(&connection["paths"]).iter();
            paths
                .filter_map(|path| path[key].as_f64())
                .fold(0.0, |a, b| a + b)
        };
        table.row([
            word(&connection["address"]),
            word(&connection["transport"]),
            (if connection["encrypted"] == true {
                "yes"
            } else {
                "no"
            })
            .into(),
            bytes(total("wire_bytes_sent")),
            bytes(total("wire_bytes_received")),
            total("transfers").to_string(),
            total("transfers_failed").to_string(),
        ]);
    }
    table
}

/// One figure of a connection's health, or a dash.
pub(super) fn figure(connection: &Value, key: &str, format: fn(f64) -> String) -> String {
    connection["health"][key]
        .as_f64()
        .map_or("-".into(), format)
}

fn health(stat: &Value) -> Table<6> {
    let mut table = Table::new([
        "ENGINE",
        "ROUND-TRIP",
        "RESENT",
        "WINDOW",
        "ACHIEVED",
        "LINK",
    ]);
    for connection in items(&stat["network"]["connections"]) {
        table.row([
            word(&connection["address"]),
            figure(connection, "round_trip_ns", nanos),
            word(&connection["health"]["retransmissions"]),
            figure(connection, "window_bytes", bytes),
            figure(connection, "achieved_bytes_per_s", bits_per_second),
            figure(connection, "link_bytes_per_s", bits_per_second),
        ]);
    }
    table
}

/// A rail's two ports. Those that cross between the connection's own are many, so one has no name
/// until it has been used.
pub(super) fn rail_name(connection: &Value, rail: &Value) -> Option<String> {
    let name = format!("{} -> {}", word(&rail["name"]), word(&rail["remote"]));
    let is_listed = items(&connection["rails"]).iter().any(|it| *it == name);
    (is_listed || rail["requests"] != 0 || rail["bytes_read"] != 0).then_some(name)
}

fn rails(stat: &Value) -> Table<7> {
    let mut table = Table::new([
        "ENGINE", "CORE", "RAIL", "WRITTEN", "READ", "REQUESTS", "REASON",
    ]);
    for connection in items(&stat["network"]["connections"]) {
        for path in items(&connection["paths"]) {
            for rail in items(&path["rails"]) {
                let Some(name) = rail_name(connection, rail) else {
                    continue;
                };
                table.row([
                    word(&connection["address"]),
                    word(&path["core"]),
                    name,
                    size(&rail["bytes_written"]),
                    size(&rail["bytes_read"]),
                    word(&rail["requests"]),
                    word(&rail["reason"]),
                ]);
            }
        }
    }
    table
}
