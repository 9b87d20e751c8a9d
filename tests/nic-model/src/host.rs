//! The NICs that this process sees, and how they report what happens to them.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::address::Port;
use crate::panel::{self, MappedPanel};
use crate::settings::{NicSettings, Settings};
use crate::timing::{self, Crossing, Time, Timing};

pub struct Host {
    pub settings: Settings,
    pub nics: Vec<Nic>,
}

pub struct Nic {
    pub index: usize,
    pub settings: NicSettings,
    pub port: Port,
    pub panel: MappedPanel,
    pub timing: Timing,
    pub crossing: Option<Arc<Crossing>>,
    violations: PathBuf,
}

impl Host {
    pub fn new(settings: Settings) -> io::Result<Self> {
        std::fs::create_dir_all(&settings.fabric)?;
        let first_panel = MappedPanel::open(&settings.fabric, settings.host, 0)?;
        let crossing = settings
            .crossing_mbps
            .map(|mbps| Arc::new(Crossing::new(mbps, settings.slowdown, first_panel)));
        let nic = |(index, nic): (usize, &NicSettings)| {
            Ok(Nic {
                index,
                settings: nic.clone(),
                port: Port::new(settings.host, index as u8, nic),
                panel: MappedPanel::open(&settings.fabric, settings.host, index)?,
                timing: Timing::new(nic, settings.slowdown),
                crossing: crossing.clone(),
                violations: settings.fabric.join(panel::VIOLATIONS_FILE),
            })
        };
        let nics = settings.nics.iter().enumerate().map(nic);
        let nics = nics.collect::<io::Result<_>>()?;
        Ok(Self { settings, nics })
    }
}

impl Nic {
    pub fn is_up(&self) -> bool {
        self.panel.port_changes.load(Relaxed).is_multiple_of(2)
    }

    /// Whether work that reached the NIC at `since` has waited out the injected delay.
    pub fn is_due(&self, since: Time) -> bool {
        has_waited(&self.panel.delay_ns, since)
    }

    /// Whether a write acknowledged at `since` has waited out the injected landing delay.
    pub fn may_land(&self, since: Time) -> bool {
        has_waited(&self.panel.landing_delay_ns, since)
    }

    /// Counts a work request towards an injected failure, and gives the syndrome if it is hit.
    pub fn injected_failure(&self) -> Option<u8> {
        let countdown = &self.panel.fail_countdown;
        let order = std::sync::atomic::Ordering::SeqCst;
        let before = countdown.fetch_update(order, order, |left| left.checked_sub(1));
        (before == Ok(1)).then(|| self.panel.fail_syndrome.load(Relaxed) as u8)
    }

    /// Reports something that may happen to a correct program.
    pub fn note(&self, what: impl Display) {
        say(format_args!("{}: {what}", self.settings.name));
    }

    /// Reports a rule that the program broke.
    pub fn violation(&self, what: impl Display) {
        self.note(format_args!("violation: {what}"));
        let line = format!("{}: {what}\n", self.settings.name);
        // The line is already on standard error, and the fabric's folder may be gone.
        let _ = panel::open_shared(&self.violations).and_then(|mut f| f.write_all(line.as_bytes()));
    }
}

fn has_waited(delay_ns: &AtomicU64, since: Time) -> bool {
    let delay = delay_ns.load(Relaxed);
    delay == 0 || timing::now() - since >= delay
}

pub fn count(counter: &AtomicU64, amount: usize) {
    counter.fetch_add(amount as u64, Relaxed);
}

/// Prints one line in one write, so that lines of several processes do not mix.
pub fn say(what: impl Display) {
    let line = format!("nic-model: {what}\n");
    let _ = rustix::io::write(io::stderr(), line.as_bytes());
}
