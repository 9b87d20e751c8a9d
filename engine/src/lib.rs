//! The Corelane engine: polling cores, a control thread, and the `corelane` program.
//!
//! Most applications need only the `corelane` crate and a daemon. This one is for running an
//! [`Engine`] inside the application.

mod control;
mod engine;
mod error;
mod plane;

#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod net;
#[doc(hidden)]
pub mod placement;

pub use control::stat;
pub use corelane_config::Config;
pub use engine::Engine;
pub use error::Error;
