//! Puts defaults, file and environment together, and checks that the keys fit one another.

use std::ffi::OsString;
use std::path::Path;
use std::str::FromStr;

use crate::cores::CORE_KEYS;
use crate::keys::{self, CORE};
use crate::{Config, Error, Host, Transport, Warning, environment, file, suggest};

impl Config {
    /// The defaults, overridden by `file` if there is one, then by this process's environment.
    /// The caller shows the warnings.
    pub fn load(file: Option<&Path>) -> Result<(Self, Vec<Warning>), Error> {
        Self::load_with(file, std::env::vars_os())
    }

    /// Like [`load`](Self::load), with `variables` in place of the process's environment.
    pub fn load_with(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<(Self, Vec<Warning>), Error> {
        Self::layer(file, variables, &[])
    }

    /// Like [`load`](Self::load), with `settings` [`set`](Self::set) last, before the check.
    pub fn load_overridden(
        file: Option<&Path>,
        settings: &[(String, String)],
    ) -> Result<(Self, Vec<Warning>), Error> {
        Self::layer(file, std::env::vars_os(), settings)
    }

    fn layer(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
        settings: &[(String, String)],
    ) -> Result<(Self, Vec<Warning>), Error> {
        let mut config = file.map(file::read).transpose()?.unwrap_or_default();
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()));
        let warnings = environment::apply(&mut config, variables)?;
        for (key, value) in settings {
            config.set(key, value)?;
        }
        config.check()?;
        Ok((config, warnings))
    }

    /// Sets one `table.key` from text, as an environment variable would. `core.gpu` and `core.cpu`
    /// replace all cores. Call [`check`](Self::check) after the last one.
    ///
    /// ```
    /// let mut config = corelane_config::Config::default();
    /// config.set("engine.slice", "1MiB")?;
    /// assert_eq!(config.engine.slice, 1 << 20);
    /// # Ok::<(), corelane_config::Error>(())
    /// ```
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let refuse = |message| Error::Override {
            name: key.into(),
            message,
        };
        let (table, name) = key.split_once('.').unwrap_or_default();
        let of_core = CORE_KEYS
            .into_iter()
            .find(|&(known, _)| (CORE, known) == (table, name));
        let outcome = match (keys::find(table, name), of_core) {
            (Some(key), _) => (key.set)(self, value),
            (None, Some((_, parse))) => parse(value).map(|cores| self.cores = cores),
            (None, None) => {
                let known: Vec<_> = Self::keys().collect();
                let known: Vec<_> = known.iter().map(String::as_str).collect();
                return Err(refuse(format!(
                    "unknown key; {}",
                    suggest::hint(key, &known)
                )));
            }
        };
        outcome.map_err(|cause| refuse(cause.0))
    }

    /// Every key, as `table.key`.
    pub fn keys() -> impl Iterator<Item = String> {
        keys::names().map(|(table, name)| format!("{table}.{name}"))
    }

    /// Checks that each value is in range and that the keys fit one another. Loading and parsing do
    /// this; it is for settings that were changed in code.
    pub fn check(&self) -> Result<(), Error> {
        self.check_ranges()?;
        let Self {
            network, select, ..
        } = self;
        if let Some(listen) = &network.listen
            && matches!(listen.host, Host::Ip(ip) if !ip.to_canonical().is_loopback())
            && network.key_file.is_none()
        {
            return Err(Error::Conflict(format!(
                "network.listen = \"{listen}\" can be reached from other hosts, so it needs \
                 network.key_file; make one with \"corelane keygen FILE\", and give every engine \
                 the same"
            )));
        }
        let allowed = |transport| select.transports.allows(transport);
        if select.require_rdma && !allowed(Transport::RcMlx5) && !allowed(Transport::RcVerbs) {
            return Err(Error::Conflict(format!(
                "select.require_rdma is set, but select.transports = \"{}\" allows neither rc_mlx5 \
                 nor rc_verbs; change one of them",
                select.transports
            )));
        }
        Ok(())
    }

    /// The limits live in the keys' parsers, so each value is put through its own once more.
    fn check_ranges(&self) -> Result<(), Error> {
        let mut scratch = Self::default();
        for key in keys::KEYS {
            let text = match (key.get)(self) {
                serde_json::Value::Null => continue,
                serde_json::Value::String(text) => text,
                other => other.to_string(),
            };
            scratch.set(&format!("{}.{}", key.table, key.name), &text)?;
        }
        Ok(())
    }
}

/// Reads the text of a file, without the environment.
impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let config = file::parse(text, "<config>")?;
        config.check()?;
        Ok(config)
    }
}
