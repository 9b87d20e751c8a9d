//! Which CUDA stream a registration or a post follows. `corelane/_streams.py` asks the frameworks.

#![forbid(unsafe_code)]

use corelane::Stream;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBool;

use crate::package::STREAMS;

/// The argument `stream`, where it is not None.
#[derive(Clone, Copy)]
pub struct Named(pub Stream);

impl FromPyObject<'_, '_> for Named {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.cast::<PyBool>().is_ok_and(|flag| !flag.is_true()) {
            return Ok(Self(Stream::Unordered));
        }
        let handle = STREAMS
            .get(object.py())?
            .call_method1("handle", (object,))?;
        handle.extract().map(Stream::Cuda).map(Self)
    }
}

/// Tells the current stream of some GPU memory.
pub struct Source(Py<PyAny>);

fn stream_of(answer: Bound<'_, PyAny>) -> PyResult<Stream> {
    let handle: Option<usize> = answer.extract()?;
    Ok(handle.map_or(Stream::Default, Stream::Cuda))
}

impl Source {
    /// For an array that no client has registered yet.
    pub fn of(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let source = STREAMS.get(array.py())?.call_method1("Source", (array,))?;
        Ok(Self(source.unbind()))
    }

    pub fn current(&self, py: Python<'_>) -> PyResult<Stream> {
        stream_of(self.0.bind(py).call_method0(intern!(py, "current"))?)
    }

    /// The stream that the array's registration follows.
    pub fn first(&self, array: &Bound<'_, PyAny>) -> PyResult<Stream> {
        stream_of(self.0.bind(array.py()).call_method1("first", (array,))?)
    }
}

/// The sources of all the GPU memory that a client has registered. Its lanes share them.
pub struct Sources(PyOnceLock<Source>);

impl Sources {
    pub fn new() -> Self {
        Self(PyOnceLock::new())
    }

    pub fn add(&self, array: &Bound<'_, PyAny>) -> PyResult<Source> {
        let py = array.py();
        let all = match self.0.get(py) {
            Some(all) => all.0.bind(py).clone(),
            None => STREAMS.get(py)?.call_method0("Sources")?,
        };
        let source = all.call_method1("add", (array,))?;
        // Only now, as another thread may ask it at once. Of two firsts, either will do.
        let _ = self.0.set(py, Source(all.unbind()));
        Ok(Source(source.unbind()))
    }

    /// The stream for work on the memory of `source`, or else on none of a GPU's.
    pub fn choose(
        &self,
        py: Python<'_>,
        named: Option<Named>,
        source: Option<&Source>,
    ) -> PyResult<Stream> {
        match (named, source.or(self.0.get(py))) {
            (Some(Named(stream)), _) => Ok(stream),
            (None, Some(source)) => source.current(py),
            (None, None) => Ok(Stream::Default),
        }
    }
}
