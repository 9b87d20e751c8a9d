//! A GDA queue pair between two modelled NICs, with no engine: what the header does to the rings.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use corelane::Rights;
use corelane_drivers::kernel::{Failure, MAX_PUT, Plan, QueueMemory, Window};
use corelane_drivers::rdma::{
    AddressOptions, Backend, Buffer, Depths, Device, GdaPair, QueuePair, RemoteAccess, Verbs,
    choose_address, choose_path,
};
use corelane_tests::model::{self, Host, Nic};
use corelane_tests::waiting::{PATIENCE, SetOnDrop};

use crate::on_host::{Call, Exercise, call, calls, status};

#[derive(Clone, Copy, PartialEq)]
enum Ringer {
    Kernel,
    Core,
}

#[derive(Clone, Copy)]
#[repr(align(128))]
struct Line(#[expect(dead_code, reason = "only kernels read it")] [u8; 128]);

struct Bare {
    pair: Mutex<GdaPair>,
    responder: Option<<Verbs as Backend>::Pair>,
    memory: Arc<QueueMemory>,
    source: Buffer,
    /// The records, which may only be written, and the signals, which may only be added to.
    targets: Vec<Buffer>,
    state: Vec<Line>,
}

impl Bare {
    fn new(ringer: Ringer, depth: u32, len: usize, timeout: Duration) -> Self {
        let (here, there) = (
            Device::open("mlx5_0").unwrap(),
            Device::open("mlx5_1").unwrap(),
        );
        let ports = [here.port(1).unwrap(), there.port(1).unwrap()];
        let memory = Arc::new(QueueMemory::new(depth).unwrap().0);
        let pair = GdaPair::new(&here, &ports[0], &memory).unwrap();
        let verbs = Verbs::new(&there).unwrap();
        let completions = verbs.completion_queue(16).unwrap();
        let depths = Depths {
            send: 8,
            receive: 8,
        };
        let responder = verbs.queue_pair(&ports[1], &completions, depths).unwrap();

        let options = AddressOptions::default();
        let addresses = ports.map(|port| choose_address(&port, &options).unwrap());
        let ends = [pair.handle(), responder.handle()];
        for (own, other) in [(0, 1), (1, 0)] {
            let path = choose_path(&addresses[own], &addresses[other], &options).unwrap();
            let patience = Duration::from_millis(500);
            ends[own]
                .connect(&ends[other].endpoint(), &path, patience)
                .unwrap();
        }

        let source = Buffer::new(&here, len, RemoteAccess::NONE).unwrap();
        let local = source.registration().local(0, 0);
        let targets = [len, 4096].map(|len| Buffer::new(&there, len, RemoteAccess::ALL).unwrap());
        let window = |address, key, len: usize, rights: Rights| Window {
            address,
            len: len as u64,
            key,
            rights: rights.bits().into(),
        };
        let [records, signals] = [0, 1].map(|at| targets[at].registration().remote(0));
        let plan = Plan {
            memory: memory.bytes().as_ptr() as u64,
            depth,
            gda: Some(pair.rings()),
            register: (ringer == Ringer::Kernel).then(|| pair.register().as_ptr() as u64),
            locals: &[window(local.address, local.key, len, Rights::NONE)],
            remotes: &[
                window(records.address, records.key, len, Rights::WRITE),
                window(signals.address, signals.key, 4096, Rights::ATOMIC),
            ],
            timeout,
            atomics: Default::default(),
        };
        let mut state = vec![Line([0; 128]); plan.state_len().div_ceil(128)];
        let bytes = plan.state(state.as_ptr() as u64);
        // SAFETY: the vector is at least as long.
        unsafe {
            bytes
                .as_ptr()
                .copy_to(state.as_mut_ptr().cast(), bytes.len())
        };
        Self {
            pair: pair.into(),
            responder: Some(responder),
            memory,
            source,
            targets: targets.into(),
            state,
        }
    }

    fn small(timeout: Duration) -> Self {
        Self::new(Ringer::Kernel, 64, 4096, timeout)
    }

    fn handle(&self) -> u64 {
        self.state.as_ptr() as u64
    }

    fn target(&self, index: usize, len: usize) -> Vec<u8> {
        // SAFETY: the tests read a target only when the queue is flushed or has failed.
        unsafe { (*self.targets[index].bytes(0, len)).to_vec() }
    }
}

fn start(buffer: &Buffer) -> usize {
    buffer.bytes(0, 0).addr()
}

fn on_two_nics(test: impl FnOnce(&Host)) {
    model::inside([Nic::default(), Nic::default()], |host| {
        test(host);
        assert_eq!(host.violations(), [""; 0]);
    });
}

fn exercise(host: &Host, ringer: Ringer, depth: u32, job: Exercise) {
    let before = host.nic(0).counters().work_requests;
    let bare = Bare::new(ringer, depth, job.records_len(), PATIENCE);
    let (queue, pair, done) = (bare.handle(), &bare.pair, AtomicBool::new(false));
    let (records, signals) = (start(&bare.targets[0]), start(&bare.targets[1]));
    let source = start(&bare.source);
    let outcomes = thread::scope(|scope| {
        scope.spawn(|| {
            while ringer == Ringer::Core && !done.load(Relaxed) {
                pair.lock().unwrap().relay_doorbell();
                thread::sleep(Duration::from_micros(50));
            }
        });
        let relaying = SetOnDrop(&done);
        let consumers = scope.spawn(|| job.consume(queue, records, signals));
        let produced = job.produce(queue, source);
        drop(relaying);
        (produced, consumers.join().unwrap())
    });
    assert_eq!(outcomes, (status::OK, [status::OK, 0]));
    assert!(bare.target(0, job.records_len()) == job.records());
    assert_eq!(bare.target(1, job.parties() * 8), job.signals());
    assert_eq!(
        host.nic(0).counters().work_requests - before,
        job.requests()
    );
}

#[test]
fn a_kernel_that_rings_the_doorbell_delivers_every_byte_past_the_index_wrap() {
    let job = Exercise {
        rounds: 450,
        ..Exercise::LONG
    };
    assert!(job.requests() > 1 << 16);
    on_two_nics(|host| exercise(host, Ringer::Kernel, 1024, job));
}

#[test]
fn the_shallowest_and_the_deepest_ring_serve_threads_and_warps_with_either_doorbell() {
    on_two_nics(|host| {
        host.nic(1).set_landing_delay(Duration::from_millis(2));
        let crowd = Exercise {
            rounds: 20,
            ..Exercise::LONG
        };
        exercise(host, Ringer::Kernel, 64, crowd);
        exercise(host, Ringer::Kernel, 16_384, Exercise::THREADS);
        exercise(host, Ringer::Core, 64, Exercise::WARPS);
    });
}

const PUT: Call = Call::Put {
    to: (0, 0),
    from: (0, 0),
    len: 64,
};

#[test]
fn lanes_that_post_together_share_one_completion_for_each_queue() {
    on_two_nics(|host| {
        let queues = [Bare::small(PATIENCE), Bare::small(PATIENCE)];
        let add = |lane| Call::Add {
            word: (1, 0),
            addend: 1u64 << lane,
        };
        let list: Vec<_> = (0..32)
            .map(|lane| (queues[lane % 2].handle(), add(lane)))
            .collect();
        assert_eq!(calls(&list), [status::OK; 32]);
        for (bare, sum) in queues.iter().zip([0x5555_5555_u64, 0xaaaa_aaaa]) {
            assert_eq!(call(bare.handle(), Call::Flush), status::OK);
            assert_eq!(bare.target(1, 8), sum.to_ne_bytes());
        }
        assert_eq!(host.nic(0).counters().completions, 2);
    });
}

#[test]
fn a_bad_request_gets_its_status_and_harms_neither_its_warp_nor_the_queue() {
    on_two_nics(|host| {
        let bare = Bare::small(PATIENCE);
        let put = |to, from, len| Call::Put { to, from, len };
        let add = |word| Call::Add { word, addend: 5 };
        let signalled = |len, word| Call::PutSignal {
            to: (0, 0),
            from: (0, 0),
            len,
            word,
        };
        let cases = [
            (put((2, 0), (0, 0), 8), status::NO_SUCH_REGION),
            (put((0, 0), (1, 0), 8), status::NO_SUCH_REGION),
            (put((0, 4090), (0, 0), 7), status::OUT_OF_BOUNDS),
            (put((0, 0), (0, u64::MAX), 2), status::OUT_OF_BOUNDS),
            (put((0, 4095), (0, 4095), 1), status::OK),
            (put((0, 4096), (0, 0), 0), status::OK),
            (put((0, 0), (0, 0), MAX_PUT + 1), status::TOO_LONG),
            (put((1, 0), (0, 0), 8), status::DENIED),
            (add((0, 0)), status::DENIED),
            (add((1, 4)), status::MISALIGNED),
            (add((1, 4096)), status::OUT_OF_BOUNDS),
            (add((1, 0)), status::OK),
            (signalled(8, (1, 4)), status::MISALIGNED),
            (signalled(0, (1, 0)), status::OK),
        ];
        let statuses = calls(&cases.map(|(call, _)| (bare.handle(), call)));
        assert_eq!(statuses, cases.map(|(_, status)| status));
        assert_eq!(call(bare.handle(), Call::Flush), status::OK);
        assert_eq!(bare.target(1, 8), 6u64.to_ne_bytes());
        assert_eq!(host.nic(0).counters().work_requests, 3);

        let zeroed = [Line([0; 128]); 4];
        for handle in [0, zeroed.as_ptr() as u64] {
            assert_eq!(
                calls(&[(handle, PUT), (handle, Call::Flush)]),
                [status::BAD_HANDLE; 2]
            );
        }
    });
}

#[test]
fn an_error_completion_reaches_every_thread_that_waits() {
    on_two_nics(|host| {
        let job = Exercise {
            rounds: 50,
            ..Exercise::LONG
        };
        let bare = Bare::new(Ringer::Kernel, 64, job.records_len(), PATIENCE);
        host.nic(0).fail_request(500, 0x02);
        assert_eq!(
            job.produce(bare.handle(), start(&bare.source)),
            status::TRANSPORT
        );
        let (records, signals) = (start(&bare.targets[0]), start(&bare.targets[1]));
        assert_eq!(
            job.consume(bare.handle(), records, signals),
            [status::TRANSPORT, 0]
        );
        assert_eq!(call(bare.handle(), PUT), status::TRANSPORT);
        assert_eq!(bare.memory.failure(), Some(Failure::Transport));
        assert_eq!(bare.memory.syndrome(), Some(0x02));
    });
}

#[test]
fn a_dead_peer_and_a_withdrawn_region_each_have_their_status() {
    model::inside([Nic::default(), Nic::default()], |_| {
        let (mut dead, mut withdrawn) = (Bare::small(PATIENCE), Bare::small(PATIENCE));
        dead.responder = None;
        withdrawn.targets.clear();
        for (bare, expected) in [(dead, status::PEER_LOST), (withdrawn, status::REVOKED)] {
            assert_eq!(call(bare.handle(), PUT), status::OK);
            assert_eq!(call(bare.handle(), Call::Flush), expected);
        }
    });
}

#[test]
fn no_wait_outlasts_a_silent_nic_a_missing_signal_or_a_closed_queue() {
    on_two_nics(|host| {
        let brief = Duration::from_millis(50);
        let (stalled, closed) = (Bare::small(brief), Bare::small(PATIENCE));
        let signal = start(&closed.targets[1]);
        let wait = |least, timeout| Call::Wait {
            signal,
            least,
            timeout,
        };
        assert_eq!(call(closed.handle(), wait(1, brief)), status::NO_SIGNAL);
        assert_eq!(call(closed.handle(), PUT), status::OK);
        assert_eq!(call(closed.handle(), Call::Flush), status::OK);

        host.nic(0).set_delay(Duration::MAX);
        for _ in 0..2 {
            assert_eq!(calls(&[(stalled.handle(), PUT); 32]), [status::OK; 32]);
        }
        assert_eq!(call(stalled.handle(), PUT), status::TIMED_OUT);
        assert_eq!(stalled.memory.failure(), Some(Failure::TimedOut));

        assert_eq!(call(closed.handle(), PUT), status::OK);
        let waits = [wait(1, PATIENCE), Call::Flush, wait(0, PATIENCE)];
        let waits = waits.map(|wait| (closed.handle(), wait));
        let waiting = thread::spawn(move || calls(&waits));
        closed.memory.fail(Failure::Closed);
        assert_eq!(
            waiting.join().unwrap(),
            [status::CLOSED, status::CLOSED, status::OK]
        );
    });
}
