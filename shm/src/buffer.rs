//! Memory that an operation owns until it completes.

use crate::abi::device::GpuWay;
use crate::{Region, Result, Stream, View, ViewMut};

/// What a message is sent from or received into: a `Vec<u8>`, or a part of a [`Region`].
///
/// A large message between two regions moves with one copy, or by the NIC.
#[derive(Debug)]
pub struct Buffer(pub(crate) Held);

#[derive(Debug)]
pub(crate) enum Held {
    Vec(Vec<u8>),
    Region {
        region: Region,
        offset: usize,
        len: usize,
    },
    Raw(Raw),
}

#[derive(Debug)]
pub(crate) struct Raw(*mut u8, usize);

// SAFETY: `Buffer::from_raw` is promised that any thread may use the memory.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Buffer {
    /// Host memory that the caller keeps alive.
    ///
    /// # Safety
    /// Until the operation completes or its lane is dropped, `len` initialised bytes at `start`
    /// must stay readable from any thread. For a receive they must also be writable, and nothing
    /// else may use them.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let start = if len == 0 {
            std::ptr::dangling_mut()
        } else {
            start
        };
        Self(Held::Raw(Raw(start, len)))
    }

    /// The vector, if that is what this is.
    pub fn into_vec(self) -> Option<Vec<u8>> {
        match self.0 {
            Held::Vec(vec) => Some(vec),
            _ => None,
        }
    }

    pub(crate) fn region(&self) -> Option<(&Region, usize)> {
        match &self.0 {
            Held::Region { region, offset, .. } => Some((region, *offset)),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Held::Vec(vec) => vec.len(),
            Held::Region { len, .. } | Held::Raw(Raw(_, len)) => *len,
        }
    }

    /// Some of the bytes, which come by way of `scratch` if they are a GPU's.
    #[inline]
    pub(crate) fn part<'a>(
        &'a self,
        start: usize,
        len: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<View<'a>> {
        if let Some(view) = self.view() {
            return Ok(view.get(start, len).expect("a part lies inside its buffer"));
        }
        let (region, offset) = self.region().expect("only a region is on a GPU");
        region.note(GpuWay::Staged);
        scratch.resize(len, 0);
        region.read_after(Stream::Unordered, offset + start, scratch)?;
        Ok((&*scratch).into())
    }

    /// Copies in `data`, which must fit. For receives only.
    #[inline]
    pub(crate) fn write(&mut self, start: usize, data: View<'_>) -> Result<()> {
        if let Some(view) = self.view_mut() {
            view.write(start, data);
            return Ok(());
        }
        let (region, offset) = self.region().expect("only a region is on a GPU");
        region.note(GpuWay::Staged);
        region.write_after(Stream::Unordered, offset + start, data)
    }

    /// The bytes, unless they are a GPU's.
    #[inline]
    pub(crate) fn view(&self) -> Option<View<'_>> {
        Some(match &self.0 {
            Held::Vec(vec) => vec.into(),
            Held::Region {
                region,
                offset,
                len,
            } => region.host_bytes()?.get(*offset, *len)?.view(),
            // SAFETY: the promise made to `from_raw`.
            Held::Raw(Raw(start, len)) => unsafe { View::from_raw(*start, *len) },
        })
    }

    /// The same, for receives and regions only.
    #[inline]
    pub(crate) fn view_mut(&mut self) -> Option<ViewMut<'_>> {
        Some(match &mut self.0 {
            Held::Vec(vec) => vec.as_mut_slice().into(),
            Held::Region {
                region,
                offset,
                len,
            } => region.host_bytes()?.get(*offset, *len)?,
            // SAFETY: the promise made to `from_raw` for a receive.
            Held::Raw(Raw(start, len)) => unsafe { ViewMut::from_raw(*start, *len) },
        })
    }

    pub(crate) fn grows(&self) -> bool {
        matches!(self.0, Held::Vec(_))
    }

    /// Makes room for a message of `wanted` bytes, and says whether it fits.
    #[inline]
    pub(crate) fn fit(&mut self, wanted: usize) -> bool {
        let Held::Vec(vec) = &mut self.0 else {
            return wanted <= self.len();
        };
        if wanted <= vec.capacity() {
            vec.resize(wanted, 0);
            return true;
        }
        // Zeroed pages cost nothing until they are written, whatever length a peer announces.
        <u8 as zerocopy::FromZeros>::new_vec_zeroed(wanted)
            .map(|grown| *vec = grown)
            .is_ok()
    }
}

/// A receive resizes the vector to the message.
impl From<Vec<u8>> for Buffer {
    fn from(vec: Vec<u8>) -> Self {
        Self(Held::Vec(vec))
    }
}

/// The whole region; [`Region::slice`] gives a part.
impl From<&Region> for Buffer {
    fn from(region: &Region) -> Self {
        region.slice(0, region.len())
    }
}
