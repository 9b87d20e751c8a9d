//! Asking a running daemon for its account of itself.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::abi::channel::{Channel, Incoming};
use corelane::abi::control::{Reply, Request};
use corelane::abi::poller::Poller;
use corelane::abi::{VERSION, folder};
use serde_json::Value;

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(10);

/// What [`Engine::stat`](crate::Engine::stat) gives, for the daemon at `socket`, or else where
/// clients would look for one.
pub fn stat(socket: Option<&Path>) -> Result<Value, Error> {
    let failed = |cause: io::Error| Error::failure(format!("cannot ask the engine: {cause}"));
    let socket = folder::connect(socket).map_err(Error::failure)?;
    let poller = Arc::new(Poller::new().map_err(failed)?);
    let channel = Channel::new(socket, &poller, 0).map_err(failed)?;
    channel.send(&Request::Hello { version: VERSION }, Vec::new());
    channel.send(&Request::Stat, Vec::new());
    let began = Instant::now();
    while let Some(left) = PATIENCE.checked_sub(began.elapsed()) {
        poller.wait(Some(left), |_| ());
        match channel.receive() {
            Incoming::Message(Reply::Stat, mut fds) if !fds.is_empty() => {
                let mut text = Vec::new();
                File::from(fds.remove(0))
                    .read_to_end(&mut text)
                    .map_err(failed)?;
                return serde_json::from_slice(&text).map_err(|cause| failed(cause.into()));
            }
            Incoming::Message(Reply::Refused { reason }, _) => return Err(Error::failure(reason)),
            Incoming::Nothing => {}
            _ => {
                return Err(Error::failure(
                    "the engine closed the connection without an answer",
                ));
            }
        }
    }
    Err(Error::failure(format!(
        "the engine did not answer within {PATIENCE:?}; is it paused?"
    )))
}
