//! Runs the kernels of `kernels/exercise.cu` between two clients, for the self-test and the
//! benchmark. The driver compiles their PTX, so neither needs a toolkit.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use corelane::{Client, ErrorKind, Region, RegionOptions, Rights, ThreadMode};
use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::batch::Stream;
use crate::cuda::{Handle, call};
use crate::{Buffer, Context, Error, Queue, QueueOptions};

const PTX: &str = concat!(include_str!("../kernels/exercise.ptx"), "\0");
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

struct Module {
    handle: Handle<CUmodule>,
    context: Arc<Context>,
}

impl Module {
    fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: the text has its terminator; writes one handle.
        unsafe { call!(cuModuleLoadData(&mut handle, PTX.as_ptr().cast())) }?;
        Ok(Self {
            handle: Handle(handle),
            context: context.clone(),
        })
    }

    /// This also loads the kernel's code, which at its launch could wait for a running kernel.
    fn kernel(&self, name: &CStr) -> Result<Kernel, Error> {
        let (_entered, mut function) = (self.context.enter()?, null_mut());
        // SAFETY: the module is loaded; writes one handle.
        unsafe {
            call!(cuModuleGetFunction(
                &mut function,
                self.handle.0,
                name.as_ptr()
            ))
        }?;
        Ok(Kernel {
            function: Handle(function),
            stream: Stream::new(&self.context)?,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: no kernel of the module is running, and the handle is not used again.
        let _ = unsafe { call!(cuModuleUnload(self.handle.0)) };
    }
}

struct Kernel {
    function: Handle<CUfunction>,
    stream: Stream,
}

/// A kernel with its client's queue and records.
struct Side {
    kernel: Kernel,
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
    module: Module,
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
        let module = Module::load(context).map_err(failed)?;
        Ok(Self {
            job,
            timeout,
            producer: Side {
                kernel: module.kernel(c"corelane_produce").map_err(failed)?,
                queue: forth.open(near, &near.peer(&far.address())?)?,
                records: source,
            },
            consumer: Side {
                kernel: module.kernel(c"corelane_consume").map_err(failed)?,
                queue: options.open(far, &far.peer(&near.address())?)?,
                records,
            },
            signals,
            outcome: Buffer::new(context, 8).map_err(failed)?,
            module,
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
        let entered = self.module.context.enter().map_err(failed)?;
        let launched = sides
            .iter()
            .try_for_each(|&(side, seed)| self.launch(side, seed));
        let ended = sides
            .iter()
            .map(|(side, _)| side.kernel.stream.drain(&entered));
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

    /// The caller has entered the context, and drains the side's stream.
    fn launch(&self, side: &Side, seed: u64) -> Result<(), Error> {
        let Exercise {
            warps,
            per_warp,
            rounds,
            words,
            signal_every,
        } = self.job;
        let mut argument = Argument {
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
        let (function, stream) = (side.kernel.function.0, side.kernel.stream.handle.0);
        let mut parameters = [(&raw mut argument).cast::<c_void>()];
        let parameters = parameters.as_mut_ptr();
        // SAFETY: the argument is the kernel's, and the regions were made to the job's measure.
        unsafe {
            call!(cuLaunchKernel(
                function,
                warps,
                1,
                1,
                WARP,
                1,
                1,
                0,
                stream,
                parameters,
                null_mut()
            ))
        }
    }
}
