//! The GDA probe never leaves a context behind, and makes one only when told that it may.

use std::ptr::NonNull;

use corelane_gpu::{Error, Probed};
use corelane_tests::gpus::{Gpu, count};

use crate::{application, on, two_gpus};

fn probe(gpu: Option<&str>, retain_inactive_ctx: bool) -> Result<Probed, Error> {
    let mut page = memmap2::MmapMut::map_anon(4096).unwrap();
    // SAFETY: the page outlives the call.
    unsafe { corelane_gpu::probe(gpu, retain_inactive_ctx, NonNull::new(page.as_mut_ptr())) }
}

fn contexts_created_and_destroyed() -> (usize, usize) {
    (count("context created"), count("context destroyed"))
}

#[test]
fn with_no_context_the_reason_names_the_option_and_is_not_kept() {
    on(two_gpus, || {
        let reason = probe(None, false).unwrap_err().to_string();
        assert!(reason.contains("gda.retain_inactive_ctx"), "{reason}");
        assert_eq!(count("cuInit"), 0);
        application::init();
        assert_eq!(probe(None, false).unwrap_err().to_string(), reason);
        assert_eq!(count("cuDevicePrimaryCtxRetain"), 0);

        application::set_device(1);
        assert_eq!(
            probe(None, false).unwrap().gpu.to_string(),
            Gpu::new(1).uuid()
        );
        application::release_device(1);
        assert!(probe(None, false).is_err());
    });
}

#[test]
fn with_the_option_it_retains_one_context_and_releases_it() {
    on(two_gpus, || {
        let probed = probe(Some(&Gpu::new(1).uuid()[..8]), true).unwrap();
        assert_eq!(probed.gpu.to_string(), Gpu::new(1).uuid());
        assert!(probed.dma_buf && probed.ordered_writes);
        assert_eq!(probed.gpu_rings_doorbell, Some(Ok(())));
        assert_eq!(count("cuMemHostUnregister"), 1);
        assert_eq!(contexts_created_and_destroyed(), (1, 1));
    });
}

#[test]
fn an_active_context_is_borrowed_and_left_as_it_was() {
    on(two_gpus, || {
        application::set_device(1);
        let current = application::current_context();
        for retain_inactive_ctx in [false, true] {
            assert_eq!(
                probe(None, retain_inactive_ctx).unwrap().gpu.to_string(),
                Gpu::new(1).uuid()
            );
        }
        assert_eq!(application::current_context(), current);
        assert_eq!(contexts_created_and_destroyed(), (1, 0));
        application::release_device(1);
        assert_eq!(contexts_created_and_destroyed(), (1, 1));
    });
}

#[test]
fn another_gpus_context_does_not_stand_in_for_the_named_one() {
    on(two_gpus, || {
        application::set_device(1);
        assert!(matches!(
            probe(Some("0"), false),
            Err(Error::NoContext { .. })
        ));
        for (name, problem) in [("7", "no GPU is named"), ("GPU-a", "more than one GPU")] {
            let reason = probe(Some(name), true).unwrap_err().to_string();
            assert!(reason.contains(problem), "{reason}");
        }
        assert_eq!(contexts_created_and_destroyed(), (1, 0));
    });
}

#[test]
fn it_reports_what_the_gpu_lacks() {
    on(
        || two_gpus().lacking("dma_buf").lacking("io_memory"),
        || {
            let probed = probe(None, true).unwrap();
            assert!(!probed.dma_buf);
            assert!(matches!(probed.gpu_rings_doorbell, Some(Err(_))));
            assert_eq!(contexts_created_and_destroyed(), (1, 1));
        },
    );
}

#[test]
fn without_a_driver_it_says_so() {
    on(
        || two_gpus().without_cuda(),
        || assert_eq!(probe(None, true), Err(Error::NoDriver)),
    );
}
