//! Asking running engines for their accounts of themselves.

#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::abi::channel::{Channel, Incoming};
use corelane::abi::control::{Reply, Request};
use corelane::abi::poller::Poller;
use corelane::abi::socket::Socket;
use corelane::abi::{VERSION, folder, threads};
use serde_json::{Value, json};

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(10);
/// How often a silent engine's process is looked at.
const LOOK: Duration = Duration::from_millis(100);
/// Of the socket that each engine has in the runtime folder.
pub(crate) const EXTENSION: &str = "stat";

pub(crate) fn sockets_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION))
}

/// What [`Engine::stat`](crate::Engine::stat) gives, for the daemon at `socket`, or else where
/// clients would look for one. Unless the caller is its user or root, others' clients are left out.
pub fn stat(socket: Option<&Path>) -> Result<Value, Error> {
    Question::to_daemon(socket)?.answer()
}

/// What `corelane stat --json` prints: [`stat`], or with no daemon the account of one of this user's
/// embedded engines. The list `other_engines` has those of all the user's other engines on the host, and
/// `silent_engines` the `pid` and the `error` of each that does not answer. It fails if none answers.
pub fn stat_all(socket: Option<&Path>) -> Result<Value, Error> {
    let Census {
        engines,
        silent,
        absence,
    } = Census::take(socket);
    let mut engines = engines.into_iter();
    let Some(mut first) = engines.next() else {
        let error = silent
            .into_iter()
            .next()
            .map(|(_, error)| error)
            .or(absence);
        return Err(error.expect("the daemon answers, is silent or is absent"));
    };
    let silent = silent
        .iter()
        .map(|(pid, error)| json!({"pid": pid, "error": error.to_string()}));
    first["other_engines"] = engines.collect();
    first["silent_engines"] = silent.collect();
    Ok(first)
}

/// The answers of all of a user's engines.
pub(crate) struct Census {
    /// The daemon's comes first.
    pub engines: Vec<Value>,
    /// Each with its process.
    pub silent: Vec<(Option<i32>, Error)>,
    /// Why the daemon could not be asked.
    pub absence: Option<Error>,
}

impl Census {
    pub fn take(socket: Option<&Path>) -> Self {
        let (mut questions, absence) = match Question::to_daemon(socket) {
            Ok(question) => (vec![question], None),
            Err(absence) => (Vec::new(), Some(absence)),
        };
        let mut paths: Vec<_> = sockets_in(&folder::runtime_folder()).collect();
        paths.sort();
        // Anyone may have made a folder under /tmp.
        let user = rustix::process::geteuid().as_raw();
        let is_own = |it: &Socket| it.peer_credentials().is_ok_and(|(uid, _)| uid == user);
        let sockets = paths.iter().filter_map(|path| Socket::connect(path).ok());
        let (mut engines, mut silent) = (Vec::<Value>::new(), Vec::new());
        for socket in sockets.filter(is_own) {
            match Question::new(socket, false) {
                Ok(question) => questions.push(question),
                Err(error) => silent.push((None, error)),
            }
        }
        for question in questions {
            match question.answer() {
                Ok(stat) if engines.iter().all(|it| it["engine"] != stat["engine"]) => {
                    engines.push(stat);
                }
                Err(error) if silent.iter().all(|(pid, _)| *pid != question.pid) => {
                    silent.push((question.pid, error));
                }
                _ => {}
            }
        }
        Self {
            engines,
            silent,
            absence,
        }
    }
}

struct Question {
    channel: Channel,
    poller: Arc<Poller>,
    pid: Option<i32>,
    asked: Instant,
}

fn failed(cause: io::Error) -> Error {
    Error::failure(format!("cannot ask the engine: {cause}"))
}

impl Question {
    fn to_daemon(socket: Option<&Path>) -> Result<Self, Error> {
        Self::new(folder::connect(socket).map_err(Error::failure)?, true)
    }

    fn new(socket: Socket, needs_greeting: bool) -> Result<Self, Error> {
        let pid = socket.peer_credentials().map_err(failed)?.1;
        let poller = Arc::new(Poller::new().map_err(failed)?);
        let channel = Channel::new(socket, &poller, 0).map_err(failed)?;
        if needs_greeting {
            channel.send(&Request::Hello { version: VERSION }, Vec::new());
        }
        channel.send(&Request::Stat, Vec::new());
        let asked = Instant::now();
        Ok(Self {
            channel,
            poller,
            pid,
            asked,
        })
    }

    fn answer(&self) -> Result<Value, Error> {
        loop {
            let why = match self.channel.receive() {
                Incoming::Message(Reply::Stat, mut fds) if !fds.is_empty() => {
                    let mut text = Vec::new();
                    File::from(fds.remove(0))
                        .read_to_end(&mut text)
                        .map_err(failed)?;
                    let fields = serde_json::from_slice(&text).map(Value::Object);
                    return fields.map_err(|cause| failed(cause.into()));
                }
                Incoming::Message(Reply::Refused { reason }, _) => reason,
                Incoming::Nothing => match self.pid.filter(|&pid| threads::is_stopped(pid)) {
                    Some(pid) if self.asked.elapsed() >= LOOK => format!(
                        "the engine in process {pid} ({}) is paused, by a signal or a debugger; \
                         continue it with \"kill -CONT {pid}\"",
                        threads::name(pid, pid)
                    ),
                    _ if self.asked.elapsed() >= PATIENCE => {
                        format!("the engine did not answer within {PATIENCE:?}; is it paused?")
                    }
                    _ => {
                        self.poller.wait(Some(LOOK), |_| ());
                        continue;
                    }
                },
                _ => "the engine closed the connection without an answer".into(),
            };
            return Err(Error::failure(why));
        }
    }
}
