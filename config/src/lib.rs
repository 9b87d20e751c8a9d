//! Corelane's settings: TOML and environment variables to checked types.
//!
//! Every key has a default. A file overrides the defaults, and `CORELANE_<TABLE>_<KEY>` variables
//! override the file.
//!
//! ```
//! use corelane_config::{Config, Idle, Transport};
//!
//! let config: Config = r#"
//!     engine.idle = "sleep"
//!     select.transports = "^tcp"
//! "#
//! .parse()?;
//! assert_eq!(config.engine.idle, Idle::Sleep);
//! assert!(!config.select.transports.allows(Transport::Tcp));
//! # Ok::<(), corelane_config::Error>(())
//! ```

#![forbid(unsafe_code)]

mod cores;
mod environment;
mod error;
mod file;
mod keys;
mod listen;
mod lists;
mod load;
mod render;
mod settings;
mod suggest;
mod units;
mod weights;

pub use cores::{Core, Gpu};
pub use error::{Error, InvalidValue, Warning};
pub use listen::{Host, Listen};
pub use lists::{DriverList, NicList, Transport, TransportList};
pub use render::default_file;
pub use settings::{Config, Engine, Gda, Idle, Limits, Metrics, Network, Rdma, Select};
pub use units::{format_duration, format_size, parse_duration, parse_seconds, parse_size};
pub use weights::Weights;
