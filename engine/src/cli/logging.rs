//! Logs to standard error, one line an event, as text or JSON. `CORELANE_LOG` says which.

#![forbid(unsafe_code)]

use std::fmt::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::output::plain;
use super::{Failure, Outcome};

static AS_JSON: AtomicBool = AtomicBool::new(false);

/// Logs for a program in another language: only warnings, unless `CORELANE_LOG` says otherwise.
pub fn log_warnings() {
    if start(LevelFilter::WARN).is_err() {
        eprintln!("corelane: nothing is logged, since CORELANE_LOG is not a level such as warn");
    }
}

pub(super) fn start(mut level: LevelFilter) -> Outcome {
    let setting = std::env::var_os("CORELANE_LOG").unwrap_or_default();
    for word in setting.to_string_lossy().split(',').map(str::trim) {
        match word.to_ascii_lowercase().as_str() {
            "" => {}
            "json" => AS_JSON.store(true, Relaxed),
            "warning" => level = LevelFilter::WARN,
            name => {
                level = name.parse().map_err(|_| {
                    Failure::usage(format!(
                        "CORELANE_LOG: {word:?} is not a level; use off, error, warn, info, debug \
                         or trace, and add \",json\" for JSON lines"
                    ))
                })?;
            }
        }
    }
    // A program that calls this one may have a logger of its own, which then serves.
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .event_format(Lines)
        .try_init();
    Ok(())
}

/// The line with which a failed program ends.
pub(super) fn last_words(message: &str) -> String {
    if AS_JSON.load(Relaxed) {
        let fields = Map::from_iter([("message".into(), message.into())]);
        return as_json(Level::ERROR, fields) + "\n";
    }
    let lines: Vec<_> = message.lines().map(plain).collect();
    format!("error: {}\n", lines.join("\n"))
}

struct Lines;

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = Fields(Map::new());
        event.record(&mut fields);
        let format = if AS_JSON.load(Relaxed) {
            as_json
        } else {
            as_text
        };
        writeln!(writer, "{}", format(*event.metadata().level(), fields.0))
    }
}

fn as_json(level: Level, mut fields: Map<String, Value>) -> String {
    fields.insert("time".into(), now().into());
    fields.insert("level".into(), level.as_str().to_lowercase().into());
    Value::Object(fields).to_string()
}

fn as_text(level: Level, mut fields: Map<String, Value>) -> String {
    let message = fields.remove("message").unwrap_or_default();
    let message = message.as_str().unwrap_or_default();
    let mut line = format!("{} {level:<5} {message}", now());
    for (name, value) in fields {
        let _ = write!(line, " {name}={value}");
    }
    plain(&line)
}

fn now() -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_is_one_line_whatever_it_holds() {
        let Value::Object(fields) = json!({"message": "a\nb\u{1b}[2J", "client": "c\u{9b}d"})
        else {
            unreachable!()
        };
        let text = as_text(Level::WARN, fields.clone());
        assert!(
            text.ends_with(r#"WARN  a\nb\u{1b}[2J client="c\u{9b}d""#),
            "{text}"
        );

        let line = as_json(Level::WARN, fields.clone());
        let read: Value = serde_json::from_str(&line).unwrap();
        assert_eq!(line.lines().count(), 1);
        assert_eq!(
            (&read["level"], &read["message"]),
            (&json!("warn"), &fields["message"])
        );
    }
}
