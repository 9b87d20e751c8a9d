//! Memory that an operation owns until it completes.

use crate::{Region, View, ViewMut};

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
    /// Memory that the caller keeps alive.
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
    pub(crate) fn view(&self) -> View<'_> {
        match &self.0 {
            Held::Vec(vec) => vec.into(),
            Held::Region {
                region,
                offset,
                len,
            } => region.range(*offset, *len).view(),
            // SAFETY: the promise made to `from_raw`.
            Held::Raw(Raw(start, len)) => unsafe { View::from_raw(*start, *len) },
        }
    }

    /// For receives and regions only.
    #[inline]
    pub(crate) fn view_mut(&mut self) -> ViewMut<'_> {
        match &mut self.0 {
            Held::Vec(vec) => vec.as_mut_slice().into(),
            Held::Region {
                region,
                offset,
                len,
            } => region.range(*offset, *len),
            // SAFETY: the promise made to `from_raw` for a receive.
            Held::Raw(Raw(start, len)) => unsafe { ViewMut::from_raw(*start, *len) },
        }
    }

    /// Makes room for a message of `wanted` bytes, and says whether it fits.
    #[inline]
    pub(crate) fn fit(&mut self, wanted: usize) -> bool {
        let Held::Vec(vec) = &mut self.0 else {
            return wanted <= self.view().len();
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
