//! Another process of this host, as far as this one's own rights let it in: its memory through
//! `process_vm_readv` and `process_vm_writev`, and its segments through `/proc`. Neither needs that
//! process to run.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::address::LaneName;
use super::fault::Fault;
use super::loan::Loan;
use super::memory::Direction;
use super::piece::{Cursor, Piece};
use super::table::Tag;
use super::view::ViewMut;

/// The most vectors on either side of one call.
pub(super) const BATCH: usize = 256;

/// A segment's descriptor in its owner, with enough of its inode to tell it from a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    number: u32,
    inode: u32,
}

impl Descriptor {
    /// One of this process's.
    pub fn of(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self {
            number: fd.as_raw_fd() as u32,
            inode: fs::fstat(fd)?.st_ino as u32,
        })
    }

    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.number) << 32 | u64::from(self.inode)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self {
            number: (bits >> 32) as u32,
            inode: bits as u32,
        }
    }
}

/// Where a client is, in its own words. It gives a peer no right that the peer did not have, and
/// nothing is believed that is found by it and does not bear the client's name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Locator {
    /// In the client's own namespace of process ids.
    pub pid: i32,
    /// Its table of regions.
    pub table: Descriptor,
    /// Where its cookie is.
    pub cookie_address: u64,
    /// What [`Tag::owned`] makes of the cookie.
    pub cookie_tag: Tag,
}

impl Locator {
    /// The cookie of `owner`, if this process may read that one's memory. To know it proves that.
    pub fn read_cookie(&self, owner: &LaneName) -> Option<u128> {
        let (pid, address) = (self.pid, self.cookie_address);
        let cookie = Process { pid, address }.read_cookie()?;
        (Tag::owned(cookie, owner) == self.cookie_tag).then_some(cookie)
    }

    /// Opens one of the client's segments.
    pub fn open(&self, descriptor: Descriptor) -> io::Result<OwnedFd> {
        // The number may be anything's by now, and opening a device or a pipe has effects.
        let path = format!("/proc/{}/fd/{}", self.pid, descriptor.number);
        let found = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = fs::fstat(&found)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile
            || stat.st_ino as u32 != descriptor.inode
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        let path = format!("/proc/thread-self/fd/{}", found.as_raw_fd());
        Ok(fs::open(
            path,
            OFlags::RDWR | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    /// Whether every thread of the client is seen to be stopped, and so in no system call.
    pub fn is_stopped(&self) -> bool {
        let is_stopped = |thread: io::Result<std::fs::DirEntry>| {
            let stat = std::fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
            Some(stat.rsplit_once(") ")?.1.starts_with(['T', 't', 'Z']))
        };
        std::fs::read_dir(format!("/proc/{}/task", self.pid))
            .is_ok_and(|mut threads| threads.all(|thread| is_stopped(thread) == Some(true)))
    }
}

/// Where foreign memory lies.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// The owner.
    pub pid: i32,
    /// The region's address in the owner.
    pub address: u64,
}

impl Process {
    /// The 16 bytes at the address, if this process may read that one.
    pub fn read_cookie(self) -> Option<u128> {
        let mut found = [0; 16];
        let whole = [Piece {
            local: 0,
            remote: 0,
            len: 16,
        }];
        let outcome = self.copy(Direction::Read, found.as_mut_slice().into(), &whole, None);
        outcome.ok().map(|()| u128::from_ne_bytes(found))
    }

    pub(super) fn copy(
        self,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
        loan: Option<&Loan>,
    ) -> Result<(), Fault> {
        /// An owner that takes its region back waits for one call, so none is long.
        const BATCH_BYTES: u64 = 16 << 20;
        let mut cursor = Cursor::default();
        while !cursor.at_end(pieces) {
            let (mut here, mut there) = (Vectors::new(), Vectors::new());
            let mut total = 0;
            while here.len < BATCH
                && there.len < BATCH
                && let Some(run) = cursor.take(pieces, BATCH_BYTES - total)
            {
                let local = buffer.get(run.local as usize, run.len as usize);
                let local = local.ok_or(Fault::OutOfBounds)?;
                let remote = self.address.wrapping_add(run.remote) as usize;
                here.push(local.as_ptr(), local.len());
                there.push(std::ptr::without_provenance_mut(remote), local.len());
                total += run.len;
            }
            let (here, there) = (here.as_slice(), there.as_slice());
            let call = |remote: *const libc::iovec| {
                let call = match direction {
                    Direction::Read => libc::process_vm_readv,
                    Direction::Write => libc::process_vm_writev,
                };
                let (local, counts) = (here.as_ptr(), [here.len() as _, there.len() as _]);
                // SAFETY: the local vectors lie inside `buffer`; the kernel checks the remote ones.
                let moved = unsafe { call(self.pid, local, counts[0], remote, counts[1], 0) };
                usize::try_from(moved).map_err(|_| io::Error::last_os_error())
            };
            let moved = match loan.filter(|_| direction == Direction::Write) {
                Some(loan) => loan.write_vectors(there, call)?,
                None => call(there.as_ptr()),
            };
            match moved {
                Ok(moved) if moved as u64 == total => {}
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {
                    return Err(Fault::PeerLost);
                }
                _ => return Err(Fault::Inaccessible),
            }
        }
        Ok(())
    }
}

/// I/O vectors, with neighbours joined: the kernel pins pages one vector at a time.
struct Vectors {
    /// The first `len` are initialised.
    list: [MaybeUninit<libc::iovec>; BATCH],
    len: usize,
}

impl Vectors {
    fn new() -> Self {
        Self {
            list: [const { MaybeUninit::uninit() }; BATCH],
            len: 0,
        }
    }

    fn as_slice(&mut self) -> &mut [libc::iovec] {
        // SAFETY: so many are initialised.
        unsafe { std::slice::from_raw_parts_mut(self.list.as_mut_ptr().cast(), self.len) }
    }

    fn push(&mut self, start: *mut u8, len: usize) {
        match self.as_slice().last_mut() {
            Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == start.cast() => {
                last.iov_len += len
            }
            _ => {
                self.list[self.len].write(libc::iovec {
                    iov_base: start.cast(),
                    iov_len: len,
                });
                self.len += 1;
            }
        }
    }
}
