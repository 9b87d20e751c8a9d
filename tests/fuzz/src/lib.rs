//! What each fuzz target does with an input, and the valid inputs that it starts from. The tests
//! here run those and seeded changes to them, so the targets keep working between fuzzing runs.

pub mod attach;
pub mod descriptors;
pub mod frames;
pub mod handshake;
pub mod keys;
mod stranger;

#[allow(dead_code)]
#[path = "../../../drivers/tests/protocol/fabric.rs"]
mod fabric;
#[path = "../../src/identity.rs"]
mod identity;
#[allow(dead_code)]
#[path = "../../../drivers/tests/protocol/pair.rs"]
mod pair;

use std::path::Path;
use std::{env, fs};

/// Defines libFuzzer's entry points for one of the modules above.
#[macro_export]
macro_rules! target {
    ($module:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(&$crate::$module::seeds()),
            |input: &[u8]| $crate::$module::check(input)
        );
    };
}

/// Writes `seeds` into the corpus folder that libFuzzer was given, if any.
pub fn sow(seeds: &[Vec<u8>]) {
    if let Some(corpus) = env::args().skip(1).find(|it| Path::new(it).is_dir()) {
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(format!("{corpus}/seed-{number}"), seed).expect("writing a seed");
        }
    }
}

/// Takes up to `len` bytes off the front of an input.
fn take<'a>(input: &mut &'a [u8], len: usize) -> &'a [u8] {
    let front;
    (front, *input) = input.split_at(len.min(input.len()));
    front
}

/// Takes a little-endian number off the front of an input, which ends in zeros.
fn take_number(input: &mut &[u8], len: usize) -> u64 {
    let bytes = take(input, len).iter().rev();
    bytes.fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    /// Checks each seed as it is, cut short, and with a byte changed.
    fn exercise(seeds: Vec<Vec<u8>>, check: fn(&[u8])) {
        let mut state = 1u64;
        let mut below = |limit: usize| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) as usize % limit
        };
        for seed in seeds {
            check(&seed);
            check(&seed[..below(seed.len())]);
            for _ in 0..20 {
                let mut changed = seed.clone();
                changed[below(seed.len())] ^= 1 << below(8);
                check(&changed);
            }
        }
    }

    macro_rules! survives {
        ($($module:ident),*) => {$(
            #[test]
            fn $module() {
                exercise(crate::$module::seeds(), crate::$module::check);
            }
        )*};
    }

    survives!(attach, descriptors, frames, handshake, keys);
}
