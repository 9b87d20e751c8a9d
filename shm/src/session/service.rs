//! The service thread's loop.

use std::mem;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Context;
use crate::abi::folder;
use crate::lane::Rounds;

/// How often a client without an engine looks for one.
const RETRY: Duration = Duration::from_millis(100);

impl Context {
    /// Runs until the session ends. `daemon` is where to attach again; an embedded engine has no
    /// successor.
    pub(super) fn serve(&self, daemon: Option<Option<PathBuf>>) {
        let mut tried_at = Instant::now();
        let mut timeout = None;
        let (mut ready, mut rounds) = (Vec::new(), Rounds::default());
        loop {
            ready.clear();
            self.poller.wait(timeout, |token| ready.push(token));
            let mut state = self.lock();
            if state.is_stopping {
                break;
            }
            for &token in &ready {
                self.hear_engine(&mut state, token);
                self.hear_contact(&mut state, token);
            }
            state.outwait_engine();
            if let Some(path) = &daemon
                && state.engine.is_none()
                && tried_at.elapsed() >= RETRY
            {
                tried_at = Instant::now();
                if let Ok(socket) = folder::connect(path.as_deref()) {
                    // On failure there is still no engine, and the next try follows.
                    let _ = self.greet(&mut state, socket);
                }
            }
            let is_settled = state
                .engine
                .as_ref()
                .map_or(daemon.is_none(), |it| !it.is_dying());
            timeout = (!is_settled).then_some(RETRY);
            let released = state.regions.take_released();
            drop(state);
            // Their owners' destructors are the application's code.
            drop(released);
            self.changed.notify_all();
            timeout = timeout
                .into_iter()
                .chain(rounds.make(&self.progress, &ready))
                .min();
        }
        let mut state = self.lock();
        state.engine.take().inspect(|engine| engine.channel.close());
        for contact in mem::take(&mut state.contacts).values() {
            contact.close();
        }
        state.regions.abandon();
    }
}
