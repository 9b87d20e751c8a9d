//! Finds busy threads of engines and their clients that share a CPU, by looking at them a few times.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, thread};

use corelane::abi::threads::{name, state_and_cpu};
use serde_json::Value;

use super::{Check, Finding};
use crate::cli::output::items;

const LOOKS: usize = 10;
const PAUSE: Duration = Duration::from_millis(25);

fn threads_of(pid: i32) -> impl Iterator<Item = (i32, i32)> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    entries.filter_map(move |entry| Some((pid, entry.ok()?.file_name().to_str()?.parse().ok()?)))
}

/// Takes a quarter of a second.
pub(super) fn examine(engines: &[Value]) -> Vec<Finding> {
    let clients = engines.iter().flat_map(|stat| items(&stat["clients"]));
    let pids = engines
        .iter()
        .chain(clients)
        .filter_map(|it| it["pid"].as_i64());
    let pids: BTreeSet<_> = pids.map(|pid| pid as i32).collect();
    let running_on = |(pid, thread)| {
        let (state, cpu) = state_and_cpu(pid, thread)?;
        (state == 'R').then_some((cpu, (pid, thread)))
    };
    let mut busy: Vec<_> = pids
        .into_iter()
        .flat_map(threads_of)
        .filter_map(running_on)
        .collect();
    for _ in 0..LOOKS {
        thread::sleep(PAUSE);
        busy.retain(|&seen| running_on(seen.1) == Some(seen));
    }
    let mut by_cpu = BTreeMap::<_, Vec<_>>::new();
    for (cpu, (pid, thread)) in busy {
        let thread = format!("{} of process {pid}", name(pid, thread));
        by_cpu.entry(cpu).or_default().push(thread);
    }
    let finding =
        |(cpu, threads): (usize, Vec<String>)| {
            Check("shared cpu").note(
            format!("busy threads take turns on CPU {cpu}: {}", threads.join(", ")),
            "give each a CPU of its own (taskset, the launcher's binding, the [[core]] tables), or \
             have them sleep when idle",
        )
        };
    by_cpu
        .into_iter()
        .filter(|it| it.1.len() > 1)
        .map(finding)
        .collect()
}
