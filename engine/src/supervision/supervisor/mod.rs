//! The supervisor's state and its interface. `jobs.rs` runs the queue, `life.rs` starts and ends workers, and
//! `output.rs` takes what they send.

mod jobs;
mod life;
mod output;

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{self, CellId, Life, StepState, Up, Vitals};

use super::batch::Batch;
use super::io::{Action, Input, Progress};
use super::job::{FIRST_IPYPARALLEL_JOB, Job, Kind};
use super::preemption::{Member, Notice};

/// Where the worker's process stands.
#[derive(Debug, PartialEq)]
enum Stage {
    /// The first one starts when it can be told its rank.
    Unwelcomed,
    EndingPredecessor,
    Alive,
    /// It has exited, as the text says. Programs that it started may still be saving.
    Exited(String),
    EndingLeftovers(String),
    /// It stays dead until a restart: one fresh Python among many old ones would only mislead.
    Gone,
}

/// What is to follow the worker's end.
enum Goal {
    Serve,
    Restart,
    Leave(Leaving),
    Left,
}

struct Leaving {
    why: &'static str,
    /// `None` once the time is up.
    kill_at: Option<Instant>,
    notice: Option<Notice>,
    /// When a worker that was left alone for its programs' sake is told, now that they have ended.
    tell_worker_at: Option<Instant>,
    asked_to_exit: bool,
    held: Option<Held>,
}

/// A preemption notice that waits for an autosave.
struct Held {
    /// `None` once it has been passed on.
    family: Option<Vec<Member>>,
    /// When it is passed on though the save goes on, since a handler wants time too.
    pass_at: Option<Instant>,
}

struct Running {
    number: u64,
    kind: Kind,
    since: Instant,
    started: bool,
    /// An interrupt came before the worker could tell which job it was for.
    interrupted_early: bool,
    /// When to interrupt whatever keeps the worker from starting it, such as an asyncio task that blocks.
    break_in_at: Option<Instant>,
    /// Why one of its messages could not be read.
    unreadable: Option<String>,
}

pub struct Supervisor {
    now: Instant,
    /// Random. Each worker's uuid is made from it.
    name: String,
    /// The job that each new worker gets first.
    startup: Option<Bytes>,
    worker: protocol::Worker,
    stage: Stage,
    goal: Goal,
    saves_at_notice: bool,
    /// What the worker has said of itself.
    vitals: Vitals,
    /// Why we killed it, if not for a restart or to leave.
    killed_for: Option<String>,
    queue: VecDeque<Job>,
    running: Option<Running>,
    /// The cell that runs at a boundary of the running one.
    inner: Option<CellId>,
    /// What the worker's guard last said, for the next controller.
    steps: Option<Box<StepState>>,
    /// The job that gets output which names none: the one that runs, else the last.
    current: u64,
    last_cell: CellId,
    batch: Batch,
    /// The end of the current job's text, for the report of a death.
    last_output: String,
    actions: VecDeque<Action>,
}

fn new_worker(name: &str, incarnation: u32) -> protocol::Worker {
    let uuid = format!("{name}{incarnation:08x}");
    protocol::Worker { incarnation, uuid, pid: None, life: Life::Starting, fresh: true, python: None }
}

impl Supervisor {
    pub fn new(now: Instant, name: String, startup: Option<Bytes>) -> Self {
        Self {
            now,
            worker: new_worker(&name, 0),
            name,
            startup,
            stage: Stage::Unwelcomed,
            goal: Goal::Serve,
            saves_at_notice: false,
            vitals: Vitals::default(),
            killed_for: None,
            queue: VecDeque::new(),
            running: None,
            inner: None,
            steps: None,
            current: 0,
            last_cell: 0,
            batch: Batch::default(),
            last_output: String::new(),
            actions: VecDeque::new(),
        }
    }

    /// Afterwards, call [`Self::next_action`] until it gives none.
    pub fn handle(&mut self, now: Instant, input: Input) {
        self.now = now;
        match input {
            Input::Welcomed => self.welcome(),
            Input::Order(order, buffers) => self.obey(order, buffers),
            Input::Arrived(cell, buffers) => self.take_buffers(cell, buffers),
            Input::Submit(job) => self.queue.push_back(job),
            Input::SubmitNext(job) => self.submit_next(job),
            Input::Signal(signal) => self.signal(signal),
            Input::Stop(stop) => self.leave(stop),
            Input::PredecessorEnded(result) => self.predecessor_ended(result),
            Input::WorkerStarted(result) => self.worker_started(result),
            Input::Worker(output) => self.take_output(output),
            Input::WorkerExited(how) => self.stage = Stage::Exited(self.killed_for.take().unwrap_or(how)),
            Input::LeftoversEnded { stack } => self.leftovers_ended(&stack),
            Input::ProcessEnded(pid) => self.process_ended(pid),
            Input::Tick => {}
        }
        if self.batch.due().is_some_and(|due| due <= now) {
            self.flush();
        }
        self.break_in_if_due();
        self.advance_life();
    }

    /// A job begins only once all earlier actions have been taken, so one job's end can still withdraw the next.
    pub fn next_action(&mut self) -> Option<Action> {
        while self.actions.is_empty() && self.advance_queue() {}
        self.actions.pop_front()
    }

    /// When it needs an [`Input::Tick`].
    pub fn deadline(&self) -> Option<Instant> {
        let (kill_at, tell_at) =
            self.leaving().map_or((None, None), |leaving| (leaving.kill_at, leaving.tell_worker_at));
        let break_in_at = self.running.as_ref().and_then(|job| job.break_in_at);
        let pass_at = self.leaving().and_then(|leaving| leaving.held.as_ref()?.pass_at);
        [self.batch.due(), break_in_at, kill_at, tell_at, pass_at].into_iter().flatten().min()
    }

    pub fn worker(&self) -> &protocol::Worker {
        &self.worker
    }

    /// All but what only the operating system knows.
    pub fn vitals(&self) -> Vitals {
        Vitals {
            other_work: self.running().is_some_and(|(_, kind)| kind == Kind::Ipyparallel),
            leaving: self.leaving().map(|leaving| leaving.why.into()),
            awaits_save: self.awaits_save(),
            ..self.vitals.clone()
        }
    }

    /// The number and the kind of the job that the worker has.
    pub fn running(&self) -> Option<(u64, Kind)> {
        self.running.as_ref().map(|job| (job.number, job.kind))
    }

    /// The cell that is running or waiting here.
    pub fn cell(&self) -> Option<CellId> {
        let mut jobs = self.running().into_iter().chain(self.queue.iter().map(|job| (job.number, job.kind)));
        jobs.rfind(|(_, kind)| *kind == Kind::Cell).map(|(number, _)| number)
    }

    /// The cell that runs inside another.
    pub fn inner(&self) -> Option<CellId> {
        self.inner
    }

    /// Whether a user's code is running, or a cell is waiting to.
    pub fn is_busy(&self) -> bool {
        self.running().is_some_and(|(_, kind)| kind.runs_user_code()) || self.cell().is_some()
    }

    pub fn last_cell(&self) -> CellId {
        self.last_cell
    }

    /// Whether ending the worker would lose a user's work.
    pub fn has_variables(&self) -> bool {
        self.stage == Stage::Alive && !self.worker.fresh
    }

    pub fn is_batching(&self) -> bool {
        self.batch.due().is_some()
    }

    pub fn has_left(&self) -> bool {
        matches!(self.goal, Goal::Left)
    }

    fn leaving(&self) -> Option<&Leaving> {
        if let Goal::Leave(leaving) = &self.goal { Some(leaving) } else { None }
    }

    fn awaits_save(&self) -> bool {
        self.leaving().is_some_and(|leaving| leaving.held.is_some())
    }

    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    /// Reports something, after the output that came before it.
    fn report(&mut self, up: Up, buffers: Frames) {
        self.flush();
        self.act(Action::Report(up, buffers));
    }

    fn report_request(&mut self, job: u64, progress: Progress) {
        self.flush();
        self.act(Action::Ipyparallel(job, progress));
    }

    fn report_worker(&mut self) {
        self.report(Up::Worker(self.worker.clone()), Vec::new());
    }

    fn report_vitals(&mut self) {
        self.report(Up::Vitals(self.vitals()), Vec::new());
    }

    fn flush(&mut self) {
        for (job, events) in self.batch.take() {
            match job {
                0 => {}
                FIRST_IPYPARALLEL_JOB.. => self.act(Action::Ipyparallel(job, Progress::Output(events))),
                cell => self.act(Action::Report(Up::Report { cell, events }, Vec::new())),
            }
        }
    }
}
