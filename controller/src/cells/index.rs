//! What is remembered of the recent cells, whether or not their output is in memory.

use std::collections::{BTreeMap, HashMap};

use tpukernel_wire::protocol::{CellId, CellSummary};

use crate::journal::{Entry, Submission};

const INDEXED: usize = 1000;

#[derive(Debug)]
pub struct Indexed {
    pub summary: CellSummary,
    request: String,
    is_chore: bool,
    pub reports: u64,
    /// How many of its reports came from an earlier controller's log.
    pub replayed_reports: u64,
    /// About how much it has in the log.
    pub bytes: usize,
    /// The log lacks some of its reports.
    pub has_gap: bool,
}

#[derive(Debug, Default)]
pub struct Index {
    cells: BTreeMap<CellId, Indexed>,
    requests: HashMap<String, CellId>,
    last_id: CellId,
    /// The highest cell whose request has left `requests`.
    forgotten: CellId,
}

impl Index {
    pub fn get(&self, id: CellId) -> Option<&Indexed> {
        self.cells.get(&id)
    }

    /// Oldest first.
    pub fn summaries(&self) -> impl DoubleEndedIterator<Item = &CellSummary> {
        self.cells.values().map(|indexed| &indexed.summary)
    }

    /// Those that users are shown, oldest first.
    pub fn shown(&self) -> impl DoubleEndedIterator<Item = &CellSummary> {
        self.cells.values().filter(|indexed| !indexed.is_chore).map(|indexed| &indexed.summary)
    }

    pub fn last_shown(&self) -> Option<CellId> {
        Some(self.shown().next_back()?.cell)
    }

    pub fn by_request(&self, request: &str) -> Option<CellId> {
        self.requests.get(request).copied()
    }

    pub fn last_id(&self) -> CellId {
        self.last_id
    }

    /// Whether every request that came after this cell can still be found.
    pub fn remembers_all_after(&self, id: CellId) -> bool {
        id >= self.forgotten
    }

    pub(super) fn skip_to(&mut self, id: CellId) {
        self.last_id = self.last_id.max(id);
    }

    pub(super) fn note_gap(&mut self, id: CellId) {
        if let Some(indexed) = self.cells.get_mut(&id) {
            indexed.has_gap = true;
        }
    }

    /// Takes an entry of an earlier controller's log.
    pub(super) fn replay(&mut self, id: CellId, entry: &Entry) {
        self.skip_to(id);
        self.note(id, entry);
        if let Some(indexed) = self.cells.get_mut(&id) {
            indexed.replayed_reports = indexed.reports;
        }
    }

    pub(super) fn note(&mut self, id: CellId, entry: &Entry) {
        let Some(indexed) = self.cells.get_mut(&id) else {
            if let Entry::Submitted(submission) = entry {
                self.add(id, submission);
            }
            return;
        };
        indexed.bytes += entry.size();
        let (before, after) = match entry {
            Entry::Report { report, .. } => (report.index, report.index.saturating_add(1)),
            Entry::Ended(ending) => {
                indexed.summary.verdict = Some(ending.verdict);
                (ending.reports, ending.reports)
            }
            Entry::StartTime(seconds) => return indexed.summary.started = Some(*seconds),
            Entry::Lasted(milliseconds) => return indexed.summary.milliseconds = Some(*milliseconds),
            _ => return,
        };
        indexed.has_gap |= before > indexed.reports;
        indexed.reports = indexed.reports.max(after);
    }

    fn add(&mut self, id: CellId, submission: &Submission) {
        self.skip_to(id);
        let (title, targets, owner) = (submission.task.title(), submission.targets.clone(), submission.owner());
        let summary = CellSummary { cell: id, title, targets, owner, verdict: None, started: None, milliseconds: None };
        let request = submission.request.clone();
        self.requests.insert(request.clone(), id);
        let (is_chore, (reports, replayed_reports, bytes, has_gap)) = (submission.chore, Default::default());
        self.cells.insert(id, Indexed { summary, request, is_chore, reports, replayed_reports, bytes, has_gap });
        if self.cells.len() > INDEXED {
            let oldest = self.summaries().find(|summary| summary.verdict.is_some()).map(|summary| summary.cell);
            if let Some(indexed) = oldest.and_then(|id| self.cells.remove(&id)) {
                self.requests.remove(&indexed.request);
                self.forgotten = self.forgotten.max(indexed.summary.cell);
            }
        }
    }
}
