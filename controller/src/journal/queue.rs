//! The deciding thread's side of the log. It never waits, and knows how far the disk has come.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use tpukernel_wire::protocol::{CellId, Event, Outcome};

use super::entry::Entry;
use super::jobs::{Job, Mark, Read, Written};

/// A write that takes this long means that the disk has stalled. Users are told, and replies stop waiting for it.
const STALL: Duration = Duration::from_secs(2);
/// What may wait for the disk, apart from our engines' reports. The window of each link bounds those.
const MOST_WAITING: usize = 64 << 20;

#[derive(Debug)]
struct Batch {
    mark: Mark,
    since: Instant,
    bytes: usize,
}

#[derive(Debug, Default)]
pub struct Journal {
    /// Not in a job yet.
    entries: Vec<(CellId, Entry)>,
    entries_bytes: usize,
    /// One of them is worth a write of its own.
    is_pressing: bool,
    jobs: Vec<Job>,
    with_the_disk: VecDeque<Batch>,
    waiting_bytes: usize,
    end: Mark,
    written: Mark,
    fault: Option<String>,
    dropped: BTreeMap<CellId, String>,
}

/// Whether it is small, and nothing is lost with it: an engine sends a report again until it is acknowledged.
fn can_wait(entry: &Entry) -> bool {
    match entry {
        Entry::StartTime(_) | Entry::Lasted(_) => true,
        Entry::Report { seq: Some(_), report } => matches!(report.events[..], [Event::Done(Outcome::Ok(_))]),
        _ => false,
    }
}

impl Journal {
    pub fn append(&mut self, cell: CellId, entry: Entry) {
        let bytes = match &entry {
            Entry::Report { seq: Some(_), .. } => 0,
            // Nothing can slow ipyparallel's engines down.
            Entry::Report { report, .. } if self.is_full() && !matches!(report.events.last(), Some(Event::Done(_))) => {
                self.dropped.entry(cell).or_insert_with(|| "the cell log's disk can't keep up".into());
                return;
            }
            entry => entry.size(),
        };
        self.entries_bytes += bytes;
        self.waiting_bytes += bytes;
        self.is_pressing |= !can_wait(&entry);
        self.end.0 += 1;
        self.entries.push((cell, entry));
    }

    /// Asks for a page. It will reflect all that was appended before, and nothing later.
    pub fn read(&mut self, read: Read, now: Instant) {
        self.close_batch(now);
        self.jobs.push(Job::Read(read));
    }

    fn close_batch(&mut self, now: Instant) {
        if !self.entries.is_empty() {
            self.is_pressing = false;
            let bytes = std::mem::take(&mut self.entries_bytes);
            self.with_the_disk.push_back(Batch { mark: self.end, since: now, bytes });
            self.jobs.push(Job::Write { entries: std::mem::take(&mut self.entries), mark: self.end });
        }
    }

    /// Unless `is_awaited`, entries that can wait stay for the next write, which spares a short cell some.
    pub fn take_jobs(&mut self, is_awaited: bool, now: Instant) -> Vec<Job> {
        if is_awaited || self.is_pressing {
            self.close_batch(now);
        }
        std::mem::take(&mut self.jobs)
    }

    pub fn note_written(&mut self, Written { mark, fault, dropped }: Written) {
        while let Some(batch) = self.with_the_disk.pop_front_if(|batch| batch.mark <= mark) {
            self.waiting_bytes -= batch.bytes;
        }
        (self.written, self.fault) = (mark, fault);
        self.dropped.extend(dropped);
    }

    /// Covers all that has been appended.
    pub fn end(&self) -> Mark {
        self.end
    }

    pub fn has_written(&self, mark: Mark) -> bool {
        mark <= self.written
    }

    /// Whether what happened up to `mark` may be told: it is in the log, or waiting for that would stop everything.
    pub fn lets_pass(&self, mark: Mark, now: Instant) -> bool {
        self.has_written(mark) || self.stalled_for(now).is_some()
    }

    pub fn stalled_for(&self, now: Instant) -> Option<Duration> {
        let waited = now.saturating_duration_since(self.with_the_disk.front()?.since);
        (waited >= STALL).then_some(waited)
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes > MOST_WAITING
    }

    /// The controller itself was stopped for this long, which says nothing of the disk.
    pub fn forgive(&mut self, pause: Duration, now: Instant) {
        self.with_the_disk.iter_mut().for_each(|batch| batch.since = now.min(batch.since + pause));
    }

    /// Why entries are being lost, if they are.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// The cells that have lost entries since the last call, and why.
    pub fn take_dropped(&mut self) -> BTreeMap<CellId, String> {
        std::mem::take(&mut self.dropped)
    }
}

#[cfg(test)]
mod tests {
    use tpukernel_wire::protocol::{Report, Stream};

    use super::*;

    #[test]
    fn output_that_nothing_slows_down_is_dropped_at_a_bound_and_its_cell_is_named() {
        let report = |event| Entry::Report { seq: None, report: Report { index: 0, rank: 0, events: vec![event] } };
        let (mut journal, now) = (Journal::default(), Instant::now());
        (0..100).for_each(|_| journal.append(7, report(Event::Stream(Stream::Stdout, "x".repeat(1 << 20)))));
        journal.append(7, report(Event::Done(Outcome::Ok(None))));
        assert_eq!((journal.end(), journal.take_dropped().into_keys().collect()), (Mark(65), vec![7]));
        journal.take_jobs(false, now);
        assert!(!journal.lets_pass(Mark(1), now) && journal.lets_pass(Mark(1), now + STALL));
        journal.note_written(Written { mark: Mark(65), fault: None, dropped: BTreeMap::new() });
        assert_eq!((journal.waiting_bytes, journal.stalled_for(now + STALL)), (0, None));
    }
}
