//! Puts a queue where its kernel can address it: on a GPU, or in this process for host threads.

use std::ptr::NonNull;
use std::sync::Arc;

use corelane::abi::segment::Segment;
use corelane_drivers::kernel::{Plan, QueueMemory};
use rustix::param::page_size;

use crate::copier::OpenQueue;
use crate::mapping::{HostMapping, Kind};
use crate::{Buffer, Context};

/// Who runs the kernel.
#[derive(Clone, Debug)]
pub(super) enum Processor {
    Gpu(Arc<Context>),
    HostThreads,
}

/// An address that a kernel can use for as long as this lives.
pub(super) struct Placed {
    pub address: u64,
    _keeper: Box<dyn Send + Sync>,
}

impl Placed {
    fn new(address: u64, keeper: impl Send + Sync + 'static) -> Self {
        Self {
            address,
            _keeper: Box::new(keeper),
        }
    }
}

impl Processor {
    pub fn pci_address(&self) -> Option<String> {
        match self {
            Self::Gpu(context) => context.pci_address().map(String::from),
            Self::HostThreads => None,
        }
    }

    pub fn map_memory(&self, memory: &Arc<QueueMemory>) -> Result<Placed, String> {
        let bytes = memory.bytes();
        let Self::Gpu(context) = self else {
            return Ok(Placed::new(bytes.as_ptr() as u64, memory.clone()));
        };
        // SAFETY: the memory is kept beside its mapping, and dropped after it.
        let mapping =
            unsafe { HostMapping::new(context, bytes.as_ptr(), bytes.len(), Kind::Memory) }
                .map_err(|error| format!("cannot map the queue's rings into the GPU: {error}"))?;
        Ok(Placed::new(
            mapping.device_address(),
            (mapping, memory.clone()),
        ))
    }

    /// # Safety
    /// The register's page must stay mapped until the result is dropped.
    pub unsafe fn map_register(&self, register: NonNull<u64>) -> Result<Placed, String> {
        let register = register.as_ptr().cast::<u8>();
        let Self::Gpu(context) = self else {
            return Ok(Placed::new(register as u64, ()));
        };
        let offset = register.addr() % page_size();
        // SAFETY: the caller's promise.
        let mapping = unsafe {
            HostMapping::new(
                context,
                register.wrapping_sub(offset),
                page_size(),
                Kind::Io,
            )
        };
        let mapping = mapping.map_err(|error| {
            format!(
                "the GPU cannot map the doorbell page ({error}); that takes the nvidia module's \
                 option NVreg_RegistryDwords=\"PeerMappingOverride=1;\""
            )
        })?;
        Ok(Placed::new(
            mapping.device_address() + offset as u64,
            mapping,
        ))
    }

    /// The state's counters take a kernel's atomics, so on a GPU they are in its own memory.
    pub fn place_state(&self, mut plan: Plan<'_>) -> Result<Placed, String> {
        let failed =
            |error: &dyn std::fmt::Display| format!("cannot allocate the queue's state: {error}");
        let Self::Gpu(context) = self else {
            let (segment, _) = Segment::backed("corelane-kernel-state", plan.state_len())
                .map_err(|error| failed(&error))?;
            let address = segment.bytes().as_ptr() as u64;
            segment.bytes().write(0, plan.state(address).as_slice());
            return Ok(Placed::new(address, segment));
        };
        // CUDA aligns an allocation to 256 bytes, and the state needs 128.
        let buffer = Buffer::new(context, plan.state_len()).map_err(|error| failed(&error))?;
        let open = OpenQueue::new(context).map_err(|error| failed(&error))?;
        plan.atomics = open.0.copier.atomics().addresses();
        let address = buffer.address();
        buffer
            .write(0, &plan.state(address))
            .map_err(|error| failed(&error))?;
        Ok(Placed::new(address, (buffer, open)))
    }
}
