//! Tests that run on the stand-in, or with `CORELANE_TEST_REAL_GPU=1` on this host's own GPU.

mod atomics;
mod marks;
mod ordering;
mod pages;
mod queues;

use corelane::{Client, Options, Peer, Region, RegionOptions, Stream};
use corelane_engine::Engine;
use corelane_tests::gpus;
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::waiting::PATIENCE;
use tempfile::TempDir;

use crate::application::{self, Tensor};
use crate::{is_real, two_gpus};

/// Runs `body` in a process of its own, with the first GPU's context current.
fn anywhere(body: impl FnOnce()) {
    if gpus::role().is_some() {
        corelane_gpu::enable();
        application::set_device(0);
        return body();
    }
    let (mut command, runtime) = (gpus::this_test("application"), TempDir::new().unwrap());
    command.env("XDG_RUNTIME_DIR", runtime.path());
    if is_real() {
        return gpus::pass(&mut command);
    }
    let (stand_ins, fabric) = (two_gpus(), Fabric::new());
    let host = fabric
        .host([Nic::default(), Nic::default()])
        .sysfs(stand_ins.sysfs());
    gpus::pass(host.apply(stand_ins.apply(&mut command)));
    assert_eq!(
        [stand_ins.violations(), fabric.violations()].concat(),
        [""; 0]
    );
}

/// How bytes get from one GPU region to another.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Ipc,
    StagedByTheEngine,
    StagedOverTcp,
    /// Always the model's, so only on the stand-in.
    Nic,
}

impl Path {
    fn all() -> impl Iterator<Item = Self> {
        let all = [
            Self::Ipc,
            Self::StagedByTheEngine,
            Self::StagedOverTcp,
            Self::Nic,
        ];
        all.into_iter()
            .filter(|&path| path != Self::Nic || !is_real())
    }
}

/// Two clients of this process.
struct Pair {
    to_far: Peer,
    near: Client,
    far: Client,
    _engines: Vec<Engine>,
}

impl Pair {
    fn new(path: Path) -> Self {
        let engine = |transport, nic| {
            let config = format!(
                "network.listen = '127.0.0.1:0'\nselect.transports = '{transport}'\nselect.nics = '{nic}'"
            );
            Engine::embedded(&config.parse().unwrap()).unwrap()
        };
        let engines = match path {
            Path::StagedOverTcp => vec![engine("tcp", "any"), engine("tcp", "any")],
            Path::Nic => vec![engine("rc_mlx5", "mlx5_0"), engine("rc_mlx5", "mlx5_1")],
            _ => vec![engine("shm", "any")],
        };
        let options = Options::new().timeout(PATIENCE).direct(path == Path::Ipc);
        let [near, far]: [Client; 2] =
            [0, engines.len() - 1].map(|index| engines[index].attach(&options).unwrap());
        Self {
            to_far: near.peer(&far.address()).unwrap(),
            near,
            far,
            _engines: engines,
        }
    }
}

/// A tensor and its region.
struct Shared {
    region: Region,
    tensor: Tensor,
}

impl Shared {
    fn new(client: &Client, tensor: Tensor) -> Self {
        Self::after(Stream::Default, client, tensor)
    }

    fn after(stream: Stream, client: &Client, tensor: Tensor) -> Self {
        let (start, options) = (
            tensor.address as *mut u8,
            RegionOptions::new().stream(stream),
        );
        // SAFETY: the region is deregistered before the tensor is freed.
        let region = unsafe { client.register_raw(start, tensor.len, (), &options) }.unwrap();
        Self { region, tensor }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.region.deregister().unwrap();
        }
    }
}

/// Each kind of stream, with the ways to name it.
fn streams() -> [(usize, Stream); 5] {
    use application::{LEGACY, PER_THREAD};
    let own = application::new_stream();
    [
        (LEGACY, Stream::Default),
        (PER_THREAD, Stream::Default),
        (LEGACY, Stream::Cuda(0)),
        (PER_THREAD, Stream::Cuda(PER_THREAD)),
        (own, Stream::Cuda(own)),
    ]
}
