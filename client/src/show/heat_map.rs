//! An array as a grid of the means of its blocks.

use std::collections::BTreeMap;

use super::array::Plane;
use crate::pictures::{Anchor, Page, rounded};

/// Its place, row by row; the mean and the count of one host's finite elements in it; and whether that has others.
pub type Cell = (usize, f64, u64, bool);

const LEVELS: usize = 32;
/// Viridis at five points. It has no red, which is for what is not finite.
const RAMP: [[f64; 3]; 5] = [[68., 1., 84.], [59., 82., 139.], [33., 145., 140.], [94., 201., 98.], [253., 231., 37.]];
const NOT_FINITE: &str = "#ff2a2a";
const SHADES: [char; 8] = ['.', ':', '-', '=', '+', '*', '#', '@'];
const MOST_TEXT_ROWS: usize = 8;
const LARGEST_GRID: usize = 256;

#[derive(Clone, Copy, Default)]
struct Block {
    mean: f64,
    count: f64,
    is_bad: bool,
}

impl Block {
    fn with(self, other: Self) -> Self {
        let count = self.count + other.count;
        let weight = if count > 0.0 { other.count / count } else { 0.0 };
        Self { mean: self.mean * (1.0 - weight) + other.mean * weight, count, is_bad: self.is_bad || other.is_bad }
    }
}

fn colour(level: usize) -> String {
    let place = level as f64 / (LEVELS - 1) as f64 * (RAMP.len() - 1) as f64;
    let below = (place as usize).min(RAMP.len() - 2);
    let [red, green, blue] =
        [0, 1, 2].map(|at| (RAMP[below][at] + (RAMP[below + 1][at] - RAMP[below][at]) * (place - below as f64)) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn draw<'a>(page: &mut Page, plane: &Plane, grid: [usize; 2], size: u64, cells: impl Iterator<Item = &'a Cell>) {
    let [rows, columns] = grid.map(|length| length.clamp(1, LARGEST_GRID));
    let mut blocks = vec![Block::default(); rows * columns];
    for &(place, mean, count, is_bad) in cells {
        if let Some(block) = blocks.get_mut(place) {
            *block = block.with(Block { mean, count: count as f64, is_bad });
        }
    }
    let means = || blocks.iter().filter(|block| block.count > 0.0).map(|block| block.mean);
    let (least, most) = means().reduce(f64::min).zip(means().reduce(f64::max)).unwrap_or_default();
    // Means of equal elements differ in their last digits.
    let is_flat = most / 2.0 - least / 2.0 <= most.abs() * 1e-12;
    let level = |block: &Block, levels: usize| {
        let share = if is_flat { 0.5 } else { (block.mean / 2.0 - least / 2.0) / (most / 2.0 - least / 2.0) };
        (block.count > 0.0).then(|| ((share * levels as f64) as usize).min(levels - 1))
    };

    let title = if size > blocks.len() as u64 { "Means of blocks" } else { "Values" };
    let (mut svg, area) = plane.picture(title);
    let mut strokes = BTreeMap::<String, String>::new();
    for (place, block) in blocks.iter().enumerate() {
        let colour = if block.is_bad { Some(NOT_FINITE.into()) } else { level(block, LEVELS).map(colour) };
        if let Some(colour) = colour {
            *strokes.entry(colour).or_default() += &format!("M{} {}.5h1", place % columns, place / columns);
        }
    }
    let paths: String = strokes.iter().map(|(colour, path)| format!("<path stroke='{colour}' d='{path}'/>")).collect();
    let (across, down) = (area.width / columns as f64, area.height / rows as f64);
    svg.add(&format!(
        "<g shape-rendering='crispEdges' transform='matrix({across} 0 0 {down} {} {})'>{paths}</g>",
        area.x, area.y
    ));
    svg.frame(area);

    let (least, most, middle) = (rounded(least, 3), rounded(most, 3), area.bottom() + 26.0);
    let (left, step) = (area.x + 62.0, 3.0);
    for level in 0..LEVELS {
        let x = left + level as f64 * step;
        svg.add(&format!("<path stroke='{}' stroke-width='8' d='M{x} {middle}h{step}'/>", colour(level)));
    }
    svg.text((left - 4.0, middle), Anchor::End, &least);
    svg.text((left + LEVELS as f64 * step + 4.0, middle), Anchor::Start, &most);
    let has_bad = blocks.iter().any(|block| block.is_bad);
    if has_bad {
        svg.coloured_text((area.right(), 8.0), Anchor::End, "■ not finite", NOT_FINITE);
    }

    let legend = if has_bad { ", and ! where not finite" } else { "" };
    let mut text = format!("{title}, from . at {least} to @ at {most}{legend}:\n");
    for band in blocks.chunks(columns * rows.div_ceil(MOST_TEXT_ROWS)) {
        let shade =
            |column| match band.iter().skip(column).step_by(columns).copied().fold(Block::default(), Block::with) {
                Block { is_bad: true, .. } => '!',
                block => level(&block, SHADES.len()).map_or(' ', |level| SHADES[level]),
            };
        text += &format!("  {}\n", String::from_iter((0..columns).map(shade)));
    }
    page.picture(svg, &text);
}
