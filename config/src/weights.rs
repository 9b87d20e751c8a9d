//! `limits.weights`: each client's share of a polling core.

use std::fmt;
use std::str::FromStr;

use wildmatch::WildMatch;

use crate::InvalidValue;
use crate::error::invalid;

const MOST: u32 = 100;

/// Globs on clients' names, each with a weight. The first that matches counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights(Vec<(String, u32)>);

impl Weights {
    /// The weight of the client `name`, or `namespace:name`; 1 if no glob matches.
    pub fn of(&self, name: &str) -> u32 {
        let found = self
            .0
            .iter()
            .find(|(glob, _)| WildMatch::new(glob).matches(name));
        found.map_or(1, |&(_, weight)| weight)
    }
}

impl FromStr for Weights {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if text.trim().eq_ignore_ascii_case("equal") {
            return Ok(Self::default());
        }
        let parse = |item: &str| {
            let (glob, weight) = item
                .rsplit_once('=')
                .filter(|(glob, _)| !glob.trim().is_empty())?;
            let weight = weight
                .trim()
                .parse()
                .ok()
                .filter(|weight| (1..=MOST).contains(weight))?;
            Some((glob.trim().to_owned(), weight))
        };
        let items = text.split(',').map(|item| {
            parse(item).ok_or_else(|| {
                invalid!(
                    "{item:?} is not a name and a weight from 1 to {MOST}, such as \"decode-*=3\""
                )
            })
        });
        items.collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self
            .0
            .iter()
            .map(|(glob, weight)| format!("{glob}={weight}"))
            .collect();
        f.write_str(&if items.is_empty() {
            "equal".into()
        } else {
            items.join(",")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Weights;

    #[test]
    fn the_first_matching_glob_gives_the_weight() {
        let weights: Weights = "decode-0 = 5, decode-*=3, job:*=2".parse().unwrap();
        assert_eq!(
            ["decode-0", "decode-1", "job:a", "other"].map(|name| weights.of(name)),
            [5, 3, 2, 1]
        );
        assert_eq!(weights.to_string().parse::<Weights>().unwrap(), weights);
    }

    #[test]
    fn weights_out_of_range_are_refused() {
        for text in ["a", "a=0", "a=101", "=3", "a=3,"] {
            assert!(text.parse::<Weights>().is_err(), "{text}");
        }
    }
}
