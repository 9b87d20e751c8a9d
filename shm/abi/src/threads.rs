//! What the kernel says that a thread is doing.

#![forbid(unsafe_code)]

use std::fs;

/// The state of a process's thread, as `ps` shows it, and the CPU that it last ran on.
pub fn state_and_cpu(pid: i32, thread: i32) -> Option<(char, usize)> {
    let text = fs::read(format!("/proc/{pid}/task/{thread}/stat")).ok()?;
    // The name before them may hold anything. They are the 3rd field and the 39th.
    let text = String::from_utf8_lossy(&text);
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    Some((
        fields.next()?.chars().next()?,
        fields.nth(35)?.parse().ok()?,
    ))
}

/// Whether a signal or a debugger has stopped the process.
pub fn is_stopped(pid: i32) -> bool {
    matches!(state_and_cpu(pid, pid), Some(('T' | 't', _)))
}

/// The name of a process's thread.
pub fn name(pid: i32, thread: i32) -> String {
    let name = fs::read(format!("/proc/{pid}/task/{thread}/comm")).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().into()
}
