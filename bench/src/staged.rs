//! `--staged`: a process that may not read or write another's memory, as in a container.

use std::io;

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// Makes `process_vm_readv` and `process_vm_writev` fail on this thread and those that it starts.
pub fn deny_access_to_other_processes() -> Result<()> {
    let step = |code: u32, k: u32, jt: u8| sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let skip_if = |call: libc::c_long, steps| step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, steps);
    let mut steps = [
        // The call's number is the first word that a filter sees.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        skip_if(libc::SYS_process_vm_readv, 2),
        skip_if(libc::SYS_process_vm_writev, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(
            BPF_RET | BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ),
    ];
    let program = sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program, which is alive.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).context("--staged needs seccomp"),
    }
}
