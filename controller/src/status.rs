//! The state of every host: as data, as a folded table and as a grid.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::text::{self, count};
use tpukernel_base::{Rank, Ranks, fold_equal};
use tpukernel_fold::html::{escape, pre};
use tpukernel_steps::Launches;
use tpukernel_wire::protocol::{HostState, HostStatus, Status};

use crate::chips;
use crate::guard::Guard;
use crate::hosts::{Host, Hosts, Unfit};

/// Up to this many hosts get a row each.
const UNFOLDED_ROWS: usize = 8;

/// With `awaits_init`, idle hosts count as starting: an `--init` file may be about to run on them.
pub(crate) fn host_statuses(hosts: &Hosts, guard: &Guard, awaits_init: bool, now: Instant) -> Vec<HostStatus> {
    let mut statuses: Vec<HostStatus> =
        hosts.ranks().iter().map(|rank| host_status(rank, hosts.get(rank), guard.launches(rank, now), now)).collect();
    for status in statuses.iter_mut().filter(|status| awaits_init && status.state == HostState::Idle) {
        status.state = HostState::Starting;
    }
    statuses
}

fn host_status(rank: Rank, host: Option<&Host>, launches: Option<Launches>, now: Instant) -> HostStatus {
    let state = host.map_or(HostState::Starting, Host::state);
    let alive = host.filter(|_| state != HostState::Dead);
    let assignment = alive.and_then(Host::assignment);
    let vitals = alive.map(|host| host.vitals().clone()).unwrap_or_default();
    HostStatus {
        rank,
        hostname: host.and_then(Host::hostname).map(String::from),
        state,
        engine_pid: host.and_then(Host::engine_pid),
        worker_pid: alive.and_then(|host| host.worker().pid),
        reason: host.map_or(Some(Unfit::Missing), Host::unfit).map(|unfit| unfit.reason()),
        cell: assignment.map(|assigned| assigned.cell),
        seconds_in_cell: assignment.map(|assigned| now.saturating_duration_since(assigned.since).as_secs_f64()),
        memory_bytes: vitals.memory,
        python: host.and_then(|host| host.worker().python.clone()),
        relay: alive.and_then(Host::relay),
        jax: vitals.jax,
        launches: launches.as_ref().map(|launches| launches.count),
        launches_per_second: launches.map(|launches| launches.per_second),
        switched_off: vitals.switched_off,
        versions: vitals.versions,
        chips: if state == HostState::Lost { Vec::new() } else { vitals.chips },
    }
}

/// `64 hosts: 63 idle, 1 busy`
fn headline(status: &Status) -> String {
    let states = fold_equal(status.hosts.iter().map(|host| (host.rank, host.state)));
    let states: Vec<String> = states.iter().map(|(ranks, state)| format!("{} {}", ranks.len(), state.name())).collect();
    let name = status.name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
    format!("{name}{}: {}", count(status.hosts.len(), "host"), states.join(", "))
}

/// `37 MiB`, or `37 MiB - 41 MiB` where the hosts differ.
fn span(values: impl Iterator<Item = u64> + Clone) -> String {
    match (values.clone().min().map(text::size), values.max().map(text::size)) {
        (Some(least), Some(most)) if least != most => format!("{least} - {most}"),
        (least, _) => least.unwrap_or_default(),
    }
}

/// `1200, 35.0/s`, or a range where the hosts differ.
fn launches(hosts: &[&HostStatus]) -> String {
    let counts = || hosts.iter().filter_map(|host| host.launches);
    let count = match counts().min().zip(counts().max()) {
        None | Some((_, 0)) => return String::new(),
        Some((least, most)) if least == most => least.to_string(),
        Some((least, most)) => format!("{least} - {most}"),
    };
    let busy = hosts.iter().filter(|host| host.state == HostState::Busy);
    let rate = busy.filter_map(|host| host.launches_per_second).reduce(f64::min);
    rate.map_or(count.clone(), |rate| format!("{count}, {rate:.1}/s"))
}

/// What there is to say of hosts in one state: their cell, memory, JAX process, device memory and launches.
fn facts(hosts: &[&HostStatus]) -> [String; 5] {
    let longest = hosts.iter().filter_map(|host| host.seconds_in_cell).fold(0.0, f64::max);
    let time = text::duration(Duration::try_from_secs_f64(longest).unwrap_or_default());
    let cell = hosts.first().and_then(|host| host.cell).map(|cell| format!("{cell}, for {time}"));
    let jax = || hosts.iter().filter_map(|host| host.jax.as_ref());
    let limit = jax().find_map(|jax| jax.device_bytes_limit).map(|limit| format!(" of {}", text::size(limit)));
    [
        cell.unwrap_or_default(),
        span(hosts.iter().filter_map(|host| host.memory_bytes)),
        jax().filter_map(|jax| jax.process_index).collect::<Ranks>().to_string(),
        span(jax().filter_map(|jax| jax.device_bytes_used)) + &limit.unwrap_or_default(),
        launches(hosts),
    ]
}

fn remarks(status: &Status) -> Vec<String> {
    let reasons = fold_equal(status.hosts.iter().filter_map(|host| Some((host.rank, host.reason.as_ref()?))));
    let reasons = reasons.into_iter().map(|(ranks, reason)| format!("{} {reason}", ranks.label()));
    let mut switched_off = BTreeMap::<&String, Ranks>::new();
    for host in &status.hosts {
        host.switched_off.iter().for_each(|what| switched_off.entry(what).or_default().insert(host.rank));
    }
    let switched_off = switched_off.into_iter().map(|(what, ranks)| format!("{} {what}", ranks.label()));
    let warnings = status.warnings.iter().map(|warning| format!("Warning: {warning}"));
    reasons.chain(switched_off).chain(care_remarks(status)).chain(warnings).collect()
}

fn care_remarks(Status { idle_seconds, care, .. }: &Status) -> impl Iterator<Item = String> {
    let time = |seconds: u64| text::duration(Duration::from_secs(seconds));
    let timeout = care.idle_timeout.map(|timeout| format!(", of the {} that it may be", time(timeout)));
    let idle = idle_seconds.map(|idle| format!("Idle for {}{}.", time(idle), timeout.unwrap_or_default()));
    let last = care.last_save.as_ref().map_or("none yet".into(), |save| {
        let (when, size) = (text::utc(save.time), text::size(save.bytes));
        format!(
            "the last is of {when}, and took {size}, {:.1}s and a pause of {:.1}s",
            save.seconds, save.seconds_paused
        )
    });
    let autosave = care.autosave.map(|interval| format!("Autosave every {}: {last}.", time(interval)));
    idle.filter(|_| !care.is_parked).into_iter().chain(autosave).chain(care.recovery.clone())
}

pub fn table(status: &Status) -> String {
    let apart = status.hosts.len() <= UNFOLDED_ROWS;
    let groups =
        fold_equal(status.hosts.iter().map(|host| (host.rank, (host.state, host.cell, apart.then_some(host.rank)))));
    let mut rows = vec![
        ["RANK", "STATE", "CELL", "MEMORY", "JAX PROCESS", "DEVICE MEMORY", "LAUNCHES"].map(String::from).to_vec(),
    ];
    for (ranks, (state, ..)) in groups {
        let hosts: Vec<&HostStatus> = status.hosts.iter().filter(|host| ranks.contains(host.rank)).collect();
        rows.push([ranks.label(), state.name().into()].into_iter().chain(facts(&hosts)).collect());
    }
    for column in (2..rows[0].len()).rev() {
        if rows[1..].iter().all(|row| row[column].is_empty()) {
            rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    let remarks: String = remarks(status).iter().map(|remark| format!("{remark}\n")).collect();
    format!("{}\n{}{}{remarks}", headline(status), text::table(&rows), chips::table(&status.hosts))
}

/// A tile for each host. The colours are translucent, so that they suit light and dark themes.
pub(crate) fn grid(status: &Status) -> String {
    let tile = |host: &HostStatus| {
        let colour = match host.state {
            HostState::Idle => "0,162,80",
            HostState::Busy => "32,143,251",
            HostState::Starting => "128,128,128",
            HostState::Lost => "221,160,0",
            HostState::Dead => "231,92,88",
        };
        let facts = ["cell ", "", "JAX process ", "devices ", "launches "]
            .into_iter()
            .zip(facts(&[host]))
            .filter(|fact| !fact.1.is_empty());
        let facts: String = facts.map(|(name, fact)| format!("<br>{name}{}", escape(&fact))).collect();
        format!(
            "<div title=\"{}\" style=\"display:inline-block;vertical-align:top;min-width:7em;margin:2px;padding:3px 6px;\
             font-size:85%;line-height:1.4;background-color:rgba({colour},0.15);border-left:3px solid rgb({colour})\">\
             <b>{}</b> {}{facts}{}</div>",
            escape(host.hostname.as_deref().unwrap_or_default()),
            host.rank,
            host.state.name(),
            chips::bars(&host.chips)
        )
    };
    let remarks: String = remarks(status).iter().map(|remark| pre(remark)).collect();
    format!(
        "<div><b>{}</b></div><div>{}</div><div>{}</div>{remarks}",
        escape(&headline(status)),
        escape(&chips::summary(&status.hosts).unwrap_or_default()),
        status.hosts.iter().map(tile).collect::<String>()
    )
}
