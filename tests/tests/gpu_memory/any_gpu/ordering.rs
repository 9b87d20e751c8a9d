//! Operations and registrations follow a stream, on every path.

use std::time::Duration;

use corelane::{Client, ErrorKind, Filter, Op, Part, Piece, Stream};
use corelane_tests::gpus;
use corelane_tests::waiting::PATIENCE;
use rustix::event::{PollFd, PollFlags, poll};

use super::{Pair, Path, Shared, anywhere, streams};
use crate::application::{self, LEGACY, Running, Tensor};
use crate::is_real;

/// Too long for a message that travels in a ring.
const LEN: usize = 64 << 10;
const ALL: Piece = Piece {
    local: 0,
    remote: 0,
    len: LEN as u64,
};

/// Two clients with a tensor of zeros each.
struct Scene {
    here: Shared,
    there: Shared,
    /// For [`Scene::assert_held`].
    spare: [Shared; 2],
    pair: Pair,
}

impl Scene {
    fn new(path: Path) -> Self {
        let pair = Pair::new(path);
        let zeros = |client| Shared::new(client, Tensor::new(&[0; LEN]));
        let this = Self {
            here: zeros(&pair.near),
            there: zeros(&pair.far),
            spare: [zeros(&pair.near), zeros(&pair.far)],
            pair,
        };
        this.assert_held(&this.pair.near);
        this
    }

    /// Requires that later work, which follows no stream, overtakes all that `client` has posted.
    fn assert_held(&self, client: &Client) {
        let (Pair { near, to_far, .. }, [local, remote]) = (&self.pair, &self.spare);
        let key = remote.region.key();
        for _ in 0..3 {
            let read = Op::read(to_far, &local.region, &key, ALL);
            near.run(read.stream(Stream::Unordered)).unwrap();
            assert!(client.poll().is_none(), "it did not wait for the stream");
        }
    }

    /// Posts `op` while a kernel keeps `stream` from setting each byte of `tensor` to `byte`.
    fn post_behind_a_fill(&self, stream: usize, tensor: &Tensor, byte: u8, op: Op<'_>) {
        let running = Running::on(stream);
        tensor.fill(stream, byte);
        self.pair.near.post(op).unwrap();
        self.assert_held(&self.pair.near);
        running.release();
        succeed(&self.pair.near);
        running.finish();
    }
}

fn succeed(client: &Client) {
    client.wait(PATIENCE).unwrap().result.unwrap();
}

/// Calls `body` for each path and stream, with the stream's handle, its name, and a new byte.
fn everywhere(body: impl Fn(&Scene, usize, Stream, u8)) {
    anywhere(|| {
        for path in Path::all() {
            let scene = Scene::new(path);
            for (byte, (handle, stream)) in (1..).zip(streams()) {
                println!("{path:?}, stream {handle} named as {stream:?}");
                body(&scene, handle, stream, byte);
            }
        }
    });
}

#[test]
fn a_write_sends_what_the_stream_computes() {
    everywhere(|scene, handle, stream, byte| {
        let Scene { here, there, .. } = scene;
        let key = there.region.key();
        let write = Op::write(&scene.pair.to_far, &here.region, &key, ALL);
        scene.post_behind_a_fill(handle, &here.tensor, byte, write.stream(stream));
        assert!(there.tensor.bytes() == [byte; LEN]);
    });
}

#[test]
fn a_pending_fill_does_not_wipe_what_is_read() {
    everywhere(|scene, handle, stream, byte| {
        let Scene { here, there, .. } = scene;
        there.region.write(0, &[byte; LEN]).unwrap();
        let key = there.region.key();
        let read = Op::read(&scene.pair.to_far, &here.region, &key, ALL);
        scene.post_behind_a_fill(handle, &here.tensor, 0, read.stream(stream));
        assert!(here.tensor.bytes() == [byte; LEN]);
    });
}

#[test]
fn sends_and_receives_follow_the_stream() {
    everywhere(|scene, handle, stream, byte| {
        let Scene { here, there, .. } = scene;
        let Pair {
            near, far, to_far, ..
        } = &scene.pair;
        far.post(Op::recv(Filter::any(), &there.region)).unwrap();
        let send = Op::send_buffer(to_far, 0, &here.region);
        scene.post_behind_a_fill(handle, &here.tensor, byte, send.stream(stream));
        succeed(far);
        assert!(there.tensor.bytes() == [byte; LEN]);

        let to_near = far.peer(&near.address()).unwrap();
        far.post(Op::send_buffer(&to_near, 0, &there.region))
            .unwrap();
        let receive = Op::recv(Filter::any(), &here.region);
        scene.post_behind_a_fill(handle, &here.tensor, 0, receive.stream(stream));
        succeed(far);
        assert!(here.tensor.bytes() == [byte; LEN]);
    });
}

#[test]
fn peers_wait_for_the_stream_of_a_registration() {
    everywhere(|scene, handle, stream, byte| {
        let Pair {
            near, far, to_far, ..
        } = &scene.pair;
        let (tensor, running) = (Tensor::new(&[0; LEN]), Running::on(handle));
        tensor.fill(handle, byte);
        let late = Shared::after(stream, far, tensor);
        let key = late.region.key();
        let read = Op::read(to_far, &scene.here.region, &key, ALL);
        near.post(read.stream(Stream::Unordered)).unwrap();
        let wait = near.wait(Duration::from_millis(20));
        assert!(wait.is_none(), "it did not wait for the stream");
        running.release();
        succeed(near);
        running.finish();
        assert!(scene.here.tensor.bytes() == [byte; LEN]);
    });
}

#[test]
fn work_behind_an_endless_kernel_times_out_and_names_the_remedy() {
    anywhere(|| {
        let Scene {
            here, there, pair, ..
        } = &Scene::new(Path::Ipc);
        let (key, running) = (there.region.key(), Running::on(LEGACY));
        let write = Op::write(&pair.to_far, &here.region, &key, ALL);
        let outcome = pair.near.run(write.timeout(Duration::from_millis(10)));
        running.finish();
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(!error.outcome_is_unknown());
        assert!(error.to_string().contains("Stream::Unordered"), "{error}");
    });
}

#[test]
fn copies_start_at_once_and_their_end_wakes_a_sleeping_lane() {
    const PAGE: u64 = 64;
    anywhere(|| {
        let Scene {
            here, there, pair, ..
        } = &Scene::new(Path::Ipc);
        let (near, key) = (&pair.near, there.region.key());
        near.run(Op::write(&pair.to_far, &here.region, &key, ALL))
            .unwrap();
        here.region.write(0, &[1; LEN]).unwrap();
        // Enough for the copy kernel, which the stand-in can keep waiting.
        let page = |at| Piece {
            local: 2 * at * PAGE,
            remote: at * PAGE,
            len: PAGE,
        };
        let pages = Vec::from_iter((0..16).map(page));
        if !is_real() {
            application::crowd(true);
        }
        let write = || Op::write_pages(&pair.to_far, &here.region, &key, &pages);
        let mut ids = Vec::from_iter((0..20).map(|_| near.post(write()).unwrap()));
        ids.push(near.post(Op::fetch_add(&pair.to_far, &key, 0, 0)).unwrap());
        if !is_real() {
            assert_eq!(gpus::count("cuLaunchKernel"), 20);

            while !near.arm() {}
            application::crowd(false);
            let mut lane = [PollFd::new(&**near, PollFlags::IN)];
            let patience = (PATIENCE / 2).try_into().unwrap();
            assert_eq!(poll(&mut lane, Some(&patience)), Ok(1));
        }
        let ends = Vec::from_iter(ids.iter().map(|_| near.wait(PATIENCE).unwrap()));
        assert!(ends.iter().all(|it| it.result.is_ok()));
        assert_eq!(Vec::from_iter(ends.iter().map(|it| it.id)), ids);
        assert_eq!(ends[20].value.to_ne_bytes(), [1; 8], "the atomic came last");
    });
}

#[test]
fn an_operation_over_many_regions_queues_all_its_copies_before_it_waits() {
    const LAYERS: usize = 40;
    anywhere(|| {
        let Pair {
            near, far, to_far, ..
        } = &Pair::new(Path::Ipc);
        let layer = |client, byte| Shared::new(client, Tensor::new(&[byte; LEN]));
        let layers = Vec::from_iter((0..LAYERS).map(|at| [layer(near, 0), layer(far, at as u8)]));
        let keys = Vec::from_iter(layers.iter().map(|[_, there]| there.region.key()));
        let page = |at: u64| Piece {
            local: at * 4096,
            remote: (15 - at) * 4096,
            len: 4096,
        };
        let pages = Vec::from_iter((0..16).map(page));
        let parts = layers.iter().zip(&keys);
        let parts =
            Vec::from_iter(parts.map(|([here, _], key)| Part::new(&here.region, key, &pages[..])));
        near.run(Op::read_many(to_far, &parts)).unwrap();
        for (at, [here, _]) in layers.iter().enumerate() {
            assert!(here.tensor.bytes() == [at as u8; LEN]);
        }
        if !is_real() {
            application::crowd(true);
            let before = gpus::calls().len();
            near.post(Op::read_many(to_far, &parts)).unwrap();
            let mut calls = gpus::calls().split_off(before);
            calls.retain(|call| call == "cuLaunchKernel" || call == "cuEventQuery");
            assert_eq!(calls[..LAYERS], ["cuLaunchKernel"; LAYERS]);
            application::crowd(false);
            succeed(near);
        }
    });
}
