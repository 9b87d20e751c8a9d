//! Corelane's C library. `include/corelane.h` is generated from these files, comments included.
//!
//! Every function has the same safety contract, which the header states: a pointer is null, or
//! valid for what its type and the function's comment say.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod client;
mod completion;
mod message;
mod op;
mod part;
mod peer;
mod region;
mod stat;
mod status;
