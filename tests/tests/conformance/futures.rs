//! Async lanes, on each kind of path and with each kind of driver.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use corelane::{
    AsyncLane, Client, ErrorKind, Filter, Idle, Multi, Op, Options, Peer, Piece, Single,
};
use corelane_engine::Engine;
use corelane_tests::alone::alone;
use corelane_tests::model::{self, Nic};
use corelane_tests::waiting::PATIENCE;
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, LocalSet, yield_now};

use crate::engines::{config, embedded, remote};

const LARGE: usize = 200_000;

/// Sleeping at once, so that a lost wake-up is a hang.
fn options() -> Options {
    Options::new().timeout(PATIENCE).idle(Idle::Sleep)
}

fn runtime() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap()
}

fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = seed.to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}

async fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    poll_fn(|context| Poll::Ready(Pin::new(&mut *future).poll(context))).await
}

/// Two lanes, and the second as the first sees it.
struct Pair {
    near: AsyncLane,
    far: AsyncLane,
    to_far: Peer,
}

impl Pair {
    fn new(
        [near, far]: [&Engine; 2],
        start: fn(Client<Multi>) -> corelane::Result<AsyncLane>,
    ) -> Self {
        let [near, far] = [near, far].map(|it| start(it.attach(&options()).unwrap()).unwrap());
        let to_far = near.peer(&far.address()).unwrap();
        Self { near, far, to_far }
    }

    async fn send(&self, tag: u64, data: &[u8]) {
        self.near.send(&self.to_far, tag, data).await.unwrap();
    }

    async fn recv(&self, tag: u64) -> Vec<u8> {
        self.far.recv(Filter::tag(tag)).await.unwrap().data
    }

    /// Returns once the far lane has read all that was sent.
    async fn catch_up(&self) {
        self.send(u64::MAX, b"").await;
        self.recv(u64::MAX).await;
    }
}

async fn every_operation_is_a_future(Pair { near, far, to_far }: &Pair) {
    let [local, remote] = [near, far].map(|it| it.client().alloc(LARGE).unwrap());
    let (key, len) = (remote.key(), LARGE as u64);
    let piece = |local, remote, len| Piece { local, remote, len };
    local.write(0, &bytes(1, LARGE)).unwrap();
    let write = Op::write(to_far, &local, &key, piece(0, 0, len)).notify(5, b"written");
    assert_eq!(near.run(write.context(77)).await.unwrap().context, 77);
    assert_eq!(far.recv(Filter::tag(5)).await.unwrap().data, b"written");
    assert!(remote.bytes().view().to_vec() == bytes(1, LARGE));

    let run = async |op| near.run(op).await.unwrap().value;
    assert_eq!(run(Op::fetch_add(to_far, &key, 0, 4)).await, 1);
    assert_eq!(run(Op::compare_swap(to_far, &key, 0, 5, 9)).await, 5);
    run(Op::read(to_far, &local, &key, piece(8, 0, 8))).await;
    let pages = [piece(8, 64, 8), piece(8, 128, 8)];
    run(Op::write_pages(to_far, &local, &key, &pages)).await;
    run(Op::flush(to_far)).await;
    let pages = [piece(16, 128, 8), piece(24, 64, 8)];
    run(Op::read_pages(to_far, &local, &key, &pages)).await;
    run(Op::nop()).await;
    assert_eq!(local.bytes().view().to_vec()[8..32], bytes(9, 24));

    let outside = near.run(Op::fetch_add(to_far, &key, len, 1)).await;
    assert_eq!(outside.unwrap_err().kind(), ErrorKind::OutOfBounds);
    let soon = Op::recv(Filter::tag(6), Vec::new()).timeout(Duration::from_millis(20));
    assert_eq!(far.run(soon).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

/// More than a lane's depth, and more than may wait for one peer. The replies come in reverse, so every
/// call's receive must be posted at once.
async fn thousands_of_tasks_get_their_own_replies(pair: &Pair) {
    const TASKS: u64 = 2000;
    let call = |tag| {
        let (lane, server) = (pair.near.clone(), pair.to_far.clone());
        async move {
            let request = bytes(tag, if tag % 500 == 0 { LARGE } else { 2048 });
            lane.send(&server, tag, &request).await.unwrap();
            assert!(lane.recv(Filter::tag(tag)).await.unwrap().data == request);
        }
    };
    let (calls, mut requests) = (JoinSet::from_iter((0..TASKS).map(call)), Vec::new());
    for _ in 0..TASKS {
        requests.push(pair.far.recv(Filter::any()).await.unwrap());
    }
    let mut replies = JoinSet::new();
    for it in requests.into_iter().rev() {
        let lane = pair.far.clone();
        replies.spawn(async move { lane.send(&it.peer, it.tag, &it.data).await.unwrap() });
    }
    replies.join_all().await;
    calls.join_all().await;
}

async fn a_receive_that_has_its_message_gives_it_back(pair: &Pair) {
    let region = pair.far.client().alloc(64).unwrap();
    let mut first = pair.far.run(Op::recv(Filter::tag(1), Vec::new()));
    let mut second = pair.far.run(Op::recv(Filter::tag(1), &region));
    assert!(poll_once(&mut first).await.is_pending() && poll_once(&mut second).await.is_pending());
    for text in ["one", "two", "three"] {
        pair.send(1, text.as_bytes()).await;
    }
    pair.catch_up().await;
    drop((first, second));
    region.write(0, b"overwritten").unwrap();
    for text in ["one", "two", "three"] {
        assert_eq!(pair.recv(1).await, text.as_bytes());
    }
}

/// Each message meets several receives that are dropped at various points.
async fn dropped_receives_lose_and_reorder_nothing(pair: &Pair) {
    const MESSAGES: u64 = 60;
    let len = |number| if number % 3 == 0 { 24 } else { LARGE };
    let (lane, peer) = (pair.near.clone(), pair.to_far.clone());
    let sending = tokio::spawn(async move {
        let source = lane.client().alloc(LARGE).unwrap();
        for number in 0..MESSAGES {
            source.write(0, &bytes(number, LARGE)).unwrap();
            let send = Op::send_buffer(&peer, 2, source.slice(0, len(number)));
            lane.run(send).await.unwrap();
        }
    });
    let (region, mut dropped) = (pair.far.client().alloc(LARGE).unwrap(), 0);
    for number in 0..MESSAGES {
        let receive = || pair.far.run(Op::recv(Filter::tag(2), &region));
        let mut early = None;
        for patience in [0, number % 7, number] {
            let mut attempt = receive();
            if let Poll::Ready(done) = poll_once(&mut attempt).await {
                early = Some(done);
                break;
            }
            dropped += 1;
            for _ in 0..patience {
                thread::yield_now();
            }
        }
        let done = match early {
            Some(done) => done,
            None => receive().await,
        };
        let received = &region.bytes().view().to_vec()[..done.unwrap().len];
        assert!(received == bytes(number, len(number)), "message {number}");
    }
    assert!(dropped > 0);
    sending.await.unwrap();
}

async fn a_stopped_send_never_arrives(pair: &Pair) {
    let data = bytes(3, LARGE);
    let [mut dropped, mut cancelled, mut unpolled] =
        [(); 3].map(|()| pair.near.run(Op::send(&pair.to_far, 3, &data)));
    assert!(poll_once(&mut dropped).await.is_pending());
    assert!(poll_once(&mut cancelled).await.is_pending());
    drop(dropped);
    cancelled.cancel();
    unpolled.cancel();
    for stopped in [cancelled, unpolled] {
        assert_eq!(stopped.await.unwrap_err().kind(), ErrorKind::Cancelled);
    }
    pair.send(3, b"later").await;
    pair.catch_up().await;
    assert_eq!(pair.recv(3).await, b"later");
}

fn check(engines: [&Engine; 2], transport: &str) {
    runtime().block_on(async {
        let pair = Pair::new(engines, AsyncLane::on_tokio);
        every_operation_is_a_future(&pair).await;
        thousands_of_tasks_get_their_own_replies(&pair).await;
        a_receive_that_has_its_message_gives_it_back(&pair).await;
        dropped_receives_lose_and_reorder_nothing(&pair).await;
        a_stopped_send_never_arrives(&pair).await;
        assert_eq!(pair.to_far.transport(), Some(transport));

        let Pair { near, far, to_far } = pair;
        let mut waiting = near.run(Op::recv(Filter::any().from(&to_far), Vec::new()));
        assert!(poll_once(&mut waiting).await.is_pending());
        drop(far);
        assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

fn check_across(
    transport: &str,
    start: fn(&corelane_engine::Config) -> Result<Engine, corelane_engine::Error>,
) {
    let [near, far] = [(); 2].map(|()| start(&config(&remote(transport))).unwrap());
    check([&near, &far], transport);
}

#[test]
fn on_shm() {
    alone(|| check([&embedded(); 2], "shm"));
}

#[test]
fn on_tcp() {
    alone(|| check_across("tcp", Engine::embedded));
}

#[test]
fn on_tcp_with_inline_engines() {
    alone(|| check_across("tcp", Engine::inline));
}

#[test]
fn on_rc_mlx5() {
    model::inside([Nic::default()], |host| {
        check_across("rc_mlx5", Engine::embedded);
        assert_eq!(host.violations(), [""; 0]);
    });
}

/// An executor that is no runtime's. It counts its wake-ups.
struct Parker(Thread, AtomicUsize);

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, SeqCst);
        self.0.unpark();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> (T, usize) {
    let parker = Arc::new(Parker(thread::current(), 0.into()));
    let (waker, mut future) = (Waker::from(Arc::clone(&parker)), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return (result, parker.1.load(SeqCst)),
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_lane_with_its_own_thread_needs_no_runtime() {
    alone(|| {
        let engine = embedded();
        let pair = Pair::new([&engine; 2], AsyncLane::new);
        block_on(every_operation_is_a_future(&pair));
        block_on(a_receive_that_has_its_message_gives_it_back(&pair));
        block_on(a_stopped_send_never_arrives(&pair));
    });
}

#[test]
fn neither_a_blocked_send_nor_its_driver_is_polled_in_vain() {
    alone(|| {
        let engine = embedded();
        let deaf = engine.attach::<Single>(&options()).unwrap();
        let (lane, driver) =
            AsyncLane::<Multi>::with_driver(engine.attach(&options()).unwrap()).unwrap();
        let (runtime, polls) = (runtime(), Arc::new(AtomicUsize::new(0)));
        let (_entered, counted) = (runtime.enter(), Arc::clone(&polls));
        let mut driving = Box::pin(driver.run_on_tokio().unwrap());
        runtime.spawn(poll_fn(move |context| {
            counted.fetch_add(1, SeqCst);
            driving.as_mut().poll(context)
        }));
        let (peer, data) = (lane.peer(&deaf.address()).unwrap(), [0; 8192]);
        block_on(lane.run(Op::flush(&peer))).0.unwrap();
        loop {
            let before = polls.load(SeqCst);
            let send = Op::send(&peer, 0, &data).timeout(Duration::from_millis(300));
            if let (Err(error), wake_ups) = block_on(lane.run(send)) {
                assert_eq!((error.kind(), wake_ups), (ErrorKind::TimedOut, 1));
                let polls = polls.load(SeqCst) - before;
                break assert!(polls < 100, "the driver was polled {polls} times");
            }
        }
    });
}

#[test]
fn beyond_the_bound_operations_wait_in_order_and_within_their_deadlines() {
    alone(|| {
        let engine = embedded();
        let pair = Pair::new([&engine; 2], AsyncLane::new);
        let Pair { near, to_far, .. } = &pair;
        block_on(async {
            let mut receives = Vec::new();
            for tag in 0..1 << 16 {
                let mut receive = near.run(Op::recv(Filter::tag(tag), Vec::new()));
                assert!(poll_once(&mut receive).await.is_pending());
                receives.push(receive);
            }
            let send = |text: &'static str| Op::send(to_far, 1, text);
            let [mut first, mut dropped, mut second] =
                ["first", "dropped", "second"].map(|text| near.run(send(text)));
            for send in [&mut first, &mut dropped, &mut second] {
                assert!(poll_once(send).await.is_pending());
            }
            let late = near.run(send("late").timeout(Duration::from_millis(30)));
            let error = late.await.unwrap_err();
            assert!(error.to_string().contains("never posted"), "{error}");
            drop((dropped, receives.pop()));
            assert!(poll_once(&mut second).await.is_pending());
            first.await.unwrap();
            second.await.unwrap();
            assert_eq!(pair.recv(1).await, b"first");
            assert_eq!(pair.recv(1).await, b"second");
        });
    });
}

#[test]
fn a_single_lane_runs_on_a_local_set_and_its_busy_task_yields() {
    alone(|| {
        let engine = embedded();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        LocalSet::new().block_on(&runtime, async {
            let [near, far] = [(); 2].map(|()| {
                let client = engine.attach::<Single>(&options()).unwrap();
                let (lane, driver) = AsyncLane::with_driver(client).unwrap();
                tokio::task::spawn_local(driver.run_on_tokio().unwrap());
                lane
            });
            let peer = near.peer(&far.address()).unwrap();
            near.run(Op::flush(&peer)).await.unwrap();
            yield_now().await;
            let (bystander, mut sent) = (tokio::task::spawn_local(async {}), 0);
            while !bystander.is_finished() {
                near.send(&peer, sent, b"").await.unwrap();
                sent += 1;
            }
            assert!(sent <= 64, "{sent} sends before a yield");
            for tag in 0..sent {
                assert_eq!(far.recv(Filter::any()).await.unwrap().tag, tag);
            }
        });
    });
}

#[test]
fn futures_fail_when_their_runtime_ends_and_the_last_clone_detaches() {
    alone(|| {
        let (engine, runtime) = (embedded(), runtime());
        let attach = || engine.attach(&options().name("service")).unwrap();
        let lane = runtime.block_on(async { AsyncLane::on_tokio(attach()).unwrap() });
        let mut waiting = lane.run(Op::recv(Filter::any(), Vec::new()));
        assert!(block_on(poll_once(&mut waiting)).0.is_pending());
        drop(runtime);
        let error = block_on(waiting).0.unwrap_err();
        assert!(error.to_string().contains("driver has been dropped"));
        drop(lane);
        drop(AsyncLane::new(attach()).unwrap());
        attach();
    });
}
