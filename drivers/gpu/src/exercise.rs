//! Runs the kernels of `kernels/exercise.cu` between two clients, for the self-test and the
//! benchmark. The driver compiles their PTX, so neither needs a toolkit.

use std::sync::Arc;
use std::time::Duration;

use corelane::{Client, ErrorKind, Region, RegionOptions, Rights, ThreadMode};

use crate::batch::Stream;
use crate::context::Entered;
use crate::module::{Kernel, ptx};
use crate::{Buffer, Context, Error, Queue, QueueOptions};

const WARP: u32 = 32;

/// One run. Every thread, or every warp, is a party with `rounds` records of `words` 64-bit words.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Exercise {
    pub warps: u32,
    pub per_warp: bool,
    pub rounds: u32,
    pub words: u32,
    /// Records between two signals; it divides `rounds`.
    pub signal_every: u32,
}

impl Exercise {
    /// How many producers there are, each with a signal word.
    pub fn parties(&self) -> usize {
        (self.warps * if self.per_warp { 1 } else { WARP }) as usize
    }

    /// How many puts are made.
    pub fn puts(&self) -> u64 {
        self.parties() as u64 * u64::from(self.rounds)
    }

    /// The bytes of all the records.
    pub fn records_len(&self) -> usize {
        self.puts() as usize * self.words as usize * 8
    }
}

#[repr(C)]
struct Argument {
    queue: u64,
    records: u64,
    signals: u64,
    outcome: u64,
    seed: u64,
    timeout_ns: u64,
    rounds: u32,
    words: u32,
    signal_every: u32,
    per_warp: u32,
}

/// A kernel with its client's queue and records.
struct Side {
    kernel: Kernel,
    stream: Stream,
    queue: Queue,
    records: Region,
}

/// An exercise that is ready to run on one GPU, from one client's regions to another's.
pub struct Trial {
    job: Exercise,
    timeout: Duration,
    producer: Side,
    consumer: Side,
    signals: Region,
    outcome: Buffer,
    context: Arc<Context>,
}

fn failed(error: impl std::fmt::Display) -> corelane::Error {
    corelane::Error::new(ErrorKind::System, error.to_string())
}

fn address(region: &Region) -> u64 {
    region
        .device()
        .expect("the region is a GPU's")
        .facts()
        .address
}

impl Trial {
    /// Allocates the regions, and opens a queue each way with `options`.
    ///
    /// # Panics
    /// If `signal_every` does not divide `rounds`.
    pub fn new<M: ThreadMode>(
        context: &Arc<Context>,
        job: Exercise,
        [near, far]: [&Client<M>; 2],
        options: QueueOptions,
        timeout: Duration,
    ) -> corelane::Result<Self> {
        assert!(job.rounds.is_multiple_of(job.signal_every));
        let region = |client, len, rights| {
            Buffer::region(context, client, len, &RegionOptions::new().rights(rights))
        };
        let source = region(near, job.records_len(), Rights::NONE)?;
        let records = region(far, job.records_len(), Rights::WRITE)?;
        let signals = region(far, job.parties() * 8, Rights::ATOMIC)?;
        let options = options
            .gpu(context.uuid().to_string())
            .timeout(timeout)
            .sole_adder(true);
        let forth = options
            .clone()
            .local(&source)
            .remote(records.key())
            .remote(signals.key());
        let names = [c"corelane_produce", c"corelane_consume"];
        let [produce, consume] = Kernel::load(context, ptx!("exercise"), names).map_err(failed)?;
        Ok(Self {
            job,
            timeout,
            producer: Side {
                kernel: produce,
                stream: Stream::new(context).map_err(failed)?,
                queue: forth.open(near, &near.peer(&far.address())?)?,
                records: source,
            },
            consumer: Side {
                kernel: consume,
                stream: Stream::new(context).map_err(failed)?,
                queue: options.open(far, &far.peer(&near.address())?)?,
                records,
            },
            signals,
            outcome: Buffer::new(context, 8).map_err(failed)?,
            context: context.clone(),
        })
    }

    /// The queue that the records travel by.
    pub fn queue(&self) -> &Queue {
        &self.producer.queue
    }

    /// Fills the records as `seed` decides, puts them, signals them and flushes.
    pub fn send(&mut self, seed: u64) -> corelane::Result<()> {
        self.run(&[(&self.producer, seed)]).map(drop)
    }

    /// As [`Trial::send`], while a second kernel checks each record as soon as it is signalled.
    /// Returns how many words were not those of the `expected` seed.
    pub fn send_and_check(&mut self, seed: u64, expected: u64) -> corelane::Result<u32> {
        self.signals.write(0, &vec![0; self.signals.len()])?;
        // In this order, both end even on a GPU that runs one at a time.
        self.run(&[(&self.producer, seed), (&self.consumer, expected)])
    }

    fn run(&self, sides: &[(&Side, u64)]) -> corelane::Result<u32> {
        self.outcome.write(0, &[0; 8]).map_err(failed)?;
        let entered = self.context.enter().map_err(failed)?;
        let launched = sides
            .iter()
            .try_for_each(|&(side, seed)| self.launch(&entered, side, seed));
        let ended = sides.iter().map(|(side, _)| side.stream.drain(&entered));
        ended.fold(launched, Result::and).map_err(failed)?;
        let mut outcome = [0; 8];
        self.outcome.read(0, &mut outcome).map_err(failed)?;
        let outcome: [u32; 2] = zerocopy::transmute!(outcome);
        match outcome {
            [0, wrong] => Ok(wrong),
            [status, _] => {
                sides.iter().try_for_each(|(side, _)| side.queue.check())?;
                Err(failed(format!(
                    "a call in the kernel returned corelane::Status {status}"
                )))
            }
        }
    }

    /// The caller drains the side's stream.
    fn launch(&self, entered: &Entered<'_>, side: &Side, seed: u64) -> Result<(), Error> {
        let Exercise {
            warps,
            per_warp,
            rounds,
            words,
            signal_every,
        } = self.job;
        let argument = Argument {
            queue: side.queue.handle().into(),
            records: address(&side.records),
            signals: address(&self.signals),
            outcome: self.outcome.address(),
            seed,
            timeout_ns: self.timeout.as_nanos() as u64,
            rounds,
            words,
            signal_every,
            per_warp: per_warp.into(),
        };
        // SAFETY: the argument is the kernel's, and the regions were made to the job's measure.
        unsafe {
            side.kernel
                .launch(entered, &side.stream, [warps, 1], WARP, &argument)
        }
    }
}
