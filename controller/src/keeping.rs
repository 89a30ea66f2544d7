//! The controller's share of `%pxrestart --keep`: when variables may be kept, and whether every host has kept them.

use std::collections::BTreeMap;
use std::time::Instant;

use tpukernel_base::text::indent;
use tpukernel_base::{Error, Rank, Ranks, Result, fold_equal};
use tpukernel_wire::protocol::{CellId, Down, HostState, Json, Keep, Reply, Value};

use crate::hosts::{Fitness, Hosts, Unfit};

const NOTHING: &str = "nothing was restarted";

/// Why this host's variables can't be written now. Those of a cell that runs on would be of different steps.
pub fn obstacle(hosts: &Hosts, rank: Rank, now: Instant) -> Option<String> {
    match hosts.fitness(rank, now) {
        Fitness::Unfit(Unfit::Stuck(_) | Unfit::Dead(_)) => None,
        Fitness::Ready if hosts.get(rank).is_some_and(|host| host.state() == HostState::Idle) => None,
        Fitness::Ready => Some("is busy with a request of ipyparallel's client".into()),
        Fitness::Busy(cell) => Some(format!("is running cell {cell}")),
        Fitness::Wait => Some("is starting, or was just cut off".into()),
        Fitness::Unfit(unfit) => Some(unfit.reason()),
    }
}

/// Those that have lost their variables, and are to get what the others hold in full.
pub fn absent(hosts: &Hosts) -> Ranks {
    hosts.ranks().iter().filter(|rank| hosts.has_lost_variables(*rank)).collect()
}

pub fn check_ready(hosts: &Hosts, now: Instant) -> Result<()> {
    let obstacles = fold_equal(hosts.ranks().iter().filter_map(|rank| Some((rank, obstacle(hosts, rank, now)?))));
    if absent(hosts) == hosts.ranks() {
        return Err(Error::new(format!("{NOTHING}: no host has variables left to keep"))
            .hint("restart without `--keep`; `%pxrestore` then brings back the last save"));
    } else if obstacles.is_empty() {
        return Ok(());
    }
    let lines: Vec<String> = obstacles.iter().map(|(ranks, why)| indent(&format!("{} {why}", ranks.label()))).collect();
    let hint = match hosts.iter().any(|(_, host)| host.is_gone()) {
        true => "`tpukernel up` replaces a host whose engine has ended; then try again",
        false => "wait, or interrupt the cell, which stops its loop after a whole step",
    };
    Err(Error::new(format!("{NOTHING}, since not every host can keep its variables:\n{}", lines.join("\n"))).hint(hint))
}

pub fn ask(hosts: &mut Hosts, question: u64, out_of_step_since: Option<CellId>, yes: bool, now: Instant) {
    let is_stuck = |rank| (rank, matches!(hosts.fitness(rank, now), Fitness::Unfit(Unfit::Stuck(_))));
    let stuck: Vec<(Rank, bool)> = hosts.ranks().without(&absent(hosts)).iter().map(is_stuck).collect();
    let is_lending = stuck.len() < hosts.ranks().len();
    let may_hang = out_of_step_since.is_some() || is_lending || stuck.iter().any(|(_, is_stuck)| *is_stuck);
    for (rank, is_stuck) in stuck {
        let keep = Keep { question, is_stuck, may_hang, yes, is_lending, out_of_step_since };
        hosts.send(rank, &Down::Keep(keep), Vec::new());
    }
}

/// `absent` is as it was when the hosts were asked.
pub fn conclude(
    hosts: &Hosts,
    answers: BTreeMap<Rank, Json>,
    after: CellId,
    absent: Ranks,
    now: Instant,
) -> Result<Reply> {
    if answers.len() + absent.len() < hosts.ranks().len() {
        check_ready(hosts, now)?;
        let died = self::absent(hosts).without(&absent);
        let why = if died.is_empty() {
            "not every host has kept its variables".into()
        } else {
            format!("{} died meanwhile", died.named())
        };
        return Err(Error::new(format!("{NOTHING}: {why}")).hint("try again"));
    }
    let values = fold_equal(answers).into_iter().map(|(ranks, value)| Value { ranks, value, buffers: 0 });
    Ok(Reply::Kept { values: values.collect(), after, absent })
}

pub fn check_nothing_since(kept_after: CellId, last: CellId) -> Result<()> {
    if last == kept_after {
        return Ok(());
    }
    Err(Error::new(format!("{NOTHING}: cell {last} came while the variables were being written")).hint("try again"))
}
