//! What the processes do that the program starts.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::PathBuf;
use std::thread;

use anyhow::{Result, bail, ensure};
use corelane::{Client, Multi, Options, Serialized, Single, ThreadMode};
use corelane_config::Config;
use corelane_engine::Engine;
use serde::{Deserialize, Serialize};

use crate::case::{Case, Hosting, Mode, Path, Setup, Transport};
use crate::launcher::Place;
use crate::row::Row;
use crate::sharing::Trial;
use crate::{Usage, alltoall, cpus, instructions, kernel, staged, trips, work};

#[derive(Debug, Serialize, Deserialize)]
pub enum Role {
    /// A daemon. Prints a line once clients can attach.
    Engine(Setup),
    /// One end of a test.
    End {
        setup: Setup,
        cpu: usize,
        side: Side,
    },
    /// A rank of `alltoall`. Rank 0 prints the rows.
    Rank {
        flags: alltoall::Flags,
        place: Place,
        seconds: f64,
    },
    /// The clients and the engine of a trial of `sharing`. Prints its row.
    Sharer {
        trial: Trial,
        cpu: usize,
        seconds: f64,
    },
    /// The server or the client of `service`.
    Service(crate::service::End),
    /// Some of the other engines of `hosts`.
    Hosts,
    /// The engine that it measures. Prints its row.
    AmongHosts {
        targets: Vec<String>,
        peers: [usize; 2],
    },
    /// A worker of `chaos`.
    Chaos(crate::chaos::worker::Part),
    /// Both ends of the kernel test. Prints a row for each size.
    Kernel { flags: kernel::Flags, seconds: f64 },
    /// The relay and both clients of `trips`. Prints a row for each work.
    Trips { flags: trips::Flags, far: PathBuf },
    /// The hot paths of a transport, for callgrind.
    Counted(Transport),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Side {
    /// Prints its address, and answers.
    Server,
    /// Measures, and prints a row for each case.
    Client { server: String, cases: Vec<Case> },
}

impl Role {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Engine(_) => "the engine",
            Self::End {
                side: Side::Server, ..
            } => "the server",
            Self::End { .. } | Self::Sharer { .. } | Self::Trips { .. } => "the client",
            Self::Rank { .. } => "a rank",
            Self::Service(_) => "an end of the service",
            Self::Hosts => "a group of engines",
            Self::AmongHosts { .. } => "the measured engine",
            Self::Chaos(_) => "a worker",
            Self::Kernel { .. } => "the kernel test",
            Self::Counted(_) => "valgrind",
        }
    }

    pub fn play(&self) -> Result<()> {
        if let Self::Engine(setup) | Self::End { setup, .. } = self
            && setup.staged
        {
            staged::deny_access_to_other_processes()?;
        }
        match self {
            Self::Engine(setup) => {
                let _engine = started(Engine::daemon(&config(setup)?))?;
                println!("ready");
                loop {
                    thread::park();
                }
            }
            Self::End { setup, cpu, side } => match setup.mode {
                Mode::Single => play_end::<Single>(setup, *cpu, side),
                Mode::Serialized => play_end::<Serialized>(setup, *cpu, side),
                Mode::Multi => play_end::<Multi>(setup, *cpu, side),
            },
            Self::Rank {
                flags,
                place,
                seconds,
            } => alltoall::take_part(flags, *place, *seconds, print),
            Self::Sharer {
                trial,
                cpu,
                seconds,
            } => print(trial.carry_out(*cpu, *seconds)?),
            Self::Service(end) => end.play(),
            Self::Hosts => crate::hosts::serve(),
            Self::AmongHosts { targets, peers } => print(crate::hosts::measure(targets, *peers)?),
            Self::Chaos(part) => part.play(),
            Self::Kernel { flags, seconds } => kernel::measure(flags, *seconds, print),
            Self::Trips { flags, far } => trips::measure(flags, far, print),
            Self::Counted(transport) => instructions::run_paths(*transport),
        }
    }
}

fn print(row: Row) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&row)?)?)
}

fn play_end<M: ThreadMode>(setup: &Setup, cpu: usize, side: &Side) -> Result<()> {
    let Side::Client { server, cases } = side else {
        let (_engine, client) = attach::<M>(setup, work::SERVER, cpu)?;
        println!("{}", client.address());
        return work::serve(&client);
    };
    let (engine, client) = attach::<M>(setup, "bench-client", cpu)?;
    let server = client.peer(server)?;
    cases.iter().try_for_each(|case| {
        let mut row = work::measure(&client, &server, case, setup)?;
        row.nic_model = is_on_model(&row.transport, &config(setup)?);
        if let Some(engine) = engine.as_ref().filter(|_| row.transport == "tcp") {
            let encrypted = engine.stat()["network"]["connections"][0]["encrypted"] == true;
            ensure!(encrypted || !setup.encrypted, "the engines did not encrypt");
            row = row.with("encrypted", encrypted);
        }
        print(row)
    })
}

/// Attaches, and then pins this thread, so that the threads of the library and the engine are not.
fn attach<M: ThreadMode>(
    setup: &Setup,
    name: &str,
    cpu: usize,
) -> Result<(Option<Engine>, Client<M>)> {
    let options = Options::new().name(name).direct(setup.path == Path::Direct);
    let attached = match setup.hosting {
        Hosting::Daemon => (None, options.attach()?),
        Hosting::Inline => {
            let engine = started(Engine::inline(&config(setup)?))?;
            let client = engine.attach(&options)?;
            (Some(engine), client)
        }
    };
    cpus::pin(cpu)?;
    Ok(attached)
}

/// The engines' settings, from the file and the environment.
pub fn config(setup: &Setup) -> Result<Config> {
    let loaded = Config::load(setup.config.as_deref());
    let (mut config, warnings) = loaded.map_err(|error| Usage(error.to_string()))?;
    // A running engine may have that port.
    config.metrics.listen = None;
    warnings.iter().for_each(|it| tracing::warn!("{it}"));
    Ok(config)
}

/// Tells bad settings from other failures to start.
pub fn started(engine: Result<Engine, corelane_engine::Error>) -> Result<Engine> {
    match engine {
        Err(error) if error.is_bad_config() => bail!(Usage(error.to_string())),
        engine => Ok(engine?),
    }
}

/// Whether traffic on `transport` passes the NIC model.
pub fn is_on_model(transport: &str, config: &Config) -> bool {
    let nics = || corelane_engine::net::survey(config).nics;
    transport.contains("rc_") && nics().iter().any(|port| port.is_model)
}
