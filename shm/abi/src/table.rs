//! A client's table of regions, in shared memory that only it can write. Direct peers find a region
//! there, and see that it is gone, without a word from its owner, who may be paused.
//!
//! The table holds no key, only each key's [`Tag`].

use std::hash::Hasher;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

use super::access::Terms;
use super::address::LaneName;
use super::process::Descriptor;
use super::rights::Rights;
use super::segment::Segment;

/// A tag may lie in one bucket of each level, and each level is twice the one before. So entries
/// never move, and the pages in use follow the number of regions.
const LEVELS: u32 = 13;
const BUCKET: usize = 8;
const FIRST_BUCKETS: usize = 16;
/// The number of entries.
pub const SLOTS: usize = BUCKET * FIRST_BUCKETS * ((1 << LEVELS) - 1);

const HAS_CPU_ATOMICS: u64 = 1 << 8;
const SHARED: u64 = 1 << 9;
const FOREIGN: u64 = 1 << 10;

/// Names a secret without giving it away. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tag(pub u64);

impl Tag {
    /// The tag of a region's id.
    pub fn of(id: u128) -> Self {
        Self::keyed(id, &[])
    }

    /// The tag of `secret` in the hands of the client `owner`, which no other can pass off as its own.
    pub fn owned(secret: u128, owner: &LaneName) -> Self {
        Self::keyed(secret, &[&owner.namespace, ":", &owner.name])
    }

    fn keyed(secret: u128, parts: &[&str]) -> Self {
        // The one hasher of std's that takes a key, and is the same in every release.
        #[expect(deprecated)]
        let mut hasher = std::hash::SipHasher::new_with_keys(secret as u64, (secret >> 64) as u64);
        parts.iter().for_each(|part| hasher.write(part.as_bytes()));
        Self(hasher.finish().max(1))
    }

    fn slots(self, levels: u32) -> impl Iterator<Item = Slot> {
        (0..levels).flat_map(move |level| {
            let buckets = FIRST_BUCKETS << level;
            let bucket =
                buckets - FIRST_BUCKETS + self.0.rotate_right(5 * level) as usize % buckets;
            (bucket * BUCKET..(bucket + 1) * BUCKET).map(Slot)
        })
    }
}

/// An entry's index, which is below [`SLOTS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub(super) usize);

/// Where a region's bytes are in its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// In this segment.
    Shared(Descriptor),
    /// At this address.
    Foreign(u64),
    /// On a GPU, so that only the owner can lend them.
    Gpu,
}

/// What the table says of a region.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    /// What a holder of the key may do.
    pub terms: Terms,
    /// Where the bytes are.
    pub site: Site,
}

#[repr(C)]
struct Entry {
    /// Set last, and 0 from the moment that the key is dead. The rest is valid while it stands.
    tag: AtomicU64,
    /// The rights and the flags above. 0 once the slot may be used again, which is only when no
    /// peer can touch the last region in it.
    flags: AtomicU64,
    len: AtomicU64,
    site: AtomicU64,
}

#[repr(C)]
struct Layout {
    /// The owner's name, as the tag of no secret.
    owner: AtomicU64,
    /// How many levels have ever been used.
    levels: AtomicU64,
    /// Not 0 once the owner is detaching.
    is_closed: AtomicU64,
    _rest_of_line: [AtomicU64; 5],
    entries: [Entry; SLOTS],
}

fn layout(segment: &Segment) -> &Layout {
    // SAFETY: the layout is made of atomic integers.
    unsafe { segment.layout() }
}

/// The owner's end. Its calls come one at a time.
#[derive(Debug)]
pub struct Table {
    segment: Segment,
    fd: OwnedFd,
}

impl Table {
    /// An empty table.
    pub fn create(owner: &LaneName) -> io::Result<Self> {
        let (segment, fd) = Segment::published("corelane-table", size_of::<Layout>())?;
        let name = Tag::owned(0, owner);
        layout(&segment).owner.store(name.0, Release);
        Ok(Self { segment, fd })
    }

    /// Lists a region; `None` if there is no room, which takes more than 500,000 others.
    pub fn insert(&self, tag: Tag, Listing { terms, site }: Listing) -> Option<Slot> {
        let table = layout(&self.segment);
        let is_free = |(_, slot): &(_, Slot)| table.entries[slot.0].flags.load(Relaxed) == 0;
        let (tries, slot) = tag.slots(LEVELS).enumerate().find(is_free)?;
        let (kind, site) = match site {
            Site::Shared(descriptor) => (SHARED, descriptor.to_bits()),
            Site::Foreign(address) => (FOREIGN, address),
            Site::Gpu => (SHARED | FOREIGN, 0),
        };
        let atomics = u64::from(terms.has_cpu_atomics) * HAS_CPU_ATOMICS;
        let entry = &table.entries[slot.0];
        let flags = kind | atomics | u64::from(terms.rights.bits());
        entry.flags.store(flags, Relaxed);
        entry.len.store(terms.len, Relaxed);
        entry.site.store(site, Relaxed);
        entry.tag.store(tag.0, Release);
        table.levels.fetch_max((tries / BUCKET + 1) as u64, Release);
        Some(slot)
    }

    /// Kills a region's key. A peer has either seen that, or left its mark for the loads that follow.
    pub fn revoke(&self, slot: Slot) {
        layout(&self.segment).entries[slot.0].tag.store(0, Relaxed);
        fence(SeqCst);
    }

    /// Frees the slot of a revoked region.
    pub fn remove(&self, slot: Slot) {
        let entry = &layout(&self.segment).entries[slot.0];
        entry.flags.store(0, Relaxed);
    }

    /// Says that the keys die from now on because their owner is leaving.
    pub fn close(&self) {
        layout(&self.segment).is_closed.store(1, SeqCst);
    }
}

/// What a [`TableView`] is opened from.
impl AsFd for Table {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A peer's table. The mapping is read-only, where Rust allows only relaxed loads, hence the fences.
#[derive(Debug)]
pub struct TableView(Segment);

impl TableView {
    /// Maps a table, if it is that of `owner`.
    pub fn open(fd: BorrowedFd<'_>, owner: &LaneName) -> io::Result<Self> {
        let view = Self(Segment::map_sparse(fd, size_of::<Layout>(), false)?);
        match layout(&view.0).owner.load(Relaxed) == Tag::owned(0, owner).0 {
            true => Ok(view),
            false => Err(io::Error::other("the table of regions is another client's")),
        }
    }

    /// The live region with that tag.
    pub fn find(&self, tag: Tag) -> Option<(Slot, Listing)> {
        let table = layout(&self.0);
        let levels = table.levels.load(Relaxed).min(LEVELS.into());
        let is_it = |slot: &Slot| tag.0 != 0 && self.tag_in(*slot).load(Relaxed) == tag.0;
        let slot = tag.slots(levels as u32).find(is_it)?;
        fence(Acquire);
        let entry = &table.entries[slot.0];
        let [flags, len, site] = [&entry.flags, &entry.len, &entry.site].map(|it| it.load(Relaxed));
        fence(Acquire);
        let terms = Terms {
            len,
            rights: Rights::from_bits(flags as u8),
            has_cpu_atomics: flags & HAS_CPU_ATOMICS != 0,
        };
        let site = match flags & (SHARED | FOREIGN) {
            SHARED => Site::Shared(Descriptor::from_bits(site)),
            FOREIGN => Site::Foreign(site),
            _ => Site::Gpu,
        };
        is_it(&slot).then_some((slot, Listing { terms, site }))
    }

    /// Whether the owner is detaching.
    pub fn is_closed(&self) -> bool {
        fence(Acquire);
        layout(&self.0).is_closed.load(Relaxed) != 0
    }

    pub(super) fn tag_in(&self, slot: Slot) -> &AtomicU64 {
        &layout(&self.0).entries[slot.0].tag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(name: &str) -> LaneName {
        LaneName {
            namespace: String::new(),
            name: name.into(),
            lane: 0,
        }
    }

    #[test]
    fn holds_half_a_million_regions_and_forgets_the_revoked() {
        let table = Table::create(&name("owner")).unwrap();
        let view = TableView::open(table.as_fd(), &name("owner")).unwrap();
        for id in 0..500_000 {
            let terms = Terms {
                len: id,
                rights: Rights::READ,
                has_cpu_atomics: true,
            };
            let site = Site::Foreign(!id);
            let slot = table.insert(Tag::of(id.into()), Listing { terms, site });
            if id % 2000 == 0 {
                table.revoke(slot.unwrap());
            }
            assert!(slot.is_some());
        }
        for id in (0..500_000).step_by(1000) {
            let found = view.find(Tag::of(id.into()));
            let found = found.map(|(_, it)| (it.terms.len, it.site));
            assert_eq!(found, (id % 2000 != 0).then_some((id, Site::Foreign(!id))));
        }
    }

    #[test]
    fn a_peer_can_neither_write_a_table_nor_pass_it_off_as_its_own() {
        let table = Table::create(&name("owner")).unwrap();
        assert!(Segment::map(table.as_fd(), 1).is_err());
        assert!(TableView::open(table.as_fd(), &name("other")).is_err());
    }
}
