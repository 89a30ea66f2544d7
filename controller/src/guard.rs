//! Joins the guard, which compares launches and brings hosts to a boundary, to the cells and the hosts.

use std::collections::BTreeMap;
use std::time::Instant;

use tpukernel_base::{Rank, Ranks, Result};
use tpukernel_steps::{Action, CellView, Launches, Steps, Waiting};
use tpukernel_wire::protocol::{CellId, Down, Life, Outcome, RoundNumber, StepReport, Task};
use tpukernel_wire::to_json;

use crate::cells::{Cell, Cells};
use crate::hosts::{Host, Hosts};
use crate::io::{Step, ticket};

#[derive(Debug)]
pub struct Guard {
    steps: Steps,
    /// The worker that each rank's reports are from.
    workers: BTreeMap<Rank, String>,
    first_uneven_cell: Option<CellId>,
}

fn view(cell: &Cell, cells: &Cells, hosts: &Hosts, now: Instant) -> CellView {
    let is_silent = |(rank, outcome): (&Rank, &Outcome)| {
        matches!(outcome, Outcome::Lost(_)) && hosts.get(*rank).is_some_and(|host| host.given_up(now).is_some())
    };
    let waiting = cells.queued().find(|queued| queued.awaits_boundary_of == Some(cell.id));
    CellView {
        id: cell.id,
        targets: cell.targets().clone(),
        pending: cell.pending.iter().copied().collect(),
        has_failed: !cell.failures.is_empty(),
        has_silent_host: cell.failures.iter().any(is_silent),
        inside: cell.inside.map(|inside| inside.cell),
        waiting: waiting.map(|queued| Waiting { cell: queued.id, since: queued.since }),
    }
}

fn is_serving(host: &Host) -> bool {
    !host.is_gone() && !host.is_restarting() && !matches!(host.worker().life, Life::Dead(_))
}

impl Guard {
    /// `hosts` are as an earlier controller's log has them.
    pub fn new(hosts: &Hosts, now: Instant) -> Self {
        let with_launches = hosts.iter().filter(|(_, host)| is_serving(host) && host.is_distributed());
        let workers: BTreeMap<_, _> = with_launches.map(|(rank, host)| (rank, host.worker().uuid.clone())).collect();
        let first_uneven_cell = (!workers.is_empty()).then_some(0);
        Self { steps: Steps::new(ticket() >> 12, workers.keys().copied().collect(), now), workers, first_uneven_cell }
    }

    pub fn take_report(&mut self, hosts: &Hosts, rank: Rank, report: StepReport, now: Instant) {
        if let Some(host) = hosts.get(rank).filter(|host| is_serving(host)) {
            self.workers.entry(rank).or_insert_with(|| host.worker().uuid.clone());
            self.steps.take_report(rank, report, now);
        }
    }

    /// Forgets what a worker said once it has ended, or is about to.
    pub fn note_change(&mut self, hosts: &Hosts, rank: Rank) {
        let is_same =
            |uuid: &String| hosts.get(rank).is_some_and(|host| is_serving(host) && host.worker().uuid == *uuid);
        if self.workers.get(&rank).is_some_and(|uuid| !is_same(uuid)) {
            self.workers.remove(&rank);
            self.steps.forget(rank);
        }
    }

    /// Says whether the hosts are to stop together, and so get no SIGINT for now.
    pub fn interrupt(&mut self, cells: &Cells, hosts: &Hosts, id: CellId, now: Instant) -> bool {
        let runs_here = |cell: &&Cell| matches!(cell.submission.task, Task::Code(_) | Task::Script { .. });
        let cell = cells.running().filter(runs_here).find(|cell| cell.id == id);
        cell.is_some_and(|cell| self.steps.interrupt(&view(cell, cells, hosts, now), now))
    }

    pub fn boundary(&self, cell: CellId, ranks: &Ranks) -> Option<RoundNumber> {
        self.steps.boundary(cell, ranks)
    }

    pub fn is_settled(&self, cell: CellId) -> bool {
        self.steps.is_settled(cell)
    }

    /// Whether `advance` should not wait for the next tick.
    pub fn is_due(&self, cells: &Cells) -> bool {
        let has_just_finished = |cell: &Cell| cell.pending.is_empty() && !self.steps.knows_of_finish(cell.id);
        self.steps.is_urgent() || cells.running().any(has_just_finished)
    }

    pub fn advance(&mut self, step: &mut Step, cells: &mut Cells, hosts: &mut Hosts) {
        let views: Vec<CellView> = cells.running().map(|cell| view(cell, cells, hosts, step.now)).collect();
        for action in self.steps.advance(&views, hosts.ranks().len(), step.now) {
            match action {
                Action::Send(ranks, order) => {
                    let encoded = to_json(&Down::Steps(order));
                    ranks.iter().for_each(|rank| hosts.send_encoded(rank, encoded.clone(), Vec::new()));
                }
                Action::Warn(cell, warning) => cells.warn(step, cell, &warning),
                Action::OutOfStep { cell, why, signal } => cells.fail_out_of_step(step, cell, why, signal),
                Action::Stopping { cell, signal } => cells.stop(step, cell, signal),
                Action::Refuse { cell, why } => cells.refuse(step, cell, &why),
            }
        }
        for cell in &views {
            cells.describe_wait(cell.id, self.steps.whereabouts(cell), self.steps.progress(cell, step.now));
        }
    }

    /// Whether every host whose collectives span hosts has its launches watched.
    pub fn watches_all(&self, hosts: &Hosts) -> bool {
        hosts.iter().all(|(rank, host)| !host.is_distributed() || !is_serving(host) || self.steps.is_watching(rank))
    }

    pub fn warnings(&self, hosts: &Hosts, now: Instant) -> Vec<String> {
        if self.steps.is_idle() {
            return Vec::new();
        }
        let (mut busy, mut stuck) = (Ranks::default(), Ranks::default());
        for (rank, host) in hosts.iter() {
            match host.assignment() {
                Some(assigned) if assigned.abandoned => stuck.insert(rank),
                None if !host.vitals().other_work => {}
                _ => busy.insert(rank),
            }
        }
        self.steps.warnings(&busy, &stuck, now)
    }

    /// Call it when a cell has ended.
    pub fn note_ending(&mut self, hosts: &Hosts, cell: &Cell, now: Instant) {
        let is_out_of_step = cell.is_out_of_step() || !self.warnings(hosts, now).is_empty();
        self.first_uneven_cell = self.first_uneven_cell.or(Some(cell.id)).filter(|_| is_out_of_step);
    }

    /// The cell since which the hosts have been out of step. It is 0 if that began under an earlier controller.
    pub fn out_of_step_since(&self, hosts: &Hosts, now: Instant) -> Option<CellId> {
        (!self.warnings(hosts, now).is_empty()).then(|| self.first_uneven_cell.unwrap_or(0))
    }

    pub fn is_launching(&self, cell: CellId, now: Instant) -> bool {
        self.steps.is_launching(cell, now)
    }

    pub fn dismiss(&mut self) -> Result<()> {
        self.steps.dismiss()
    }

    pub fn launches(&self, rank: Rank, now: Instant) -> Option<Launches> {
        self.steps.launches(rank, now)
    }
}
