//! Lets go of the GIL around a call that cannot leave its thread, such as one on a lane's turn.

use pyo3::prelude::*;

/// Runs `work` on this thread, without the GIL. It must use no Python object.
pub fn without_gil<R: Send>(py: Python<'_>, work: impl FnOnce() -> R) -> R {
    struct SameThread<F>(F);
    // SAFETY: `detach` asks for `Send` only to keep Python's objects out, and no caller's closure
    // uses one.
    unsafe impl<F> Send for SameThread<F> {}
    let work = SameThread(work);
    py.detach(move || ({ work }.0)())
}
