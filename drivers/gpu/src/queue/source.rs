//! A client's region, as a NIC that is opened in the same process reaches it.

use corelane::Region;
use corelane::abi::device::DmaBuf;
use corelane_drivers::kernel::{Reach, Reachable};
use corelane_drivers::protocol::Span;

pub(super) struct Source {
    region: Region,
    dma_buf: Option<DmaBuf>,
}

impl Source {
    pub fn new(region: &Region) -> Self {
        Self {
            region: region.clone(),
            dma_buf: region.device().and_then(|memory| memory.dma_buf()),
        }
    }
}

// SAFETY: a region keeps its memory for as long as any clone of it lives.
unsafe impl Reachable for Source {
    fn reach(&self) -> Option<Reach<'_>> {
        let span = match self.region.device() {
            Some(memory) => Span {
                start: std::ptr::without_provenance_mut(memory.facts().address as usize),
                len: memory.size(),
            },
            None => self.region.bytes().into(),
        };
        Some(Reach {
            span,
            dma_buf: self.dma_buf.as_ref(),
            is_here: true,
        })
    }
}
