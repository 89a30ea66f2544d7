//! The chips' memory and duty cycle in the status. Hosts that report none add nothing to it.

use tpukernel_base::Ranks;
use tpukernel_base::text::{self, bar, count};
use tpukernel_wire::protocol::{Chip, HostStatus};

/// Up to this many hosts get figures. More get bars.
const MOST_WITH_FIGURES: usize = 8;
/// Hosts that tie are only counted if they are more scattered than this.
const MOST_RUNS_NAMED: usize = 4;
const HOSTS_IN_A_ROW: usize = 4;

fn fullness(chip: &Chip) -> Option<f64> {
    Some((chip.bytes_used? as f64 / chip.bytes_limit.filter(|limit| *limit > 0)? as f64).min(1.0))
}

fn duty(chip: &Chip) -> Option<f64> {
    chip.duty_cycle_percent.map(|percent| f64::from(percent.min(100)) / 100.0)
}

/// `12.0 GiB, 93%`
fn figures(chip: &Chip) -> String {
    let duty = chip.duty_cycle_percent.map(|percent| format!("{percent}%"));
    Vec::from_iter(chip.bytes_used.map(text::size).into_iter().chain(duty)).join(", ")
}

/// The range of a figure over all chips, and the hosts at the end of it that `pick` chooses.
fn spread(
    hosts: &[HostStatus],
    figure: impl Fn(&Chip) -> Option<u64>,
    words: impl Fn(u64) -> String,
    (end, pick): (&str, fn(u64, u64) -> u64),
) -> Option<String> {
    let all = || hosts.iter().flat_map(|host| &host.chips).filter_map(&figure);
    let (least, most) = all().min().zip(all().max())?;
    if words(least) == words(most) {
        return Some(words(most));
    }
    let is_at_the_end = |host: &&HostStatus| host.chips.iter().any(|chip| figure(chip) == Some(pick(least, most)));
    let ranks: Ranks = hosts.iter().filter(is_at_the_end).map(|host| host.rank).collect();
    let named = if ranks.runs().count() > MOST_RUNS_NAMED { count(ranks.len(), "host") } else { ranks.named() };
    let place = if ranks.len() == hosts.len() { String::new() } else { format!(" ({end} on {named})") };
    Some(format!("{} - {}{place}", words(least), words(most)))
}

pub fn summary(hosts: &[HostStatus]) -> Option<String> {
    let chips = || hosts.iter().flat_map(|host| &host.chips);
    chips().next()?;
    let limit = chips().find_map(|chip| chip.bytes_limit).map(|limit| format!(" of {}", text::size(limit)));
    let memory = spread(hosts, |chip| chip.bytes_used, text::size, ("fullest", u64::max));
    let percent = |chip: &Chip| chip.duty_cycle_percent.map(u64::from);
    let duty = spread(hosts, percent, |percent| format!("{percent}%"), ("idlest", u64::min));
    let memory = memory.map(|memory| format!("memory {memory}"));
    let parts = Vec::from_iter(memory.into_iter().chain(duty.map(|duty| format!("duty cycle {duty}"))));
    Some(format!("{}{}: {}", count(chips().count(), "chip"), limit.unwrap_or_default(), parts.join(", ")))
}

pub fn table(hosts: &[HostStatus]) -> String {
    let Some(summary) = summary(hosts) else { return String::new() };
    let known = hosts.iter().filter(|host| !host.chips.is_empty());
    if hosts.len() <= MOST_WITH_FIGURES {
        let row = |host: &HostStatus| {
            [format!("[{}]", host.rank)].into_iter().chain(host.chips.iter().map(figures)).collect()
        };
        return format!("{summary}\n{}", text::table(&Vec::from_iter(known.map(row))));
    }
    let tile = |host: &HostStatus| {
        let bars = |share: fn(&Chip) -> Option<f64>| {
            String::from_iter(host.chips.iter().map(|chip| share(chip).map_or('?', bar)))
        };
        [format!("[{}]", host.rank), format!("{} {}", bars(fullness), bars(duty))]
    };
    let rows = Vec::from_iter(Vec::from_iter(known.map(tile)).chunks(HOSTS_IN_A_ROW).map(<[_]>::concat));
    format!("{summary}\nEach chip's memory, then its duty cycle:\n{}", text::table(&rows))
}

/// For a host's tile: a row of bars for memory and one for the duty cycle, with a column for each chip.
pub fn bars(chips: &[Chip]) -> String {
    let row = |name: &str, colour: &str, share: fn(&Chip) -> Option<f64>| {
        let cell = |chip: &Chip| {
            let percent = share(chip)? * 100.0;
            Some(format!(
                "<span title=\"{}\" style=\"display:inline-block;width:2.2em;margin-right:2px;text-align:center;\
                 background:linear-gradient(to right,rgba({colour},0.55) {percent:.0}%,rgba(128,128,128,0.2) 0)\">\
                 {percent:.0}</span>",
                figures(chip)
            ))
        };
        let cells: String = chips.iter().filter_map(cell).collect();
        if cells.is_empty() { cells } else { format!("<div style=\"margin-top:2px\">{cells} % {name}</div>") }
    };
    row("memory", "209,96,196", fullness) + &row("duty", "0,162,80", duty)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_idle(idle: &[u32]) -> Option<String> {
        let host = |rank| {
            let chip = json!({"duty_cycle_percent": if idle.contains(&rank) { 5 } else { 90 }});
            serde_json::from_value(json!({"rank": rank, "state": "busy", "chips": [chip]})).unwrap()
        };
        summary(&Vec::from_iter((0..64).map(host)))
    }

    #[test]
    fn the_idlest_hosts_are_named_unless_they_are_many_and_scattered() {
        assert_eq!(with_idle(&[1, 2, 3, 9]).unwrap(), "64 chips: duty cycle 5% - 90% (idlest on ranks 1-3,9)");
        assert_eq!(with_idle(&[1, 3, 5, 7, 9]).unwrap(), "64 chips: duty cycle 5% - 90% (idlest on 5 hosts)");
    }
}
