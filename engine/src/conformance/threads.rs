//! Blocking calls, the thread modes, the idle policies and the descriptor, with an echoing peer on
//! a thread of its own.

#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use corelane::{
    Client, ErrorKind, Filter, Idle, Multi, Op, Options, Peer, Serialized, Single, ThreadMode,
};
use rustix::event::{PollFd, PollFlags, poll};

use super::memory::assert_bytes;
use super::pair::{expect_error, expect_received, until};
use super::{Rig, pattern};

cases![
    blocking_calls_work_in_each_mode,
    each_idle_policy_wakes_for_messages_and_for_room,
    a_serialized_client_moves_between_threads,
    multi_threads_block_on_one_lane,
    multi_posts_keep_their_order_and_complete_once,
    the_descriptor_wakes_an_event_loop,
];

const THREADS: u64 = 3;

/// Runs `body` with a peer that sends every message back.
fn with_echo<M: ThreadMode>(rig: &Rig, options: Options, body: impl FnOnce(&Client<M>, &Peer)) {
    let client = rig.near.attach::<M>(&options).expect("attaching");
    let echo = rig.far.attach::<Serialized>(&options).expect("attaching");
    let peer = client.peer(&echo.address()).expect("an address");
    let back = echo.peer(&client.address()).expect("an address");
    thread::scope(|scope| {
        let echoing = scope.spawn(move || -> corelane::Result<()> {
            loop {
                let message = echo.recv(Filter::any().from(&back))?;
                echo.send(&back, message.tag, &message.data)?;
            }
        });
        body(&client, &peer);
        drop(client);
        let end = echoing.join().unwrap_or_else(|panic| resume_unwind(panic));
        expect_error(end, ErrorKind::PeerLost);
    });
}

/// Runs `body` on several threads at once, and passes on the first panic as it was.
fn on_threads(body: impl Fn(u64) + Sync) {
    thread::scope(|scope| {
        let spawn = |number| {
            scope.spawn({
                let body = &body;
                move || body(number)
            })
        };
        for thread in (0..THREADS).map(spawn).collect::<Vec<_>>() {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    });
}

#[track_caller]
fn ping<M: ThreadMode>(client: &Client<M>, peer: &Peer, tag: u64, len: usize) {
    let bytes = pattern(tag as usize + len, len);
    client.send(peer, tag, bytes).expect("sending");
    let answer = client.recv(Filter::tag(tag)).expect("receiving");
    assert_eq!((&answer.peer, answer.tag), (peer, tag));
    assert_bytes(&answer.data, bytes, "an echo");
}

fn blocking_calls<M: ThreadMode>(client: &Client<M>, peer: &Peer) {
    let nop = client.post(Op::nop()).expect("a post");
    for len in [0, 8, 16 << 10, 300_000] {
        ping(client, peer, 1, len);
        let bytes = pattern(len, len);
        client.send(peer, 2, bytes).expect("sending");
        let read = client.recv_with(Filter::any(), |it| (it.tag, it.data.to_vec()));
        assert!(read == Ok((2, bytes.to_vec())), "recv_with, of {len} bytes");
        client.run(Op::send(peer, 3, bytes)).expect("sending");
        let mut buffer = vec![0; len + 1];
        let received = client
            .recv_into(Filter::any(), &mut buffer)
            .expect("receiving");
        assert_eq!((received.tag, received.len), (3, len));
        assert_bytes(&buffer[..len], bytes, "recv_into");
    }
    let left = client
        .wait(Duration::from_secs(60))
        .map(|completion| completion.id);
    assert_eq!(left, Some(nop), "blocking calls leave other completions");
    assert!(client.poll().is_none());
}

fn blocking_calls_work_in_each_mode(rig: &Rig) {
    with_echo::<Single>(rig, rig.options(), blocking_calls);
    with_echo::<Serialized>(rig, rig.options(), blocking_calls);
    with_echo::<Multi>(rig, rig.options(), blocking_calls);
}

fn each_idle_policy_wakes_for_messages_and_for_room(rig: &Rig) {
    let brief = Idle::Adaptive(Duration::from_micros(5));
    // Spinning threads take whole time slices from each other where CPUs are few.
    for (idle, rounds) in [(Idle::Sleep, 60), (brief, 60), (Idle::Spin, 2)] {
        with_echo::<Single>(rig, rig.options().idle(idle), |client, peer| {
            (0..rounds).for_each(|tag| ping(client, peer, tag, 8));
            let bytes = pattern(1, 12_000);
            (0..rounds).for_each(|tag| client.send(peer, tag, bytes).expect("sending"));
            for tag in 0..rounds {
                assert_eq!(client.recv_with(Filter::any(), |it| it.tag), Ok(tag));
            }
        });
    }
}

fn a_serialized_client_moves_between_threads(rig: &Rig) {
    let [near, far] = [&rig.near, &rig.far].map(|host| {
        host.attach::<Serialized>(&rig.options())
            .expect("attaching")
    });
    let to_far = near.peer(&far.address()).expect("an address");
    let turns = Mutex::new((near, 0));
    on_threads(|_| {
        for _ in 0..20 {
            let mut turn = turns.lock().expect("no other thread failed");
            turn.0.send(&to_far, turn.1, b"turn").expect("sending");
            turn.1 += 1;
        }
    });
    for tag in 0..20 * THREADS {
        assert_eq!(far.recv_with(Filter::any(), |it| it.tag), Ok(tag));
    }
}

fn multi_threads_block_on_one_lane(rig: &Rig) {
    for idle in [Idle::Sleep, Idle::default()] {
        with_echo::<Multi>(rig, rig.options().idle(idle), |client, peer| {
            on_threads(|tag| {
                (0..20).for_each(|round| ping(client, peer, tag, round * 800));
                client.run(Op::nop()).expect("a nop");
            });
        });
    }
}

fn multi_posts_keep_their_order_and_complete_once(rig: &Rig) {
    const EACH: u64 = 200;
    with_echo::<Multi>(rig, rig.options(), |client, peer| {
        // Posts that follow one another keep their order, whichever threads make them.
        let (next, posted) = (Mutex::new(0), Mutex::new(HashSet::new()));
        let completed = Mutex::new(Vec::new());
        let take = || {
            let completion = client.poll()?;
            assert_eq!(completion.result, Ok(()));
            completed
                .lock()
                .expect("no other thread failed")
                .push(completion.id);
            Some(())
        };
        on_threads(|number| {
            for round in 0..EACH {
                let mut next = next.lock().expect("no other thread failed");
                let id = until(rig, "room", || {
                    let id = match round % 3 {
                        0 => client.try_send(peer, *next, b"ordered").ok().map(|()| None),
                        _ => client
                            .post(Op::send(peer, *next, b"ordered"))
                            .ok()
                            .map(Some),
                    };
                    id.or_else(|| take().and(None))
                });
                *next += 1;
                drop(next);
                posted.lock().expect("no other thread failed").extend(id);
                let unordered = 1 << 63 | number << 32 | round;
                until(rig, "room", || {
                    client.try_send(peer, unordered, b"free").ok()
                });
                take();
            }
        });
        let (mut ordered, mut free) = (0, [0; THREADS as usize]);
        for _ in 0..2 * THREADS * EACH {
            let tag = client
                .recv_with(Filter::any(), |it| it.tag)
                .expect("an echo");
            let count = match tag >> 63 {
                0 => &mut ordered,
                _ => &mut free[(tag >> 32) as u8 as usize],
            };
            assert_eq!(tag & 0xffff_ffff, *count, "the order");
            *count += 1;
        }
        while take().is_some() {}
        let mut posted = posted.into_inner().expect("no other thread failed");
        let completed = completed.into_inner().expect("no other thread failed");
        assert!(
            completed.iter().all(|id| posted.remove(id)),
            "one completed twice"
        );
        assert!(posted.is_empty(), "{} never completed", posted.len());
    });
}

fn the_descriptor_wakes_an_event_loop(rig: &Rig) {
    with_echo::<Single>(rig, rig.options(), |client, peer| {
        let is_readable = |timeout: Duration| {
            let timeout = timeout.try_into().expect("a short time");
            poll(&mut [PollFd::new(&**client, PollFlags::IN)], Some(&timeout)) != Ok(0)
        };
        let next = || loop {
            if let Some(completion) = client.poll() {
                return completion;
            }
            if client.arm() {
                assert!(
                    is_readable(rig.patience),
                    "the descriptor never became readable"
                );
            }
        };
        // With no deadline, no timer can stand in for a wake-up that was lost.
        let post = |op: Op| client.post(op.timeout(Duration::MAX)).expect("a post");
        for len in [8, 300_000, 0, 16_000] {
            let receive = post(Op::recv(Filter::any(), Vec::new()));
            post(Op::send(peer, 1, pattern(1, len)));
            let received = [next(), next()].into_iter().find(|it| it.id == receive);
            expect_received(received.expect("the receive"), 1, pattern(1, len));
        }
        let hasty = Op::recv(Filter::any(), Vec::new()).timeout(Duration::from_millis(5));
        client.post(hasty).expect("a post");
        expect_error(next().result, ErrorKind::TimedOut);
        until(rig, "the descriptor to be quiet", || {
            (client.arm() && !is_readable(Duration::ZERO)).then_some(())
        });
    });
}
