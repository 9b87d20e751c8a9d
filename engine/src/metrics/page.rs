//! Writes an engine's statistics in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::Value;

use crate::cli::output::{items, plain, word};
use crate::cli::stat::latency_buckets;

/// The field of the statistics, the end of the metric's name, and its help.
type Metric = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const OF_TRAFFIC: &[Metric] = &[
    ("packets", "packets_total", "Packets sent through the engine."),
    ("transfers", "transfers_total", "Reads, writes, atomics and flushes posted to the engine."),
    ("bytes", "bytes_total", "Bytes of those packets, reads and writes."),
];
#[rustfmt::skip]
const OF_CORE: &[Metric] = &[
    ("lanes", "lanes", "Open lanes."),
    ("bytes_copied", "copied_bytes_total", "Bytes copied between two clients of this engine."),
    ("sleeps", "sleeps_total", "Times that the core went to sleep."),
];
#[rustfmt::skip]
const OF_CLIENT: &[Metric] = &[
    ("regions", "regions", "Registered regions."),
    ("region_bytes", "region_bytes", "Bytes of the registered regions."),
];
#[rustfmt::skip]
const OF_NETWORK: &[Metric] = &[
    ("dials", "dials_total", "Attempts to reach another engine."),
    ("handshakes", "handshakes_total", "Handshakes that ended in a connection."),
    ("refused", "refused_total", "Incoming connections that were turned away."),
    ("lost", "lost_total", "Connections that have ended."),
];
#[rustfmt::skip]
const OF_PATH: &[Metric] = &[
    ("wire_bytes_sent", "sent_bytes_total", "Bytes sent as frames to another engine."),
    ("wire_bytes_received", "received_bytes_total", "Bytes received as frames from another engine."),
    ("transfers_failed", "failed_transfers_total", "Transfers to another engine that failed."),
    ("bytes_staged", "staged_bytes_total", "Bytes copied through a buffer on their way to or from a NIC."),
    ("resumptions", "resumptions_total", "Times that a path carried on over new links."),
];
#[rustfmt::skip]
const OF_RAIL: &[Metric] = &[
    ("bytes_written", "written_bytes_total", "Bytes written by RDMA through a local port."),
    ("bytes_read", "read_bytes_total", "Bytes read by RDMA through a local port."),
    ("requests", "requests_total", "Work requests posted on a local port."),
];

#[rustfmt::skip]
const OF_WAITING: &[Metric] = &[
    ("operations", "operations", "Operations in flight, but for receives that have met no message."),
    ("receives", "posted_receives", "Receives that have met no message."),
    ("unmatched", "unmatched_messages", "Messages that have met no receive."),
];
#[rustfmt::skip]
const OF_HEALTH: &[Metric] = &[
    ("retransmissions", "retransmissions_total", "Segments sent again, or on RDMA the local ports' retries."),
    ("window_bytes", "window_bytes", "Bytes that may be in flight to another engine."),
    ("achieved_bytes_per_s", "achieved_bytes_per_second", "The rate of TCP while it had bulk data to send."),
    ("link_bytes_per_s", "link_bytes_per_second", "The rate of the local interface or ports."),
];

pub(super) fn render(stat: &Value) -> String {
    let mut page = Page::default();
    let version = label("version", &stat["version"]);
    page.add("build_info", "The engine's release.", &version, 1);
    let clients = items(&stat["clients"]);
    page.add("clients", "Attached clients.", "", clients.len() as u64);
    for (index, core) in items(&stat["cores"]).iter().enumerate() {
        page.add_all(
            "core",
            &[OF_TRAFFIC, OF_CORE].concat(),
            &label("core", &index.into()),
            core,
        );
    }
    for client in clients {
        let name = label("client", &client["name"]);
        page.add_all("client", OF_CLIENT, &name, client);
        page.add(
            "client_paused",
            "Whether the client does not answer.",
            &name,
            (client["paused"] == true).into(),
        );
        for lane in items(&client["lanes"]) {
            let labels = format!("{name},{}", label("lane", &lane["lane"]));
            page.add_all("lane", OF_TRAFFIC, &labels, lane);
            page.add_all("lane", OF_WAITING, &labels, &lane["waiting"]);
            let operations = items(&lane["waiting"]["waits"])
                .iter()
                .filter(|it| it["work"] != "message" && it["cause"] != "message");
            let oldest = operations
                .filter_map(|it| it["age_ms"].as_u64())
                .max()
                .unwrap_or(0);
            let help = "The age of the oldest operation in flight.";
            page.add(
                "lane_oldest_operation_seconds",
                help,
                &labels,
                oldest.saturating_mul(1_000_000),
            );
        }
    }
    page.add_all("network", OF_NETWORK, "", &stat["network"]["counters"]);
    for connection in items(&stat["network"]["connections"]) {
        let remote = label("remote", &connection["address"]);
        let labels = format!("{remote},{}", label("transport", &connection["transport"]));
        page.add("connections", "Connections to other engines.", &labels, 1);
        let health = &connection["health"];
        page.add_all("remote", OF_HEALTH, &remote, health);
        if let Some(nanos) = health["round_trip_ns"].as_u64() {
            page.add(
                "remote_round_trip_seconds",
                "The round trip to another engine.",
                &remote,
                nanos,
            );
        }
        for path in items(&connection["paths"]) {
            page.add_all("remote", OF_PATH, &remote, path);
            for rail in items(&path["rails"]) {
                let labels = format!("{remote},{}", label("rail", &rail["name"]));
                page.add_all("rail", OF_RAIL, &labels, rail);
            }
        }
    }
    page.text() + &latencies(items(&stat["cores"]))
}

fn label(name: &str, value: &Value) -> String {
    let escaped = plain(&word(value))
        .replace('\\', "\\\\")
        .replace('"', "\\\"");
    format!("{name}=\"{escaped}\"")
}

/// For each metric, its help and its samples by their labels. Times are kept in nanoseconds.
#[derive(Default)]
struct Page(BTreeMap<String, (&'static str, BTreeMap<String, u64>)>);

impl Page {
    /// Samples with the same labels add up, as those of a connection's paths do.
    fn add(&mut self, name: &str, help: &'static str, labels: &str, amount: u64) {
        let (_, samples) = self.0.entry(name.into()).or_insert((help, BTreeMap::new()));
        let sample = samples.entry(labels.into()).or_default();
        *sample = sample.wrapping_add(amount);
    }

    fn add_all(&mut self, subject: &str, metrics: &[Metric], labels: &str, source: &Value) {
        for (field, name, help) in metrics {
            if let Some(amount) = source[field].as_u64() {
                self.add(&format!("{subject}_{name}"), help, labels, amount);
            }
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for (name, (help, samples)) in &self.0 {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            text += &heading(name, kind, help);
            for (labels, &amount) in samples {
                let amount = match name.ends_with("_seconds") {
                    true => (amount as f64 / 1e9).to_string(),
                    false => amount.to_string(),
                };
                let _ = match labels.is_empty() {
                    true => writeln!(text, "corelane_{name} {amount}"),
                    false => writeln!(text, "corelane_{name}{{{labels}}} {amount}"),
                };
            }
        }
        text
    }
}

fn heading(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP corelane_{name} {help}\n# TYPE corelane_{name} {kind}\n")
}

fn latencies(cores: &[Value]) -> String {
    const NAME: &str = "core_transfer_duration_seconds";
    let help = "Time from a core's taking a transfer to its completion, for a sample of transfers.";
    let mut text = heading(NAME, "histogram", help);
    for (index, core) in cores.iter().enumerate() {
        let up_to = |most| {
            let buckets = latency_buckets(core).filter(|&(limit, _)| limit <= most);
            buckets.map(|(_, count)| count).sum::<u64>()
        };
        let mut sample = |part: &str, more_labels: String, value: String| {
            let _ = writeln!(
                text,
                "corelane_{NAME}_{part}{{core=\"{index}\"{more_labels}}} {value}"
            );
        };
        let seconds = |nanos: u64| (nanos as f64 / 1e9).to_string();
        // Powers of two are limits of the engine's own buckets, so these counts are exact.
        for limit in (8..=32).map(|power| 1 << power) {
            sample(
                "bucket",
                format!(",le=\"{}\"", seconds(limit)),
                up_to(limit).to_string(),
            );
        }
        sample("bucket", ",le=\"+Inf\"".into(), up_to(u64::MAX).to_string());
        sample(
            "sum",
            String::new(),
            seconds(core["latency"]["sum_ns"].as_u64().unwrap_or(0)),
        );
        sample("count", String::new(), up_to(u64::MAX).to_string());
    }
    text
}
