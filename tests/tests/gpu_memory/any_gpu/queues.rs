//! Kernel queues on a real GPU. The suite `kernels` has the stand-in's counterpart.

use corelane_gpu::{Context, Exercise, QueueOptions, Trial};
use corelane_tests::skip;
use corelane_tests::waiting::PATIENCE;

use super::{Pair, Path, anywhere};
use crate::is_real;

#[test]
fn kernels_that_fill_the_gpu_still_get_their_data_and_signals() {
    if !is_real() {
        skip!("this takes a real GPU; run make test-gpu")
    }
    anywhere(|| {
        // More blocks than any GPU holds at once.
        let job = Exercise {
            warps: 8192,
            per_warp: true,
            rounds: 1,
            words: 32,
            signal_every: 1,
        };
        for path in [Path::StagedOverTcp, Path::StagedByTheEngine, Path::Ipc] {
            let (Pair { near, far, .. }, context) =
                (&Pair::new(path), Context::borrow(None).unwrap());
            let trial = Trial::new(
                &context,
                job,
                [near, far],
                QueueOptions::new(),
                PATIENCE / 12,
            );
            assert_eq!(trial.unwrap().send_and_check(1, 1), Ok(0), "{path:?}");
        }
    });
}
