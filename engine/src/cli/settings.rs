//! Loads the settings for a command, and `corelane config check`.

#![forbid(unsafe_code)]

use std::path::Path;

use super::{Failure, Outcome, output};
use crate::Config;

pub(super) fn load(file: Option<&Path>) -> Outcome<Config> {
    let (config, warnings) = Config::load(file).map_err(Failure::usage)?;
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    Ok(config)
}

pub(super) fn check(file: &Path, as_json: bool) -> Outcome {
    let config = load(Some(file))?;
    if file
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() == 0)
    {
        tracing::warn!("{} is empty, so it sets nothing", file.display());
    }
    output::print(&match as_json {
        true => config.to_json() + "\n",
        false => config.to_toml(),
    })
}
