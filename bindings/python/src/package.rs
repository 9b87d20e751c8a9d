//! The Python modules that the native one calls. Each is imported when it is first needed.

#![forbid(unsafe_code)]

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub struct Module(&'static str, PyOnceLock<Py<PyModule>>);

pub static ARRAYS: Module = Module("corelane._arrays", PyOnceLock::new());
pub static EXIT: Module = Module("corelane._exit", PyOnceLock::new());
pub static GATHERED: Module = Module("corelane._gathered", PyOnceLock::new());
pub static LOOP: Module = Module("corelane._loop", PyOnceLock::new());
pub static PAGES: Module = Module("corelane._pages", PyOnceLock::new());
pub static STREAMS: Module = Module("corelane._streams", PyOnceLock::new());
pub static UNSTARTED: Module = Module("corelane._unstarted", PyOnceLock::new());

impl Module {
    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyModule>> {
        let import = || py.import(self.0).map(Bound::unbind);
        Ok(self.1.get_or_try_init(py, import)?.bind(py))
    }
}

/// The event loop that runs on this thread. A program that has not imported asyncio is spared that.
pub fn running_loop(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static FIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let name = pyo3::intern!(py, "asyncio");
    if FIND.get(py).is_none() && !MODULES.import(py, "sys", "modules")?.contains(name)? {
        return Ok(None);
    }
    let found = FIND.import(py, "asyncio", "_get_running_loop")?.call0()?;
    Ok((!found.is_none()).then_some(found))
}
