//! Where engines keep their sockets, and how a client finds one.

#![forbid(unsafe_code)]

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use super::socket::{Socket, check_path};

/// The daemon's socket within the runtime folder.
pub const SOCKET_NAME: &str = "engine.sock";
const SYSTEM_SOCKET: &str = "/run/corelane/engine.sock";

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(Into::into)
}

/// This user's runtime folder, which may not exist yet.
pub fn runtime_folder() -> PathBuf {
    match variable("XDG_RUNTIME_DIR") {
        Some(folder) => folder.join("corelane"),
        None => format!("/tmp/corelane-{}", rustix::process::geteuid().as_raw()).into(),
    }
}

/// Makes `folder` if it is missing, and checks that it is this user's alone.
pub fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    check_private(folder)
}

/// Anyone can make a folder under `/tmp`, and could plant a socket in it.
fn check_private(folder: &Path) -> io::Result<()> {
    let found = folder.symlink_metadata()?;
    let is_ours = found.uid() == rustix::process::geteuid().as_raw();
    if found.is_dir() && is_ours && found.mode() & 0o022 == 0 {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{} is not a folder that only this user can write to; remove it, or set XDG_RUNTIME_DIR",
        folder.display()
    )))
}

/// The file that the daemon at `socket` touches every second, and leaves behind.
pub fn heartbeat_file(socket: &Path) -> PathBuf {
    let mut name = socket.as_os_str().to_owned();
    name.push(".alive");
    name.into()
}

/// How long ago a daemon last ran at one of the default places, to within a second, whether it then
/// stopped or crashed.
pub fn daemon_last_seen() -> Option<Duration> {
    let folder = runtime_folder();
    let own = check_private(&folder).map(|()| folder.join(SOCKET_NAME));
    let age = |socket: PathBuf| {
        let touched = heartbeat_file(&socket).metadata().ok()?.modified().ok()?;
        // The clock may have been set back since.
        Some(touched.elapsed().unwrap_or_else(|ahead| ahead.duration()))
    };
    let sockets = own.into_iter().chain([SYSTEM_SOCKET.into()]);
    sockets.filter_map(age).min()
}

/// Connects to the engine at `socket`, else at `CORELANE_SOCKET`, else at the default places.
/// The error says where it looked and what to do.
pub fn connect(socket: Option<&Path>) -> Result<Socket, String> {
    let attempts = match socket
        .map(Into::into)
        .or_else(|| variable("CORELANE_SOCKET"))
    {
        Some(path) => vec![(path, Ok(()))],
        None => {
            let folder = runtime_folder();
            let own = folder.join(SOCKET_NAME);
            let checked = check_path(&own).and_then(|()| check_private(&folder));
            vec![(own, checked), (SYSTEM_SOCKET.into(), Ok(()))]
        }
    };
    let (mut places, mut too_long) = (Vec::new(), None);
    for (path, checked) in attempts {
        let error = match checked.and_then(|()| Socket::connect(&path)) {
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        let path = path.display();
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                places.push(path.to_string());
            }
            io::ErrorKind::InvalidFilename => {
                too_long = Some(format!(
                    "{error}; set CORELANE_SOCKET to a shorter path, for the engine and its clients"
                ));
            }
            io::ErrorKind::PermissionDenied => {
                return Err(format!(
                    "the engine at {path} is another user's; its engine.group must name a group \
                     of yours"
                ));
            }
            _ => return Err(format!("cannot connect to an engine at {path}: {error}")),
        }
    }
    Err(too_long.unwrap_or_else(|| {
        format!(
            "no engine is running at {}; start one with \"corelane run\", or set CORELANE_SOCKET",
            places.join(" or ")
        )
    }))
}
