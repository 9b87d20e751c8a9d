//! Turns failures into the exceptions of `corelane/_errors.py`.

#![forbid(unsafe_code)]

use corelane_dynamic::Failure;
use pyo3::prelude::*;

fn exception(class: &str, text: String, outcome_is_unknown: bool) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("corelane._errors")?;
        let class = errors.getattr(class).or_else(|_| errors.getattr("Error"))?;
        let exception = class.call1((text,))?;
        exception.setattr("outcome_is_unknown", outcome_is_unknown)?;
        Ok(PyErr::from_value(exception))
    })
    .unwrap_or_else(|error| error)
}

/// Each kind's class is named after it.
pub fn raise<F: Into<Failure>>(failure: F) -> PyErr {
    let failure = failure.into();
    let text = failure.to_string();
    match failure {
        Failure::Library(error) => {
            let class = format!("{:?}Error", error.kind()).replace("SystemError", "ResourceError");
            exception(&class, text, error.outcome_is_unknown())
        }
        Failure::ThreadMode(_) => exception("ThreadModeError", text, false),
        Failure::Config(_) => exception("ConfigError", text, false),
    }
}

pub fn invalid(why: impl Into<String>) -> PyErr {
    raise(Failure::invalid(why))
}

pub fn closed(what: &str) -> PyErr {
    exception("ClosedError", format!("the {what} is closed"), false)
}

/// Logs through Python's `logging`, as "corelane".
pub fn warn(py: Python<'_>, text: String) {
    let log = || {
        let logger = py
            .import("logging")?
            .call_method1("getLogger", ("corelane",))?;
        logger.call_method1("warning", ("%s", &text))
    };
    // Nothing can be imported while the interpreter shuts down.
    if log().is_err() {
        eprintln!("{text}");
    }
}

/// Runs Python code from a destructor, which may have been called while an exception is under way.
pub fn in_destructor(work: impl FnOnce(Python<'_>)) {
    Python::try_attach(|py| {
        let under_way = PyErr::take(py);
        work(py);
        if let Some(exception) = under_way {
            exception.restore(py);
        }
    });
}
