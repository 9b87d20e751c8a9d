//! What happens when processes die, pause, lie, or pass a limit.

mod cast;
mod containers;
mod hostile;
mod limits;
mod lives;
mod rogue;
mod vouching;
