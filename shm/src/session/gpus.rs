//! Which GPUs a client has memory on, so that a post can follow a stream on each of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::abi::device::DeviceMemory;

/// The client's regions on each GPU, by its UUID, among some that are gone.
#[derive(Default)]
pub(crate) struct Gpus(Mutex<HashMap<String, Vec<Weak<dyn DeviceMemory>>>>);

impl Gpus {
    pub fn add(&self, memory: &Arc<dyn DeviceMemory>) {
        let mut gpus = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = gpus.entry(memory.facts().gpu.clone()).or_default();
        if known.len() == known.capacity() {
            known.retain(|it| it.strong_count() > 0);
        }
        known.push(Arc::downgrade(memory));
    }

    pub fn one_memory_each(&self) -> Vec<Arc<dyn DeviceMemory>> {
        let gpus = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        gpus.values()
            .filter_map(|known| known.iter().rev().find_map(Weak::upgrade))
            .collect()
    }
}
