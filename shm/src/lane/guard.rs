//! Exclusive access to a lane's state, for the application's threads and for a *visitor*: the
//! service thread, or a thread that deregisters a region.
//!
//! In `multi` mode there is one lock for all, and a post that finds it held leaves its operation
//! with the holder. In the other modes the application only stores a flag and then looks for a
//! visitor; the visitor does the reverse, and issues the barrier for both.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, compiler_fence, fence};

use crossbeam_queue::ArrayQueue;

use super::pending::Pending;
use super::{Lane, State};
use crate::abi::wake::Barrier;
use crate::{Multi, ThreadMode};

// The bits of `Guarded::attention`.
const VISITED: u8 = 1;
/// `membarrier` is denied, so the application fences for itself.
const MUST_FENCE: u8 = 2;

pub(crate) struct Guarded {
    /// The application's thread that has the state or waits for a visitor to leave, or 0. In `multi`
    /// mode it may be a visitor.
    holder: AtomicUsize,
    /// Whether the application is writing to a ring without the state; not in `multi` mode.
    is_sending: AtomicBool,
    attention: AtomicU8,
    /// The visitor that has the state, or 0; not in `multi` mode.
    visitor: AtomicUsize,
    is_shared: bool,
    /// Whether a thread has had to wait for the lock in `multi` mode.
    is_contended: AtomicBool,
    is_closed: AtomicBool,
    /// Dropped by [`Lane::close`], and never in a forked child, whose rings are its parent's.
    state: UnsafeCell<ManuallyDrop<State>>,
    /// Operations that were posted while another thread had the state, in order.
    left: ArrayQueue<Pending>,
}

// SAFETY: the state is `Send`, as checked below, and one thread at a time reaches it: a visitor, or
// the application through a `Lane`, which is `Sync` only in the mode that takes a real lock.
unsafe impl Sync for Guarded {}
// SAFETY: in this mode the state is reached only under its lock, and the other fields are `Sync`.
unsafe impl Sync for Lane<Multi> {}

const _: fn() = || {
    fn is_send<T: Send>() {}
    is_send::<State>();
};

#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

fn pause(attempt: u32) {
    if attempt < 16 {
        std::hint::spin_loop()
    } else {
        std::thread::yield_now()
    }
}

impl Guarded {
    pub(super) fn new(state: State, is_shared: bool, depth: usize) -> Self {
        let must_fence = Barrier::within_process() == Barrier::Fence;
        Self {
            holder: 0.into(),
            is_sending: false.into(),
            visitor: 0.into(),
            attention: if must_fence { MUST_FENCE } else { 0 }.into(),
            is_shared,
            is_contended: false.into(),
            is_closed: false.into(),
            state: UnsafeCell::new(ManuallyDrop::new(state)),
            left: ArrayQueue::new(if is_shared { depth } else { 1 }),
        }
    }

    /// Follows the store of a flag that keeps visitors out, and waits for one that is in already.
    #[inline(always)]
    fn outwait_visitor(&self) {
        compiler_fence(SeqCst);
        if self.attention.load(Acquire) != 0 {
            self.outwait_visitor_slowly();
        }
    }

    #[cold]
    fn outwait_visitor_slowly(&self) {
        fence(SeqCst);
        let mut attempt = 0u32;
        while self.attention.load(Acquire) & VISITED != 0 {
            pause(attempt);
            attempt = attempt.saturating_add(1);
        }
    }

    #[inline(always)]
    fn try_lock_shared(&self) -> Option<Guard<'_, Multi>> {
        self.holder
            .compare_exchange(0, this_thread(), SeqCst, SeqCst)
            .ok()?;
        let mut guard = Guard(self, PhantomData);
        if !self.left.is_empty() {
            guard.begin_left();
        }
        Some(guard)
    }

    /// Gives `work` the state, unless the application or another visitor has it.
    pub(super) fn visit<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        if self.is_shared {
            let mut guard = self.try_lock_shared()?;
            self.is_contended.store(false, Relaxed);
            return Some(work(&mut guard));
        }
        if self.is_wanted() || self.attention.fetch_or(VISITED, SeqCst) & VISITED != 0 {
            return None;
        }
        Barrier::within_process().against_own_threads();
        let result = (!self.is_wanted()).then(|| {
            // SAFETY: the application held neither flag after the barrier, so it sees `VISITED`
            // before it next touches the state, and waits. A closed lane's flag is held for good.
            let state = unsafe { &mut *self.state.get() };
            self.visitor.store(this_thread(), Relaxed);
            let result = work(state);
            self.visitor.store(0, Relaxed);
            state.rouse_watcher();
            result
        });
        self.attention.fetch_and(!VISITED, Release);
        result
    }

    /// Whether the application has the state, or waits for a visitor to leave it.
    pub(super) fn is_wanted(&self) -> bool {
        match self.is_shared {
            true => self.is_contended.load(Relaxed) || !self.left.is_empty(),
            false => self.holder.load(Acquire) != 0 || self.is_sending.load(Acquire),
        }
    }

    pub(super) fn is_held_by_caller(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    /// Whether the calling thread has the state, as the application or as a visitor.
    pub(super) fn has_caller_inside(&self) -> bool {
        !self.is_closed()
            && (self.is_held_by_caller() || self.visitor.load(Relaxed) == this_thread())
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }
}

pub(super) struct Guard<'a, M: ThreadMode>(&'a Guarded, PhantomData<M>);

/// Keeps visitors away from the outgoing rings while it lives.
pub(super) struct Sending<'a>(Option<(&'a AtomicBool, bool)>);

impl Drop for Sending<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((is_sending, before)) = self.0 {
            is_sending.store(before, Release);
        }
    }
}

impl<M: ThreadMode> Lane<M> {
    /// For a send that does without the state. In `multi` mode the rings need no such care.
    #[inline(always)]
    pub(super) fn begin_sending(&self) -> Sending<'_> {
        if M::SHARED {
            return Sending(None);
        }
        let guarded = &*self.state;
        let before = guarded.is_sending.load(Relaxed);
        guarded.is_sending.store(true, Relaxed);
        guarded.outwait_visitor();
        Sending(Some((&guarded.is_sending, before)))
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, M>> {
        let guarded = &*self.state;
        if M::SHARED {
            std::mem::forget(guarded.try_lock_shared()?);
        } else {
            if guarded.holder.load(Relaxed) != 0 {
                return None;
            }
            guarded.holder.store(this_thread(), Relaxed);
            guarded.outwait_visitor();
        }
        Some(Guard(guarded, PhantomData))
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, M> {
        self.try_lock().unwrap_or_else(|| self.lock_slowly())
    }

    #[cold]
    fn lock_slowly(&self) -> Guard<'_, M> {
        assert!(
            M::SHARED && !self.state.is_held_by_caller(),
            "while a message is read in place, its lane allows only try_send and its variants"
        );
        let mut attempt = 0u32;
        loop {
            if self.state.holder.load(Relaxed) == 0
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
            if attempt % 16 == 1 {
                self.state.is_contended.store(true, Relaxed);
            }
            pause(attempt);
            attempt = attempt.wrapping_add(1);
        }
    }

    /// Leaves an admitted operation for whoever has the state.
    pub(super) fn leave(&self, pending: Pending) {
        let left = self.state.left.push(pending);
        assert!(
            left.is_ok(),
            "the queue has room for every admitted operation"
        );
        // The holder may have gone since; it looks at the queue after letting go.
        drop(self.try_lock());
    }

    /// Drops the state, and keeps the lock for good.
    pub(super) fn close(&mut self) {
        let guard = ManuallyDrop::new(self.lock());
        guard.worker.abandon_offers();
        // SAFETY: this thread has the lock and never lets go, so the state is not used again.
        unsafe { ManuallyDrop::drop(&mut *self.state.state.get()) };
        self.state.is_closed.store(true, Release);
    }
}

impl<M: ThreadMode> Guard<'_, M> {
    #[cold]
    fn begin_left(&mut self) {
        let guarded = self.0;
        while let Some(pending) = guarded.left.pop() {
            self.read_events();
            self.worker.begin_left(pending);
        }
    }
}

impl<M: ThreadMode> Deref for Guard<'_, M> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: there is one guard or visitor at a time: by the lock in `multi` mode, and in the
        // others by the flags, as the lane is not `Sync`.
        unsafe { &*self.0.state.get() }
    }
}

impl<M: ThreadMode> DerefMut for Guard<'_, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.state.get() }
    }
}

impl<M: ThreadMode> Drop for Guard<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        let guarded = self.0;
        self.rouse_watcher();
        if !M::SHARED {
            return guarded.holder.store(0, Release);
        }
        guarded.holder.store(0, SeqCst);
        while !guarded.left.is_empty()
            && guarded
                .holder
                .compare_exchange(0, this_thread(), SeqCst, SeqCst)
                .is_ok()
        {
            self.begin_left();
            self.rouse_watcher();
            guarded.holder.store(0, SeqCst);
        }
    }
}
