//! The made-up host that both stand-ins describe, and their record of calls.
//!
//! `STAND_IN_GPUS` lists GPUs in CUDA's order, with `;` between them and spaces between keys:
//!
//! | key | value |
//! |---|---|
//! | `uuid` | `GPU-` and 8-4-4-4-12 digits |
//! | `pci` | `0000:3b:00.0` |
//! | `cpus` | NVML's mask as numbers with commas, maybe none; or `unsupported` |
//! | `mig` | `MIG-` and an instance's digits; may be repeated |
//!
//! Each call is appended as a line to the file `STAND_IN_CALLS`, if that is set.

use std::ffi::c_char;
use std::io::Write;
use std::sync::LazyLock;
use std::{env, fs};

pub const MODEL: &str = "Stand-in GPU";

#[derive(Default)]
pub struct Gpu {
    pub uuid: String,
    pub pci: String,
    /// `None` where NVML is to answer NOT_SUPPORTED.
    pub cpus: Option<Vec<usize>>,
    pub instances: Vec<String>,
}

pub static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let gpus = env::var("STAND_IN_GPUS").unwrap_or_default();
    gpus.split_terminator(';').map(parse).collect()
});

fn parse(keys: &str) -> Gpu {
    let mut gpu = Gpu::default();
    for key in keys.split_whitespace() {
        match key.split_once('=') {
            Some(("uuid", uuid)) => gpu.uuid = uuid.into(),
            Some(("pci", address)) => gpu.pci = address.into(),
            Some(("cpus", "unsupported")) => gpu.cpus = None,
            Some(("cpus", cpus)) => {
                let number = |cpu: &str| cpu.parse().expect("a CPU number in STAND_IN_GPUS");
                gpu.cpus = Some(cpus.split_terminator(',').map(number).collect());
            }
            Some(("mig", uuid)) => gpu.instances.push(uuid.into()),
            _ => panic!("unknown key in STAND_IN_GPUS: {key}"),
        }
    }
    gpu
}

pub fn record(call: &str) {
    static FILE: LazyLock<Option<fs::File>> = LazyLock::new(|| {
        let path = env::var_os("STAND_IN_CALLS")?;
        let file = fs::File::options().create(true).append(true).open(path);
        Some(file.expect("STAND_IN_CALLS is writable"))
    });
    if let Some(mut file) = FILE.as_ref() {
        file.write_all(format!("{call}\n").as_bytes())
            .expect("STAND_IN_CALLS is writable");
    }
}

/// Copies `text` and a NUL into `buffer`, and says whether they fit.
pub fn copy_text(text: &str, buffer: &mut [c_char]) -> bool {
    let fits = text.len() < buffer.len();
    if fits {
        for (to, from) in buffer.iter_mut().zip(text.bytes().chain([0])) {
            *to = c_char::from_ne_bytes([from]);
        }
    }
    fits
}
