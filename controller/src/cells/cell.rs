//! One cell's state. Reading its entries back from the log rebuilds all that a viewer sees of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tpukernel_base::{Rank, Ranks};
use tpukernel_fold::Fold;
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{
    CellId, Ending, Event, Json, Outcome, Owner, Report, RoundNumber, Task, Value, Verdict,
};

use super::messages;
use crate::journal::{Entry, Mark, Submission};

/// How long an interrupted cell waits for its hosts before it ends without them.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);
/// Hosts that share a machine take turns to write their tracebacks, so each further one adds time.
const GRACE_FOR_A_NEIGHBOUR: Duration = Duration::from_millis(500);
const MOST_NEIGHBOURS: usize = 24;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    Queued,
    Running,
    Ended(Ending),
}

/// What a queued cell can wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Cell,
    Boundary,
    Hosts,
    InitFile,
    Recovery,
    Log,
}

/// One value of a call, and the hosts that gave it.
#[derive(Debug)]
pub(super) struct Returned {
    ranks: Ranks,
    value: Json,
    buffers: Frames,
}

/// Where a cell runs that was started at another's boundary.
#[derive(Debug, Clone, Copy)]
pub struct Inside {
    pub cell: CellId,
    pub round: RoundNumber,
}

/// Other parts get to read one. Only `Cells` changes those that it holds.
#[derive(Debug)]
pub struct Cell {
    pub id: CellId,
    pub submission: Submission,
    /// What a call takes with it, until it is sent.
    pub(super) buffers: Frames,
    /// Or the sizes of what its client will stream, and later how far that has come.
    pub(super) streamed: Option<Vec<u64>>,
    pub(super) transfer: Option<String>,
    pub phase: Phase,
    /// When it was submitted, then when it started.
    pub since: Instant,
    pub notices: Vec<String>,
    pub output: Fold,
    pub late: Fold,
    pub reports: u64,
    /// The targets that have not finished.
    pub pending: BTreeSet<Rank>,
    pub failures: BTreeMap<Rank, Outcome>,
    pub first_finish: Option<Instant>,
    pub(super) last_finish: Option<Instant>,
    pub interrupted: Option<Instant>,
    /// When the other hosts were told to stop because one had failed.
    pub stopping: Option<Instant>,
    /// The prompt that waits for an answer, and whether it asks for a password.
    pub prompt: Option<(String, bool)>,
    /// A call's distinct values. They are handed over at the end, and are not logged.
    pub(super) values: Vec<Returned>,
    /// In seconds since 1970.
    pub(super) start_time: Option<u64>,
    /// It starts once the log has come this far.
    pub(super) logged_as_started: Option<Mark>,
    /// The waits that it has given notice of.
    pub(super) told_of: Vec<Wait>,
    pub(super) knows_of_log_fault: bool,
    /// The other client whose restart cut it short.
    pub(super) restarted_by: Option<Owner>,
    /// For a cell that is to run now: the one that has its hosts.
    pub awaits_boundary_of: Option<CellId>,
    pub inside: Option<Inside>,
    /// It was interrupted, and its hosts are on their way to a boundary.
    pub(super) is_meeting: bool,
    pub(super) out_of_step: Option<String>,
    /// What the guard knows of its wait: where the pending hosts are, and how its launches go.
    pub(super) whereabouts: String,
    pub(super) pace: Option<String>,
}

impl Cell {
    pub fn new(id: CellId, submission: Submission, now: Instant) -> Self {
        let targets = &submission.targets;
        Self {
            id,
            buffers: Vec::new(),
            streamed: None,
            transfer: None,
            phase: Phase::Queued,
            since: now,
            notices: Vec::new(),
            output: Fold::new(targets.clone()),
            late: Fold::new(targets.clone()),
            reports: 0,
            pending: BTreeSet::new(),
            failures: BTreeMap::new(),
            first_finish: None,
            last_finish: None,
            interrupted: None,
            stopping: None,
            prompt: None,
            values: Vec::new(),
            start_time: None,
            logged_as_started: None,
            told_of: Vec::new(),
            knows_of_log_fault: false,
            restarted_by: None,
            awaits_boundary_of: None,
            inside: None,
            is_meeting: false,
            out_of_step: None,
            whereabouts: String::new(),
            pace: None,
            submission,
        }
    }

    pub fn targets(&self) -> &Ranks {
        &self.submission.targets
    }

    pub fn is_call(&self) -> bool {
        matches!(self.submission.task, Task::Call { .. })
    }

    pub fn is_queued(&self) -> bool {
        self.phase == Phase::Queued
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let Phase::Ended(ending) = &self.phase { Some(ending) } else { None }
    }

    /// The targets on which it has failed so far.
    pub fn failed(&self) -> Ranks {
        self.failures.keys().copied().collect()
    }

    pub fn bytes(&self) -> usize {
        let values: usize = self.values.iter().flat_map(|value| &value.buffers).map(|buffer| buffer.len()).sum();
        self.output.bytes() + self.late.bytes() + values
    }

    pub fn apply(&mut self, entry: &Entry, now: Instant) {
        match entry {
            Entry::Notice(notice) => self.notices.push(notice.clone()),
            // Every segment of the log says so again.
            Entry::Started if self.phase != Phase::Queued => {}
            Entry::Started => {
                (self.phase, self.since) = (Phase::Running, now);
                self.pending = self.targets().iter().collect();
            }
            Entry::StartTime(seconds) => self.start_time = Some(*seconds),
            Entry::Restart(restart) => self.restarted_by = Some(restart.by.clone()),
            Entry::Report { report, .. } => self.take_report(report, now),
            Entry::Interrupted => drop(self.interrupted.get_or_insert(now)),
            Entry::Diverged(why) => self.out_of_step = Some(why.clone()),
            Entry::Ended(ending) => {
                self.phase = Phase::Ended(ending.clone());
                (self.buffers, self.prompt) = (Vec::new(), None);
                self.failures.clear();
                self.pending.clear();
            }
            Entry::Format(_) | Entry::Submitted(_) | Entry::Lasted(_) => {}
            Entry::Host(_) | Entry::OutOfStep(_) | Entry::Replaced(_) => {}
        }
    }

    fn take_report(&mut self, &Report { index, rank, ref events }: &Report, now: Instant) {
        self.reports = index.saturating_add(1);
        for event in events {
            match event {
                Event::Done(outcome) if self.pending.remove(&rank) => {
                    self.first_finish.get_or_insert(now);
                    self.last_finish = Some(now);
                    if !matches!(outcome, Outcome::Ok(_)) {
                        self.failures.insert(rank, outcome.clone());
                    }
                }
                Event::Input { prompt, password } => self.prompt = Some((prompt.clone(), *password)),
                Event::Update(bundle, id) => {
                    _ = self.output.update(rank, id, bundle) || self.late.update(rank, id, bundle)
                }
                _ if self.ending().is_some() => self.late.add(rank, event),
                _ => self.output.add(rank, event),
            }
        }
    }

    pub fn add_value(&mut self, rank: Rank, value: Json, buffers: Frames) {
        // Hosts that agree nearly always report one after another, and a full search would be quadratic.
        match self.values.iter_mut().rev().take(8).find(|known| known.value == value && known.buffers == buffers) {
            Some(known) => known.ranks.insert(rank),
            None => self.values.push(Returned { ranks: Ranks::one(rank), value, buffers }),
        }
    }

    /// Whether it has waited long enough for hosts that were told to stop.
    /// `crowd` gives the most of some hosts that one machine has.
    pub fn is_overdue(&self, now: Instant, crowd: impl Fn(&BTreeSet<Rank>) -> usize) -> bool {
        let Some(since) = [self.interrupted.filter(|_| !self.is_meeting), self.stopping].into_iter().flatten().min()
        else {
            return false;
        };
        // A program gets longer, because the worker goes from SIGINT through SIGTERM to SIGKILL.
        let patience = INTERRUPT_GRACE * if matches!(self.submission.task, Task::Command { .. }) { 3 } else { 1 };
        let is_late_for = |ranks: &BTreeSet<Rank>| {
            now >= since + patience + GRACE_FOR_A_NEIGHBOUR * crowd(ranks).saturating_sub(1).min(MOST_NEIGHBOURS) as u32
        };
        // The last of a crowd have only just got their turn.
        let are_finishing = self.last_finish.is_some_and(|last| now < last + INTERRUPT_GRACE);
        is_late_for(&self.pending) && (!are_finishing || is_late_for(&self.targets().iter().collect()))
    }

    /// How it ends if it ends now, without the hosts that are still pending.
    pub fn conclude(&self) -> Ending {
        let stuck: Ranks = self.pending.iter().copied().collect();
        let mut failed: Ranks = self.failures.keys().chain(&self.pending).copied().collect();
        if self.out_of_step.is_some() {
            failed = self.targets().clone();
        }
        let all_interrupted = self.failures.values().all(|outcome| matches!(outcome, Outcome::Interrupted(_)));
        let verdict = match () {
            () if self.interrupted.is_some() => Verdict::Interrupted,
            () if self.out_of_step.is_some() => Verdict::Error,
            () if failed.is_empty() => Verdict::Ok,
            () if all_interrupted && stuck.is_empty() => Verdict::Interrupted,
            () => Verdict::Error,
        };
        let mut error =
            (verdict != Verdict::Ok).then(|| messages::error(verdict, self.targets(), &self.failures, &stuck));
        if let Some((error, why)) = error.as_mut().zip(self.out_of_step.as_ref()) {
            messages::add_out_of_step(error, verdict, why, &self.failures, &stuck);
        }
        if let Some((error, by)) = error.as_mut().zip(self.restarted_by.as_ref()) {
            error.evalue += &format!("; {} restarted the slice", by.name());
            error.traceback.push(format!("{} restarted the slice.", by.name()));
        }
        Ending { cell: self.id, verdict, error, failed, reports: self.reports, values: Vec::new() }
    }

    /// Hands a call's values over, with their buffers in the same order.
    pub fn take_values(&mut self) -> (Vec<Value>, Frames) {
        let mut values = std::mem::take(&mut self.values);
        values.sort_by(|a, b| a.ranks.cmp(&b.ranks));
        let described = values
            .iter()
            .map(|Returned { ranks, value, buffers }| Value {
                ranks: ranks.clone(),
                value: value.clone(),
                buffers: buffers.len(),
            })
            .collect();
        (described, values.into_iter().flat_map(|value| value.buffers).collect())
    }

    /// Why the hosts may be left at different points, if it ends so.
    pub fn unevenness(&self, ending: &Ending, slice: &Ranks) -> Option<String> {
        let restarted = self.failures.values().any(|outcome| *outcome == Outcome::Restarted);
        match ending.verdict {
            _ if restarted || !self.ended_unevenly(slice) => None,
            Verdict::Ok | Verdict::Refused => None,
            Verdict::Error => Some(format!("cell {} failed on {}", self.id, ending.failed.named())),
            Verdict::Interrupted => Some(format!("cell {} was interrupted", self.id)),
        }
    }

    /// Whether a host that it ran on has died, or can't say how it ended.
    pub fn has_lost_a_host(&self) -> bool {
        self.failures.values().any(|outcome| matches!(outcome, Outcome::Died(_) | Outcome::Lost(_)))
    }

    fn ended_unevenly(&self, slice: &Ranks) -> bool {
        let place = |outcome: &Outcome| match outcome {
            Outcome::Error(failure) => failure.traceback.split_last().map(|(_, frames)| frames.to_vec()),
            _ => None,
        };
        let mut places = self.failures.values().map(place);
        let first = places.next().flatten();
        let failed_alike = first.is_some() && self.failures.len() == slice.len() && places.all(|other| other == first);
        // Hosts that caught an interrupt and went on have left their loops at different steps too.
        let stopped = !self.failures.is_empty() || !self.pending.is_empty() || self.interrupted.is_some();
        stopped && !failed_alike && !self.is_call()
    }

    pub fn is_out_of_step(&self) -> bool {
        self.out_of_step.is_some()
    }

    /// What suggests that it will never end.
    pub fn holdup(&self) -> Option<String> {
        let has_failed = !self.failures.is_empty() && !self.pending.is_empty();
        let failed = has_failed.then(|| format!("It has failed on {}, and the others run on", self.failed().named()));
        failed.or(self.pace.clone()).filter(|_| self.interrupted.is_none())
    }

    /// Who is awaited, once there is something to say. `lost` are the pending hosts that are not here.
    pub fn progress(&self, lost: &Ranks, after: Option<Duration>, now: Instant) -> Option<String> {
        let straggling = self.first_finish.zip(after).is_some_and(|(first, after)| now >= first + after);
        let ordered_to_stop = self.interrupted.is_some() || self.stopping.is_some();
        let worth_saying = straggling || !lost.is_empty() || !self.failures.is_empty() || ordered_to_stop;
        if self.phase != Phase::Running || self.pending.is_empty() {
            return None;
        }
        let pace = self.pace.clone().filter(|_| self.is_meeting || (after.is_some() && !ordered_to_stop));
        let awaited = (worth_saying && !(self.is_meeting && pace.is_some())).then(|| {
            let pending = self.pending.iter().copied().collect();
            messages::progress(self.targets(), &pending, &self.whereabouts, &self.failed(), lost, ordered_to_stop)
        });
        let fault = self.out_of_step.as_ref().and_then(|why| why.lines().next()).map(|why| format!("OutOfStep: {why}"));
        let lines: Vec<String> =
            [fault, awaited, pace, self.transfer.clone().filter(|_| after.is_some())].into_iter().flatten().collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_that_share_a_machine_get_longer_to_stop_but_not_for_ever() {
        let start = Instant::now();
        let submission = Submission::new(Task::Code("pass".into()), Ranks::all(64));
        let mut cell = Cell::new(1, submission, start);
        let waits =
            |cell: &Cell, crowd| (0..60).find(|&at| cell.is_overdue(start + Duration::from_secs(at), |_| crowd));
        assert_eq!(waits(&cell, 1), None);
        cell.interrupted = Some(start);
        assert_eq!([0, 1, 5, 64].map(|crowd| waits(&cell, crowd)), [3, 3, 5, 15].map(Some));
    }

    #[test]
    fn the_last_of_a_crowd_is_awaited_while_its_neighbours_finish() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut cell = Cell::new(1, Submission::new(Task::Code("pass".into()), Ranks::all(64)), start);
        (cell.interrupted, cell.pending) = (Some(start), BTreeSet::from([34]));
        for (last, together, apart) in [(0, 3, 3), (5, 8, 3), (14, 15, 3)] {
            cell.last_finish = Some(after(last));
            assert_eq!((0..60).find(|&at| cell.is_overdue(after(at), BTreeSet::len)), Some(together));
            assert_eq!((0..60).find(|&at| cell.is_overdue(after(at), |_| 1)), Some(apart));
        }
    }
}
