//! A listening socket and its entry in the file system, which a cleaner may remove and another
//! engine may then take.

#![forbid(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use corelane::abi::socket::Socket;

pub(super) struct SocketFile {
    pub socket: Socket,
    path: PathBuf,
    /// The socket holds its inode, so no other file can be given the same number.
    inode: (u64, u64),
}

fn inode(path: &Path) -> io::Result<(u64, u64)> {
    (path.symlink_metadata()).map(|file| (file.dev(), file.ino()))
}

impl SocketFile {
    pub fn listen(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::listen(&path, 0o600)?,
            inode: inode(&path)?,
            path,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the path still leads to this socket.
    pub fn is_in_place(&self) -> bool {
        inode(&self.path).is_ok_and(|found| found == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
