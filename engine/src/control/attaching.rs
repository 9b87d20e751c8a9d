//! Attaching a client: its name, its GPU, and how the engine gets at its memory.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};

use corelane::abi::address::LaneName;
use corelane::abi::control::{Attach, Reply};
use corelane::abi::process::Process;
use corelane::abi::stage::Port;

use super::Control;
use super::clients::{Client, Life, Member, Reach};
use super::descriptors::{descriptor, explain};
use super::lending::Kept;
use super::siblings::Siblings;
use crate::placement::allowed_cpus_of;
use crate::plane::ClientId;

impl Control {
    pub(super) fn attach(
        &mut self,
        id: ClientId,
        attach: Attach,
        fds: &[OwnedFd],
    ) -> Result<(), String> {
        let name = LaneName {
            namespace: attach.namespace,
            name: attach.name,
            lane: 0,
        };
        name.check()?;
        if let Some(&holder) = self.names.get(&name) {
            // The holder may have died a moment ago.
            self.hear_client(holder);
        }
        let most = self.config.limits.clients as usize;
        if self.is_stopping {
            self.clients[&id].tell(Reply::Stopping);
            return Err("the engine is stopping".into());
        } else if self.names.len() >= most {
            return Err(format!(
                "the engine has {most} clients already; raise limits.clients"
            ));
        }
        let find_gpu = |gpu| {
            self.placement
                .client_gpu(gpu, attach.visible_devices.as_deref())
                .cloned()
        };
        let gpu = attach
            .gpu
            .as_deref()
            .map(find_gpu)
            .transpose()
            .map_err(|error| error.to_string())?;
        let client = self
            .clients
            .get_mut(&id)
            .expect("the client is being heard");
        let open = |fd: &OwnedFd| Port::open(fd.as_fd(), Arc::clone(client.channel.socket()));
        let port = descriptor(fds)
            .and_then(open)
            .map_err(|cause| explain("take a client", &cause))?;
        let claim = |siblings: &Siblings| {
            siblings.folder.claim(&name).unwrap_or_else(|cause| {
                tracing::warn!("other engines will not find {name}: {cause}");
                true
            })
        };
        if self.names.contains_key(&name) || !self.siblings.as_ref().is_none_or(claim) {
            return Err(format!(
                "a client named {name} is attached already; choose another name, or set \
                 CORELANE_NAMESPACE"
            ));
        }
        let member = Member {
            name: name.clone(),
            level: attach.level,
            allows_direct: attach.allows_direct,
            weight: self.config.limits.weights.of(&name.to_string()),
            gpu,
            cpus: client
                .pid
                .and_then(|pid| allowed_cpus_of(pid).ok())
                .unwrap_or_default(),
            port,
            reach: client.probe(attach.cookie.address, attach.cookie.value),
            locator: attach.locator,
            // An embedded engine is paused whenever its client is.
            table: (fds.get(1))
                .filter(|_| attach.allows_direct && !client.is_embedded)
                .and_then(Kept::new),
        };
        tracing::debug!("{name} has attached");
        client.life = Life::Attached(Box::new(member));
        client.tell(Reply::Attached {
            host: self.hosts.published().map(Into::into),
            in_flight: self.config.limits.in_flight,
        });
        self.names.insert(name, id);
        self.shared.directory.edit().attached.insert(id);
        Ok(())
    }
}

impl Client {
    /// Finds a way to the client's memory, where `address` holds `cookie`.
    fn probe(&self, address: u64, cookie: u128) -> Reach {
        static DENIED: Once = Once::new();
        // The engine's rights over another user's process are not that user's to borrow.
        let pid = self.pid.filter(|_| self.user.owns_engine);
        match pid {
            _ if self.is_embedded => Reach::InProcess,
            Some(pid) if (Process { pid, address }).read_cookie() == Some(cookie) => {
                Reach::ProcessVm(pid)
            }
            _ => {
                DENIED.call_once(|| {
                    tracing::info!(
                        "process_vm_readv cannot reach a client; the foreign memory of such \
                         clients is staged"
                    );
                });
                Reach::Staged
            }
        }
    }
}
