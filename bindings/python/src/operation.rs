//! `Operation`, and the `Message` that a receive ends with.

#![forbid(unsafe_code)]

use corelane_dynamic::on_lane;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyGenericAlias, PyType};

use crate::errors::raise;
use crate::flights::{Ended, Flights, Posted};
use crate::peer::Peer;

/// A message or a notification.
#[pyclass(module = "corelane", frozen, get_all)]
pub struct Message {
    /// Who sent it.
    peer: Py<Peer>,
    /// Its tag.
    tag: u64,
    /// Its length.
    nbytes: usize,
    /// Its bytes; empty if the receive was given memory of its own.
    data: Py<PyBytes>,
}

#[pymethods]
impl Message {
    fn __repr__(&self) -> String {
        let (peer, Self { tag, nbytes, .. }) = (self.peer.get().__repr__(), self);
        format!("Message({nbytes} bytes from {peer}, tag {tag})")
    }
}

/// What an operation's success gives.
#[derive(Clone, Copy)]
pub enum Gives {
    Nothing,
    Word,
    Message,
}

/// Work that has been posted. Call `wait`, or `await` it. Dropping it does not stop the work.
#[pyclass(module = "corelane", frozen)]
pub struct Operation {
    pub flights: Py<Flights>,
    pub posted: Posted,
    pub gives: Gives,
}

impl Operation {
    fn result(&self, py: Python<'_>, ended: &Ended) -> PyResult<Py<PyAny>> {
        ended.result.clone().map_err(raise)?;
        match self.gives {
            Gives::Nothing => Ok(py.None()),
            Gives::Word => ended.value.into_py_any(py),
            Gives::Message => Message {
                peer: Py::new(py, Peer(ended.peer.clone().expect("a message's sender")))?,
                tag: ended.tag,
                nbytes: ended.len,
                data: PyBytes::new(py, ended.data.as_deref().unwrap_or_default()).unbind(),
            }
            .into_py_any(py),
        }
    }
}

#[pymethods]
impl Operation {
    /// Waits without the GIL, and gives the result or raises the failure. The operation's deadline
    /// ends the wait. Ctrl-C cancels the operation.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let outcome = &self.posted.outcome;
        loop {
            if let Some(ended) = outcome.get() {
                return self.result(py, ended);
            }
            if let Err(interruption) = py.check_signals() {
                // The interruption matters more than a failure to cancel.
                let _ = self.cancel(py);
                return Err(interruption);
            }
            self.flights.get().wait_a_while(py, outcome)?;
        }
    }

    /// Makes progress, and says whether the operation has ended.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        if self.posted.outcome.get().is_none() {
            self.flights.get().poll(py)?;
        }
        Ok(self.posted.outcome.get().is_some())
    }

    /// Stops the operation. It still ends: with CancelledError, or as it would have if that was too
    /// late.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let (flights, id) = (self.flights.get(), self.posted.id);
        if self.posted.outcome.get().is_some() || flights.is_closed() {
            return Ok(());
        }
        flights.with(py, |turn| Ok(on_lane!(turn, |lane| lane.cancel(id))))?;
        flights.poll(py)
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        let (operation, module) = (this.get(), this.py().import("corelane._loop")?);
        let arguments = (&this, &operation.flights, operation.posted.ticket);
        let finish = module.call_method1("finish", arguments)?;
        finish.call_method0("__await__")
    }

    #[classmethod]
    #[pyo3(signature = (result, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        result: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, result)
    }
}
