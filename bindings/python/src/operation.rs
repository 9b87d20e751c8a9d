//! `Operation`, and the `Message` that a receive ends with.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use corelane::{Error, ErrorKind};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyStopIteration};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyGenericAlias, PyType};

use crate::errors::{in_destructor, raise};
use crate::flights::{Flights, Posted};
use crate::lane::duration;
use crate::outcome::{Ended, Kind};
use crate::package::{LOOP, UNSTARTED, running_loop};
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

/// Work that has been posted. Call `wait`, `await` it, or make a task of it. Dropping it does not
/// stop the work, whose failure is then logged.
#[pyclass(module = "corelane", frozen)]
pub struct Operation {
    flights: Py<Flights>,
    posted: Posted,
    /// Whether a wait has timed out, after which dropping a receive cancels it.
    was_left: AtomicBool,
    is_awaited: AtomicBool,
}

impl Operation {
    pub fn new(flights: &Bound<'_, Flights>, posted: Posted) -> PyResult<Py<Self>> {
        let (py, kind) = (flights.py(), posted.outcome.kind);
        let operation = Self {
            flights: flights.clone().unbind(),
            posted,
            was_left: false.into(),
            is_awaited: false.into(),
        };
        let operation = Py::new(py, operation)?;
        if matches!(kind, Kind::Recv | Kind::Read | Kind::Write)
            && let Some(event_loop) = running_loop(py)?
        {
            let module = UNSTARTED.get(py)?;
            module.call_method1(intern!(py, "note_post"), (event_loop, &operation))?;
        }
        Ok(operation)
    }

    /// Makes progress unless the operation has ended, and gives its end if it has.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<&Ended>> {
        if self.posted.outcome.get().is_none() {
            self.flights.get().poll(py)?;
        }
        Ok(self.posted.outcome.get())
    }

    fn result(&self, py: Python<'_>, ended: &Ended) -> PyResult<Py<PyAny>> {
        self.posted.outcome.never_log();
        ended.result.clone().map_err(raise)?;
        match self.posted.outcome.kind {
            Kind::Atomic => ended.value.into_py_any(py),
            Kind::Recv => Message {
                peer: Py::new(py, Peer(ended.peer.clone().expect("a message's sender")))?,
                tag: ended.tag,
                nbytes: ended.len,
                data: PyBytes::new(py, ended.data.as_deref().unwrap_or_default()).unbind(),
            }
            .into_py_any(py),
            _ => Ok(py.None()),
        }
    }

    fn request_stop(&self, py: Python<'_>) -> PyResult<()> {
        self.posted.outcome.never_log();
        match self.posted.outcome.get() {
            Some(_) => Ok(()),
            None => self.flights.get().stop(py, self.posted.id.into()),
        }
    }

    /// Stops the operation and waits for its end.
    ///
    /// This blocks the event loop. `gather` ends its caller's task as soon as one child has ended, so
    /// a child that yielded here could still be writing memory that the caller has given away.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        let (flights, outcome) = (self.flights.get(), &self.posted.outcome);
        self.request_stop(py)?;
        while outcome.get().is_none() {
            py.check_signals()?;
            flights.wait_a_while(py, outcome, Duration::MAX)?;
        }
        Ok(())
    }

    /// A coroutine's step: gives a future to sleep on, or raises the result.
    fn step<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.is_awaited.store(true, Relaxed);
        loop {
            if let Some(ended) = self.poll(py)? {
                return Err(PyStopIteration::new_err((self.result(py, ended)?,)));
            }
            let Posted { id, ticket, .. } = self.posted;
            let arguments = (&self.flights, ticket, u64::from(id));
            let waiter = LOOP
                .get(py)?
                .call_method1(intern!(py, "waiter"), arguments)?;
            // Another thread may have settled it before the loop began to watch.
            if self.posted.outcome.get().is_none() {
                return Ok(waiter);
            }
            waiter.call_method0(intern!(py, "cancel"))?;
        }
    }
}

/// An interruption matters more than a failure to cancel, but not more than a further interruption.
fn interrupted(py: Python<'_>, cause: PyErr, cancelled: PyResult<()>) -> PyErr {
    match cancelled {
        Err(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => error,
        _ => cause,
    }
}

#[pymethods]
impl Operation {
    /// Waits without the GIL, and gives the result or raises the failure. After `timeout` seconds it
    /// raises TimedOutError, and the operation goes on. Ctrl-C cancels the operation.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (flights, outcome) = (self.flights.get(), &self.posted.outcome);
        self.is_awaited.store(true, Relaxed);
        let limit = timeout.map(duration).transpose()?;
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut left = Duration::MAX;
        loop {
            // First, since a result that is given with a signal pending is lost to the caller.
            if let Err(signal) = py.check_signals() {
                return Err(interrupted(py, signal, self.abandon(py)));
            }
            if let Some(ended) = outcome.get() {
                return self.result(py, ended);
            }
            if left.is_zero() {
                self.was_left.store(true, Relaxed);
                let why =
                    "the wait timed out; the operation goes on, to be waited for or cancelled";
                let error = raise(Error::new(ErrorKind::TimedOut, why));
                error.value(py).setattr("outcome_is_unknown", true)?;
                return Err(error);
            }
            left = deadline.map_or(left, |it| it.saturating_duration_since(Instant::now()));
            flights.wait_a_while(py, outcome, left)?;
        }
    }

    /// Makes progress, and says whether the operation has ended.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.poll(py)?.is_some())
    }

    /// Stops the operation. It still ends: with CancelledError, or as it would have if that was too
    /// late.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        if self.flights.get().is_closed() {
            return Ok(());
        }
        if self.posted.outcome.kind == Kind::Recv {
            return self.abandon(py);
        }
        self.request_stop(py)?;
        self.poll(py).map(drop)
    }

    /// With `throw` and `close`, makes it a coroutine. So it hears of its task's cancellation even
    /// if the task had not started.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(&self, _value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.step(_value.py())
    }

    #[pyo3(signature = (exception, value = None, _traceback = None, /))]
    fn throw(
        &self,
        exception: Bound<'_, PyAny>,
        value: Option<Bound<'_, PyAny>>,
        _traceback: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let py = exception.py();
        let instance = value.filter(|value| value.is_instance_of::<PyBaseException>());
        let cause = PyErr::from_value(instance.unwrap_or(exception));
        Err(interrupted(py, cause, self.abandon(py)))
    }

    fn close(&self, py: Python<'_>) {
        // On a closed lane there is nothing left to stop.
        let _ = self.abandon(py);
    }

    #[getter]
    fn _is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    fn __await__(this: Py<Self>) -> Awaiting {
        Awaiting(this)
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

/// `recv().wait(timeout=…)` leaves a receive that nobody can wait for, which would swallow a message.
impl Drop for Operation {
    fn drop(&mut self) {
        let was_left = self.was_left.load(Relaxed);
        if was_left && self.posted.outcome.kind == Kind::Recv {
            in_destructor(|py| drop(self.cancel(py)));
        }
    }
}

/// An operation as the iterator that `await` asks for.
#[pyclass(module = "corelane._native", frozen)]
pub struct Awaiting(Py<Operation>);

#[pymethods]
impl Awaiting {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.get().step(py)
    }

    /// Lends it the operation's `send`, `throw` and `close`.
    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        self.0.getattr(py, name)
    }
}
