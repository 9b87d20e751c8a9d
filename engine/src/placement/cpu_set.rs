//! A set of CPU numbers of any size, written as the kernel writes it: `0-3,8`.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;

/// Far more CPUs than any kernel supports; bounds what a corrupt list can make us allocate.
pub(super) const CPU_LIMIT: usize = 1 << 16;

/// A set of CPUs. It prints and serialises as a list of ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuSet(BTreeSet<usize>);

impl CpuSet {
    /// Reads a list such as `0-3,8`.
    pub(super) fn parse(list: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for range in list.trim().split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= CPU_LIMIT {
                return None;
            }
            cpus.extend(first..=last);
        }
        Some(Self(cpus))
    }

    /// Whether `cpu` is in the set.
    pub(super) fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// The CPUs in rising order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        let ranges: Vec<String> = cpus
            .chunk_by(|cpu, next| cpu + 1 == *next)
            .map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                _ => run[0].to_string(),
            })
            .collect();
        f.pad(&ranges.join(","))
    }
}

impl serde::Serialize for CpuSet {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_lists_survive_a_round_trip() {
        for list in ["", "0", "0-1", "0-3,8,10-11", "1023-1025,8191"] {
            assert_eq!(
                CpuSet::parse(&format!("{list}\n")).unwrap().to_string(),
                list
            );
        }
    }

    #[test]
    fn malformed_lists_are_refused() {
        for list in ["x", "3-1", "1-", "-1", "1,,2", "0-4294967295"] {
            assert_eq!(CpuSet::parse(list), None, "{list}");
        }
    }
}
