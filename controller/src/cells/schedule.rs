//! A cell's way from a client's request, through the queue and the log, to its start.

use std::time::{Duration, Instant};

use tpukernel_base::text::size;
use tpukernel_base::{Error, Rank, Ranks, Result};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{Bulk, CellId, Order, RoundNumber, Task, Verdict};

use super::cell::{Cell, Inside, Wait};
use super::messages::{plain_failure, refusal};
use super::table::{CellEvent, Cells};
use crate::hosts::{Fitness, Hosts, Unfit};
use crate::io::{Step, ticket};
use crate::journal::{Entry, Submission};

const MOST_QUEUED: usize = 1000;
const MOST_QUEUED_BYTES: usize = 8 << 30;
/// A cell that waits for anything but another cell says so after this long.
const SILENT_WAIT: Duration = Duration::from_secs(2);
const RECOVERING: &str = "Waiting for the variables to come back from the last save.";

/// How a queued cell's targets stand.
#[derive(Default)]
struct Readiness {
    busy_with: Option<CellId>,
    busy: Ranks,
    awaited: Ranks,
    unfit: Vec<(Rank, Unfit)>,
}

impl Readiness {
    fn of(cell: &Cell, hosts: &Hosts, now: Instant) -> Self {
        let mut readiness = Self::default();
        for rank in cell.targets().iter() {
            match if cell.submission.chore { hosts.fitness_to_save(rank, now) } else { hosts.fitness(rank, now) } {
                Fitness::Ready => {}
                Fitness::Busy(other) => {
                    readiness.busy_with.get_or_insert(other);
                    readiness.busy.insert(rank);
                }
                Fitness::Wait => readiness.awaited.insert(rank),
                Fitness::Unfit(why) => readiness.unfit.push((rank, why)),
            }
        }
        readiness
    }
}

impl Cells {
    /// `buffers` go with a call.
    pub fn submit(
        &mut self,
        step: &mut Step,
        hosts: &Hosts,
        submission: Submission,
        buffers: Frames,
    ) -> Result<CellId> {
        self.check_room(step)?;
        if !matches!(submission.task, Task::Code(_)) {
            let ranks = hosts.with_ipyparallel_engine(&submission.targets);
            if !ranks.is_empty() {
                return Err(Error::new(format!("ipyparallel's engine on {} can only run code cells", ranks.named()))
                    .hint("start it with `tpukernel engine`"));
            }
        }
        let id = self.index.last_id() + 1;
        self.live.insert(id, Cell { buffers, ..Cell::new(id, submission.clone(), step.now) });
        let place = match &submission {
            Submission { init: true, .. } => 0,
            Submission { now: true, .. } | Submission { chore: true, .. } => {
                let goes_first = |other: &Submission| !other.is_users() || (other.now && submission.now);
                self.queued().take_while(|cell| goes_first(&cell.submission)).count()
            }
            _ => self.queue.len(),
        };
        self.queue.insert(place, id);
        self.record(step, id, Entry::Submitted(submission));
        Ok(id)
    }

    /// The buffers of a cell that has just been submitted will follow its start.
    pub fn stream(&mut self, id: CellId, sizes: Option<Vec<u64>>) {
        self.live.entry(id).and_modify(|cell| cell.streamed = sizes);
    }

    fn check_room(&self, step: &Step) -> Result<()> {
        if step.journal.is_full() && step.journal.stalled_for(step.now).is_some() {
            return Err(Error::new(
                "the cell did not run: too much waits for the cell log, whose disk does not answer",
            )
            .hint("run it again when `tpukernel status` no longer warns of that"));
        }
        let bytes: usize = self.queued().flat_map(|cell| &cell.buffers).map(|buffer| buffer.len()).sum();
        if self.queue.len() >= MOST_QUEUED || bytes > MOST_QUEUED_BYTES {
            let limits = format!("{MOST_QUEUED} cells or {}", size(MOST_QUEUED_BYTES as u64));
            return Err(
                Error::new(format!("the cell did not run: the queue is full ({limits})")).hint("wait, or interrupt")
            );
        }
        Ok(())
    }

    /// Returns the queued cells that can `start` now, and refuses those with a target that won't be ready.
    ///
    /// A cell whose targets are ready is first logged as started, and stays in the queue until that is written. Till
    /// then it can still be refused or taken back. `awaits_init` says whether the `--init` file may yet come first,
    /// `is_recovering` that the variables are on their way back, and `boundary` in which round some hosts of a running cell wait for another to run there.
    pub fn schedule(
        &mut self,
        step: &mut Step,
        hosts: &Hosts,
        awaits_init: impl Fn(&Cell) -> bool,
        is_recovering: bool,
        boundary: impl Fn(CellId, &Ranks) -> Option<RoundNumber>,
    ) -> Vec<CellId> {
        let (mut claimed, mut ready) = (Vec::<(CellId, Ranks)>::new(), Vec::new());
        let chores: Vec<CellId> = self.running().filter(|cell| cell.submission.chore).map(|cell| cell.id).collect();
        // Each queued cell claims its targets, in the name of the cell that holds it up if there is one.
        for id in self.queue.clone() {
            let has_inner = !ready.is_empty() || self.running().any(|cell| cell.inside.is_some());
            let Some(cell) = self.live.get_mut(&id) else { continue };
            let earlier = claimed.iter().rev().find(|(_, ranks)| ranks.overlaps(cell.targets())).map(|(id, _)| *id);
            if let Some(holder) = earlier.filter(|_| cell.told_of.contains(&Wait::Cell)) {
                claimed.push((holder, cell.targets().clone()));
                continue;
            }
            let Readiness { busy_with, busy, awaited, unfit } = Readiness::of(cell, hosts, step.now);
            if !unfit.is_empty() {
                self.end_unstarted(step, id, Verdict::Refused, refusal(unfit));
                continue;
            }
            let holder = busy_with.or(earlier);
            claimed.push((holder.unwrap_or(id), cell.targets().clone()));
            let is_late = step.now >= cell.since + SILENT_WAIT;
            cell.awaits_boundary_of = busy_with.filter(|other| cell.submission.now && !chores.contains(other));
            let outer = cell.awaits_boundary_of.filter(|_| earlier.is_none() && !has_inner);
            cell.inside = outer.and_then(|outer| Some(Inside { cell: outer, round: boundary(outer, &busy)? }));
            if let (Some(outer), None) = (cell.awaits_boundary_of, cell.inside) {
                if is_late {
                    self.tell_once(step, id, Wait::Boundary, |_| {
                        format!("Waiting for the next boundary of cell {outer}.")
                    });
                }
            } else if let Some(other) = holder.filter(|_| cell.inside.is_none()) {
                if is_late || !self.get(other).is_some_and(|other| other.submission.chore) {
                    self.tell_once(step, id, Wait::Cell, |cells| cells.queue_notice(other, is_recovering));
                }
            } else if is_recovering && cell.submission.is_users() {
                if is_late {
                    self.tell_once(step, id, Wait::Recovery, |_| RECOVERING.into());
                }
            } else if !awaited.is_empty() {
                if is_late && cell.told_of.is_empty() {
                    let notice = format!("Waiting for {} to start or to reconnect.", awaited.named());
                    self.tell_once(step, id, Wait::Hosts, |_| notice);
                }
            } else if awaits_init(cell) {
                if is_late {
                    let notice = "Waiting to read the --init file, whose disk does not answer.";
                    self.tell_once(step, id, Wait::InitFile, |_| notice.into());
                }
            } else if let Some(mark) = cell.logged_as_started {
                if step.journal.has_written(mark) {
                    ready.push(id);
                } else if step.journal.stalled_for(step.now).is_some() {
                    let notice = "Waiting for the cell log, whose disk does not answer. The cell starts when it does.";
                    self.tell_once(step, id, Wait::Log, |_| notice.into());
                }
            } else {
                step.journal.append(id, Entry::Started);
                cell.logged_as_started = Some(step.journal.end());
            }
        }
        ready
    }

    fn tell_once(&mut self, step: &mut Step, id: CellId, wait: Wait, notice: impl FnOnce(&Self) -> String) {
        if let Some(cell) = self.live.get_mut(&id).filter(|cell| !cell.told_of.contains(&wait)) {
            cell.told_of.push(wait);
            self.record(step, id, Entry::Notice(notice(self)));
        }
    }

    fn queue_notice(&self, other: CellId, is_recovering: bool) -> String {
        let Some(cell) = self.get(other) else { return format!("Queued behind cell {other}.") };
        if cell.submission.chore {
            return if is_recovering { RECOVERING } else { "Waiting for an autosave to copy the variables." }.into();
        }
        let failed = cell.failed();
        let state = if failed.is_empty() {
            String::new()
        } else {
            format!(", which has failed on {} and may never end", failed.named())
        };
        let title = cell.submission.task.title();
        format!(
            "Queued behind cell {other} (`{title}`){state}. `%pxattach` follows that cell, and \
             `%pxinterrupt --cell {other}` stops it. With `--now`, a cell runs at that one's next boundary."
        )
    }

    /// Starts a cell that `schedule` has just returned.
    pub fn start(&mut self, step: &mut Step, hosts: &mut Hosts, id: CellId) {
        let Some(cell) = self.live.get_mut(&id) else { return };
        cell.apply(&Entry::Started, step.now);
        let (targets, buffers) = (cell.targets().clone(), std::mem::take(&mut cell.buffers));
        let input = cell.submission.input && targets.len() == 1 && cell.inside.is_none();
        let Submission { task, request, in_notebook, init, guard, plot, .. } = cell.submission.clone();
        let (lead, round) = (targets.first().unwrap_or(0), cell.inside.map(|inside| inside.round));
        let bulk = cell.streamed.take().map(|sizes| Bulk { token: ticket(), sizes });
        let order = Order {
            cell: id,
            task,
            lead,
            request,
            in_notebook,
            init,
            input,
            guard,
            round,
            out_of_step_since: None,
            bulk,
            plot,
        };
        self.queue.retain(|queued| *queued != id);
        self.running.insert(id);
        self.record(step, id, Entry::StartTime(step.io.unix_time()));
        for rank in targets.iter() {
            hosts.assign(rank, id, step.now);
        }
        self.events.push_back(CellEvent::Started { order, targets, buffers });
    }

    /// Takes a cell back if it has not begun.
    pub fn withdraw(&mut self, step: &mut Step, id: CellId) {
        if self.queue.contains(&id) {
            let evalue = "the cell was withdrawn while it was queued, and did not run on any host";
            self.end_unstarted(step, id, Verdict::Interrupted, plain_failure("KeyboardInterrupt", evalue));
        }
    }
}
