//! The streams, pinned buffers and IPC openings that all ranges of one context share.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::batch::Stream;
use crate::peer::Openings;
use crate::staging::Staging;
use crate::{Context, Error};

#[derive(Debug)]
pub(crate) struct Copier {
    staging: Mutex<Staging>,
    /// For copies between GPUs, so that a long one does not hold up staging.
    pub between_gpus: Stream,
    pub openings: Openings,
    pub context: Arc<Context>,
}

impl Copier {
    /// The context's one copier, which is made if no range holds it.
    pub fn of(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<Vec<Weak<Copier>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|copier| copier.strong_count() > 0);
        let mut live = all.iter().filter_map(Weak::upgrade);
        if let Some(copier) = live.find(|copier| copier.context.handle == context.handle) {
            return Ok(copier);
        }
        let copier = Arc::new(Self {
            staging: Mutex::new(Staging::new(&context)?),
            between_gpus: Stream::new(&context)?,
            openings: Openings::new(&context),
            context,
        });
        all.push(Arc::downgrade(&copier));
        Ok(copier)
    }

    pub fn staging(&self) -> MutexGuard<'_, Staging> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
