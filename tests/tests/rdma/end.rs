//! One end of a bare connection, with blocking helpers for tests.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use corelane_drivers::rdma::{
    AddressOptions, Backend, Buffer, CompletionQueue, Depths, Device, Event, Local, PairEndpoint,
    PortAddress, QueuePair, Remote, RemoteAccess, Request, Signal, Ticket, choose_address,
    choose_path,
};

use crate::{Devices, MODELLED};

pub const MEMORY: usize = 256 << 10;
pub const DEPTHS: Depths = Depths {
    send: 64,
    receive: 64,
};

pub struct End<B: Backend> {
    pub pair: B::Pair,
    pub completions: B::Completions,
    pub address: PortAddress,
    memory: Buffer,
    pub device: Arc<Device>,
}

pub fn connected<A: Backend, B: Backend>() -> (End<A>, End<B>) {
    connected_on(MODELLED)
}

pub fn connected_on<A: Backend, B: Backend>(devices: Devices<'_>) -> (End<A>, End<B>) {
    let (a, b) = (End::<A>::new(devices[0]), End::<B>::new(devices[1]));
    a.connect(&b.address, &b.pair.handle().endpoint());
    b.connect(&a.address, &a.pair.handle().endpoint());
    (a, b)
}

/// Sleeps until one of `descriptors` is readable, so a lost wake-up fails the test.
pub fn sleep_on(descriptors: &[BorrowedFd<'_>]) {
    assert!(readable(descriptors, 60_000), "no wake-up came");
}

pub fn readable(descriptors: &[BorrowedFd<'_>], milliseconds: i32) -> bool {
    let mut watched: Vec<_> = descriptors
        .iter()
        .map(|fd| libc::pollfd {
            fd: fd.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        })
        .collect();
    // SAFETY: the count is the array's.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, milliseconds) > 0 }
}

impl<B: Backend> End<B> {
    pub fn new(name: &str) -> Self {
        let device = Device::open(name).unwrap();
        let (port, backend) = (device.port(1).unwrap(), B::new(&device).unwrap());
        let completions = backend.completion_queue(DEPTHS.completions()).unwrap();
        Self {
            pair: backend.queue_pair(&port, &completions, DEPTHS).unwrap(),
            completions,
            address: choose_address(&port, &AddressOptions::default()).unwrap(),
            memory: Buffer::new(&device, MEMORY, RemoteAccess::ALL).unwrap(),
            device,
        }
    }

    pub fn connect(&self, port: &PortAddress, pair: &PairEndpoint) {
        let path = choose_path(&self.address, port, &AddressOptions::default()).unwrap();
        self.pair
            .handle()
            .connect(pair, &path, Duration::from_millis(500))
            .unwrap();
    }

    pub fn local(&self, offset: usize, len: usize) -> Local {
        self.memory.registration().local(offset, len as u32)
    }

    pub fn remote(&self, offset: usize) -> Remote {
        self.memory.registration().remote(offset)
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) -> Local {
        // SAFETY: the tests touch no range that a NIC is at work on.
        unsafe { (*self.memory.bytes(offset, bytes.len())).copy_from_slice(bytes) };
        self.local(offset, bytes.len())
    }

    pub fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: as above.
        unsafe { (*self.memory.bytes(offset, len)).to_vec() }
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.load(offset, 8).try_into().unwrap())
    }

    pub fn post(&mut self, request: Request<'_>) -> Ticket {
        assert!(self.pair.inline_room() > 0);
        // SAFETY: there is room, and the memory outlives the pair.
        unsafe { self.pair.post(request) }
    }

    pub fn expect(&mut self, offset: usize, len: usize) {
        // SAFETY: no test fills the queue, and the memory outlives the pair.
        unsafe { self.pair.post_receive(self.local(offset, len)) };
        self.pair.ring_receives().unwrap();
    }

    /// Posts one request and waits for it to succeed.
    pub fn run(&mut self, request: Request<'_>) {
        let ticket = self.post(request);
        self.pair.ring(Signal::Now).unwrap();
        assert_eq!(self.next(), Event::Done(ticket));
    }

    pub fn next(&mut self) -> Event {
        let taken = loop {
            if let Some(taken) = self.completions.poll() {
                break taken;
            }
            self.completions.acknowledge();
            self.completions.arm();
            match self.completions.poll() {
                Some(taken) => break taken,
                None => sleep_on(&[self.completions.descriptor()]),
            }
        };
        assert_eq!(taken.pair, self.pair.handle().number());
        if let Event::Done(ticket) = taken.event {
            self.pair.retire(ticket);
        }
        taken.event
    }
}
