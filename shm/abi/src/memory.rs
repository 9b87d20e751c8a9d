//! Another party's region, as the one who accesses it sees it: mapped here, or foreign and reached
//! by system calls or through its owner.

use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::Ordering::Acquire;
use std::task::Poll;

use super::device::DeviceMemory;
use super::fault::Fault;
use super::piece::{Cursor, Piece};
use super::segment::Segment;
use super::stage::{Claim, Port};
use super::uncached::{Uncached, WORTHWHILE};
use super::view::ViewMut;

/// Which way bytes move, seen from the one who accesses the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Out of the memory.
    Read,
    /// Into the memory.
    Write,
}

/// An atomic operation on a 64-bit word. Its result is the word's previous value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Stores `new` if the word equals `expected`.
    CompareSwap {
        /// The value that the word must have.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
}

impl Atomic {
    /// Carries the operation out on the word at `offset`.
    #[inline]
    pub fn apply(self, bytes: ViewMut<'_>, offset: u64) -> Result<u64, Fault> {
        let word = bytes
            .get(offset as usize, 8)
            .ok_or(Fault::OutOfBounds)?
            .word(0)
            .ok_or(Fault::Misaligned)?;
        Ok(match self {
            Self::FetchAdd(addend) => word.fetch_add(addend, AcqRel),
            Self::CompareSwap { expected, new } => word
                .compare_exchange(expected, new, AcqRel, Acquire)
                .unwrap_or_else(|found| found),
        })
    }
}

/// Copies each piece between `memory`, at its `remote` offset, and `buffer`, at its `local` one.
#[inline]
pub fn copy_pieces(
    direction: Direction,
    memory: ViewMut<'_>,
    buffer: ViewMut<'_>,
    pieces: &[Piece],
) -> Result<(), Fault> {
    let bytes = || {
        pieces
            .iter()
            .fold(0, |sum, piece| piece.len.saturating_add(sum))
    };
    let uncached = (pieces.len() > 1 && bytes() >= WORTHWHILE)
        .then(Uncached::new)
        .flatten();
    for (index, piece) in pieces.iter().enumerate() {
        let there = memory
            .get(piece.remote as usize, piece.len as usize)
            .ok_or(Fault::OutOfBounds)?;
        let here = buffer
            .get(piece.local as usize, piece.len as usize)
            .ok_or(Fault::OutOfBounds)?;
        let (to, from) = match direction {
            Direction::Read => (here, there.view()),
            Direction::Write => (there, here.view()),
        };
        match &uncached {
            Some(uncached) => {
                let next = pieces.get(index + 1).unwrap_or(piece);
                let (source, offset) = match direction {
                    Direction::Read => (memory, next.remote),
                    Direction::Write => (buffer, next.local),
                };
                uncached.copy(to, from, source.as_ptr().wrapping_add(offset as usize));
            }
            None => to.write(0, from),
        }
    }
    Ok(())
}

/// A region's bytes.
#[derive(Debug)]
pub struct Memory {
    len: usize,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Shared(Segment),
    /// In this process, at this address.
    Here(usize),
    /// On one of this process's GPUs.
    Device(Arc<dyn DeviceMemory>),
    Foreign {
        id: u128,
        port: Arc<Port>,
        process: Option<Process>,
    },
}

/// Where foreign memory lies, for `process_vm_readv` and `process_vm_writev`.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// The owner.
    pub pid: i32,
    /// The region's address in the owner.
    pub address: u64,
}

/// The progress of one copy or atomic on foreign memory. Start with the default, pass the same
/// ticket and arguments until the call is ready, and the ticket is then as new.
#[derive(Debug, Default)]
pub struct Ticket {
    pub(super) cursor: Cursor,
    pub(super) claim: Option<Claim>,
}

impl Ticket {
    /// Whether the memory's owner holds a request that may still touch the memory. Dropping such a
    /// ticket is safe, but does not recall the request. The caller's buffer is touched only
    /// during calls.
    pub fn is_with_owner(&self) -> bool {
        self.claim
            .as_ref()
            .is_some_and(|claim| !claim.is_answered())
    }
}

impl Memory {
    /// The first `len` bytes of a segment, which must have that many.
    pub fn shared(segment: Segment, len: usize) -> Self {
        assert!(len <= segment.bytes().len());
        Self {
            len,
            place: Place::Shared(segment),
        }
    }

    /// Memory of this process.
    ///
    /// # Safety
    /// As for [`ViewMut::from_raw`], for as long as the value lives.
    pub unsafe fn here(start: *mut u8, len: usize) -> Self {
        Self {
            len,
            place: Place::Here(start.expose_provenance()),
        }
    }

    /// GPU memory of this process. Every access waits for the GPU, so none is for a polling core.
    pub fn on_device(memory: Arc<dyn DeviceMemory>) -> Self {
        Self {
            len: memory.size(),
            place: Place::Device(memory),
        }
    }

    /// The GPU memory, if that is what this is.
    #[inline]
    pub fn device(&self) -> Option<&Arc<dyn DeviceMemory>> {
        match &self.place {
            Place::Device(memory) => Some(memory),
            _ => None,
        }
    }

    /// The region `id` of the process behind `port`; staged unless `process` is given.
    pub fn foreign(id: u128, len: usize, port: Arc<Port>, process: Option<Process>) -> Self {
        Self {
            len,
            place: Place::Foreign { id, port, process },
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.len as u64
    }

    /// The bytes, if this process can address them; a NIC then can too.
    #[inline]
    pub fn bytes(&self) -> Option<ViewMut<'_>> {
        match &self.place {
            Place::Shared(segment) => segment.bytes().get(0, self.len),
            // SAFETY: the promise made to `here`.
            Place::Here(start) => Some(unsafe {
                ViewMut::from_raw(std::ptr::with_exposed_provenance_mut(*start), self.len)
            }),
            Place::Device(_) | Place::Foreign { .. } => None,
        }
    }

    /// Copies each piece between this memory, at its `remote` offset, and `buffer`, at its `local`
    /// one. Only staged memory is ever pending, and nothing wakes the caller when it is ready:
    /// poll again within a millisecond or so.
    #[inline]
    pub fn copy(
        &self,
        ticket: &mut Ticket,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Poll<Result<(), Fault>> {
        let (id, port, process) = match &self.place {
            Place::Foreign { id, port, process } => (id, port, process),
            Place::Device(memory) => return Poll::Ready(memory.copy(direction, buffer, pieces)),
            Place::Shared(_) | Place::Here(_) => {
                let bytes = self.bytes().ok_or(Fault::OutOfBounds);
                return Poll::Ready(
                    bytes.and_then(|bytes| copy_pieces(direction, bytes, buffer, pieces)),
                );
            }
        };
        if !pieces
            .iter()
            .all(|piece| piece.fits(buffer.len() as u64, self.size()))
        {
            return Poll::Ready(Err(Fault::OutOfBounds));
        }
        match process {
            Some(_) if port.is_closed() => Poll::Ready(Err(Fault::PeerLost)),
            Some(process) => Poll::Ready(process.copy(direction, buffer, pieces)),
            None => port.copy(ticket, *id, direction, buffer, pieces),
        }
    }

    /// Carries out an atomic with the CPU. On foreign memory the owner does, so it may be pending.
    #[inline]
    pub fn atomic(
        &self,
        ticket: &mut Ticket,
        offset: u64,
        atomic: Atomic,
    ) -> Poll<Result<u64, Fault>> {
        match &self.place {
            Place::Foreign { id, port, .. } => port.atomic(ticket, *id, offset, atomic),
            Place::Device(memory) => Poll::Ready(memory.atomic(offset, atomic)),
            _ => Poll::Ready(
                self.bytes()
                    .ok_or(Fault::OutOfBounds)
                    .and_then(|bytes| atomic.apply(bytes, offset)),
            ),
        }
    }
}

impl Process {
    /// Whether this process may read that one, and finds `expected` at the address. That also
    /// proves that the process id means here what it means to its owner.
    pub fn holds(self, expected: u128) -> bool {
        let mut found = [0; 16];
        let whole = [Piece {
            local: 0,
            remote: 0,
            len: 16,
        }];
        self.copy(Direction::Read, found.as_mut_slice().into(), &whole)
            .is_ok()
            && u128::from_ne_bytes(found) == expected
    }

    fn copy(
        self,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Fault> {
        const BATCH: usize = 256;
        /// The kernel moves just under 2 GiB a call at most.
        const BATCH_BYTES: u64 = 1 << 30;
        let mut cursor = Cursor::default();
        while !cursor.at_end(pieces) {
            let (mut here, mut there) = (Vectors::<BATCH>::new(), Vectors::<BATCH>::new());
            let mut total = 0;
            while here.len < BATCH && there.len < BATCH {
                let Some(run) = cursor.take(pieces, BATCH_BYTES - total) else {
                    break;
                };
                let local = buffer
                    .get(run.local as usize, run.len as usize)
                    .ok_or(Fault::OutOfBounds)?;
                here.push(local.as_ptr(), local.len());
                there.push(std::ptr::without_provenance_mut(self.address.wrapping_add(run.remote) as usize), local.len());
                total += run.len;
            }
            let call = match direction {
                Direction::Read => libc::process_vm_readv,
                Direction::Write => libc::process_vm_writev,
            };
            // SAFETY: the local vectors lie inside `buffer`; the kernel checks the remote ones.
            let moved = unsafe {
                call(
                    self.pid,
                    here.list.as_ptr(),
                    here.len as _,
                    there.list.as_ptr(),
                    there.len as _,
                    0,
                )
            };
            if moved != total as isize {
                let gone = moved < 0
                    && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
                return Err(if gone {
                    Fault::PeerLost
                } else {
                    Fault::Inaccessible
                });
            }
        }
        Ok(())
    }
}

/// I/O vectors, with neighbours joined: the kernel pins pages one vector at a time.
struct Vectors<const N: usize> {
    list: [libc::iovec; N],
    len: usize,
}

impl<const N: usize> Vectors<N> {
    fn new() -> Self {
        Self {
            list: [libc::iovec {
                iov_base: std::ptr::null_mut(),
                iov_len: 0,
            }; N],
            len: 0,
        }
    }

    fn push(&mut self, start: *mut u8, len: usize) {
        match self.list[..self.len].last_mut() {
            Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == start.cast() => {
                last.iov_len += len
            }
            _ => {
                self.list[self.len] = libc::iovec {
                    iov_base: start.cast(),
                    iov_len: len,
                };
                self.len += 1;
            }
        }
    }
}
