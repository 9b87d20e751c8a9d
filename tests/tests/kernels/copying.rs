//! The library's copy kernel, one thread after another.

use crate::on_host::{Grid, launch};

#[repr(C)]
struct Run {
    to: *mut u8,
    from: *const u8,
    len: usize,
}

#[test]
fn the_copy_kernel_moves_exactly_its_run_at_every_alignment() {
    let source: Vec<u8> = (0..5100).map(|at| (at % 251 + 1) as u8).collect();
    for len in [1, 3, 15, 16, 17, 500, 2047, 2048, 5000] {
        for (to, from) in (0..17).flat_map(|to| (0..17).map(move |from| (to, from))) {
            let (mut target, mut expected) = (vec![0; 5100], vec![0; 5100]);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            let run = Run {
                to: target[to..].as_mut_ptr(),
                from: source[from..].as_ptr(),
                len,
            };
            // SAFETY: the argument is the kernel's, and both ranges are ours.
            unsafe { launch("copy", Grid(2, 16), &run) };
            assert!(target == expected, "{len} bytes from {from} to {to}");
        }
    }
}
