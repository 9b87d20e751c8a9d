//! A daemon in this process, and a client of it that does without the library.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use corelane::abi::control::{Reply, Request};
use corelane::abi::socket::{MAX_MESSAGE, Received, Socket};
use corelane::{Client, Op, Options};
use corelane_engine::{Config, Engine};
use rustix::event::{PollFd, PollFlags, poll};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(60);

/// Keeps the engines of this process away from the user's others. Call it before starting one.
pub fn private_runtime_folder() -> &'static Path {
    static FOLDER: std::sync::OnceLock<std::path::PathBuf> = std::sync::OnceLock::new();
    FOLDER.get_or_init(|| {
        // Beside the program, as nothing removes it.
        let folder = std::env::current_exe()
            .expect("the program's path")
            .with_extension("run");
        // SAFETY: only the standard library, which locks it, reads the environment in this process.
        unsafe { std::env::set_var("XDG_RUNTIME_DIR", &folder) };
        folder
    })
}

/// The engine, and a correct client, which nothing that a stranger does may harm.
pub struct Daemon {
    pub bystander: Client,
    engine: Engine,
    pub namespace: String,
    _folder: TempDir,
}

impl Daemon {
    pub fn start(target: &str) -> Self {
        private_runtime_folder();
        let (folder, mut config) = (TempDir::new().expect("a folder"), Config::default());
        config.engine.socket = Some(folder.path().join("socket"));
        for (key, value) in [("select.transports", "shm"), ("engine.idle", "sleep")] {
            config.set(key, value).expect("a setting");
        }
        let engine = Engine::daemon(&config).expect("an engine");
        let namespace = format!("{target}-{}", std::process::id());
        let options = Options::new().namespace(&namespace).name("bystander");
        let options = options.idle(corelane::Idle::Sleep).timeout(PATIENCE);
        Self {
            bystander: engine.attach(&options).expect("attaching"),
            engine,
            namespace,
            _folder: folder,
        }
    }

    pub fn connect(&self) -> Stranger {
        let socket = self.engine.socket().expect("a daemon has a socket");
        Stranger(Socket::connect(socket).expect("connecting"))
    }

    pub fn expect_service(&self) {
        self.bystander
            .run(Op::nop())
            .expect("the engine serves others");
    }
}

/// Waits until one of `fds` is readable.
pub fn await_input<const N: usize>(fds: [BorrowedFd<'_>; N]) {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let patience = PATIENCE.try_into().expect("a short time");
    assert_ne!(poll(&mut fds, Some(&patience)), Ok(0), "the engine hangs");
}

pub struct Stranger(pub Socket);

impl Stranger {
    /// Sends a request; the engine may have hung up already.
    pub fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) {
        let _ = self
            .0
            .send(&serde_json::to_vec(request).expect("plain data"), fds);
    }

    /// The next reply, or `None` once the engine has hung up.
    pub fn hear(&self) -> Option<(Reply, Vec<OwnedFd>)> {
        loop {
            match self.0.receive(&mut [0; MAX_MESSAGE]) {
                Received::Message(bytes, fds) => {
                    return Some((serde_json::from_slice(bytes).expect("a reply"), fds));
                }
                Received::Closed => return None,
                Received::Nudge | Received::Nothing => await_input([self.0.as_fd()]),
            }
        }
    }

    /// Stops talking, and waits for the engine to let go of all that this client had.
    pub fn leave(self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
        while self.hear().is_some() {}
    }
}
