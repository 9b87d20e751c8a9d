//! A software model of an mlx5 NIC and its kernel driver, loaded with `LD_PRELOAD` under the
//! unmodified libibverbs and libmlx5. `docs/nic-model.md` is its manual.
//!
//! The kernel's half is [`interpose`], [`sysfs`] and [`commands`]. The NIC's half is one thread
//! ([`runtime`]) that repeats [`model::Model::turn`]. Each process moves only its own memory, and
//! exchanges [`packet`]s with the others over the Unix sockets of the [`fabric`].
//!
//! The model judges Corelane's driver, so it shares no code with it.

#![deny(unsafe_code)]

mod abi;
mod address;
mod attributes;
mod commands;
mod context;
mod cq;
#[allow(unsafe_code)]
mod dma;
mod doorbell;
mod events;
mod fabric;
#[allow(unsafe_code)]
mod gpu;
mod host;
#[allow(unsafe_code)]
mod interpose;
mod model;
mod packet;
#[allow(unsafe_code)]
mod panel;
mod qp;
mod queries;
mod regions;
mod requester;
mod responder;
#[allow(unsafe_code)]
mod runtime;
mod settings;
mod srq;
mod sysfs;
mod timing;
mod wqe;
