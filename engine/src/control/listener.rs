//! The daemon's attach socket.

use std::ffi::CString;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use corelane::abi::folder;
use corelane::abi::socket::{Socket, check_path};

use super::descriptors::Spare;
use super::folder::lock;
use super::socket_file::SocketFile;
use crate::Error;

pub(super) struct Listener {
    pub file: SocketFile,
    spare: Spare,
}

pub(crate) fn attach_socket(settings: &corelane_config::Engine) -> PathBuf {
    let default = || folder::runtime_folder().join(folder::SOCKET_NAME);
    settings.socket.clone().unwrap_or_else(default)
}

pub(crate) fn check_group(settings: &corelane_config::Engine) -> Result<(), Error> {
    settings
        .group
        .as_deref()
        .map(group_id)
        .transpose()
        .map(drop)
}

impl Listener {
    pub fn bind(settings: &corelane_config::Engine) -> Result<Self, Error> {
        let group = settings.group.as_deref().map(group_id).transpose()?;
        let path = attach_socket(settings);
        check_path(&path)
            .map_err(|cause| Error::bad_config(format!("{cause}; set engine.socket")))?;
        let failed =
            |cause| Error::failure(format!("cannot listen at {}: {cause}", path.display()));
        let parent = path
            .parent()
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(Path::new("."));
        match parent == folder::runtime_folder() && (settings.socket.is_none() || !parent.exists())
        {
            true => folder::make_private(parent),
            false => fs::create_dir_all(parent),
        }
        .map_err(failed)?;
        // Two engines that start at once must not both take a stale socket for theirs.
        let _lock = lock(parent);
        if let Ok(found) = path.symlink_metadata() {
            if !found.file_type().is_socket() {
                return Err(Error::failure(format!(
                    "{} exists and is not a socket; move it, or set engine.socket",
                    path.display()
                )));
            }
            match Socket::connect(&path).map_err(|error| error.kind()) {
                Err(io::ErrorKind::ConnectionRefused) => fs::remove_file(&path).map_err(failed)?,
                _ => {
                    return Err(Error::failure(format!(
                        "an engine is already running at {}; stop it, add --replace, or give this one another \
                         CORELANE_SOCKET",
                        path.display()
                    )));
                }
            }
        }
        let listener = Self {
            file: SocketFile::listen(path.clone()).map_err(failed)?,
            spare: Spare::new(),
        };
        if group.is_some() {
            chown(&path, None, group).map_err(failed)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o660)).map_err(failed)?;
        }
        Ok(listener)
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn accept(&mut self) -> Option<Socket> {
        self.spare.accept(&self.file.socket)
    }
}

fn group_id(group: &str) -> Result<u32, Error> {
    let by_name = || {
        let name = CString::new(group).ok()?;
        let mut entry = std::mem::MaybeUninit::<libc::group>::uninit();
        let (mut strings, mut found) = (vec![0; 1 << 20], std::ptr::null_mut());
        // SAFETY: each pointer is to a live value of the stated size, and `found` is read only if
        // the call pointed it at `entry`, which it then has filled.
        unsafe {
            libc::getgrnam_r(
                name.as_ptr(),
                entry.as_mut_ptr(),
                strings.as_mut_ptr(),
                strings.len(),
                &mut found,
            );
            found.as_ref().map(|entry| entry.gr_gid)
        }
    };
    let unknown = || Error::bad_config(format!("engine.group: this host has no group {group:?}"));
    group.parse().ok().or_else(by_name).ok_or_else(unknown)
}
