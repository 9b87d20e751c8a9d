//! Loads settings as an application that embeds an engine would, and prints those in force.
//!
//! `cargo run -p corelane-config --example check -- [FILE]`

use std::path::PathBuf;
use std::process::ExitCode;

use corelane_config::Config;

fn main() -> ExitCode {
    let file = std::env::args_os().nth(1).map(PathBuf::from);
    match Config::load(file.as_deref()) {
        Ok((config, warnings)) => {
            for warning in warnings {
                eprintln!("warning: {warning}");
            }
            print!("{}", config.to_toml());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}
