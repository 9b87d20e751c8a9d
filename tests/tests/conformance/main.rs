//! Whole engines and their clients: the conformance suite on every path.

mod engines;
mod networks;
mod on_gpus;
mod paths;
