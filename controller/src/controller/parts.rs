//! The controller's parts, and what passes between them. Each keeps its own state; none calls back into this.

use std::time::{Duration, Instant};

use tpukernel_base::text::{count, duration};
use tpukernel_base::{Rank, Ranks, Result};
use tpukernel_wire::protocol::{CellId, Down, Event, Order, Reply, Status, Task};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Key, Replays, Session, Throttle, to_json};

use crate::bulk::{self, Transfers};
use crate::care::{self, Care};
use crate::cells::{CellEvent, Cells};
use crate::clients::Clients;
use crate::collectives::Collectives;
use crate::guard::Guard;
use crate::history::{History, Recalled, rebuild_now};
use crate::hosts::{HostEvent, Hosts};
use crate::init::InitFile;
use crate::io::Step;
use crate::ipyparallel::{CellOutput, Limits, Router, World};
use crate::journal::{Entry, Page, Submission, Writer, Written};
use crate::keeping;
use crate::questions::{Kind, Question, Questions, fold_peeks, fold_stacks};
use crate::sharing::Sharing;
use crate::status::host_statuses;
use crate::viewers::{Scene, Viewers};
use crate::widgets::Widgets;

const SIGINT: &str = "SIGINT";

#[derive(Debug, Clone)]
pub struct Settings {
    pub name: Option<String>,
    pub hosts: Option<u32>,
    /// Between pings to ipyparallel's engines.
    pub ping: Duration,
    pub limits: Limits,
}

pub struct Parts {
    pub hosts: Hosts,
    pub cells: Cells,
    pub clients: Clients,
    pub viewers: Viewers,
    pub widgets: Widgets,
    pub history: History,
    pub questions: Questions,
    pub sharing: Sharing,
    pub collectives: Collectives,
    pub guard: Guard,
    pub init: InitFile,
    pub care: Care,
    pub transfers: Transfers,
    pub ipyparallel: Router,
    pub replays: Replays,
    pub throttle: Throttle,
    /// Something has changed that may let a cell start or end, or a question be answered.
    pub may_advance: bool,
    pub settings: Settings,
    pub session: Session,
}

impl Parts {
    pub fn new(settings: Settings, key: Key, now: Instant) -> Self {
        let hosts = Hosts::new(settings.hosts, key.clone());
        Self {
            guard: Guard::new(&hosts, now),
            hosts,
            cells: Cells::default(),
            clients: Clients::new(key.clone()),
            viewers: Viewers::default(),
            widgets: Widgets::default(),
            history: History::default(),
            questions: Questions::default(),
            sharing: Sharing::default(),
            collectives: Collectives::default(),
            init: InitFile::default(),
            transfers: Transfers::default(),
            care: Care::new(settings.name.clone(), now),
            ipyparallel: Router::new(&key, settings.limits, settings.ping),
            replays: Replays::default(),
            throttle: Throttle::default(),
            may_advance: true,
            settings,
            session: Session::new(key),
        }
    }

    pub fn restore(&mut self, step: &mut Step, log: &mut Writer) {
        log.replay(|id, entry| {
            self.hosts.replay(&entry, step.now);
            self.cells.replay(id, &entry);
            self.collectives.replay(&entry);
            self.sharing.replay(id, &entry, &self.cells);
            if matches!(entry, Entry::Submitted(Submission { init: true, .. })) {
                self.init.note_cell(id);
            }
        });
        self.guard = Guard::new(&self.hosts, step.now);
        let unfinished = self.cells.unfinished().into_iter();
        let mut cells: Vec<_> = unfinished.filter_map(|id| rebuild_now(log, &mut self.cells, id, step.now)).collect();
        // One that was to run at another's boundary must not take that one's hosts, even if both were run with `--now`.
        cells.sort_by_key(|(cell, _)| cell.submission.now.then_some(cell.id));
        for (cell, gap) in cells {
            let id = cell.id;
            self.cells.resume(step, &mut self.hosts, cell);
            if let Some(gap) = gap {
                self.cells.warn(step, id, &format!("{gap}."));
            }
        }
        self.pass_events_on(step);
    }

    /// Lends ipyparallel's router what it needs.
    pub fn route<T>(&mut self, step: &mut Step, work: impl FnOnce(&mut Router, &mut World) -> T) -> T {
        let Step { now, io, journal } = step;
        let step = Step { now: *now, io: *io, journal };
        work(&mut self.ipyparallel, &mut World { step, hosts: &mut self.hosts, replays: &mut self.replays })
    }

    /// Lends the viewers what they need.
    pub fn view(&mut self, work: impl FnOnce(&mut Viewers, &mut Scene)) {
        work(&mut self.viewers, &mut Scene { cells: &mut self.cells, hosts: &self.hosts, clients: &mut self.clients });
    }

    /// Lends the transfers what they need.
    pub fn carry(&mut self, work: impl FnOnce(&mut Transfers, &mut bulk::Scene)) {
        let Self { hosts, cells, clients, .. } = self;
        work(&mut self.transfers, &mut bulk::Scene { hosts, cells, clients });
    }

    /// Lends what looks after the slice all that it needs.
    pub fn look_after<T>(&mut self, step: &mut Step, work: impl FnOnce(&mut Care, &mut care::Scene) -> T) -> T {
        let awaits_init = self.init.is_unknown() || self.init.cell().is_some_and(|cell| self.cells.is_open(cell));
        let Self { hosts, cells, guard, .. } = self;
        let is_restarting = self.questions.has_restart();
        work(&mut self.care, &mut care::Scene { step, hosts, cells, guard, awaits_init, is_restarting })
    }

    pub fn restart_hosts(&mut self, step: &mut Step, keeps: bool) {
        self.look_after(step, |care, scene| care.note_restart(scene, keeps));
        self.collectives.dismiss(step);
        self.hosts.restart(step);
        self.hosts.ranks().iter().for_each(|rank| self.guard.note_change(&self.hosts, rank));
        self.cells.end_overdue(step, &mut self.hosts);
        self.init.forget_warnings();
        self.widgets.clear();
    }

    /// Whether something needs the fast tick.
    pub fn is_busy(&self) -> bool {
        self.cells.is_busy() || !self.questions.is_empty() || self.viewers.are_behind() || self.ipyparallel.is_busy()
    }

    pub fn tick(&mut self, step: &mut Step) {
        self.hosts.tick(step);
        self.route(step, Router::tick);
        self.pass_events_on(step);
        self.guard.advance(step, &mut self.cells, &mut self.hosts);
        self.cells.end_overdue(step, &mut self.hosts);
        self.cells.settle_doubts(step, &self.hosts);
        self.warn_of_dropped_output(step);
        self.pass_events_on(step);
        self.look_after(step, Care::tick);
        self.carry(|transfers, scene| transfers.tick(step, scene));
        self.view(|viewers, scene| viewers.tick(step, scene));
        self.may_advance = true;
    }

    /// Ends, starts and answers all that can be now.
    pub fn advance(&mut self, step: &mut Step) {
        if self.guard.is_due(&self.cells) {
            self.guard.advance(step, &mut self.cells, &mut self.hosts);
            self.may_advance |= self.cells.queued().next().is_some();
        }
        self.cells.end_finished(step, &mut self.hosts, |cell| self.guard.is_settled(cell));
        self.pass_events_on(step);
        while std::mem::take(&mut self.may_advance) {
            self.poll_init_file(step);
            if self.look_after(step, Care::advance) {
                log::warn!("restarting the hosts that are left, so that the variables come back on all");
                self.restart_hosts(step, false);
            }
            for id in self.cells.schedule(
                step,
                &self.hosts,
                |cell| self.init.is_awaited(cell.since),
                self.care.is_recovering(),
                |cell, ranks| self.guard.boundary(cell, ranks),
            ) {
                self.warn_at_start(step, id);
                self.cells.start(step, &mut self.hosts, id);
            }
            self.pass_events_on(step);
            let awaits_init = |since| self.init.is_awaited(since) && !self.init.is_slow(step.now);
            for question in self.questions.take_due(&self.hosts, step.now, awaits_init) {
                self.answer(step, question);
            }
        }
    }

    /// Lets each part act on what has happened in the others, until nothing more does.
    pub fn pass_events_on(&mut self, step: &mut Step) {
        loop {
            if let Some(event) = self.cells.next_event() {
                self.take_cell_event(step, event);
            } else if let Some(CellOutput { cell, rank, events }) = self.ipyparallel.next_cell_output() {
                self.take_report(step, cell, rank, None, events, Vec::new());
            } else if let Some(event) = self.hosts.next_event() {
                self.take_host_event(step, event);
            } else {
                return;
            }
        }
    }

    fn take_host_event(&mut self, step: &mut Step, event: HostEvent) {
        self.may_advance = true;
        if let HostEvent::Changed(rank) | HostEvent::Gone { rank, .. } = event {
            self.guard.note_change(&self.hosts, rank);
        }
        match event {
            HostEvent::Changed(rank) => self.route(step, |router, world| router.announce(world, rank)),
            HostEvent::Gone { rank, uuid, how } => {
                self.route(step, |router, world| router.forget(world, rank, &uuid, &how))
            }
            HostEvent::PartEnded { rank, cell, outcome } => {
                self.cells.end_inner_parts(step, cell, rank, &outcome);
                self.cells.end_part(step, cell, rank, outcome);
            }
            HostEvent::SawCell(last) => self.cells.skip_numbers(step, last),
            HostEvent::Joined => self.care.note_new_engine(step.now),
            HostEvent::Replaced(rank, why) => {
                self.care.note_replacement(&why);
                if self.hosts.have_collectives(Some(rank)) {
                    self.collectives.suspect(step, format!("rank {rank} was replaced"));
                }
            }
        }
    }

    fn take_cell_event(&mut self, step: &mut Step, event: CellEvent) {
        match event {
            CellEvent::Started { order, targets, buffers } => self.send_order(step, order, &targets, &buffers),
            CellEvent::Signalled { cell, signal } => {
                if signal == SIGINT {
                    self.carry(|transfers, scene| transfers.end_inside(scene, cell));
                }
                let is_meeting = signal == SIGINT && self.guard.interrupt(&self.cells, &self.hosts, cell, step.now);
                self.cells.set_meeting(step, cell, is_meeting);
                if !is_meeting {
                    let inner = self.cells.get(cell).filter(|cell| cell.inside.is_some());
                    let ranks =
                        inner.map_or_else(|| self.hosts.holding(cell), |cell| cell.pending.iter().copied().collect());
                    self.signal(step, cell, &ranks, &signal);
                }
            }
            CellEvent::Stopped { cell, signal } => self.signal(step, cell, &signal, SIGINT),
            CellEvent::Reported { cell, report } => {
                self.view(|viewers, scene| viewers.pass_report_on(step, scene, cell, &report));
                self.history.note_report(cell, report);
            }
            CellEvent::Ended { cell, verdict, unevenly } => {
                self.init.note_ending(cell, verdict);
                self.carry(|transfers, scene| transfers.end(scene, cell, "its cell ended without this host"));
                self.cells.get(cell).inspect(|cell| self.guard.note_ending(&self.hosts, cell, step.now));
                self.look_after(step, |care, scene| care.note_ending(scene, cell));
                let is_unwatched =
                    unevenly.filter(|unevenly| unevenly.has_lost_a_host || !self.guard.watches_all(&self.hosts));
                if let Some(unevenly) = is_unwatched.filter(|_| self.hosts.have_collectives(None)) {
                    self.collectives.suspect(step, unevenly.why);
                }
                self.view(|viewers, scene| {
                    viewers.show(step, scene, cell);
                    viewers.retire(step, scene, cell);
                });
                self.may_advance = true;
            }
        }
    }

    fn signal(&mut self, step: &mut Step, cell: CellId, ranks: &Ranks, signal: &str) {
        for rank in ranks.iter() {
            if self.hosts.get(rank).is_some_and(|host| host.is_ours()) {
                self.hosts.send(rank, &Down::Interrupt { cell, signal: signal.into() }, Vec::new());
            } else {
                self.route(step, |router, world| router.signal_cell(world, rank, signal));
            }
        }
    }

    fn send_order(&mut self, step: &mut Step, mut order: Order, targets: &Ranks, buffers: &Frames) {
        if matches!(order.task, Task::Call { .. }) {
            order.out_of_step_since = self.guard.out_of_step_since(&self.hosts, step.now);
        }
        let encoded = to_json(&Down::Run(order.clone()));
        for rank in targets.iter() {
            if self.hosts.get(rank).is_some_and(|host| host.is_ours()) {
                self.hosts.send_encoded(rank, encoded.clone(), buffers.clone());
            } else {
                self.route(step, |router, world| router.run_cell(world, rank, &order));
            }
        }
        if let Some(bulk) = &order.bulk {
            self.carry(|transfers, scene| transfers.start(step, scene, &order, bulk));
        }
    }

    pub fn take_report(
        &mut self,
        step: &mut Step,
        cell: CellId,
        rank: Rank,
        seq: Option<u64>,
        events: Vec<Event>,
        buffers: Frames,
    ) {
        if events.iter().any(|event| matches!(event, Event::Done(_))) {
            self.hosts.release(rank, cell);
            self.may_advance |= self.cells.queued().next().is_some();
        }
        self.cells.take_report(step, cell, rank, seq, events, buffers);
    }

    pub fn disconnect_client(&mut self, peer: PeerId) {
        if self.clients.disconnect(peer) {
            self.viewers.remove_peer(peer);
        }
    }

    pub fn take_written(&mut self, step: &mut Step, written: Written) {
        step.journal.note_written(written);
        self.hosts.note_written(step);
        self.warn_of_dropped_output(step);
        self.may_advance |= self.cells.awaits_log();
    }

    fn warn_of_dropped_output(&mut self, step: &mut Step) {
        for (id, fault) in step.journal.take_dropped() {
            self.cells.note_gap(id);
            self.cells.warn_of_log_fault(step, id, &fault);
        }
    }

    pub fn take_page(&mut self, step: &mut Step, page: Page) {
        let recalled = self.history.take_page(step, &mut self.cells, &mut self.clients, page);
        let Some(Recalled { cell, followers }) = recalled else { return };
        let id = cell.id;
        self.cells.adopt(cell);
        self.view(|viewers, scene| {
            followers.into_iter().for_each(|follower| viewers.add(step, scene, id, follower));
            viewers.retire(step, scene, id);
        });
    }

    fn init_is_due(&self, step: &Step) -> bool {
        self.hosts.are_all_fresh(step.now) && !self.cells.queued().any(|cell| cell.submission.init)
    }

    fn poll_init_file(&mut self, step: &mut Step) {
        let is_due = self.init_is_due(step);
        if is_due {
            self.collectives.dismiss(step);
        }
        self.init.poll(step, is_due, || self.cells.queued().map(|cell| cell.since).max().max(self.questions.newest()));
    }

    pub fn take_init_file(&mut self, step: &mut Step, read: Result<Option<String>>) {
        self.may_advance = true;
        let Some(code) = self.init.take_read(read, self.init_is_due(step)) else { return };
        // Libraries remember what they were imported in, and notebooks go on from here.
        let submission =
            Submission { init: true, in_notebook: true, ..Submission::new(Task::Code(code), self.hosts.ranks()) };
        match self.cells.submit(step, &self.hosts, submission, Vec::new()) {
            Ok(cell) => self.init.note_cell(cell),
            Err(error) => self.init.give_up(error, step.now),
        }
    }

    fn suspicion(&self) -> Option<String> {
        self.collectives.warning(&self.cells, &self.hosts, self.guard.watches_all(&self.hosts))
    }

    /// What the user should know before trusting another cell.
    fn standing_warnings(&self, now: Instant) -> Vec<String> {
        let mut warnings = self.hosts.warnings(self.care.may_recover());
        warnings.extend(self.care.standing_warning(&self.hosts.replaced()));
        warnings.extend(self.init.warnings());
        warnings.extend(self.suspicion());
        warnings.extend(self.guard.warnings(&self.hosts, now));
        warnings
    }

    fn warn_at_start(&mut self, step: &mut Step, id: CellId) {
        let Some(cell) = self.cells.get(id).filter(|cell| cell.submission.is_users()) else { return };
        // Nobody may be looking at a call's notices.
        let (is_seen, owner, targets) = (!cell.is_call(), cell.submission.owner(), cell.targets().clone());
        let restart = self.sharing.note_start(&owner, id, is_seen);
        for notice in self.care.note_start(is_seen, step.now) {
            self.cells.tell(step, id, notice);
        }
        for warning in restart.into_iter().chain(self.standing_warnings(step.now)) {
            self.cells.warn(step, id, &warning);
        }
        if let Some(fault) = step.journal.fault().map(String::from) {
            self.cells.warn_of_log_fault(step, id, &fault);
        }
        if is_seen {
            self.init.forget_warnings();
            self.hosts.forget_replacements(step, &targets);
        }
    }

    pub fn status(&self, step: &Step) -> Status {
        let mut warnings = self.standing_warnings(step.now);
        warnings.extend(self.care.concerns());
        if let Some(fault) = step.journal.fault() {
            warnings.push(format!("{fault}. Cells still run, but their output is not kept."));
        }
        let stalled = step.journal.stalled_for(step.now);
        if let Some(time) = stalled.map(duration) {
            warnings.push(format!(
                "the cell log's disk has not answered for {time}. Running cells go on; new cells and `logs` wait for it."
            ));
        }
        let init = self.init.cell().and_then(|cell| self.cells.index().get(cell));
        let is_busy = self.hosts.iter().any(|(_, host)| host.vitals().other_work);
        Status {
            name: self.settings.name.clone(),
            controller_pid: std::process::id(),
            hosts: host_statuses(&self.hosts, &self.guard, self.init.is_unknown(), step.now),
            warnings,
            in_step: match self.guard.warnings(&self.hosts, step.now).is_empty() {
                true => (self.guard.watches_all(&self.hosts) && self.suspicion().is_none()).then_some(true),
                false => Some(false),
            },
            init: init.map(|indexed| indexed.summary.clone()),
            log_has_stalled: stalled.is_some(),
            idle_seconds: self.care.idle_for(&self.cells, step.now).filter(|_| !is_busy).map(|time| time.as_secs()),
            care: self.care.status(),
        }
    }

    fn answer(&mut self, step: &mut Step, Question { caller, kind, answers, buffers, .. }: Question) {
        let answer = match kind {
            Kind::Status => return self.clients.reply_at_once(step, caller, &Reply::Status(self.status(step).into())),
            Kind::Query => Ok(Reply::Answer(answers.into_values().next())),
            Kind::Peek(targets, _) => {
                let reply = fold_peeks(&targets, answers, buffers.keys().copied().collect());
                return self.clients.reply(step, caller, &reply, buffers.into_values().collect());
            }
            Kind::Stacks(targets) => Ok(Reply::Shown {
                text: fold_stacks(&self.hosts, &self.guard, step.now, &targets, &answers),
                html: None,
            }),
            Kind::Keep(after, absent) => keeping::conclude(&self.hosts, answers, after, absent, step.now),
            Kind::Restart => self.hosts.check_restarted(step).map(|()| {
                let mut text = format!("Restarted Python on {}.", count(self.hosts.ranks().len(), "host"));
                if let Some(cell) = self.init.cell().filter(|cell| self.cells.is_open(*cell)) {
                    text += &format!(" The --init file is running as cell {cell}.");
                }
                if self.care.is_recovering() {
                    text += " The variables are coming back from the last autosave.";
                }
                Reply::Shown { text: text + "\n", html: None }
            }),
        };
        self.clients.answer(step, caller, answer);
    }
}
