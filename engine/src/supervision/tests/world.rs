//! Stands in for the host's loop, the worker and the controller, and checks the invariants at every action.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::sys::signal::Signal;
use tpukernel_wire::protocol::{Down, Event, Life, Order, Outcome, Stream, Task, Up, Vitals};

use crate::buffers::Buffers;
use crate::supervision::{Action, FIRST_IPYPARALLEL_JOB, Input, Job, Kind, Member, Progress, Stop, Supervisor};
use crate::worker::messages::Output;

pub const WORKER: u32 = 100;
pub const READY: &str = r#"{"ready":{"python":"3.12","versions":{"Python":"3.12.1"},"switched_off":[]}}"#;
pub const STARTED: &str = r#"{"started":{}}"#;
pub const OK: &str = r#"{"event":{"done":{"ok":null}}}"#;
pub const UNREADABLE_ENDING: &str = r#"{"event":{"done":{"error":{"ename":"E","evalue":"","traceback":[1]}}}}"#;
pub const UNREADABLE_OUTPUT: &str = r#"{"event":{"display":7}}"#;

/// What the world owes the supervisor an answer for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Process {
    None,
    EndingPredecessor,
    Alive,
    Exited,
    EndingLeftovers,
}

/// The job that the worker has.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub number: u64,
    pub is_exit: bool,
    pub started: bool,
    pub since: Instant,
}

pub struct World {
    pub supervisor: Supervisor,
    pub now: Instant,
    pub process: Process,
    pub can_start: bool,
    pub is_ready: bool,
    pub is_killed: bool,
    pub held: Option<Held>,
    pub submitted: u64,
    /// Cells and requests, in the order in which they ran.
    pub ran: Vec<u64>,
    pub endings: BTreeMap<u64, Outcome>,
    /// Those with no ending yet.
    pub open: BTreeSet<u64>,
    pub questions: BTreeSet<u64>,
    pub written: BTreeMap<u64, String>,
    pub shown: BTreeMap<u64, String>,
    pub signals: Vec<Signal>,
    /// The cells that the worker's guard was told to interrupt.
    pub interrupted_inside: Vec<u64>,
    pub terminated: Vec<u32>,
    pub watched: BTreeSet<u32>,
    pub stopped_at: Option<Instant>,
    pub is_preempted: bool,
    pub vitals: Vitals,
    pub uuids: Vec<String>,
    pub has_left: bool,
    needs_startup: bool,
    has_startup: bool,
}

impl World {
    pub fn new(has_startup: bool) -> Self {
        let now = Instant::now();
        Self {
            supervisor: Supervisor::new(now, "engine".into(), has_startup.then(|| Bytes::from("startup"))),
            now,
            process: Process::None,
            can_start: true,
            is_ready: false,
            is_killed: false,
            held: None,
            submitted: 0,
            ran: Vec::new(),
            endings: BTreeMap::new(),
            open: BTreeSet::new(),
            questions: BTreeSet::new(),
            written: BTreeMap::new(),
            shown: BTreeMap::new(),
            signals: Vec::new(),
            interrupted_inside: Vec::new(),
            terminated: Vec::new(),
            watched: BTreeSet::new(),
            stopped_at: None,
            is_preempted: false,
            vitals: Vitals::default(),
            uuids: Vec::new(),
            has_left: false,
            needs_startup: false,
            has_startup,
        }
    }

    /// Its worker is ready.
    pub fn idle() -> Self {
        let mut world = Self::new(false);
        world.give(Input::Welcomed);
        world.end_predecessor(Ok(()));
        world.say(READY);
        world
    }

    /// Its worker runs cell 1.
    pub fn busy() -> Self {
        let mut world = Self::idle();
        world.submit_cell();
        world.say(STARTED);
        world
    }

    pub fn give(&mut self, input: Input) {
        self.supervisor.handle(self.now, input);
        while let Some(action) = self.supervisor.next_action() {
            self.perform(action);
        }
        let is_late = self.supervisor.deadline().is_some_and(|deadline| deadline <= self.now);
        assert!(!is_late, "NO BUSY LOOP: a deadline that has passed is dealt with");
    }

    pub fn order(&mut self, order: Down) {
        self.give(Input::Order(order, Buffers::default()));
    }

    pub fn submit_cell(&mut self) -> u64 {
        self.submit_cell_with(Buffers::default())
    }

    pub fn submit_cell_with(&mut self, buffers: Buffers) -> u64 {
        self.submitted += 1;
        let cell = self.submitted;
        self.open.insert(cell);
        self.give(Input::Order(
            Down::Run(Order {
                cell,
                task: Task::Code("1".into()),
                lead: 0,
                request: String::new(),
                in_notebook: false,
                init: false,
                plot: Vec::new(),
                input: false,
                guard: None,
                round: None,
                out_of_step_since: None,
                bulk: None,
            }),
            buffers,
        ));
        cell
    }

    /// A cell that is to run at a boundary of the one that the worker has.
    pub fn submit_inner(&mut self) -> u64 {
        self.submitted += 1;
        let (cell, task) = (self.submitted, Task::Code("1".into()));
        self.open.insert(cell);
        self.order(Down::Run(Order {
            cell,
            task,
            lead: 0,
            request: String::new(),
            in_notebook: false,
            init: false,
            plot: Vec::new(),
            input: false,
            guard: None,
            round: Some(1),
            out_of_step_since: None,
            bulk: None,
        }));
        cell
    }

    pub fn submit_request(&mut self) {
        self.submitted += 1;
        let number = FIRST_IPYPARALLEL_JOB + self.submitted;
        self.open.insert(number);
        self.give(Input::Submit(Job {
            number,
            kind: Kind::Ipyparallel,
            message: "{}".into(),
            buffers: Buffers::default(),
        }));
    }

    pub fn interrupt(&mut self, cell: u64) {
        self.order(Down::Interrupt { cell, signal: "SIGINT".into() });
    }

    pub fn restart(&mut self) {
        self.order(Down::Restart { incarnation: self.supervisor.worker().incarnation });
    }

    pub fn stop(&mut self, stop: Stop) {
        if self.stopped_at.is_none() {
            (self.stopped_at, self.is_preempted) = (Some(self.now), matches!(stop, Stop::Sigterm(_)));
        }
        self.give(Input::Stop(stop));
    }

    pub fn preempt(&mut self, family: &[Member]) {
        self.stop(Stop::Sigterm(family.to_vec()));
    }

    /// Lets time pass, with a tick at each deadline.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.supervisor.deadline().filter(|deadline| *deadline <= end) {
            self.now = deadline;
            self.give(Input::Tick);
        }
        self.now = end;
    }

    /// The worker sends this JSON.
    pub fn say(&mut self, json: &str) {
        let job = self.held.map_or(0, |held| held.number);
        match json {
            READY => self.is_ready = true,
            STARTED => self.held.iter_mut().for_each(|held| held.started = true),
            OK | UNREADABLE_ENDING => self.held = None,
            _ => {}
        }
        self.give(Input::Worker(Output::parse(job, json.as_bytes(), Vec::new())));
    }

    pub fn print(&mut self, text: &str) {
        let job = self.held.map_or(0, |held| held.number);
        *self.written.entry(job).or_default() += text;
        self.give(Input::Worker(Output::Text { job: Some(job), stream: Stream::Stdout, text: text.into() }));
    }

    pub fn end_predecessor(&mut self, result: Result<(), String>) {
        assert_eq!(std::mem::replace(&mut self.process, Process::None), Process::EndingPredecessor);
        self.give(Input::PredecessorEnded(result));
    }

    pub fn exit(&mut self) {
        assert_eq!(std::mem::replace(&mut self.process, Process::Exited), Process::Alive);
        self.held = None;
        self.give(Input::WorkerExited("exited with code 3".into()));
    }

    pub fn end_leftovers(&mut self) {
        assert_eq!(std::mem::replace(&mut self.process, Process::None), Process::EndingLeftovers);
        self.give(Input::LeftoversEnded { stack: String::new() });
    }

    pub fn die(&mut self) {
        self.exit();
        self.end_leftovers();
    }

    pub fn end_process(&mut self, pid: u32) {
        self.watched.remove(&pid);
        self.give(Input::ProcessEnded(pid));
    }

    fn is_in_grace(&self) -> bool {
        self.is_preempted && self.stopped_at.is_some_and(|time| self.now < time + Duration::from_secs(30))
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Report(up, _) => self.take_report(up),
            Action::Ipyparallel(job, Progress::Output(events)) => self.take_events(job, events),
            Action::Ipyparallel(job, Progress::Ended(outcome, _)) => self.take_ending(job, outcome),
            Action::EndPredecessor => self.process = Process::EndingPredecessor,
            Action::StartWorker { uuid } => self.start_worker(uuid),
            Action::Run(job) => self.run(&job),
            Action::SignalGroup(signal) => {
                assert_eq!(self.process, Process::Alive, "NO STRAY SIGNAL: only a live worker's group gets one");
                let is_under_way = |held: Held| held.started || self.now > held.since + Duration::from_millis(100);
                let is_armed = self.held.is_some_and(is_under_way) || self.stopped_at.is_some();
                assert!(
                    signal != Signal::SIGINT || is_armed,
                    "NO STRAY SIGNAL: an interrupt waits for its job to start"
                );
                assert!(!self.is_in_grace(), "WHOLE GRACE: nothing is interrupted or killed while it may be saving");
                self.is_killed |= signal == Signal::SIGKILL;
                self.signals.push(signal);
            }
            Action::Terminate(pid) => {
                assert!(!self.terminated.contains(&pid), "ONE NOTICE: no process gets SIGTERM twice");
                self.terminated.push(pid);
            }
            Action::Watch(pids) => self.watched.extend(pids),
            Action::EndLeftovers => {
                assert_eq!(std::mem::replace(&mut self.process, Process::EndingLeftovers), Process::Exited);
                assert!(self.watched.is_empty() || !self.is_in_grace(), "WHOLE GRACE: programs outlive the worker");
            }
            Action::TellGuard(order) => self.tell_guard(&order),
            Action::Ipyparallel(..) | Action::Answer(..) | Action::HandOver(..) | Action::CountMemoryKills => {}
        }
    }

    fn tell_guard(&mut self, order: &[u8]) {
        let order: serde_json::Value = serde_json::from_slice(order).unwrap();
        self.ran.extend(order["run"]["cell"].as_u64());
        self.interrupted_inside.extend(order["interrupt"]["cell"].as_u64());
    }

    fn start_worker(&mut self, uuid: String) {
        assert_eq!(self.process, Process::None, "ONE WORKER: all of the last one has ended first");
        assert!(self.stopped_at.is_none(), "ONE WORKER: none starts on a host that is leaving");
        assert!(!self.uuids.contains(&uuid), "ONE WORKER: each has a uuid of its own");
        self.uuids.push(uuid);
        (self.is_ready, self.is_killed, self.needs_startup) = (false, false, self.has_startup);
        self.vitals = Vitals::default();
        self.process = if self.can_start { Process::Alive } else { Process::None };
        let result = if self.can_start { Ok(WORKER) } else { Err("no such file".into()) };
        self.supervisor.handle(self.now, Input::WorkerStarted(result));
    }

    fn run(&mut self, job: &Job) {
        assert!(self.process == Process::Alive && self.held.is_none(), "ONE AT A TIME: a free worker gets the job");
        let is_exit = job.message == r#"{"exit":{}}"#;
        assert!(!is_exit || self.watched.is_empty() || !self.is_in_grace(), "WHOLE GRACE: the worker stays");
        self.held = Some(Held { number: job.number, is_exit, started: false, since: self.now });
        self.needs_startup &= job.message != "startup";
        if job.kind.runs_user_code() {
            let place = |number: u64| number % FIRST_IPYPARALLEL_JOB;
            assert!(self.ran.last().is_none_or(|last| place(*last) < place(job.number)), "AT MOST ONCE, IN ORDER");
            assert!(self.open.contains(&job.number), "AT MOST ONCE: a job that has ended never runs");
            assert!(self.is_ready && !self.needs_startup, "READY FIRST: the start-up code has run");
            assert!(self.stopped_at.is_none(), "NO LATE START: a host that is leaving begins nothing");
            self.ran.push(job.number);
        }
    }

    fn take_report(&mut self, up: Up) {
        match up {
            Up::Report { cell, events } => self.take_events(cell, events),
            Up::Answer { question, .. } => assert!(self.questions.remove(&question), "ONE ANSWER to a question"),
            Up::Vitals(vitals) => self.vitals = vitals,
            Up::Worker(worker) if worker.life == Life::Ready => {
                assert!(!self.vitals.versions.is_empty(), "VERSIONS FIRST: they come before the worker is ready");
            }
            Up::Leaving(_) => {
                assert!(!std::mem::replace(&mut self.has_left, true), "ONE FAREWELL");
                assert!(self.open.is_empty(), "ONE ENDING: a host that leaves has answered for all");
            }
            _ => {}
        }
    }

    fn take_events(&mut self, job: u64, events: Vec<Event>) {
        for event in events {
            match event {
                Event::Stream(Stream::Stdout, text) => *self.shown.entry(job).or_default() += &text,
                Event::Done(outcome) => self.take_ending(job, outcome),
                _ => {}
            }
        }
    }

    fn take_ending(&mut self, job: u64, outcome: Outcome) {
        assert!(self.open.remove(&job), "ONE ENDING: job {job} had one already");
        assert_eq!(self.shown.get(&job), self.written.get(&job), "OUTPUT FIRST: all of it comes before the ending");
        assert!(!matches!(outcome, Outcome::Ok(_)) || self.ran.contains(&job), "OK MEANS RAN");
        self.endings.insert(job, outcome);
    }
}
