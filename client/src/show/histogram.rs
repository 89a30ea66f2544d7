//! A histogram of all hosts' elements. Bins are as wide as a power of two and have an edge at zero, so hosts need not
//! agree on them first: narrower ones fit into wider ones exactly.

use serde::Deserialize;
use tpukernel_base::text::bar;

use crate::pictures::{Anchor, Area, BLUE, Page, Svg, rounded};

const MOST_BINS: i64 = 64;

#[derive(Deserialize)]
pub struct Bins {
    /// Bin `n` starts at `n` times two to this power.
    exponent: i16,
    counts: Vec<(i64, u64)>,
}

/// Gives the bins' width, the number of the first, and the counts.
fn merge<'a>(parts: impl Iterator<Item = &'a Bins> + Clone) -> Option<(f64, i64, Vec<u64>)> {
    let widened = |to: i32| {
        parts.clone().flat_map(move |Bins { exponent, counts }| {
            counts.iter().map(move |(bin, count)| (bin >> (to - i32::from(*exponent)).min(63), *count))
        })
    };
    let mut exponent = i32::from(parts.clone().filter(|part| !part.counts.is_empty()).map(|part| part.exponent).max()?);
    loop {
        let (first, last) = widened(exponent).map(|bin| bin.0).min().zip(widened(exponent).map(|bin| bin.0).max())?;
        if last.saturating_sub(first) < MOST_BINS {
            let mut counts = vec![0u64; (last - first + 1) as usize];
            for (bin, count) in widened(exponent) {
                let total = &mut counts[(bin - first) as usize];
                *total = total.saturating_add(count);
            }
            return Some((f64::from(exponent).exp2(), first, counts));
        }
        exponent += 1;
    }
}

pub fn draw<'a>(page: &mut Page, parts: impl Iterator<Item = &'a Bins> + Clone) {
    let Some((width, first, counts)) = merge(parts).filter(|(.., counts)| counts.len() > 1) else { return };
    let edge = |bin: usize| (first as f64 + bin as f64) * width;
    let highest = counts.iter().copied().max().unwrap_or(0).max(1);
    let (mut svg, area) = (Svg::new(280.0, 226.0, "Histogram"), Area { x: 50.0, y: 20.0, width: 220.0, height: 170.0 });
    svg.text((area.x, 8.0), Anchor::Start, "Histogram");
    for (bin, count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        // One outlier must show.
        let height = (*count as f64 / highest as f64).max(0.015);
        let across = (bin as f64 / counts.len() as f64, (bin as f64 + 0.9) / counts.len() as f64);
        svg.fill(
            area.part(across, (1.0 - height, 1.0)),
            BLUE,
            &format!("{:e} to {:e}: {count}", edge(bin), edge(bin + 1)),
        );
    }
    let ends = |digits| [edge(0), edge(counts.len())].map(|end| rounded(end, digits));
    let [left, right] = (4..16).map(ends).find(|[left, right]| left != right).unwrap_or_else(|| ends(17));
    svg.frame(area);
    svg.label_bottom(area, &left, &right);
    svg.label_left(area, &rounded(highest as f64, 2), "0");
    let bars = counts.iter().map(|count| if *count > 0 { bar(*count as f64 / highest as f64) } else { ' ' });
    page.picture(svg, &format!("Histogram: {left} {} {right}\n", String::from_iter(bars)));
}
