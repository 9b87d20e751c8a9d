//! Finding the peers that `bench/peers/install` installs, and running iceoryx2, NIXL and Mooncake.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;

use crate::case::{Case, Transport};
use crate::child::Child;
use crate::cpus::Cpus;
use crate::pattern;
use crate::row::Row;
use crate::tally::passes;

/// A published crate cannot hold another's manifest, so this is not read from the one that pins it.
const ICEORYX2_VERSION: &str = "0.10.0";
const TORCH_VERSION: &str = "2.13.0";
/// How long a peer may stay silent before it is taken to hang.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The settings that NIXL is tried with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NixlWay {
    Polling,
    ProgressThread,
    /// The target polls, and over TCP a page travels as one active message.
    LargeSegments,
}

pub struct Peers {
    folder: PathBuf,
    /// The best rate so far of each UCX run, from which the next one's length is set.
    pub ucx_rates: RefCell<HashMap<String, f64>>,
}

impl Peers {
    pub fn new(folder: PathBuf) -> Self {
        let ucx_rates = RefCell::default();
        Self { folder, ucx_rates }
    }

    pub fn installed(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        Some(self.folder.join(path)).filter(|path| path.exists())
    }

    /// The installed one, or else the one on the `PATH`.
    pub fn ucx_perftest(&self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).map(|folder| folder.join("ucx_perftest"));
        let mut places = self
            .installed("ucx/bin/ucx_perftest")
            .into_iter()
            .chain(on_path);
        places.find(|program| program.exists())
    }

    fn site_packages(&self) -> Option<PathBuf> {
        let python = fs::read_dir(self.installed("python/lib")?)
            .ok()?
            .next()?
            .ok()?;
        Some(python.path().join("site-packages"))
    }

    fn package(&self, path: &str) -> Option<PathBuf> {
        self.installed(std::path::absolute(self.site_packages()?.join(path)).ok()?)
    }

    fn iceoryx2_program(&self) -> Option<PathBuf> {
        self.installed("iceoryx2/release/iceoryx2-latency")
    }

    /// The version of each peer that is installed.
    pub fn versions(&self) -> BTreeMap<&'static str, String> {
        let ucx = || {
            let info = self.ucx_perftest()?.with_file_name("ucx_info");
            let mut info = Child::start("ucx_info", Command::new(info).arg("-v")).ok()?;
            info.after("version: ").ok()
        };
        let wheel = |prefix: &str| {
            fs::read_dir(self.site_packages()?).ok()?.find_map(|entry| {
                let name = entry.ok()?.file_name().into_string().ok()?;
                Some(
                    name.strip_prefix(prefix)?
                        .strip_suffix(".dist-info")?
                        .into(),
                )
            })
        };
        let open_mpi = || {
            let mut mpirun = Command::new(self.installed("mpi/bin/mpirun")?);
            Child::start("mpirun", mpirun.arg("--version"))
                .ok()?
                .after(") ")
                .ok()
        };
        let iceoryx2 = || self.iceoryx2_program().map(|_| ICEORYX2_VERSION.into());
        let versions = [
            ("UCX", ucx()),
            ("NIXL", wheel("nixl_cu12-")),
            ("Mooncake", wheel("mooncake_transfer_engine_non_cuda-")),
            ("iceoryx2", iceoryx2()),
            (
                "PyTorch",
                self.installed("torch/bin/python")
                    .map(|_| TORCH_VERSION.into()),
            ),
            ("Open MPI", open_mpi()),
        ];
        let found = |(name, version): (_, Option<_>)| Some((name, version?));
        versions.into_iter().filter_map(found).collect()
    }

    pub fn iceoryx2(&self, cpus: &Cpus, seconds: f64) -> Result<Option<Row>> {
        let Some(program) = self.iceoryx2_program() else {
            return Ok(None);
        };
        let mut command = Command::new(program);
        command.args([
            cpus.at(0).to_string(),
            cpus.at(1).to_string(),
            seconds.to_string(),
        ]);
        own_pass("iceoryx2", &mut command, Transport::Shm, 8, 1).map(Some)
    }

    /// NIXL gets the very page list that Corelane does.
    pub fn nixl(
        &self,
        transport: Transport,
        case: &Case,
        way: NixlWay,
        cpus: &Cpus,
        seconds: f64,
    ) -> Result<Option<Row>> {
        let Some(python) = self
            .package("nixl_cu12")
            .and(self.installed("python/bin/python"))
        else {
            return Ok(None);
        };
        let pieces = pattern::scatter(case.pieces(), case.size);
        let (local, remote): (Vec<_>, Vec<_>) =
            pieces.iter().map(|it| (it.local, it.remote)).unzip();
        let work = json!({
            "size": case.size, "span": case.span(), "local": local, "remote": remote,
            "cpus": [cpus.at(0), cpus.at(1)], "passes": passes(seconds),
            "progress_thread": way == NixlWay::ProgressThread,
        });
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, work.to_string())?;
        let transports = if transport == Transport::Shm {
            "sm,self"
        } else {
            "tcp,self"
        };
        let mut command = Command::new(python);
        command
            .args(["-c", include_str!("../../peers/nixl_pages.py")])
            .arg(file.path());
        command
            .env("UCX_TLS", transports)
            .env("UCX_NET_DEVICES", "lo");
        if way == NixlWay::LargeSegments {
            command
                .env("UCX_TCP_PUT_ENABLE", "n")
                .env("UCX_TCP_TX_SEG_SIZE", "128K")
                .env("UCX_TCP_RX_SEG_SIZE", "256K");
        }
        own_pass("NIXL", &mut command, transport, case.size, pieces.len()).map(Some)
    }

    /// Its benchmark takes no page list, so it writes the same bytes as blocks of the same size, in
    /// order. Its threads are free to use all the CPUs of the run.
    pub fn mooncake(
        &self,
        case: &Case,
        threads: usize,
        cpus: &Cpus,
        seconds: f64,
    ) -> Result<Option<Row>> {
        let Some(program) = self.package("mooncake/transfer_engine_bench") else {
            return Ok(None);
        };
        let start = |arguments: &[String]| {
            // It logs its results, to standard error.
            let mut command = Command::new("sh");
            command.args(["-c", "exec taskset -c \"$@\" 2>&1", "sh"]);
            command
                .arg(format!("{},{}", cpus.at(0), cpus.at(1)))
                .arg(&program);
            command.args(["--protocol=tcp", "--metadata_server=P2PHANDSHAKE"]);
            command.args(["--local_server_name=127.0.0.1", "--report_unit=KB"]);
            command.arg(format!("--buffer_size={}", case.span()));
            command.arg(format!("--block_size={}", case.size));
            command.arg(format!(
                "--batch_size={}",
                (case.pieces() / threads).min(512)
            ));
            command.arg(format!("--threads={threads}")).args(arguments);
            command.env("MC_TCP_BIND_ADDRESS", "127.0.0.1");
            command.env("MC_TCP_ENABLE_CONNECTION_POOL", "1");
            Child::start("Mooncake", &mut command).map(|child| child.with_patience(PATIENCE))
        };
        let mut target = start(&["--mode=target".into()])?;
        let address = target.after("listening on ")?;
        target.after("DRAM is used")?;
        // It prints nothing once its memory is registered.
        std::thread::sleep(Duration::from_millis(200));
        let mut initiator = start(&[
            "--operation=write".into(),
            format!("--segment_id={address}"),
            format!("--duration={}", seconds.ceil()),
        ])?;
        let rate = initiator.after("throughput ")?;
        let kilobytes = rate
            .strip_suffix(" KB/s")
            .and_then(|it| it.parse::<f64>().ok());
        let bytes_per_s = 1e3 * kilobytes.with_context(|| format!("Mooncake printed {rate:?}"))?;
        Ok(Some(Row {
            test: "Mooncake".into(),
            transport: Transport::Tcp.to_string(),
            size: case.size,
            ops_per_s: bytes_per_s / (case.size * case.pieces()) as f64,
            bytes_per_s,
            ..Row::default()
        }))
    }
}

/// Runs one of our programs for a peer, which prints a pass as JSON.
pub fn own_pass(
    name: &str,
    command: &mut Command,
    transport: Transport,
    size: usize,
    pieces: usize,
) -> Result<Row> {
    let mut child = Child::start(name, command)?.with_patience(PATIENCE);
    let pass = serde_json::from_str(&format!("{{\"seconds\"{}", child.after("{\"seconds\"")?))?;
    while child.next_line()?.is_some() {}
    Ok(Row::new(name, &transport.to_string(), size, pieces, pass))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_version_of_iceoryx2_that_is_reported_is_the_one_that_is_built() {
        let pin = format!("iceoryx2 = \"={}\"", super::ICEORYX2_VERSION);
        assert!(include_str!("../../peers/iceoryx2/Cargo.toml").contains(&pin));
    }
}
