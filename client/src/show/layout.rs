//! Which host holds which part of an array.

use std::collections::BTreeMap;

use tpukernel_base::Ranks;

use super::array::Plane;
use crate::pictures::{Anchor, Area, Page, Svg};

/// Its start and stop along the rows, and along the columns.
pub type Part = [(u64, u64); 2];

const MOST_LISTED: usize = 8;
const DARK_TEXT: &str = "#111";

/// Joins parts that are next to each other along `axis`, if the same hosts hold them.
fn joined(mut parts: Vec<(Part, Ranks)>, axis: usize) -> Vec<(Part, Ranks)> {
    parts.sort_by_key(|(part, _)| (part[1 - axis], part[axis]));
    parts.dedup_by(|(next, next_ranks), (part, ranks)| {
        let continues = ranks == next_ranks && part[1 - axis] == next[1 - axis] && part[axis].1 == next[axis].0;
        if continues {
            part[axis].1 = next[axis].1;
        }
        continues
    });
    parts
}

/// Where the parts are too small for a label each, some have one.
fn label(svg: &mut Svg, labels: &mut Vec<Area>, within: Area, tile: Area, text: &str) {
    let text = if text.len() > 24 { format!("{text:.21}...") } else { text.into() };
    let (width, height) = (text.len() as f64 * Svg::DIGIT + 4.0, Svg::LINE);
    let own = Area { x: tile.x + (tile.width - width) / 2.0, y: tile.y + (tile.height - height) / 2.0, width, height };
    let is_inside =
        own.x >= within.x && own.right() <= within.right() && own.y >= within.y && own.bottom() <= within.bottom();
    let overlaps = |other: &Area| {
        own.x < other.right() && other.x < own.right() && own.y < other.bottom() && other.y < own.bottom()
    };
    if is_inside && !labels.iter().any(overlaps) {
        labels.push(own);
        svg.coloured_text((own.x + width / 2.0, own.y + height / 2.0), Anchor::Middle, &text, DARK_TEXT);
    }
}

pub fn draw<'a>(page: &mut Page, plane: &Plane, held: impl Iterator<Item = (&'a Ranks, &'a [Part])>) {
    let mut holders = BTreeMap::<Part, Ranks>::new();
    held.for_each(|(ranks, parts)| parts.iter().for_each(|part| holders.entry(*part).or_default().add(ranks)));
    let mut parts = joined(joined(holders.into_iter().collect(), 1), 0);
    parts.sort_by_key(|(part, _)| *part);

    let (mut svg, area) = plane.picture("Ranks that hold each part");
    let tile = |part: &Part| {
        let [rows, columns] = [0, 1].map(|axis| {
            let length = plane.lengths[axis].max(1) as f64;
            (part[axis].0 as f64 / length, part[axis].1 as f64 / length)
        });
        area.part(columns, rows)
    };
    let line = |(part, ranks): &(Part, Ranks)| {
        let edges = plane
            .axes
            .iter()
            .zip(part)
            .filter_map(|(axis, (start, stop))| Some(format!("{start}:{stop} of axis {}", (*axis)?)));
        format!("{} {} {}", ranks.label(), ranks.agree("holds", "hold"), Vec::from_iter(edges).join(", "))
    };
    // The golden angle keeps neighbours apart. Thin parts get one ramp, which shows their order.
    let highest = parts.iter().filter_map(|(_, ranks)| ranks.first()).max().unwrap_or(0).max(1);
    let is_thin = parts.iter().map(|(part, _)| tile(part)).any(|tile| tile.width.min(tile.height) < Svg::LINE / 2.0);
    let hue_step = if is_thin { 300.0 / f64::from(highest) } else { 137.5 };
    for held @ (part, ranks) in &parts {
        let hue = (f64::from(ranks.first().unwrap_or(0)) * hue_step + 210.0) % 360.0;
        svg.fill(tile(part), &format!("hsl({hue:.0},60%,72%)"), &line(held));
    }
    let mut labels = Vec::new();
    parts.iter().for_each(|(part, ranks)| label(&mut svg, &mut labels, area, tile(part), &ranks.to_string()));
    svg.frame(area);

    let mut text: String = parts.iter().take(MOST_LISTED).map(|part| line(part) + "\n").collect();
    if parts.len() > MOST_LISTED {
        text += &format!("and {} more parts\n", parts.len() - MOST_LISTED);
    }
    page.picture(svg, &text);
}
