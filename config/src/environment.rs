//! Applies `CORELANE_<TABLE>_<KEY>` variables to the settings.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::cores::CORE_KEYS;
use crate::keys::{self, CORE, KEYS};
use crate::{Config, Error, InvalidValue, Warning, suggest};

const PREFIX: &str = "CORELANE_";

/// Clients read this one too, so it wins over `CORELANE_ENGINE_SOCKET`.
const SOCKET: &str = "SOCKET";

/// Read by other parts of Corelane.
const NOT_KEYS: [&str; 5] = [
    "NAMESPACE",
    "LOG",
    "NIXL_GPU",
    "NIXL_TIMEOUT",
    "NIXL_VERSION",
];

/// Starts the names by which test suites steer their child processes.
const FOR_TESTS: &str = "TEST_";

/// Applies the variables that name keys, and warns of those that seem meant to. An empty variable
/// counts as unset.
pub(crate) fn apply(
    config: &mut Config,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<Vec<Warning>, Error> {
    let ours = variables
        .filter(|(_, value)| !value.is_empty())
        .filter_map(|(name, value)| Some((name.to_str()?.strip_prefix(PREFIX)?.to_owned(), value)));
    let mut unread = Unread(ours.collect());

    for key in KEYS {
        unread.take(&variable(key.table, key.name), |text| {
            (key.set)(config, text)
        })?;
    }
    if let Some(socket) = unread.0.remove(SOCKET) {
        config.engine.socket = Some(socket.into());
    }
    let mut cores = Vec::new();
    for (name, parse) in CORE_KEYS {
        unread.take(&variable(CORE, name), |text| {
            parse(text).map(|more| cores.extend(more))
        })?;
    }
    if !cores.is_empty() {
        config.cores = cores;
    }

    Ok(unread
        .0
        .keys()
        .filter(|name| !is_expected(name))
        .map(|name| unknown(name))
        .collect())
}

/// Our variables that no key has claimed yet, by their names after the prefix.
struct Unread(BTreeMap<String, OsString>);

impl Unread {
    fn take(
        &mut self,
        name: &str,
        apply: impl FnOnce(&str) -> Result<(), InvalidValue>,
    ) -> Result<(), Error> {
        let Some(value) = self.0.remove(name) else {
            return Ok(());
        };
        let refuse = |message| Error::Override {
            name: format!("{PREFIX}{name}"),
            message,
        };
        let text = value
            .to_str()
            .ok_or_else(|| refuse("the value is not valid UTF-8".into()))?;
        apply(text).map_err(|cause| refuse(cause.0))
    }
}

fn variable(table: &str, key: &str) -> String {
    format!("{table}_{key}").to_ascii_uppercase()
}

fn is_expected(name: &str) -> bool {
    NOT_KEYS.contains(&name) || name.starts_with(FOR_TESTS) || is_from_kubernetes(name)
}

/// For a Service `x`, Kubernetes sets `X_SERVICE_HOST`, `X_SERVICE_PORT[_<name>]`, `X_PORT` and
/// `X_PORT_<number>_<protocol>[_<part>]` in every pod.
fn is_from_kubernetes(name: &str) -> bool {
    let words: Vec<_> = name.split('_').collect();
    words.ends_with(&["PORT"])
        || words
            .windows(2)
            .any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words
            .windows(3)
            .any(|run| matches!(run, ["PORT", _, "TCP" | "UDP" | "SCTP"]))
}

fn unknown(name: &str) -> Warning {
    let of_keys: Vec<_> = keys::names()
        .map(|(table, key)| variable(table, key))
        .collect();
    let known: Vec<_> = of_keys
        .iter()
        .map(String::as_str)
        .chain(NOT_KEYS)
        .chain([SOCKET])
        .collect();
    let hint = match suggest::nearest(name, &known) {
        Some(right) => format!("did you mean {PREFIX}{right}?"),
        None => "\"corelane config default\" prints every key".into(),
    };
    Warning(format!(
        "{PREFIX}{name} is not a setting and is ignored; {hint}"
    ))
}
