//! Where the user asks for polling cores.

use std::fmt;
use std::str::FromStr;

use crate::InvalidValue;
use crate::error::invalid;

/// One `[[core]]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Core {
    /// A table with no keys: the engine chooses the CPU.
    Any,
    /// A CPU near this GPU.
    Gpu(Gpu),
    /// This CPU, as the kernel numbers it.
    Cpu(usize),
}

/// A GPU as the user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gpu {
    /// Every visible GPU, with one core for each.
    All,
    /// A CUDA ordinal, which `CUDA_VISIBLE_DEVICES` affects.
    Ordinal(u32),
    /// A UUID or the start of one: `GPU-` or `MIG-`, then lower-case hex digits and dashes.
    Uuid(String),
}

impl FromStr for Gpu {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let lower = text.trim().to_ascii_lowercase();
        if lower == "all" {
            return Ok(Self::All);
        }
        let number = lower.strip_prefix("cuda:").unwrap_or(&lower);
        // Eight decimal digits are the first group of a UUID, not an ordinal.
        if let (Ok(ordinal), ..8) = (number.parse(), number.len()) {
            return Ok(Self::Ordinal(ordinal));
        }
        let (kind, digits) = match lower.split_once('-') {
            Some(("gpu", digits)) => ("GPU", digits),
            Some(("mig", digits)) => ("MIG", digits),
            _ if lower.len() >= 8 => ("GPU", lower.as_str()),
            _ => ("GPU", ""),
        };
        if starts_a_uuid(digits) {
            return Ok(Self::Uuid(format!("{kind}-{digits}")));
        }
        Err(invalid!(
            "{text:?} does not name a GPU; write a UUID from \"nvidia-smi -L\" or its start \
             (\"GPU-5f1c9a02\"), a CUDA ordinal (\"0\"), or \"all\""
        ))
    }
}

fn starts_a_uuid(text: &str) -> bool {
    const SHAPE: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    let fits = |(byte, &shape): (u8, &u8)| match shape {
        b'x' => byte.is_ascii_hexdigit(),
        _ => byte == shape,
    };
    (1..=SHAPE.len()).contains(&text.len()) && text.bytes().zip(SHAPE).all(fits)
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Ordinal(ordinal) => write!(f, "{ordinal}"),
            Self::Uuid(uuid) => f.write_str(uuid),
        }
    }
}

/// Reads the value of one key of a `[[core]]` table. A list gives a core for each item.
pub(crate) type CoreParser = fn(&str) -> Result<Vec<Core>, InvalidValue>;

/// The keys of a `[[core]]` table.
pub(crate) const CORE_KEYS: [(&str, CoreParser); 2] = [("gpu", near_gpus), ("cpu", on_cpus)];

fn near_gpus(list: &str) -> Result<Vec<Core>, InvalidValue> {
    list.split(',')
        .map(|gpu| gpu.parse().map(Core::Gpu))
        .collect()
}

/// Reads the kernel's list syntax, `2,4-7`.
fn on_cpus(list: &str) -> Result<Vec<Core>, InvalidValue> {
    /// Above the kernel's own limit; it keeps a mistyped range from filling memory.
    const MOST: usize = 1 << 16;
    let mut cores = Vec::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (first.trim().parse::<usize>(), last.trim().parse::<usize>()) {
            (Ok(first), Ok(last)) if first <= last && last < MOST && cores.len() < MOST => {
                cores.extend((first..=last).map(Core::Cpu));
            }
            _ => {
                return Err(invalid!(
                    "{item:?} is not a CPU number; write it like 5 or \"2,4-7\""
                ));
            }
        }
    }
    Ok(cores)
}
