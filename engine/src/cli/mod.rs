//! The `corelane` program: its command line, and the way from there to each command.

mod failure;
mod info;
mod logging;
mod output;
mod run;
mod settings;
mod signals;
mod stat;
mod stream;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use corelane_config::parse_seconds;

use failure::{Failure, Outcome};

const ENVIRONMENT: &str = "\
Environment:
  CORELANE_SOCKET         the attach socket, for the engine and every client
  CORELANE_NAMESPACE      the namespace of clients' names
  CORELANE_LOG            off, error, warn, info, debug or trace; add \",json\" for JSON lines
  CORELANE_<TABLE>_<KEY>  overrides a config key

Exit status: 0, 1 for a failure, 2 for bad usage or config.";

/// Moves data between processes over shared memory, RDMA and TCP.
#[derive(Parser)]
#[command(name = "corelane", bin_name = "corelane", version, after_help = ENVIRONMENT)]
enum Command {
    /// Runs this host's engine until SIGTERM or SIGINT
    Run(ConfigFile),
    /// Shows the GPUs, cores, NICs and transports as the engine would choose them
    Info {
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        format: Format,
    },
    /// Checks a config file, or prints the default one
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Writes a new key for network.key_file
    Keygen {
        /// The file to create
        file: PathBuf,
    },
    /// Sends standard input to a "corelane recv"
    Send {
        /// The receiver: NAME, or NAME@HOST:PORT behind another engine
        peer: String,
        /// How long to wait for the receiver to appear
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
        timeout: Duration,
    },
    /// Writes one stream from a "corelane send" to standard output
    Recv {
        /// The name to attach under
        name: String,
        /// How long to wait for a sender [default: no limit]
        #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
        timeout: Option<Duration>,
    },
    /// Shows the running engine's cores, clients, peers, connections and counters
    Stat(Format),
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Checks a file and prints the settings in force, the environment's included
    Check {
        /// The TOML file
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Prints a commented file with every key
    Default,
}

#[derive(Args)]
struct ConfigFile {
    /// A TOML file of settings
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
struct Format {
    /// Prints JSON
    #[arg(long)]
    json: bool,
}

/// Runs the program, whose name comes first in `args`, and returns its exit status. It takes over
/// the process's logging and, for `run`, its signals.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    match Command::try_parse_from(args) {
        Ok(command) => match logging::start().and_then(|()| command.execute()) {
            Ok(()) => 0,
            Err(failure) => failure.report(),
        },
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { 2 } else { 0 }
        }
    }
}

impl Command {
    fn execute(self) -> Outcome {
        match self {
            Self::Run(file) => run::run(&file.load()?),
            Self::Info { file, format } => info::show(&file.load()?, format.json),
            Self::Config(ConfigCommand::Check { file, format }) => {
                settings::check(&file, format.json)
            }
            Self::Config(ConfigCommand::Default) => output::print(&corelane_config::default_file()),
            Self::Keygen { file } => crate::net::generate_key(&file).map_err(Failure::new),
            Self::Send { peer, timeout } => stream::send(&peer, timeout),
            Self::Recv { name, timeout } => stream::recv(&name, timeout.unwrap_or(Duration::MAX)),
            Self::Stat(format) => stat::show(format.json),
        }
    }
}

impl ConfigFile {
    fn load(&self) -> Outcome<crate::Config> {
        settings::load(self.config.as_deref())
    }
}
