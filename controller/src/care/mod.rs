//! Looks after a slice with nobody there: autosaves, bringing them back, the idle timeout and notifications.
//!
//! `autosave`, `recovery` and `idle` decide when. `saving`, `restoring` and `storage` take the hosts through the steps.

mod alerts;
mod asking;
mod autosave;
mod idle;
mod recovery;
mod restoring;
mod saving;
mod storage;
mod stored;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::{Rank, Ranks, Result, random_hex};
use tpukernel_wire::protocol::{CareSettings, CareStatus, CellId, Down, Json};

use self::alerts::{Alert, Alerts};
use self::autosave::Autosave;
use self::idle::Idle;
use self::recovery::Recovery;
use self::storage::Storage;
pub use self::stored::{FILE, Stored};
use crate::cells::{Cell, Cells};
use crate::guard::Guard;
use crate::hosts::{Fitness, Hosts};
use crate::io::{Errand, Step};

/// A cell that lasts so long is worth a notification, unless the user says otherwise.
const LONG: Duration = Duration::from_secs(60);

pub struct Scene<'a, 'b> {
    pub step: &'a mut Step<'b>,
    pub hosts: &'a mut Hosts,
    pub cells: &'a mut Cells,
    pub guard: &'a Guard,
    /// The `--init` file may yet run, or is running.
    pub awaits_init: bool,
    /// A client is restarting the slice.
    pub is_restarting: bool,
}

impl Scene<'_, '_> {
    fn all_are(&self, holds: impl Fn(Fitness) -> bool) -> bool {
        let ranks = self.hosts.ranks();
        !ranks.is_empty() && ranks.iter().all(|rank| holds(self.hosts.fitness_to_save(rank, self.step.now)))
    }

    fn are_all_well(&self) -> bool {
        self.all_are(|fitness| matches!(fitness, Fitness::Ready | Fitness::Busy(_)))
    }

    fn users_cells(&self) -> impl Iterator<Item = &Cell> {
        self.cells.running().filter(|cell| !cell.submission.chore)
    }
}

/// What can be amiss, each at most once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    Failed,
    Room,
    Speed,
    Flaws,
    NotReleased,
    NotPosted,
}

#[derive(Debug)]
pub struct Care {
    name: Option<String>,
    stored: Stored,
    /// As `care.json` has it.
    written: Stored,
    autosave: Autosave,
    recovery: Recovery,
    idle: Idle,
    storage: Storage,
    alerts: Alerts,
    /// For `status`, while they hold. Says whether a cell has told of each.
    concerns: BTreeMap<Concern, (String, bool)>,
}

impl Care {
    pub fn new(name: Option<String>, now: Instant) -> Self {
        let (stored, written, autosave, recovery, storage, alerts, concerns) = Default::default();
        Self { name, stored, written, autosave, recovery, idle: Idle::new(now), storage, alerts, concerns }
    }

    /// Takes up what an earlier controller left. Whatever has run may be unsaved.
    pub fn resume(&mut self, scene: &Scene, stored: Stored) {
        (self.written, self.stored) = (stored.clone(), stored);
        if scene.cells.index().last_shown().is_some() {
            self.autosave.note_change(scene.step.now);
        }
    }

    pub fn configure(
        &mut self,
        scene: &mut Scene,
        change: CareSettings,
        remembered: Option<CareSettings>,
    ) -> CareSettings {
        if let Some(remembered) = remembered.filter(|_| self.stored.settings.series.is_none()) {
            if remembered.saves() {
                self.note_loss("the hosts were replaced".into());
                self.stored.saves = 1;
            }
            self.stored.settings = remembered;
        }
        let tries_storage = change.saves();
        let change = CareSettings { series: Some(random_hex(4)), ..change };
        self.stored.settings = self.stored.settings.clone().changed(change);
        if !self.stored.settings.saves() {
            self.storage = Storage::default();
            self.concerns.clear();
        } else if tries_storage {
            self.storage.try_again();
        }
        self.concerns.remove(&Concern::NotPosted);
        self.idle.note_activity(scene.step.now);
        for rank in scene.hosts.ranks().iter() {
            scene.hosts.send(rank, &Down::SaveAtNotice(self.stored.settings.autosave.is_some()), Vec::new());
        }
        self.store(scene.step);
        self.stored.settings.clone()
    }

    /// One of our engines has a new connection.
    pub fn greet(&self, hosts: &mut Hosts, rank: Rank) {
        if self.stored.settings.autosave.is_some() {
            hosts.send(rank, &Down::SaveAtNotice(true), Vec::new());
        }
    }

    /// Says whether that was the last answer that a step waited for.
    pub fn take_answer(&mut self, question: u64, rank: Rank, answer: &Option<Json>) -> bool {
        self.autosave.take_answer(question, rank, answer) || self.storage.take_answer(question, rank, answer)
    }

    /// Something of a user's may have changed the variables.
    pub fn note_work(&mut self, now: Instant) {
        self.autosave.note_change(now);
        self.idle.note_activity(now);
        self.concerns.remove(&Concern::NotReleased);
    }

    /// Returns what a cell that starts is to be told. Nobody may see what a call is told.
    pub fn note_start(&mut self, is_seen: bool, now: Instant) -> Vec<String> {
        let untold = if is_seen { self.take_untold() } else { Vec::new() };
        let recovery = if is_seen { self.stored.recovery.take() } else { self.stored.recovery.clone() };
        self.note_work(now);
        self.autosave.note_start();
        self.recovery.note_start();
        recovery.into_iter().chain(untold.iter().map(|warning| format!("Warning: {warning}"))).collect()
    }

    pub fn note_ending(&mut self, scene: &mut Scene, id: CellId) {
        let has_run = scene.cells.index().get(id).is_some_and(|indexed| indexed.summary.started.is_some());
        let Some(cell) = scene.cells.get(id).filter(|cell| has_run && !cell.submission.chore) else { return };
        self.idle.note_activity(scene.step.now);
        let alert = alerts::of_ending(cell, self.long(), scene.step.now);
        if cell.submission.is_users() {
            self.autosave.note_change(scene.step.now);
            self.note_outcome(scene, cell);
        }
        self.notify(scene.step, alert);
    }

    pub fn note_posted(&mut self, posted: Result<()>) {
        let failure = posted.err().map(|error| format!("a notification was not delivered: {}.", error.message));
        self.set_concern(Concern::NotPosted, failure);
    }

    /// Does what is due. Says whether the hosts are to be restarted.
    pub fn advance(&mut self, scene: &mut Scene) -> bool {
        self.recovery.look(scene);
        self.storage.advance(scene);
        self.advance_autosave(scene);
        let restarts = self.advance_recovery(scene);
        self.advance_idle(scene);
        let seen = scene.users_cells().find(|cell| !cell.is_call()).map(|cell| cell.id);
        if let Some(id) = seen {
            self.take_untold().iter().for_each(|warning| scene.cells.warn(scene.step, id, warning));
        }
        self.store(scene.step);
        restarts
    }

    /// Does what needs a look at every host.
    pub fn tick(&mut self, scene: &mut Scene) {
        let now = scene.step.now;
        let launches = |rank| scene.guard.launches(rank, now).is_some_and(|launches| launches.is_moving);
        let works =
            || scene.hosts.iter().any(|(rank, host)| host.vitals().other_work || (!host.is_gone() && launches(rank)));
        if scene.cells.running().next().is_none() && works() {
            self.note_work(now);
        }
        if self.stored.settings.notify.is_some() {
            let (hangs, loss) = (self.alerts.of_hangs(scene, self.long()), self.alerts.of_losses(scene));
            self.notify(scene.step, hangs.into_iter().chain(loss.filter(|_| !self.stored.is_parked)));
        }
    }

    /// What every cell is told while it holds.
    pub fn standing_warning(&self, replaced: &Ranks) -> Option<String> {
        self.parking_notice().or_else(|| self.loss_warning(replaced))
    }

    pub fn concerns(&self) -> impl Iterator<Item = String> {
        let fault = self.storage.fault.iter().map(|fault| format!("the variables can't be saved: {fault}."));
        fault.chain(self.concerns.values().map(|(text, _)| text.clone()))
    }

    pub fn status(&self) -> CareStatus {
        let Stored { settings, last_save, is_parked, recovery, .. } = self.stored.clone();
        CareStatus {
            autosave: settings.autosave,
            idle_timeout: settings.idle_timeout,
            notifies: settings.notify.is_some(),
            last_save,
            is_parked,
            is_getting_ready: self.storage.is_being_tried() || self.is_recovering(),
            storage_fault: self.storage.fault.clone(),
            recovery,
        }
    }

    fn long(&self) -> Duration {
        self.stored.settings.notify_after.map_or(LONG, Duration::from_secs)
    }

    /// Says whether it is new. Its figures may change without that.
    fn set_concern(&mut self, concern: Concern, text: Option<String>) -> bool {
        let known = self.concerns.remove(&concern);
        let is_new = known.is_none() && text.is_some();
        self.concerns.extend(text.map(|text| (concern, (text, known.is_some_and(|(_, is_told)| is_told)))));
        is_new
    }

    /// As `set_concern`, with a notification.
    fn raise(&mut self, step: &mut Step, concern: Concern, event: &'static str, text: Option<String>) {
        if self.set_concern(concern, text.clone()) {
            text.iter().for_each(|text| log::warn!("{text}"));
            self.notify(step, text.map(|text| (event, text)));
        }
    }

    fn take_untold(&mut self) -> Vec<String> {
        let take = |(text, is_told): &mut (String, bool)| (!std::mem::replace(is_told, true)).then(|| text.clone());
        self.concerns.values_mut().filter_map(take).collect()
    }

    fn notify(&self, step: &mut Step, alerts: impl IntoIterator<Item = Alert>) {
        let Some(url) = &self.stored.settings.notify else { return };
        let slice = self.name.as_ref().map_or("tpukernel".into(), |name| format!("tpukernel `{name}`"));
        for (event, text) in alerts {
            step.io.start_errand(Errand::Notify { url: url.clone(), event, text: format!("{slice}: {text}") });
        }
    }

    fn store(&mut self, step: &mut Step) {
        if self.stored != self.written {
            self.written = self.stored.clone();
            step.io.start_errand(Errand::Store(self.stored.text()));
        }
    }
}
