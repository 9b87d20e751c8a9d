//! Nothing grows: each operation is repeated with nothing beside it, and leaves no memory, descriptor
//! or mapping behind.
//!
//! The daemons and their clients share the test's process, whose allocator knows to the byte what is
//! in use. So a few hundred operations show a leak of one word each.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, fs, thread};

use corelane::{Client, ErrorKind, Filter, Idle, Multi, Op, Options, Part, Peer, Piece, Region};
use corelane_engine::{Config, Engine};
use corelane_tests::allocations::{Counting, bytes_in_use};
use corelane_tests::alone::alone;
use corelane_tests::waiting::{PATIENCE, SetOnDrop, eventually};

/// Above what travels whole in one record.
const LARGE: usize = 20_000;
const WORD: Piece = Piece {
    local: 0,
    remote: 0,
    len: 8,
};
/// An active owner receives the first tag. Nobody receives the others.
const WANTED: u64 = 1;
const STRAY: u64 = 2;
const UNSENT: u64 = 3;

/// The most bytes that an operation may seem to leave.
const NOISE: usize = 4;
/// Pools that fill and tables that double have stopped long before a round is so many times the first.
const MOST_DOUBLINGS: u32 = 6;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes in use, once the other threads have stopped changing that.
fn heap_in_use() -> usize {
    let mut last = 0;
    eventually("the heap to settle", || {
        let now = bytes_in_use();
        (std::mem::replace(&mut last, now) == now).then_some(now)
    })
}

/// Descriptors, and mappings of shared memory.
fn handles() -> [usize; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [
        fs::read_dir("/proc/self/fd").unwrap().count(),
        maps.matches("memfd:").count(),
    ]
}

/// Each round is as long as all before it, so that a vector which keeps growing doubles in every one.
fn assert_steady(what: &str, first_round: usize, work: &dyn Fn()) {
    (0..first_round).for_each(|_| work());
    let mut growth = Vec::with_capacity(MOST_DOUBLINGS as usize);
    for count in (0..MOST_DOUBLINGS).map(|doublings| first_round << doublings) {
        let (heap, [fds, maps]) = (heap_in_use(), handles());
        (0..count).for_each(|_| work());
        // The first use of a second buffer or socket may have come only now.
        let spare = if growth.is_empty() { count / 2 } else { 2 };
        eventually(&format!("the descriptors and mappings of {what}"), || {
            (handles()[0] <= fds + spare && handles()[1] <= maps + spare).then_some(())
        });
        growth.push(heap_in_use().saturating_sub(heap) / count);
        if growth.last() <= Some(&NOISE) {
            return;
        }
    }
    panic!("{what} left so many bytes each, round by round: {growth:?}");
}

struct Pair {
    options: Options,
    me: Client,
    owner: Client<Multi>,
    peer: Peer,
    local: Region,
    /// A shared and a foreign one.
    remote: [Region; 2],
}

impl Pair {
    fn new([near, far]: [&Engine; 2], is_direct: bool) -> Self {
        let options = |engine: &Engine| {
            let options = Options::new().socket(engine.socket().unwrap());
            (options.direct(is_direct).timeout(PATIENCE)).idle(Idle::Sleep)
        };
        let me: Client = options(near).attach().unwrap();
        let owner: Client<Multi> = options(far).attach().unwrap();
        Self {
            options: options(near),
            peer: me.peer(&owner.address()).unwrap(),
            local: me.alloc(LARGE).unwrap(),
            remote: [owner.alloc(LARGE), owner.register(vec![0; LARGE])].map(Result::unwrap),
            me,
            owner,
        }
    }

    fn soak(&self, is_active: bool, has_strays: bool) {
        let Self {
            me,
            owner,
            peer,
            local,
            ..
        } = self;
        let check = |what: &str, first_round, work: &dyn Fn()| {
            if has_strays {
                me.send(peer, STRAY, b"never answered").unwrap();
            }
            let what = format!("{what} (active owner: {is_active}, strays: {has_strays})");
            assert_steady(&what, first_round, work);
        };
        let run = |op| drop(me.run(op).unwrap());
        let pages = [0, 1, 2, 3].map(|page| Piece {
            local: page * 4096,
            remote: (3 - page) * 4096,
            len: 4096,
        });
        let keys = self.remote.each_ref().map(Region::key);
        for (key, kind) in keys.iter().zip(["shared", "foreign"]) {
            let check = |what, work: &dyn Fn()| check(&format!("{what}, {kind}"), 100, work);
            check("reads", &|| run(Op::read(peer, local, key, WORD)));
            check("writes", &|| run(Op::write(peer, local, key, WORD)));
            check("page reads", &|| {
                run(Op::read_pages(peer, local, key, &pages))
            });
            check("page writes", &|| {
                run(Op::write_pages(peer, local, key, &pages))
            });
            check("atomics", &|| {
                run(Op::fetch_add(peer, key, 0, 1));
                run(Op::compare_swap(peer, key, 0, 1, 2));
            });
        }
        let parts = keys.each_ref().map(|key| Part::new(local, key, &pages[..]));
        check("reads of many regions", 100, &|| {
            run(Op::read_many(peer, &parts))
        });
        check("flushes", 100, &|| run(Op::flush(peer)));
        check("nops", 100, &|| run(Op::nop()));
        let dead = owner.alloc(8).unwrap();
        dead.deregister().unwrap();
        check("reads with a dead key", 100, &|| {
            let error = me.run(Op::read(peer, local, &dead.key(), WORD));
            assert_eq!(error.unwrap_err().kind(), ErrorKind::BadKey);
        });
        let cancel = |op| {
            me.cancel(me.post(op).unwrap());
            let error = me.wait(PATIENCE).unwrap().result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Cancelled);
        };
        check("cancelled receives", 100, &|| {
            cancel(Op::recv(Filter::tag(UNSENT), local))
        });
        check("withdrawn sends", 100, &|| {
            cancel(Op::send_buffer(peer, STRAY, local))
        });
        check("regions that come and go", 10, &|| {
            for region in [owner.alloc(8), owner.register(vec![0; 8])].map(Result::unwrap) {
                me.run(Op::read(peer, local, &region.key(), WORD)).unwrap();
                region.deregister().unwrap();
            }
        });
        check("readers that come and go", 10, &|| {
            let reader: Client = self.options.attach().unwrap();
            let peer = reader.peer(&owner.address()).unwrap();
            let local = reader.alloc(8).unwrap();
            for key in &keys {
                reader.run(Op::read(&peer, &local, key, WORD)).unwrap();
            }
        });
        if is_active {
            let bytes = vec![7; LARGE];
            check("small sends", 100, &|| run(Op::send(peer, WANTED, b"")));
            check("large sends", 100, &|| run(Op::send(peer, WANTED, &bytes)));
            check("sends from a region", 100, &|| {
                run(Op::send_buffer(peer, WANTED, local))
            });
            check("notifications", 100, &|| {
                run(Op::write(peer, local, &keys[0], WORD).notify(WANTED, b"done"))
            });
        }
    }

    fn receive_until(owner: &Client<Multi>, is_done: &AtomicBool) {
        let inbox = owner.alloc(LARGE).unwrap();
        while !is_done.load(SeqCst) {
            let receive = Op::recv(Filter::tag(WANTED), &inbox).timeout(Duration::from_millis(50));
            if let Err(error) = owner.run(receive) {
                assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            }
        }
    }
}

fn soak(engines: [&Engine; 2], is_direct: bool, transport: &str) {
    for (is_active, has_strays) in [(false, false), (false, true), (true, false), (true, true)] {
        let (pair, is_done) = (Pair::new(engines, is_direct), AtomicBool::new(false));
        thread::scope(|scope| {
            let (owner, _done) = (&pair.owner, SetOnDrop(&is_done));
            if is_active {
                scope.spawn(|| Pair::receive_until(owner, &is_done));
            }
            pair.soak(is_active, has_strays);
        });
        let path = (pair.peer.is_direct(), pair.peer.transport());
        assert_eq!(path, (is_direct, Some(transport)));
    }
}

fn daemon(name: &str, settings: &[(&str, &str)]) -> Engine {
    let mut config = Config::default();
    config.engine.socket = Some(Path::new(&env::var("XDG_RUNTIME_DIR").unwrap()).join(name));
    for (key, value) in [("engine.idle", "sleep")].iter().chain(settings) {
        config.set(key, value).unwrap();
    }
    Engine::daemon(&config).unwrap()
}

#[test]
fn nothing_grows_on_a_direct_link() {
    alone(|| soak([&daemon("only", &[]); 2], true, "shm"));
}

#[test]
fn nothing_grows_through_the_engine() {
    alone(|| soak([&daemon("only", &[]); 2], false, "shm"));
}

#[test]
fn nothing_grows_over_tcp() {
    alone(|| {
        let settings = [
            ("select.transports", "tcp"),
            ("network.listen", "127.0.0.1:0"),
        ];
        let engines = ["near", "far"].map(|name| daemon(name, &settings));
        soak(engines.each_ref(), false, "tcp");
    });
}
