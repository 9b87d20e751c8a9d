//! An 8-byte ping-pong over iceoryx2's shared-memory publish-subscribe, timed by `corelane-bench`'s
//! own code. Takes two CPUs and the seconds, and prints the measured pass as JSON.

#[path = "../../../src/clock.rs"]
#[allow(dead_code, reason = "shared with corelane-bench")]
mod clock;
#[path = "../../../src/tally.rs"]
#[allow(dead_code, reason = "shared with corelane-bench")]
mod tally;

use std::error::Error;
use std::sync::Barrier;
use std::{env, process, thread};

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use rustix::thread::{CpuSet, sched_setaffinity};

use tally::{Tally, passes};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const STOP: u64 = u64::MAX;

/// One end, with one publisher, one subscriber, no history and the smallest queue.
struct End {
    publisher: Publisher<ipc::Service, u64, ()>,
    subscriber: Subscriber<ipc::Service, u64, ()>,
    _node: Node<ipc::Service>,
}

impl End {
    fn new(cpu: usize, sends: &str, receives: &str, ready: &Barrier) -> Result<Self> {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        sched_setaffinity(None, &cpus)?;
        let node = NodeBuilder::new().create::<ipc::Service>()?;
        let service = |name: &str| -> Result<_> {
            let name = ServiceName::new(&format!("corelane-bench-{}-{name}", process::id()))?;
            let builder = node.service_builder(&name).publish_subscribe::<u64>();
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
            let builder = builder
                .subscriber_max_buffer_size(1)
                .enable_safe_overflow(true);
            Ok(builder.open_or_create()?)
        };
        let publisher = service(sends)?.publisher_builder().create()?;
        let subscriber = service(receives)?.subscriber_builder().create()?;
        ready.wait();
        Ok(Self {
            publisher,
            subscriber,
            _node: node,
        })
    }

    fn receive(&self) -> Result<u64> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                return Ok(*sample);
            }
        }
    }
}

fn ping(end: &End, seconds: f64) -> Result<tally::Pass> {
    let mut tally = Tally::start(seconds);
    let (mut last, mut now) = (None, clock::now());
    let mut loan = end.publisher.loan_uninit()?;
    while tally.goes_on(now) {
        loan.write_payload(tally.ops).send()?;
        // The next loan is taken while this trip is under way.
        loan = end.publisher.loan_uninit()?;
        if let Some(last) = last.replace(now) {
            tally.times.record(last, now);
        }
        tally.is_sound &= end.receive()? == tally.ops;
        now = clock::now();
        tally.ops += 1;
    }
    Ok(tally.stop().one_way())
}

fn pong(end: &End) -> Result<()> {
    loop {
        let loan = end.publisher.loan_uninit()?;
        match end.receive()? {
            STOP => return Ok(()),
            number => loan.write_payload(number).send()?,
        };
    }
}

fn main() -> Result<()> {
    let [_, near, far, seconds] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: iceoryx2-latency CPU CPU SECONDS".into());
    };
    let (near, far, seconds) = (near.parse()?, far.parse()?, seconds.parse()?);
    set_log_level(LogLevel::Error);
    static READY: Barrier = Barrier::new(2);
    let server = thread::spawn(move || {
        if let Err(error) = End::new(far, "pong", "ping", &READY).and_then(|end| pong(&end)) {
            eprintln!("iceoryx2-latency: {error}");
            process::exit(1);
        }
    });
    let end = End::new(near, "ping", "pong", &READY)?;
    let [warm_up, measured] = passes(seconds).map(|seconds| ping(&end, seconds));
    end.publisher.send_copy(STOP)?;
    server.join().expect("the server does not panic");
    println!("{}", serde_json::to_string(&warm_up.and(measured)?)?);
    Ok(())
}
