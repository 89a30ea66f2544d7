//! One array: its figures, its corners and three pictures.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tpukernel_base::Ranks;
use tpukernel_base::text::{self, count};

use super::leaves::{Merged, Statistics};
use super::{heat_map, histogram, layout};
use crate::pictures::{Anchor, Area, Page, Row, Svg, amount};

const OPEN_ROWS: usize = 8;

/// One host's share of what only a single array is shown with.
#[derive(Deserialize)]
pub struct Detail {
    /// The axes that the pictures have as rows and as columns. An array of few dimensions lacks some.
    axes: [Option<usize>; 2],
    held: Vec<layout::Part>,
    /// The heat map's rows and columns.
    grid: [usize; 2],
    cells: Vec<heat_map::Cell>,
    histogram: histogram::Bins,
    /// Each with its indexes in the last two axes.
    corners: Vec<(u64, u64, String)>,
}

/// The two axes of the pictures.
pub struct Plane {
    pub axes: [Option<usize>; 2],
    pub lengths: [u64; 2],
}

impl Plane {
    /// An empty picture with its axes, and the area within them.
    pub fn picture(&self, title: &str) -> (Svg, Area) {
        let height = if self.axes[0].is_some() { 170.0 } else { 40.0 };
        let (mut svg, area) = (Svg::new(280.0, height + 56.0, title), Area { x: 50.0, y: 20.0, width: 220.0, height });
        svg.text((area.x, 8.0), Anchor::Start, title);
        let last = self.lengths.map(|length| length.saturating_sub(1).to_string());
        if let Some(axis) = self.axes[0] {
            svg.label_left(area, "0", &last[0]);
            svg.text((area.x - 4.0, area.y + height / 2.0), Anchor::End, &format!("axis {axis}"));
        }
        if let Some(axis) = self.axes[1] {
            svg.label_bottom(area, "0", &last[1]);
            svg.text((area.x + area.width / 2.0, area.bottom() + 10.0), Anchor::Middle, &format!("axis {axis}"));
        }
        (svg, area)
    }
}

/// Indexes in order, with `None` where some are skipped.
fn with_gaps(indexes: BTreeSet<u64>, length: u64) -> Vec<Option<u64>> {
    let (mut listed, mut next) = (Vec::new(), 0);
    for index in indexes {
        listed.extend((index > next).then_some(None));
        listed.push(Some(index));
        next = index.saturating_add(1);
    }
    listed.extend((next < length).then_some(None));
    listed
}

fn corners(shape: &[u64], details: &[(&Ranks, &Detail)]) -> String {
    let all = details.iter().flat_map(|(_, detail)| &detail.corners);
    let values: BTreeMap<_, _> = all.map(|(row, column, value)| ((*row, *column), value.as_str())).collect();
    if values.is_empty() {
        return String::new();
    }
    let length = |from_end: usize| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
    let columns = with_gaps(values.keys().map(|at| at.1).collect(), length(0));
    let width = values.values().map(|value| value.len()).max().unwrap_or(0);
    let cell = |row: Option<u64>, column: Option<u64>| match column {
        Some(column) => format!("{:>width$}", row.map_or("...", |row| values.get(&(row, column)).unwrap_or(&"?"))),
        None => "...".into(),
    };
    let row = |row| columns.iter().map(|column| cell(row, *column)).collect();
    let rows = Vec::from_iter(with_gaps(values.keys().map(|at| at.0).collect(), length(1)).into_iter().map(row));
    let leading = shape.len().saturating_sub(2);
    let title = if leading > 0 { format!("At [{}:, :]\n", "0, ".repeat(leading)) } else { String::new() };
    title + &text::table(&rows)
}

fn add_figures(page: &mut Page, array: &Merged, read: &Statistics, is_on_all_hosts: bool) {
    let [min, max, mean, norm] = read.figures(6);
    let of = if array.form.dtype.starts_with("complex") { "Of the magnitudes: " } else { "" };
    if read.bad() == 0 {
        return page.line(&format!("{of}min {min}, max {max}, mean {mean}, norm {norm}, no NaN"));
    }
    let ranks = if array.form.spans && !(is_on_all_hosts && array.form.device_bytes == Some(array.form.bytes)) {
        format!(", on {}", array.bad_ranks.named())
    } else {
        String::new()
    };
    let first = read.first_bad.as_deref().unwrap_or_default();
    page.alert(&format!("{} NaN and {} infinite{ranks}. The first is at {first:?}.", read.nan, read.infinite));
    page.line(&format!("{of}min {min}, max {max}, mean {mean}, norm {norm}, of the finite elements"));
}

fn add_each_hosts_figures(page: &mut Page, array: &Merged) {
    let row = |(ranks, read): &(Ranks, Statistics)| {
        let cells = [ranks.label()].into_iter().chain(read.figures(6)).collect();
        let remark =
            if read.bad() > 0 { format!("{} NaN, {} infinite", read.nan, read.infinite) } else { String::new() };
        Row { cells, remark, ..Row::default() }
    };
    let mut rows = Vec::from_iter(array.values.iter().map(row));
    rows.sort_by_key(|row| row.remark.is_empty());
    page.table(&["ranks", "min", "max", "mean", "norm"], &rows, OPEN_ROWS);
}

pub fn page(expression: &str, array: &Merged, details: &[(&Ranks, &Detail)]) -> Page {
    let (form, mut page) = (array.form, Page::default());
    let (Some((first_ranks, read)), Some((_, detail))) = (array.values.first(), details.first()) else { return page };
    page.heading(&format!("{expression}: {}, {}", form.type_and_shape(), amount(form.bytes)));
    let on_device = form.device_bytes.map(|bytes| format!(", {} on each device", amount(bytes))).unwrap_or_default();
    let copies = if form.copies > 1 {
        format!(", each element on {}", count(form.copies as usize, "device"))
    } else {
        String::new()
    };
    page.line(&format!("{}{on_device}{copies}", form.sharding));
    if let Some(share) = array.partial() {
        page.alert(&format!("This is only the {share} of it that is on {}.", array.ranks().named()));
    }
    if !array.odd_replicas.is_empty() {
        let ranks = array.odd_replicas.named();
        page.alert(&format!("Its replicas differ on {ranks}, and only one is shown. `%pxcheck` says more."));
    }
    if array.values.len() > 1 {
        page.line("Each host has an array of its own, and they differ:");
        add_each_hosts_figures(&mut page, array);
        page.line(&format!("The rest is that of {}. `--targets` picks another.", first_ranks.named()));
    } else if !form.spans && first_ranks.len() > 1 {
        page.line(&format!("It is equal on {}.", first_ranks.named()));
    }
    add_figures(&mut page, array, read, details.iter().all(|(_, detail)| !detail.held.is_empty()));
    page.preformatted(&corners(&form.shape, details));
    if form.size() < 2 {
        return page;
    }
    let lengths = detail.axes.map(|axis| axis.and_then(|axis| form.shape.get(axis)).map_or(1, |length| *length));
    let plane = Plane { axes: detail.axes, lengths };
    if form.spans {
        layout::draw(&mut page, &plane, details.iter().map(|(ranks, detail)| (*ranks, &detail.held[..])));
    }
    heat_map::draw(&mut page, &plane, detail.grid, form.size(), details.iter().flat_map(|(_, detail)| &detail.cells));
    histogram::draw(&mut page, details.iter().map(|(_, detail)| &detail.histogram));
    page
}
