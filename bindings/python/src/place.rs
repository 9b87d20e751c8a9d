//! What a message is sent from or received into.

use std::sync::Arc;

use corelane::Buffer;
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::memory::Memory;
use crate::region::Region;

#[derive(Clone)]
pub enum Place {
    Region(corelane::Region),
    Memory(Arc<Memory>),
}

impl Place {
    pub fn of(object: &Bound<'_, PyAny>, will_be_written: bool) -> PyResult<Self> {
        if let Ok(region) = object.cast::<Region>() {
            return Ok(Self::Region(region.get().for_operation(will_be_written)?));
        }
        let memory = Memory::on_host(object)?;
        if will_be_written && !memory.is_writable {
            return Err(invalid("cannot receive into read-only memory"));
        }
        Ok(Self::Memory(Arc::new(memory)))
    }

    pub fn memory(&self) -> Option<&Arc<Memory>> {
        match self {
            Self::Region(_) => None,
            Self::Memory(memory) => Some(memory),
        }
    }

    /// # Safety
    /// The operation that gets the buffer must hold [`Place::memory`].
    pub unsafe fn buffer(&self) -> Buffer {
        match self {
            Self::Region(region) => region.into(),
            // SAFETY: the caller's promise, and `of` checked that the memory can be written.
            Self::Memory(memory) => unsafe { Buffer::from_raw(memory.start(), memory.len) },
        }
    }

    /// A copy of the first `len` bytes.
    pub fn read(&self, len: usize) -> PyResult<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self {
            Self::Region(region) => region.read(0, &mut bytes).map_err(raise)?,
            Self::Memory(memory) => memory.view().read(0, &mut bytes),
        }
        Ok(bytes)
    }
}
