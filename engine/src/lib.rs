//! The Corelane engine: polling cores, a control thread, and the `corelane` program.
//!
//! Most applications need only the `corelane` crate and a daemon. This one is for running an
//! [`Engine`] inside the application.

mod control;
mod engine;
mod error;
mod metrics;
mod plane;
mod stat;

// For Corelane's own programs, bindings and tests; no part of the public interface.
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod net;
mod placement;

pub use corelane_config::Config;
pub use engine::Engine;
pub use error::Error;
pub use stat::{stat, stat_all};
