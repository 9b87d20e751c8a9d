//! What a transfer's links could carry, and what would hold it below that: pure functions of the
//! two hosts' facts and of the ports that it used.

use std::collections::BTreeSet;

use corelane_drivers::topology::Distance;
use serde::Serialize;

use super::host::{Facts, Memory, Nic};
use crate::cli::output::bytes;

const LARGEST_MTU: u32 = 4096;

/// One host's part in some transfers.
pub struct End<'a> {
    /// "here" or "there".
    pub side: &'static str,
    pub facts: &'a Facts,
    pub memories: Vec<&'a Memory>,
    /// The ports whose NICs moved the data.
    pub ports: BTreeSet<&'a str>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Cause {
    /// `tcp`, `staging`, `far_nic`, `pcie` or `mtu`.
    pub kind: &'static str,
    pub text: String,
}

impl End<'_> {
    /// The NICs that moved the data, or else the nearest one that could have. Each has its index.
    fn nics(&self) -> Vec<(usize, &Nic)> {
        let nics = self.facts.nics.iter().enumerate();
        if !self.ports.is_empty() {
            return nics
                .filter(|(_, nic)| self.ports.contains(&*nic.port.name()))
                .collect();
        }
        let nearest = |memory: &&Memory| {
            let usable = nics.clone().filter(|(_, nic)| nic.path_mtu.is_some());
            usable
                .min_by_key(|&(index, nic)| (rank(memory, index), u64::MAX - nic.port.total_mbps()))
        };
        let mut nearest: Vec<_> = self.memories.iter().filter_map(nearest).collect();
        nearest.dedup_by_key(|&mut (index, _)| index);
        nearest
    }

    pub fn link_mbps(&self) -> u64 {
        self.nics()
            .iter()
            .map(|(_, nic)| nic.port.total_mbps())
            .sum()
    }

    /// Why NICs may have been unable to reach this end's memory.
    pub fn staging(&self) -> Vec<Cause> {
        let explain = |memory: &&Memory| {
            let why = match (&memory.gpu, self.facts.locked_memory_limit) {
                (Some(gpu), _) if !gpu.exports_dma_buf => "it exports no DMA-BUF; use NVIDIA's open kernel modules, or run \"modprobe nvidia-peermem\"".into(),
                (None, Some(limit)) => format!("the locked-memory limit is {}; raise it with \"ulimit -l unlimited\"", bytes(limit as f64)),
                _ => return None,
            };
            Some(Cause {
                kind: "staging",
                text: format!(
                    "the polling cores staged the data, perhaps as NICs cannot reach {} {}: {why}",
                    memory.name, self.side
                ),
            })
        };
        self.memories.iter().filter_map(explain).collect()
    }

    /// What is amiss with the NICs that were used.
    pub fn hindrances(&self) -> Vec<Cause> {
        let (mut causes, used, side) = (Vec::new(), self.nics(), self.side);
        let mut add = |kind, text| causes.push(Cause { kind, text });
        for memory in &self.memories {
            let Some(&(index, nic)) = used.iter().min_by_key(|(index, _)| rank(memory, *index))
            else {
                continue;
            };
            let all = self.facts.nics.iter().enumerate();
            // A port that is down may report any rate.
            let rivals = all.filter(|(_, it)| {
                it.path_mtu.is_none() || it.port.total_mbps() >= nic.port.total_mbps()
            });
            let nearer = rivals
                .min_by_key(|(index, _)| rank(memory, *index))
                .filter(|(other, _)| rank(memory, *other) < rank(memory, index));
            let remedy = match nearer {
                Some((_, it)) if it.path_mtu.is_some() => format!(
                    "{} is nearer, but no rail joins it to the NIC at the other end",
                    it.port.name()
                ),
                Some((_, it)) => format!(
                    "{} is nearer, but is not active or not allowed; see \"corelane info\"",
                    it.port.name()
                ),
                None if rank(memory, index) == Distance::Far.rank() => "no NIC is nearer".into(),
                None => continue,
            };
            let distance = memory.distances.get(index).map_or("", |(_, words)| words);
            add(
                "far_nic",
                format!(
                    "{} {side} went through a far NIC, {} ({distance}); {remedy}",
                    memory.name,
                    nic.port.name()
                ),
            );
        }
        for (_, Nic { port, path_mtu }) in used {
            let (name, gbps) = (port.name(), port.total_mbps() / 1000);
            if let Some(bus) = port.pcie.filter(|bus| bus.mbps() < port.total_mbps()) {
                let (most, lanes) = (bus.mbps() / 1000, bus.max_lanes);
                add(
                    "pcie",
                    format!(
                        "{name} {side} has {bus}, which carries under {most} of its {gbps} Gb/s; the card has {lanes} lanes, so check its slot and riser"
                    ),
                );
            }
            if let Some(mtu) = path_mtu.filter(|&mtu| mtu < LARGEST_MTU) {
                add(
                    "mtu",
                    format!(
                        "{name} {side} has an MTU of {mtu}; for {LARGEST_MTU}, leave rdma.mtu unset, and on RoCE give the interface and the switches 4200 or more"
                    ),
                );
            }
        }
        causes
    }
}

fn rank(memory: &Memory, nic: usize) -> u8 {
    memory.distances.get(nic).map_or(u8::MAX, |&(rank, _)| rank)
}
