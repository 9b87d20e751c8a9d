//! The kinds of region that the suite runs on, and the bytes and sizes that it moves.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use corelane::{Client, Piece, Region, RegionOptions};
use corelane_gpu::{Buffer, Context};

/// The most bytes of a [`pattern`].
pub(super) const LONGEST: usize = 5 << 20;
/// How many different patterns there are: a prime.
const PATTERNS: usize = 65_521;

/// Random bytes, the same for the same seed. Slices of one pool keep unoptimised builds quick.
pub fn pattern(seed: usize, len: usize) -> &'static [u8] {
    static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut pool = Vec::with_capacity(LONGEST + PATTERNS + 16);
        let mut state = 0x9e37_79b9_7f4a_7c15_u128;
        while pool.len() < LONGEST + PATTERNS {
            state = state.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645) | 1;
            pool.extend_from_slice(&(state ^ state >> 64).to_le_bytes());
        }
        pool
    });
    &POOL[seed % PATTERNS * 7919 % PATTERNS..][..len]
}

/// Sizes from 0 up, and around each size at which some layer changes what it does.
pub(super) fn sizes() -> impl Iterator<Item = usize> {
    // Ring units and cache lines, the NIC's inline data, frames and MTUs, the longest whole message,
    // slices, staging slots and rings, and the windows of rails and stores.
    let small = [16, 46, 64, 188, 256];
    let large = [1, 4, 16, 32, 64, 256, 512, 1024].map(|kib| kib << 10);
    let thresholds = small.into_iter().chain(large);
    let around = thresholds.flat_map(|size| size - 1..=size + 1);
    (0..10).chain(around).chain([48, 49, 100_003])
}

/// Fails, saying where, unless the bytes are equal.
#[track_caller]
pub(super) fn assert_bytes(got: &[u8], wanted: &[u8], what: impl fmt::Display) {
    assert_eq!(got.len(), wanted.len(), "{what}: the length");
    if got != wanted {
        let wrong = || (0..got.len()).filter(|&at| got[at] != wanted[at]);
        let (count, first, total) = (wrong().count(), wrong().next().unwrap_or(0), got.len());
        panic!("{what}: {count} of {total} bytes are wrong, the first at {first}");
    }
}

pub(super) fn piece(local: usize, remote: usize, len: usize) -> Piece {
    Piece {
        local: local as u64,
        remote: remote as u64,
        len: len as u64,
    }
}

/// A region, with the accessors that the cases need.
pub(super) struct Area {
    region: Region,
}

impl Area {
    pub(super) fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes).expect("a region can be read");
        bytes
    }

    pub(super) fn all(&self) -> Vec<u8> {
        self.get(0, self.len())
    }

    pub(super) fn set(&self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes).expect("a region can be written");
    }

    pub(super) fn number(&self, offset: usize) -> u64 {
        let mut bytes = [0; 8];
        self.read(offset, &mut bytes).expect("a region can be read");
        u64::from_ne_bytes(bytes)
    }
}

impl From<Region> for Area {
    fn from(region: Region) -> Self {
        Self { region }
    }
}

impl Deref for Area {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

type Make = dyn Fn(&Client, usize, &RegionOptions) -> corelane::Result<Area> + Send + Sync;

/// A way to make zeroed regions.
pub struct RegionKind {
    name: &'static str,
    make: Box<Make>,
}

impl RegionKind {
    /// A kind whose regions `make` registers with a client, given their length and options.
    fn new(
        name: &'static str,
        make: impl Fn(&Client, usize, &RegionOptions) -> corelane::Result<Area> + Send + Sync + 'static,
    ) -> Self {
        let make = Box::new(make);
        Self { name, make }
    }

    pub(super) fn shared() -> Self {
        Self::new("shared", |client, len, options| {
            client.alloc_with(len, options).map(Area::from)
        })
    }

    /// Memory of the GPU that `context` is on.
    pub fn gpu(context: Arc<Context>) -> Self {
        Self::new("gpu", move |client, len, options| {
            Buffer::region(&context, client, len, options).map(Area::from)
        })
    }

    pub(super) fn foreign() -> Self {
        Self::new("foreign", |client, len, options| {
            client.register_with(vec![0; len], options).map(Area::from)
        })
    }

    #[track_caller]
    pub(super) fn make(&self, client: &Client, len: usize) -> Area {
        self.make_with(client, len, &RegionOptions::new())
    }

    #[track_caller]
    pub(super) fn make_with(&self, client: &Client, len: usize, options: &RegionOptions) -> Area {
        let made = (self.make)(client, len, options);
        made.unwrap_or_else(|error| panic!("cannot make a {self} region: {error}"))
    }

    /// A region that holds the pattern of `seed`.
    #[track_caller]
    pub(super) fn filled(&self, client: &Client, seed: usize, len: usize) -> Area {
        let area = self.make(client, len);
        area.set(0, pattern(seed, len));
        area
    }
}

impl fmt::Display for RegionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
