//! The thin loop around the [`Supervisor`]: it waits for signals, timers and the worker, and does what is decided.
//!
//! A host takes orders ([`Down`]) and gives reports ([`Up`]), whichever controller they travel to.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::task::JoinHandle;
use tpukernel_base::process::Process;
use tpukernel_base::{Context, Error, Rank, Result, random_hex};
use tpukernel_slice::host::{HOSTS, RANK};
use tpukernel_wire::protocol::{Channel, Down, Json, Up, Vitals};
use tpukernel_wire::{Frames, Key, Message, WireError, to_json};

use crate::buffers::Buffers;
use crate::bulk::{Bulks, News};
use crate::config::{Config, Startup};
use crate::facts::activity::ActivityFile;
use crate::facts::chips::ChipWatch;
use crate::facts::family::{self, Relative};
use crate::facts::health::{self, OomWatch};
use crate::facts::marks::Marks;
use crate::facts::scratch::{self, Scratch};
use crate::facts::stack::{Dump, Sources};
use crate::ipyparallel::Requests;
use crate::supervision::{Action, Input, Job, Kind, Member, Stop, Supervisor};
use crate::worker::messages::{ToGuard, ToWorker};
use crate::worker::{Launch, Worker, WorkerEvent};

/// A worker that writes in many small pieces is read this seldom, rather than waking the engine for each.
const NAP: Duration = Duration::from_millis(2);
const WAKES_BEFORE_NAPS: u32 = 4;
/// How often the programs that may be saving are looked at.
const WATCH_PERIOD: Duration = Duration::from_millis(50);
const SCRATCH: &str = "TPUKERNEL_SCRATCH";

/// The place that a controller has given this host.
pub struct Place {
    pub marks: Marks,
    pub rank: Rank,
    pub hosts: Option<u32>,
}

pub struct Host {
    supervisor: Supervisor,
    ipyparallel: Requests,
    bulks: Bulks,
    reports: Vec<(Up, Frames)>,
    place: Option<Place>,
    launch: Launch,
    worker: Option<Worker>,
    ending_predecessor: Option<JoinHandle<Result<()>>>,
    /// What the worker had started when SIGTERM came, and those of them whose end the supervisor waits for.
    family: Vec<Process>,
    watched: Vec<Process>,
    next_watch: Option<Instant>,
    sources: Sources,
    dump: Option<Dump>,
    wakes: u32,
    nap_until: Option<Instant>,
    oom: OomWatch,
    chips: ChipWatch,
    /// A read-only disk has none.
    scratch: Option<Scratch>,
    activity: Option<ActivityFile>,
    sigterm: unix::Signal,
    sigint: unix::Signal,
    passes_interrupts: bool,
}

fn make_scratch(config: &Config) -> Option<Scratch> {
    config.slice_folder.iter().chain([&std::env::temp_dir()]).find_map(|place| {
        let warn = |cause: &_| log::warn!("can't keep temporary files in {}: {cause}", place.display());
        Scratch::new(place).inspect_err(warn).ok()
    })
}

impl Host {
    pub fn new(config: &Config) -> Result<Self> {
        let on = |kind| unix::signal(kind).context("can't handle signals");
        let (sigterm, sigint) = (on(SignalKind::terminate())?, on(SignalKind::interrupt())?);
        let has_startup = config.startup != Startup::default();
        let startup = has_startup.then(|| to_json(&ToWorker::IpyparallelStartup(&config.startup)));
        let scratch = make_scratch(config);
        Ok(Self {
            supervisor: Supervisor::new(Instant::now(), random_hex(12), startup),
            ipyparallel: Requests::default(),
            bulks: Bulks::default(),
            reports: Vec::new(),
            place: None,
            launch: Launch { python: config.python.clone(), preload: config.preload },
            worker: None,
            ending_predecessor: None,
            family: Vec::new(),
            watched: Vec::new(),
            next_watch: None,
            sources: Sources::new(scratch.as_ref().map(Scratch::path)),
            dump: None,
            wakes: 0,
            nap_until: None,
            oom: OomWatch::new(),
            chips: ChipWatch::start(),
            scratch,
            activity: ActivityFile::open(),
            sigterm,
            sigint,
            passes_interrupts: config.passes_interrupts,
        })
    }

    /// For looking at the host's state.
    pub fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    pub fn has_left(&self) -> bool {
        self.supervisor.has_left()
    }

    pub fn take_reports(&mut self) -> Vec<(Up, Frames)> {
        std::mem::take(&mut self.reports)
    }

    pub fn vitals(&mut self) -> Vitals {
        self.measure(self.supervisor.vitals())
    }

    /// A controller has accepted this host. Ours sends `idle` along with each reply, and ipyparallel's does not.
    pub fn welcome(&mut self, place: Place, key: &Key, sends_idle: bool) {
        let rank = place.rank;
        self.place = Some(place);
        self.ipyparallel.serve_as(rank, key.clone(), &self.supervisor.worker().uuid, sends_idle);
        self.handle(Input::Welcomed);
    }

    /// Our controller has a new connection from `ip`. One that `is_new` knows of no push that is under way.
    pub fn listen_for_others(&mut self, ip: IpAddr, key: &Key, is_new: bool) {
        if is_new {
            self.bulks.end(None, "the controller stopped");
        }
        self.bulks.listen(ip, key);
        self.pass_news_on();
    }

    fn pass_news_on(&mut self) {
        for news in self.bulks.take_news() {
            match news {
                News::Report(up) => self.reports.push((up, Vec::new())),
                News::Arrived(cell, buffers) => self.handle(Input::Arrived(cell, buffers)),
            }
        }
    }

    pub fn obey(&mut self, order: Down, mut buffers: Buffers) {
        match order {
            Down::Source { cell, address } => self.bulks.set_source(cell, address),
            Down::Piece { cell, offset } => {
                buffers.frames().iter().flatten().take(1).for_each(|piece| self.bulks.take_piece(cell, offset, piece));
            }
            Down::EndBulk { cell, why } => self.bulks.end(Some(cell), &why),
            Down::Stack { question } => self.ask_for_stack(question),
            Down::Relay(channel) => {
                let taken =
                    self.ipyparallel.open(&buffers).and_then(|message| self.take_request(channel, &message, buffers));
                if let Err(fault) = taken {
                    log::warn!("dropped a client's request: {fault}");
                }
            }
            mut order => {
                if let Down::Run(order) = &mut order {
                    self.sources.remember(order.cell, &order.task);
                    buffers = order.bulk.take().map_or(buffers, |bulk| self.bulks.begin(order.cell, &bulk));
                }
                self.handle(Input::Order(order, buffers));
            }
        }
        self.pass_news_on();
    }

    /// Takes a request of ipyparallel's client. `buffers` end with those of the message, whose signature has held.
    pub fn take_request(&mut self, channel: Channel, message: &Message, buffers: Buffers) -> Result<(), WireError> {
        let input = self.ipyparallel.take(channel, message, buffers, &mut self.supervisor)?;
        self.handle(input.unwrap_or(Input::Tick));
        Ok(())
    }

    /// Waits for one thing to happen, and deals with it. Unless `reading`, the worker's output waits in its pipes.
    /// It is safe to cancel.
    pub async fn work(&mut self, reading: bool) {
        let dump_due = self.dump.as_ref().map(|dump| dump.next_poll);
        let deadlines =
            [self.supervisor.deadline(), self.ipyparallel.deadline(), dump_due, self.next_watch, self.nap_until];
        let timer = deadlines.into_iter().flatten().min().map(|due| tokio::time::sleep_until(due.into()));
        let reading = reading && self.nap_until.is_none();
        tokio::select! {
            biased;
            _ = self.sigterm.recv() => self.take_sigterm(),
            _ = self.sigint.recv() => self.handle(match self.passes_interrupts {
                true => Input::Signal(Signal::SIGINT),
                false => Input::Stop(Stop::Sigint),
            }),
            Some(()) = OptionFuture::from(timer) => self.tick(),
            () = self.bulks.work() => self.pass_news_on(),
            Some(ended) = OptionFuture::from(self.ending_predecessor.as_mut()) => {
                self.ending_predecessor = None;
                let explain = |error: Error| {
                    format!("what an earlier engine left may hold the chips: {error}. A restart goes on regardless")
                };
                self.handle(Input::PredecessorEnded(ended.context("the search failed").flatten().map_err(explain)));
            }
            Some(events) = OptionFuture::from(self.worker.as_mut().map(|worker| worker.listen(reading))) => {
                events.into_iter().for_each(|event| self.take_event(event));
                self.wakes = if self.supervisor.is_batching() { self.wakes + 1 } else { 0 };
                if self.wakes > WAKES_BEFORE_NAPS {
                    self.nap_until = Some(Instant::now() + NAP);
                }
            }
        }
    }

    /// Ends the worker and all that it started, without a word to anyone.
    pub async fn kill_worker(&mut self) {
        let Some(mut worker) = self.worker.take() else { return };
        worker.signal_group(Signal::SIGKILL);
        while !worker.has_exited() {
            worker.listen(false).await;
        }
        worker.end_leftovers();
        while !matches!(worker.listen(false).await.back(), Some(WorkerEvent::LeftoversEnded)) {}
    }

    fn handle(&mut self, input: Input) {
        self.supervisor.handle(Instant::now(), input);
        loop {
            self.reports.extend(self.ipyparallel.take_messages().map(|(channel, frames)| (Up::Relay(channel), frames)));
            let Some(action) = self.supervisor.next_action() else { break };
            self.perform(action);
        }
        self.bulks.keep_only(self.supervisor.inner().or(self.supervisor.cell()));
        if let Some(activity) = &mut self.activity {
            activity.set(self.supervisor.is_busy());
        }
    }

    fn perform(&mut self, action: Action) {
        match (action, &mut self.worker) {
            (Action::Report(Up::Vitals(vitals), buffers), _) => {
                let vitals = self.measure(vitals);
                self.reports.push((Up::Vitals(vitals), buffers));
            }
            (Action::Report(up, buffers), _) => self.reports.push((up, buffers)),
            (Action::Ipyparallel(job, progress), _) => {
                self.ipyparallel.note(Instant::now(), job, progress, &mut self.supervisor);
            }
            (Action::EndPredecessor, _) => self.end_predecessor(),
            (Action::StartWorker { uuid }, _) => {
                let started = self.start_worker(&uuid);
                self.supervisor.handle(Instant::now(), Input::WorkerStarted(started));
            }
            (Action::Watch(pids), _) => {
                self.watched = self.family.iter().filter(|process| pids.contains(&process.pid)).cloned().collect();
                self.next_watch = Some(Instant::now());
            }
            (Action::Terminate(pid), Some(worker)) if pid == worker.pid => worker.terminate(),
            (Action::Terminate(pid), _) => {
                log::info!("passing SIGTERM on to process {pid}");
                self.family
                    .iter()
                    .filter(|process| process.pid == pid)
                    .for_each(|process| process.signal(Signal::SIGTERM));
            }
            (_, None) => {}
            (Action::Run(Job { number, kind, message, buffers }), Some(worker)) => {
                // What a forked child left there when it crashed must not pass for this job's last place.
                if kind.runs_user_code() && self.dump.is_none() {
                    worker.forget_stack_dump();
                }
                worker.send(number, message, buffers);
            }
            (Action::Answer(cell, text), Some(worker)) => {
                worker.send(cell, to_json(&ToWorker::Input(&text)), Buffers::default());
            }
            (Action::HandOver(cell, Buffers::CutShort(why) | Buffers::Lost(why)), Some(worker)) => {
                worker.send(cell, to_json(&ToWorker::Buffers(Some(&why))), Buffers::default());
            }
            (Action::HandOver(cell, buffers), Some(worker)) => {
                worker.send(cell, to_json(&ToWorker::Buffers(None)), buffers);
            }
            (Action::TellGuard(message), Some(worker)) => worker.tell_guard(message),
            (Action::SignalGroup(signal), Some(worker)) => worker.signal_group(signal),
            (Action::EndLeftovers, Some(worker)) => worker.end_leftovers(),
            (Action::CountMemoryKills, Some(worker)) => self.oom.sample(Some(worker.pid)),
        }
    }

    fn tick(&mut self) {
        let now = Instant::now();
        self.nap_until = None;
        self.ipyparallel.tick(now);
        self.handle(Input::Tick);
        if !self.supervisor.is_batching() {
            self.wakes = 0;
        }
        if self.dump.as_ref().is_some_and(|dump| dump.next_poll <= now) {
            self.poll_stack(now);
        }
        if self.next_watch.take_if(|due| *due <= now).is_some() {
            let ended: Vec<Process> = self.watched.extract_if(.., |process| !process.is_alive()).collect();
            ended.into_iter().for_each(|process| self.handle(Input::ProcessEnded(process.pid)));
            self.next_watch = (!self.watched.is_empty()).then_some(now + WATCH_PERIOD);
        }
    }

    fn take_event(&mut self, event: WorkerEvent) {
        let input = match event {
            WorkerEvent::Output(output) => Input::Worker(output),
            WorkerEvent::Exited(Ok(status)) => Input::WorkerExited(self.oom.explain(status)),
            WorkerEvent::Exited(Err(cause)) => Input::WorkerExited(format!("ended, and can't be asked how: {cause}")),
            WorkerEvent::LeftoversEnded => {
                let dump = self.worker.take().map(|mut worker| worker.take_stack_dump()).unwrap_or_default();
                Input::LeftoversEnded { stack: self.sources.describe(&dump) }
            }
        };
        self.handle(input);
    }

    /// Adds what only the operating system knows.
    fn measure(&mut self, vitals: Vitals) -> Vitals {
        let Some(pid) = self.worker.as_ref().filter(|worker| !worker.has_exited()).map(|worker| worker.pid) else {
            return vitals;
        };
        self.oom.sample(Some(pid));
        let (memory, frozen) = health::memory_and_frozen(pid).unzip();
        Vitals { memory, frozen: frozen == Some(true), chips: self.chips.latest(), ..vitals }
    }

    fn end_predecessor(&mut self) {
        let marks = self.place.as_ref().map(|place| place.marks.clone());
        let own_folder = self.scratch.as_ref().map(|scratch| scratch.path().to_owned());
        self.ending_predecessor = Some(tokio::task::spawn_blocking(move || {
            let ended = marks.as_ref().map_or(Ok(()), family::end_predecessors);
            if let Some(Err(cause)) = own_folder.as_deref().map(scratch::remove_abandoned) {
                log::warn!("can't look for the folders of killed engines: {cause}");
            }
            ended
        }));
    }

    fn start_worker(&mut self, uuid: &str) -> Result<u32, String> {
        self.ipyparallel.renew(uuid);
        // It will be in the control group that the engine is in now.
        self.oom = OomWatch::new();
        let place = self.place.as_ref().ok_or("no controller has given this host a rank")?;
        let mut environment = vec![(RANK, place.rank.to_string())];
        environment.extend(place.hosts.map(|hosts| (HOSTS, hosts.to_string())));
        environment.extend(self.scratch.as_ref().map(|scratch| (SCRATCH, scratch.path().display().to_string())));
        match Worker::start(&self.launch, &place.marks, uuid, &environment) {
            Ok(worker) => Ok(self.worker.insert(worker).pid),
            Err(cause) => Err(format!("`{}`: {cause}", self.launch.python)),
        }
    }

    fn take_sigterm(&mut self) {
        let mut members = Vec::new();
        if let Some(worker) = self.worker.as_ref().filter(|_| self.supervisor.vitals().leaving.is_none()) {
            for Relative { process, parent, handles_sigterm, is_shell, is_helper, is_awaited } in worker.family() {
                members.push(Member { pid: process.pid, parent, handles_sigterm, is_shell, is_helper, is_awaited });
                self.family.push(process);
            }
        }
        self.handle(Input::Stop(Stop::Sigterm(members)));
    }

    fn ask_for_stack(&mut self, question: u64) {
        match (&mut self.dump, &mut self.worker) {
            (Some(dump), _) => dump.questions.push(question),
            (None, Some(worker)) if !worker.has_exited() => {
                worker.take_stack_dump();
                worker.ask_for_stack();
                self.dump = Some(Dump::new(Instant::now(), question));
            }
            (None, _) => self.reports.push((Up::Answer { question, answer: None }, Vec::new())),
        }
    }

    fn poll_stack(&mut self, now: Instant) {
        let more = self.worker.as_mut().map(Worker::take_stack_dump).unwrap_or_default();
        let Some(mut dump) = self.dump.take_if(|dump| !dump.grows(now, &more)) else { return };
        if let Some(worker) = self.worker.as_mut().filter(|_| dump.begins_to_await_tasks()) {
            worker.tell_guard(to_json(&ToGuard::Tasks {}));
            self.dump = Some(dump);
            return;
        }
        let doing = match self.supervisor.running() {
            Some((cell, Kind::Cell)) => format!("in cell {cell} (most recent call last):"),
            Some(_) => "busy (most recent call last):".into(),
            None => "idle".into(),
        };
        let answer =
            (!dump.text.is_empty()).then(|| Json::of(&format!("{doing}\n{}", self.sources.describe(&dump.text))));
        for question in dump.questions {
            self.reports.push((Up::Answer { question, answer: answer.clone() }, Vec::new()));
        }
    }
}
