//! Sizes and durations as people write them.

use std::time::Duration;

use crate::InvalidValue;
use crate::error::invalid;

/// A unit's worth in the smallest unit, and its spellings. The first spelling is the one printed.
type Unit = (u64, &'static [&'static str]);

const SECOND: u64 = 1_000_000_000;

const SIZES: &[Unit] = &[
    (1, &["B", "", "byte", "bytes"]),
    (1 << 10, &["KiB", "k", "ki", "kb"]),
    (1 << 20, &["MiB", "m", "mi", "mb"]),
    (1 << 30, &["GiB", "g", "gi", "gb"]),
    (1 << 40, &["TiB", "t", "ti", "tb"]),
];

const DURATIONS: &[Unit] = &[
    (1, &["ns", "nsec"]),
    (1_000, &["us", "usec", "\u{b5}s", "\u{3bc}s"]),
    (1_000_000, &["ms", "msec"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (60 * SECOND, &["min", "m", "mins", "minute", "minutes"]),
    (3600 * SECOND, &["h", "hour", "hours"]),
];

/// Reads a number of bytes. Every unit is a power of 1024, in any case.
///
/// ```
/// for text in ["64MiB", "64 MiB", "64m", "64MB", "67108864"] {
///     assert_eq!(corelane_config::parse_size(text), Ok(64 << 20));
/// }
/// ```
pub fn parse_size(text: &str) -> Result<usize, InvalidValue> {
    let malformed = || invalid!("{text:?} is not a size; write it like 4096, 64KiB or 1.5GiB");
    let (number, unit) = Decimal::split(text).ok_or_else(malformed)?;
    let worth = worth_of(unit, SIZES).ok_or_else(malformed)?;
    if worth == 1 && number.scale > 1 {
        return Err(invalid!(
            "{text:?} is not a whole number of bytes; add a unit, as in 1.5MiB"
        ));
    }
    let bytes = number.times(worth).and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| invalid!("{text:?} is too large"))
}

/// Reads a duration such as `200us`, `1.5 s` or `2min`. Only zero may go without a unit.
pub fn parse_duration(text: &str) -> Result<Duration, InvalidValue> {
    match Decimal::split(text) {
        Some((number, "")) if number.digits != 0 => {
            let text = text.trim();
            Err(invalid!(
                "{text} needs a unit, as in \"{text}s\", \"{text}ms\" or \"{text}us\""
            ))
        }
        _ => parse_seconds(text),
    }
}

/// Like [`parse_duration`], but a bare number counts seconds, as command-line flags expect.
pub fn parse_seconds(text: &str) -> Result<Duration, InvalidValue> {
    let malformed = || invalid!("{text:?} is not a duration; write it like 200us, 10ms or 1.5s");
    let (number, unit) = Decimal::split(text).ok_or_else(malformed)?;
    let worth = match unit {
        "" => SECOND,
        _ => worth_of(unit, DURATIONS).ok_or_else(malformed)?,
    };
    let nanoseconds = number
        .times(worth)
        .ok_or_else(|| invalid!("{text:?} is too long"))?;
    Ok(Duration::from_nanos(nanoseconds))
}

/// Writes a size exactly, in the largest unit that divides it: `64KiB`, `1000B`.
pub fn format_size(bytes: usize) -> String {
    in_largest_unit(bytes as u128, SIZES)
}

/// Writes a duration exactly, in the largest unit that divides it: `200us`, `90s`.
pub fn format_duration(duration: Duration) -> String {
    if duration.is_zero() {
        return "0s".into();
    }
    in_largest_unit(duration.as_nanos(), DURATIONS)
}

fn in_largest_unit(amount: u128, units: &[Unit]) -> String {
    let divides = |(worth, _): &&Unit| amount != 0 && amount.is_multiple_of(u128::from(*worth));
    let (worth, spellings) = units.iter().rfind(divides).unwrap_or(&units[0]);
    format!("{}{}", amount / u128::from(*worth), spellings[0])
}

fn worth_of(unit: &str, units: &[Unit]) -> Option<u64> {
    let spelt = |(_, spellings): &&Unit| spellings.iter().any(|s| s.eq_ignore_ascii_case(unit));
    units.iter().find(spelt).map(|&(worth, _)| worth)
}

/// The number `digits / scale`, kept in integers so that `0.3s` is exactly 300 ms.
struct Decimal {
    digits: u128,
    scale: u128,
}

impl Decimal {
    /// Splits `text` into its leading number and the rest.
    fn split(text: &str) -> Option<(Self, &str)> {
        let text = text.trim();
        let in_number = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
        let (number, unit) = text.split_at(text.find(|c| !in_number(c)).unwrap_or(text.len()));
        let number = number.replace('_', "");
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        let digits = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        Some((Self { digits, scale }, unit.trim_start()))
    }

    /// The product, rounded down.
    fn times(&self, worth: u64) -> Option<u64> {
        (self.digits.checked_mul(worth.into())? / self.scale)
            .try_into()
            .ok()
    }
}
