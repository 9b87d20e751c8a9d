//! Choosing the CPUs of a test, and pinning threads to them.

#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Usage;

/// The CPUs to use, in order: the client's, the server's, then those of polling cores.
#[derive(Clone, Debug)]
pub struct Cpus(Vec<usize>);

impl Cpus {
    /// Takes `chosen`, or else the allowed CPUs, with second threads of a physical core last.
    pub fn new(chosen: &[usize]) -> Result<Self> {
        let set = sched_getaffinity(None).context("cannot read the allowed CPUs")?;
        let mut allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&it| set.is_set(it)).collect();
        for cpu in chosen {
            let why = format!("--cpus: CPU {cpu} is not among the allowed ones, {allowed:?}");
            ensure!(allowed.contains(cpu), Usage(why));
        }
        if !chosen.is_empty() {
            return Ok(Self(chosen.to_vec()));
        }
        let mut cores = HashSet::new();
        allowed.sort_by_cached_key(|cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(path).is_ok_and(|siblings| !cores.insert(siblings))
        });
        Ok(Self(allowed))
    }

    /// The CPU for the `place`th busy thread. When they run out, CPUs are shared.
    pub fn at(&self, place: usize) -> usize {
        self.0[place % self.0.len()]
    }

    /// How many different CPUs there are.
    pub fn count(&self) -> usize {
        self.0.iter().collect::<HashSet<_>>().len()
    }
}

/// Pins the calling thread.
pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
}
