//! What the processes do that the program starts.

#![forbid(unsafe_code)]

use std::thread;

use anyhow::{Result, bail};
use corelane::{Client, Multi, Options, Serialized, Single, ThreadMode};
use corelane_config::Config;
use corelane_engine::Engine;
use serde::{Deserialize, Serialize};

use crate::case::{Case, Hosting, Mode, Path, Setup};
use crate::{Usage, cpus, work};

#[derive(Debug, Serialize, Deserialize)]
pub enum Role {
    /// A daemon. Prints a line once clients can attach.
    Engine(Setup),
    /// The answering end. Prints its address.
    Server { setup: Setup, cpu: usize },
    /// The measuring end. Prints a row for each case.
    Client {
        setup: Setup,
        cpu: usize,
        server: String,
        cases: Vec<Case>,
    },
}

impl Role {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Engine(_) => "the engine",
            Self::Server { .. } => "the server",
            Self::Client { .. } => "the client",
        }
    }

    pub fn play(&self) -> Result<()> {
        let (Self::Engine(setup) | Self::Server { setup, .. } | Self::Client { setup, .. }) = self;
        match setup.mode {
            Mode::Single => self.play_in::<Single>(),
            Mode::Serialized => self.play_in::<Serialized>(),
            Mode::Multi => self.play_in::<Multi>(),
        }
    }

    fn play_in<M: ThreadMode>(&self) -> Result<()> {
        match self {
            Self::Engine(setup) => {
                let _engine = started(Engine::daemon(&config(setup)?))?;
                println!("ready");
                loop {
                    thread::park();
                }
            }
            Self::Server { setup, cpu } => {
                let (_engine, client) = attach::<M>(setup, work::SERVER, *cpu)?;
                println!("{}", client.address());
                work::serve(&client)
            }
            Self::Client {
                setup,
                cpu,
                server,
                cases,
            } => {
                let (_engine, client) = attach::<M>(setup, "bench-client", *cpu)?;
                let server = client.peer(server)?;
                for case in cases {
                    let mut row = work::measure(&client, &server, case, setup)?;
                    row.nic_model = is_on_model(&row.transport, &config(setup)?);
                    println!("{}", serde_json::to_string(&row)?);
                }
                Ok(())
            }
        }
    }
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
    let (config, warnings) = loaded.map_err(|error| Usage(error.to_string()))?;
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
