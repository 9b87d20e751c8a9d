//! Turns a wire's stream into frames, and reads the data that follows a frame straight into its
//! destination. Frames pass through a buffer that all of a core's wires share, so an idle wire
//! holds at most one unfinished frame.

use std::mem;

use super::frame::{self, Header, MAX_FRAME};
use super::{LinkError, Span, Wire};

/// How much one call reads when frames are expected.
const LONG_LOOK: usize = 128 << 10;
/// How much one call reads when a frame and then large data are expected, since what is read with
/// the frame has to be copied.
const SHORT_LOOK: usize = 4 << 10;
/// Copying less data than this is cheaper than another system call.
const LARGE_DATA: usize = 32 << 10;
/// A turn moves on to other work after reading this much.
const TURN_BYTES: usize = 512 << 10;

/// The length of the shared buffer.
pub(super) const SCRATCH_BYTES: usize = MAX_FRAME + LONG_LOOK;

/// What comes after a frame.
pub(super) enum Next<L> {
    Frame,
    /// The frame cannot be taken yet. It is offered again, and nothing overtakes it.
    Hold,
    /// So many bytes of data, and what to do once they have landed.
    Data(usize, L),
}

/// Takes an inbox's frames.
///
/// # Safety
/// When `frame` returns [`Next::Data`], it has left `into` empty, to discard the data, or filled it
/// with non-empty spans of exactly that length. They stay writable until the landing has been
/// handed back or the inbox has been dropped.
pub(super) unsafe trait Reader {
    type Landing;

    fn frame(
        &mut self,
        header: &Header,
        body: &[u8],
        into: &mut Vec<Span>,
    ) -> Result<Next<Self::Landing>, LinkError>;

    fn landed(&mut self, landing: Self::Landing);
}

/// What one round of reading did.
#[derive(Clone, Copy, Default)]
pub(super) struct Received {
    pub bytes: usize,
    /// Whether the inbox must be read again, although the wire may give no wake-up.
    pub unfinished: bool,
}

pub(super) struct Inbox<L> {
    /// Bytes that have been read and not yet taken.
    carried: Vec<u8>,
    held: bool,
    landing: Option<L>,
    /// The bytes of the current data that have yet to arrive; they go to `into[filled..]`.
    missing: usize,
    into: Vec<Span>,
    filled: usize,
    look: usize,
}

impl<L> Inbox<L> {
    pub fn new() -> Self {
        Self {
            carried: Vec::new(),
            held: false,
            landing: None,
            missing: 0,
            into: Vec::new(),
            filled: 0,
            look: LONG_LOOK,
        }
    }

    /// Offers the frame that is held, if any, again. Returns whether it was taken.
    pub fn retry(&mut self, reader: &mut impl Reader<Landing = L>) -> Result<bool, LinkError> {
        if !mem::take(&mut self.held) {
            return Ok(false);
        }
        let mut carried = mem::take(&mut self.carried);
        let taken = self.parse(&carried, reader)?;
        carried.drain(..taken);
        self.carried = carried;
        Ok(taken > 0)
    }

    pub fn receive(
        &mut self,
        wire: &mut dyn Wire,
        scratch: &mut [u8],
        reader: &mut impl Reader<Landing = L>,
    ) -> Result<Received, LinkError> {
        let mut bytes = 0;
        while !self.held && bytes < TURN_BYTES {
            let carried = self.carried.len();
            let direct = if self.into.is_empty() {
                0
            } else {
                self.missing
            };
            let look = self.look;
            self.into
                .push(Span::of_mut(&mut scratch[carried..carried + look]));
            // SAFETY: the last span is borrowed above, and the reader vouches for the others.
            let got = unsafe { wire.receive(&self.into[self.filled..]) };
            self.into.pop();
            let got = got?;
            if got > 0 {
                self.advance(got.min(direct), None, reader);
                scratch[..carried].copy_from_slice(&self.carried);
                let arrived = &scratch[..carried + got.saturating_sub(direct)];
                let taken = self.parse(arrived, reader)?;
                self.carried.clear();
                self.carried.extend_from_slice(&arrived[taken..]);
                bytes += got;
            }
            if got < direct + look {
                return Ok(Received {
                    bytes,
                    unfinished: self.held,
                });
            }
        }
        Ok(Received {
            bytes,
            unfinished: true,
        })
    }

    /// Takes whole frames and any data from `bytes`, and returns how many bytes that was.
    fn parse(
        &mut self,
        bytes: &[u8],
        reader: &mut impl Reader<Landing = L>,
    ) -> Result<usize, LinkError> {
        let mut rest = bytes;
        loop {
            if self.landing.is_some() {
                let (data, after) = rest.split_at(self.missing.min(rest.len()));
                self.advance(data.len(), Some(data), reader);
                rest = after;
            }
            let Some((header, body)) = frame::split(rest)? else {
                break;
            };
            match reader.frame(header, body, &mut self.into)? {
                Next::Frame => {}
                Next::Hold => {
                    self.held = true;
                    break;
                }
                Next::Data(len, landing) => {
                    let direct = len >= LARGE_DATA && !self.into.is_empty();
                    self.look = if direct { SHORT_LOOK } else { LONG_LOOK };
                    self.missing = len;
                    self.landing = Some(landing);
                }
            }
            rest = &rest[size_of::<Header>() + body.len()..];
        }
        Ok(bytes.len() - rest.len())
    }

    /// Counts `len` bytes of data as landed, after copying them if they came with a frame.
    fn advance(&mut self, len: usize, data: Option<&[u8]>, reader: &mut impl Reader<Landing = L>) {
        let mut done = 0;
        while let Some(span) = self.into.get_mut(self.filled).filter(|_| done < len) {
            let step = span.len.min(len - done);
            if let Some(data) = data {
                // SAFETY: the reader vouches for the span, and its landing is still here.
                unsafe { span.view_mut() }.write(0, &data[done..done + step]);
            }
            *span = span.skip(step);
            self.filled += usize::from(span.len == 0);
            done += step;
        }
        self.missing -= len;
        if let Some(landing) = self.landing.take_if(|_| self.missing == 0) {
            self.into.clear();
            self.filled = 0;
            reader.landed(landing);
        }
    }

    /// Has the rest of the data thrown away, if its landing `is_unwanted`. Returns that landing.
    pub fn discard(&mut self, is_unwanted: impl Fn(&L) -> bool, instead: L) -> Option<L> {
        let landing = self.landing.take_if(|landing| is_unwanted(landing))?;
        self.into.clear();
        (self.landing, self.filled, self.look) = (Some(instead), 0, LONG_LOOK);
        Some(landing)
    }

    /// The landing whose data was cut short.
    pub fn into_landing(self) -> Option<L> {
        self.landing
    }

    pub fn trim(&mut self) {
        self.carried.shrink_to_fit();
    }
}
