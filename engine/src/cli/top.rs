//! `corelane top`: what a user's running engines have done since a moment ago, again and again.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::output::{self, Table, bytes, items, nanos, scaled, word};
use super::stat::{engines, figure, headline, latency_buckets, rail_name, silent};
use super::{Outcome, waits};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

/// Shorter waits are left out.
const SHORTEST_WAIT_MS: u64 = 100;

pub(super) fn watch(interval: Duration, count: Option<u64>) -> Outcome {
    let (mut before, mut then) = (crate::stat_all(None)?, Instant::now());
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval.max(SHORTEST_INTERVAL));
        let (stat, now) = (crate::stat_all(None)?, Instant::now());
        let frame = |stat: &Value| {
            let before = engines(&before).find(|it| it["engine"] == stat["engine"]);
            let change = Change {
                before: before.unwrap_or(&Value::Null),
                now: stat,
                seconds: (now - then).as_secs_f64(),
            };
            change.frame()
        };
        let frames: String = engines(&stat).map(frame).collect();
        if !output::offer(&for_screen(silent(&stat) + &frames))? {
            break;
        }
        (before, then) = (stat, now);
    }
    Ok(())
}

/// On a terminal a frame replaces the last one, and is cut to fit.
fn for_screen(frame: String) -> String {
    if !io::stdout().is_terminal() {
        return frame;
    }
    let (rows, columns) = console::Term::stdout().size();
    let lines = frame.lines().take(usize::from(rows).saturating_sub(1));
    let fit = |line: &str| {
        line.chars()
            .take(usize::from(columns).saturating_sub(1))
            .collect::<String>()
            + "\x1b[K\n"
    };
    format!("\x1b[H{}\x1b[J", lines.map(fit).collect::<String>())
}

/// One part of the engine's statistics, at two moments. What is new was null before.
#[derive(Clone, Copy)]
struct Change<'a> {
    before: &'a Value,
    now: &'a Value,
    seconds: f64,
}

impl Change<'_> {
    fn field(self, key: &str) -> Self {
        Self {
            before: &self.before[key],
            now: &self.now[key],
            ..self
        }
    }

    /// The items of the list `key`, matched by their fields `identity`, or with none by position.
    fn each(self, key: &str, identity: &[&str]) -> Vec<Self> {
        let name = |(position, item): (usize, &Value)| match identity {
            [] => vec![position.to_string()],
            _ => identity.iter().map(|field| word(&item[field])).collect(),
        };
        let Self { before, now, .. } = self.field(key);
        let before: HashMap<_, _> = items(before)
            .iter()
            .enumerate()
            .map(|it| (name(it), it.1))
            .collect();
        let pair = |(position, now)| Self {
            before: before
                .get(&name((position, now)))
                .copied()
                .unwrap_or(&Value::Null),
            now,
            ..self
        };
        items(now).iter().enumerate().map(pair).collect()
    }

    fn word(self, key: &str) -> String {
        word(&self.now[key])
    }

    fn rate(self, key: &str) -> f64 {
        let [before, now] = [self.before, self.now].map(|it| it[key].as_u64().unwrap_or(0));
        now.saturating_sub(before) as f64 / self.seconds
    }

    /// The time within which `share` of a core's newly timed transfers ended. With none, as on a slow
    /// link, it is of all that the core has timed, and in brackets.
    fn percentile(self, share: f64) -> String {
        let before: HashMap<_, _> = latency_buckets(self.before).collect();
        let mut total = 0;
        let running_total = |(limit, count): (u64, u64)| {
            total += count.saturating_sub(before.get(&limit).copied().unwrap_or(0));
            (limit, total)
        };
        let totals: Vec<_> = latency_buckets(self.now).map(running_total).collect();
        let wanted = (total as f64 * share).ceil().max(1.0) as u64;
        match totals.into_iter().find(|&(_, so_far)| so_far >= wanted) {
            Some((limit, _)) => nanos(limit as f64),
            None if before.is_empty() => "-".into(),
            None => format!(
                "({})",
                Change {
                    before: &Value::Null,
                    ..self
                }
                .percentile(share)
            ),
        }
    }

    fn frame(self) -> String {
        let (engines, rails) = self.network();
        format!(
            "{}\n\n{}{engines}{rails}{}{}",
            headline(self.now),
            self.cores(),
            waits::table(self.now, SHORTEST_WAIT_MS),
            self.lanes()
        )
    }

    fn cores(self) -> Table<10> {
        let mut table = Table::new([
            "CORE",
            "CPU",
            "LANES",
            "PACKETS/s",
            "TRANSFERS/s",
            "BYTES/s",
            "SLEEPS/s",
            "P50",
            "P99",
            "P99.9",
        ]);
        for (index, core) in self.each("cores", &[]).into_iter().enumerate() {
            table.row([
                index.to_string(),
                core.word("cpu"),
                core.word("lanes"),
                count(core.rate("packets")),
                count(core.rate("transfers")),
                bytes(core.rate("bytes")),
                count(core.rate("sleeps")),
                core.percentile(0.5),
                core.percentile(0.99),
                core.percentile(0.999),
            ]);
        }
        table
    }

    fn network(self) -> (Table<9>, Table<6>) {
        let mut engines = Table::new([
            "ENGINE",
            "TRANSPORT",
            "SENT/s",
            "RECEIVED/s",
            "FAILED/s",
            "OF-LINK",
            "ROUND-TRIP",
            "RESENT/s",
            "WINDOW",
        ]);
        let mut rails = Table::new([
            "ENGINE",
            "CORE",
            "RAIL",
            "WRITTEN/s",
            "READ/s",
            "REQUESTS/s",
        ]);
        for connection in self.field("network").each("connections", &["engine"]) {
            let paths = connection.each("paths", &[]);
            let total = |key| paths.iter().fold(0.0, |sum, path| sum + path.rate(key));
            let on_rails = |key| {
                paths
                    .iter()
                    .flat_map(|path| path.each("rails", &["name", "remote"]))
                    .fold(0.0, |sum, rail| sum + rail.rate(key))
            };
            let busier_way = f64::max(
                total("wire_bytes_sent") + on_rails("bytes_written"),
                total("wire_bytes_received") + on_rails("bytes_read"),
            );
            let link = connection.now["health"]["link_bytes_per_s"].as_f64();
            engines.row([
                connection.word("address"),
                connection.word("transport"),
                bytes(total("wire_bytes_sent")),
                bytes(total("wire_bytes_received")),
                count(total("transfers_failed")),
                link.map_or("-".into(), |link| {
                    format!("{:.0}%", 100.0 * busier_way / link)
                }),
                figure(connection.now, "round_trip_ns", nanos),
                count(connection.field("health").rate("retransmissions")),
                figure(connection.now, "window_bytes", bytes),
            ]);
            for path in &paths {
                for rail in path.each("rails", &["name", "remote"]) {
                    let Some(name) = rail_name(connection.now, rail.now) else {
                        continue;
                    };
                    rails.row([
                        connection.word("address"),
                        path.word("core"),
                        name,
                        bytes(rail.rate("bytes_written")),
                        bytes(rail.rate("bytes_read")),
                        count(rail.rate("requests")),
                    ]);
                }
            }
        }
        (engines, rails)
    }

    /// The busiest come first, and so stay on the screen.
    fn lanes(self) -> Table<8> {
        let mut table = Table::new([
            "CLIENT",
            "PID",
            "LANE",
            "CORE",
            "PACKETS/s",
            "TRANSFERS/s",
            "BYTES/s",
            "PEERS",
        ]);
        let mut lanes = Vec::new();
        for client in self.each("clients", &["name", "pid"]) {
            lanes.extend(
                client
                    .each("lanes", &["lane"])
                    .into_iter()
                    .map(|lane| (client, lane)),
            );
        }
        lanes.sort_by_key(|(_, lane)| Reverse(lane.rate("bytes") as u64));
        for (client, lane) in lanes {
            table.row([
                client.word("name"),
                client.word("pid"),
                lane.word("lane"),
                lane.word("core"),
                count(lane.rate("packets")),
                count(lane.rate("transfers")),
                bytes(lane.rate("bytes")),
                peers(items(&lane.now["peers"])),
            ]);
        }
        table
    }
}

fn count(amount: f64) -> String {
    scaled(amount, 1000.0, &["", " k", " M", " G"])
}

fn peers(peers: &[Value]) -> String {
    const MOST: usize = 3;
    let describe = |peer: &Value| {
        let way = if peer["path"] == "direct" {
            "path"
        } else {
            "transport"
        };
        format!("{} ({})", word(&peer["address"]), word(&peer[way]))
    };
    let mut shown: Vec<_> = peers.iter().take(MOST).map(describe).collect();
    shown.extend((peers.len() > MOST).then(|| format!("{} more", peers.len() - MOST)));
    shown.join(", ")
}

#[cfg(test)]
mod tests {
    use corelane::abi::waits::Account;
    use serde_json::json;

    use super::*;

    #[test]
    fn rates_and_percentiles_cover_only_the_interval_and_follow_clients_by_name() {
        let client = |name, bytes| json!({"name": name, "pid": 7, "lanes": [{"lane": 0, "core": 0, "bytes": bytes, "waiting": Account::default()}]});
        let before = json!({
            "cores": [{"packets": 1000, "latency": {"buckets": [[64, 9000], [2048, 10]]}}],
            "clients": [client("gone", 5), client("old", 1 << 20)],
        });
        let now = json!({
            "cores": [{"cpu": 3, "lanes": 2, "packets": 5000, "latency": {"buckets": [[64, 9000], [2048, 1000], [4096, 9], [1 << 20, 1]]}}],
            "clients": [client("old", (1 << 20) + 20), client("new", 4096)],
        });
        let frame = Change {
            before: &before,
            now: &now,
            seconds: 2.0,
        }
        .frame();
        let lines: Vec<_> = frame
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(lines[3], "0 3 2 2.0 k 0 0 B 0 2.0 us 2.0 us 4.1 us");
        assert_eq!(lines[6..8], ["new 7 0 0 0 0 2.0 KiB", "old 7 0 0 0 0 10 B"]);
        let core = &now["cores"][0];
        let quiet = Change {
            before: core,
            now: core,
            seconds: 1.0,
        };
        assert_eq!(quiet.percentile(0.99), "(2.0 us)");
    }
}
