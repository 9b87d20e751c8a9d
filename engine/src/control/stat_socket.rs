//! The socket `ID.stat` in the runtime folder, by which its user finds any engine and asks it for `stat`.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::{fs, io};

use corelane::abi::folder::{make_private, runtime_folder};
use corelane::abi::poller::Poller;
use corelane::abi::socket::Socket;

use super::clients::Life;
use super::descriptors::Spare;
use super::folder::lock;
use super::socket_file::SocketFile;
use super::{Control, STAT};
use crate::net::EngineId;
use crate::plane::ClientId;
use crate::stat::{EXTENSION, sockets_in};

pub(super) struct StatSocket {
    folder: PathBuf,
    file: Option<SocketFile>,
    spare: Spare,
}

impl StatSocket {
    pub fn new(id: EngineId, poller: &Poller) -> Self {
        let mut socket = Self {
            folder: runtime_folder(),
            file: None,
            spare: Spare::new(),
        };
        if let Err(cause) = socket.listen(id, poller) {
            tracing::info!("\"corelane stat\" will not find this engine by itself: {cause}");
        }
        socket
    }

    /// Also removes the sockets that killed engines have left.
    fn listen(&mut self, id: EngineId, poller: &Poller) -> io::Result<()> {
        make_private(&self.folder)?;
        let _lock = lock(&self.folder);
        for path in sockets_in(&self.folder) {
            if Socket::connect(&path).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
            {
                let _ = fs::remove_file(path);
            }
        }
        let file = SocketFile::listen(self.folder.join(format!("{id}.{EXTENSION}")))?;
        poller.add(&file.socket, STAT)?;
        self.file = Some(file);
        Ok(())
    }

    /// Puts the socket back if a cleaner has removed it. A failure is tried again the next time.
    pub fn restore(&mut self, id: EngineId, poller: &Poller) {
        if self.file.as_ref().is_some_and(|file| !file.is_in_place()) {
            let _ = self.listen(id, poller);
        }
    }
}

impl Control {
    pub(super) fn accept_onlooker(&mut self) {
        let StatSocket { file, spare, .. } = &mut self.stat_socket;
        if let Some(socket) = file.as_ref().and_then(|file| spare.accept(&file.socket)) {
            let id = ClientId(self.tokens_used);
            self.welcome(socket, false);
            let client = self.clients.get_mut(&id);
            if let Some(client) = client.filter(|it| matches!(it.life, Life::Connected)) {
                client.life = Life::Onlooker;
            }
        }
    }
}
