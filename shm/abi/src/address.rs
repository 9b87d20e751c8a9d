//! The address of a lane: `[namespace:]name[/lane][@host:port]`.

#![forbid(unsafe_code)]

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most bytes of a name or a namespace.
pub const MAX_NAME: usize = 128;
/// The most bytes after the `@`.
pub const MAX_HOST: usize = 300;

/// A lane's name on its host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneName {
    /// Empty for the default namespace.
    pub namespace: String,
    /// The client's name.
    pub name: String,
    /// 0 for the client's first lane.
    pub lane: u32,
}

/// A lane, and the engine that it is behind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    /// The lane.
    pub lane: LaneName,
    /// `host:port` or an address that an engine has published, or `None` for this host.
    pub host: Option<String>,
}

/// Checks a client's name or a namespace, which end up in logs, terminals and file names.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_graphic() && !"@/:".contains(c);
    if name.is_empty() || name.len() > MAX_NAME {
        let len = name.len();
        return Err(format!(
            "a {what} must have 1 to {MAX_NAME} bytes, not {len}"
        ));
    }
    match name.chars().find(|&c| !is_plain(c)) {
        Some(c) => Err(format!(
            "the {what} {name:?} has {c:?} in it; use printable ASCII other than space, @, / and :"
        )),
        None => Ok(()),
    }
}

/// Checks what follows the `@` of an address.
pub fn check_host(host: &str) -> Result<(), String> {
    match (1..=MAX_HOST).contains(&host.len()) && host.chars().all(|c| c.is_ascii_graphic()) {
        true => Ok(()),
        false => Err("host:port must follow the @".into()),
    }
}

impl LaneName {
    /// Checks a name that came from another process.
    pub fn check(&self) -> Result<(), String> {
        if !self.namespace.is_empty() {
            check_name("namespace", &self.namespace)?;
        }
        check_name("name", &self.name)
    }

    /// This lane behind `host`.
    pub fn at(&self, host: Option<&str>) -> Address {
        Address {
            lane: self.clone(),
            host: host.map(Into::into),
        }
    }
}

impl Address {
    /// Reads an address. One that names no namespace is in `namespace`.
    pub fn parse(text: &str, namespace: &str) -> Result<Self, String> {
        let (text, host) = match text.split_once('@') {
            Some((text, host)) => (text, Some(host.into())),
            None => (text, None),
        };
        let (namespace, text) = text.split_once(':').unwrap_or((namespace, text));
        let (name, lane) = text.split_once('/').unwrap_or((text, "0"));
        let not_a_number = |_| format!("a lane's number must follow the /, not {lane:?}");
        let lane = LaneName {
            namespace: namespace.into(),
            name: name.into(),
            lane: lane.parse().map_err(not_a_number)?,
        };
        let address = Self { lane, host };
        address.check().map(|()| address)
    }

    /// Checks an address that came from another process.
    pub fn check(&self) -> Result<(), String> {
        self.host.as_deref().map_or(Ok(()), check_host)?;
        self.lane.check()
    }
}

impl fmt::Display for LaneName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}:", self.namespace)?;
        }
        f.write_str(&self.name)?;
        match self.lane {
            0 => Ok(()),
            lane => write!(f, "/{lane}"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lane.fmt(f)?;
        self.host.iter().try_for_each(|host| write!(f, "@{host}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn an_address_prints_as_it_was_written() {
        for text in ["a", "a/3", "job:a", "a@node:1", "job:a/2@[::1]:7471"] {
            assert_eq!(Address::parse(text, "").unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_bare_name_is_in_the_callers_namespace() {
        let parsed = |text| Address::parse(text, "job").unwrap().to_string();
        assert_eq!(parsed("a/0"), "job:a");
        assert_eq!(parsed("other:a"), "other:a");
        assert_eq!(parsed(":a"), "a");
    }

    #[test]
    fn malformed_addresses_are_refused() {
        let long = "n".repeat(129);
        for text in ["", "@h:1", "a@", "a/x", "a b", "a\u{1b}", "x:y:z", &long] {
            assert!(Address::parse(text, "").is_err(), "{text:?}");
        }
    }
}
