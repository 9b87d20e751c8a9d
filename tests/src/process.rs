//! Child processes that are waited for with a deadline, and killed when their test ends.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus};
use std::thread;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::waiting::eventually;

/// A child whose standard error is kept. Dropping it kills it, and shows that if the test fails.
pub struct Process {
    child: Child,
    output: Option<File>,
    log: File,
}

impl Process {
    /// Starts `command`, with the standard output that it was given.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let (log, writer) = scratch();
        Self {
            child: command.stderr(writer).spawn().expect("the program starts"),
            output: None,
            log,
        }
    }

    /// Starts `command`, and keeps its standard output too.
    #[track_caller]
    pub fn capturing(command: &mut Command) -> Self {
        let (output, writer) = scratch();
        let mut process = Self::spawn(command.stdout(writer));
        process.output = Some(output);
        process
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The other end of a piped standard input.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is piped")
    }

    /// The other end of a piped standard output.
    pub fn stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("standard output is piped")
    }

    /// The standard output so far, if it is kept.
    pub fn output(&self) -> String {
        self.output.as_ref().map(contents).unwrap_or_default()
    }

    /// The standard error so far.
    pub fn log(&self) -> String {
        contents(&self.log)
    }

    /// Waits for a whole line of standard error that contains `fragment`.
    #[track_caller]
    pub fn await_log(&self, fragment: &str) -> String {
        eventually(fragment, || {
            let log = self.log();
            let mut lines = log.rsplit_once('\n')?.0.lines();
            lines.find(|line| line.contains(fragment)).map(Into::into)
        })
    }

    /// Waits until its first thread sleeps in a system call.
    #[track_caller]
    pub fn await_sleep(&self) {
        let thread = format!("/proc/{0}/task/{0}", self.id());
        eventually("a process to sleep", || {
            is_in_state(thread.as_ref(), 'S').then_some(())
        });
    }

    /// Sends SIGSTOP, and waits until every thread has stopped.
    #[track_caller]
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        eventually("a process to stop", || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.id())).ok()?;
            let mut threads = threads.flatten().map(|thread| thread.path());
            threads.all(|it| is_in_state(&it, 'T')).then_some(())
        });
    }

    /// Sends a signal. Do not call it after [`Process::has_ended`] has said yes.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child exists");
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("a child").is_some()
    }

    /// Waits for the end.
    #[track_caller]
    pub fn finish(mut self) -> Ended {
        Ended {
            status: eventually("a program to end", || {
                self.child.try_wait().expect("a child")
            }),
            output: self.output(),
            log: self.log(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("standard error of process {}:\n{}", self.id(), self.log());
        }
    }
}

/// Runs `command` to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Ended {
    Process::capturing(command).finish()
}

/// What a program left.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output, if that was kept.
    pub output: String,
    /// Its standard error.
    pub log: String,
}

impl Ended {
    /// Checks that it succeeded, and gives its output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.output
    }

    /// As [`Ended::success`], for an output of JSON.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).expect("the output is JSON")
    }

    /// Checks that it exited with `code` and that its standard error contains `fragment`.
    #[track_caller]
    pub fn failure(&self, code: i32, fragment: &str) {
        assert_eq!(self.status.code(), Some(code), "{self:#?}");
        assert!(self.log.contains(fragment), "no {fragment:?} in {self:#?}");
    }
}

/// Two handles of a nameless file.
fn scratch() -> (File, File) {
    let file = tempfile::tempfile().expect("a temporary file");
    (file.try_clone().expect("a descriptor"), file)
}

/// Reads without moving the offset, which the writer shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("an open file").len() as usize];
    file.read_exact_at(&mut bytes, 0)
        .expect("a file that only grows");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Whether the kernel gives `state` for the thread whose folder under `/proc` this is.
fn is_in_state(thread: &Path, state: char) -> bool {
    let stat = fs::read_to_string(thread.join("stat")).unwrap_or_default();
    stat.rsplit_once(") ")
        .is_some_and(|(_, fields)| fields.starts_with(state))
}

/// The CPUs that the calling thread may use.
pub fn allowed_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).expect("this thread's CPUs");
    let cpus = 0..rustix::thread::CpuSet::MAX_CPU;
    cpus.filter(|&cpu| allowed.is_set(cpu)).collect()
}
