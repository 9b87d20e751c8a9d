//! `corelane run --replace`: tries the new settings beside the running engine, and stops that one only
//! if they work.

#![forbid(unsafe_code)]

use std::time::Duration;

use corelane::abi::socket::Socket;
use corelane_config::Listen;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{Failure, Outcome};
use crate::control::{attach_socket, check_group};
use crate::{Config, Engine};

/// How long the running engine may take to stop.
const PATIENCE: Duration = Duration::from_secs(120);

/// Returns once no engine is in the way.
pub(super) fn make_way(config: &Config) -> Outcome {
    let path = attach_socket(&config.engine);
    let Ok(socket) = Socket::connect(&path) else {
        return Ok(());
    };
    let left_running = |why: String| Failure::new(format!("{why}; it is left running"));
    let pid = socket.peer_credentials().ok().and_then(|(_, pid)| pid);
    let process =
        (pid.and_then(Pid::from_raw)).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    let process = process.ok_or_else(|| {
        left_running(format!(
            "the engine at {} is in another PID namespace",
            path.display()
        ))
    })?;
    let held = crate::stat(Some(&path))?["ports"].take();
    try_out(
        config,
        &serde_json::from_value::<Vec<u16>>(held).unwrap_or_default(),
    )?;

    tracing::info!(
        "the settings work; stopping the engine at {}",
        path.display()
    );
    pidfd_send_signal(&process, Signal::TERM)
        .map_err(|cause| left_running(format!("cannot stop the running engine: {cause}")))?;
    let patience = Timespec::try_from(PATIENCE).ok();
    let wait = || {
        poll(
            &mut [PollFd::new(&process, PollFlags::IN)],
            patience.as_ref(),
        )
    };
    match rustix::io::retry_on_intr(wait) {
        Ok(1) => Ok(()),
        _ => Err(Failure::new(format!(
            "the running engine has not stopped within {PATIENCE:?}; is it paused?"
        ))),
    }
}

/// Starts all that `config` asks for, on any free port in place of one that is `held`, and stops it.
fn try_out(config: &Config, held: &[u16]) -> Outcome {
    let free = |mut listen: Listen| {
        if held.iter().any(|port| listen.ports.contains(port)) {
            listen.ports = 0..=0;
        }
        listen
    };
    let mut trial = config.clone();
    trial.network.listen = trial.network.listen.take().map(free);
    let metrics = trial.metrics.listen.take().map(free);
    check_group(&config.engine)?;
    let _engine = Engine::embedded(&trial)?;
    match metrics.as_ref().map(crate::net::listen_openly) {
        Some(Err(error)) => Err(Failure::of_kind(
            format!("metrics.listen: {error}"),
            error.is_bad_config(),
        )),
        _ => Ok(()),
    }
}
