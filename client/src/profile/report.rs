//! Each host's time in a profile, and the host that the others wait for.

use tpukernel_base::text::count;
use tpukernel_base::{Rank, Ranks};

use super::xplane::Times;
use crate::pictures::{Anchor, Area, BLUE, GREEN, GREY, ORANGE, Page, RED, Row, Svg, rounded};

/// A host is waited for if the others spend this much more of the trace in collectives, or idle.
const NOTABLE: f64 = 0.1;
const MOST_OPEN_ROWS: usize = 8;
const KINDS: [(&str, &str); 4] = [("compute", GREEN), ("collectives", BLUE), ("Python", ORANGE), ("idle", GREY)];

fn parts(times: &Times) -> [f64; 4] {
    [times.compute, times.collectives, times.python, times.idle]
}

fn shares(times: &Times) -> [f64; 4] {
    let total = parts(times).iter().sum::<f64>().max(f64::MIN_POSITIVE);
    parts(times).map(|part| part / total)
}

fn seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", seconds * 1000.0) } else { format!("{} s", rounded(seconds, 3)) }
}

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(0.0)
}

/// The slowest host comes last to each collective and to the cell's end, and so waits the least.
fn stragglers(hosts: &[(Rank, Times)]) -> Option<(Ranks, String)> {
    let wait = |(_, times): &(Rank, Times)| times.collectives + times.idle;
    let taking_part = Vec::from_iter(hosts.iter().filter(|(_, times)| times.collectives > 0.0));
    let waits = || taking_part.iter().copied().map(wait);
    let (least, most) = waits().reduce(f64::min).zip(waits().reduce(f64::max))?;
    let notable = NOTABLE * median(taking_part.iter().map(|(_, times)| parts(times).iter().sum()));
    let longer = [median(waits()), most].into_iter().find(|longer| longer - least >= notable)?;
    let (slow, others): (Vec<&(Rank, Times)>, Vec<_>) =
        taking_part.iter().partition(|host| wait(host) < least.midpoint(longer));
    if slow.len() > others.len() {
        let ranks: Ranks = others.iter().map(|(rank, _)| *rank).collect();
        let verb = ranks.agree("waits", "wait");
        return Some((Ranks::default(), format!("Only {} {verb}, for some or all of the others.", ranks.named())));
    }
    let typical = |hosts: &[&(Rank, Times)], kind: usize| median(hosts.iter().map(|(_, times)| parts(times)[kind]));
    let excess = |kind| typical(&slow, kind) - typical(&others, kind);
    let kind = if excess(0) > excess(2) { 0 } else { 2 };
    let ranks: Ranks = slow.iter().map(|(rank, _)| *rank).collect();
    let (own, theirs) = (seconds(typical(&slow, kind)), seconds(typical(&others, kind)));
    let sentence =
        format!("The others wait for {}: {own} in {}, against their {theirs}.", ranks.named(), KINDS[kind].0);
    Some((ranks, sentence))
}

/// A column for each host.
fn picture(hosts: &[(Rank, Times)], slow: &Ranks) -> Svg {
    let area = Area { x: 40.0, y: 20.0, width: (hosts.len() as f64 * 60.0).clamp(300.0, 640.0), height: 110.0 };
    let mut svg = Svg::new(area.right() + 20.0, 150.0, "Each host's time");
    let mut left = area.x;
    for (name, colour) in KINDS {
        svg.coloured_text((left, 8.0), Anchor::Start, &format!("■ {name}"), colour);
        left += (name.len() + 3) as f64 * Svg::DIGIT;
    }
    let (each, labelled) = (1.0 / hosts.len() as f64, hosts.len().div_ceil(16));
    let near_slow = |column: usize| {
        hosts
            .iter()
            .take(column + labelled)
            .skip((column + 1).saturating_sub(labelled))
            .any(|host| slow.contains(host.0))
    };
    for (column, (rank, times)) in hosts.iter().enumerate() {
        let (across, mut bottom) = ((column as f64 * each, (column as f64 + 0.88) * each), 1.0);
        for (share, (name, colour)) in shares(times).into_iter().zip(KINDS) {
            svg.fill(area.part(across, (bottom - share, bottom)), colour, &format!("rank {rank}: {name}"));
            bottom -= share;
        }
        let at = (area.x + (across.0 + across.1) / 2.0 * area.width, area.bottom() + 10.0);
        if slow.contains(*rank) {
            svg.coloured_text(at, Anchor::Middle, &rank.to_string(), RED);
        } else if column % labelled == 0 && !near_slow(column) {
            svg.text(at, Anchor::Middle, &rank.to_string());
        }
    }
    svg.label_left(area, "100%", "0");
    svg.text((area.x - 10.0, area.bottom() + 10.0), Anchor::End, "rank");
    svg
}

pub fn page(hosts: &[(Rank, Times)]) -> Page {
    let mut page = Page::default();
    let length = median(hosts.iter().map(|(_, times)| parts(times).iter().sum()));
    page.heading(&format!("{} on {}", seconds(length), count(hosts.len(), "host")));
    let (slow, sentence) = stragglers(hosts).unzip();
    let slow = slow.unwrap_or_default();
    let apart: Ranks = hosts.iter().filter(|(_, times)| times.collectives == 0.0).map(|(rank, _)| *rank).collect();
    match sentence {
        Some(sentence) => page.alert(&sentence),
        None if apart.is_empty() && hosts.len() > 1 => page.line("No host holds the others up."),
        None => {}
    }
    if hosts.iter().all(|(_, times)| times.compute + times.collectives == 0.0) {
        page.line("No operation ran from start to end on any device. If the cell hangs, `%pxstack` shows where.");
    } else if !apart.is_empty() && hosts.len() > 1 {
        page.line(&format!("No collective ran on {}.", apart.named()));
    }
    page.picture(picture(hosts, &slow), "");
    let row = |(rank, times): &(Rank, Times)| {
        let figures = parts(times)
            .into_iter()
            .zip(shares(times))
            .map(|(part, share)| format!("{} ({:.0}%)", seconds(part), share * 100.0));
        let remark = if slow.contains(*rank) { "waited for".into() } else { String::new() };
        Row { cells: [rank.to_string()].into_iter().chain(figures).collect(), remark, ..Row::default() }
    };
    let mut rows = Vec::from_iter(hosts.iter().map(row));
    if rows.len() > MOST_OPEN_ROWS {
        rows.sort_by_key(|row| row.remark.is_empty());
    }
    page.table(&["rank", "compute", "collectives", "Python", "idle"], &rows, MOST_OPEN_ROWS);
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(times: &[[f64; 3]]) -> Option<String> {
        let hosts = (0..).zip(times.iter().map(|&[compute, collectives, python]| Times {
            compute,
            collectives,
            python,
            idle: 0.0,
        }));
        stragglers(&Vec::from_iter(hosts)).map(|(_, sentence)| sentence)
    }

    #[test]
    fn those_that_wait_the_least_are_named_with_the_cause() {
        let usual = [2.0, 7.0, 1.0];
        assert_eq!(
            named(&[usual, [8.0, 1.0, 1.0]]).unwrap(),
            "The others wait for rank 1: 8 s in compute, against their 2 s."
        );
        let two = named(&[[2.0, 1.0, 7.0], usual, usual, [2.0, 1.5, 6.5], usual]).unwrap();
        assert!(two.contains("ranks 0,3: 7 s in Python"), "{two}");
    }

    #[test]
    fn a_few_that_wait_are_not_taken_for_nobody() {
        let busy = [2.0, 1.0, 7.0];
        assert_eq!(named(&[[2.0, 7.0, 1.0], busy, busy]).unwrap(), "Only rank 0 waits, for some or all of the others.");
    }

    #[test]
    fn noise_and_hosts_outside_the_mesh_are_not_named() {
        assert_eq!(named(&[[2.0, 7.0, 1.0], [2.4, 6.5, 1.1], [0.0, 0.0, 10.0]]), None);
        assert_eq!(named(&[]), None);
    }
}
