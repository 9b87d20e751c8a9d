//! What happens when processes die, pause, lie, or pass a limit.

mod cast;
mod containers;
mod hostile;
mod lending;
mod limits;
mod lives;
mod rogue;
mod soak;
mod vouching;
