//! Bounds the posts that wait for room in a lane, for each peer apart, so that a slow one holds up
//! no other.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use corelane::Peer;
use rustc_hash::FxHashMap;

use crate::flights::lock;

const MOST_BYTES: usize = 128 << 20;
/// What any post counts as, so that 16,384 can wait for one peer.
const LEAST_BYTES: usize = 8 << 10;

/// The bytes of the posts that wait for each peer, by its address.
#[derive(Default)]
pub struct Backlog(Mutex<FxHashMap<String, Weak<AtomicUsize>>>);

/// One post's share, which is given back when this is dropped.
pub struct Share(Arc<AtomicUsize>, usize);

impl Backlog {
    /// Counts a post of which the lane keeps a copy of `bytes`; `None` if too much waits already.
    /// A receive has no peer here, as it keeps nothing.
    pub fn enter(&self, peer: Option<&Peer>, bytes: usize) -> Option<Share> {
        let Some(address) = peer.map(Peer::address) else {
            return Some(Share(Arc::default(), 0));
        };
        let mut totals = lock(&self.0);
        let total = totals.get(address).and_then(Weak::upgrade);
        let total = total.unwrap_or_else(|| {
            totals.retain(|_, total| total.strong_count() > 0);
            let total = Arc::default();
            totals.insert(address.into(), Arc::downgrade(&total));
            total
        });
        let bytes = bytes.clamp(LEAST_BYTES, MOST_BYTES);
        (total.load(Relaxed) < MOST_BYTES).then(|| {
            total.fetch_add(bytes, Relaxed);
            Share(total, bytes)
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
