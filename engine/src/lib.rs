//! The Corelane engine: polling cores, control thread and the corelane program.

#[doc(hidden)]
pub mod net;
#[doc(hidden)]
pub mod placement;
