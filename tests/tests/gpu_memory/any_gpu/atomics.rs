//! Peers' atomics beside running kernels.

use corelane::Op;

use super::{Pair, Path, Shared, anywhere};
use crate::application::{self, Running, Tensor};

#[test]
fn a_kernels_updates_survive_a_peers_atomics() {
    anywhere(|| {
        for path in Path::all() {
            let pair = Pair::new(path);
            let counter = Shared::new(&pair.far, Tensor::new(&[0; 8]));
            let key = counter.region.key();
            let running = Running::counting(application::new_stream(), counter.tensor.address);
            for round in 0..100 {
                let old = pair.near.run(Op::fetch_add(&pair.to_far, &key, 0, 1 << 40));
                assert_eq!(old.unwrap().value >> 40, round);
            }
            let total = (100 << 40) + running.finish();
            assert!(total > 100 << 40, "the kernel ran");
            assert_eq!(counter.tensor.bytes(), total.to_ne_bytes(), "{path:?}");
            let swap = |expected| Op::compare_swap(&pair.to_far, &key, 0, expected, 7);
            let olds = [0, total, 0].map(|it| pair.near.run(swap(it)).unwrap().value);
            assert_eq!(olds, [total, total, 7]);
        }
    });
}
