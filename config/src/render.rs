//! Writes settings out: those in force as TOML or JSON, and the commented default file.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::keys::{self, CORE, KEYS, Key};
use crate::{Config, Core};

const PREAMBLE: &str = "\
# Corelane's settings. Every key is optional, and is shown with its default or, if it is
# unset by default, commented out with an example. CORELANE_<TABLE>_<KEY> overrides any key.
";

const CORE_HELP: &str = "\
# One table for each polling core; with none, one core is chosen. A table takes either gpu
# (a UUID or its start, a CUDA ordinal, or \"all\" for one core near each GPU) or cpu.
# [[core]]
# gpu = \"GPU-5f1c9a02\"
# [[core]]
# cpu = 5
";

/// A file that explains every key and changes nothing.
pub fn default_file() -> String {
    let defaults = Config::default();
    let mut sections = vec![PREAMBLE.to_owned()];
    for table in keys::tables() {
        if table == CORE {
            sections.push(CORE_HELP.into());
            continue;
        }
        let entries: Vec<_> = keys_of(table)
            .map(|key| explained(key, &defaults))
            .collect();
        sections.push(format!("[{table}]\n{}", entries.join("\n")));
    }
    sections.join("\n")
}

fn explained(key: &Key, defaults: &Config) -> String {
    let help: String = key.help.lines().map(|line| format!("# {line}\n")).collect();
    match key.example {
        Some(example) => format!("{help}# {} = {example}\n", key.name),
        None => help + &assignment(key.name, &(key.get)(defaults)).unwrap_or_default(),
    }
}

impl Config {
    /// The settings as a file that reads back to the same settings.
    pub fn to_toml(&self) -> String {
        let mut sections = Vec::new();
        for table in keys::tables() {
            let header = keys::header(table) + "\n";
            if table == CORE {
                sections.extend(self.cores.iter().map(|core| {
                    let line = entry(core).and_then(|(name, value)| assignment(name, &value));
                    header.clone() + &line.unwrap_or_default()
                }));
                continue;
            }
            let line = |key: &Key| {
                assignment(key.name, &(key.get)(self))
                    .unwrap_or_else(|| format!("# {} is not set\n", key.name))
            };
            sections.push(header + &keys_of(table).map(line).collect::<String>());
        }
        sections.join("\n")
    }

    /// The settings as one JSON object shaped like the file. A key that is not set is `null`.
    pub fn to_json(&self) -> String {
        format!("{:#}", self.to_value())
    }

    fn to_value(&self) -> Value {
        let cores = self.cores.iter().map(|core| Value::from_iter(entry(core)));
        let mut all = json!({ CORE: Value::from_iter(cores) });
        for key in KEYS {
            all[key.table][key.name] = (key.get)(self);
        }
        all
    }
}

/// The same object as [`Config::to_json`].
impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_value().serialize(serializer)
    }
}

fn keys_of(table: &str) -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(move |key| key.table == table)
}

fn entry(core: &Core) -> Option<(&'static str, Value)> {
    match core {
        Core::Any => None,
        Core::Gpu(gpu) => Some(("gpu", gpu.to_string().into())),
        Core::Cpu(cpu) => Some(("cpu", (*cpu).into())),
    }
}

/// A line of TOML, or `None` for null, which TOML cannot say.
fn assignment(name: &str, value: &Value) -> Option<String> {
    toml::Value::try_from(value)
        .ok()
        .map(|value| format!("{name} = {value}\n"))
}
