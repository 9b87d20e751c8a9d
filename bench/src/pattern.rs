//! The data that tests move, where pages lie, and the check that data arrived.

#![forbid(unsafe_code)]

use corelane::{Piece, View};

/// SplitMix64's output function.
fn mix(number: u64) -> u64 {
    let word = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// Seeded choices.
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(1);
        mix(self.0) % bound
    }
}

/// Bytes that differ with their offset and with `seed`, so that a misplaced piece shows.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (chunk, index) in bytes.chunks_exact_mut(8).zip(seed << 32..) {
        chunk.copy_from_slice(&mix(index).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// Every other page of two regions, in a random order on each side, so that no two can be merged.
pub fn scatter(pages: usize, size: usize) -> Vec<Piece> {
    let offsets = |seed: u64| {
        let mut order: Vec<u64> = (0..pages as u64).collect();
        order.sort_by_cached_key(|page| mix(seed << 32 | page));
        order.into_iter().map(|page| page * 2 * size as u64)
    };
    let len = size as u64;
    let piece = |(local, remote)| Piece { local, remote, len };
    offsets(1).zip(offsets(2)).map(piece).collect()
}

/// The pieces as the other end sees them, to check a read.
pub fn reversed(pieces: &[Piece]) -> Vec<Piece> {
    let reverse = |piece: &Piece| Piece {
        local: piece.remote,
        remote: piece.local,
        len: piece.len,
    };
    pieces.iter().map(reverse).collect()
}

/// Whether `sink` holds at each piece's remote offset what `source` has at its local one.
pub fn arrived(source: &[u8], sink: View<'_>, pieces: &[Piece]) -> bool {
    let mut found = Vec::new();
    pieces.iter().all(|piece| {
        found.resize(piece.len as usize, 0);
        sink.read(piece.remote as usize, &mut found);
        found == source[piece.local as usize..][..found.len()]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_or_a_misplaced_page_is_found() {
        let (source, pieces) = (bytes(0, 2 * 50 * 13), scatter(50, 13));
        let mut sink = vec![0; source.len()];
        for piece in &pieces {
            let page = &source[piece.local as usize..][..13];
            sink[piece.remote as usize..][..13].copy_from_slice(page);
        }
        assert!(arrived(&source, (&sink).into(), &pieces));
        assert!(!arrived(&source, (&source).into(), &pieces));
        sink[pieces[49].remote as usize + 12] ^= 1;
        assert!(!arrived(&source, (&sink).into(), &pieces));
    }
}
