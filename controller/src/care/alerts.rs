//! What is worth a notification, of cells and hosts. None quotes a cell's code or output, which may hold a secret.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::text::duration;
use tpukernel_base::{Rank, Ranks, fold_equal};
use tpukernel_wire::protocol::{CellId, Verdict};

use super::Scene;
use crate::cells::Cell;
use crate::hosts::{Host, Unfit};

/// A host that is cut off for less may be back.
const LOST_FOR: Duration = Duration::from_secs(10);
/// Hosts that go within this time are told of together.
const GATHERING: Duration = Duration::from_secs(1);
/// A cell that often pauses for long, as for a checkpoint, is told of this seldom.
const BETWEEN_HANGS: Duration = Duration::from_hours(1);

pub type Alert = (&'static str, String);

#[derive(Debug, Default)]
pub struct Alerts {
    /// Since when each running cell has been held up, and when that was last told.
    holdups: BTreeMap<CellId, (Option<Instant>, Option<Instant>)>,
    told_of: Ranks,
    losing_since: Option<Instant>,
}

fn named(cell: &Cell) -> String {
    let user = &cell.submission.user;
    if user.is_empty() { format!("cell {}", cell.id) } else { format!("cell {} of {user}", cell.id) }
}

pub fn of_ending(cell: &Cell, long: Duration, now: Instant) -> Option<Alert> {
    let (ending, lasted) = (cell.ending()?, now.saturating_duration_since(cell.since));
    let (ename, time) = (ending.error.as_ref().map_or("", |error| &error.ename), duration(lasted));
    match ending.verdict {
        _ if cell.is_out_of_step() => {
            Some(("out_of_step", format!("the hosts went out of step in {}, after {time}.", named(cell))))
        }
        Verdict::Ok if lasted >= long => Some(("cell_ended", format!("{} ended well after {time}.", named(cell)))),
        Verdict::Error if lasted >= long => {
            let text = format!("{} failed after {time}, with {ename:.80} on {}.", named(cell), ending.failed.named());
            Some(("cell_failed", text))
        }
        _ => None,
    }
}

impl Alerts {
    pub fn of_hangs(&mut self, scene: &Scene, long: Duration) -> Vec<Alert> {
        let (now, mut alerts) = (scene.step.now, Vec::new());
        self.holdups.retain(|id, _| scene.cells.is_open(*id));
        for cell in scene.cells.running().filter(|cell| !cell.submission.chore) {
            let ((since, told), holdup) = (self.holdups.entry(cell.id).or_default(), cell.holdup());
            *since = since.or(Some(now)).filter(|_| holdup.is_some());
            let is_news = told.is_none_or(|told| Some(told) < *since && now >= told + BETWEEN_HANGS);
            if let Some(holdup) = holdup.filter(|_| is_news && since.is_some_and(|since| now >= since + long)) {
                *told = Some(now);
                alerts.push(("hang", format!("{} may hang. {holdup}.", named(cell))));
            }
        }
        alerts
    }

    pub fn of_losses(&mut self, scene: &Scene) -> Option<Alert> {
        let now = scene.step.now;
        let why = |(rank, host): (Rank, &Host)| match host.unfit()? {
            Unfit::Lost(_) if host.lost_for(now).is_some_and(|time| time < LOST_FOR) => None,
            Unfit::Stuck(_) => None,
            // The other lines are its stack and its last output.
            unfit => Some((rank, unfit.reason().lines().next()?.to_owned())),
        };
        let lost: Vec<(Rank, String)> = scene.hosts.iter().filter_map(why).collect();
        let is_unfit = |rank: &Rank| scene.hosts.get(*rank).is_none_or(|host| host.unfit().is_some());
        self.told_of = self.told_of.iter().filter(is_unfit).collect();
        let news = fold_equal(lost.into_iter().filter(|(rank, _)| !self.told_of.contains(*rank)));
        self.losing_since = self.losing_since.or(Some(now)).filter(|_| !news.is_empty());
        self.losing_since.take_if(|since| now >= *since + GATHERING)?;
        news.iter().for_each(|(ranks, _)| self.told_of.add(ranks));
        let lines: Vec<String> = news.iter().map(|(ranks, why)| format!("{} {why}", ranks.label())).collect();
        Some(("host_lost", lines.join("; ") + "."))
    }
}
