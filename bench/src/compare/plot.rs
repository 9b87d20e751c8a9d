//! The two SVG plots: latency by percentile, and bandwidth by message size.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::probe::Probe;
use super::verdict::{Rounds, Verdict};
use crate::row::{Row, format_bandwidth, format_bytes, format_time};
use crate::tally::Spread;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(120, 120, 120),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];

type Series = (String, Vec<(f64, f64)>);

/// Each percentile's median over the rounds, at `1 / (1 - percentile)`.
pub fn latency(file: &Path, rounds: &Rounds) -> Result<()> {
    let mut series: Vec<Series> = Vec::new();
    for (probe, rows) in rounds {
        let name = match probe {
            Probe::Ours(_, _, case) if case.offered.is_some() => {
                "Corelane, fixed offered rate".into()
            }
            _ => probe.name(),
        };
        let point = |rank: f64| {
            let at = |row: &Row| match rank {
                50.0 => row.p50_ns,
                99.0 => row.p99_ns,
                _ => row.percentiles_ns.at(rank),
            };
            let nanos = Spread::of(rows.iter().flatten().filter_map(at))?.median;
            Some((100.0 / (100.0 - rank), nanos))
        };
        let points = [1.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 99.99]
            .into_iter()
            .filter_map(point);
        match series.iter_mut().find(|it| it.0 == name) {
            Some((_, earlier)) => earlier.extend(points),
            None => series.push((name, points.collect())),
        }
    }
    let rank = |x: &f64| format!("p{}", (10_000.0 - 10_000.0 / x).round() / 100.0);
    let title = "shm, 8 bytes one way, by percentile";
    draw(file, title, &series, (1.0..14_000.0, 10.0), &rank, &|y| {
        format_time(*y)
    })
}

pub fn bandwidth(file: &Path, verdicts: &[Verdict]) -> Result<()> {
    let series = |name: &str, side: fn(&Verdict) -> Option<Spread>| {
        let point = |verdict: &Verdict| Some((verdict.size? as f64, side(verdict)?.median));
        (name.into(), verdicts.iter().filter_map(point).collect())
    };
    let series = [
        series("Corelane", |it| it.ours),
        series("UCX, its better test", |it| it.theirs),
    ];
    let size = |x: &f64| format_bytes(x.round() as usize);
    let title = "shm, bandwidth by message size";
    draw(file, title, &series, (6.0..25e6, 8.0), &size, &|y| {
        format_bandwidth(*y)
    })
}

/// Draws lines on two logarithmic axes. `x` is that axis's range and the factor between its labels.
fn draw(
    file: &Path,
    title: &str,
    series: &[Series],
    x: (std::ops::Range<f64>, f64),
    x_label: &dyn Fn(&f64) -> String,
    y_label: &dyn Fn(&f64) -> String,
) -> Result<()> {
    let Some(y) = Spread::of(series.iter().flat_map(|it| &it.1).map(|point| point.1)) else {
        return Ok(());
    };
    let area = SVGBackend::new(file, (760, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(30)
        .y_label_area_size(80)
        .build_cartesian_2d(
            x.0.log_scale().base(x.1),
            (y.min / 1.5..y.max * 2.0).log_scale(),
        )?;
    chart
        .configure_mesh()
        .x_labels(8)
        .y_labels(12)
        .label_style(("sans-serif", 15))
        .light_line_style(TRANSPARENT)
        .x_label_formatter(x_label)
        .y_label_formatter(y_label)
        .draw()?;
    for ((name, points), colour) in series.iter().zip(COLOURS).filter(|it| !it.0.1.is_empty()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points.clone(), style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.85))
        .draw()?;
    Ok(area.present()?)
}
