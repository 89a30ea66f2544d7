//! The cells that are in memory. Every change to one is an entry in the log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use tpukernel_base::{Error, Ranks, Result};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{CellId, CellSummary, Ending, Failure, Order, Report, Value, Verdict};

use super::cell::Cell;
use super::index::Index;
use crate::io::Step;
use crate::journal::{Entry, Mark, SLICE};

/// Ended cells whose output stays in memory, and how much of it. Older ones are read back from the log.
const KEPT: usize = 32;
const KEPT_BYTES: usize = 16 << 20;

/// Why a cell's hosts may have stopped at different points.
#[derive(Debug)]
pub struct Unevenness {
    pub why: String,
    pub has_lost_a_host: bool,
}

/// What has happened to a cell that other parts must act on.
#[derive(Debug)]
pub enum CellEvent {
    /// It is to go to these hosts.
    Started {
        order: Order,
        targets: Ranks,
        buffers: Frames,
    },
    /// The hosts that are in it are to get this signal.
    Signalled {
        cell: CellId,
        signal: String,
    },
    /// These hosts of it are to get SIGINT, without a meeting first.
    Stopped {
        cell: CellId,
        signal: Ranks,
    },
    Reported {
        cell: CellId,
        report: Report,
    },
    /// `retire` must follow.
    Ended {
        cell: CellId,
        verdict: Verdict,
        unevenly: Option<Unevenness>,
    },
}

#[derive(Debug, Default)]
pub struct Cells {
    pub(super) live: BTreeMap<CellId, Cell>,
    /// In the order in which they will start.
    pub(super) queue: VecDeque<CellId>,
    pub(super) running: BTreeSet<CellId>,
    /// The running cells that every host has finished, until the log has said whether it kept their output.
    pub(super) closing: VecDeque<(Mark, CellId)>,
    /// The cells that were queued when the last controller stopped, until the hosts have confirmed that.
    pub(super) doubtful: Vec<CellId>,
    pub(super) index: Index,
    pub(super) events: VecDeque<CellEvent>,
    /// The cells that look different since `take_changed`.
    pub(super) changed: BTreeSet<CellId>,
    /// Ended cells that are still in `live`, oldest first, with their sizes.
    kept: VecDeque<(CellId, usize)>,
}

impl Cells {
    pub fn next_event(&mut self) -> Option<CellEvent> {
        self.events.pop_front()
    }

    pub fn take_changed(&mut self) -> BTreeSet<CellId> {
        std::mem::take(&mut self.changed)
    }

    /// Whether something here needs the fast tick.
    pub fn is_busy(&self) -> bool {
        !(self.running.is_empty() && self.queue.is_empty() && self.changed.is_empty())
    }

    /// A cell that is in memory.
    pub fn get(&self, id: CellId) -> Option<&Cell> {
        self.live.get(&id)
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn running(&self) -> impl Iterator<Item = &Cell> {
        self.running.iter().filter_map(|id| self.live.get(id))
    }

    pub fn queued(&self) -> impl Iterator<Item = &Cell> {
        self.queue.iter().filter_map(|id| self.live.get(id))
    }

    /// Whether a cell waits for the log, to start or to end.
    pub fn awaits_log(&self) -> bool {
        !self.closing.is_empty() || self.queued().any(|cell| cell.logged_as_started.is_some())
    }

    /// Whether a cell is queued or running.
    pub fn is_open(&self, id: CellId) -> bool {
        self.get(id).is_some_and(|cell| cell.ending().is_none())
    }

    /// The cell that a user means. With no number: the oldest that runs, else the newest.
    pub fn resolve(&self, cell: Option<CellId>) -> Result<CellId> {
        let running = self.running().find(|cell| !cell.submission.chore).map(|cell| cell.id);
        let id = cell.or(running).or_else(|| self.index.last_shown());
        let id = id.ok_or_else(|| Error::new("no cell has run on this slice yet"))?;
        if id == SLICE || id > self.index.last_id() {
            return Err(Error::usage(format!("there is no cell {id}: the last is {}", self.index.last_id()))
                .hint("`tpukernel logs --list` lists them"));
        }
        Ok(id)
    }

    /// For `logs --list`.
    pub fn summaries(&self, now: Instant) -> Vec<CellSummary> {
        let so_far = |summary: &CellSummary| CellSummary {
            milliseconds: summary.milliseconds.or_else(|| self.running_for(summary.cell, now)),
            ..summary.clone()
        };
        self.index.shown().map(so_far).collect()
    }

    fn running_for(&self, id: CellId, now: Instant) -> Option<u64> {
        let cell = self.get(id).filter(|_| self.running.contains(&id))?;
        Some(now.saturating_duration_since(cell.since).as_millis() as u64)
    }

    /// Hands a call's values over, once it has ended.
    pub fn take_values(&mut self, id: CellId) -> (Vec<Value>, Frames) {
        self.live.get_mut(&id).filter(|cell| cell.ending().is_some()).map(Cell::take_values).unwrap_or_default()
    }

    /// Applies an entry to its cell, and logs it.
    pub(super) fn record(&mut self, step: &mut Step, id: CellId, entry: Entry) {
        self.index.note(id, &entry);
        if let Some(cell) = self.live.get_mut(&id) {
            cell.apply(&entry, step.now);
            self.changed.insert(id);
        }
        step.journal.append(id, entry);
    }

    pub fn warn(&mut self, step: &mut Step, id: CellId, warning: &str) {
        self.tell(step, id, format!("Warning: {warning}"));
    }

    pub fn tell(&mut self, step: &mut Step, id: CellId, notice: String) {
        self.record(step, id, Entry::Notice(notice));
    }

    /// Notes that the log lacks some of a cell's output.
    pub fn note_gap(&mut self, id: CellId) {
        self.index.note_gap(id);
    }

    /// Tells a cell that the log loses its output, unless it knows or has ended.
    pub fn warn_of_log_fault(&mut self, step: &mut Step, id: CellId, fault: &str) {
        if let Some(cell) = self.live.get_mut(&id).filter(|cell| cell.ending().is_none() && !cell.knows_of_log_fault) {
            cell.knows_of_log_fault = true;
            self.warn(step, id, &format!("{fault}. The cell runs on, but its output is not all kept."));
        }
    }

    pub(super) fn end_unstarted(&mut self, step: &mut Step, cell: CellId, verdict: Verdict, error: Failure) {
        let failed = self.get(cell).map(|cell| cell.targets().clone()).unwrap_or_default();
        self.end(step, Ending { cell, verdict, error: Some(error), failed, reports: 0, values: Vec::new() }, None);
    }

    pub(super) fn end(&mut self, step: &mut Step, ending: Ending, unevenly: Option<Unevenness>) {
        let Ending { cell, verdict, .. } = ending;
        if let Some(milliseconds) = self.running_for(cell, step.now) {
            self.record(step, cell, Entry::Lasted(milliseconds));
        }
        self.running.remove(&cell);
        self.queue.retain(|queued| *queued != cell);
        self.record(step, cell, Entry::Ended(ending));
        self.events.push_back(CellEvent::Ended { cell, verdict, unevenly });
    }

    /// Takes in an ended cell that was read back from the log. `retire` must follow.
    pub fn adopt(&mut self, cell: Cell) {
        self.live.insert(cell.id, cell);
    }

    /// Files a cell that has ended, and returns the older ones that had to leave memory for it.
    pub fn retire(&mut self, id: CellId) -> Vec<CellId> {
        self.kept.extend(self.live.get(&id).map(|cell| (id, cell.bytes())));
        let is_over = |kept: &VecDeque<(CellId, usize)>| {
            kept.len() > KEPT || (kept.len() > 1 && kept.iter().map(|(_, bytes)| bytes).sum::<usize>() > KEPT_BYTES)
        };
        let mut dropped = Vec::new();
        while is_over(&self.kept)
            && let Some((oldest, _)) = self.kept.pop_front()
        {
            self.live.remove(&oldest);
            dropped.push(oldest);
        }
        dropped
    }
}
