//! The table of keys, from which the file reader, the environment, the effective settings and the
//! default file all work. A value reaches its key as text, so that it means the same from any source.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use crate::error::invalid;
use crate::{
    Config, DriverList, Host, Idle, InvalidValue, Listen, NicList, TransportList, Weights,
    format_duration, format_size, parse_duration, parse_size, suggest,
};

/// One key of one table. `[[core]]` repeats, so its keys are apart, in `cores.rs`.
pub(crate) struct Key {
    pub table: &'static str,
    pub name: &'static str,
    /// The comment above the key in the default file.
    pub help: &'static str,
    /// What the default file shows, as TOML, for a key that is unset by default.
    pub example: Option<&'static str>,
    /// Whether an array may stand for a list between commas.
    pub takes_list: bool,
    pub set: fn(&mut Config, &str) -> Result<(), InvalidValue>,
    /// The value in force; null when unset.
    pub get: fn(&Config) -> Value,
}

/// Each row is `table.field = parser, help`, and `, example = ..` if the field is an `Option`. A key
/// whose value may end in a port is `table.field + port_field`, and its parser gives a pair.
macro_rules! keys {
    ($($table:ident.$name:ident $(+ $port:ident)? = $parse:expr, $help:literal $(, example = $example:literal)?;)*) => {
        &[$(Key {
            table: stringify!($table),
            name: stringify!($name),
            help: $help,
            example: keys!(@example $($example)?),
            takes_list: takes_list(|config| &config.$table.$name),
            set: |config, text| {
                let value = ($parse)(text)?;
                $(let (value, port) = value;
                config.$table.$port = port;)?
                config.$table.$name = value.into();
                Ok(())
            },
            get: |config| {
                let shown = config.$table.$name.shown();
                $(let shown = with_port(shown, config.$table.$port);)?
                shown
            },
        }),*]
    };
    (@example) => { None };
    (@example $example:literal) => { Some($example) };
}

/// Rows of one table are adjacent.
pub(crate) const KEYS: &[Key] = keys! {
    engine.socket = path,
        "The attach socket. Unset: $XDG_RUNTIME_DIR/corelane/engine.sock, or a private\n\
         folder under /tmp.",
        example = r#""/run/corelane/engine.sock""#;
    engine.group = word,
        "A group, by name or number, whose members may attach. Unset: only the engine's user.",
        example = r#""corelane""#;
    engine.join_users = switch,
        "Let clients of different users reach each other, always through the engine.";
    engine.idle = idle,
        "What a core with no work does: \"spin\", \"sleep\", or \"adaptive\" (spin, then sleep).";
    engine.spin = parse_duration,
        "How long \"adaptive\" spins before it sleeps.";
    engine.drain = parse_duration,
        "How long work in flight may take to finish after SIGTERM.";
    engine.restart_timeout = parse_duration,
        "How long clients and their peers wait for a stopped daemon's successor; 0 for not at all.";
    engine.slice = |text| size_in(text, 4 << 10..=16 << 20),
        "The most bytes of one transfer moved before another client is served, 4KiB to 16MiB.";

    limits.clients = count,
        "The most clients.";
    limits.lanes = count,
        "The most lanes of one client.";
    limits.regions = count,
        "The most regions of one client.";
    limits.memory = parse_size,
        "The most bytes in one client's regions. Unset: no limit.",
        example = r#""64GiB""#;
    limits.in_flight = count,
        "The most reads, writes and atomics of one lane that the engine works on at once.";
    limits.weights = str::parse::<Weights>,
        "Shares of a busy core: \"equal\", or globs on names with weights, as in \"decode-*=3\".";

    network.listen = str::parse::<Listen>,
        "Where to accept other engines: an address, host name or interface, with a port, a\n\
         range (7471-7480) or 0 for any. Unset: nothing listens.",
        example = r#""127.0.0.1:7471""#;
    network.advertise + advertise_port = host_and_port,
        "The host, or host:port, published in clients' addresses. Unset: those listened on.",
        example = r#""node7.example.com""#;
    network.key_file = path,
        "The secret that engines prove to each other. Needed to listen beyond loopback.",
        example = r#""/etc/corelane/network.key""#;
    network.encrypt = switch,
        "Encrypt and authenticate payloads on TCP. They go in plain only if both engines say false.";
    network.handshake_timeout = timeout,
        "How long connecting to another engine may take.";
    network.link_timeout = timeout,
        "How long a NIC retries a request before its work moves to another link.";
    network.peer_timeout = timeout,
        "How long another engine may stay silent before work that waits on it fails.";

    select.transports = str::parse::<TransportList>,
        "\"any\", or some of shm, rc_mlx5, gda, rc_verbs and tcp. A leading ^ negates the list.";
    select.drivers = str::parse::<DriverList>,
        "Globs on the kernel drivers whose NICs are preferred to TCP, or \"any\".";
    select.nics = str::parse::<NicList>,
        "The RDMA NICs that may be used, each an exact name or name:port, or \"any\".";
    select.require_rdma = switch,
        "Fail instead of reaching another engine over TCP.";

    rdma.gid_index = |text| number_up_to(text, 255),
        "The entry of the GID table to send from. Unset: chosen for each port.",
        example = "3";
    rdma.traffic_class = |text| number_up_to(text, 255),
        "The traffic class on RoCE and routed InfiniBand: DSCP times 4, plus the ECN bits.\n\
         Unset: on RoCE v2 the port's global class, or else 106.",
        example = "106";
    rdma.service_level = |text| number_up_to(text, 15),
        "The service level, 0 to 15.",
        example = "0";
    rdma.mtu = mtu,
        "The largest path MTU to use, 256 to 4096. Unset: the smaller of the two ports' MTUs.",
        example = "1024";
    rdma.pkey = partition,
        "The InfiniBand partition's P_Key. Unset: the first of which the port is a full member.",
        example = "0x7fff";
    rdma.relaxed_ordering = switch,
        "Let a NIC's writes to a region pass each other on PCIe, which many hosts need for speed.";

    gda.retain_inactive_ctx = switch,
        "Let the probe for gda retain a CUDA context when the application has none active.";

    metrics.listen = metrics_address,
        "Where the engine serves /metrics for Prometheus, to anyone who can reach it.\n\
         Unset: nowhere.",
        example = r#""127.0.0.1:7472""#;
};

/// The name of the repeating table.
pub(crate) const CORE: &str = "core";

/// Every table, in the order in which files show them.
pub(crate) fn tables() -> Vec<&'static str> {
    let mut tables: Vec<_> = KEYS.iter().map(|key| key.table).collect();
    tables.dedup();
    tables.insert(1, CORE);
    tables
}

/// Every key as `(table, name)`, those of `[[core]]` included.
pub(crate) fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let of_cores = crate::cores::CORE_KEYS
        .into_iter()
        .map(|(name, _)| (CORE, name));
    KEYS.iter().map(|key| (key.table, key.name)).chain(of_cores)
}

pub(crate) fn find(table: &str, name: &str) -> Option<&'static Key> {
    KEYS.iter()
        .find(|key| key.table == table && key.name == name)
}

/// The message for a key that `table` does not have.
pub(crate) fn unknown(table: &str, name: &str) -> String {
    let hint = match names().find(|&(_, known)| known == name) {
        Some((home, _)) => format!("it belongs under {}", header(home)),
        None => {
            let siblings = names()
                .filter(|&(home, _)| home == table)
                .map(|(_, known)| known);
            suggest::hint(name, &siblings.collect::<Vec<_>>())
        }
    };
    format!("unknown key {name:?} in {}; {hint}", header(table))
}

/// The line that opens `table` in a file.
pub(crate) fn header(table: &str) -> String {
    if table == CORE {
        format!("[[{table}]]")
    } else {
        format!("[{table}]")
    }
}

fn word(text: &str) -> Result<String, InvalidValue> {
    match text.trim() {
        "" => Err(invalid!(
            "the value is empty; leave the key out to get the default"
        )),
        word => Ok(word.into()),
    }
}

fn path(text: &str) -> Result<PathBuf, InvalidValue> {
    if text.starts_with("~/") || text.starts_with('$') {
        return Err(invalid!(
            "{text:?} is not expanded as in a shell; write the full path"
        ));
    }
    word(text).map(PathBuf::from)
}

/// The default port is the engine's own.
fn metrics_address(text: &str) -> Result<Listen, InvalidValue> {
    match text.parse::<Host>() {
        Ok(host) => Err(invalid!(
            "{text:?} names no port; write it like \"{host}:7472\""
        )),
        Err(_) => text.parse(),
    }
}

fn host_and_port(text: &str) -> Result<(Host, Option<u16>), InvalidValue> {
    let not_a_host = match text.parse() {
        Ok(host) => return Ok((host, None)),
        Err(error) => error,
    };
    let Some((host, port)) = text.trim().rsplit_once(':') else {
        return Err(not_a_host);
    };
    match (host.parse()?, port.trim().parse()) {
        (host, Ok(port @ 1..)) => Ok((host, Some(port))),
        _ => Err(invalid!("{port:?} is not a port from 1 to 65535")),
    }
}

fn with_port(host: Value, port: Option<u16>) -> Value {
    match (host.as_str(), port) {
        (Some(host), Some(port)) => format!("{host}:{port}").into(),
        _ => host,
    }
}

fn idle(text: &str) -> Result<Idle, InvalidValue> {
    let found = Idle::ALL
        .into_iter()
        .find(|idle| idle.name().eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| {
        invalid!(
            "unknown policy {text:?}; {}",
            suggest::hint(text, &Idle::ALL.map(Idle::name))
        )
    })
}

fn switch(text: &str) -> Result<bool, InvalidValue> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err(invalid!("{text:?} is neither true nor false")),
    }
}

fn timeout(text: &str) -> Result<Duration, InvalidValue> {
    match parse_duration(text)? {
        Duration::ZERO => Err(invalid!(
            "a timeout of zero would fail everything; try \"5s\""
        )),
        timeout => Ok(timeout),
    }
}

fn size_in(text: &str, range: RangeInclusive<usize>) -> Result<usize, InvalidValue> {
    let size = parse_size(text)?;
    if range.contains(&size) {
        return Ok(size);
    }
    let [size, least, most] = [size, *range.start(), *range.end()].map(format_size);
    Err(invalid!(
        "{size} is out of range; choose from {least} to {most}"
    ))
}

fn number_up_to(text: &str, most: u8) -> Result<u8, InvalidValue> {
    let number = text.trim().parse().ok().filter(|&number| number <= most);
    number.ok_or_else(|| invalid!("{text:?} is not a whole number from 0 to {most}"))
}

/// The membership bit is the subnet manager's to give, so a key is taken with or without it.
fn partition(text: &str) -> Result<u16, InvalidValue> {
    let key = match text.trim().strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16),
        None => text.trim().parse(),
    };
    let partition = key.ok().map(|key| key & 0x7fff).filter(|&key| key != 0);
    partition.ok_or_else(|| invalid!("{text:?} is not a P_Key, such as 0x8012"))
}

fn count(text: &str) -> Result<u32, InvalidValue> {
    let count = text.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| invalid!("{text:?} is not a whole number from 1 to {}", u32::MAX))
}

fn mtu(text: &str) -> Result<u32, InvalidValue> {
    match parse_size(text) {
        Ok(bytes @ (256 | 512 | 1024 | 2048 | 4096)) => Ok(bytes as u32),
        _ => Err(invalid!(
            "{text:?} is not an RDMA MTU; choose from 256, 512, 1024, 2048, 4096"
        )),
    }
}

/// The type of a key's field.
trait Field {
    const IS_LIST: bool = false;

    /// The value in a form that the key's parser reads back.
    fn shown(&self) -> Value;
}

const fn takes_list<T: Field>(_field: fn(&Config) -> &T) -> bool {
    T::IS_LIST
}

impl<T: Field> Field for Option<T> {
    fn shown(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::shown)
    }
}

macro_rules! fields {
    ($($($type:ty),+ => |$value:ident| $shown:expr, list: $list:literal;)*) => {$($(
        impl Field for $type {
            const IS_LIST: bool = $list;

            fn shown(&self) -> Value {
                let $value = self;
                $shown.into()
            }
        }
    )+)*};
}

fields! {
    bool, u8, u16, u32 => |value| *value, list: false;
    usize => |bytes| format_size(*bytes), list: false;
    Duration => |duration| format_duration(*duration), list: false;
    Idle => |idle| idle.name(), list: false;
    PathBuf => |path| path.to_string_lossy(), list: false;
    String, Host, Listen => |value| value.to_string(), list: false;
    TransportList, DriverList, NicList, Weights => |list| list.to_string(), list: true;
}
