//! Sets up an RC connection: proves which ports reach which, then opens each path's queue pairs.

use std::thread;
use std::time::Instant;

use corelane_drivers::rc::{Probe, ProbeEndpoint};
use corelane_drivers::rdma::{Lookups, PortAddress, PortFacts, choose_address, choose_path};
use corelane_drivers::select::Verdict;
use corelane_drivers::topology::{Distance, Location, sysfs_root};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::pairing::{self, Pair};
use super::{Links, SetUp};
use crate::net::error::{Failure, one_line};

const MOST_PORTS: usize = 32;
const MOST_RAILS: usize = 8;

/// A step's result, or why RDMA is no use between these engines. Both ends get the same variant.
type Agreed<T> = Result<T, String>;

type Proven = (Vec<Pair>, Option<String>);

/// A port as the other engine is told of it.
#[derive(Serialize, Deserialize)]
struct Port {
    name: String,
    address: PortAddress,
    /// From each of its engine's cores.
    distances: Vec<u8>,
}

impl SetUp<'_> {
    /// `is_wanted` judges the rails by the number of ports that they use.
    pub(super) fn rc_links(
        self,
        ours: &Verdict,
        cores: &[Pair],
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Agreed<Links>, Failure> {
        let (facts, local): (Vec<_>, Vec<_>) = (ours.ports.iter())
            .filter_map(|port| Some((port, self.describe(port)?)))
            .take(MOST_PORTS)
            .unzip();
        let mut remote = self.exchange.swap(&local)?;
        remote.truncate(MOST_PORTS);
        let ports = self.plan.order(&local[..], &remote[..]);
        let (rails, left_out) = match self.prove_rails(&facts, ports)? {
            Ok(proven) => proven,
            Err(reason) => return Ok(Err(reason)),
        };
        let in_use = pairing::ports_in_use(&rails);
        if !is_wanted(in_use) {
            return Ok(Err("no better rails are to be had".into()));
        }

        let end = self.plan.end();
        let prepare = |(path, cores): (usize, &Pair)| {
            let distance = |rail: Pair| {
                let at = |end: usize| ports[end][rail[end]].distances.get(cores[end]).copied();
                u32::from(at(0).unwrap_or(0)) + u32::from(at(1).unwrap_or(0))
            };
            // The path's wires run on its first rail.
            let mut order = rails.clone();
            let nearest = pairing::nearest(&rails, path, distance);
            order.sort_by_key(|&rail| rail != nearest);
            let ports: Vec<_> = order.iter().map(|rail| facts[rail[end]]).collect();
            self.resources.nics.prepare(cores[end], ours.name, &ports)
        };
        let prepared = cores.iter().enumerate().map(prepare).collect();
        let (halves, endpoints): (Vec<_>, Vec<_>) = match self.agree(prepared)? {
            Ok(prepared) => prepared,
            Err(reason) => return Ok(Err(reason)),
        };
        let endpoints = self.exchange.swap_each(&endpoints)?;
        let paths = halves.into_iter().zip(&endpoints);
        let paths = paths.map(|(half, remote)| half.connect(remote)).collect();
        Ok(self.agree(paths)?.map(|paths| Links {
            paths,
            rails: rails.iter().map(|&rail| self.name(ports, rail)).collect(),
            ports: in_use,
            encrypted: false,
            left_out,
        }))
    }

    fn describe(self, port: &PortFacts) -> Option<Port> {
        let location = Location::of_nic(&sysfs_root(), &port.device);
        let distance = |core: &Location| match core.distance(&location) {
            Distance::SameSwitch { .. } => 0,
            Distance::SameRootComplex => 1,
            Distance::SameNumaNode => 2,
            Distance::Unknown => 3,
            _ => 4,
        };
        Some(Port {
            name: port.name(),
            address: choose_address(port, &(&self.resources.config.rdma).into()).ok()?,
            distances: self.resources.cores.iter().map(distance).collect(),
        })
    }

    fn name(self, ports: [&[Port]; 2], rail: Pair) -> String {
        let end = self.plan.end();
        let [local, remote] = [end, 1 - end].map(|end| &ports[end][rail[end]].name);
        one_line(&format!("{local} -> {remote}"))
    }

    /// Also gives [`Links::left_out`].
    fn prove_rails(
        self,
        facts: &[&PortFacts],
        ports: [&[Port]; 2],
    ) -> Result<Agreed<Proven>, Failure> {
        let gid = |port: &Port| port.address.gid.gid.to_bits();
        let gids = ports.map(|ports| ports.iter().map(gid).collect::<Vec<_>>());
        let mut last_setback = String::from("no port is usable");
        let mut works = |rail: Pair, outcome: Agreed<()>| {
            let note = |why| last_setback = format!("{}: {why}", self.name(ports, rail));
            outcome.map_err(note).is_ok()
        };

        let mut candidates = pairing::likeliest_first([&gids[0], &gids[1]]);
        candidates.retain(|&rail| {
            let [local, remote] = self.plan.order(0, 1).map(|end| &ports[end][rail[end]]);
            // No option decides whether two addresses match, and the ends' options may differ.
            let path = choose_path(&local.address, &remote.address, &Default::default());
            works(rail, path.map(drop).map_err(|error| error.to_string()))
        });
        let mut rails = pairing::find_rails(&candidates, |pairs| {
            let outcomes = pairs.iter().zip(self.probe(facts, pairs)?);
            let proven =
                outcomes.filter_map(|(&rail, outcome)| works(rail, outcome).then_some(rail));
            Ok::<_, Failure>(proven.collect())
        })?;
        let mut idle = Vec::new();
        for (end, whose) in [(self.plan.end(), ""), (1 - self.plan.end(), "its ")] {
            let uses = |pairs: &[Pair], port| pairs.iter().any(|pair| pair[end] == port);
            let is_idle = |&port: &usize| uses(&candidates, port) && !uses(&rails, port);
            let names = (0..ports[end].len())
                .filter(is_idle)
                .map(|port| &ports[end][port].name);
            idle.extend(names.map(|name| format!("{whose}{name}")));
        }
        let left_out = (!idle.is_empty() && rails.len() < MOST_RAILS)
            .then(|| one_line(&format!("{} ({last_setback})", idle.join(", "))));
        rails.truncate(MOST_RAILS);
        Ok(match rails.is_empty() {
            true => Err(format!(
                "no pair of ports reaches each other; {last_setback}"
            )),
            false => Ok((rails, left_out)),
        })
    }

    /// Sends an empty write each way over each pair of ports, all at the same time.
    fn probe(self, facts: &[&PortFacts], pairs: &[Pair]) -> Result<Vec<Agreed<()>>, Failure> {
        let open = |pair: &Pair| self.resources.nics.probe(facts[pair[self.plan.end()]]);
        let (mut probes, endpoints): (Vec<Agreed<Probe>>, Vec<_>) = (pairs.iter().map(open))
            .map(|opened| match opened {
                Ok((probe, endpoint)) => (Ok(probe), Ok(endpoint)),
                Err(error) => (Err(error.to_string()), Err(error.to_string())),
            })
            .unzip();
        let endpoints = self.swap_outcomes(endpoints)?;
        // A rail that the first round misses is looked for only a few times more, whereas traffic
        // may be waiting for a later round, and what that one misses is tried for good.
        let lookups = match self.plan.round.number {
            0 => Lookups::Two,
            _ => Lookups::One,
        };
        let connected = connect_all(&mut probes, endpoints, lookups);
        let ready = both(&connected, self.swap_outcomes(connected.clone())?);

        for (probe, ready) in probes.iter_mut().zip(&ready) {
            if let (Ok(probe), Ok(())) = (probe, ready) {
                probe.start();
            }
        }
        let deadline = Instant::now() + self.exchange.patience / 2;
        let finish = |(probe, ready): (&mut Agreed<Probe>, Agreed<()>)| {
            ready?;
            let probe = probe.as_mut().map_err(|reason| reason.clone())?;
            probe.wait(deadline).map_err(|fault| fault.to_string())
        };
        let arrived: Vec<_> = probes.iter_mut().zip(ready).map(finish).collect();
        // The probes live until here, because they answer the other end's.
        Ok(both(&arrived, self.swap_outcomes(arrived.clone())?))
    }

    fn swap_outcomes<T: Serialize + DeserializeOwned>(
        self,
        ours: Vec<Agreed<T>>,
    ) -> Result<Vec<Agreed<T>>, Failure> {
        let theirs = self.exchange.swap_each(&ours)?.into_iter();
        let attribute = |reason| format!("at the other engine, {reason}");
        Ok(theirs.map(|outcome| outcome.map_err(attribute)).collect())
    }

    /// Turns a step that failed at either end into one that failed at both.
    fn agree<T>(self, ours: Result<T, impl ToString>) -> Result<Agreed<T>, Failure> {
        let ours = ours.map_err(|error| error.to_string());
        let theirs = self.swap_outcomes(vec![ours.as_ref().map(drop).map_err(String::clone)])?;
        Ok(ours.and_then(|value| theirs[0].clone().map(|()| value)))
    }
}

fn both(ours: &[Agreed<()>], theirs: Vec<Agreed<()>>) -> Vec<Agreed<()>> {
    let outcomes = ours.iter().cloned().zip(theirs);
    outcomes.map(|(ours, theirs)| ours.and(theirs)).collect()
}

/// On RoCE, connecting to a port that is out of reach waits for ARP to give up, so all the probes
/// wait side by side.
fn connect_all(
    probes: &mut [Agreed<Probe>],
    remotes: Vec<Agreed<ProbeEndpoint>>,
    lookups: Lookups,
) -> Vec<Agreed<()>> {
    let connect = |probe: &mut Agreed<Probe>, remote: Agreed<ProbeEndpoint>| {
        let probe = probe.as_mut().map_err(|reason| reason.clone())?;
        probe
            .connect(&remote?, lookups)
            .map_err(|error| error.to_string())
    };
    thread::scope(|scope| {
        let start = |(probe, remote)| {
            thread::Builder::new().spawn_scoped(scope, move || connect(probe, remote))
        };
        let threads: Vec<_> = probes.iter_mut().zip(remotes).map(start).collect();
        let outcomes = threads.into_iter().map(|thread| match thread {
            Ok(thread) => (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(error) => Err(format!("cannot start a thread: {error}")),
        });
        outcomes.collect()
    })
}
