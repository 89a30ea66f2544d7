//! A running cell's reports, its interruption and its end.

use tpukernel_base::Rank;
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{CellId, Event, Outcome, Report, Verdict};

use super::cell::Phase;
use super::messages::plain_failure;
use super::table::{CellEvent, Cells, Unevenness};
use crate::hosts::Hosts;
use crate::io::Step;
use crate::journal::{Entry, Mark, Restart};

impl Cells {
    /// Gives what a host did its number, and takes it. `seq` is its number on the link, and `buffers` belong to the
    /// value of a call.
    pub fn take_report(
        &mut self,
        step: &mut Step,
        id: CellId,
        rank: Rank,
        seq: Option<u64>,
        mut events: Vec<Event>,
        mut buffers: Frames,
    ) {
        let was_pending = self.get(id).is_some_and(|cell| cell.pending.contains(&rank));
        for event in &mut events {
            match event {
                Event::Done(Outcome::Ok(value)) => {
                    if let (Some(value), Some(cell), true) = (value.take(), self.live.get_mut(&id), was_pending) {
                        cell.add_value(rank, value, std::mem::take(&mut buffers));
                    }
                }
                Event::Update(bundle, display) => {
                    for (other, cell) in self.live.range_mut(..id) {
                        if cell.output.update(rank, display, bundle) {
                            self.changed.insert(*other);
                        }
                    }
                }
                _ => {}
            }
        }
        let report = Report { index: self.index.get(id).map_or(0, |indexed| indexed.reports), rank, events };
        self.events.push_back(CellEvent::Reported { cell: id, report: report.clone() });
        self.record(step, id, Entry::Report { seq, report });

        let Some(cell) = self.live.get_mut(&id).filter(|cell| was_pending && !cell.pending.contains(&rank)) else {
            return;
        };
        if cell.pending.is_empty() {
            let has_output = cell.output.version() > 0;
            self.closing.push_back((if has_output { step.journal.end() } else { Default::default() }, id));
        } else if cell.submission.stop_on_failure && !cell.failures.is_empty() && cell.stopping.is_none() {
            cell.stopping = Some(step.now);
            self.events.push_back(CellEvent::Signalled { cell: id, signal: "SIGINT".into() });
        }
    }

    /// Ends a host's part in a cell, because the host itself can't say how it ended.
    pub fn end_part(&mut self, step: &mut Step, id: CellId, rank: Rank, outcome: Outcome) {
        self.take_report(step, id, rank, None, vec![Event::Done(outcome)], Vec::new());
    }

    /// Ends the cells that every host has finished, once they could be warned if the log lost their output, and
    /// their launches are compared.
    pub fn end_finished(&mut self, step: &mut Step, hosts: &mut Hosts, is_compared: impl Fn(CellId) -> bool) {
        let may_end =
            |step: &Step, (mark, id): &(Mark, CellId)| step.journal.lets_pass(*mark, step.now) && is_compared(*id);
        while let Some((_, id)) =
            self.closing.iter().position(|each| may_end(step, each)).and_then(|at| self.closing.remove(at))
        {
            self.conclude(step, hosts, id);
        }
    }

    /// Ends the cells whose hosts do not stop, and the parts of hosts that nobody waits for any more.
    pub fn end_overdue(&mut self, step: &mut Step, hosts: &mut Hosts) {
        for id in self.running.clone() {
            let Some(cell) = self.get(id).filter(|cell| !cell.pending.is_empty()) else { continue };
            if cell.is_overdue(step.now, |ranks| hosts.most_on_one_machine(ranks)) {
                self.conclude(step, hosts, id);
                continue;
            }
            let given_up: Option<Vec<(Rank, String)>> =
                cell.pending.iter().map(|rank| Some((*rank, hosts.get(*rank)?.given_up(step.now)?))).collect();
            for (rank, why) in given_up.unwrap_or_default() {
                hosts.abandon(rank, id);
                self.end_part(step, id, rank, Outcome::Lost(why));
            }
        }
    }

    fn conclude(&mut self, step: &mut Step, hosts: &mut Hosts, id: CellId) {
        let Some(cell) = self.get(id).filter(|cell| cell.phase == Phase::Running) else { return };
        let ending = cell.conclude();
        cell.pending.iter().for_each(|rank| hosts.abandon(*rank, id));
        let unevenly = cell
            .unevenness(&ending, &hosts.ranks())
            .map(|why| Unevenness { why, has_lost_a_host: cell.has_lost_a_host() });
        self.end(step, ending, unevenly);
    }

    /// With no cell: all that are queued or running.
    pub fn interrupt(&mut self, step: &mut Step, cell: Option<CellId>, signal: &str) {
        let all = || self.queue.iter().chain(&self.running).copied().collect();
        for id in cell.map_or_else(all, |cell| vec![cell]) {
            if self.queue.contains(&id) {
                let evalue = "the cell was interrupted while it was queued, and did not run on any host";
                self.end_unstarted(step, id, Verdict::Interrupted, plain_failure("KeyboardInterrupt", evalue));
            } else if self.get(id).is_some_and(|cell| !cell.pending.is_empty()) {
                self.record(step, id, Entry::Interrupted);
            }
            self.events.push_back(CellEvent::Signalled { cell: id, signal: signal.into() });
        }
    }

    pub fn describe_transfer(&mut self, id: CellId, line: Option<String>) {
        if let Some(cell) = self.live.get_mut(&id).filter(|cell| cell.transfer != line) {
            cell.transfer = line;
            self.changed.insert(id);
        }
    }

    /// The host that waits for a line of input in this cell. It waits no more.
    pub fn take_prompt(&mut self, id: CellId) -> Option<Rank> {
        let cell = self.live.get_mut(&id)?;
        cell.prompt.take().and(cell.targets().first())
    }

    /// Refuses the queue, and lets other clients' cells say who cut them short.
    pub fn note_restart(&mut self, step: &mut Step, restart: &Restart) {
        let is_anothers =
            |cells: &Self, id| cells.get(id).is_some_and(|cell| cell.submission.client != restart.by.client);
        for id in self.running.clone() {
            if is_anothers(self, id) {
                self.record(step, id, Entry::Restart(restart.clone()));
            }
        }
        for id in self.queue.clone() {
            let mut evalue =
                "the slice was restarted while the cell was queued, so it did not run on any host".to_owned();
            if is_anothers(self, id) {
                evalue += &format!("; {} restarted it", restart.by.name());
            }
            self.end_unstarted(step, id, Verdict::Refused, plain_failure("CellRefused", &evalue));
        }
    }
}
