//! Whose a client is, and so whom it may reach.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

/// A client's user, as its engine's kernel reports it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct User {
    pub uid: u32,
    /// Whether the engine runs as this user too.
    pub owns_engine: bool,
}

impl User {
    pub fn new(uid: u32) -> Self {
        Self {
            uid,
            owns_engine: uid == rustix::process::geteuid().as_raw(),
        }
    }

    /// Whether `stat` shows this user the clients of `other`.
    pub fn may_see(self, other: Self) -> bool {
        self.owns_engine || self.uid == 0 || self.uid == other.uid
    }

    /// Engines that share a key have one owner, whatever numbers their hosts give it.
    pub fn is_same(self, other: Self) -> bool {
        self.uid == other.uid || self.owns_engine && other.owns_engine
    }
}

pub(super) fn kept_apart(peer: &impl std::fmt::Display) -> String {
    format!(
        "{peer} belongs to another user; set engine.join_users = true to let different users \
         reach each other"
    )
}
