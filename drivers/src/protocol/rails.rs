//! A path's rails: what is posted on each, which one takes the next slice, and the counts of the
//! marks that prove to the other end that writes have landed.
//!
//! A NIC allows few reads in flight, so a list of short ones is *pulled*: the other end is asked to
//! write it, on a rail that this end names, and to follow it with a mark. Pulls on one rail thus
//! finish in order, and each is known by its mark alone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counters::RailCounters;
use super::frame::{FIRST_COUNT, MAX_RAILS, MAX_RUNS, MarkCount, has_reached, violation};
use super::registration::Registered;
use super::window::Window;
use super::{Ends, LinkError, MAX_MARKS, MAX_PULLS, Mark, Rail, Work};
use crate::transport::{Cursor, Direction, Piece, Token};

/// The window that a rail starts with, in each direction. A rail gets more work only as it
/// finishes some, so each gets it at the pace that it has shown.
const LEAST_WINDOW: u64 = 512 << 10;

/// Some of a path's rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RailSet(pub u128);

impl RailSet {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn insert(&mut self, rail: usize) {
        self.0 |= 1 << rail;
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let rail = (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(rail)
        })
    }
}

impl FromIterator<usize> for RailSet {
    fn from_iter<I: IntoIterator<Item = usize>>(rails: I) -> Self {
        Self(rails.into_iter().fold(0, |bits, rail| bits | 1 << rail))
    }
}

/// A part of a transfer: so many bytes of its pieces, from `start` on.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub token: Token,
    pub start: Cursor,
    pub bytes: u64,
}

/// What some work requests are for.
enum Purpose {
    Copy(Part),
    Atomic(Token),
    Mark(Token),
    /// The other end's pull, and what keeps its memory registered.
    Pull(#[expect(dead_code, reason = "held until the NIC is done")] Arc<Registered>),
}

/// A pull that the other end has asked for, with its runs as this end sees them.
pub(super) struct Owed {
    pub ends: Ends,
    pub runs: [Piece; MAX_RUNS],
    /// The runs that are yet to be posted.
    pub left: std::ops::Range<usize>,
    pub memory: Arc<Registered>,
}

/// Each count follows the one before it.
struct MarkCounts {
    posted: u32,
    finished: u32,
    /// Named in a fence.
    fenced: u32,
    /// Named in a fence that was acknowledged, so the other end has replaced their receives.
    confirmed: u32,
}

struct Track {
    // Declared first, so that the NIC has stopped before any memory is let go.
    rail: Box<dyn Rail>,
    counters: Arc<RailCounters>,
    /// How many requests the rail holds, and for how many more it has room.
    depth: usize,
    room: usize,
    /// Groups of requests, each with their number.
    posted: VecDeque<(usize, Purpose)>,
    /// How many requests of the oldest group have finished.
    finished: usize,
    window: Window,
    unrung: usize,
    unrung_bytes: u64,
    pulls: VecDeque<Part>,
    pull_window: Window,
    owed: VecDeque<Owed>,
    marks: MarkCounts,
    /// The count of marks that covers the latest write.
    covering_mark: u32,
    marks_arrived: u32,
}

impl Track {
    /// The bytes in flight, if one more slice may be pulled, or else posted.
    #[inline]
    fn load(&self, pulls: bool) -> Option<u64> {
        let (window, has_room) = match pulls {
            true => (&self.pull_window, self.pulls.len() < MAX_PULLS as usize),
            false => (&self.window, self.room > 0),
        };
        (has_room && window.has_room()).then(|| window.in_flight())
    }

    fn is_busy(&self) -> bool {
        !(self.posted.is_empty() && self.pulls.is_empty() && self.owed.is_empty())
    }

    /// # Safety
    /// As for [`Rail::post`].
    #[inline]
    unsafe fn post(&mut self, work: Work<'_>, bytes: u64, purpose: Purpose) {
        let requests = match work {
            Work::Copy(_, _, runs) => runs.len(),
            _ => 1,
        };
        self.posted.push_back((requests, purpose));
        self.room -= requests;
        self.unrung += requests;
        self.unrung_bytes += bytes;
        // SAFETY: the caller's promise.
        unsafe { self.rail.post(work) }
    }

    fn ring(&mut self) -> Result<(), LinkError> {
        self.counters.requests.add(self.unrung as u64);
        self.counters.doorbells.add(1);
        (self.unrung, self.unrung_bytes) = (0, 0);
        self.rail.ring()
    }

    /// Each doorbell brings a completion. With one for every quarter of a window, the rest of the
    /// window keeps the link busy while that quarter is replaced.
    #[inline]
    fn ring_if_due(&mut self) -> Result<(), LinkError> {
        match self.unrung_bytes >= self.window.size() / 4 || self.unrung >= self.depth / 4 {
            true => self.ring(),
            false => Ok(()),
        }
    }

    /// Posts what the other end has asked for, until no more than `spare` room is left.
    fn pay(&mut self, spare: usize) -> Result<(), LinkError> {
        while self.room > spare
            && let Some(mut owed) = self.owed.pop_front()
        {
            let count = owed.left.len().min(self.room);
            let runs = &owed.runs[owed.left.start..][..count];
            if count > 0 {
                let bytes = runs.iter().map(|run| run.len).sum();
                self.counters.bytes_written.add(bytes);
                let work = Work::Copy(Direction::Write, owed.ends, runs);
                // SAFETY: there is room, and whoever added the pull vouched for its runs.
                unsafe { self.post(work, bytes, Purpose::Pull(owed.memory.clone())) };
                owed.left.start += count;
            }
            if self.room == 0 {
                self.owed.push_front(owed);
                break;
            }
            // SAFETY: there is room, and a mark touches no memory.
            unsafe { self.post(Work::Mark(Mark::Pull), 0, Purpose::Pull(owed.memory)) };
            self.ring_if_due()?;
        }
        Ok(())
    }

    fn poll(&mut self, finished: &mut Vec<(Token, u64)>) -> Result<bool, LinkError> {
        let progress = self.rail.poll()?;
        self.marks_arrived = self.marks_arrived.wrapping_add(progress.marks);
        self.room += progress.finished as usize;
        self.finished += progress.finished as usize;
        while let Some((requests, purpose)) = self.posted.front()
            && *requests <= self.finished
        {
            self.finished -= requests;
            match *purpose {
                Purpose::Copy(part) => {
                    self.window.finish(part.bytes, Instant::now);
                    finished.push((part.token, 0));
                }
                Purpose::Atomic(token) => finished.push((token, self.rail.fetched())),
                Purpose::Mark(token) => {
                    self.marks.finished = self.marks.finished.wrapping_add(1);
                    finished.push((token, 0));
                }
                Purpose::Pull(_) => {}
            }
            self.posted.pop_front();
        }
        for _ in 0..progress.pulls {
            let part = self.pulls.pop_front();
            let part = part.ok_or_else(|| violation("it wrote a pull that was not asked for"))?;
            self.pull_window.finish(part.bytes, Instant::now);
            finished.push((part.token, 0));
        }
        let has_worked = progress.finished + progress.pulls > 0;
        if has_worked {
            let window = if progress.pulls > 0 {
                &self.pull_window
            } else {
                &self.window
            };
            if let Some(round_trip) = window.round_trip() {
                self.counters
                    .round_trip_ns
                    .set(round_trip.as_nanos() as u64);
                self.counters.window_bytes.set(window.size());
            }
        }
        Ok(has_worked)
    }
}

#[derive(Default)]
pub(super) struct Rails {
    tracks: Vec<Track>,
    /// Whether a fence waits for the other end's marks.
    expects_marks: bool,
    /// The bodies of the fences that are not acknowledged, one after another.
    unconfirmed: Vec<MarkCount>,
}

impl Rails {
    pub fn new(rails: Vec<(Box<dyn Rail>, Arc<RailCounters>)>) -> Self {
        let window = |rail: &dyn Rail| Window::new(LEAST_WINDOW, rail.largest_window(), None);
        let track = |(rail, counters): (Box<dyn Rail>, _)| Track {
            counters,
            depth: rail.room(),
            room: rail.room(),
            posted: VecDeque::new(),
            finished: 0,
            window: window(&*rail),
            unrung: 0,
            unrung_bytes: 0,
            pulls: VecDeque::new(),
            pull_window: window(&*rail),
            owed: VecDeque::new(),
            marks: MarkCounts {
                posted: FIRST_COUNT,
                finished: FIRST_COUNT,
                fenced: FIRST_COUNT,
                confirmed: FIRST_COUNT,
            },
            covering_mark: FIRST_COUNT,
            marks_arrived: FIRST_COUNT,
            rail,
        };
        const { assert!(MAX_RAILS <= u128::BITS as usize) };
        Self {
            tracks: rails.into_iter().map(track).collect(),
            expects_marks: false,
            unconfirmed: Vec::new(),
        }
    }

    pub fn all(&self) -> RailSet {
        RailSet(!u128::MAX.unbounded_shl(self.tracks.len() as u32))
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    /// The parts of copies, and the atomics, that are not known to have finished.
    pub fn unfinished(&self) -> impl Iterator<Item = Part> {
        self.tracks.iter().flat_map(|track| {
            let posted = track
                .posted
                .iter()
                .filter_map(|(_, purpose)| match *purpose {
                    Purpose::Copy(part) => Some(part),
                    Purpose::Atomic(token) => Some(Part {
                        token,
                        start: Cursor::default(),
                        bytes: 0,
                    }),
                    Purpose::Mark(_) | Purpose::Pull(_) => None,
                });
            posted.chain(track.pulls.iter().copied())
        })
    }

    pub fn rail(&self, rail: usize) -> &dyn Rail {
        &*self.tracks[rail].rail
    }

    pub fn need_polling(&self) -> bool {
        self.expects_marks || self.tracks.iter().any(Track::is_busy)
    }

    /// The rail among `allowed` with the least in flight that has room for a pull, or else for a
    /// post, and the most runs that this may have.
    #[inline]
    pub fn least_busy(&self, allowed: RailSet, pulls: bool) -> Option<(usize, usize)> {
        let load = |rail: usize| Some((self.tracks[rail].load(pulls)?, rail));
        let (_, rail) = allowed.iter().filter_map(load).min()?;
        let room = self.tracks[rail].room;
        Some((rail, if pulls { MAX_RUNS } else { room.min(MAX_RUNS) }))
    }

    /// The rails with writes that no fence covers yet.
    pub fn unfenced(&self) -> RailSet {
        let is_covered = |track: &Track| has_reached(track.marks.fenced, track.covering_mark);
        self.all()
            .iter()
            .filter(|&rail| !is_covered(&self.tracks[rail]))
            .collect()
    }

    /// Posts a copy's `part` or an atomic, on a rail that has room for it.
    ///
    /// # Safety
    /// As for [`Rail::post`]; `poll` reports the part's token when it has finished.
    #[inline]
    pub unsafe fn post(&mut self, rail: usize, part: Part, work: Work<'_>) {
        let track = &mut self.tracks[rail];
        let purpose = if let Work::Copy(direction, ..) = work {
            if direction == Direction::Write {
                track.covering_mark = track.marks.posted.wrapping_add(1);
                track.counters.bytes_written.add(part.bytes);
            } else {
                track.counters.bytes_read.add(part.bytes);
            }
            track.window.post(part.bytes, Instant::now);
            Purpose::Copy(part)
        } else {
            Purpose::Atomic(part.token)
        };
        // SAFETY: the caller's promise.
        unsafe { track.post(work, part.bytes, purpose) }
    }

    /// Notes a pull that the other end is being asked for.
    pub fn expect_pull(&mut self, rail: usize, part: Part) {
        let track = &mut self.tracks[rail];
        track.counters.bytes_read.add(part.bytes);
        track.pull_window.post(part.bytes, Instant::now);
        track.pulls.push_back(part);
    }

    /// Adds a pull of the other end's.
    ///
    /// # Safety
    /// Its runs must be fit for [`Rail::post`], and lie in the memory that it holds.
    pub unsafe fn owe(&mut self, rail: usize, owed: Owed) -> Result<(), LinkError> {
        let queue = &mut self.tracks[rail].owed;
        if queue.len() >= MAX_PULLS as usize {
            return Err(violation("it has too many pulls in flight"));
        }
        queue.push_back(owed);
        Ok(())
    }

    /// Posts the other end's pulls. If this end `has_work` of its own, that keeps half of the room.
    pub fn pay(&mut self, has_work: bool) -> Result<(), LinkError> {
        let mut owing = (self.tracks.iter_mut()).filter(|track| !track.owed.is_empty());
        owing.try_for_each(|track| track.pay(if has_work { track.room / 2 } else { 0 }))
    }

    /// Posts a mark, unless the rail is full or the other end may have no receive for it.
    pub fn try_mark(&mut self, rail: usize, token: Token) -> bool {
        let track = &mut self.tracks[rail];
        let marks = &mut track.marks;
        let can = track.room > 0 && marks.posted.wrapping_sub(marks.confirmed) < MAX_MARKS;
        if can {
            marks.posted = marks.posted.wrapping_add(1);
            // SAFETY: a mark touches no memory.
            unsafe { track.post(Work::Mark(Mark::Fence), 0, Purpose::Mark(token)) }
        }
        can
    }

    #[inline]
    pub fn ring_if_due(&mut self, rail: usize) -> Result<(), LinkError> {
        self.tracks[rail].ring_if_due()
    }

    /// Rings each rail with new work.
    pub fn ring(&mut self) -> Result<(), LinkError> {
        let mut unrung = self.tracks.iter_mut().filter(|track| track.unrung > 0);
        unrung.try_for_each(Track::ring)
    }

    /// How many more requests all of the rails have room for.
    pub fn room(&self) -> usize {
        self.tracks.iter().map(|track| track.room).sum()
    }

    /// Adds each finished part's token and fetched value to `finished`. Returns whether anything
    /// has finished.
    pub fn poll(&mut self, finished: &mut Vec<(Token, u64)>) -> Result<bool, LinkError> {
        let awaited = |track: &&mut Track| self.expects_marks || track.is_busy();
        let mut awaited = self.tracks.iter_mut().filter(awaited);
        awaited.try_fold(false, |any, track| Ok(track.poll(finished)? | any))
    }

    /// Asks for a wake-up from each rail that something waits on.
    pub fn arm(&mut self) -> Result<(), LinkError> {
        let awaited = |track: &&mut Track| self.expects_marks || track.is_busy();
        let mut awaited = self.tracks.iter_mut().filter(awaited);
        awaited.try_for_each(|track| track.rail.arm())
    }

    /// As [`Link::check`](super::Link::check), for every rail.
    pub fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        let check = |waits, track: &mut Track| Ok(track.rail.check(period)? | waits);
        self.tracks.iter_mut().try_fold(false, check)
    }

    /// Gives back the memory that only busy rails need.
    pub fn trim(&mut self) {
        for track in &mut self.tracks {
            track.posted.shrink_to_fit();
            track.pulls.shrink_to_fit();
            track.owed.shrink_to_fit();
        }
    }

    /// The body of a fence. It names only marks that have finished here, so that the other end
    /// holds its wire for no longer than they take to pass from its NIC to its memory.
    pub fn fence(&mut self) -> &[MarkCount] {
        let start = self.unconfirmed.len();
        for (rail, Track { marks, .. }) in (0..).zip(&mut self.tracks) {
            if marks.fenced != marks.finished {
                marks.fenced = marks.finished;
                let count = marks.fenced.into();
                self.unconfirmed.push(MarkCount { rail, count });
            }
        }
        &self.unconfirmed[start..]
    }

    /// Notes that the oldest fence was acknowledged, which named so many rails.
    pub fn confirm(&mut self, rails: usize) {
        for MarkCount { rail, count } in self.unconfirmed.drain(..rails) {
            self.tracks[usize::from(rail)].marks.confirmed = count.get();
        }
    }

    /// Whether the marks that the other end's fence names have arrived. Until they have, every rail
    /// is polled.
    pub fn have_arrived(&mut self, marks: &[MarkCount]) -> Result<bool, LinkError> {
        self.expects_marks = false;
        for mark in marks {
            let track = self.tracks.get(usize::from(mark.rail));
            let track = track.ok_or_else(|| violation("a fence names a rail that there is not"))?;
            self.expects_marks |= !has_reached(track.marks_arrived, mark.count.get());
        }
        Ok(!self.expects_marks)
    }
}
