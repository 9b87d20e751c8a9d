//! Vectors that are kept for the next transfer, so that steady work allocates nothing.

#![forbid(unsafe_code)]

/// Holds up to [`Pool::MOST_BYTES`], and frees what does not fit.
#[derive(Default)]
pub(super) struct Pool<T> {
    spare: Vec<Vec<T>>,
    bytes: usize,
}

impl<T> Pool<T> {
    pub const MOST_BYTES: usize = 16 << 20;

    fn cost(vec: &Vec<T>) -> usize {
        size_of::<Vec<T>>() + vec.capacity() * size_of::<T>()
    }

    /// An empty vector.
    #[inline]
    pub fn take(&mut self) -> Vec<T> {
        let vec = self
            .spare
            .pop()
            .inspect(|vec| self.bytes -= Self::cost(vec));
        vec.unwrap_or_default()
    }

    #[inline]
    pub fn give(&mut self, mut vec: Vec<T>) {
        if self.bytes + Self::cost(&vec) <= Self::MOST_BYTES {
            vec.clear();
            self.bytes += Self::cost(&vec);
            self.spare.push(vec);
        }
    }
}
