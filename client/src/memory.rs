//! Puts together what holds the hosts' device memory, for `%pxmem`. `engine/worker/looks/memory.py` finds it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tpukernel_base::Ranks;
use tpukernel_base::text::count;

use crate::pictures::{BLUE, GREY, ORANGE, Page, Row, amount};

const OPEN_ROWS: usize = 15;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Variable,
    /// `Out`, `_` or the last traceback, which `--free` lets go of.
    History,
    Other,
}

#[derive(Deserialize)]
struct Holder {
    name: String,
    kind: Kind,
    arrays: usize,
    /// On the device where it has the most, and on all of the host's.
    device_bytes: u64,
    host_bytes: u64,
    /// The others that hold some of the same arrays.
    also: Vec<String>,
}

/// One host's answer. It has no devices until it has started JAX.
#[derive(Deserialize)]
pub struct Memory {
    holders: Vec<Holder>,
    /// The arrays' bytes on each device.
    devices: Vec<u64>,
    /// What the runtime says of its fullest device, programs and their scratch space included: in use, and the limit.
    runtime: Option<(u64, u64)>,
    freed: Option<u64>,
}

/// The largest figure and the hosts that have it.
fn highest<'a>(figures: impl Iterator<Item = (&'a Ranks, u64)> + Clone) -> (u64, Ranks) {
    let most = figures.clone().map(|(_, figure)| figure).max().unwrap_or(0);
    (most, figures.filter(|(_, figure)| *figure == most).flat_map(|(ranks, _)| ranks.iter()).collect())
}

fn total<'a>(figures: impl Iterator<Item = (&'a Ranks, u64)>) -> u64 {
    figures.map(|(ranks, figure)| figure.saturating_mul(ranks.len() as u64)).fold(0, u64::saturating_add)
}

fn rows(hosts: &[(&Ranks, &Memory)], all: &Ranks, fullest: u64) -> Vec<Row> {
    let mut holders = BTreeMap::<(Kind, &str), Vec<(&Ranks, &Holder)>>::new();
    for (ranks, memory) in hosts {
        memory
            .holders
            .iter()
            .for_each(|holder| holders.entry((holder.kind, &holder.name)).or_default().push((ranks, holder)));
    }
    let row = |((kind, name), parts): ((Kind, &str), Vec<(&Ranks, &Holder)>)| {
        let (bytes, ranks) = highest(parts.iter().map(|(ranks, holder)| (*ranks, holder.device_bytes)));
        let also = BTreeSet::from_iter(parts.iter().flat_map(|(_, holder)| &holder.also).map(String::as_str));
        let share = bytes as f64 / fullest.max(1) as f64;
        let cells = vec![
            if also.is_empty() { name.into() } else { format!("{name} (also {})", Vec::from_iter(also).join(", ")) },
            parts.iter().map(|(_, holder)| holder.arrays).max().unwrap_or(0).to_string(),
            amount(total(parts.iter().map(|(ranks, holder)| (*ranks, holder.host_bytes)))),
            if ranks == *all { amount(bytes) } else { format!("{} on {}", amount(bytes), ranks.named()) },
            format!("{:.0}%", share * 100.0),
        ];
        let remark = if kind == Kind::History { "--free lets go of it".into() } else { String::new() };
        (bytes, Row { cells, bar: vec![(share, [BLUE, ORANGE, GREY][kind as usize])], remark })
    };
    let mut rows = Vec::from_iter(holders.into_iter().map(row));
    rows.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    rows.into_iter().map(|(_, row)| row).collect()
}

pub fn page(answers: &[(Ranks, Memory)]) -> Page {
    let hosts =
        Vec::from_iter(answers.iter().filter(|each| !each.1.devices.is_empty()).map(|(ranks, memory)| (ranks, memory)));
    let with = |has_jax: bool| {
        Ranks::from_iter(
            answers.iter().filter(|each| each.1.devices.is_empty() != has_jax).flat_map(|each| each.0.iter()),
        )
    };
    let (mut page, all) = (Page::default(), with(true));
    if !with(false).is_empty() {
        page.line(&format!("JAX has not started on {}, so no array holds device memory there.", with(false).named()));
    }
    if hosts.is_empty() {
        return page;
    }
    if hosts.iter().any(|(_, memory)| memory.freed.is_some()) {
        page.line(&match total(hosts.iter().map(|(ranks, memory)| (*ranks, memory.freed.unwrap_or(0)))) {
            0 => "Freed nothing: no array is held only by `Out`, `_` or the last traceback.".into(),
            freed => format!("Freed {}.", amount(freed)),
        });
    }
    let on_host = |memory: &Memory| memory.devices.iter().copied().fold(0, u64::saturating_add);
    let devices = total(hosts.iter().map(|(ranks, memory)| (*ranks, memory.devices.len() as u64)));
    let in_all = total(hosts.iter().map(|(ranks, memory)| (*ranks, on_host(memory))));
    let each_device =
        || hosts.iter().flat_map(|(ranks, memory)| memory.devices.iter().map(move |bytes| (*ranks, *bytes)));
    let ((most, ranks), least) = (highest(each_device()), each_device().map(|(_, bytes)| bytes).min().unwrap_or(0));
    let each = if least == most { amount(most) } else { format!("{} to {}", amount(least), amount(most)) };
    let place = if ranks == all {
        String::new()
    } else {
        format!(". The fullest {} {}", ranks.agree("is", "are"), ranks.named())
    };
    page.heading(&format!(
        "Arrays hold {} on {}, {each} on each{place}",
        amount(in_all),
        count(devices as usize, "device")
    ));
    if let Some((used, limit)) = hosts.iter().filter_map(|(_, memory)| memory.runtime).max() {
        page.line(&format!("With programs, the fullest device has {} of {} in use.", amount(used), amount(limit)));
    }
    let rows = rows(&hosts, &all, most);
    if !rows.is_empty() {
        page.table(&["held by", "arrays", "all devices", "each device", "share"], &rows, OPEN_ROWS);
    }
    page
}
