//! A pytree as a table of its leaves.

use tpukernel_base::Ranks;
use tpukernel_base::text::count;

use super::leaves::Merged;
use crate::pictures::{BLUE, Page, RED, Row, amount, rounded};

/// A leaf of this size is marked if every device has all of it.
const LARGE: u64 = 1 << 20;
const OPEN_ROWS: usize = 40;

fn norm(leaf: &Merged) -> String {
    let norms = || leaf.values.iter().filter(|(_, read)| read.finite > 0).map(|(_, read)| read.norm);
    match norms()
        .reduce(f64::min)
        .zip(norms().reduce(f64::max))
        .map(|(least, most)| (rounded(least, 4), rounded(most, 4)))
    {
        Some((least, most)) if least != most => format!("{least}..{most}"),
        Some((least, _)) => least,
        None => "-".into(),
    }
}

fn is_large_and_replicated(leaf: &&Merged) -> bool {
    leaf.form.copies > 1 && leaf.form.bytes >= LARGE && leaf.form.device_bytes == Some(leaf.form.bytes)
}

fn remark(leaf: &Merged, hosts: &Ranks) -> String {
    let mut remarks = Vec::from_iter(leaf.form.obstacle.clone());
    remarks.extend(leaf.form.same_as.as_ref().map(|path| format!("the same array as {path}")));
    let (nan, infinite) =
        leaf.values.iter().fold((0, 0), |most, (_, read)| (read.nan.max(most.0), read.infinite.max(most.1)));
    for (number, what) in [(nan, "NaN"), (infinite, "infinite")] {
        remarks.extend((number > 0).then(|| format!("{number} {what}")));
    }
    if is_large_and_replicated(&leaf) {
        remarks.push(format!("replicated on {} devices", leaf.form.copies));
    }
    if !leaf.odd_replicas.is_empty() {
        remarks.push(format!("replicas differ on {}", leaf.odd_replicas.named()));
    }
    remarks.extend((leaf.values.len() > 1).then(|| "differs between hosts".into()));
    remarks.extend((leaf.ranks() != *hosts).then(|| format!("only on {}", leaf.ranks().named())));
    remarks.extend(leaf.partial().map(|share| format!("{share} was read")));
    remarks.join(", ")
}

pub fn page(expression: &str, leaves: &[Merged], hosts: &Ranks, left_out: usize) -> Page {
    // Where hosts disagree on a leaf, the totals have the lowest rank's.
    let counted = || leaves.iter().filter(|leaf| leaf.ranks().first() == hosts.first() && leaf.form.same_as.is_none());
    let total = |figure: fn(&Merged) -> u64| counted().map(figure).fold(0, u64::saturating_add);
    let mut page = Page::default();
    let on_device = Some(total(|leaf| leaf.form.device_bytes.unwrap_or(0))).filter(|bytes| *bytes > 0);
    page.heading(&format!(
        "{expression}: {}, {}, {}{}",
        count(counted().count(), "array"),
        count(total(|leaf| leaf.form.size()) as usize, "element"),
        amount(total(|leaf| leaf.form.bytes)),
        on_device.map(|bytes| format!(", {} on each device", amount(bytes))).unwrap_or_default()
    ));
    let mut bad = leaves.iter().filter(|leaf| !leaf.bad_ranks.is_empty());
    if let Some(first) = bad.next() {
        let more = Some(bad.count()).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
        page.alert(&format!(
            "Not finite: {expression}{}{}. Norms leave those elements out.",
            first.form.path,
            more.unwrap_or_default()
        ));
    }
    let largest = leaves.iter().filter_map(|leaf| leaf.form.device_bytes).max().unwrap_or(0).max(1);
    let row = |leaf: &Merged| {
        let form = leaf.form;
        let colour = if is_large_and_replicated(&leaf) { RED } else { BLUE };
        Row {
            cells: vec![
                if form.path.is_empty() { expression.into() } else { form.path.clone() },
                form.type_and_shape(),
                amount(form.bytes),
                form.sharding.split(" of the mesh").next().unwrap_or_default().into(),
                norm(leaf),
                form.device_bytes.map(amount).unwrap_or_default(),
            ],
            bar: Vec::from_iter(form.device_bytes.map(|bytes| (bytes as f64 / largest as f64 / 2.0, colour))),
            remark: remark(leaf, hosts),
        }
    };
    let mut rows = Vec::from_iter(leaves.iter().map(row));
    if rows.len() > OPEN_ROWS {
        // What is marked must not hide among the collapsed rows.
        rows.sort_by_key(|row| row.remark.is_empty());
    }
    page.table(&["leaf", "type", "size", "sharding", "norm", "each device"], &rows, OPEN_ROWS);
    if left_out > 0 {
        page.alert(&format!(
            "That is the most that it reads, and leaves out {}. Show a part of it.",
            count(left_out, "array")
        ));
    }
    page
}
