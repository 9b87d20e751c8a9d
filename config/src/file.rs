//! Applies a TOML file to the settings, keeping each value's line for error messages.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::cores::CORE_KEYS;
use crate::error::invalid;
use crate::keys::{self, CORE};
use crate::{Config, Core, Error, InvalidValue, format_size, suggest};

/// Far above any real file; it stops a wrong path, such as a device, from filling memory.
const LARGEST_FILE: usize = 1 << 20;

/// Reads the file at `path`. Relative paths in it start from its folder.
pub(crate) fn read(path: &Path) -> Result<Config, Error> {
    let unreadable = |cause| Error::Unreadable {
        path: path.into(),
        cause,
    };
    let bytes = read_bytes(path).map_err(unreadable)?;
    // A byte-order mark selects UTF-16. Bad bytes become U+FFFD, which is harmless in a comment.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut config = parse(&text, &path.to_string_lossy())?;

    let absolute = std::path::absolute(path).map_err(unreadable)?;
    let folder = absolute.parent().unwrap_or(&absolute);
    for path in [&mut config.engine.socket, &mut config.network.key_file]
        .into_iter()
        .flatten()
    {
        *path = folder.join(&path);
    }
    Ok(config)
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(LARGEST_FILE as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > LARGEST_FILE {
        let limit = format_size(LARGEST_FILE);
        return Err(io::Error::other(format!(
            "a config file may hold at most {limit}"
        )));
    }
    Ok(bytes)
}

/// The defaults with `text` applied. Errors call the text `file`.
pub(crate) fn parse(text: &str, file: &str) -> Result<Config, Error> {
    apply_document(text).map_err(|Fault { at, message }| Error::Line {
        file: file.into(),
        line: 1 + lines_before(text, at),
        message,
    })
}

fn lines_before(text: &str, at: usize) -> usize {
    text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}

/// What is wrong at a byte offset of the text.
struct Fault {
    at: usize,
    message: String,
}

fn fault(span: Range<usize>, message: String) -> Fault {
    Fault {
        at: span.start,
        message,
    }
}

type Node<'a> = Spanned<DeValue<'a>>;

fn apply_document(text: &str) -> Result<Config, Fault> {
    let document = DeTable::parse(text).map_err(|error| syntax_fault(text, &error))?;
    let mut config = Config::default();
    for (span, name, node) in in_file_order(document.get_ref()) {
        if !keys::tables().contains(&name) {
            return Err(fault(span, unknown_at_top(name, node.get_ref())));
        }
        let misshapen = || format!("{name} is a table; open it with {}", keys::header(name));
        match node.get_ref() {
            DeValue::Table(table) if name == CORE => config.cores.extend(cores(table)?),
            DeValue::Table(table) => apply_table(&mut config, name, table)?,
            DeValue::Array(items) if name == CORE => {
                for item in items.iter() {
                    let table = item.get_ref().as_table();
                    let table = table.ok_or_else(|| fault(item.span(), misshapen()))?;
                    config.cores.extend(cores(table)?);
                }
            }
            _ => return Err(fault(span, misshapen())),
        }
    }
    Ok(config)
}

fn apply_table(config: &mut Config, table: &str, entries: &DeTable) -> Result<(), Fault> {
    for (span, name, node) in in_file_order(entries) {
        let key = keys::find(table, name).ok_or_else(|| fault(span, keys::unknown(table, name)))?;
        as_text(node.get_ref(), key.takes_list)
            .and_then(|text| (key.set)(config, &text))
            .map_err(|cause| fault(node.span(), format!("{table}.{name}: {cause}")))?;
    }
    Ok(())
}

/// The cores that one `[[core]]` table asks for.
fn cores(table: &DeTable) -> Result<Vec<Core>, Fault> {
    let mut cores = None;
    for (span, name, node) in in_file_order(table) {
        let Some((_, parse)) = CORE_KEYS.into_iter().find(|&(known, _)| known == name) else {
            return Err(fault(span, keys::unknown(CORE, name)));
        };
        if cores.is_some() {
            let message = "a [[core]] takes gpu or cpu, not both; for two cores write two tables";
            return Err(fault(span, message.into()));
        }
        let parsed = as_text(node.get_ref(), true).and_then(|text| parse(&text));
        cores = Some(parsed.map_err(|cause| fault(node.span(), format!("core.{name}: {cause}")))?);
    }
    Ok(cores.unwrap_or_else(|| vec![Core::Any]))
}

/// A table's entries with their keys' spans, sorted so that the first mistake is reported first.
fn in_file_order<'t, 'a>(table: &'t DeTable<'a>) -> Vec<(Range<usize>, &'t str, &'t Node<'a>)> {
    let entries = table
        .iter()
        .map(|(key, node)| (key.span(), key.get_ref().as_ref(), node));
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|(span, ..)| span.start);
    entries
}

/// A value as an environment variable would spell it.
fn as_text(value: &DeValue, takes_list: bool) -> Result<String, InvalidValue> {
    match value {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => Err(invalid!(
            "the value is not valid UTF-8; save the file as UTF-8"
        )),
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|_| invalid!("the number is too large")),
        DeValue::Array(items) if takes_list => {
            let items = items.iter().map(|item| as_text(item.get_ref(), false));
            Ok(items.collect::<Result<Vec<_>, _>>()?.join(","))
        }
        other if takes_list => Err(invalid!(
            "expected a string or an array of strings, not this {}; \"corelane config default\" shows the form",
            other.type_str()
        )),
        other => Err(invalid!(
            "expected one string, number or boolean, not this {}",
            other.type_str()
        )),
    }
}

fn unknown_at_top(name: &str, value: &DeValue) -> String {
    let is_table = |value: &DeValue| match value {
        DeValue::Array(items) => items.iter().any(|item| item.get_ref().is_table()),
        other => other.is_table(),
    };
    if is_table(value) {
        return format!(
            "unknown table {name:?}; {}",
            suggest::hint(name, &keys::tables())
        );
    }
    let known: Vec<_> = keys::names().map(|(_, known)| known).collect();
    let nearest = suggest::nearest(name, &known);
    match keys::names().find(|&(_, known)| Some(known) == nearest) {
        Some((table, known)) => {
            format!(
                "{name:?} is outside any table; put {known} under {}",
                keys::header(table)
            )
        }
        None => format!("unknown key {name:?}; \"corelane config default\" prints every key"),
    }
}

/// The parser's own message, the line it is about, and the remedy for the commonest slips.
fn syntax_fault(text: &str, error: &toml::de::Error) -> Fault {
    let at = error.span().map_or(0, |span| span.start);
    let number = lines_before(text, at);
    let line = text.lines().nth(number).unwrap_or_default().trim();
    let code = line.split('#').next().unwrap_or_default();

    let mut message = error.message().to_owned();
    if !line.is_empty() {
        let shown = line
            .chars()
            .take(80)
            .map(|c| if c.is_control() { '?' } else { c });
        message += &format!(", in `{}`", shown.collect::<String>());
    }
    if code.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
        message += "; replace the curly quotes with straight ones";
    } else if code.contains('\u{a0}') {
        message += "; replace the no-break spaces with plain ones";
    } else if let Some((key, value)) = code.split_once('=')
        && !value.trim().is_empty()
        && !value.contains(['"', '\'', '[', '{'])
        && DeValue::parse(value.trim()).is_err()
    {
        message += &format!("; write {} = {:?}", key.trim(), value.trim());
    }
    Fault { at, message }
}
