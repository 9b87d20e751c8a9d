//! Counts a stream's bytes, and shows them on standard error.

#![forbid(unsafe_code)]

use std::time::Instant;

use corelane::Peer;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::output::bytes;

pub(super) struct Progress {
    bar: ProgressBar,
    began: Instant,
}

impl Progress {
    /// The running count appears only on a terminal that the stream itself does not use.
    pub fn new(stream_is_on_terminal: bool) -> Self {
        let bar = match stream_is_on_terminal {
            true => ProgressBar::hidden(),
            false => ProgressBar::no_length(),
        };
        let style = ProgressStyle::with_template("{bytes} in {elapsed}, {bytes_per_sec}");
        Self {
            bar: bar
                .with_style(style.expect("a valid template"))
                .with_finish(ProgressFinish::AndClear),
            began: Instant::now(),
        }
    }

    pub fn add(&self, len: usize) {
        self.bar.inc(len as u64);
    }

    pub fn total(&self) -> u64 {
        self.bar.position()
    }

    pub fn finish(self, verb: &str, peer: &Peer) {
        self.bar.finish_and_clear();
        let (total, seconds) = (self.total(), self.began.elapsed().as_secs_f64());
        tracing::info!(
            bytes = total,
            peer = peer.address(),
            transport = peer.transport(),
            "{verb} {} in {seconds:.2} s, {}/s",
            bytes(total as f64),
            bytes(total as f64 / seconds),
        );
    }
}
