//! The `kernel` test: puts that a GPU kernel makes by itself. Both clients and their engines are in
//! one process, and both ends' memory is on one GPU.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueEnum};
use corelane::{Options, Single};
use corelane_config::parse_size;
use corelane_engine::Engine;
use corelane_gpu::{Context, Exercise, QueueKind, QueueOptions, Trial};
use serde::{Deserialize, Serialize};

use crate::case::{Hosting, Path, Setup, Transport};
use crate::role::{self, Role};
use crate::row::{Printer, Row};
use crate::site::Site;
use crate::tally::{Tally, passes};
use crate::{Usage, clock};

/// What one launch moves at most, unless a single round is more.
const LAUNCH_BYTES: usize = 64 << 20;
/// From this size on, a warp fills and sends each record.
const WARP_BYTES: usize = 256;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Kind {
    Gda,
    GdaRungByCore,
    CommandRing,
}

/// The flags of the test.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Flags {
    /// The bytes of a put: multiples of 8, up to 16MiB
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size, default_value = "8,4KiB,1MiB")]
    size: Vec<usize>,
    /// The warps that put; under 256 bytes each of their threads does
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=256))]
    warps: u32,
    /// The kind of queue [default: the fastest that works]
    #[arg(long)]
    queue: Option<Kind>,
    /// The GPU, as a UUID, the start of one, or a CUDA ordinal [default: 0]
    #[arg(long)]
    gpu: Option<String>,
    #[arg(long, default_value_t)]
    transport: Transport,
    /// On shm, whether a polling core drains the ring
    #[arg(long, default_value_t = Path::Engine)]
    path: Path,
    /// The engines' config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Flags {
    fn setup(&self) -> Setup {
        Setup {
            // So that the site starts no daemon.
            hosting: Hosting::Inline,
            config: self.config.clone(),
            ..Setup::default()
        }
    }

    fn job(&self, size: usize) -> Exercise {
        let one_round = Exercise {
            warps: self.warps,
            per_warp: size >= WARP_BYTES,
            rounds: 1,
            words: (size / 8) as u32,
            signal_every: 1,
        };
        let rounds = (LAUNCH_BYTES / one_round.records_len()).clamp(1, 256) as u32;
        Exercise {
            rounds,
            signal_every: rounds,
            ..one_round
        }
    }
}

/// Has a process with a runtime folder of its own measure, and prints its rows.
pub fn run(flags: &Flags, seconds: f64, json: bool) -> Result<()> {
    let fits = |size: &usize| (8..=16 << 20).contains(size) && size.is_multiple_of(8);
    ensure!(
        flags.size.iter().all(fits),
        Usage("a kernel's --size must be a multiple of 8, up to 16MiB".into())
    );
    let why = "only shm has a direct path; leave --path out";
    ensure!(
        flags.transport == Transport::Shm || flags.path == Path::Engine,
        Usage(why.into())
    );
    let mut overrides = vec![(
        "CORELANE_SELECT_TRANSPORTS",
        format!("{},gda", flags.transport),
    )];
    if flags.transport != Transport::Shm {
        overrides.push(("CORELANE_NETWORK_LISTEN", "127.0.0.1:0".into()));
        overrides.push(("CORELANE_NETWORK_ADVERTISE", "127.0.0.1".into()));
    }
    let site = Site::new(&flags.setup(), overrides)?;
    let role = Role::Kernel {
        flags: flags.clone(),
        seconds,
    };
    let (mut child, printer) = (site.start(&role)?, Printer::new(json, flags.size.len()));
    for _ in &flags.size {
        printer.print(&serde_json::from_str(&child.line()?)?)?;
    }
    child.next_line().map(drop)
}

/// Reports a row for each size.
pub fn measure(flags: &Flags, seconds: f64, report: impl Fn(Row) -> Result<()>) -> Result<()> {
    let gpu = Context::create(flags.gpu.as_deref())
        .context("the kernel test needs a GPU, and there is none to use")?;
    let config = role::config(&flags.setup())?;
    let near = role::started(Engine::embedded(&config))?;
    let far = (flags.transport != Transport::Shm)
        .then(|| role::started(Engine::embedded(&config)))
        .transpose()?;
    let attach = |engine: &Engine| {
        engine.attach::<Single>(&Options::new().direct(flags.path == Path::Direct))
    };
    let (sender, receiver) = (attach(&near)?, attach(far.as_ref().unwrap_or(&near))?);
    let options = match flags.queue {
        Some(Kind::Gda) => QueueOptions::new().kind(QueueKind::Gda),
        Some(Kind::GdaRungByCore) => QueueOptions::new().kind(QueueKind::GdaRungByCore),
        Some(Kind::CommandRing) => QueueOptions::new().kind(QueueKind::CommandRing),
        None => QueueOptions::new(),
    };
    for &size in &flags.size {
        let job = flags.job(size);
        let mut trial = Trial::new(&gpu, job, [&sender, &receiver], options.clone(), PATIENCE)?;
        let [warm_up, length] = passes(seconds);
        launch_for(&mut trial, &job, warm_up)?;
        let mut pass = launch_for(&mut trial, &job, length)?.stop();
        pass.is_sound = trial.send_and_check(1, 1)? == 0;

        let (peer, kind) = (sender.peer(&receiver.address())?, trial.queue().kind());
        let carrier = peer.transport().unwrap_or_default();
        let transport = if kind == QueueKind::CommandRing {
            carrier
        } else {
            "gda"
        };
        let row = Row {
            nic_model: role::is_on_model(carrier, &config),
            ..Row::new("kernel", transport, size, 1, pass)
        };
        let row = row.variant(format!("{kind}, {}", gpu.model().unwrap_or("GPU")));
        report(row.with("warps", job.warps).with("per_warp", job.per_warp))?;
    }
    Ok(())
}

fn launch_for(trial: &mut Trial, job: &Exercise, seconds: f64) -> Result<Tally> {
    let mut tally = Tally::start(seconds);
    while tally.goes_on(clock::now()) {
        trial.send(0)?;
        tally.ops += job.puts();
    }
    Ok(tally)
}
