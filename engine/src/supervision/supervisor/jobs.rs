//! The queue: each job runs at most once, in order, and gets exactly one ending.

use std::time::Duration;

use nix::sys::signal::Signal;
use tpukernel_wire::protocol::{CellId, Down, Event, Life, Order, Outcome, Stream, Up};
use tpukernel_wire::{Frames, to_json};

use super::{Goal, Running, Stage, Supervisor};
use crate::buffers::Buffers;
use crate::supervision::io::{Action, Progress, Stop};
use crate::supervision::job::{Job, Kind, failure, parse_signal};
use crate::worker::messages::{ToGuard, ToWorker};

/// Widgets' messages that may wait behind a running cell.
const MOST_QUEUED_COMMS: usize = 10_000;
/// A free worker starts a job much sooner. A signal sent at once could arrive just after the start, and so come twice.
const TIME_TO_START: Duration = Duration::from_millis(200);
const NOT_INTERRUPTED: &str = "Not interrupted: this host is being shut down, and its code has time to save first.\n";

impl Supervisor {
    pub(super) fn obey(&mut self, order: Down, buffers: Buffers) {
        match order {
            Down::Run(order) => self.take_cell(&order, buffers),
            Down::Steps(order) => self.act(Action::TellGuard(to_json(&order))),
            Down::Keep(keep) => self.act(Action::TellGuard(to_json(&ToGuard::Keep(&keep)))),
            Down::Aside(aside) => self.act(Action::TellGuard(to_json(&ToGuard::Aside(&aside)))),
            Down::SaveAtNotice(is_on) => self.saves_at_notice = is_on,
            Down::Peek { question, query } => {
                self.act(Action::TellGuard(to_json(&ToGuard::Peek { question, query: &query })));
            }
            Down::Interrupt { cell, signal } => self.interrupt(cell, parse_signal(&signal).unwrap_or(Signal::SIGINT)),
            Down::Input { cell, text } if self.running() == Some((cell, Kind::Cell)) => {
                self.act(Action::Answer(cell, text));
            }
            Down::Restart { incarnation } => self.restart(incarnation),
            Down::Query { question, .. } if self.running().is_some_and(|(_, kind)| kind.runs_user_code()) => {
                self.report(Up::Answer { question, answer: None }, Vec::new());
            }
            Down::Query { question, query } => {
                self.queue_aside(Kind::Query(question), &ToWorker::Query(&query), buffers)
            }
            Down::Comm(_) if self.queue.len() >= MOST_QUEUED_COMMS => {
                log::warn!("dropped a widget's message: too many wait");
            }
            Down::Comm(comm) => self.queue_aside(Kind::Unanswered, &ToWorker::Comm(&comm), buffers),
            Down::Shutdown => self.leave(Stop::Shutdown),
            // A line for a cell that has ended, and what other parts of the host deal with.
            Down::Input { .. } | Down::Stack { .. } | Down::Relay(_) | Down::Pong => {}
            Down::Source { .. } | Down::Piece { .. } | Down::EndBulk { .. } => {}
        }
    }

    fn take_cell(&mut self, order: &Order, buffers: Buffers) {
        let cell = order.cell;
        self.last_cell = self.last_cell.max(cell);
        match order.round.filter(|_| self.running().is_some_and(|(_, kind)| kind == Kind::Cell)) {
            Some(_) if self.inner.is_some() => {
                let why = "is still in an earlier cell that ran with `--now`, so this one did not run there";
                self.end(cell, Kind::Cell, Outcome::Lost(why.into()), Vec::new());
            }
            Some(_) => {
                (self.inner, self.current) = (Some(cell), cell);
                let has_buffers = !matches!(&buffers, Buffers::Inline(frames) if frames.is_empty());
                self.act(Action::TellGuard(to_json(&ToGuard::Run { order, has_buffers })));
                if has_buffers && !matches!(buffers, Buffers::Coming) {
                    self.act(Action::HandOver(cell, buffers));
                }
            }
            None => {
                let message = to_json(&ToWorker::Cell(order));
                self.queue.push_back(Job { number: cell, kind: Kind::Cell, message, buffers });
            }
        }
    }

    pub(super) fn take_buffers(&mut self, cell: CellId, buffers: Buffers) {
        if self.inner == Some(cell) {
            self.act(Action::HandOver(cell, buffers));
        } else if let Some(job) = self.queue.iter_mut().find(|job| job.kind == Kind::Cell && job.number == cell) {
            job.buffers = buffers;
        }
    }

    pub(super) fn end_inner(&mut self, outcome: Outcome, buffers: Frames) {
        if let Some(cell) = self.inner.take() {
            self.current = self.running().map_or(self.current, |(outer, _)| outer);
            self.end(cell, Kind::Cell, outcome, buffers);
        }
    }

    /// Queues a job whose output goes to the last cell.
    pub(super) fn queue_aside(&mut self, kind: Kind, message: &ToWorker, buffers: Buffers) {
        self.queue.push_back(Job { number: self.current, kind, message: to_json(message), buffers });
    }

    pub(super) fn submit_next(&mut self, job: Job) {
        let after_startup = self.queue.iter().take_while(|job| job.kind == Kind::Unanswered).count();
        self.queue.insert(after_startup, job);
    }

    /// Takes waiting requests of ipyparallel's clients out of the queue, and gives their numbers. They get no ending.
    pub fn withdraw(&mut self, is_unwanted: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut withdrawn = Vec::new();
        self.queue.retain(|job| {
            let goes = job.kind == Kind::Ipyparallel && is_unwanted(job.number);
            withdrawn.extend(goes.then_some(job.number));
            !goes
        });
        withdrawn
    }

    /// Begins or refuses the next job, if its turn has come. Says whether it did.
    pub(super) fn advance_queue(&mut self) -> bool {
        let is_leaving = matches!(self.goal, Goal::Leave(_) | Goal::Left);
        let is_settled = match self.stage {
            Stage::Alive => self.worker.life == Life::Ready || is_leaving,
            Stage::Gone => true,
            _ => false,
        };
        if self.running.is_some() || !is_settled || matches!(self.goal, Goal::Restart) {
            return false;
        }
        let Some(job) = self.queue.pop_front() else { return false };
        let refusal = match (&self.worker.life, &job.buffers) {
            (Life::Dead(how), _) => Outcome::Died(format!("Python {how}")),
            _ if self.stage == Stage::Gone || (is_leaving && job.kind != Kind::Unanswered && !self.awaits_save()) => {
                Outcome::Died("is shutting down".into())
            }
            (_, Buffers::Coming) => {
                self.queue.push_front(job);
                return false;
            }
            (_, Buffers::CutShort(why)) => Outcome::Error(failure("ConnectionError", why)),
            (_, Buffers::Lost(why)) => Outcome::Error(failure("MemoryError", why)),
            _ => {
                self.begin(job);
                return true;
            }
        };
        self.end(job.number, job.kind, refusal, Vec::new());
        true
    }

    fn begin(&mut self, job: Job) {
        let (number, kind) = (job.number, job.kind);
        self.running = Some(Running {
            number,
            kind,
            since: self.now,
            started: false,
            interrupted_early: false,
            break_in_at: None,
            unreadable: None,
        });
        self.act(Action::Run(job));
        if kind.runs_user_code() {
            self.current = number;
            self.last_output.clear();
            if std::mem::take(&mut self.worker.fresh) {
                self.report_worker();
            }
        }
        if kind == Kind::Ipyparallel {
            self.report_request(number, Progress::Began);
        }
    }

    /// Answers for a job that has left the queue or the worker.
    pub(super) fn end(&mut self, number: u64, kind: Kind, outcome: Outcome, buffers: Frames) {
        match kind {
            Kind::Cell => {
                // In one report with the last output.
                self.batch.add(self.now, number, Event::Done(outcome));
                self.flush();
                if let Some(Action::Report(_, with_report)) = self.actions.back_mut() {
                    *with_report = buffers;
                }
            }
            Kind::Ipyparallel => self.report_request(number, Progress::Ended(outcome, buffers)),
            Kind::Query(question) => {
                let answer = if let Outcome::Ok(answer) = outcome { answer } else { None };
                self.report(Up::Answer { question, answer }, Vec::new());
            }
            Kind::Unanswered => self.flush(),
        }
    }

    pub(super) fn end_running(&mut self, outcome: &Outcome) {
        self.end_inner(outcome.clone(), Vec::new());
        if let Some(job) = self.running.take() {
            self.end(job.number, job.kind, outcome.clone(), Vec::new());
        }
    }

    pub(super) fn end_queued(&mut self, outcome: &Outcome) {
        for job in std::mem::take(&mut self.queue) {
            self.end(job.number, job.kind, outcome.clone(), Vec::new());
        }
    }

    fn interrupt(&mut self, cell: CellId, signal: Signal) {
        if let Some(at) = self.queue.iter().position(|job| job.kind == Kind::Cell && job.number == cell) {
            self.queue.remove(at);
            self.end(cell, Kind::Cell, Outcome::Interrupted(None), Vec::new());
        } else if self.inner == Some(cell) && signal == Signal::SIGINT {
            // A signal from here could come just after its end, and stop the loop around it.
            self.act(Action::TellGuard(to_json(&ToGuard::Interrupt { cell })));
        } else if self.running() == Some((cell, Kind::Cell)) || self.inner == Some(cell) {
            self.signal(signal);
        }
    }

    pub(super) fn break_in_if_due(&mut self) {
        let due = self.running.as_mut().and_then(|job| job.break_in_at.take_if(|time| *time <= self.now));
        if due.is_some() && self.stage == Stage::Alive && self.leaving().is_none() {
            self.act(Action::SignalGroup(Signal::SIGINT));
        }
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        // `run` stops a command everywhere when it ends on one host, and that one may only have saved sooner.
        let is_saving = self.leaving().is_some_and(|leaving| leaving.notice.is_some() || leaving.held.is_some());
        match &mut self.running {
            _ if self.stage != Stage::Alive => {}
            None if signal == Signal::SIGINT => {}
            _ if is_saving && signal != Signal::SIGKILL => {
                self.batch.add(self.now, self.current, Event::Stream(Stream::Stderr, NOT_INTERRUPTED.into()));
            }
            Some(job) if !job.started && signal == Signal::SIGINT => {
                job.interrupted_early = true;
                job.break_in_at.get_or_insert(self.now + TIME_TO_START);
            }
            _ => self.act(Action::SignalGroup(signal)),
        }
    }
}
