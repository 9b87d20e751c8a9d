//! GPU regions between two processes: each pairing of memories by each way, checked against the
//! bytes that a kernel would see.

use corelane::{
    Client, ErrorKind, Filter, Key, Op, Options, Peer, Piece, Region, RegionOptions, Single,
};
use corelane_engine::Engine;
use corelane_tests::daemon::Site;
use corelane_tests::gpus::{self, Gpu, StandIns, count};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::Process;
use corelane_tests::waiting::PATIENCE;
use serde_json::json;

use crate::application::{self, Tensor};
use crate::copies::{PAGE, scatter, shuffled};
use crate::{on, pattern, two_gpus};

const PAGES: usize = 300;
const LEN: usize = PAGES * PAGE;
/// Where a region starts in its allocation, as with PyTorch's allocator.
const MARGIN: usize = 512;

const KEYS: u64 = 1;
const SHOW: u64 = 2;
const ECHO: u64 = 3;
const END: u64 = 4;
const DATA: u64 = 5;
const WAYS: u64 = 6;

#[derive(Clone, Copy)]
enum Layout {
    OneDaemon { direct: bool },
    Daemons(&'static str),
    Embedded(&'static str),
}

fn config(transport: &str, nic: &str) -> String {
    format!(
        "network.listen = '127.0.0.1:0'\nselect.transports = '{transport}'\nselect.nics = '{nic}'"
    )
}

/// A client with a region of each kind, the first on a GPU.
struct End {
    regions: [Region; 3],
    client: Client,
    engine: Option<Engine>,
    tensor: Tensor,
}

impl End {
    /// `place` is an embedded engine's config or a daemon's socket.
    fn new(layout: Layout, place: &str, gpu: usize) -> Self {
        application::set_device(gpu);
        let options = Options::new()
            .timeout(PATIENCE)
            .direct(!matches!(layout, Layout::OneDaemon { direct: false }));
        let engine = matches!(layout, Layout::Embedded(_))
            .then(|| Engine::embedded(&place.parse().unwrap()).unwrap());
        let client = match &engine {
            Some(engine) => engine.attach::<Single>(&options),
            None => options.socket(place).attach(),
        }
        .unwrap();
        let tensor = Tensor::new(&vec![0; MARGIN + LEN + MARGIN]);
        let regions = [
            register(&client, tensor.address + MARGIN as u64, LEN),
            client.alloc(LEN),
            client.register(vec![0; LEN]),
        ];
        Self {
            regions: regions.map(Result::unwrap),
            client,
            engine,
            tensor,
        }
    }

    fn contents(&self, index: usize) -> Vec<u8> {
        if index > 0 {
            return self.regions[index].bytes().view().to_vec();
        }
        let all = self.tensor.bytes();
        assert_eq!([&all[..MARGIN], &all[MARGIN + LEN..]], [[0; MARGIN]; 2]);
        all[MARGIN..MARGIN + LEN].to_vec()
    }

    /// Checks what `stat` says of the GPU region.
    fn expect_ways(&self, place: &str, gpu: u8, ways: &[&str]) {
        let found = || {
            let stat = self.engine.as_ref().map_or_else(
                || corelane_engine::stat(Some(place.as_ref())).unwrap(),
                Engine::stat,
            );
            let mut clients = stat["clients"].as_array().unwrap().iter();
            clients
                .find(|client| client["name"] == self.client.name())
                .unwrap()["gpu_regions"]
                .clone()
        };
        // The engine has heard every report once it has answered a later request.
        self.client.alloc(1).unwrap();
        assert_eq!(
            found(),
            json!([{"gpu": Gpu::new(gpu).uuid(), "bytes": LEN, "ways": ways}])
        );
    }
}

fn register(client: &Client, address: u64, len: usize) -> corelane::Result<Region> {
    // SAFETY: each test deregisters the region before it frees the memory.
    unsafe { client.register_raw(address as *mut u8, len, (), &RegionOptions::new()) }
}

/// The passive process.
fn serve(layout: Layout, place: &str, address: &str, ways: &[&str]) {
    let far = End::new(layout, place, 1);
    let (client, near) = (&far.client, far.client.peer(address).unwrap());
    for region in &far.regions {
        client.send(&near, KEYS, &region.key().to_bytes()).unwrap();
    }
    loop {
        let request = client.recv(Filter::any()).unwrap();
        match request.tag {
            SHOW => client
                .send(&near, SHOW, &far.contents(request.data[0].into()))
                .unwrap(),
            ECHO => {
                let region = &far.regions[usize::from(request.data[0])];
                let len = client
                    .run(Op::recv(Filter::tag(DATA), region.slice(7, LEN - 7)))
                    .unwrap()
                    .len;
                client
                    .run(Op::send_buffer(&near, DATA, region.slice(7, len)))
                    .unwrap();
            }
            WAYS => {
                far.expect_ways(place, 1, ways);
                client.send(&near, WAYS, b"").unwrap();
            }
            _ => break,
        }
    }
    far.regions[0].deregister().unwrap();
}

/// The active process.
struct Near {
    end: End,
    far: Peer,
    keys: [Key; 3],
}

impl Near {
    fn ask(&self, tag: u64, region: usize) -> Vec<u8> {
        self.end
            .client
            .send(&self.far, tag, &[region as u8])
            .unwrap();
        self.end.client.recv(Filter::tag(tag)).unwrap().data
    }

    fn pages_go_there_and_back(&self, local: usize, remote: usize) {
        let (client, region, key) = (
            &self.end.client,
            &self.end.regions[local],
            &self.keys[remote],
        );
        let (bytes, pieces) = (pattern(3 * local + remote, LEN), shuffled(PAGES));
        region.write(0, &bytes).unwrap();
        client
            .run(Op::write_pages(&self.far, region, key, &pieces))
            .unwrap();
        assert!(
            self.ask(SHOW, remote) == scatter(&bytes, &bytes, &pieces),
            "write {local} to {remote}"
        );
        region.write(0, &vec![0; LEN]).unwrap();
        client
            .run(Op::read_pages(&self.far, region, key, &pieces))
            .unwrap();
        assert!(
            self.end.contents(local) == bytes,
            "read {remote} to {local}"
        );
    }

    fn messages_go_there_and_back(&self, local: usize, remote: usize) {
        let (client, region) = (&self.end.client, &self.end.regions[local]);
        for len in [0, 100, 70_001] {
            let mut bytes = pattern(len + remote, LEN);
            region.write(0, &bytes).unwrap();
            client.send(&self.far, ECHO, &[remote as u8]).unwrap();
            client
                .run(Op::send_buffer(&self.far, DATA, region.slice(3, len)))
                .unwrap();
            client
                .run(Op::recv(Filter::tag(DATA), region.slice(100_000, len)))
                .unwrap();
            bytes.copy_within(3..3 + len, 100_000);
            assert!(
                self.end.contents(local) == bytes,
                "{len} bytes from {local} by {remote}"
            );
        }
    }

    fn vectors_meet_the_gpu_in_fragments(&self) {
        let (client, bytes) = (&self.end.client, pattern(5, 70_001));
        client.send(&self.far, ECHO, &[0]).unwrap();
        client.send(&self.far, DATA, &bytes).unwrap();
        assert!(client.recv(Filter::tag(DATA)).unwrap().data == bytes);
        assert!(self.ask(SHOW, 0)[7..7 + bytes.len()] == bytes);
    }

    fn atomics_reach_the_gpu(&self) {
        let word = || u64::from_ne_bytes(self.ask(SHOW, 0)[16..24].try_into().unwrap());
        let (run, old) = (|op| self.end.client.run(op).unwrap().value, word());
        assert_eq!(
            run(Op::compare_swap(&self.far, &self.keys[0], 16, old, 40)),
            old
        );
        assert_eq!(run(Op::fetch_add(&self.far, &self.keys[0], 16, 2)), 40);
        assert_eq!(word(), 42);
    }
}

fn drive(layout: Layout, places: &[String], ways: &[&str]) {
    let end = End::new(layout, &places[0], 0);
    let role = json!([places[0], places[1], end.client.address()]).to_string();
    let far_process = Process::capturing(&mut gpus::this_test(&role));
    let keys = [(); 3].map(|()| end.client.recv(Filter::tag(KEYS)).unwrap());
    let far = keys[0].peer.clone();
    let near = Near {
        keys: keys.map(|key| Key::from_bytes(&key.data).unwrap()),
        far,
        end,
    };
    if let Layout::Daemons(transport) | Layout::Embedded(transport) = layout {
        assert_eq!(near.far.transport(), Some(transport));
    }

    near.pages_go_there_and_back(0, 0);
    near.end.expect_ways(&places[0], 0, ways);
    near.ask(WAYS, 0);
    for (local, remote) in [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0)] {
        near.pages_go_there_and_back(local, remote);
        near.messages_go_there_and_back(local, remote);
    }
    near.vectors_meet_the_gpu_in_fragments();
    near.atomics_reach_the_gpu();

    // The peer frees its memory now, which the stand-in reports if it is still open here.
    near.end.client.send(&near.far, END, b"").unwrap();
    far_process.finish().success();
    let late = Op::write(
        &near.far,
        &near.end.regions[0],
        &near.keys[0],
        Piece {
            local: 0,
            remote: 0,
            len: 1,
        },
    );
    assert!(near.end.client.run(late).is_err());
    near.end.regions[0].deregister().unwrap();
}

/// Runs both processes, and requires that bytes between their GPUs take `ways` and no other.
fn between(layout: Layout, stand_ins: impl FnOnce() -> StandIns, ways: &[&str]) {
    if let Some(role) = gpus::role() {
        corelane_gpu::enable();
        let role: Vec<String> = serde_json::from_str(&role).unwrap();
        return match role.get(2) {
            Some(address) => serve(layout, &role[1], address, ways),
            None => drive(layout, &role, ways),
        };
    }
    let (stand_ins, fabric) = (stand_ins(), Fabric::new());
    let host = fabric
        .host([Nic::default(), Nic::default()])
        .sysfs(stand_ins.sysfs());
    let start = |config: &str| {
        Site::new()
            .config(config)
            .start_with(|command| host.apply(stand_ins.apply(command)))
    };
    let configs = |transport| ["mlx5_0", "mlx5_1"].map(|nic| config(transport, nic));
    let daemons = match layout {
        Layout::OneDaemon { .. } => vec![start("")],
        Layout::Daemons(transport) => configs(transport)
            .iter()
            .map(|config| start(config))
            .collect(),
        Layout::Embedded(_) => Vec::new(),
    };
    let places = match layout {
        Layout::Embedded(transport) => configs(transport),
        _ => [0, daemons.len() - 1].map(|index| daemons[index].socket().display().to_string()),
    };
    let (site, mut command) = (Site::new(), gpus::this_test(&json!(places).to_string()));
    gpus::pass(host.apply(stand_ins.apply(site.apply(&mut command))));
    assert_eq!(stand_ins.violations(), [""; 0]);
    assert_eq!(fabric.violations(), [""; 0]);
    assert_eq!(
        stand_ins.count("context created"),
        2,
        "only the applications have one"
    );
}

#[test]
fn direct_peers_use_cuda_ipc() {
    between(Layout::OneDaemon { direct: true }, two_gpus, &["cuda_ipc"]);
}

#[test]
fn direct_peers_without_ipc_stage() {
    between(
        Layout::OneDaemon { direct: true },
        || two_gpus().lacking("ipc"),
        &["staged"],
    );
}

#[test]
fn the_path_through_the_engine_stages() {
    between(Layout::OneDaemon { direct: false }, two_gpus, &["staged"]);
}

#[test]
fn tcp_stages() {
    between(Layout::Daemons("tcp"), two_gpus, &["staged"]);
}

#[test]
fn daemons_register_by_dma_buf_with_no_context() {
    between(Layout::Daemons("rc_mlx5"), two_gpus, &["dma_buf"]);
}

#[test]
fn embedded_engines_prefer_dma_buf_too() {
    between(Layout::Embedded("rc_verbs"), two_gpus, &["dma_buf"]);
}

#[test]
fn without_dma_buf_embedded_engines_use_peer_memory() {
    between(
        Layout::Embedded("rc_mlx5"),
        || two_gpus().lacking("dma_buf"),
        &["peer_memory"],
    );
}

#[test]
fn without_dma_buf_daemons_stage() {
    between(
        Layout::Daemons("rc_verbs"),
        || two_gpus().lacking("dma_buf"),
        &["staged"],
    );
}

#[test]
fn without_either_embedded_engines_stage() {
    between(
        Layout::Embedded("rc_mlx5"),
        || two_gpus().lacking("dma_buf").lacking("peer_memory"),
        &["staged"],
    );
}

#[test]
fn a_range_that_leaves_its_allocation_is_refused() {
    on(two_gpus, || {
        application::set_device(1);
        let engine = Engine::embedded(&config("tcp", "any").parse().unwrap()).unwrap();
        let (client, tensor) = (
            engine.attach(&Options::new()).unwrap(),
            Tensor::new(&[7; 64]),
        );
        let error = register(&client, tensor.address + 8, 64).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("past the end"), "{error}");

        let region = register(&client, tensor.address + 8, 56).unwrap();
        assert_eq!(region.gpu(), Some(&*Gpu::new(1).uuid()));
        assert!(region.word(0).is_none());
        assert_eq!(
            region.read(50, &mut [0; 7]).unwrap_err().kind(),
            ErrorKind::OutOfBounds
        );
        region.deregister().unwrap();
        drop((region, tensor));
        application::release_device(1);
        assert_eq!(
            count("context destroyed"),
            1,
            "no region, no hold on the context"
        );
    });
}
