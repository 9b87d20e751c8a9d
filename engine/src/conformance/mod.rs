//! The conformance suite: what every path between two clients must do, checked through the public
//! client API alone. The tests run it on each transport, and `corelane selftest` on real hardware.
//!
//! A [`Rig`] says where the two sides attach. Each case attaches clients of its own, and fails by
//! panicking.

/// Lists a file's cases under their functions' names.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$((stringify!($case), $case)),*];
    };
}

mod access;
mod bursts;
mod flow;
mod keeping;
mod kernels;
mod lives;
mod matching;
mod memory;
mod messages;
mod pair;
mod parts;
mod probing;
mod rig;
mod stopping;
mod threads;
mod transfers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

pub use memory::{RegionKind, pattern};
pub use rig::{Host, Rig};

type Case = (&'static str, fn(&Rig));

const GROUPS: [(&str, &[Case]); 12] = [
    ("messages", messages::CASES),
    ("matching", matching::CASES),
    ("flow", flow::CASES),
    ("transfers", transfers::CASES),
    ("parts", parts::CASES),
    ("bursts", bursts::CASES),
    ("probing", probing::CASES),
    ("access", access::CASES),
    ("stopping", stopping::CASES),
    ("keeping", keeping::CASES),
    ("lives", lives::CASES),
    ("threads", threads::CASES),
];

/// On a dead path every case would wait out its deadline, so the rest are skipped after this many.
const MOST_TIMEOUTS: usize = 2;

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It passed.
    Passed,
    /// It failed, for this reason.
    Failed(String),
    /// It was not run, for this reason.
    Skipped(String),
}

/// One case's result.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    /// `group::case`.
    pub case: String,
    /// How it ended.
    pub verdict: Verdict,
    /// How long it took.
    pub took: Duration,
}

impl Rig {
    /// Runs each case whose name contains `filter`, as the iterator is advanced.
    pub(crate) fn run<'a>(&'a self, filter: &'a str) -> impl Iterator<Item = Finding> + 'a {
        let local = (self.transports[0] == "shm").then_some(("lives", lives::LOCAL_CASES));
        let named = GROUPS.into_iter().chain(local).flat_map(|(group, cases)| {
            let name = move |&(name, case): &Case| (format!("{group}::{name}"), case);
            cases.iter().map(name)
        });
        let mut timeouts = 0;
        let chosen = named.filter(move |(name, _)| name.contains(filter));
        chosen.map(move |(case, body)| {
            let began = Instant::now();
            let verdict = if timeouts < MOST_TIMEOUTS {
                self.judge(body)
            } else {
                Verdict::Skipped(format!("{MOST_TIMEOUTS} earlier cases timed out"))
            };
            let took = began.elapsed();
            timeouts += usize::from(verdict != Verdict::Passed && took >= self.patience);
            Finding {
                case,
                verdict,
                took,
            }
        })
    }

    fn judge(&self, body: fn(&Rig)) -> Verdict {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(self))) else {
            return Verdict::Passed;
        };
        let literal = panic.downcast_ref::<&str>().map(|&text| text.to_owned());
        let text = literal.or_else(|| panic.downcast_ref::<String>().cloned());
        Verdict::Failed(text.unwrap_or_else(|| "it panicked".into()))
    }

    /// For a test: runs the cases whose names contain `filter`, and panics unless all pass.
    /// `CONFORMANCE_CASE` replaces the filter.
    #[track_caller]
    pub fn check(&self, filter: &str) {
        let chosen = std::env::var("CONFORMANCE_CASE");
        let findings: Vec<_> = self
            .run(chosen.as_deref().unwrap_or(filter))
            .inspect(|it| println!("{} {:?} in {:.0?}", it.case, it.verdict, it.took))
            .collect();
        assert!(!findings.is_empty(), "no case has such a name");
        let unpassed = findings.iter().filter(|it| it.verdict != Verdict::Passed);
        let unpassed: Vec<_> = unpassed.map(|it| &it.case).collect();
        assert!(unpassed.is_empty(), "did not pass: {unpassed:#?}");
    }
}
