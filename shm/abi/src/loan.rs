//! What the two ends of a direct link share about the regions that they lend each other. With it an
//! owner takes a region back without waiting for the borrower to run.
//!
//! A borrower leaves a mark in the ledger and then looks at the owner's table; the owner revokes in
//! the table and then looks at the marks. A fence lies between, so one of them sees the other. A
//! read needs no mark: it looks at the table afterwards, and fails if the region has gone.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, fence};

use super::duplex::Side;
use super::fault::Fault;
use super::process::BATCH;
use super::segment::{Part, Segment};
use super::socket::Socket;
use super::stage::{self, Port, Stage};
use super::table::{SLOTS, Slot, TableView, Tag};

/// In a vector's length, has the kernel refuse the whole call before it moves a byte.
const VOID: usize = 1 << (usize::BITS - 1);

/// One end's marks on the other's regions.
#[repr(C, align(4096))]
struct Marks {
    /// One more than the slot of the region that the borrower is writing just now, or 0.
    writing: AtomicUsize,
    /// Set by the owner when a borrowed region has gone, and cleared by the borrower.
    is_recalled: AtomicU8,
    /// Set by the owner once it has its end of the link.
    is_open: AtomicU8,
    /// The remote vectors of the borrower's `process_vm_writev`. They lie here so that the owner can
    /// void a call that has passed every check, and whose thread was paused before it made it.
    vectors: [[AtomicUsize; 2]; BATCH],
    /// A bit for each slot whose region the borrower may have taken. The owner clears it.
    borrowed: [AtomicU64; SLOTS / 64],
    /// How often the borrower has each slot's region open through CUDA IPC.
    opened: [AtomicU8; SLOTS],
}

const HALF: usize = size_of::<Marks>() + stage::LEN;

/// What one end lends with.
pub type Lending = (Ledger, Stage);
/// What one end borrows with.
pub type Borrowing = (Ledger, Arc<Port>);

/// Makes a link's segment.
pub fn create() -> io::Result<OwnedFd> {
    Segment::sparse("corelane-loans", 2 * HALF)
}

/// Opens one end. `peer` wakes the other end's service thread.
pub fn open(fd: BorrowedFd<'_>, side: Side, peer: Arc<Socket>) -> io::Result<(Lending, Borrowing)> {
    let segment = Arc::new(Segment::map_sparse(fd, 2 * HALF, true)?);
    let part = |half: usize, offset| Part::new(Arc::clone(&segment), half * HALF + offset);
    let (mine, other) = (side as usize, 1 - side as usize);
    let stage = size_of::<Marks>();
    Ok((
        (Ledger(part(mine, 0)), Stage::within(part(mine, stage))),
        (
            Ledger(part(other, 0)),
            Port::within(part(other, stage), peer),
        ),
    ))
}

/// The marks of one borrower on one owner's regions, as either sees them.
#[derive(Clone, Debug)]
pub struct Ledger(Part);

impl Ledger {
    fn marks(&self) -> &Marks {
        // SAFETY: the marks are atomic integers.
        unsafe { self.0.layout() }
    }

    /// For the owner: says that it has its end of the link.
    pub fn note_open(&self) {
        self.marks().is_open.store(1, Release);
    }

    /// For the borrower: whether the owner has said so.
    pub fn is_open(&self) -> bool {
        self.marks().is_open.load(Acquire) != 0
    }

    /// For the owner of a revoked region: says whether the borrower may have it, in which case it
    /// is to be woken, and lets go.
    pub fn recall(&self, slot: Slot) -> bool {
        let (word, bit) = (&self.marks().borrowed[slot.0 / 64], 1 << (slot.0 % 64));
        let is_borrowed = word.load(Relaxed) & bit != 0;
        if is_borrowed {
            word.fetch_and(!bit, Relaxed);
            self.recall_all();
        }
        is_borrowed
    }

    /// For the owner: has the borrower, once it is woken, let go of every region that has gone.
    pub fn recall_all(&self) {
        self.marks().is_recalled.store(1, Release);
    }

    /// For the borrower: whether there has been a recall since the last call.
    pub fn take_recall(&self) -> bool {
        let flag = &self.marks().is_recalled;
        flag.load(Relaxed) != 0 && flag.swap(0, Acquire) != 0
    }

    /// For the owner of a revoked region: says whether the borrower is in the middle of writing it.
    /// If the region is foreign, only a system call that has begun can write it from now on.
    pub fn stop_writing(&self, slot: Slot) -> bool {
        let is_writing = self.marks().writing.load(Acquire) == slot.0 + 1;
        if is_writing {
            self.marks().vectors[0][1].fetch_or(VOID, SeqCst);
        }
        is_writing
    }

    /// For the owner of a revoked GPU region: whether the borrower has it open.
    pub fn is_opened(&self, slot: Slot) -> bool {
        self.marks().opened[slot.0].load(Acquire) != 0
    }
}

/// A borrower's right to one region, until its owner revokes it. One thread at a time may write
/// through the loans of one ledger.
#[derive(Clone, Debug)]
pub struct Loan {
    /// Point into the mappings that `table` and `ledger` keep alive.
    entry: *const AtomicU64,
    writing: *const AtomicUsize,
    tag: Tag,
    slot: Slot,
    table: Arc<TableView>,
    ledger: Ledger,
}

// SAFETY: the pointers are to atomics, in mappings that belong to no thread.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Loan {
    /// Borrows the region that was found in `slot`, unless it has gone since.
    pub fn take(table: &Arc<TableView>, ledger: &Ledger, slot: Slot, tag: Tag) -> Option<Self> {
        ledger.marks().borrowed[slot.0 / 64].fetch_or(1 << (slot.0 % 64), Relaxed);
        fence(SeqCst);
        let loan = Self {
            entry: table.tag_in(slot),
            writing: &ledger.marks().writing,
            tag,
            slot,
            table: Arc::clone(table),
            ledger: ledger.clone(),
        };
        loan.is_live().then_some(loan)
    }

    /// Whether the key is still good.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        // SAFETY: `table` keeps the mapping alive.
        unsafe { &*self.entry }.load(Relaxed) == self.tag.0
    }

    /// Why the key is not.
    #[cold]
    pub fn fault(&self) -> Fault {
        match self.table.is_closed() {
            true => Fault::PeerLost,
            false => Fault::BadKey,
        }
    }

    /// Follows a read: fails if what was read may no longer have been the region's.
    #[inline(always)]
    pub fn confirm_read(&self) -> Result<(), Fault> {
        fence(Acquire);
        self.is_live().then_some(()).ok_or_else(|| self.fault())
    }

    /// Calls `write` unless the region has gone, and keeps its owner waiting meanwhile.
    #[inline(always)]
    pub fn write<R>(&self, write: impl FnOnce() -> R) -> Option<R> {
        // SAFETY: `ledger` keeps the mapping alive.
        let writing = unsafe { &*self.writing };
        writing.store(self.slot.0 + 1, Relaxed);
        fence(SeqCst);
        let outcome = if self.is_live() { Some(write()) } else { None };
        writing.store(0, Release);
        outcome
    }

    /// As [`Loan::write`] for a system call, which gets a copy of `vectors` that the owner can void.
    pub(super) fn write_vectors(
        &self,
        vectors: &[libc::iovec],
        call: impl Fn(*const libc::iovec) -> io::Result<usize>,
    ) -> Result<io::Result<usize>, Fault> {
        let shared = &self.ledger.marks().vectors;
        // An owner that was slow to void the call before this one hits this one, once.
        let mut tries = 0..16;
        loop {
            for ([base, len], vector) in shared.iter().zip(vectors) {
                base.store(vector.iov_base.addr(), Relaxed);
                len.store(vector.iov_len, Relaxed);
            }
            let outcome = self.write(|| call(shared.as_ptr().cast()));
            let outcome = outcome.ok_or_else(|| self.fault())?;
            if outcome.is_ok() || shared[0][1].load(Relaxed) & VOID == 0 || tries.next().is_none() {
                return Ok(outcome);
            }
        }
    }

    /// Keeps the owner from freeing its GPU memory while the result lives, unless it has gone.
    pub fn hold(&self) -> Option<Hold> {
        self.ledger.marks().opened[self.slot.0].fetch_add(1, Relaxed);
        fence(SeqCst);
        let hold = Hold(self.ledger.clone(), self.slot);
        self.is_live().then_some(hold)
    }
}

/// From [`Loan::hold`].
#[derive(Debug)]
pub struct Hold(Ledger, Slot);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.marks().opened[self.1.0].fetch_sub(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::access::Terms;
    use crate::address::LaneName;
    use crate::rights::Rights;
    use crate::table::{Listing, Site, Table};

    /// The borrower stands for one that is paused after its last check, just before the system call.
    #[test]
    fn a_write_that_has_passed_every_check_is_voided() {
        let name = LaneName {
            namespace: String::new(),
            name: "owner".into(),
            lane: 0,
        };
        let table = Table::create(&name).unwrap();
        let view = Arc::new(TableView::open(table.as_fd(), &name).unwrap());
        let (fd, socket) = (
            create().unwrap(),
            Arc::new(Socket::from(Socket::pair().unwrap().0)),
        );
        let ((lender, _), _) = open(fd.as_fd(), Side::Near, Arc::clone(&socket)).unwrap();
        let (_, (borrower, _)) = open(fd.as_fd(), Side::Far, socket).unwrap();
        let terms = Terms {
            len: 1,
            rights: Rights::ALL,
            has_cpu_atomics: true,
        };
        let (tag, site) = (Tag::of(1), Site::Foreign(0));
        let slot = table.insert(tag, Listing { terms, site }).unwrap();
        let loan = Loan::take(&view, &borrower, slot, tag).unwrap();

        let (source, target) = (AtomicU8::new(0), AtomicU8::new(0));
        let [local, remote] = [&source, &target].map(|byte| libc::iovec {
            iov_base: byte.as_ptr().cast(),
            iov_len: 1,
        });
        let write = |value, meanwhile: &dyn Fn()| {
            source.store(value, SeqCst);
            let outcome = loan.write_vectors(&[remote], |vectors| {
                meanwhile();
                // SAFETY: both vectors name live atomics.
                let moved =
                    unsafe { libc::process_vm_writev(libc::getpid(), &local, 1, vectors, 1, 0) };
                usize::try_from(moved).map_err(|_| io::Error::last_os_error())
            });
            (outcome.map(Result::ok), target.load(SeqCst))
        };
        assert_eq!(write(7, &|| ()), (Ok(Some(1)), 7));
        let deregister = || {
            table.revoke(slot);
            assert!(lender.stop_writing(slot));
        };
        assert_eq!(write(8, &deregister), (Err(Fault::BadKey), 7));
        assert!(!lender.stop_writing(slot));
    }
}
