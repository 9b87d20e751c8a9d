//! The pairs of regions of one read or write.

use std::slice;

use corelane::{Key, Pages, Part, Piece, Strided};
use corelane_dynamic::Failure;

use crate::arguments::{array, given};
use crate::region::{corelane_key, corelane_region};

/// One piece of a page list.
#[repr(C)]
pub struct corelane_piece {
    /// The offset in the local region.
    pub local: u64,
    /// The offset in the peer's region.
    pub remote: u64,
    /// The number of bytes.
    pub len: u64,
}

const _: () = assert!(size_of::<corelane_piece>() == size_of::<Piece>());

/// A page list whose pieces have one length, and lie at even steps on each side.
#[repr(C)]
pub struct corelane_strided {
    /// The first piece.
    pub first: corelane_piece,
    /// The number of pieces.
    pub count: usize,
    /// The bytes from one piece's start to the next's, in the local region.
    pub local_stride: u64,
    /// The same in the peer's region.
    pub remote_stride: u64,
}

/// One pair of regions of a read or a write. With neither `pieces` nor `strided`, it has the
/// operation's page list.
#[repr(C)]
pub struct corelane_part {
    /// The local region.
    pub region: *const corelane_region,
    /// The key of the peer's region.
    pub key: *const corelane_key,
    /// A page list of its own.
    pub pieces: *const corelane_piece,
    /// The number of `pieces`.
    pub count: usize,
    /// A page list of its own, in place of `pieces`.
    pub strided: *const corelane_strided,
}

/// # Safety
/// The header's contract, for as long as the result is used.
#[inline(always)]
pub(crate) unsafe fn listed<'a>(
    pieces: *const corelane_piece,
    count: usize,
) -> Result<&'a [Piece], Failure> {
    let start = array(pieces.cast::<Piece>(), count, "pieces")?;
    // SAFETY: the caller's promise, and the two types have one layout.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// The page list that is given in either form; `None` if in neither.
///
/// # Safety
/// As for [`listed`].
pub(crate) unsafe fn pages<'a>(
    pieces: *const corelane_piece,
    count: usize,
    strided: *const corelane_strided,
) -> Result<Option<Pages<'a>>, Failure> {
    // SAFETY: the caller's promise.
    let (list, strided) = unsafe { (listed(pieces, count)?, strided.as_ref()) };
    match strided {
        None => Ok((!pieces.is_null()).then(|| list.into())),
        Some(_) if count > 0 => Err(Failure::invalid("give pieces or strided, and not both")),
        Some(it) => {
            let corelane_piece { local, remote, len } = it.first;
            let first = Piece { local, remote, len };
            Ok(Some(
                Strided::new(first, it.count, it.local_stride, it.remote_stride).into(),
            ))
        }
    }
}

/// An operation's parts, with the keys that they refer to.
pub(crate) struct Parts {
    parts: Vec<Part<'static>>,
    _keys: Vec<Key>,
}

impl Parts {
    /// # Safety
    /// As for [`listed`].
    pub unsafe fn new(
        given_parts: &[corelane_part],
        shared: Option<Pages<'static>>,
    ) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let open = |it: &corelane_part| given(unsafe { it.key.as_ref() }, "a part's key")?.open();
        let keys = given_parts
            .iter()
            .map(open)
            .collect::<Result<Vec<_>, _>>()?;
        let part = |(it, key): (&corelane_part, &Key)| {
            // SAFETY: the caller's promise. The keys stay where they are, unchanged, for as long as
            // the parts, which are lent only with `self`.
            let (region, key, own) = unsafe {
                let own = pages(it.pieces, it.count, it.strided)?;
                (it.region.as_ref(), &*std::ptr::from_ref(key), own)
            };
            let pages = given(own.or(shared), "the page list of both a part and its op")?;
            Ok(Part::new(
                &given(region, "a part's region")?.region,
                key,
                pages,
            ))
        };
        let parts = given_parts
            .iter()
            .zip(&keys)
            .map(part)
            .collect::<Result<_, Failure>>()?;
        Ok(Self { parts, _keys: keys })
    }

    pub fn get(&self) -> &[Part<'_>] {
        &self.parts
    }
}
