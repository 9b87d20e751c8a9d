//! From the rounds of a row's probes to its ratio, its spread and whether its target is met.

use serde::Serialize;

use super::probe::Probe;
use crate::row::{Row, format_bandwidth, format_rate, format_time};
use crate::tally::Spread;

/// Which figure of a row is compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    P50,
    P99,
    Rate,
    Bandwidth,
    /// Of the rate of the model's link.
    LinkShare,
    /// A figure that only some tests have, by its name in the JSON.
    #[serde(untagged)]
    Field(&'static str),
}

impl Metric {
    fn of(self, row: &Row) -> Option<f64> {
        match self {
            Self::P50 => row.p50_ns,
            Self::P99 => row.p99_ns,
            Self::Rate => Some(row.ops_per_s),
            Self::Bandwidth => Some(row.bytes_per_s),
            Self::LinkShare => Self::Field("link_share").of(row),
            Self::Field(name) => row.more.get(name)?.as_f64(),
        }
    }

    fn is_better_high(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth | Self::LinkShare)
    }

    pub fn format(self, value: f64) -> String {
        match self {
            Self::P50 | Self::P99 => format_time(value),
            Self::Rate => format_rate(value),
            Self::Bandwidth => format_bandwidth(value),
            Self::LinkShare => format!("{:.1}%", value * 100.0),
            Self::Field(_) if value >= 50.0 => format!("{value:.0}"),
            Self::Field(_) => format!("{value:.2}"),
        }
    }
}

/// A bound on our figure divided by theirs, or on our figure itself.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    Between(f64, f64),
}

impl Target {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::AtMost(bound) => value <= bound,
            Self::AtLeast(bound) => value >= bound,
            Self::Between(low, high) => (low..=high).contains(&value),
        }
    }
}

/// A row of the table, before it is measured.
#[derive(Clone, Debug)]
pub struct Comparison {
    work: String,
    metric: Metric,
    ours: Probe,
    /// The one with the best median counts.
    theirs: Vec<Probe>,
    target: Option<Target>,
    bound: Option<Target>,
}

/// Each probe with its row of each round; `None` where it did not run.
pub type Rounds = [(Probe, Vec<Option<Row>>)];

/// A row of the table. The field names are those of the JSON output.
#[derive(Debug, Serialize)]
pub struct Verdict {
    pub group: &'static str,
    pub work: String,
    pub metric: Metric,
    pub size: Option<usize>,
    pub ours: Option<Spread>,
    /// For a rate, how long an operation took in that stream.
    pub ours_p50_ns: Option<f64>,
    pub oversubscribed: bool,
    pub against: Option<String>,
    pub theirs: Option<Spread>,
    /// Of the ratios within each round.
    pub ratio: Option<Spread>,
    /// Rivals that were not installed or failed, and might have been better.
    pub missing: Vec<String>,
    /// For the ratio.
    pub target: Option<Target>,
    /// For our figure.
    pub bound: Option<Target>,
    pub met: Option<bool>,
}

impl Comparison {
    pub fn new(work: impl Into<String>, metric: Metric, ours: Probe) -> Self {
        Self {
            work: work.into(),
            metric,
            ours,
            theirs: Vec::new(),
            target: None,
            bound: None,
        }
    }

    pub fn against(&self, theirs: impl Into<Vec<Probe>>) -> Self {
        let theirs = theirs.into();
        Self {
            theirs,
            ..self.clone()
        }
    }

    /// Sets a target for the ratio.
    pub fn target(self, target: Target) -> Self {
        let target = Some(target);
        Self { target, ..self }
    }

    /// Sets a target for our figure.
    pub fn bound(self, bound: Target) -> Self {
        let bound = Some(bound);
        Self { bound, ..self }
    }

    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        std::iter::once(&self.ours).chain(&self.theirs)
    }

    pub fn judge(&self, group: &'static str, rounds: &Rounds) -> Verdict {
        let rows = |probe: &Probe| {
            let found = rounds.iter().find(|(known, _)| known == probe);
            found.map_or(&[][..], |(_, rows)| rows)
        };
        let values = |probe| -> Vec<Option<f64>> {
            let value = |row: &Option<Row>| self.metric.of(row.as_ref()?);
            rows(probe).iter().map(value).collect()
        };
        let spread = |probe| Spread::of(values(probe).into_iter().flatten());
        let sign = if self.metric.is_better_high() {
            1.0
        } else {
            -1.0
        };
        let measured = self
            .theirs
            .iter()
            .filter_map(|probe| Some((probe, spread(probe)?)));
        let best = measured.max_by(|a, b| (sign * a.1.median).total_cmp(&(sign * b.1.median)));
        let ratio = best.and_then(|(probe, _)| {
            let pairs = values(&self.ours).into_iter().zip(values(probe));
            Spread::of(pairs.filter_map(|(ours, theirs)| Some(ours? / theirs?)))
        });
        let missing = self.theirs.iter().filter(|probe| spread(probe).is_none());
        let missing: Vec<_> = missing.map(Probe::name).collect();
        let holds = |target: Target, figure: Option<Spread>| Some(target.admits(figure?.median));
        // A missing rival might have been better.
        let of_ratio = |target| holds(target, ratio).filter(|&met| !met || missing.is_empty());
        let of_figure = |bound| holds(bound, spread(&self.ours));
        let met = match (self.target.map(of_ratio), self.bound.map(of_figure)) {
            (Some(Some(false)), _) | (_, Some(Some(false))) => Some(false),
            (Some(first), Some(second)) => first.and(second),
            (first, second) => first.or(second).flatten(),
        };
        let our_rows = || rows(&self.ours).iter().flatten();
        let wait = Spread::of(our_rows().filter_map(|row| row.p50_ns));
        Verdict {
            group,
            work: self.work.clone(),
            metric: self.metric,
            size: our_rows().next().map(|row| row.size),
            ours: spread(&self.ours),
            ours_p50_ns: wait
                .filter(|_| self.metric == Metric::Rate)
                .map(|it| it.median),
            oversubscribed: our_rows().any(|row| row.oversubscribed),
            against: best.map(|(probe, _)| probe.name()),
            theirs: best.map(|(_, spread)| spread),
            ratio,
            met,
            missing,
            target: self.target,
            bound: self.bound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(probe: Probe, values: &[f64]) -> (Probe, Vec<Option<Row>>) {
        let row = |&value| {
            Some(Row {
                p50_ns: Some(value),
                ops_per_s: value,
                ..Row::default()
            })
        };
        (probe, values.iter().map(row).collect())
    }

    #[test]
    fn ratios_are_taken_within_rounds_against_the_best_rival() {
        let measured = [
            rounds(Probe::CacheLine, &[100.0, 300.0, 120.0]),
            rounds(Probe::Pipe, &[200.0, 400.0, 80.0]),
            rounds(Probe::Iceoryx2, &[500.0, 600.0, 600.0]),
        ];
        let judge = |metric, target| {
            let row = Comparison::new("", metric, Probe::CacheLine);
            row.against([Probe::Iceoryx2, Probe::Pipe])
                .target(target)
                .judge("", &measured)
        };
        let time = judge(Metric::P50, Target::AtMost(0.7));
        assert_eq!(time.against.as_deref(), Some("pipe"));
        assert_eq!(
            time.ratio,
            Some(Spread {
                median: 0.75,
                min: 0.5,
                max: 1.5
            })
        );
        assert_eq!(time.met, Some(false));
        let rate = judge(Metric::Rate, Target::AtLeast(0.2));
        assert_eq!(
            (rate.against.as_deref(), rate.met),
            (Some("iceoryx2"), Some(true))
        );
    }

    #[test]
    fn a_row_with_a_target_and_a_bound_must_meet_both() {
        let measured = [
            rounds(Probe::CacheLine, &[3.0]),
            rounds(Probe::Pipe, &[6.0]),
        ];
        let met = |rival, ratio, figure| {
            let row = Comparison::new("", Metric::P50, Probe::CacheLine).against([rival]);
            let row = row.target(Target::AtMost(ratio));
            row.bound(Target::AtMost(figure)).judge("", &measured).met
        };
        assert_eq!(met(Probe::Pipe, 0.5, 3.0), Some(true));
        assert_eq!(met(Probe::Pipe, 0.4, 3.0), Some(false));
        assert_eq!(met(Probe::Pipe, 0.5, 2.0), Some(false));
        assert_eq!(met(Probe::Iceoryx2, 0.5, 3.0), None);
        assert_eq!(met(Probe::Iceoryx2, 0.5, 2.0), Some(false));
    }

    #[test]
    fn a_target_is_not_met_while_a_rival_is_missing() {
        let measured = [
            rounds(Probe::CacheLine, &[1.0]),
            rounds(Probe::Pipe, &[2.0]),
        ];
        let row = Comparison::new("", Metric::P50, Probe::CacheLine);
        let row = row
            .against([Probe::Pipe, Probe::Iceoryx2])
            .target(Target::AtMost(1.0));
        let verdict = row.judge("", &measured);
        assert_eq!(
            (verdict.met, verdict.missing),
            (None, vec!["iceoryx2".into()])
        );
    }
}
