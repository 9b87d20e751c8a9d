//! Turns SIGTERM and SIGINT into a request to stop.

use std::mem::MaybeUninit;
use std::sync::mpsc::{self, Receiver};
use std::{ptr, thread};

use super::{Failure, Outcome};

/// Gives the name of the first signal. A second one ends the process at once, with status 1.
///
/// Call it before any other thread starts: threads inherit the mask that keeps the signals away.
pub(super) fn stop_requests() -> Outcome<Receiver<&'static str>> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and the rest take only it and valid numbers.
    let set = unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGTERM);
        libc::sigaddset(set.as_mut_ptr(), libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut());
        set.assume_init()
    };
    let next = move || {
        let mut signal = 0;
        // SAFETY: both pointers are to live, initialised values.
        unsafe { libc::sigwait(&set, &mut signal) };
        if signal == libc::SIGINT {
            "SIGINT"
        } else {
            "SIGTERM"
        }
    };
    let (sender, requests) = mpsc::channel();
    let watch = move || {
        let _ = sender.send(next());
        let status = Failure::new(format!("stopped by a second signal, {}", next())).report();
        // SAFETY: ends the process without running anything else in it.
        unsafe { libc::_exit(status.into()) }
    };
    let started = thread::Builder::new()
        .name("corelane-signal".into())
        .spawn(watch);
    started.map_err(|cause| Failure::new(format!("cannot start a thread: {cause}")))?;
    Ok(requests)
}
