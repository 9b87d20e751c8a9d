//! Clients: their requests, their lanes, and their leaving. All that a client sends is untrusted.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};
use std::{io, mem};

use corelane::ThreadLevel;
use corelane::abi::VERSION;
use corelane::abi::address::{Address, LaneName};
use corelane::abi::channel::{Channel, Incoming};
use corelane::abi::control::{Attach, Reply, Request};
use corelane::abi::duplex::{self, Side};
use corelane::abi::memory::Process;
use corelane::abi::socket::Socket;
use corelane::abi::stage::Port;
use corelane_drivers::transport::RouteId;
use rustix::io::Errno;

use super::Control;
use super::regions::Registered;
use super::users::User;
use crate::placement::{CpuSet, GpuSite, allowed_cpus_of};
use crate::plane::{ClientId, Command, LaneKey, NewLane, Traffic};

/// Requests taken from one client before the others get their turn.
const REQUESTS_A_TURN: usize = 64;
/// The most direct links that `stat` lists for one client.
const MOST_LINKS: usize = 1 << 14;

pub(super) struct Client {
    pub channel: Channel,
    pub user: User,
    pub pid: Option<i32>,
    is_embedded: bool,
    pub life: Life,
    pub lanes: BTreeMap<u32, Lane>,
    pub regions: HashMap<u128, Registered>,
    pub region_bytes: u64,
    /// The lane and the peer of each direct link, as the client reports them.
    pub links: BTreeMap<u64, (u32, Address)>,
}

pub(super) enum Life {
    Connected,
    Greeted,
    Attached(Box<Member>),
    /// Its socket stays open until its regions have been let go of, and then says this.
    Leaving(String),
}

pub(super) struct Member {
    /// The name of its first lane.
    pub name: LaneName,
    pub level: ThreadLevel,
    pub allows_direct: bool,
    pub gpu: Option<GpuSite>,
    pub cpus: CpuSet,
    pub port: Arc<Port>,
    pub reach: Reach,
}

/// How the engine gets at a client's foreign memory.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    InProcess,
    ProcessVm(i32),
    Staged,
}

pub(super) struct Lane {
    pub id: u64,
    pub core: usize,
    pub traffic: Arc<Traffic>,
}

impl Client {
    pub fn member(&self) -> Option<&Member> {
        match &self.life {
            Life::Attached(member) => Some(member),
            _ => None,
        }
    }

    pub fn tell(&self, reply: Reply) {
        self.channel.send(&reply, Vec::new());
    }
}

pub(super) fn explain(doing: &str, cause: &io::Error) -> String {
    let remedy = match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => "; raise its limit with \"ulimit -n\" or LimitNOFILE",
        _ => "",
    };
    format!("the engine cannot {doing}: {cause}{remedy}")
}

/// The one descriptor of a request. The kernel drops it if this process has no room for it.
pub(super) fn descriptor(fds: &[OwnedFd]) -> io::Result<&OwnedFd> {
    fds.first().ok_or(Errno::MFILE.into())
}

impl Control {
    pub(super) fn accept_clients(&mut self) {
        for _ in 0..REQUESTS_A_TURN {
            let Some(socket) = self
                .listener
                .as_mut()
                .and_then(|listener| listener.accept())
            else {
                return;
            };
            self.welcome(socket, false);
        }
    }

    pub(super) fn welcome(&mut self, socket: Socket, is_embedded: bool) {
        let id = ClientId(self.new_token());
        let Ok((uid, pid)) = socket.peer_credentials() else {
            return;
        };
        let Ok(channel) = Channel::new(socket, &self.poller, id.0) else {
            return;
        };
        let (lanes, regions, links) = Default::default();
        let client = Client {
            channel,
            user: User::new(uid),
            pid,
            is_embedded,
            life: Life::Connected,
            lanes,
            regions,
            region_bytes: 0,
            links,
        };
        self.clients.insert(id, client);
        // Some room is left for `stat`, and for telling a client why it cannot attach.
        if self.clients.len() > self.config.limits.clients as usize + 256 {
            self.dismiss(
                id,
                "the engine has too many connections; raise limits.clients".into(),
            );
        }
    }

    pub(super) fn hear_client(&mut self, id: ClientId) {
        for _ in 0..REQUESTS_A_TURN {
            let Some(client) = self
                .clients
                .get(&id)
                .filter(|client| !matches!(client.life, Life::Leaving(_)))
            else {
                return;
            };
            client.channel.flush();
            let limits = &self.config.limits;
            if client.channel.backlog() > 2 * limits.regions as usize + limits.lanes as usize + 1024
            {
                return self.expel(id, "sends requests and does not read the answers");
            }
            match client.channel.receive() {
                Incoming::Message(request, fds) => self.take_request(id, request, &fds),
                Incoming::Nudge => {}
                Incoming::Nothing => return,
                Incoming::Garbage => self.expel(id, "sent something that is not a request"),
                Incoming::Closed => {
                    self.close_lanes(id, "has died");
                    self.dismiss(id, String::new());
                }
            }
        }
    }

    fn take_request(&mut self, id: ClientId, request: Request, fds: &[OwnedFd]) {
        let Some(client) = self.clients.get_mut(&id) else {
            return;
        };
        match (&client.life, request) {
            (Life::Connected, Request::Hello { version: VERSION }) => client.life = Life::Greeted,
            (Life::Connected, Request::Hello { version }) => {
                let reason = format!(
                    "the client has shared-memory version {version}, and the engine, Corelane {}, has version \
                     {VERSION}; use releases that agree",
                    env!("CARGO_PKG_VERSION")
                );
                tracing::warn!("refused a client: {reason}");
                self.dismiss(id, reason);
            }
            (Life::Greeted | Life::Attached(_), Request::Stat) => self.send_stat(id),
            (Life::Greeted, Request::Attach(attach)) => {
                if let Err(reason) = self.attach(id, attach, fds) {
                    tracing::info!("refused a client: {reason}");
                    self.dismiss(id, reason);
                }
            }
            (Life::Attached(_), Request::OpenLane { lane, id: lane_id }) => {
                if let Err(refusal) = self.open_lane(LaneKey { client: id, lane }, lane_id) {
                    self.clients[&id].tell(Reply::Lane {
                        lane,
                        refusal: Some(refusal),
                    });
                }
            }
            (Life::Attached(_), Request::CloseLane { lane }) => {
                self.close_lane(LaneKey { client: id, lane }, "has detached")
            }
            (Life::Attached(_), Request::Dial { lane, address }) if address.check().is_ok() => {
                self.dial(LaneKey { client: id, lane }, address);
            }
            (Life::Attached(_), Request::Register(registration)) => {
                let region = registration.id;
                let refusal = self.register(id, registration, fds).err();
                self.clients[&id].tell(Reply::Registered {
                    id: region,
                    refusal,
                });
            }
            (Life::Attached(_), Request::Deregister { id: region }) => self.deregister(id, region),
            (Life::Attached(_), Request::Linked { link, lane, peer }) if peer.check().is_ok() => {
                if client.links.len() < MOST_LINKS {
                    client.links.insert(link, (lane, peer));
                }
            }
            (Life::Attached(_), Request::Took { id, way }) => {
                if let Some(region) = client.regions.get_mut(&id) {
                    region.note(way);
                }
            }
            (
                Life::Attached(_),
                Request::KernelQueue {
                    queue,
                    lane,
                    route,
                    question,
                },
            ) => {
                let lane = LaneKey { client: id, lane };
                self.take_kernel_question(lane, queue, RouteId(route), &question, fds);
            }
            (Life::Attached(_), Request::CloseKernelQueue { queue }) => {
                self.close_kernel_queue_of(id, queue)
            }
            (Life::Attached(_), Request::Unlinked { link }) => drop(client.links.remove(&link)),
            _ => self.expel(id, "sent a request that is malformed or out of turn"),
        }
    }

    fn attach(&mut self, id: ClientId, attach: Attach, fds: &[OwnedFd]) -> Result<(), String> {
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
        let claim = |siblings: &super::Siblings| {
            siblings.folder.claim(&name).unwrap_or_else(|cause| {
                tracing::warn!("other engines will not find {name}: {cause}");
                true
            })
        };
        if self.names.contains_key(&name) || !self.siblings.as_ref().is_none_or(claim) {
            return Err(format!(
                "a client named {name} is attached already; choose another name, or set CORELANE_NAMESPACE"
            ));
        }
        let member = Member {
            name: name.clone(),
            level: attach.level,
            allows_direct: attach.allows_direct,
            gpu,
            cpus: client
                .pid
                .and_then(|pid| allowed_cpus_of(pid).ok())
                .unwrap_or_default(),
            port,
            reach: client.probe(attach.cookie.address, attach.cookie.value),
        };
        tracing::debug!("{name} has attached");
        client.life = Life::Attached(Box::new(member));
        client.tell(Reply::Attached {
            host: self.net.advertised().map(Into::into),
            in_flight: self.config.limits.in_flight,
        });
        self.names.insert(name, id);
        self.shared.directory.edit().attached.insert(id);
        Ok(())
    }

    fn open_lane(&mut self, key: LaneKey, id: u64) -> Result<(), String> {
        let client = self
            .clients
            .get_mut(&key.client)
            .expect("the client is being heard");
        let (member, most) = (
            client.member().expect("the client is attached"),
            self.config.limits.lanes as usize,
        );
        if client.lanes.len() >= most || client.lanes.contains_key(&key.lane) {
            return Err(format!(
                "{} has {most} lanes already; raise limits.lanes",
                member.name
            ));
        }
        let core = self
            .placement
            .core_for_lane(&self.loads, member.gpu.as_ref(), &member.cpus)
            .min(self.loads.len() - 1);
        let weight = self.config.limits.weights.of(&member.name.to_string());
        let failed = |cause| explain("open a lane", &cause);
        let [near, far] = duplex::create().map_err(failed)?;
        let (completions, submissions) = duplex::open(far, Side::Far).map_err(failed)?;
        let traffic = Arc::<Traffic>::default();
        self.shared.cores[core].command(Command::OpenLane(NewLane {
            key,
            completions,
            submissions,
            weight,
            traffic: Arc::clone(&traffic),
        }));
        self.loads[core] += 1;
        client.lanes.insert(key.lane, Lane { id, core, traffic });
        client.channel.send(
            &Reply::Lane {
                lane: key.lane,
                refusal: None,
            },
            near.into(),
        );
        Ok(())
    }

    fn close_lane(&mut self, key: LaneKey, cause: &'static str) {
        if let Some(Lane { core, .. }) = self
            .clients
            .get_mut(&key.client)
            .and_then(|it| it.lanes.remove(&key.lane))
        {
            self.loads[core] -= 1;
            self.shared.cores[core].command(Command::CloseLane { lane: key, cause });
            self.abandon_routes_of(key);
        }
    }

    pub(super) fn close_lanes(&mut self, client: ClientId, cause: &'static str) {
        while let Some(&lane) = self
            .clients
            .get(&client)
            .and_then(|client| client.lanes.keys().next())
        {
            self.close_lane(LaneKey { client, lane }, cause);
        }
    }

    /// Detaches a client for what no correct library does.
    pub(super) fn expel(&mut self, id: ClientId, what: &str) {
        let Some(client) = self
            .clients
            .get(&id)
            .filter(|client| !matches!(client.life, Life::Leaving(_)))
        else {
            return;
        };
        let who = client
            .member()
            .map_or("a client".into(), |member| member.name.to_string());
        let reason = format!("the engine has detached {who}, which {what}");
        tracing::warn!("{reason}");
        self.close_lanes(id, "broke the protocol, and was detached");
        self.dismiss(id, reason);
    }

    /// Frees the name and the regions of a client that has no lanes.
    fn dismiss(&mut self, id: ClientId, reason: String) {
        let Some(client) = self.clients.get_mut(&id) else {
            return;
        };
        client.channel.ignore();
        if let Life::Attached(member) = mem::replace(&mut client.life, Life::Leaving(reason)) {
            tracing::debug!("{} has left", member.name);
            member.port.close();
            self.names.remove(&member.name);
            self.shared.directory.edit().attached.remove(&id);
            self.siblings
                .iter()
                .for_each(|siblings| siblings.folder.release(&member.name));
        }
        for region in client.regions.keys().copied().collect::<Vec<_>>() {
            self.deregister(id, region);
        }
        self.see_off(id);
    }

    /// Closes the socket of a leaving client, if nothing here can touch its memory any more.
    pub(super) fn see_off(&mut self, id: ClientId) {
        if let Some(
            client @ Client {
                life: Life::Leaving(reason),
                ..
            },
        ) = self.clients.get(&id)
            && client.regions.is_empty()
        {
            client.tell(Reply::Refused {
                reason: reason.clone(),
            });
            client.channel.close();
            self.clients.remove(&id);
        }
    }
}

impl Client {
    fn probe(&self, address: u64, cookie: u128) -> Reach {
        static DENIED: Once = Once::new();
        // The engine's rights over another user's process are not that user's to borrow.
        let pid = self.pid.filter(|_| self.user.owns_engine);
        match pid {
            _ if self.is_embedded => Reach::InProcess,
            Some(pid) if (Process { pid, address }).holds(cookie) => Reach::ProcessVm(pid),
            _ => {
                DENIED.call_once(|| {
                    tracing::info!("process_vm_readv cannot reach a client; the foreign memory of such clients is staged");
                });
                Reach::Staged
            }
        }
    }
}
