//! The service thread's loop.

use std::mem;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Context;
use crate::abi::folder;
use crate::lane::Rounds;

/// How often a client without an engine looks for one.
const RETRY: Duration = Duration::from_millis(100);
/// One whose lanes are parked starts with this.
const FIRST_RETRY: Duration = Duration::from_millis(5);

impl Context {
    /// Runs until the session ends. `daemon` is where to attach again; an embedded engine has no
    /// successor.
    pub(super) fn serve(&self, daemon: Option<Option<PathBuf>>) {
        self.lock().service_thread = Some(std::thread::current().id());
        let mut tried_at = Instant::now();
        let mut timeout = None;
        let (mut ready, mut rounds) = (Vec::new(), Rounds::default());
        loop {
            ready.clear();
            self.poller.wait(timeout, |token| ready.push(token));
            let mut state = self.lock();
            // Foreign memory is freed only once nobody can touch it, however late that is.
            if state.is_stopping && !state.regions.has_foreign() {
                break;
            }
            ready.append(&mut state.regions.unfinished);
            ready.sort_unstable();
            ready.dedup();
            for &token in &ready {
                self.hear_engine(&mut state, token);
                self.hear_contact(&mut state, token);
            }
            state.outwait_engine();
            if state.is_stopping && !state.regions.has_foreign_with_engine() {
                state.engine.take().inspect(|engine| engine.channel.close());
            }
            let waited = state.expire_parked();
            let pause = waited.map_or(RETRY, |it| (it / 4).clamp(FIRST_RETRY, RETRY));
            if let Some(path) = &daemon
                && !state.is_stopping
                && state.engine.is_none()
                && tried_at.elapsed() >= pause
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
            let released = self.tend_regions(&mut state);
            let retry = (!is_settled || state.is_stopping).then_some(pause);
            timeout = state.regions.next_check().or(retry);
            drop(state);
            // Their owners' destructors are the application's code.
            drop(released);
            self.progress.drop_discarded();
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
        self.forget_regions(&mut state);
        drop(state);
        self.progress.drop_discarded();
    }
}
