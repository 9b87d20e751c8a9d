//! `attach`, and the `Client` that it gives.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use corelane::{Idle, Options, ThreadLevel};
use corelane_dynamic::{AnyLane, EngineChoice, Request, Turn, on_lane};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};

use crate::errors::{invalid, raise};
use crate::gil::without_gil;
use crate::lane::{Lane, duration};
use crate::memory::Memory;
use crate::region::{self, Region};
use crate::stream::{Named, Sources};

fn choose<T: Copy>(argument: &str, word: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let found = choices.iter().find(|choice| choice.0 == word);
    found.map(|choice| choice.1).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        invalid(format!("{argument} is one of {words:?}, not {word:?}"))
    })
}

/// A thread mode by its name, or a level from `MPI_Init_thread`.
#[derive(Clone, Copy)]
pub enum Mode {
    Named(ThreadLevel),
    Mpi(i32),
}

impl Mode {
    const DEFAULT: Self = Self::Named(ThreadLevel::Multi);

    fn level(self) -> ThreadLevel {
        match self {
            Self::Named(level) => level,
            Self::Mpi(level) => ThreadLevel::from_mpi(level),
        }
    }
}

impl FromPyObject<'_, '_> for Mode {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Ok(name) = object.extract::<&str>() else {
            return object.extract().map(Self::Mpi);
        };
        let modes = [
            ("single", ThreadLevel::Single),
            ("serialized", ThreadLevel::Serialized),
            ("multi", ThreadLevel::Multi),
        ];
        choose("thread_mode", name, &modes).map(Self::Named)
    }
}

fn setting((key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)) -> PyResult<(String, String)> {
    let text = match value.cast::<PyBool>() {
        Ok(flag) => flag.is_true().to_string(),
        Err(_) => value.str()?.extract()?,
    };
    Ok((key.extract()?, text))
}

/// Attaches to the daemon if one is named, running or restarting, and else to an engine in this process.
///
/// `settings` and `config_file` are an embedded engine's, and choose one. `thread_mode` is
/// "single", "serialized", "multi", or a level from MPI. `timeout` is the deadline, in seconds, of
/// operations that set none.
#[pyfunction]
#[pyo3(signature = (
    name = None, *, namespace = None, thread_mode = Mode::DEFAULT, engine = "auto", socket = None,
    config_file = None, settings = None, gpu = None, direct = true, idle = "adaptive",
    timeout = 30.0, depth = 1024,
))]
#[allow(clippy::too_many_arguments)]
pub fn attach<'py>(
    py: Python<'py>,
    name: Option<&str>,
    namespace: Option<&str>,
    thread_mode: Mode,
    engine: &str,
    socket: Option<PathBuf>,
    config_file: Option<PathBuf>,
    settings: Option<&Bound<'py, PyDict>>,
    gpu: Option<&Bound<'py, PyAny>>,
    direct: bool,
    idle: &str,
    timeout: f64,
    depth: i64,
) -> PyResult<Bound<'py, Client>> {
    let idles = [
        ("adaptive", Idle::default()),
        ("spin", Idle::Spin),
        ("sleep", Idle::Sleep),
    ];
    let negative = |_| invalid(format!("depth cannot be {depth}"));
    let depth = usize::try_from(depth).map_err(negative)?;
    let options = Options::new().direct(direct).depth(depth);
    let timeout = duration(timeout)?;
    let options = options.timeout(timeout).idle(choose("idle", idle, &idles)?);
    let options = name.into_iter().fold(options, Options::name);
    let options = namespace.into_iter().fold(options, Options::namespace);
    let options = gpu
        .map(ToString::to_string)
        .into_iter()
        .fold(options, Options::gpu);
    let engines = [
        ("auto", EngineChoice::Auto),
        ("daemon", EngineChoice::Daemon),
        ("embedded", EngineChoice::Embedded),
    ];
    let request = Request {
        options,
        engine: choose("engine", engine, &engines)?,
        socket,
        config_file,
        settings: settings
            .into_iter()
            .flatten()
            .map(setting)
            .collect::<PyResult<_>>()?,
        inline: None,
    };
    let lane = py
        .detach(|| request.attach(|| thread_mode.level()))
        .map_err(raise)?;
    let options = request
        .socket
        .into_iter()
        .fold(request.options, Options::socket);
    Client::new(py, lane, options, timeout)
}

/// An attached application, and its first lane.
#[pyclass(module = "corelane", frozen, extends = Lane)]
pub struct Client {
    /// The name that peers use.
    #[pyo3(get)]
    name: String,
    /// Whether the engine is in this process.
    #[pyo3(get)]
    embedded: bool,
    options: Options,
}

impl Client {
    fn new(
        py: Python<'_>,
        lane: AnyLane,
        options: Options,
        timeout: Duration,
    ) -> PyResult<Bound<'_, Self>> {
        let embedded = lane.is_embedded();
        let lane = Lane::new(py, lane, Arc::new(Sources::new()), timeout)?;
        let name = |turn: &Turn<'_>| Ok(on_lane!(turn, |lane| lane.client().name().into()));
        let name = lane.flights.get().with(py, name)?;
        let client = Self {
            name,
            embedded,
            options,
        };
        Bound::new(py, PyClassInitializer::from(lane).add_subclass(client))
    }
}

/// Makes a call that waits for the engine.
fn ask<R: Send, E: Into<corelane_dynamic::Failure> + Send>(
    client: &Bound<'_, Client>,
    call: impl FnOnce(&Turn<'_>) -> Result<R, E>,
) -> PyResult<R> {
    let (py, flights) = (client.py(), client.as_super().get().flights.get());
    flights.with(py, |turn| without_gil(py, || call(turn)).map_err(raise))
}

#[pymethods]
impl Client {
    /// Allocates a zeroed region of shared memory, the fastest kind.
    #[pyo3(signature = (nbytes, *, rights = "rwa", atomic_nic = None))]
    fn alloc<'py>(
        this: &Bound<'py, Self>,
        nbytes: usize,
        rights: &str,
        atomic_nic: Option<String>,
    ) -> PyResult<Bound<'py, Region>> {
        let options = region::options(rights, atomic_nic)?;
        let alloc = |turn: &Turn<'_>| on_lane!(turn, |it| it.client().alloc_with(nbytes, &options));
        Region::shared(this.py(), ask(this, alloc)?)
    }

    /// Registers anything contiguous that has the buffer protocol, DLPack or an array interface, without a copy, and
    /// keeps it alive. Peers get every right, or "r" if it is read-only. None touches GPU memory
    /// before the work that is now on `stream` has ended: by default the current one; False for none.
    #[pyo3(signature = (memory, *, rights = None, atomic_nic = None, stream = None))]
    fn register(
        this: &Bound<'_, Self>,
        memory: &Bound<'_, PyAny>,
        rights: Option<&str>,
        atomic_nic: Option<String>,
        stream: Option<Named>,
    ) -> PyResult<Region> {
        let (array, memory) = (memory, Memory::of(memory, stream)?);
        let (start, len, is_writable) = (memory.start(), memory.len, memory.is_writable);
        let rights = rights.unwrap_or(if is_writable { "rwa" } else { "r" });
        if !is_writable && rights.contains(['w', 'a']) {
            return Err(invalid("read-only memory can give peers only the right r"));
        }
        let sources = &this.as_super().get().sources;
        let source = memory.is_on_gpu.then(|| sources.add(array)).transpose()?;
        let stream = match (stream, &source) {
            (None, Some(source)) => source.first(array)?,
            _ => sources.choose(this.py(), stream, None)?,
        };
        let options = region::options(rights, atomic_nic)?.stream(stream);
        let region = ask(this, |turn| {
            // SAFETY: `memory` keeps the bytes. If they are read-only, neither the rights nor
            // `Region::for_operation` let anything write them.
            unsafe {
                on_lane!(turn, |it| it
                    .client()
                    .register_raw(start, len, memory, &options))
            }
        })?;
        Ok(Region::foreign(region, is_writable, source))
    }

    /// Opens a further lane, with rings, an address and a thread mode of its own.
    #[pyo3(signature = (thread_mode = Mode::DEFAULT))]
    fn open_lane<'py>(this: &Bound<'py, Self>, thread_mode: Mode) -> PyResult<Bound<'py, Lane>> {
        let lane = ask(this, |turn| turn.open_lane(thread_mode.level()))?;
        let Lane {
            sources, timeout, ..
        } = this.as_super().get();
        let lane = Lane::new(this.py(), lane, Arc::clone(sources), *timeout)?;
        Bound::new(this.py(), lane)
    }

    /// Attaches a further client, for any threads, with this one's engine and options.
    fn _attach_beside<'py>(
        this: &Bound<'py, Self>,
        namespace: &str,
        name: &str,
    ) -> PyResult<Bound<'py, Self>> {
        let options = this.get().options.clone().namespace(namespace).name(name);
        let lane = ask(this, |turn| turn.attach_beside(&options))?;
        Self::new(this.py(), lane, options, this.as_super().get().timeout)
    }
}
