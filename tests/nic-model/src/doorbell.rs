//! Doorbell pages: noticing the program's stores, and checking them against the send rings.
//!
//! A page is plain memory, so a store can overwrite an earlier one before the model looks. Any
//! store therefore means "read the records of this page's queues again", and work is always taken
//! from the ring. A real NIC executes the BlueFlame copy instead, so each word found in the page
//! must equal the same word of a request that can have been copied since the previous look.

use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::{io, mem};

use memmap2::{MmapOptions, MmapRaw};
use zerocopy::IntoBytes;

use crate::dma;
use crate::host::{Nic, count};
use crate::wqe::BLOCK;

/// The size of a doorbell register, which has two halves used in turn.
pub const REGISTER_SIZE: usize = 512;
const HALF_WORDS: usize = REGISTER_SIZE / 2 / 8;
const REGISTER_WORDS: std::ops::Range<usize> = 0x800 / 8..(0x800 + 2 * REGISTER_SIZE) / 8;
const ARM_WORD: usize = 0x20 / 8;

/// A word found in a register, with its position from the start of the request.
pub struct Store {
    position: usize,
    value: u64,
}

/// The bytes of a request and the number of its queue pair.
pub type Fetched = (u32, Vec<u8>);

pub struct DoorbellPage {
    page: MmapRaw,
    /// The requests fetched after the previous look.
    previous: Vec<Fetched>,
    /// Each queue pair's last request before those; it may still have been on its way.
    earlier: HashMap<u32, Vec<u8>>,
}

impl DoorbellPage {
    pub fn map(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        Ok(Self {
            page: MmapOptions::new().offset(offset).len(len).map_raw(file)?,
            previous: Vec::new(),
            earlier: HashMap::new(),
        })
    }

    /// Whether a completion queue was armed since the last call.
    pub fn take_arm(&self) -> bool {
        take(&dma::words(&self.page)[ARM_WORD]) != 0
    }

    /// Empties the send registers if a doorbell was rung.
    pub fn take_stores(&self, nic: &Nic) -> Vec<Store> {
        let halves = dma::words(&self.page)[REGISTER_WORDS].chunks(HALF_WORDS);
        if halves.clone().all(|half| half[0].load(Relaxed) == 0) {
            return Vec::new();
        }
        let mut stores = Vec::new();
        for half in halves {
            let before = stores.len();
            let values = half.iter().map(take).enumerate().filter(|word| word.1 != 0);
            stores.extend(values.map(|(position, value)| Store { position, value }));
            if stores.get(before).is_some_and(|store| store.position == 0) {
                count(&nic.panel.doorbells, 1);
                count(&nic.panel.blueflames, (stores.len() > before + 1).into());
            }
        }
        stores
    }

    /// Checks `stores` against the requests fetched after they were taken, and those before.
    pub fn verify(&mut self, stores: &[Store], fetched: Vec<Fetched>, nic: &Nic) {
        let recent = fetched.iter().rev().chain(&self.previous).map(|it| &it.1);
        let candidates = recent.chain(self.earlier.values());
        let is_stray = |store: &&Store| !candidates.clone().any(|request| store.is_from(request));
        match stores.iter().find(is_stray) {
            Some(Store { position: 0, value }) => nic.violation(format_args!(
                "doorbell {:#018x} starts no request that a doorbell record announces",
                u64::from_be(*value)
            )),
            Some(Store { position, .. }) => nic.violation(format_args!(
                "a BlueFlame copy differs from the send ring at byte {}",
                position * 8
            )),
            None => {}
        }
        self.earlier
            .extend(mem::replace(&mut self.previous, fetched));
    }

    /// Drops what is remembered of a destroyed queue pair, and what it left in the registers.
    pub fn forget(&mut self, qpn: u32) {
        self.previous.retain(|(owner, _)| *owner != qpn);
        self.earlier.remove(&qpn);
        // The first word of each half may be another queue pair's doorbell.
        for half in dma::words(&self.page)[REGISTER_WORDS].chunks(HALF_WORDS) {
            half[1..].iter().for_each(|word| word.store(0, SeqCst));
        }
    }
}

impl Store {
    fn is_from(&self, request: &[u8]) -> bool {
        let start = self.position * 8;
        match request.get(start..start + 8) {
            Some(word) => word == self.value.as_bytes(),
            // Copies are padded to whole blocks with anything.
            None => start < request.len().next_multiple_of(BLOCK),
        }
    }
}

fn take(word: &AtomicU64) -> u64 {
    match word.load(Relaxed) {
        0 => 0,
        _ => word.swap(0, SeqCst),
    }
}
