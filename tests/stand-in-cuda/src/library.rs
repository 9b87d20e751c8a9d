//! What the kernels of Corelane's `library.cu` do, and a kernel of an application's that counts.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::state::{Handle, Outcome, State, in_context, require};
use crate::{INVALID_VALUE, Status};

/// Runs a kernel in a context, given its number of blocks and its parameter.
pub type Play = fn(&State, Handle, u32, &[u64]) -> Outcome;

pub fn named(name: &str) -> Option<Play> {
    match name {
        "corelane_atomic" => Some(serve),
        "corelane_copy" => Some(copy),
        _ => None,
    }
}

fn word(state: &State, context: Handle, address: u64) -> Outcome<&AtomicU64> {
    // SAFETY: the word is mapped while the state is borrowed.
    Ok(unsafe { &*state.reach(context, address, 8)?.cast() })
}

/// Takes turns with kernels on host threads, as `serve` in corelane.cuh does.
fn serve(state: &State, context: Handle, _: u32, argument: &[u64]) -> Outcome {
    let at = |base: u64, index: u64| word(state, context, base + 8 * index);
    let request = |index| at(argument[0], index);
    let (last, is_busy) = (at(argument[1], 0)?, at(argument[1], 1)?);
    if is_busy.swap(1, SeqCst) != 0 {
        return Ok(());
    }
    let number = request(0)?.load(SeqCst);
    if number > last.fetch_max(number, SeqCst) {
        request(16)?.store(number, SeqCst);
        let stands = request(0)?.load(SeqCst) == number;
        if stands {
            let target = at(request(1)?.load(SeqCst), 0)?;
            let (expected, operand) = (request(3)?.load(SeqCst), request(4)?.load(SeqCst));
            let (Ok(old) | Err(old)) = match request(2)?.load(SeqCst) {
                0 => Ok(target.fetch_add(operand, SeqCst)),
                _ => target.compare_exchange(expected, operand, SeqCst, SeqCst),
            };
            request(17)?.store(old, SeqCst);
        }
        request(18)?.store(number << 1 | u64::from(stands), SeqCst);
    }
    is_busy.store(0, SeqCst);
    Ok(())
}

fn copy(state: &State, context: Handle, blocks: u32, runs: &[u64]) -> Outcome {
    for run in runs.chunks(3).take(blocks as usize).rev() {
        let reach = |address| {
            let owner = state.allocation(address).and_then(|(it, _)| it.context);
            let rule = "a kernel cannot address another context's memory";
            require(
                owner.is_none_or(|owner| owner == context),
                INVALID_VALUE,
                rule,
            )?;
            state.reach(context, address, run[2] as usize)
        };
        // SAFETY: both ranges have just been found mapped.
        unsafe { ptr::copy(reach(run[1])?, reach(run[0])?, run[2] as usize) };
    }
    Ok(())
}

impl State {
    /// One step of the kernel that [`standInCount`] starts.
    pub fn count(&mut self, context: Handle) -> Outcome {
        if let Some((address, steps)) = self.counter {
            word(self, context, address)?.fetch_add(1, SeqCst);
            self.counter = Some((address, steps + 1));
        }
        Ok(())
    }
}

/// Not CUDA's: starts a kernel that adds 1 to the word at `address` after any other work on the GPU,
/// or stops it if that is 0. Gives how often the last such kernel added.
#[unsafe(no_mangle)]
pub extern "C" fn standInCount(steps: &mut u64, address: u64) -> Status {
    in_context("standInCount", |state, _| {
        *steps = state.counter.map_or(0, |(_, steps)| steps);
        state.counter = (address != 0).then_some((address, 0));
        Ok(())
    })
}

/// Not CUDA's: while this is not 0, running kernels leave no room for one of Corelane's library.
#[unsafe(no_mangle)]
pub extern "C" fn standInCrowd(is_crowded: usize) -> Status {
    in_context("standInCrowd", |state, _| {
        state.is_crowded = is_crowded != 0;
        Ok(())
    })
}
