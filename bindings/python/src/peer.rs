//! `Peer`: the other end of an operation.

#![forbid(unsafe_code)]

use pyo3::prelude::*;

use crate::flights::Post;
use crate::outcome::Kind;

/// One life of another client's lane, as one lane of this client sees it.
///
/// Two peers are equal once they are known to be the same lane. That can change, so a peer has no
/// hash; use its address as a dictionary's key.
#[pyclass(module = "corelane", frozen, eq)]
#[derive(PartialEq)]
pub struct Peer(pub corelane::Peer);

impl Peer {
    pub fn post(&self, kind: Kind) -> Post<'_> {
        Post::new(kind, Some(&self.0))
    }
}

#[pymethods]
impl Peer {
    /// The address that the peer was asked for by, or that it introduced itself with.
    #[getter]
    fn address(&self) -> &str {
        self.0.address()
    }

    /// The transport, such as "shm", "rc_mlx5" or "tcp"; None before the first use.
    #[getter]
    fn transport(&self) -> Option<&str> {
        self.0.transport()
    }

    pub fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
