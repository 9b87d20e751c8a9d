//! Moves bytes between the standard streams and a region, with no buffer in between.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use corelane::{View, ViewMut};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// If `stream` is a pipe, lets a system call move more than its usual 64 KiB.
pub(super) fn widen(stream: impl AsFd) {
    // SAFETY: takes a live descriptor and a number. A refusal changes nothing.
    unsafe { libc::fcntl(stream.as_fd().as_raw_fd(), libc::F_SETPIPE_SZ, 1 << 20) };
}

/// Reads what standard input has now: `None` if that is nothing, and 0 at its end.
pub(super) fn read(into: ViewMut<'_>) -> io::Result<Option<usize>> {
    let stdin = io::stdin();
    let mut watched = [PollFd::new(&stdin, PollFlags::IN)];
    if !poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0) {
        return Ok(None);
    }
    // SAFETY: the view is writable for its length, and only the kernel touches it.
    moved(unsafe { libc::read(stdin.as_raw_fd(), into.as_ptr().cast(), into.len()) })
}

/// Waits until standard input or `other` is readable.
pub(super) fn await_input(other: BorrowedFd<'_>) {
    let stdin = io::stdin();
    let mut watched = [stdin.as_fd(), other].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = poll(&mut watched, None);
}

/// Writes all of `data` to standard output, even if that does not block.
pub(super) fn write(mut data: View<'_>) -> io::Result<()> {
    let stdout = io::stdout();
    while !data.is_empty() {
        // SAFETY: the view is readable for its length, and only the kernel touches it.
        let count = unsafe { libc::write(stdout.as_raw_fd(), data.as_ptr().cast(), data.len()) };
        match moved(count)? {
            Some(0) => return Err(io::ErrorKind::WriteZero.into()),
            Some(count) => {
                data = data
                    .get(count, data.len() - count)
                    .expect("the rest of a view")
            }
            None => drop(poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None)),
        }
    }
    Ok(())
}

/// The result of a `read` or `write`; `None` asks for another attempt.
fn moved(count: isize) -> io::Result<Option<usize>> {
    if let Ok(count) = usize::try_from(count) {
        return Ok(Some(count));
    }
    let error = io::Error::last_os_error();
    match error.kind() {
        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock => Ok(None),
        _ => Err(error),
    }
}
