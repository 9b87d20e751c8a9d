//! The line on which GPU support talks to the engine about one queue for a kernel. This library
//! carries the words without reading them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Context, Session, State};
use crate::abi::control::Request;
use crate::abi::inline::InlineCore;
use crate::{ErrorKind, Result};

pub(super) struct LineEntry {
    answer: Option<String>,
    on_engine_loss: Option<Box<dyn Fn() + Send>>,
}

/// Belongs to one route, in one life of the engine. Dropping it closes the queue.
pub struct KernelLine {
    context: Arc<Context>,
    queue: u64,
    lane: u32,
    route: u32,
    core: Option<Arc<dyn InlineCore>>,
}

impl KernelLine {
    pub(crate) fn new(session: &Session, lane: u32, route: u32) -> Result<Self> {
        let mut state = session.context.enter()?;
        let queue = state.new_token();
        let entry = LineEntry {
            answer: None,
            on_engine_loss: None,
        };
        state.kernel_lines.insert(queue, entry);
        Ok(Self {
            context: Arc::clone(&session.context),
            queue,
            lane,
            route,
            core: session.core.clone(),
        })
    }

    /// Waits for the engine's answer. After an error the line is of no more use.
    pub fn ask(&self, question: String, fds: Vec<OwnedFd>) -> Result<String> {
        let Self {
            queue, lane, route, ..
        } = *self;
        let mut state = self.context.enter()?;
        state
            .kernel_lines
            .get_mut(&queue)
            .ok_or(ErrorKind::EngineLost)?
            .answer = None;
        let engine = state.engine.as_ref().ok_or(ErrorKind::EngineLost)?;
        engine.channel.send(
            &Request::KernelQueue {
                queue,
                lane,
                route,
                question,
            },
            fds,
        );
        drop(state);
        self.context
            .await_answer(|state| match state.kernel_lines.get(&queue) {
                Some(entry) => entry.answer.clone().map(Ok),
                None => Some(Err(ErrorKind::EngineLost.into())),
            })
    }

    /// Has `tell` called when the engine is gone, which may be now. It must not block.
    pub fn on_engine_loss(&self, tell: impl Fn() + Send + 'static) {
        match self.context.lock().kernel_lines.get_mut(&self.queue) {
            Some(entry) => entry.on_engine_loss = Some(Box::new(tell)),
            None => tell(),
        }
    }

    /// The core, if the engine has no thread to turn it.
    pub fn inline_core(&self) -> Option<Arc<dyn InlineCore>> {
        self.core.clone()
    }
}

impl Drop for KernelLine {
    fn drop(&mut self) {
        let queue = self.queue;
        if let Ok(mut state) = self.context.enter()
            && state.kernel_lines.remove(&queue).is_some()
        {
            state.tell_engine(&Request::CloseKernelQueue { queue });
        }
    }
}

impl State {
    pub(super) fn answer_kernel_line(&mut self, queue: u64, answer: String) {
        if let Some(entry) = self.kernel_lines.get_mut(&queue) {
            entry.answer = Some(answer);
        }
    }

    pub(super) fn cut_kernel_lines(&mut self) {
        let entries = std::mem::take(&mut self.kernel_lines).into_values();
        entries
            .filter_map(|entry| entry.on_engine_loss)
            .for_each(|tell| tell());
    }
}
