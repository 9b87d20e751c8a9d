//! The choice between two engines. Each end computes it from the same two offers and gets the same
//! ranking, so no further exchange is needed to agree.

use std::cmp::Reverse;
use std::fmt;

use corelane_config::Transport;
use serde::{Deserialize, Serialize};

use super::{TCP, Verdict};

/// Back ends that speak one wire protocol, and so can be at the two ends of one connection. Both
/// the families and their members are in the order that breaks ties. `gda` is in none: it carries a
/// client's own queues, not a connection between engines.
const FAMILIES: [&[Transport]; 3] = [&[Transport::Shm], RC, &[Transport::Tcp]];
const RC: &[Transport] = &[Transport::RcMlx5, Transport::RcVerbs];

/// An engine's verdicts as they travel in the handshake.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    transports: Vec<Offered>,
}

/// The name is text so that a later version's transports are ignored, not refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Offered {
    name: String,
    available: bool,
    priority: u8,
    reason: String,
}

impl Offer {
    pub(super) fn new(verdicts: &[Verdict]) -> Self {
        let offered = verdicts.iter().map(|verdict| Offered {
            name: verdict.name.to_string(),
            available: verdict.available,
            priority: verdict.priority,
            reason: verdict.reason.clone(),
        });
        Self {
            transports: offered.collect(),
        }
    }

    fn find(&self, transport: Transport) -> Option<&Offered> {
        self.transports
            .iter()
            .find(|offered| offered.name == transport.name())
    }

    /// The available member of `family` with the highest priority.
    fn best(&self, family: &[Transport]) -> Option<(Transport, u8)> {
        let available = family.iter().filter_map(|&transport| {
            let offered = self.find(transport).filter(|offered| offered.available)?;
            Some((transport, offered.priority))
        });
        available.min_by_key(|&(_, priority)| Reverse(priority))
    }

    /// The reason given for `transport`, made safe for a log: another engine may have written it.
    fn reason(&self, transport: Transport) -> String {
        const LONGEST: usize = 500;
        let reason = self
            .find(transport)
            .map_or("not offered", |offered| &offered.reason);
        reason
            .chars()
            .filter(|c| !c.is_control())
            .take(LONGEST)
            .collect()
    }
}

/// One indented line for each transport that can join two engines, each after a line break.
impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for transport in FAMILIES.concat() {
            let state = if self.best(&[transport]).is_some() {
                "offered"
            } else {
                "ruled out"
            };
            write!(f, "\n  {transport} {state}: {}", self.reason(transport))?;
        }
        Ok(())
    }
}

/// One way to join two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The transport at this end.
    pub local: Transport,
    /// The transport at the other end. It differs from `local` only between `rc_mlx5` and
    /// `rc_verbs`.
    pub remote: Transport,
    /// The lower of the two ends' priorities.
    pub priority: u8,
}

impl Choice {
    /// Whether the two ends are joined by RC queue pairs.
    pub fn is_rc(&self) -> bool {
        RC.contains(&self.local)
    }
}

/// Two engines cannot be joined. The message gives both offers.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the engines have no transport in common\nthis engine:{ours}\nthe other engine:{theirs}")]
pub struct NothingInCommon {
    ours: Offer,
    theirs: Offer,
}

/// Every way to join two engines, best first and never empty. The other end, with the offers
/// swapped, gets the same list with `local` and `remote` swapped.
///
/// `same_host` says whether the two can share memory; both ends must pass the same value.
pub fn choose(
    ours: &Offer,
    theirs: &Offer,
    same_host: bool,
) -> Result<Vec<Choice>, NothingInCommon> {
    let mut choices: Vec<_> = FAMILIES
        .into_iter()
        .filter_map(|family| within(family, ours, theirs))
        .filter(|choice| same_host || choice.local != Transport::Shm)
        .collect();
    choices.sort_by_key(|choice| Reverse(choice.priority));
    if choices.is_empty() {
        return Err(NothingInCommon {
            ours: ours.clone(),
            theirs: theirs.clone(),
        });
    }
    Ok(choices)
}

fn within(family: &[Transport], ours: &Offer, theirs: &Offer) -> Option<Choice> {
    let (local, here) = ours.best(family)?;
    let (remote, there) = theirs.best(family)?;
    Some(Choice {
        local,
        remote,
        priority: here.min(there),
    })
}

/// Why a connection between these engines is on TCP.
pub(super) fn why_not_rdma(ours: &Offer, theirs: &Offer) -> String {
    for (end, offer) in [("here", ours), ("at the other engine", theirs)] {
        match offer.best(RC) {
            Some((_, priority)) if priority > TCP => {}
            Some((transport, _)) => return format!("{end}, {}", offer.reason(transport)),
            None => {
                let [mlx5, verbs] =
                    [Transport::RcMlx5, Transport::RcVerbs].map(|t| offer.reason(t));
                if mlx5 == verbs {
                    return format!("{end}, RDMA is ruled out: {verbs}");
                }
                return format!(
                    "{end}, rc_mlx5 is ruled out ({mlx5}) and so is rc_verbs ({verbs})"
                );
            }
        }
    }
    "both engines offer RDMA, but no rail between them could be opened".into()
}
