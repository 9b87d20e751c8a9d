//! Running on the NIC model, whose library is loaded by its path and never linked.

#![forbid(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Usage;
use crate::row::Row;
use crate::site::{Overrides, Site};

const LIBRARY: &str = "libcorelane_nic_model.so";
const FABRIC: &str = "NIC_MODEL_FABRIC";
/// Lets two CPUs keep up with 400 Gb/s, which becomes 50 MB/s.
pub const SLOWDOWN: u32 = 1000;

/// The link between two modelled NICs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub gbps: u32,
    pub rtt_us: u32,
    pub slowdown: u32,
}

impl Link {
    /// 400 Gb/s, with this round trip.
    pub fn with_round_trip(rtt_us: u32) -> Self {
        Self {
            gbps: 400,
            rtt_us,
            slowdown: SLOWDOWN,
        }
    }

    /// By the wall clock, as is the round trip.
    pub fn bytes_per_s(self) -> f64 {
        f64::from(self.gbps) * 1e9 / 8.0 / f64::from(self.slowdown)
    }

    pub fn round_trip_s(self) -> f64 {
        f64::from(self.rtt_us) * 1e-6 * f64::from(self.slowdown)
    }

    /// How long a comparison measures: a stream, until its first and last round trip hardly count.
    pub fn seconds(self, is_alone: bool) -> f64 {
        self.round_trip_s() * if is_alone { 50.0 } else { 250.0 }
    }

    /// Adds a row's figures in the link's own terms. Only an operation that ran alone has a count
    /// of round trips, which leaves out the time that its bytes spent on the link.
    pub fn judge(self, row: Row, is_alone: bool) -> Row {
        let share = row.bytes_per_s / self.bytes_per_s();
        let on_link = share / row.ops_per_s;
        let trips = row.p50_ns.filter(|_| is_alone);
        let trips = trips.map(|nanos| (nanos * 1e-9 - on_link) / self.round_trip_s());
        let finding = match trips {
            Some(trips) => format!("{trips:.2} round trips"),
            None => format!("{:.1}% of the link", share * 100.0),
        };
        let words = [finding, row.variant.clone()];
        Row {
            nic_model: true,
            // The model's time leaves every thread CPU to spare.
            oversubscribed: false,
            ..row
        }
        .variant(words.join(", ").trim_end_matches(", "))
        .with("link_share", share)
        .with("round_trips", trips)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} Gb/s, {} µs", self.gbps, self.rtt_us)
    }
}

/// The model's library, which cargo builds beside this program; or why it cannot be used.
pub fn library() -> Result<PathBuf> {
    let why = "this program was built without RDMA; install the packages that `make build` names";
    ensure!(cfg!(feature = "rdma"), Usage(why.into()));
    let path = env::current_exe()?.with_file_name(LIBRARY);
    let why = format!(
        "the NIC model is not at {}; `make build` builds it",
        path.display()
    );
    ensure!(path.exists(), Usage(why));
    Ok(path)
}

/// Modelled hosts with one NIC each.
pub struct Fabric {
    site: Site,
    library: PathBuf,
    /// `None` is an untimed model.
    link: Option<Link>,
}

impl Fabric {
    pub fn new(link: Option<Link>) -> Result<Self> {
        Ok(Self {
            library: library()?,
            site: Site::without_daemon(Vec::new())?,
            link,
        })
    }

    /// The variables that put a process on a host, counted from 1.
    pub fn host(&self, number: u8) -> Overrides {
        let timing = |link: Link| format!("gbps={},rtt_us={}", link.gbps, link.rtt_us);
        // For RoCE, UCX would look for the port in the real sysfs.
        let nic = format!(
            "link=infiniband,{}",
            self.link.map(timing).unwrap_or_default()
        );
        let slowdown = self.link.map_or(1, |link| link.slowdown);
        vec![
            ("LD_PRELOAD", self.library.display().to_string()),
            (FABRIC, self.site.folder().display().to_string()),
            ("NIC_MODEL_HOST", number.to_string()),
            ("NIC_MODEL_NICS", nic),
            ("NIC_MODEL_SLOWDOWN", slowdown.to_string()),
            // Every figure has its own label.
            ("NIC_MODEL_QUIET", "1".into()),
        ]
    }

    /// Fails unless host 1's NIC moved at least this much payload, and nobody broke its rules.
    pub fn check(&self, bytes: u64) -> Result<()> {
        let [sent, received, ..] = counters(self.site.folder())?;
        let moved = sent + received;
        ensure!(
            moved >= bytes,
            "only {moved} of {bytes} bytes passed the modelled NIC"
        );
        let violations = self.site.folder().join("violations");
        ensure!(!violations.exists(), "a rule of the NIC model was broken");
        Ok(())
    }
}

/// The bytes that host 1's NIC has sent and received, its idle turns, and its locked bytes.
fn counters(fabric: &Path) -> Result<[u64; 4]> {
    let mut words = [[0; 8]; 4];
    File::open(fabric.join("panel-1-0"))
        .and_then(|panel| panel.read_exact_at(words.as_flattened_mut(), 0))
        .context("cannot read the NIC model's counters")?;
    Ok(words.map(u64::from_ne_bytes))
}

fn this_fabric() -> Result<PathBuf> {
    Ok(env::var_os(FABRIC)
        .context("the NIC model is not loaded")?
        .into())
}

/// In the only process of host 1: what counts against its limit on locked memory.
pub fn locked_bytes() -> Result<u64> {
    Ok(counters(&this_fabric()?)?[3])
}

/// In the only process of an untimed fabric, waits until the NIC has done all that it was given.
pub fn settle() -> Result<()> {
    let fabric = this_fabric()?;
    let idle_turns = || counters(&fabric).map(|[_, _, turns, _]| turns);
    // The first may have begun before the last doorbell.
    let (enough, began) = (idle_turns()? + 2, Instant::now());
    while idle_turns()? < enough {
        ensure!(began.elapsed().as_secs() < 60, "the NIC model never rests");
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}
