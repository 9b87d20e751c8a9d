//! A child process that talks in lines, and never outlives its handle or this process.

use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::Usage;

pub struct Child {
    name: String,
    process: process::Child,
    output: BufReader<ChildStdout>,
    patience: Option<Duration>,
}

impl Child {
    /// Starts `command`; errors call it `name`. It is killed when the calling thread ends.
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut process = started.with_context(|| format!("cannot start {name}"))?;
        Ok(Self {
            name: name.into(),
            output: BufReader::new(process.stdout.take().expect("it was piped")),
            process,
            patience: None,
        })
    }

    /// Limits the wait for each line, for a program that has no deadlines of its own.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// The next line of its output, or `None` once it has ended well.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        if let Some(patience) = self.patience.filter(|_| self.output.buffer().is_empty()) {
            let mut output = [PollFd::new(self.output.get_ref(), PollFlags::IN)];
            let ready = poll(&mut output, Some(&Timespec::try_from(patience)?))?;
            ensure!(ready > 0, "{} was silent for {patience:?}", self.name);
        }
        let mut line = String::new();
        if self.output.read_line(&mut line)? > 0 {
            return Ok(Some(line.trim_end().into()));
        }
        let status = self.process.wait()?;
        match status.code() {
            Some(0) => Ok(None),
            Some(2) => bail!(Usage(format!("{} refused its settings", self.name))),
            _ => bail!("{} failed ({status})", self.name),
        }
    }

    /// Skips to the line that contains `marker`, and returns what follows that.
    pub fn after(&mut self, marker: &str) -> Result<String> {
        let mut last = String::new();
        loop {
            let line = self.line();
            last = line.with_context(|| format!("no {marker:?} came after {last:?}"))?;
            if let Some((_, rest)) = last.split_once(marker) {
                return Ok(rest.into());
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Only for a child that has not been seen to end, whose id is therefore still its own.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.process.try_wait()?.is_some())
    }

    /// Kills it and waits for its end. It is an error if it had ended by itself.
    pub fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        let status = self.process.wait()?;
        ensure!(
            status.signal() == Some(libc::SIGKILL),
            "{} failed ({status})",
            self.name
        );
        Ok(())
    }

    /// A line that it has to print.
    pub fn line(&mut self) -> Result<String> {
        let line = self.next_line()?;
        line.with_context(|| format!("{} ended early", self.name))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
