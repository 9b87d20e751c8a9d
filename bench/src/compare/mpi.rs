//! One MPI program under Open MPI 5, on Corelane's libfabric provider and on Open MPI's own transports.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::peers::{Peers, own_pass};
use crate::case::Transport;
use crate::cpus::Cpus;
use crate::row::Row;

/// What carries Open MPI's messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pml {
    Corelane,
    Ucx,
    Ob1,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mpi {
    pub pml: Pml,
    pub transport: Transport,
    /// As `bench/peers/mpi_speed.c` names it.
    pub work: &'static str,
    pub size: usize,
}

/// The folder that `make fabric` fills.
fn provider_folder() -> Option<PathBuf> {
    let folder = std::env::current_exe()
        .ok()?
        .ancestors()
        .nth(2)?
        .join("fabric");
    folder.join("libcorelane-fi.so").exists().then_some(folder)
}

impl Mpi {
    pub fn name(&self) -> &'static str {
        match self.pml {
            Pml::Corelane => "Corelane",
            Pml::Ucx => "`pml ucx`",
            Pml::Ob1 => "`pml ob1`",
        }
    }

    pub fn run(&self, peers: &Peers, cpus: &Cpus, seconds: f64) -> Result<Option<Row>> {
        let (Some(mpirun), Some(program)) = (
            peers.installed("mpi/bin/mpirun"),
            peers.installed("mpi-speed"),
        ) else {
            return Ok(None);
        };
        let choose = |shm, tcp| {
            if self.transport == Transport::Shm {
                shm
            } else {
                tcp
            }
        };
        let mut command = Command::new(mpirun);
        // A folder of its own, so that this user's daemon is not used.
        let runtime = tempfile::tempdir()?;
        match self.pml {
            Pml::Corelane => {
                let Some(folder) = provider_folder() else {
                    return Ok(None);
                };
                command
                    .env("FI_PROVIDER_PATH", folder)
                    .env("XDG_RUNTIME_DIR", runtime.path());
                command.env_remove("CORELANE_SOCKET").envs([
                    ("OMPI_MCA_pml", "cm"),
                    ("OMPI_MCA_mtl", "ofi"),
                    ("OMPI_MCA_btl", "self"),
                    ("FI_PROVIDER", "corelane"),
                    ("CORELANE_SELECT_TRANSPORTS", choose("shm", "tcp")),
                    ("CORELANE_NETWORK_ENCRYPT", "false"),
                ])
            }
            Pml::Ucx => command.envs([
                ("OMPI_MCA_pml", "ucx"),
                ("OMPI_MCA_btl", "self"),
                ("OMPI_MCA_opal_common_ucx_tls", "any"),
                ("OMPI_MCA_opal_common_ucx_devices", "any"),
                ("UCX_TLS", choose("sm,self", "tcp,self")),
                ("UCX_NET_DEVICES", "lo"),
            ]),
            Pml::Ob1 => command.envs([
                ("OMPI_MCA_pml", "ob1"),
                ("OMPI_MCA_btl", choose("self,sm", "self,tcp")),
                ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ]),
        };
        command.args([
            "--allow-run-as-root",
            "--host",
            "localhost:2",
            "--bind-to",
            "none",
        ]);
        for rank in 0..2 {
            command.args((rank > 0).then_some(":"));
            command.args(["-n", "1", "taskset", "-c", &cpus.at(rank).to_string()]);
            command
                .arg(&program)
                .args([self.work, &self.size.to_string(), &seconds.to_string()]);
        }
        own_pass("Open MPI", &mut command, self.transport, self.size, 1).map(Some)
    }
}
