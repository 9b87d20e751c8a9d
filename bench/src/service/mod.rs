//! The `service` test: requests and replies between two tokio processes, over Corelane or tokio's TCP.
//!
//! Each process has one pinned thread. The client's tasks take turns at a pool of `Line`s, each of which
//! has the memory for one request and its reply; the server echoes.

#![forbid(unsafe_code)]

mod ours;
mod sockets;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use corelane_config::parse_size;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::case::{Setup, Transport};
use crate::cpus::{self, Cpus};
use crate::role::Role;
use crate::row::{Printer, Row};
use crate::site::Site;
use crate::tally::{Pass, Tally, passes};
use crate::{Usage, clock};

pub const TASKS: usize = 2000;
/// The most bytes of requests in flight, whatever carries them.
const IN_FLIGHT: usize = 32 << 20;

/// What carries the requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Carrier {
    Corelane,
    /// tokio's loopback TCP, with a connection for each request in flight
    Connections,
    /// tokio's loopback TCP, with all requests batched on one connection and answered in order
    Pipeline,
}

#[derive(Args)]
pub struct Flags {
    /// The bytes of a request, and of its reply: 16 to 16MiB
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size, default_value = "64,4KiB,64KiB,4MiB")]
    size: Vec<usize>,
    /// The client's tasks
    #[arg(long, value_name = "N", default_value_t = TASKS as u16, value_parser = clap::value_parser!(u16).range(1..=20_000))]
    tasks: u16,
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "corelane,connections,pipeline"
    )]
    over: Vec<Carrier>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub carrier: Carrier,
    pub size: usize,
    pub tasks: usize,
}

/// One of the two processes.
#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    load: Load,
    cpu: usize,
    /// For the client, the server's address and the length of the run.
    calls: Option<(String, f64)>,
}

trait Line: Send + 'static {
    /// Sends the request with `number` at both its ends, and says whether the reply has that too.
    fn call(&mut self, number: u64) -> impl Future<Output = Result<bool>> + Send;
    /// Whether every byte of the last reply is the request's.
    fn is_echoed(&self) -> bool;
}

fn request(size: usize) -> Vec<u8> {
    (0..size).map(|place| (place % 251) as u8 + 1).collect()
}

pub fn run(flags: &Flags, cpus: &Cpus, seconds: f64, json: bool) -> Result<()> {
    let fits = |size| (16..=16 << 20).contains(size);
    let why = "a request's --size must be from 16 to 16MiB";
    ensure!(flags.size.iter().all(fits), Usage(why.into()));
    let printer = Printer::new(json, flags.size.len() * flags.over.len());
    for &size in &flags.size {
        for &carrier in &flags.over {
            let tasks = flags.tasks.into();
            let load = Load {
                carrier,
                size,
                tasks,
            };
            printer.print(&load.measure(cpus, seconds)?)?;
        }
    }
    Ok(())
}

impl Load {
    pub fn measure(self, cpus: &Cpus, seconds: f64) -> Result<Row> {
        let site = Site::new(&Setup::on(Transport::Shm), Vec::new())?;
        let start = |cpu, calls| {
            site.start(&Role::Service(End {
                load: self,
                cpu,
                calls,
            }))
        };
        let mut server = start(cpus.at(1), None)?;
        let mut client = start(cpus.at(0), Some((server.line()?, seconds)))?;
        let pass = serde_json::from_str(&client.line()?)?;
        let (transport, variant) = match self.carrier {
            Carrier::Corelane => ("shm", ""),
            Carrier::Connections => ("tokio TCP", "a connection for each request in flight"),
            Carrier::Pipeline => ("tokio TCP", "one pipelined connection"),
        };
        let mut row = Row::new("service", transport, self.size, 2, pass).variant(variant);
        row.oversubscribed = cpus.count() < 2;
        Ok(row
            .with("tasks", self.tasks)
            .with("in_flight", self.lines()))
    }

    fn lines(self) -> usize {
        self.tasks.min(IN_FLIGHT / self.size)
    }

    async fn drive<L: Line>(self, lines: Vec<L>, seconds: f64) -> Result<Pass> {
        let pool = Arc::new((
            Semaphore::new(lines.len()),
            Mutex::new(VecDeque::from(lines)),
        ));
        let mut pass = Pass::default();
        for seconds in passes(seconds) {
            let tally = Arc::new(Mutex::new(Tally::start(seconds)));
            let task = |first: usize| {
                let (pool, tally) = (Arc::clone(&pool), Arc::clone(&tally));
                async move {
                    for number in (first as u64 + 1..).step_by(self.tasks) {
                        let _turn = pool.0.acquire().await?;
                        let began = clock::now();
                        if !tally.lock().unwrap().goes_on(began) {
                            break;
                        }
                        let line = pool.1.lock().unwrap().pop_front();
                        let mut line = line.expect("a permit stands for a line");
                        let is_right = line.call(number).await?;
                        pool.1.lock().unwrap().push_back(line);
                        let mut tally = tally.lock().unwrap();
                        tally.times.record(began, clock::now());
                        tally.ops += 1;
                        tally.is_sound &= is_right;
                    }
                    anyhow::Ok(())
                }
            };
            let ends = JoinSet::from_iter((0..self.tasks).map(task))
                .join_all()
                .await;
            ends.into_iter().collect::<Result<()>>()?;
            let tally = Arc::into_inner(tally).expect("the tasks have ended");
            pass = tally.into_inner().unwrap().stop();
        }
        // Lines that have been used are at the back.
        let lines = pool.1.lock().unwrap();
        pass.is_sound &= lines.iter().rev().take(pass.ops as usize).all(L::is_echoed);
        Ok(pass)
    }
}

impl End {
    /// The server prints its address, and the client its pass.
    pub fn play(&self) -> Result<()> {
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        setrlimit(Resource::Nofile, descriptors)?;
        // Before the pinning, so that the library's thread is not pinned.
        let load = self.load;
        let client = (load.carrier == Carrier::Corelane).then(|| corelane::Options::new().attach());
        let client = client.transpose()?;
        cpus::pin(self.cpu)?;
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build()?.block_on(async {
            let lane = client.map(corelane::AsyncLane::on_tokio).transpose()?;
            let Some((server, seconds)) = &self.calls else {
                return match lane {
                    Some(lane) => ours::serve(lane, load).await,
                    None => sockets::serve(load).await,
                };
            };
            let pass = match (lane, load.carrier) {
                (Some(lane), _) => {
                    load.drive(ours::lines(&lane, server, load)?, *seconds)
                        .await
                }
                (_, Carrier::Pipeline) => {
                    load.drive(sockets::pipeline(server, load).await?, *seconds)
                        .await
                }
                _ => {
                    load.drive(sockets::connections(server, load).await?, *seconds)
                        .await
                }
            };
            println!("{}", serde_json::to_string(&pass?)?);
            Ok(())
        })
    }
}
