//! The `corelane` program: its command line, and the way from there to each command.

mod doctor;
mod failure;
mod info;
mod logging;
mod manual;
pub(crate) mod output;
mod replace;
mod run;
mod selftest;
mod settings;
mod signals;
pub(crate) mod stat;
mod stream;
mod systemd;
mod top;
mod waits;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use corelane_config::parse_seconds;
use tracing::level_filters::LevelFilter;

use failure::{Failure, Outcome};
pub use logging::log_warnings;

#[rustfmt::skip]
const ENVIRONMENT: [(&str, &str); 4] = [
    ("CORELANE_SOCKET", "The attach socket, for the engine and every client"),
    ("CORELANE_NAMESPACE", "The namespace of clients' names"),
    ("CORELANE_LOG", "off, error, warn, info, debug or trace; add \",json\" for JSON lines"),
    ("CORELANE_<TABLE>_<KEY>", "Overrides a config key"),
];
const EXIT_STATUS: &str = "0, 1 for a failure, 2 for bad usage or config";

fn epilogue() -> String {
    let variables = ENVIRONMENT.map(|(name, meaning)| format!("  {name:<24}{meaning}\n"));
    format!(
        "Environment:\n{}\nExit status: {EXIT_STATUS}",
        variables.concat()
    )
}

/// Moves data between processes over shared memory, RDMA and TCP.
#[derive(Parser)]
#[command(name = "corelane", bin_name = "corelane", version, after_help = epilogue())]
enum Command {
    /// Runs this host's engine until SIGTERM or SIGINT
    Run {
        #[command(flatten)]
        file: ConfigFile,
        /// Takes over from the running engine, which is stopped only if the settings work
        #[arg(long)]
        replace: bool,
    },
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
    /// Shows your engines' cores, clients and connections, and what waits
    Stat(Format),
    /// Shows your engines' rates and latencies, live
    Top {
        /// The time between two frames
        #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
        interval: Duration,
        /// Stops after so many frames
        #[arg(long, short = 'n', value_name = "N")]
        count: Option<u64>,
    },
    /// Finds what is wrong with this host, and says how to mend it
    Doctor {
        /// Other engines to shake hands with
        #[arg(value_name = "HOST[:PORT]", value_parser = doctor::engine_address)]
        peers: Vec<String>,
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        format: Format,
    },
    /// Checks every operation on each transport, NIC and GPU of this host, or the way to another
    Selftest {
        /// Checks the data and speed between this host and one that runs "selftest --serve"
        #[arg(long, value_name = "HOST[:PORT]", value_parser = doctor::engine_address, conflicts_with = "case")]
        peer: Option<String>,
        /// Serves one "selftest --peer", at this address or else at network.listen
        #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "")]
        #[arg(conflicts_with_all = ["peer", "path", "case", "json"])]
        serve: Option<String>,
        /// With --peer, how long each speed is measured
        #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = parse_seconds, requires = "peer")]
        seconds: Duration,
        /// With --peer, where the report is written
        #[arg(
            long,
            value_name = "FILE",
            default_value = "corelane-selftest.json",
            requires = "peer"
        )]
        report: PathBuf,
        /// Checks only the paths whose names contain this, such as "mlx5_0" or "gpu"
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        path: String,
        /// Runs only the cases whose names contain this, such as "transfers::"
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        case: String,
        #[command(flatten)]
        file: ConfigFile,
        #[command(flatten)]
        format: Format,
    },
    /// Prints a shell's completion script
    Completions {
        /// bash, elvish, fish, powershell or zsh
        #[arg(hide_possible_values = true)]
        shell: clap_complete::Shell,
    },
    /// Prints the manual page, for "man -l -"
    Manual,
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
        Ok(command) => match logging::start(LevelFilter::INFO).and_then(|()| command.execute()) {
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
            Self::Run { file, replace } => run::run(&file.load()?, replace),
            Self::Info { file, format } => info::show(&file.load()?, format.json),
            Self::Config(ConfigCommand::Check { file, format }) => {
                settings::check(&file, format.json)
            }
            Self::Config(ConfigCommand::Default) => output::print(&corelane_config::default_file()),
            Self::Keygen { file } => crate::net::generate_key(&file).map_err(Failure::new),
            Self::Send { peer, timeout } => stream::send(&peer, timeout),
            Self::Recv { name, timeout } => stream::recv(&name, timeout.unwrap_or(Duration::MAX)),
            Self::Selftest {
                serve: Some(address),
                file,
                ..
            } => selftest::peer::serve(file.load()?, &address),
            Self::Selftest {
                peer: Some(address),
                path,
                seconds,
                report,
                file,
                format,
                ..
            } => {
                let check = selftest::peer::Check {
                    address: &address,
                    filter: &path,
                    time: seconds,
                    report: &report,
                    as_json: format.json,
                };
                check.run(file.load()?)
            }
            Self::Selftest {
                path,
                case,
                file,
                format,
                ..
            } => selftest::run(&file.load()?, &path, &case, format.json),
            Self::Stat(format) => stat::show(format.json),
            Self::Top { interval, count } => top::watch(interval, count),
            Self::Doctor {
                peers,
                file,
                format,
            } => doctor::examine(&file.load()?, &peers, format.json),
            Self::Completions { shell } => output::print(&manual::completions(shell)),
            Self::Manual => output::print(&manual::page()),
        }
    }
}

impl ConfigFile {
    fn load(&self) -> Outcome<crate::Config> {
        settings::load(self.config.as_deref())
    }
}
