//! Client library of the Corelane data-plane engine.

#[doc(hidden)]
pub mod abi;
mod key;

pub use abi::piece::Piece;
pub use abi::view::{View, ViewMut};
pub use key::{AtomicDomain, Key, Rights};
