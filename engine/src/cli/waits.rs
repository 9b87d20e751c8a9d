//! What waits on an engine's lanes, as `stat`, `top` and `doctor` read and show it.

#![forbid(unsafe_code)]

use std::cmp::Reverse;

use corelane::abi::waits::{Account, Wait, age_text, tag_text};
use serde::Deserialize;
use serde_json::Value;

use super::output::{Table, bytes, items, word};

/// One lane in an engine's statistics.
pub(super) struct Lane<'a> {
    pub client: &'a Value,
    /// Its address, without a host.
    pub name: String,
    /// `None` if it did not answer.
    pub account: Option<Account>,
}

pub(super) fn lanes(stat: &Value) -> impl Iterator<Item = Lane<'_>> {
    items(&stat["clients"]).iter().flat_map(|client| {
        items(&client["lanes"]).iter().map(move |lane| Lane {
            client,
            name: match lane["lane"].as_u64() {
                Some(number @ 1..) => format!("{}/{number}", word(&client["name"])),
                _ => word(&client["name"]),
            },
            account: Account::deserialize(&lane["waiting"]).ok(),
        })
    })
}

fn row(lane: &str, wait: &Wait) -> [String; 8] {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let mask = wait.mask.map(|mask| format!("&{mask:#x}"));
    let note = wait.note.iter().map(|note| format!("; {note}"));
    [
        lane.into(),
        wait.work.name().into(),
        wait.count.to_string(),
        or_dash(wait.tag.map(tag_text)) + &mask.unwrap_or_default(),
        or_dash(wait.peer.clone()),
        or_dash(wait.bytes.map(|size| bytes(size as f64))),
        age_text(wait.age_ms),
        wait.cause.phrase().to_owned() + &note.collect::<String>(),
    ]
}

/// What has waited for at least `least_ms`, the oldest first.
pub(super) fn table(stat: &Value, least_ms: u64) -> Table<8> {
    let remark = |lane: &str, count: String, text: &str| {
        [lane, "-", &count, "-", "-", "-", "-", text].map(String::from)
    };
    let mut rows = Vec::new();
    for Lane {
        client,
        name,
        account,
    } in lanes(stat)
    {
        let Some(account) = account else {
            let why = match client["paused"] == true {
                true => "unknown: its process is paused",
                false => "unknown: a thread has not left a call on the lane",
            };
            rows.push((u64::MAX, remark(&name, "-".into(), why)));
            continue;
        };
        let shown = account.waits.iter().filter(|it| it.age_ms >= least_ms);
        rows.extend(shown.map(|wait| (wait.age_ms, row(&name, wait))));
        let all = [account.operations, account.receives, account.unmatched];
        let all = all.into_iter().fold(0, u64::saturating_add);
        let rest = (account.waits.iter()).fold(all, |rest, it| rest.saturating_sub(it.count));
        if rest > 0 && least_ms == 0 {
            rows.push((
                0,
                remark(&name, rest.to_string(), "more that are not listed"),
            ));
        }
    }
    rows.sort_by_key(|(age, _)| Reverse(*age));
    let mut table = Table::new([
        "CLIENT", "WAITING", "COUNT", "TAG", "PEER", "SIZE", "AGE", "FOR",
    ]);
    rows.into_iter().for_each(|(_, row)| table.row(row));
    table
}
