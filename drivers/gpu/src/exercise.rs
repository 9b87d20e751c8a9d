//! Launches the kernels of `kernels/exercise.cu`, for the self-test and the benchmark. The driver
//! compiles their PTX, so neither needs a toolkit.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::batch::Stream;
use crate::cuda::{Handle, call};
use crate::{Buffer, Context, Error, Queue};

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
    /// Decides the records' contents.
    pub seed: u64,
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

/// The loaded kernels.
#[derive(Debug)]
pub struct Kernels {
    produce: Handle<CUfunction>,
    consume: Handle<CUfunction>,
    stream: Stream,
    outcome: Buffer,
    module: Module,
}

#[derive(Debug)]
struct Module {
    handle: Handle<CUmodule>,
    context: Arc<Context>,
}

impl Kernels {
    /// Loads both kernels now, since loading one later could wait for the other to end.
    pub fn load(context: &Arc<Context>) -> Result<Self, Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: the text has its terminator; writes one handle.
        unsafe { call!(cuModuleLoadData(&mut handle, PTX.as_ptr().cast())) }?;
        let module = Module {
            handle: Handle(handle),
            context: context.clone(),
        };
        let function = |name: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module is loaded; writes one handle.
            unsafe { call!(cuModuleGetFunction(&mut function, handle, name.as_ptr())) }
                .map(|()| Handle(function))
        };
        Ok(Self {
            produce: function(c"corelane_produce")?,
            consume: function(c"corelane_consume")?,
            stream: Stream::new(context)?,
            outcome: Buffer::new(context, 8)?,
            module,
        })
    }

    /// Fills `records`, puts them, signals them and flushes. `queue` has `records` as its local
    /// region, and the peer's records and signals as its remote ones.
    pub fn produce(
        &mut self,
        job: &Exercise,
        queue: &Queue,
        records: &Buffer,
    ) -> Result<(), String> {
        self.run(self.produce, job, queue, records, 0, Duration::ZERO)
    }

    /// Checks each record when its signal has come. `queue` is one to the producers' client.
    pub fn consume(
        &mut self,
        job: &Exercise,
        queue: &Queue,
        records: &Buffer,
        signals: &Buffer,
        timeout: Duration,
    ) -> Result<(), String> {
        assert!(signals.size() >= job.parties() * 8);
        self.run(
            self.consume,
            job,
            queue,
            records,
            signals.address(),
            timeout,
        )
    }

    fn run(
        &self,
        kernel: Handle<CUfunction>,
        job: &Exercise,
        queue: &Queue,
        records: &Buffer,
        signals: u64,
        timeout: Duration,
    ) -> Result<(), String> {
        assert!(records.size() >= job.records_len() && job.rounds.is_multiple_of(job.signal_every));
        let mut argument = Argument {
            queue: queue.handle().into(),
            records: records.address(),
            signals,
            outcome: self.outcome.address(),
            seed: job.seed,
            timeout_ns: timeout.as_nanos() as u64,
            rounds: job.rounds,
            words: job.words,
            signal_every: job.signal_every,
            per_warp: job.per_warp.into(),
        };
        let mut launch = || {
            self.outcome.write(0, &[0; 8])?;
            let entered = self.module.context.enter()?;
            let (stream, mut parameters) =
                (self.stream.handle.0, [(&raw mut argument).cast::<c_void>()]);
            // SAFETY: the argument is the kernel's, and all that it points at is large enough and
            // borrowed until the stream is drained.
            unsafe {
                call!(cuLaunchKernel(
                    kernel.0,
                    job.warps,
                    1,
                    1,
                    WARP,
                    1,
                    1,
                    0,
                    stream,
                    parameters.as_mut_ptr(),
                    null_mut()
                ))
            }?;
            self.stream.drain(&entered)?;
            let mut outcome = [0; 8];
            self.outcome.read(0, &mut outcome)?;
            Ok::<[u32; 2], Error>(zerocopy::transmute!(outcome))
        };
        match (launch().map_err(|error| error.to_string())?, queue.check()) {
            ([0, 0], _) => Ok(()),
            ([0, wrong], _) => Err(format!(
                "{wrong} words were wrong when their signal had come"
            )),
            (_, Err(failure)) => Err(failure.to_string()),
            ([status, _], Ok(())) => Err(format!(
                "a call in the kernel returned corelane::Status {status}"
            )),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: no kernel of the module is running, and the handle is not used again.
        let _ = unsafe { call!(cuModuleUnload(self.handle.0)) };
    }
}
