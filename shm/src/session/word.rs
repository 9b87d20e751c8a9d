//! What the service threads at the two ends of a direct link say to each other. Most lending needs
//! no word: see [`Neighbour`](super::Neighbour).

use serde::{Deserialize, Serialize};

use crate::abi::table::Tag;

/// The most wants that a borrower may have unanswered.
pub(super) const MOST_WANTS: usize = 128;

/// Why a borrower may have a region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Claim {
    /// It holds the key, which has this id.
    Key(u128),
    /// It can read all of the owner's memory anyway, as it knows the owner's cookie.
    Cookie(u128),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    /// Answered once.
    Want { tag: Tag, claim: Claim },
    /// Comes with the table of regions, and with the segment for a shared region. `handle` opens a
    /// GPU's through CUDA IPC.
    Grant { id: u128, handle: Option<Vec<u8>> },
    /// With `why`, the owner could not; without, it has no such region.
    Refuse { tag: Tag, why: Option<String> },
    /// For `stat`: the sender has opened the region through CUDA IPC.
    Opened { tag: Tag },
    /// The sender's lane has gone.
    Goodbye,
}
