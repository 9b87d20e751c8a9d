//! A signal to a running kernel follows the NIC's writes, also on a GPU that does not order them.

use corelane::{Client, Op, Options, RegionOptions};
use corelane_engine::{Config, Engine};
use corelane_gpu::{Buffer, Context};
use corelane_tests::gpus::calls;

use crate::{on, two_gpus};

/// The flushes and launches that a peer's atomic on GPU memory causes.
fn calls_for_a_signal() -> Vec<String> {
    let engine = Engine::embedded(&Config::default()).unwrap();
    let [near, far]: [Client; 2] = [(); 2].map(|()| engine.attach(&Options::new()).unwrap());
    let context = Context::create(None).unwrap();
    let signal = Buffer::region(&context, &far, 8, &RegionOptions::new()).unwrap();
    let (peer, before) = (near.peer(&far.address()).unwrap(), calls().len());
    near.run(Op::fetch_add(&peer, &signal.key(), 0, 1)).unwrap();
    let mut calls = calls().split_off(before);
    calls.retain(|call| call.contains("Flush") || call.contains("Launch"));
    calls.dedup();
    calls
}

#[test]
fn a_gpu_with_unordered_writes_is_flushed_before_a_signal() {
    on(
        || two_gpus().lacking("ordered_writes"),
        || {
            assert_eq!(
                calls_for_a_signal(),
                ["cuFlushGPUDirectRDMAWrites", "cuLaunchKernel"]
            );
        },
    );
}

#[test]
fn a_gpu_with_ordered_writes_is_not() {
    on(two_gpus, || {
        assert_eq!(calls_for_a_signal(), ["cuLaunchKernel"])
    });
}
