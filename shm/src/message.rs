//! Which messages a receive takes, and what it gets.

#![forbid(unsafe_code)]

use crate::{Peer, View};

/// Chooses messages by tag and by sender.
#[derive(Clone, Copy, Debug)]
pub struct Filter<'a> {
    pub(crate) peer: Option<&'a Peer>,
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl<'a> Filter<'a> {
    /// Any message from any peer.
    #[inline]
    pub fn any() -> Self {
        Self::masked(0, 0)
    }

    /// Messages with exactly this tag.
    #[inline]
    pub fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tag agrees with `tag` in the bits that are set in `mask`.
    #[inline]
    pub fn masked(tag: u64, mask: u64) -> Self {
        Self {
            peer: None,
            tag,
            mask,
        }
    }

    /// Only those from `peer`. The receive then fails if that peer is lost.
    #[inline]
    pub fn from(self, peer: &'a Peer) -> Self {
        Self {
            peer: Some(peer),
            ..self
        }
    }

    #[inline(always)]
    pub(crate) fn takes_tag(&self, tag: u64) -> bool {
        (self.tag ^ tag) & self.mask == 0
    }

    #[inline(always)]
    pub(crate) fn takes_from(&self, sender: &Peer) -> bool {
        self.peer.is_none_or(|peer| peer == sender)
    }
}

/// A message or a notification, read in place.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Message<'a> {
    /// Who sent it.
    pub peer: &'a Peer,
    /// Its tag.
    pub tag: u64,
    /// Its bytes.
    pub data: View<'a>,
}

/// A message or a notification, copied out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// Who sent it.
    pub peer: Peer,
    /// Its tag.
    pub tag: u64,
    /// Its bytes.
    pub data: Vec<u8>,
}
