//! `chaos`: kills and pauses real processes under checked load. After each fault every worker must
//! get through whole rounds with every other again, and in the end nothing may be left over.

#![forbid(unsafe_code)]

pub mod worker;

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use rustix::process::Signal;

use crate::case::{Setup, Transport};
use crate::child::Child;
use crate::pattern::Dice;
use crate::role::Role;
use crate::site::Site;

const WORKERS: usize = 5;
/// So many workers are only ever paused, so that a leak in a survivor adds up.
const SURVIVORS: usize = 2;
/// How long anything may take before it counts as a hang.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Flags {
    /// How many clients to kill
    #[arg(long, value_name = "N", default_value_t = 1000)]
    client_kills: u64,
    /// How many times to kill the engine
    #[arg(long, value_name = "N", default_value_t = 100)]
    engine_kills: u64,
    /// Chooses the victims and the moments
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

struct Arena {
    workers: Vec<Child>,
    engine: Child,
    site: Site,
    dice: Dice,
    pauses: u64,
}

pub fn run(flags: &Flags, json: bool) -> Result<()> {
    let mut arena = Arena::new(flags.seed)?;
    arena.await_rounds()?;
    let before = arena.footprint()?;
    let progress = ProgressBar::new(flags.client_kills + flags.engine_kills);
    // The clients go first, so that one engine sees them all die.
    for _ in 0..flags.client_kills {
        arena.kill_a_client()?;
        progress.inc(1);
    }
    arena.await_footprint(&before)?;
    for _ in 0..flags.engine_kills {
        arena.kill_the_engine()?;
        progress.inc(1);
    }
    arena.await_footprint(&before)?;
    progress.finish_and_clear();
    let (clients, engines, pauses) = (flags.client_kills, flags.engine_kills, arena.pauses);
    if json {
        let counts = serde_json::json!({
            "test": "chaos", "transport": "shm", "client_kills": clients, "engine_kills": engines,
            "pauses": pauses, "verified": true,
        });
        println!("{counts}");
    } else {
        println!(
            "shm: {clients} clients and {engines} engines killed, {pauses} paused: no hang, no wrong byte, \
             no leftover descriptor, mapping or file"
        );
    }
    Ok(())
}

fn start_engine(site: &Site) -> Result<Child> {
    let mut engine = site.start(&Role::Engine(Setup::on(Transport::Shm)))?;
    engine.line().map(|_| engine)
}

impl Arena {
    fn new(seed: u64) -> Result<Self> {
        let site = Site::without_daemon(vec![("CORELANE_LOG", "error".into())])?;
        let (engine, dice) = (start_engine(&site)?, Dice::new(seed));
        let mut arena = Self {
            workers: Vec::new(),
            engine,
            site,
            dice,
            pauses: 0,
        };
        for number in 0..WORKERS {
            let worker = arena.start_worker(number)?;
            arena.workers.push(worker);
        }
        Ok(arena)
    }

    fn start_worker(&mut self, number: usize) -> Result<Child> {
        let progress = self.site.folder().join(format!("{number}.rounds"));
        let part = worker::Part {
            number,
            seed: self.dice.below(u64::MAX),
            progress,
        };
        self.site.start(&Role::Chaos(part))
    }

    fn dawdle(&mut self) {
        thread::sleep(Duration::from_micros(self.dice.below(5000)));
    }

    fn kill_a_client(&mut self) -> Result<()> {
        self.dawdle();
        let victim = SURVIVORS + self.dice.below((WORKERS - SURVIVORS) as u64) as usize;
        self.amid_a_pause(|arena| {
            arena.workers[victim].kill()?;
            arena.workers[victim] = arena.start_worker(victim)?;
            Ok(())
        })?;
        // Otherwise the next blow falls while the others recover and this one attaches.
        if self.dice.below(2) == 0 {
            self.await_rounds()
        } else {
            Ok(())
        }
    }

    fn kill_the_engine(&mut self) -> Result<()> {
        self.dawdle();
        self.engine.kill()?;
        self.dawdle();
        self.engine = start_engine(&self.site)?;
        self.await_rounds()
    }

    /// Strikes, now and then while a survivor or the engine is stopped.
    fn amid_a_pause(&mut self, strike: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let choice = self.dice.below(8 * (SURVIVORS as u64 + 1)) as usize;
        if choice > SURVIVORS {
            return strike(self);
        }
        let signal = |arena: &Self, signal| {
            arena.workers[..SURVIVORS]
                .get(choice)
                .unwrap_or(&arena.engine)
                .signal(signal)
        };
        signal(self, Signal::STOP)?;
        self.pauses += 1;
        self.dawdle();
        strike(self)?;
        self.dawdle();
        signal(self, Signal::CONT)
    }

    fn rounds(&self) -> Vec<u64> {
        let rounds = |number| fs::metadata(self.site.folder().join(format!("{number}.rounds")));
        (0..WORKERS)
            .map(|number| rounds(number).map_or(0, |file| file.len()))
            .collect()
    }

    /// Waits until each worker has finished a round that it began after now.
    fn await_rounds(&mut self) -> Result<()> {
        let before = self.rounds();
        self.wait(|arena| {
            let slow = arena
                .rounds()
                .iter()
                .zip(&before)
                .position(|(now, before)| *now < before + 2);
            Ok(slow.map(|number| format!("worker {number} hangs")))
        })
    }

    /// The descriptors and the mapped segments of the engine and of each survivor, and the files.
    fn footprint(&self) -> Result<Vec<(String, usize)>> {
        let files = fs::read_dir(self.site.folder().join("corelane"))?.count();
        let mut counts = vec![("files in the runtime folder".into(), files)];
        let named = self.workers[..SURVIVORS]
            .iter()
            .map(|it| ("a survivor", it))
            .chain([("the engine", &self.engine)]);
        for (name, process) in named {
            let folder = format!("/proc/{}", process.id());
            let maps = fs::read_to_string(format!("{folder}/maps"))?;
            counts.push((
                format!("descriptors in {name}"),
                fs::read_dir(format!("{folder}/fd"))?.count(),
            ));
            counts.push((
                format!("mappings in {name}"),
                maps.matches("/memfd:").count(),
            ));
        }
        Ok(counts)
    }

    fn await_footprint(&mut self, before: &[(String, usize)]) -> Result<()> {
        self.await_rounds()?;
        self.wait(|arena| {
            let grown = arena
                .footprint()?
                .into_iter()
                .zip(before)
                .find(|(now, before)| now.1 > before.1);
            Ok(grown.map(|((what, now), (_, before))| {
                format!("{now} {what}, after {before} at the start")
            }))
        })
    }

    /// Waits until `complaint` has none.
    fn wait(&mut self, complaint: impl Fn(&Self) -> Result<Option<String>>) -> Result<()> {
        let began = Instant::now();
        while let Some(complaint) = complaint(self)? {
            for process in self.workers.iter_mut().chain([&mut self.engine]) {
                ensure!(!process.has_ended()?, "a process failed by itself");
            }
            if began.elapsed() > PATIENCE {
                bail!("{complaint}");
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
