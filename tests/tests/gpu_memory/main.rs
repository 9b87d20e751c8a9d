//! GPU memory and the GDA probe, on the stand-in for libcuda.

mod any_gpu;
mod application;
mod copies;
mod flushing;
mod probe;
mod programs;
mod regions;
mod verdict;

use corelane_tests::gpus::{self, Gpu, StandIns};

/// Whether [`any_gpu`] is to use this host's own GPU.
fn is_real() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    is_set("CORELANE_TEST_REAL_GPU") && !is_set("STAND_IN_GPUS")
}

fn two_gpus() -> StandIns {
    StandIns::new([Gpu::new(0), Gpu::new(1)])
}

/// Runs `body` in a process with these GPUs and with GPU support, and holds it to CUDA's rules.
fn on(stand_ins: impl FnOnce() -> StandIns, body: impl FnOnce()) {
    if gpus::role().is_some() {
        corelane_gpu::enable();
        return body();
    }
    let stand_ins = stand_ins();
    gpus::pass(stand_ins.apply(&mut gpus::this_test("application")));
    assert_eq!(stand_ins.violations(), [""; 0]);
}

/// Bytes that differ with each position and each seed.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (seed * 131 + at * 7 + (at >> 8) + (at >> 16)) as u8)
        .collect()
}
