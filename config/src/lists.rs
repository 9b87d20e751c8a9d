//! The selection lists. They share one grammar: `any` alone, or items between commas, where one
//! leading `^` negates the whole list.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use wildmatch::WildMatch;

use crate::error::invalid;
use crate::{InvalidValue, suggest};

/// A way of moving data between two clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, on one host.
    Shm,
    /// RC queue pairs on an mlx5 NIC, driven directly.
    RcMlx5,
    /// RC queue pairs on an mlx5 NIC, driven by GPU threads.
    Gda,
    /// RC queue pairs on any RDMA NIC, through libibverbs.
    RcVerbs,
    /// TCP sockets.
    Tcp,
}

impl Transport {
    /// Every transport, in the order that breaks ties of priority.
    pub const ALL: &[Self] = &[Self::Shm, Self::RcMlx5, Self::Gda, Self::RcVerbs, Self::Tcp];

    /// The name used in settings and in all output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::RcMlx5 => "rc_mlx5",
            Self::Gda => "gda",
            Self::RcVerbs => "rc_verbs",
            Self::Tcp => "tcp",
        }
    }
}

impl FromStr for Transport {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if let Some(&transport) = Self::ALL.iter().find(|t| t.name() == text) {
            return Ok(transport);
        }
        // UCX's and Open MPI's names are too far from ours for an edit distance to find.
        let hint = match text {
            "sm" | "posix" | "sysv" | "cma" | "vader" | "self" => "did you mean \"shm\"?".into(),
            "rc" | "ib" | "rdma" | "openib" => "did you mean \"rc_mlx5,rc_verbs\"?".into(),
            "rc_x" => "did you mean \"rc_mlx5\"?".into(),
            _ => suggest::hint(
                text,
                &Self::ALL.iter().map(|t| t.name()).collect::<Vec<_>>(),
            ),
        };
        Err(invalid!("unknown transport {text:?}; {hint}"))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Transport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// `select.transports`: exact names. The default is `any`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TransportList(List<Transport>);

impl TransportList {
    /// Whether `transport` may be used.
    pub fn allows(&self, transport: Transport) -> bool {
        self.0.allows(|&item| item == transport)
    }
}

/// `select.drivers`: globs with `*` and `?` on a NIC's kernel driver. The default is `mlx*`.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverList(List<Glob>);

impl DriverList {
    /// Whether `driver`, such as `mlx5_core`, is listed.
    pub fn matches(&self, driver: &str) -> bool {
        self.0
            .allows(|glob| WildMatch::new(&glob.0).matches(driver))
    }
}

impl Default for DriverList {
    fn default() -> Self {
        Self(List {
            negated: false,
            items: vec![Glob("mlx*".into())],
        })
    }
}

/// `select.nics`: exact `name` or `name:port`. The default is `any`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NicList(List<Nic>);

impl NicList {
    /// Whether this port of this NIC may be used.
    pub fn allows(&self, name: &str, port: u8) -> bool {
        self.0.allows(|nic| nic.is(name, port))
    }

    /// One line for each item that names none of the `present` ports.
    pub fn unmatched(&self, present: &[(&str, u8)]) -> Vec<String> {
        let names: Vec<_> = present
            .iter()
            .map(|(name, port)| format!("{name}:{port}"))
            .collect();
        let absent = |nic: &&Nic| !present.iter().any(|&(name, port)| nic.is(name, port));
        let line = |nic| {
            format!(
                "select.nics names {nic}, but this host has {}",
                names.join(", ")
            )
        };
        self.0.items.iter().filter(absent).map(line).collect()
    }
}

macro_rules! read_and_written_as_list {
    ($($list:ty),*) => {$(
        impl FromStr for $list {
            type Err = InvalidValue;

            fn from_str(text: &str) -> Result<Self, InvalidValue> {
                text.parse().map(Self)
            }
        }

        impl fmt::Display for $list {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
read_and_written_as_list!(TransportList, DriverList, NicList);

/// `any` is the negation of no items.
#[derive(Clone, Debug, PartialEq)]
struct List<T> {
    negated: bool,
    items: Vec<T>,
}

impl<T> List<T> {
    fn allows(&self, matches: impl Fn(&T) -> bool) -> bool {
        self.items.iter().any(matches) != self.negated
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self {
            negated: true,
            items: Vec::new(),
        }
    }
}

impl<T: FromStr<Err = InvalidValue>> FromStr for List<T> {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        let body = text.strip_prefix('^').unwrap_or(text);
        let negated = body.len() < text.len();
        let words: Vec<_> = body
            .split(',')
            .map(str::trim)
            .filter(|w| !w.is_empty())
            .collect();
        if body.contains('^') {
            let excluded = words
                .iter()
                .skip_while(|word| !negated && !word.contains('^'));
            let excluded = excluded.map(|word| word.replace('^', ""));
            return Err(invalid!(
                "\"^\" may only start the list, and negates all of it; did you mean \"^{}\"?",
                excluded.collect::<Vec<_>>().join(",")
            ));
        }
        let is = |word: &str| words.iter().any(|w| w.eq_ignore_ascii_case(word));
        if words.is_empty() {
            Err(invalid!(
                "the list is empty; write \"any\" to allow everything"
            ))
        } else if is("all") {
            Err(invalid!("unknown name \"all\"; did you mean \"any\"?"))
        } else if is("any") && (negated || words.len() > 1) {
            Err(invalid!(
                "\"any\" stands alone; remove it, or the rest of {text:?}"
            ))
        } else if is("any") {
            Ok(Self::default())
        } else {
            let items = words
                .into_iter()
                .map(str::parse)
                .collect::<Result<_, _>>()?;
            Ok(Self { negated, items })
        }
    }
}

impl<T: fmt::Display> fmt::Display for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.items.is_empty() {
            return f.write_str("any");
        }
        let items: Vec<_> = self.items.iter().map(T::to_string).collect();
        write!(
            f,
            "{}{}",
            if self.negated { "^" } else { "" },
            items.join(",")
        )
    }
}

fn in_device_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

#[derive(Clone, Debug, PartialEq)]
struct Glob(String);

impl FromStr for Glob {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if text.chars().all(|c| in_device_name(c) || "*?".contains(c)) {
            return Ok(Self(text.into()));
        }
        Err(invalid!(
            "{text:?} is not a driver pattern; write names with * and ? between commas, as in \
             \"mlx*,bnxt_en\""
        ))
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Nic {
    name: String,
    port: Option<u8>,
}

impl Nic {
    fn is(&self, name: &str, port: u8) -> bool {
        self.name == name && self.port.is_none_or(|listed| listed == port)
    }
}

impl FromStr for Nic {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(port)),
            None => (text, None),
        };
        if name.is_empty() || !name.chars().all(in_device_name) {
            return Err(invalid!(
                "{text:?} is not a NIC; write exact names between commas, as in \
                 \"mlx5_0,mlx5_1:1\""
            ));
        }
        let port = port.map(|port| match port.parse() {
            Ok(port @ 1..) => Ok(port),
            _ => Err(invalid!(
                "{text:?} has no valid port; the first is \"{name}:1\""
            )),
        });
        Ok(Self {
            name: name.into(),
            port: port.transpose()?,
        })
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
