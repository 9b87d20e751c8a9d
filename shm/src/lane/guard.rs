//! Exclusive access to a lane's state: a plain flag where threads take turns, and a lock in `multi`
//! mode. A post that finds the lock held leaves its operation with the holder and returns.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_queue::ArrayQueue;

use super::pending::Pending;
use super::{Lane, State};
use crate::{Multi, ThreadMode};

pub(super) struct Guarded {
    /// Who has the state, or 0.
    holder: AtomicUsize,
    state: UnsafeCell<ManuallyDrop<State>>,
    is_leaked: bool,
    /// Operations that were posted while another thread had the state, in order.
    left: ArrayQueue<Pending>,
}

// SAFETY: the state is `Send`, as checked below, and in this mode is only reached under its lock.
// The other fields are `Sync`.
unsafe impl Sync for Lane<Multi> {}

const _: fn() = || {
    fn is_send<T: Send>() {}
    is_send::<State>();
};

impl Guarded {
    pub fn new(state: State, most_left: usize) -> Self {
        Self {
            holder: AtomicUsize::new(0),
            state: UnsafeCell::new(ManuallyDrop::new(state)),
            is_leaked: false,
            left: ArrayQueue::new(most_left),
        }
    }

    /// For a forked child, where the state may be in mid-change and its rings are the parent's.
    pub fn leak(&mut self) {
        self.is_leaked = true;
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if !self.is_leaked {
            // SAFETY: the state is dropped here only, and not used afterwards.
            unsafe { ManuallyDrop::drop(self.state.get_mut()) }
        }
    }
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

pub(super) struct Guard<'a, M: ThreadMode>(&'a Lane<M>);

impl<M: ThreadMode> Lane<M> {
    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, M>> {
        let holder = &self.state.holder;
        if !M::SHARED {
            if holder.load(Relaxed) != 0 {
                return None;
            }
            holder.store(1, Relaxed);
            return Some(Guard(self));
        }
        holder
            .compare_exchange(0, this_thread(), SeqCst, SeqCst)
            .ok()?;
        let mut guard = Guard(self);
        if !self.state.left.is_empty() {
            guard.begin_left();
        }
        Some(guard)
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, M> {
        self.try_lock().unwrap_or_else(|| self.lock_slowly())
    }

    #[cold]
    fn lock_slowly(&self) -> Guard<'_, M> {
        let holder = &self.state.holder;
        assert!(
            M::SHARED && holder.load(Relaxed) != this_thread(),
            "while a message is read in place, its lane allows only try_send and its variants"
        );
        for attempt in 0u32.. {
            if holder.load(Relaxed) == 0
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
            if attempt < 16 {
                std::hint::spin_loop()
            } else {
                std::thread::yield_now()
            }
        }
        self.lock_slowly()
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
}

impl<M: ThreadMode> Guard<'_, M> {
    #[cold]
    fn begin_left(&mut self) {
        let lane = self.0;
        while let Some(pending) = lane.state.left.pop() {
            self.worker.begin(pending);
        }
    }
}

impl<M: ThreadMode> Deref for Guard<'_, M> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: there is one guard at a time: by the lock in `multi` mode, and in the others by
        // the flag, as the lane is not `Sync`.
        unsafe { &*self.0.state.state.get() }
    }
}

impl<M: ThreadMode> DerefMut for Guard<'_, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.state.state.get() }
    }
}

impl<M: ThreadMode> Drop for Guard<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        let lane = self.0;
        let guarded = &lane.state;
        self.rouse_watcher();
        if !M::SHARED {
            return guarded.holder.store(0, Relaxed);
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
