//! Raw ranges of memory. Another process may write a region at any time, so no Rust slice may
//! cover one; bytes move between regions and wires through spans instead.

use crate::transport::{View, ViewMut};

/// An address and a length, laid out as `struct iovec`. It grants no access by itself.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub start: *mut u8,
    /// How many bytes there are.
    pub len: usize,
}

const _: () = assert!(size_of::<Span>() == size_of::<libc::iovec>());

// SAFETY: a span is only a pair of numbers; whoever goes through it vouches for the memory.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// A span over `bytes`, only to be read.
    pub fn of(bytes: &[u8]) -> Span {
        Span {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
        }
    }

    /// A span over `bytes`, to be read or written.
    pub fn of_mut(bytes: &mut [u8]) -> Span {
        Span {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
        }
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they are not all inside this span.
    pub fn part(self, offset: usize, len: usize) -> Span {
        assert!(offset <= self.len && len <= self.len - offset);
        Span {
            start: self.start.wrapping_add(offset),
            len,
        }
    }

    /// Everything after the first `count` bytes.
    pub fn skip(self, count: usize) -> Span {
        self.part(count, self.len - count)
    }
}

impl From<ViewMut<'_>> for Span {
    fn from(bytes: ViewMut<'_>) -> Span {
        Span {
            start: bytes.as_ptr(),
            len: bytes.len(),
        }
    }
}

impl Span {
    /// The bytes, for copying out.
    ///
    /// # Safety
    /// They must stay readable for `'a`.
    pub unsafe fn view<'a>(self) -> View<'a> {
        // SAFETY: the caller's promise.
        unsafe { View::from_raw(self.start, self.len) }
    }

    /// The bytes, for copying in.
    ///
    /// # Safety
    /// They must stay writable for `'a`, with no reference to them in use.
    pub unsafe fn view_mut<'a>(self) -> ViewMut<'a> {
        // SAFETY: the caller's promise.
        unsafe { ViewMut::from_raw(self.start, self.len) }
    }

    /// Adds this span to a list, joined to the last one if they touch. An empty one is left out.
    pub(super) fn append_to(self, spans: &mut Vec<Span>) {
        match spans.last_mut() {
            Some(last) if last.start.wrapping_add(last.len) == self.start => last.len += self.len,
            _ if self.len == 0 => {}
            _ => spans.push(self),
        }
    }
}

/// Walks a list of spans in steps of the caller's choosing.
pub(crate) struct Spans<'a> {
    spans: &'a [Span],
    passed: usize,
}

impl<'a> Spans<'a> {
    pub fn new(spans: &'a [Span]) -> Self {
        Self { spans, passed: 0 }
    }

    /// Whether no byte is left.
    #[inline]
    pub fn is_empty(&mut self) -> bool {
        while (self.spans.first()).is_some_and(|span| span.len == self.passed) {
            (self.spans, self.passed) = (&self.spans[1..], 0);
        }
        self.spans.is_empty()
    }

    /// The next bytes that lie together, at least one and no more than `most`.
    #[inline]
    pub fn next(&mut self, most: usize) -> Option<Span> {
        if most == 0 || self.is_empty() {
            return None;
        }
        let part = self.spans[0].part(self.passed, most.min(self.spans[0].len - self.passed));
        self.passed += part.len;
        Some(part)
    }
}
