//! This process's embedded engines. Clients with equal settings share one, which stops after the
//! last of them, or when the process exits.

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{hint, process};

use corelane::abi::fork::Birthplace;
use corelane::abi::inline::InlineCore;
use corelane::{Client, Error, ErrorKind, Options, ThreadMode};
use corelane_engine::{Config, Engine};

use crate::Failure;

pub(crate) struct Embedded {
    /// `None` once the process is exiting.
    engine: Mutex<Option<Engine>>,
    config: Config,
    pub inline_core: Option<Arc<dyn InlineCore>>,
    birthplace: Birthplace,
}

static RUNNING: Mutex<Vec<Weak<Embedded>>> = Mutex::new(Vec::new());
/// The process that last used `RUNNING`. In any other, a fork may have left it locked.
static USER: AtomicU32 = AtomicU32::new(0);

/// Not `atexit`: this runs after the program's own handlers and destructors, which may still send.
#[used]
// SAFETY: the section holds pointers to functions that need no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = stop_all;

/// A completed send may still be with its engine, which would die with the process. Lanes are left
/// alone, as other threads may be using them.
extern "C" fn stop_all() {
    if USER.load(Relaxed) != process::id() {
        return;
    }
    let running: Vec<_> = lock(&RUNNING).iter().filter_map(Weak::upgrade).collect();
    for embedded in running.iter().filter(|it| !it.birthplace.is_forked()) {
        drop(lock(&embedded.engine).take());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Embedded {
    pub fn share(
        file: Option<&Path>,
        settings: &[(String, String)],
        is_inline: bool,
    ) -> Result<Arc<Self>, Failure> {
        // A static link keeps only what is referred to.
        hint::black_box(&AT_EXIT);
        let (config, warnings) = Config::load_overridden(file, settings)
            .map_err(|error| Failure::Config(error.to_string()))?;
        let mut running = lock(&RUNNING);
        USER.store(process::id(), Relaxed);
        running.retain(|engine| engine.strong_count() > 0);
        let fits = |it: &Arc<Self>| {
            it.config == config
                && it.inline_core.is_some() == is_inline
                && !it.birthplace.is_forked()
        };
        if let Some(engine) = running.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(engine);
        }
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        let start = if is_inline {
            Engine::inline
        } else {
            Engine::embedded
        };
        let engine = start(&config).map_err(|error| match error.is_bad_config() {
            true => Failure::Config(error.to_string()),
            false => Error::new(ErrorKind::System, error.to_string()).into(),
        })?;
        let engine = Arc::new(Self {
            inline_core: engine.inline_core(),
            engine: Mutex::new(Some(engine)),
            config,
            birthplace: Birthplace::here(),
        });
        running.push(Arc::downgrade(&engine));
        Ok(engine)
    }

    pub fn attach<M: ThreadMode>(&self, options: &Options) -> corelane::Result<Client<M>> {
        match &*lock(&self.engine) {
            Some(engine) => engine.attach(options),
            None => Err(Error::new(ErrorKind::NoEngine, "the process is exiting")),
        }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        if self.birthplace.is_forked() {
            // Its threads do not exist here, and its sockets' names are the parent's.
            let engine = self.engine.get_mut();
            std::mem::forget(engine.unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}
