//! Builds `on_host.cpp`, and launches its kernels on threads.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, process};

use corelane_tests::waiting::PATIENCE;
use libloading::Library;

/// The numbers of `corelane::Status`.
pub mod status {
    pub const OK: u32 = 0;
    pub const NO_SUCH_REGION: u32 = 1;
    pub const OUT_OF_BOUNDS: u32 = 2;
    pub const DENIED: u32 = 3;
    pub const MISALIGNED: u32 = 4;
    pub const TOO_LONG: u32 = 5;
    pub const NO_SIGNAL: u32 = 6;
    pub const PEER_LOST: u32 = 16;
    pub const REVOKED: u32 = 17;
    pub const TRANSPORT: u32 = 18;
    pub const TIMED_OUT: u32 = 19;
    pub const CLOSED: u32 = 20;
    pub const BAD_HANDLE: u32 = 21;
}

pub fn gpu_file(path: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../drivers/gpu")).join(path)
}

/// Many test processes need the library, so it is kept under a name that its sources decide.
pub fn build() -> PathBuf {
    let main = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernels/on_host.cpp");
    let mut sources = DefaultHasher::new();
    fs::read(main).unwrap().hash(&mut sources);
    for file in [
        "include/corelane.cuh",
        "include/corelane_host.h",
        "examples/moe_dispatch.cu",
        "kernels/exercise.cu",
        "kernels/library.cu",
    ] {
        fs::read(gpu_file(file)).unwrap().hash(&mut sources);
    }
    let name = format!("kernels-{:016x}.so", sources.finish());
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let lock = fs::File::create(library.with_extension("lock")).unwrap();
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    if !library.exists() {
        let partial = library.with_extension(process::id().to_string());
        let output = Command::new("c++")
            .args(["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror"])
            .args(["-shared", "-fPIC", "-pthread", main, "-I"])
            .arg(gpu_file("include"))
            .arg("-o")
            .arg(&partial)
            .env_remove("LD_PRELOAD")
            .output()
            .expect("a C++ compiler");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{errors}");
        fs::rename(partial, &library).unwrap();
    }
    library
}

/// Blocks, each of which is a thread, and the lanes in each.
#[derive(Clone, Copy, Debug)]
pub struct Grid(pub u32, pub u32);

/// Runs a kernel to its end.
///
/// # Safety
/// `argument` must be the kernel's, and what it points at must be as the kernel expects.
pub unsafe fn launch<T>(kernel: &str, Grid(blocks, width): Grid, argument: &T) {
    // SAFETY: the library's initialisers have no preconditions.
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(build()) }.unwrap());
    let name = format!("launch_{kernel}");
    // SAFETY: every launcher has this type; the caller answers for the rest.
    unsafe {
        let launcher = LIBRARY.get::<unsafe extern "C" fn(u32, u32, &T)>(name.as_bytes());
        launcher.unwrap()(blocks, width, argument);
    }
}

/// A region's number and an offset in it.
pub type At = (u64, u64);

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Put {
        to: At,
        from: At,
        len: u64,
    },
    Add {
        word: At,
        addend: u64,
    },
    PutSignal {
        to: At,
        from: At,
        len: u64,
        word: At,
    },
    Flush,
    Wait {
        signal: usize,
        least: u64,
        timeout: Duration,
    },
}

/// Makes each call from one lane of a warp, all at once, and returns their statuses.
pub fn calls(list: &[(u64, Call)]) -> Vec<u32> {
    let statuses: Vec<_> = list.iter().map(|_| AtomicU32::new(u32::MAX)).collect();
    let encode = |(&(queue, call), status): (&(u64, Call), &AtomicU32)| {
        let none = (0, 0);
        let (kind, from, to, len, word, value) = match call {
            Call::Put { to, from, len } => (0, from, to, len, none, 0),
            Call::Add { word, addend } => (1, none, none, 0, word, addend),
            Call::PutSignal {
                to,
                from,
                len,
                word,
            } => (2, from, to, len, word, 1),
            Call::Flush => (3, none, none, 0, none, 0),
            Call::Wait { least, .. } => (4, none, none, 0, none, least),
        };
        let (signal, timeout) = match call {
            Call::Wait {
                signal, timeout, ..
            } => (signal as u64, timeout.as_nanos() as u64),
            _ => none,
        };
        let status = status.as_ptr() as u64;
        [
            queue, kind, from.0, from.1, to.0, to.1, len, word.0, word.1, value, signal, timeout,
            status,
        ]
    };
    let encoded: Vec<_> = list.iter().zip(&statuses).map(encode).collect();
    // SAFETY: there is a call for each lane, and the tests pass live queues and signals.
    unsafe { launch("calls", Grid(1, list.len() as u32), &encoded.as_ptr()) };
    statuses.iter().map(|status| status.load(Relaxed)).collect()
}

pub fn call(queue: u64, call: Call) -> u32 {
    calls(&[(queue, call)])[0]
}

/// One run of `exercise.cu`.
#[derive(Clone, Copy, Debug)]
pub struct Exercise {
    pub grid: Grid,
    pub rounds: u32,
    pub words: u32,
    pub signal_every: u32,
    pub per_warp: bool,
}

const SEED: u64 = 77;

impl Exercise {
    /// 128 producers in four warps make 230,400 requests, so every 16-bit index wraps three times.
    pub const LONG: Self = Self {
        grid: Grid(4, 32),
        rounds: 1500,
        words: 5,
        signal_every: 5,
        per_warp: false,
    };
    /// Producers that are each a thread of their own, and so race for every slot.
    pub const THREADS: Self = Self {
        grid: Grid(6, 1),
        rounds: 3000,
        words: 1,
        signal_every: 1,
        per_warp: false,
    };
    pub const WARPS: Self = Self {
        grid: Grid(3, 32),
        rounds: 120,
        words: 1100,
        signal_every: 2,
        per_warp: true,
    };

    pub fn parties(&self) -> usize {
        (self.grid.0 * if self.per_warp { 1 } else { self.grid.1 }) as usize
    }

    pub fn requests(&self) -> u64 {
        self.parties() as u64 * u64::from(self.rounds + self.rounds / self.signal_every)
    }

    pub fn records_len(&self) -> usize {
        self.parties() * (self.rounds * self.words * 8) as usize
    }

    /// What the records hold afterwards.
    pub fn records(&self) -> Vec<u8> {
        (0..self.records_len() as u64 / 8)
            .flat_map(|word| {
                (SEED + word)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    .to_ne_bytes()
            })
            .collect()
    }

    /// What the signals hold afterwards.
    pub fn signals(&self) -> Vec<u8> {
        u64::from(self.rounds).to_ne_bytes().repeat(self.parties())
    }

    /// Fills and sends the records at `records`. Returns the first status that was not ok.
    pub fn produce(&self, queue: u64, records: usize) -> u32 {
        self.run("corelane_produce", queue, records, 0)[0]
    }

    /// Returns the first status that was not ok, and how many words were wrong when signalled.
    pub fn consume(&self, queue: u64, records: usize, signals: usize) -> [u32; 2] {
        self.run("corelane_consume", queue, records, signals)
    }

    fn run(&self, kernel: &str, queue: u64, records: usize, signals: usize) -> [u32; 2] {
        #[repr(C)]
        struct Argument([u64; 6], [u32; 4]);
        let outcome = [const { AtomicU32::new(0) }; 2];
        let (out, timeout) = (outcome.as_ptr() as u64, PATIENCE.as_nanos() as u64);
        let argument = Argument(
            [queue, records as u64, signals as u64, out, SEED, timeout],
            [
                self.rounds,
                self.words,
                self.signal_every,
                self.per_warp.into(),
            ],
        );
        // SAFETY: the tests pass live queues, and memory of the lengths that this type gives.
        unsafe { launch(kernel, self.grid, &argument) };
        outcome.map(AtomicU32::into_inner)
    }
}
