//! Memory regions, and the checks on every access by key.

use std::collections::HashMap;

use crate::dma::Span;
use crate::gpu::GpuMemory;
use crate::wqe::Segment;

pub const LOCAL_READ: u32 = 0;
pub const LOCAL_WRITE: u32 = 1;
pub const REMOTE_WRITE: u32 = 2;
pub const REMOTE_READ: u32 = 4;
pub const REMOTE_ATOMIC: u32 = 8;
pub const RELAXED_ORDERING: u32 = 1 << 20;

pub struct Region {
    pub pd: u32,
    /// The address by which work requests name the first byte.
    pub iova: u64,
    pub memory: Span,
    pub access: u32,
    /// What `memory` lies in, if that is a GPU's. It does not count as locked.
    pub gpu: Option<GpuMemory>,
}

/// A context's regions by key. As on mlx5, a region's lkey and rkey are equal.
#[derive(Default)]
pub struct Regions(pub HashMap<u32, Region>);

impl Regions {
    pub fn is_relaxed(&self, key: u32) -> bool {
        self.0
            .get(&key)
            .is_some_and(|region| region.access & RELAXED_ORDERING != 0)
    }

    /// The NUMA node of a key's memory. All of the host's memory counts as node 0's.
    pub fn node(&self, key: u32) -> Option<i32> {
        self.0
            .get(&key)?
            .gpu
            .as_ref()
            .map_or(Some(0), |gpu| gpu.node)
    }

    /// The memory that `segment` names, or the rule that forbids the access.
    pub fn translate(&self, pd: u32, segment: Segment, right: u32) -> Result<Span, String> {
        let Segment { key, address, len } = segment;
        let Some(region) = self.0.get(&key) else {
            return Err(format!("key {key:#x} is not registered"));
        };
        if region.pd != pd {
            return Err(format!("key {key:#x} is of another protection domain"));
        }
        if region.access & right != right {
            return Err(format!("key {key:#x} does not allow {}", right_name(right)));
        }
        let size = region.memory.len();
        match address.checked_sub(region.iova).map(|at| at as usize) {
            Some(at) if at <= size && len <= size - at => Ok(region.memory.part(at, len)),
            _ => Err(format!(
                "{len} bytes at {address:#x} are out of the bounds of key {key:#x} \
                 ({size} bytes at {:#x})",
                region.iova
            )),
        }
    }

    /// Checks a whole scatter list, and returns the memory of `len` of its bytes from `offset`.
    pub fn translate_list(
        &self,
        pd: u32,
        list: &[Segment],
        right: u32,
        (mut offset, mut len): (usize, usize),
    ) -> Result<Vec<Span>, String> {
        let mut spans = Vec::new();
        for &segment in list {
            let span = self.translate(pd, segment, right)?;
            let skipped = offset.min(span.len());
            let taken = len.min(span.len() - skipped);
            offset -= skipped;
            len -= taken;
            spans.push(span.part(skipped, taken));
        }
        Ok(spans)
    }
}

/// Spreads `bytes` over spans of the same total length.
pub fn scatter(spans: &[Span], mut bytes: &[u8]) {
    for span in spans {
        let (head, rest) = bytes.split_at(span.len());
        span.write(0, head);
        bytes = rest;
    }
}

pub fn right_name(right: u32) -> &'static str {
    match right {
        LOCAL_WRITE => "local write",
        REMOTE_WRITE => "remote write",
        REMOTE_READ => "remote read",
        REMOTE_ATOMIC => "remote atomics",
        _ => "this access",
    }
}
