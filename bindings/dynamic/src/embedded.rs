//! This process's embedded engines. Clients with equal settings share one, which stops after the
//! last of them.

#![forbid(unsafe_code)]

use std::mem;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use corelane::abi::fork::Birthplace;
use corelane::{Client, Error, ErrorKind, Options, ThreadMode};
use corelane_engine::{Config, Engine};

use crate::Failure;

pub(crate) struct Embedded {
    /// `None` only while it is dropped.
    engine: Option<Engine>,
    config: Config,
    birthplace: Birthplace,
}

impl Embedded {
    pub fn share(file: Option<&Path>, settings: &[(String, String)]) -> Result<Arc<Self>, Failure> {
        static RUNNING: Mutex<Vec<Weak<Embedded>>> = Mutex::new(Vec::new());
        let (config, warnings) = Config::load_overridden(file, settings)
            .map_err(|error| Failure::Config(error.to_string()))?;
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        running.retain(|engine| engine.strong_count() > 0);
        let fits = |it: &Arc<Self>| it.config == config && !it.birthplace.is_forked();
        if let Some(engine) = running.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(engine);
        }
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        let engine = Engine::embedded(&config).map_err(|error| match error.is_bad_config() {
            true => Failure::Config(error.to_string()),
            false => Error::new(ErrorKind::System, error.to_string()).into(),
        })?;
        let engine = Arc::new(Self {
            engine: Some(engine),
            config,
            birthplace: Birthplace::here(),
        });
        running.push(Arc::downgrade(&engine));
        Ok(engine)
    }

    pub fn attach<M: ThreadMode>(&self, options: &Options) -> corelane::Result<Client<M>> {
        self.engine.as_ref().expect("not dropped").attach(options)
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        if self.birthplace.is_forked() {
            // Its threads do not exist here, and its sockets' names are the parent's.
            mem::forget(self.engine.take());
        }
    }
}
