//! What the service threads at the two ends of a direct link say to each other.

use serde::{Deserialize, Serialize};

use crate::Rights;
use crate::abi::control::{Cookie, Place};

#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    Want {
        id: u128,
    },
    /// Comes with the stage's descriptor, ahead of the first foreign region.
    Stage {
        pid: i32,
        cookie: Cookie,
    },
    /// Comes with the segment, for a shared region.
    Grant {
        id: u128,
        len: u64,
        rights: Rights,
        place: Place,
        has_cpu_atomics: bool,
    },
    /// With `why`, the owner could not; without, it has no such region.
    Refuse {
        id: u128,
        why: Option<String>,
    },
    /// The sender has opened the region through CUDA IPC.
    Opened {
        id: u128,
    },
    Revoke {
        id: u128,
    },
    Released {
        id: u128,
    },
    /// The sender has let go of every region, and closes the link.
    Goodbye,
}
