//! Turns SIGTERM, SIGINT and SIGHUP into a request to stop.

use std::mem::MaybeUninit;
use std::sync::mpsc::{self, Receiver};
use std::{ptr, thread};

use super::{Failure, Outcome};

/// Gives the name of the first signal. A later SIGTERM or SIGINT ends the process at once, with
/// status 1; a terminal that closes may send SIGHUP twice. Under `nohup`, SIGHUP stays ignored.
///
/// Call it before any other thread starts: threads inherit the mask that keeps the signals away.
pub(super) fn stop_requests() -> Outcome<Receiver<&'static str>> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, all zeros is a valid `sigaction` to be filled in,
    // and the calls take only those two and valid numbers.
    let set = unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGTERM);
        libc::sigaddset(set.as_mut_ptr(), libc::SIGINT);
        let mut on_hangup: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, ptr::null(), &mut on_hangup);
        if on_hangup.sa_sigaction != libc::SIG_IGN {
            libc::sigaddset(set.as_mut_ptr(), libc::SIGHUP);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut());
        set.assume_init()
    };
    let next = move || {
        let mut signal = 0;
        // SAFETY: both pointers are to live, initialised values.
        unsafe { libc::sigwait(&set, &mut signal) };
        match signal {
            libc::SIGINT => "SIGINT",
            libc::SIGHUP => "SIGHUP",
            _ => "SIGTERM",
        }
    };
    let (sender, requests) = mpsc::channel();
    let watch = move || {
        let _ = sender.send(next());
        let second = std::iter::repeat_with(next)
            .find(|&signal| signal != "SIGHUP")
            .unwrap_or_default();
        let status = Failure::new(format!("stopped by a second signal, {second}")).report();
        // SAFETY: ends the process without running anything else in it.
        unsafe { libc::_exit(status.into()) }
    };
    let started = thread::Builder::new()
        .name("corelane-signal".into())
        .spawn(watch);
    started.map_err(|cause| Failure::new(format!("cannot start a thread: {cause}")))?;
    Ok(requests)
}
