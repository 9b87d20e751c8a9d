//! `gda` is decided for each client of a daemon, which itself never has a context.

use corelane::{Client, ErrorKind, Options};
use corelane_gpu::{QueueKind, probe_gda};
use corelane_tests::daemon::Site;
use corelane_tests::gpus::{self, Gpu, StandIns, count};
use corelane_tests::model::{Fabric, Nic};

use crate::{application, two_gpus};

/// Runs `body` with a client, which names the second GPU, of a daemon with `config`.
fn attached(config: &str, stand_ins: impl FnOnce() -> StandIns, body: impl FnOnce(&Client)) {
    if gpus::role().is_some() {
        return body(&Options::new().gpu(Gpu::new(1).uuid()).attach().unwrap());
    }
    let (stand_ins, fabric) = (stand_ins(), Fabric::new());
    let host = fabric.host([Nic::default()]).sysfs(stand_ins.sysfs());
    let daemon = Site::new()
        .config(config)
        .start_with(|command| host.apply(stand_ins.apply(command)));
    gpus::pass(host.apply(stand_ins.apply(daemon.apply(&mut gpus::this_test("application")))));
    assert_eq!(stand_ins.violations(), [""; 0]);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[track_caller]
fn assert_unavailable(client: &Client, reason: &str) {
    let error = probe_gda(client).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn gda_becomes_available_once_the_application_has_a_context() {
    attached("", two_gpus, |client| {
        assert_unavailable(client, "gda.retain_inactive_ctx");
        assert_eq!(count("cuDevicePrimaryCtxRetain"), 0);
        application::set_device(0);
        assert_unavailable(client, "gda.retain_inactive_ctx");
        application::set_device(1);
        let gda = probe_gda(client).unwrap();
        assert_eq!(
            (gda.gpu, gda.kind, gda.dma_buf),
            (Gpu::new(1).uuid(), QueueKind::Gda, true)
        );
        application::release_device(1);
        assert_eq!(
            (count("context created"), count("context destroyed")),
            (2, 1)
        );
    });
}

#[test]
fn the_daemons_option_lets_the_client_retain_one_context_and_release_it() {
    attached(
        "gda.retain_inactive_ctx = true",
        || two_gpus().lacking("io_memory"),
        |client| {
            assert_eq!(probe_gda(client).unwrap().kind, QueueKind::GdaRungByCore);
            assert_eq!(
                (count("context created"), count("context destroyed")),
                (1, 1)
            );
        },
    );
}

#[test]
fn no_context_is_retained_for_a_transport_that_is_not_allowed() {
    attached(
        "gda.retain_inactive_ctx = true\nselect.transports = '^gda'",
        two_gpus,
        |client| {
            assert_unavailable(client, "select.transports");
            assert_eq!(count("cuDevicePrimaryCtxRetain"), 0);
        },
    );
}
