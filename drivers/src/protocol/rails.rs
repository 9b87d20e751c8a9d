//! A path's rails: what is posted on each, which one takes the next slice, and the counts of the
//! marks that prove to the other end that writes have landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::counters::RailCounters;
use super::frame::{FIRST_COUNT, MAX_RAILS, Marks, has_reached};
use super::{LinkError, MAX_MARKS, Rail, Work};
use crate::transport::{Piece, Token};

/// The bytes that may be unfinished on one rail. A rail gets more only as it finishes these, so
/// each gets work at the pace that it has shown.
const WINDOW: usize = 512 << 10;

/// Some of a path's rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RailSet(pub u8);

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

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_RAILS).filter(move |rail| self.0 & 1 << rail != 0)
    }
}

impl FromIterator<usize> for RailSet {
    fn from_iter<I: IntoIterator<Item = usize>>(rails: I) -> Self {
        Self(rails.into_iter().fold(0, |bits, rail| bits | 1 << rail))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Copy,
    Fetch,
    Mark,
}

struct Posted {
    token: Token,
    /// The part of its transfer that it moves.
    run: Piece,
    effect: Effect,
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
    rail: Box<dyn Rail>,
    counters: Arc<RailCounters>,
    posted: VecDeque<Posted>,
    unfinished_bytes: usize,
    unrung: usize,
    marks: MarkCounts,
    /// The count of marks that covers the latest write.
    covering_mark: u32,
    marks_arrived: u32,
}

impl Track {
    fn has_room(&self) -> bool {
        self.unfinished_bytes < WINDOW && self.rail.room() > 0
    }
}

#[derive(Default)]
pub(super) struct Rails {
    tracks: Vec<Track>,
    /// Whether a fence waits for the other end's marks.
    expects_marks: bool,
}

impl Rails {
    pub fn new(rails: Vec<(Box<dyn Rail>, Arc<RailCounters>)>) -> Self {
        let track = |(rail, counters)| Track {
            rail,
            counters,
            posted: VecDeque::new(),
            unfinished_bytes: 0,
            unrung: 0,
            marks: MarkCounts {
                posted: FIRST_COUNT,
                finished: FIRST_COUNT,
                fenced: FIRST_COUNT,
                confirmed: FIRST_COUNT,
            },
            covering_mark: FIRST_COUNT,
            marks_arrived: FIRST_COUNT,
        };
        Self {
            tracks: rails.into_iter().map(track).collect(),
            expects_marks: false,
        }
    }

    pub fn all(&self) -> RailSet {
        (0..self.tracks.len()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    /// The copies and atomics that are not known to have finished.
    pub fn unfinished(&self) -> impl Iterator<Item = (Token, Piece)> {
        let posted = self.tracks.iter().flat_map(|track| &track.posted);
        posted
            .filter(|posted| posted.effect != Effect::Mark)
            .map(|posted| (posted.token, posted.run))
    }

    pub fn rail(&self, rail: usize) -> &dyn Rail {
        &*self.tracks[rail].rail
    }

    pub fn need_polling(&self) -> bool {
        self.expects_marks || self.tracks.iter().any(|track| !track.posted.is_empty())
    }

    pub fn has_room(&self) -> bool {
        self.tracks.iter().any(Track::has_room)
    }

    /// The rail among `allowed` with the least unfinished work, if any can take more.
    pub fn least_busy(&self, allowed: RailSet) -> Option<usize> {
        allowed
            .iter()
            .filter(|&rail| self.tracks[rail].has_room())
            .min_by_key(|&rail| self.tracks[rail].unfinished_bytes)
    }

    /// The rails with writes that no fence covers yet.
    pub fn unfenced(&self) -> RailSet {
        let is_covered = |track: &Track| has_reached(track.marks.fenced, track.covering_mark);
        self.all()
            .iter()
            .filter(|&rail| !is_covered(&self.tracks[rail]))
            .collect()
    }

    /// Posts on a rail that has room.
    ///
    /// # Safety
    /// As for [`Rail::post`]; `poll` reports `token` when the request has finished.
    #[inline]
    pub unsafe fn post(&mut self, rail: usize, token: Token, run: Piece, work: Work) {
        let track = &mut self.tracks[rail];
        let effect = match work {
            Work::Write(stretch) => {
                track.covering_mark = track.marks.posted.wrapping_add(1);
                track.counters.bytes_written.add(stretch.local.len as u64);
                Effect::Copy
            }
            Work::Read(stretch) => {
                track.counters.bytes_read.add(stretch.local.len as u64);
                Effect::Copy
            }
            Work::FetchAdd { .. } | Work::CompareSwap { .. } => Effect::Fetch,
            Work::Mark => {
                track.marks.posted = track.marks.posted.wrapping_add(1);
                Effect::Mark
            }
        };
        track.posted.push_back(Posted { token, run, effect });
        track.unfinished_bytes += run.len as usize;
        track.unrung += 1;
        // SAFETY: the caller's promise.
        unsafe { track.rail.post(work) }
    }

    /// Posts a mark, unless the rail is full or the other end may have no receive for it.
    pub fn try_mark(&mut self, rail: usize, token: Token) -> bool {
        let Track {
            rail: queue, marks, ..
        } = &self.tracks[rail];
        let can = queue.room() > 0 && marks.posted.wrapping_sub(marks.confirmed) < MAX_MARKS;
        if can {
            // SAFETY: a mark touches no memory.
            unsafe { self.post(rail, token, Piece::default(), Work::Mark) }
        }
        can
    }

    /// Rings each rail with new work. Returns whether there was any.
    pub fn ring(&mut self) -> Result<bool, LinkError> {
        let mut rang = false;
        for track in &mut self.tracks {
            if track.unrung > 0 {
                track
                    .counters
                    .requests
                    .add(std::mem::take(&mut track.unrung) as u64);
                track.counters.doorbells.add(1);
                track.rail.ring()?;
                rang = true;
            }
        }
        Ok(rang)
    }

    /// Adds each finished request's token and fetched value to `finished`.
    pub fn poll(&mut self, finished: &mut Vec<(Token, u64)>) -> Result<(), LinkError> {
        for track in &mut self.tracks {
            if track.posted.is_empty() && !self.expects_marks {
                continue;
            }
            let progress = track.rail.poll()?;
            track.marks_arrived = track.marks_arrived.wrapping_add(progress.marks);
            for posted in track.posted.drain(..progress.finished as usize) {
                track.unfinished_bytes -= posted.run.len as usize;
                let is_mark = posted.effect == Effect::Mark;
                track.marks.finished = track.marks.finished.wrapping_add(is_mark.into());
                let value = if posted.effect == Effect::Fetch {
                    track.rail.fetched()
                } else {
                    0
                };
                finished.push((posted.token, value));
            }
        }
        Ok(())
    }

    /// Asks for a wake-up from each rail that something waits on.
    pub fn arm(&mut self) -> Result<(), LinkError> {
        let awaited = |track: &&mut Track| self.expects_marks || !track.posted.is_empty();
        self.tracks
            .iter_mut()
            .filter(awaited)
            .try_for_each(|track| track.rail.arm())
    }

    /// As [`Link::check`](super::Link::check), for every rail.
    pub fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        let check = |waits, track: &mut Track| Ok(track.rail.check(period)? | waits);
        self.tracks.iter_mut().try_fold(false, check)
    }

    /// The body of a fence. It names only marks that have finished here, so that the other end
    /// holds its wire for no longer than they take to pass from its NIC to its memory.
    pub fn fence(&mut self) -> Marks {
        let mut marks = Marks::default();
        for (track, count) in self.tracks.iter_mut().zip(&mut marks) {
            track.marks.fenced = track.marks.finished;
            count.set(track.marks.fenced);
        }
        marks
    }

    /// Notes that the fence with these marks was acknowledged.
    pub fn confirm(&mut self, marks: &Marks) {
        for (track, count) in self.tracks.iter_mut().zip(marks) {
            track.marks.confirmed = count.get();
        }
    }

    /// Whether the marks that the other end's fence names have arrived. Until they have, every rail
    /// is polled.
    pub fn have_arrived(&mut self, marks: &Marks) -> bool {
        let arrived = |(track, count): (&Track, &zerocopy::little_endian::U32)| {
            has_reached(track.marks_arrived, count.get())
        };
        self.expects_marks = !self.tracks.iter().zip(marks).all(arrived);
        !self.expects_marks
    }
}
