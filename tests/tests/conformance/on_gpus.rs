//! The conformance suite with regions on a stand-in GPU, a line for each path.

use corelane_engine::conformance::{RegionKind, Rig};
use corelane_gpu::Context;
use corelane_tests::gpus::{self, Gpu, StandIns};
use corelane_tests::model::{Fabric, Nic};

use crate::engines::{across, embedded};

/// `evidence` is a call that the path cannot do without.
fn with_gpu_regions(evidence: &str, rig: impl FnOnce() -> Rig) {
    if gpus::role().is_some() {
        let kind = RegionKind::gpu(Context::create(None).unwrap());
        return rig().with_region(kind).check("");
    }
    let (stand_ins, fabric, folder) = (
        StandIns::new([Gpu::new(0)]),
        Fabric::new(),
        tempfile::tempdir().unwrap(),
    );
    let mut command = gpus::this_test("application");
    command
        .env_remove("CORELANE_SOCKET")
        .env("XDG_RUNTIME_DIR", folder.path());
    let host = fabric.host([Nic::default()]).sysfs(stand_ins.sysfs());
    gpus::pass(host.apply(stand_ins.apply(&mut command)));
    assert_eq!(stand_ins.violations(), [""; 0]);
    assert_eq!(fabric.violations(), [""; 0]);
    assert_eq!(host.nic(0).counters().error_completions, 0);
    assert!(stand_ins.count(evidence) > 0);
}

#[test]
fn direct() {
    with_gpu_regions("cuEventQuery", || Rig::direct(embedded()));
}

#[test]
fn through_the_engine() {
    with_gpu_regions("cuMemcpyBatchAsync", || Rig::through(embedded()));
}

#[test]
fn tcp() {
    with_gpu_regions("cuMemcpyBatchAsync", || across("tcp"));
}

#[test]
fn rc_mlx5() {
    with_gpu_regions("cuMemGetHandleForAddressRange", || across("rc_mlx5"));
}

#[test]
fn rc_verbs() {
    with_gpu_regions("cuMemGetHandleForAddressRange", || across("rc_verbs"));
}
