//! The idle timeout: a warning, a save, and then giving the chips back.

use std::time::{Duration, Instant};

use tpukernel_base::text::duration;
use tpukernel_base::{Error, Result};
use tpukernel_wire::protocol::{Down, Release, listed};

use super::saving::KEPT;
use super::{Care, Concern, Scene};
use crate::cells::Cells;
use crate::hosts::{Fitness, Host, Unfit};
use crate::io::Errand;

/// The warning comes a fifth of the timeout ahead of it, and at most this long.
const LONGEST_WARNING: Duration = Duration::from_mins(5);
/// Hosts that are still here so long after they were given back are given back again.
const RELEASE_AGAIN: Duration = Duration::from_secs(30);
/// Once a host has come, the others have this long to follow, however short the timeout is. A new node takes minutes.
const ARRIVALS: Duration = Duration::from_mins(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Counting,
    Warned,
    Saving,
    /// Nothing more happens until this time, or until something has run.
    Over(Option<Instant>),
}

#[derive(Debug)]
pub struct Idle {
    since: Instant,
    stage: Stage,
    released: Option<Instant>,
    /// The last activity was a host's arrival.
    awaits_hosts: bool,
}

impl Idle {
    pub fn new(now: Instant) -> Self {
        Self { since: now, stage: Stage::Counting, released: None, awaits_hosts: false }
    }

    pub fn note_activity(&mut self, now: Instant) {
        *self = Self::new(now);
    }

    pub fn note_arrival(&mut self, now: Instant) {
        *self = Self { awaits_hosts: true, ..Self::new(now) };
    }
}

impl Care {
    /// `None` while a cell runs or waits.
    pub fn idle_for(&self, cells: &Cells, now: Instant) -> Option<Duration> {
        let is_idle = cells.running().chain(cells.queued()).all(|cell| cell.submission.chore) && !self.is_recovering();
        is_idle.then(|| now.saturating_duration_since(self.idle.since))
    }

    /// Why no cell can run.
    pub fn check_not_parked(&self) -> Result<()> {
        self.parking_notice().map_or(Ok(()), |notice| Err(Error::new(format!("nothing has run: {notice}"))))
    }

    pub(super) fn parking_notice(&self) -> Option<String> {
        let saved = self.stored.last_save.as_ref().map(|save| format!(" Its variables are in {}.", save.folder));
        let back = if saved.is_some() { "hosts and variables" } else { "hosts" };
        let saved = saved.unwrap_or_default();
        let notice =
            || format!("the slice was idle, and gave its hosts back.{saved} `tpukernel up` brings back {back}.");
        self.stored.is_parked.then(notice)
    }

    pub(super) fn advance_idle(&mut self, scene: &mut Scene) {
        let now = scene.step.now;
        if self.stored.is_parked {
            let is_due = self.idle.released.is_none_or(|time| now >= time + RELEASE_AGAIN);
            if is_due && scene.hosts.iter().any(|(_, host)| host.fitness(now) == Fitness::Ready) {
                self.release(scene);
            }
            return;
        }
        let Some(timeout) = self.stored.settings.idle_timeout.map(Duration::from_secs) else { return };
        let Some(idle) = self.idle_for(scene.cells, now) else { return };
        let ahead = (timeout / 5).min(LONGEST_WARNING);
        // Hosts that wait for their chips cost nothing.
        if idle + ahead < timeout || scene.hosts.iter().all(|(_, host)| host.is_gone()) {
            return;
        }
        if self.idle.awaits_hosts && idle < ARRIVALS && !scene.are_all_well() {
            return;
        }
        match self.idle.stage {
            Stage::Counting => {
                let then = if self.can_release() {
                    "saves its variables and gives its hosts back"
                } else {
                    "saves its variables"
                };
                let text =
                    format!("idle for {}. Unless a cell runs in {}, it {then}.", duration(idle), duration(ahead));
                self.notify(scene.step, [("idle", text)]);
                self.idle.stage = Stage::Warned;
            }
            Stage::Over(again) if again.is_some_and(|time| now >= time) => self.idle.stage = Stage::Warned,
            Stage::Over(_) => {}
            _ if idle < timeout || self.autosave.saving.is_some() || scene.is_restarting => {}
            Stage::Warned if self.autosave.unsaved_since.is_some() && self.can_save(scene) => {
                self.start_saving(scene);
                self.idle.stage = Stage::Saving;
            }
            Stage::Warned | Stage::Saving => match self.obstacle(scene) {
                Some(why) => self.hold_on(scene, &why),
                None => self.park(scene, idle),
            },
        }
    }

    fn can_release(&self) -> bool {
        self.stored.settings.release.as_ref().is_some_and(|release| *release != Release::Nothing)
    }

    /// What would be lost with the hosts.
    fn obstacle(&self, scene: &Scene) -> Option<String> {
        let lost = &self.autosave.lost_arrays;
        let is_empty = |(rank, host): (_, &Host)| {
            scene.hosts.has_lost_variables(rank) || host.worker().fresh || matches!(host.unfit(), Some(Unfit::Gone(_)))
        };
        match () {
            () if scene.hosts.iter().all(is_empty) => None,
            () if self.autosave.unsaved_since.is_some() => Some(match self.concerns.get(&Concern::Failed) {
                Some((failure, _)) if self.can_save(scene) => failure.clone(),
                _ => "its variables can't be saved while a host is dead, lost, stuck or replaced.".into(),
            }),
            () if lost.iter().any(|name| name == KEPT) => {
                Some("the save lacks what `%pxrestore --kept` has yet to restore.".into())
            }
            () if !lost.is_empty() => Some(format!("the save leaves out the arrays in {}.", listed(lost.iter()))),
            () => None,
        }
    }

    fn hold_on(&mut self, scene: &mut Scene, why: &str) {
        let timeout = Duration::from_secs(self.stored.settings.idle_timeout.unwrap_or_default());
        self.idle.stage = Stage::Over(Some(scene.step.now + timeout));
        let text = format!("the slice is idle, and keeps its hosts: {why}");
        self.raise(scene.step, Concern::NotReleased, "not_released", Some(text));
    }

    fn park(&mut self, scene: &mut Scene, idle: Duration) {
        self.idle.stage = Stage::Over(None);
        self.concerns.remove(&Concern::NotReleased);
        if !self.can_release() {
            let saved = self.stored.last_save.as_ref().map(|save| format!(" Its variables are in {}.", save.folder));
            let (idle, saved) = (duration(idle), saved.unwrap_or_default());
            let text = format!("idle for {idle}.{saved} TPU VMs are billed until `tpukernel tpu delete` deletes them.");
            return self.notify(scene.step, [("idle_saved", text)]);
        }
        self.stored.is_parked = true;
        if self.stored.last_save.is_some() {
            self.note_loss("the idle slice gave its hosts back".into());
        }
        self.recovery = Default::default();
        self.store(scene.step);
        self.release(scene);
        if self.stored.settings.release == Some(Release::Engines) {
            self.note_released(scene, Ok(()));
        }
    }

    fn release(&mut self, scene: &mut Scene) {
        self.idle.released = Some(scene.step.now);
        match &self.stored.settings.release {
            Some(Release::StatefulSets(sets)) => scene.step.io.start_errand(Errand::ScaleDown(sets.clone())),
            _ => scene.hosts.ranks().iter().for_each(|rank| scene.hosts.send(rank, &Down::Shutdown, Vec::new())),
        }
    }

    pub fn note_released(&mut self, scene: &mut Scene, released: Result<()>) {
        let Err(error) = released else {
            return self.notify(scene.step, self.parking_notice().map(|notice| ("parked", notice)));
        };
        // If some have gone, the others are tried again.
        if self.stored.is_parked && scene.are_all_well() {
            (self.stored.is_parked, self.stored.loss) = (false, None);
        }
        self.hold_on(scene, &format!("{}.", error.message));
    }
}
