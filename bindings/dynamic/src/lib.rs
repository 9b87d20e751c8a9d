//! Clients whose engine and thread mode are chosen at run time: what the C and Python bindings
//! and the libfabric provider have in common.
//!
//! This crate is internal to Corelane, and not a stable interface. Rust programs use the `corelane`
//! crate, whose types check the mode.

mod attach;
mod embedded;
mod lane;

pub use attach::{EngineChoice, Request, prepare_process};
pub use lane::{AnyLane, Owner, Turn, Typed};

/// Why a binding's call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The client library said no.
    #[error(transparent)]
    Library(#[from] corelane::Error),
    /// The calling thread broke the lane's thread mode. Nothing was done.
    #[error("{0}")]
    ThreadMode(&'static str),
    /// The settings of an embedded engine are wrong.
    #[error("{0}")]
    Config(String),
}

impl Failure {
    /// An argument makes no sense.
    pub fn invalid(why: impl Into<String>) -> Self {
        corelane::Error::new(corelane::ErrorKind::InvalidInput, why).into()
    }
}

/// What `corelane stat --json` prints.
pub fn stat() -> Result<String, Failure> {
    let absent = |error| corelane::Error::new(corelane::ErrorKind::NoEngine, format!("{error}"));
    Ok(corelane_engine::stat_all(None).map_err(absent)?.to_string())
}
