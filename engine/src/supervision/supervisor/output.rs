//! What the worker writes and says.

use std::time::Duration;

use nix::sys::signal::Signal;
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{Event, Jax, Life, Outcome, StepReport, Stream, Up};

use super::Supervisor;
use crate::supervision::io::{Action, Progress};
use crate::supervision::job::{FIRST_IPYPARALLEL_JOB, failure};
use crate::worker::messages::{Facts, Fault, FromWorker, Output};

/// In a shorter job, no child runs out of memory.
const TIME_TO_RUN_OUT: Duration = Duration::from_millis(30);
/// The bytes of a job's text that are kept for the report of a death.
const KEPT: usize = 2000;
const UNREADABLE: &str = "UnreadableMessage";

fn tail(text: &str) -> usize {
    text.ceil_char_boundary(text.len().saturating_sub(KEPT))
}

impl Supervisor {
    pub(super) fn take_output(&mut self, output: Output) {
        match output {
            Output::Text { job, stream, text } => self.take_text(job.unwrap_or(self.current), stream, text),
            Output::Message { job, message, buffers } => self.take_message(job, message, buffers),
            Output::Unreadable { job, fault, cause } => self.take_unreadable(job, fault, cause),
        }
    }

    fn take_text(&mut self, job: u64, stream: Stream, text: String) {
        if job == 0 {
            log::info!("Python: {}", text.trim_end());
        }
        if job == self.current {
            self.last_output += &text[tail(&text)..];
            self.last_output.drain(..tail(&self.last_output));
        }
        self.batch.add(self.now, job, Event::Stream(stream, text));
    }

    fn take_message(&mut self, job: u64, message: FromWorker, buffers: Frames) {
        match message {
            FromWorker::Ready { python, facts } => {
                self.learn(facts);
                (self.worker.life, self.worker.python) = (Life::Ready, Some(python));
                // No cell may be sent here before the controller can compare this host's versions.
                self.report_vitals();
                self.report_worker();
            }
            FromWorker::Facts(facts) => {
                if self.learn(facts) {
                    self.report_vitals();
                }
            }
            FromWorker::Jax(jax) => {
                let place = |jax: &Jax| (jax.distributed, jax.process_index);
                if self.vitals.jax.replace(jax.clone()).as_ref().map(place) != Some(place(&jax)) {
                    self.report_vitals();
                }
            }
            FromWorker::Steps(report) => {
                if let StepReport::State(state) = &report {
                    self.steps = Some(state.clone());
                }
                self.act(Action::Report(Up::Steps(report), Vec::new()));
            }
            FromWorker::Answer { question, answer } => {
                self.report(Up::Answer { question, answer: Some(answer) }, buffers);
            }
            FromWorker::Started {} => {
                let Some(running) = &mut self.running else { return };
                (running.started, running.break_in_at) = (true, None);
                if std::mem::take(&mut running.interrupted_early) {
                    self.signal(Signal::SIGINT);
                }
            }
            FromWorker::Event(Event::Done(outcome)) => self.take_ending(job, outcome, buffers),
            FromWorker::Event(event) => self.batch.add(self.now, job, event),
            FromWorker::Comm(comm) if job >= FIRST_IPYPARALLEL_JOB => {
                self.report_request(job, Progress::Comm(comm, buffers));
            }
            FromWorker::Comm(comm) => self.report(Up::Comm { cell: job, comm }, buffers),
            FromWorker::Publish { msg_type, content } => {
                self.report_request(job, Progress::Publish { msg_type, content, buffers });
            }
            // They matter only to the code that handles the process.
            FromWorker::Pipes {} | FromWorker::Command(_) => {}
        }
    }

    /// Says whether anything has changed.
    fn learn(&mut self, Facts { switched_off, versions }: Facts) -> bool {
        let before = self.vitals.clone();
        if let Some(switched_off) = switched_off {
            for sentence in switched_off.iter().filter(|sentence| !before.switched_off.contains(sentence)) {
                log::warn!("{sentence}");
            }
            self.vitals.switched_off = switched_off;
        }
        if let Some(versions) = versions {
            self.vitals.versions = versions;
        }
        self.vitals != before
    }

    fn take_ending(&mut self, job: u64, outcome: Outcome, buffers: Frames) {
        if self.inner == Some(job) {
            return self.end_inner(outcome, buffers);
        }
        if self.running().is_some_and(|(number, _)| number == job) {
            self.end_inner(Outcome::Lost("ended the running cell before this one came".into()), Vec::new());
        }
        let Some(running) = self.running.take_if(|running| running.number == job) else { return };
        if self.now > running.since + TIME_TO_RUN_OUT {
            self.act(Action::CountMemoryKills);
        }
        let outcome = match (outcome, running.unreadable) {
            (Outcome::Ok(_), Some(cause)) => {
                let why = format!("the code ran to its end, but one of its outputs could not be read: {cause}");
                Outcome::Error(failure(UNREADABLE, why))
            }
            (outcome, _) => outcome,
        };
        self.end(job, running.kind, outcome, buffers);
    }

    fn take_unreadable(&mut self, job: u64, fault: Fault, cause: String) {
        log::warn!("can't read a message from Python: {cause}");
        match fault {
            Fault::Ending => {
                let why = format!(
                    "the code has ended and the variables live, but Python's account of how it ended could not be \
                     read: {cause}"
                );
                self.take_ending(job, Outcome::Error(failure(UNREADABLE, why)), Vec::new());
            }
            Fault::Message if self.worker.life == Life::Ready => {
                self.take_text(job, Stream::Stderr, format!("tpukernel could not read an output: {cause}\n"));
                if let Some(running) = self.running.as_mut().filter(|running| running.number == job) {
                    running.unreadable.get_or_insert(cause);
                }
            }
            // It may have been an ending, or the word that the worker is ready, and waiting for those would never end.
            Fault::Message | Fault::Channel => {
                self.kill_for(format!("was ended, because its engine could no longer understand it: {cause}"));
            }
        }
    }
}
