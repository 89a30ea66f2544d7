//! The worker's life: starting, restarting, dying, and leaving with the engine.

use std::time::Duration;

use nix::sys::signal::Signal;
use tpukernel_base::text::{indent, last_lines};
use tpukernel_wire::protocol::{Event, Life, Outcome, StepReport, Stream, Up, Vitals};

use super::{Goal, Held, Leaving, Stage, Supervisor, new_worker};
use crate::buffers::Buffers;
use crate::supervision::io::{Action, Stop};
use crate::supervision::job::{Job, Kind};
use crate::supervision::preemption::{Member, Notice};
use crate::worker::messages::ToWorker;

/// How long code may take to checkpoint after SIGTERM. The platform's own limit is often shorter.
const TERMINATION_GRACE: Duration = Duration::from_secs(30);
/// How long the worker may take to exit when nothing asked it to checkpoint.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// How long a job has to say how the program that it waited for ended, before the worker gets SIGTERM too.
const TIME_TO_REPORT: Duration = Duration::from_secs(1);
/// How long an autosave may keep a notice from a handler: half of the shortest that GKE gives.
const TIME_TO_SAVE: Duration = Duration::from_secs(7);
const LAST_LINES: usize = 8;

impl Supervisor {
    pub(super) fn welcome(&mut self) {
        if self.stage == Stage::Unwelcomed {
            self.stage = Stage::EndingPredecessor;
            self.act(Action::EndPredecessor);
        } else {
            self.report_vitals();
            self.report_worker();
            self.report(Up::Steps(StepReport::Resumed(self.steps.clone())), Vec::new());
        }
    }

    pub(super) fn predecessor_ended(&mut self, result: Result<(), String>) {
        match (&self.goal, result) {
            (Goal::Serve, Ok(())) => self.start_worker(),
            (Goal::Serve, Err(why)) => self.worker_started(Err(why)),
            (Goal::Restart, _) => self.start_next_incarnation(),
            (Goal::Leave(_) | Goal::Left, _) => {}
        }
    }

    fn start_worker(&mut self) {
        (self.stage, self.goal) = (Stage::Alive, Goal::Serve);
        if let Some(message) = self.startup.clone() {
            self.queue.push_front(Job { number: 0, kind: Kind::Unanswered, message, buffers: Buffers::default() });
        }
        self.flush();
        self.act(Action::StartWorker { uuid: self.worker.uuid.clone() });
    }

    pub(super) fn worker_started(&mut self, result: Result<u32, String>) {
        match result {
            Ok(pid) => self.worker.pid = Some(pid),
            Err(why) => (self.stage, self.worker.life) = (Stage::Gone, Life::Dead(format!("could not start: {why}"))),
        }
        self.report_worker();
    }

    /// An order that comes twice does nothing to a later incarnation that is still fresh.
    pub(super) fn restart(&mut self, incarnation: u32) {
        let is_done = incarnation < self.worker.incarnation && self.worker.fresh;
        if is_done || matches!(self.goal, Goal::Leave(_) | Goal::Left) {
            return;
        }
        self.end_queued(&Outcome::Restarted);
        self.goal = Goal::Restart;
        match self.stage {
            Stage::Alive => self.act(Action::SignalGroup(Signal::SIGKILL)),
            Stage::Gone => self.start_next_incarnation(),
            _ => {}
        }
    }

    fn start_next_incarnation(&mut self) {
        self.worker = new_worker(&self.name, self.worker.incarnation + 1);
        (self.current, self.vitals) = (0, Vitals::default());
        self.last_output.clear();
        self.start_worker();
    }

    /// Kills a worker that can't be understood. `how` follows "Python" in the report of its death.
    pub(super) fn kill_for(&mut self, how: String) {
        if self.stage == Stage::Alive {
            self.killed_for = Some(how);
            self.act(Action::SignalGroup(Signal::SIGKILL));
        }
    }

    /// Lets the worker finish, and then ends the engine.
    pub(super) fn leave(&mut self, stop: Stop) {
        if matches!(self.goal, Goal::Leave(_) | Goal::Left) {
            return;
        }
        let (why, grace) = match stop {
            Stop::Shutdown => ("it was shut down", EXIT_GRACE),
            Stop::Sigint => ("it was told to stop (SIGINT)", EXIT_GRACE),
            Stop::Sigterm(_) => ("it was told to stop (SIGTERM), as on preemption", TERMINATION_GRACE),
        };
        log::info!("leaving: {why}");
        let (mut notice, mut held) = (None, None);
        match stop {
            _ if self.stage != Stage::Alive => {}
            Stop::Sigterm(family) if self.saves_at_notice => {
                let pass_at = family.iter().any(|member| member.handles_sigterm).then_some(self.now + TIME_TO_SAVE);
                held = Some(Held { family: Some(family), pass_at });
            }
            Stop::Sigterm(family) => notice = self.give_notice(&family),
            Stop::Sigint => self.act(Action::SignalGroup(Signal::SIGINT)),
            Stop::Shutdown => {}
        }
        let kill_at = Some(self.now + grace);
        self.goal = Goal::Leave(Leaving { why, kill_at, notice, tell_worker_at: None, asked_to_exit: false, held });
        // From now on a cell that came here would run on the other hosts only.
        self.report_vitals();
        if matches!(self.stage, Stage::Unwelcomed | Stage::EndingPredecessor | Stage::Gone) {
            self.depart(why, &Outcome::Died("is shutting down".into()));
        }
    }

    fn give_notice(&mut self, family: &[Member]) -> Option<Notice> {
        let worker = self.worker.pid?;
        let notice = Notice::new(worker, family);
        self.act(Action::Watch(notice.busy()));
        if !notice.worker_waits && self.stage == Stage::Alive {
            self.act(Action::Terminate(worker));
        }
        Some(notice)
    }

    /// Passes a notice on once the autosave is over, or has had its share of the time.
    fn stop_holding(&mut self) {
        let is_over = !self.saves_at_notice || self.stage != Stage::Alive;
        let Goal::Leave(Leaving { held: slot @ Some(_), .. }) = &mut self.goal else { return };
        let due = slot.as_mut().filter(|held| is_over || held.pass_at.is_some_and(|time| time <= self.now));
        let family = due.and_then(|held| std::mem::replace(held, Held { family: None, pass_at: None }).family);
        slot.take_if(|_| is_over);
        let notice = family.and_then(|family| self.give_notice(&family));
        if let (Goal::Leave(leaving), Some(notice)) = (&mut self.goal, notice) {
            leaving.notice = Some(notice);
        }
        if is_over {
            self.report_vitals();
        }
    }

    pub(super) fn process_ended(&mut self, pid: u32) {
        if let Goal::Leave(Leaving { notice: Some(notice), .. }) = &mut self.goal {
            notice.note_end(pid);
        }
    }

    /// Takes the steps that were waiting for a time, or for a process to end.
    pub(super) fn advance_life(&mut self) {
        self.stop_holding();
        self.pass_notice_on();
        self.kill_if_late();
        let notice = self.leaving().and_then(|leaving| leaving.notice.as_ref());
        if self.awaits_save() || notice.is_some_and(|notice| !notice.is_over()) {
            return;
        }
        match &self.stage {
            Stage::Alive => self.dismiss_worker(),
            Stage::Exited(how) => {
                self.stage = Stage::EndingLeftovers(how.clone());
                self.act(Action::EndLeftovers);
            }
            _ => {}
        }
    }

    fn pass_notice_on(&mut self) {
        if let Goal::Leave(Leaving { notice: Some(notice), .. }) = &mut self.goal {
            self.actions.extend(notice.take_due().into_iter().map(Action::Terminate));
        }
    }

    fn kill_if_late(&mut self) {
        let Goal::Leave(leaving) = &mut self.goal else { return };
        leaving.tell_worker_at.take_if(|_| self.stage != Stage::Alive);
        if leaving.kill_at.take_if(|time| *time <= self.now).is_some() {
            (leaving.notice, leaving.tell_worker_at, leaving.asked_to_exit, leaving.held) = (None, None, true, None);
            if self.stage == Stage::Alive {
                self.act(Action::SignalGroup(Signal::SIGKILL));
            }
        }
    }

    /// If the engine is leaving, gives the worker the notice that it still lacks, and asks it to exit.
    fn dismiss_worker(&mut self) {
        let Goal::Leave(leaving) = &mut self.goal else { return };
        if let Some(notice) = leaving.notice.as_mut().filter(|notice| notice.worker_waits) {
            let tell_at = *leaving.tell_worker_at.get_or_insert(self.now + TIME_TO_REPORT);
            if self.running.is_some() && self.now < tell_at {
                return;
            }
            (notice.worker_waits, leaving.tell_worker_at) = (false, None);
            self.actions.extend(self.worker.pid.map(Action::Terminate));
        }
        if !std::mem::replace(&mut leaving.asked_to_exit, true) {
            // It reaches this once its signal handler and any running cell have ended.
            self.queue_aside(Kind::Unanswered, &ToWorker::Exit {}, Buffers::default());
        }
    }

    fn depart(&mut self, why: &str, outcome: &Outcome) {
        self.end_running(outcome);
        self.end_queued(outcome);
        (self.stage, self.goal) = (Stage::Gone, Goal::Left);
        self.report(Up::Leaving(why.into()), Vec::new());
    }

    pub(super) fn leftovers_ended(&mut self, stack: &str) {
        let Stage::EndingLeftovers(how) = std::mem::replace(&mut self.stage, Stage::Gone) else { return };
        (self.vitals.jax, self.steps) = (None, None);
        match self.goal {
            Goal::Serve => self.report_death(how, stack),
            Goal::Restart => {
                self.end_running(&Outcome::Restarted);
                self.start_next_incarnation();
            }
            Goal::Leave(Leaving { why, .. }) => {
                self.depart(why, &Outcome::Died(format!("Python {how}, and its host is gone: {why}")));
            }
            Goal::Left => {}
        }
    }

    fn report_death(&mut self, mut how: String, stack: &str) {
        if self.worker.life == Life::Starting {
            how = format!("could not start: it {how}");
        }
        if !stack.is_empty() {
            how += &format!("\n  Where it was (most recent call last):\n{}", stack.trim_end());
        }
        if !self.last_output.trim().is_empty() {
            how += &format!("\n  Its last output:\n{}", indent(last_lines(&self.last_output, LAST_LINES)));
        }
        log::error!("Python {how}");
        if self.running.is_none() {
            self.batch.add(self.now, self.current, Event::Stream(Stream::Stderr, format!("Python {how}\n")));
        }
        let outcome = Outcome::Died(format!("Python {how}"));
        self.worker.life = Life::Dead(how);
        // The state goes first, so that no cell can be sent here in between.
        self.report_worker();
        self.end_running(&outcome);
        self.end_queued(&outcome);
    }
}
