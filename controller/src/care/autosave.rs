//! When to save: an interval after something ran, and at a preemption notice.

use std::time::{Duration, Instant};

use tpukernel_base::text::duration;
use tpukernel_base::{Error, Rank, Ranks};
use tpukernel_wire::protocol::{Down, Json, LastSave, Task, Verdict};

use super::saving::{Progress, Saving};
use super::{Care, Concern, Scene};

/// The first comes this soon, so that the user learns early what it takes.
const FIRST_AFTER: Duration = Duration::from_secs(60);
/// After one that found no boundary.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A cell that has had no boundary for this many intervals says so.
const MISSED_INTERVALS: u32 = 2;

#[derive(Debug, Default)]
pub struct Autosave {
    pub saving: Option<Saving>,
    /// Since when the variables may differ from the last save's.
    pub unsaved_since: Option<Instant>,
    not_before: Option<Instant>,
    /// The variables with arrays that the last save left out.
    pub lost_arrays: Vec<String>,
    /// The hosts that hold a preemption notice back, and have been told to pass it on.
    released: Ranks,
    /// A notice has had its save, or its chance of one.
    has_met_notice: bool,
    /// The last save was made at a notice, and no cell has started since.
    pub is_of_notice: bool,
    /// The same for the save that is being written.
    is_copy_of_notice: bool,
}

impl Autosave {
    pub fn note_change(&mut self, now: Instant) {
        self.unsaved_since.get_or_insert(now);
    }

    pub fn note_start(&mut self) {
        (self.is_of_notice, self.is_copy_of_notice) = (false, false);
    }

    pub fn note_new_engine(&mut self) {
        (self.released, self.has_met_notice) = Default::default();
    }

    pub fn take_answer(&mut self, question: u64, rank: Rank, answer: &Option<Json>) -> bool {
        self.saving.as_mut().is_some_and(|saving| saving.take_answer(question, rank, answer))
    }
}

/// Whether the hosts are between cells, or in one that may come to a boundary.
fn has_moment(scene: &Scene) -> bool {
    scene.users_cells().all(|cell| {
        let is_code = matches!(cell.submission.task, Task::Code(_) | Task::Script { .. });
        is_code
            && cell.failures.is_empty()
            && cell.interrupted.is_none()
            && scene.guard.is_launching(cell.id, scene.step.now)
    })
}

impl Care {
    /// A slice that lacks its variables must not save what is left in their place.
    pub(super) fn can_save(&self, scene: &Scene) -> bool {
        self.stored.loss.is_none() && !self.stored.is_parked && !scene.awaits_init && scene.are_all_well()
    }

    pub(super) fn start_saving(&mut self, scene: &mut Scene) {
        self.stored.saves += 1;
        let series = self.stored.settings.series.as_deref().unwrap_or_default();
        match Saving::start(scene, series, self.stored.saves, self.stored.spared.clone()) {
            Ok(saving) => self.autosave.saving = Some(saving),
            Err(error) => self.note_failure(scene, &error),
        }
    }

    pub(super) fn advance_autosave(&mut self, scene: &mut Scene) {
        self.follow_saving(scene);
        let Some(interval) = self.stored.settings.autosave.map(Duration::from_secs) else { return };
        self.meet_notice(scene);
        let (Autosave { saving, unsaved_since, not_before, .. }, now) = (&self.autosave, scene.step.now);
        if let Some(saving) = saving {
            let lasted = now - saving.since;
            if saving.cell().is_none()
                && lasted > interval.max(FIRST_AFTER)
                && !self.concerns.contains_key(&Concern::Speed)
            {
                let text = format!("an autosave is still being written after {}.", duration(lasted));
                self.raise(scene.step, Concern::Speed, "storage", Some(text));
            }
            return;
        }
        let wait = if self.stored.saves == 0 { interval.min(FIRST_AFTER) } else { interval };
        let Some(since) = unsaved_since.filter(|since| now >= *since + wait && Some(now) >= *not_before) else {
            return;
        };
        if scene.is_restarting || !self.can_save(scene) {
            return;
        }
        if has_moment(scene) {
            return self.start_saving(scene);
        }
        self.warn_if_overdue(scene, since, interval);
    }

    fn warn_if_overdue(&mut self, scene: &mut Scene, since: Instant, interval: Duration) {
        let now = scene.step.now;
        let patience = (MISSED_INTERVALS * interval).max(FIRST_AFTER);
        if scene.users_cells().any(|cell| now >= cell.since.max(since) + patience) {
            let text = format!(
                "nothing has been saved for {}, since the running cell has no boundary. Only a loop that launches has \
                 one, in a cell or in `tpukernel run FILE.py`.",
                duration(now - since)
            );
            self.raise(scene.step, Concern::Failed, "save_failed", Some(text));
        }
    }

    fn meet_notice(&mut self, scene: &mut Scene) {
        let holds_notice = scene.hosts.iter().filter(|(_, host)| !host.is_gone() && host.vitals().awaits_save);
        let waiting = holds_notice.map(|(rank, _)| rank).collect::<Ranks>().without(&self.autosave.released);
        // A save that was copied before the notice is not the notice's.
        let is_writing = self.autosave.saving.as_ref().is_some_and(|saving| saving.cell().is_none());
        if waiting.is_empty() || is_writing {
            return;
        }
        let is_first = !std::mem::replace(&mut self.autosave.has_met_notice, true);
        let is_wanted = is_first && self.autosave.saving.is_none() && self.autosave.unsaved_since.is_some();
        if is_wanted && self.can_save(scene) && has_moment(scene) {
            self.start_saving(scene);
        }
        if self.autosave.saving.is_none() {
            waiting.iter().for_each(|rank| scene.hosts.send(rank, &Down::SaveAtNotice(false), Vec::new()));
            self.autosave.released.add(&waiting);
        }
    }

    fn follow_saving(&mut self, scene: &mut Scene) {
        let Some(saving) = &mut self.autosave.saving else { return };
        let ending = saving.cell().and_then(|cell| scene.cells.get(cell)?.ending());
        let was_put_off =
            ending.is_some_and(|ending| matches!(ending.verdict, Verdict::Refused | Verdict::Interrupted));
        match saving.advance(scene) {
            None => {}
            Some(Progress::Copied(bytes)) => {
                self.autosave.is_copy_of_notice = self.autosave.has_met_notice;
                self.autosave.unsaved_since = scene.users_cells().next().map(|_| scene.step.now);
                let saved =
                    self.stored.last_save.as_ref().map_or(0, |last| last.bytes * (self.stored.saves - 1).min(2));
                self.raise(scene.step, Concern::Room, "storage", self.storage.lack_of_room(bytes, saved));
                self.judge_speed(scene, bytes);
            }
            Some(Progress::Saved { save, free, new_flaws, lost_arrays }) => {
                self.storage.free = free;
                self.note_save(scene, save, &new_flaws, lost_arrays);
            }
            Some(Progress::Failed(_)) if was_put_off => {
                let interval = self.stored.settings.autosave.map_or(RETRY_AFTER, Duration::from_secs);
                (self.autosave.saving, self.autosave.not_before) =
                    (None, Some(scene.step.now + interval.min(RETRY_AFTER)));
                if let Some(since) = self.autosave.unsaved_since {
                    self.warn_if_overdue(scene, since, interval);
                }
            }
            Some(Progress::Failed(error)) => self.note_failure(scene, &error),
        }
    }

    fn judge_speed(&mut self, scene: &mut Scene, bytes: u64) {
        let interval = self.stored.settings.autosave.map(Duration::from_secs);
        let warning = interval.and_then(|interval| self.storage.lack_of_speed(bytes, interval));
        self.raise(scene.step, Concern::Speed, "storage", warning);
    }

    fn note_save(&mut self, scene: &mut Scene, save: LastSave, new_flaws: &[String], lost_arrays: Vec<String>) {
        log::info!("saved the variables in {}", save.folder);
        self.autosave.is_of_notice = self.autosave.is_copy_of_notice;
        (self.autosave.saving, self.autosave.lost_arrays, self.storage.fault) = (None, lost_arrays, None);
        self.storage.note_speed(save.bytes, save.seconds - save.seconds_paused);
        self.judge_speed(scene, save.bytes);
        self.concerns.retain(|concern, _| ![Concern::Failed, Concern::Flaws].contains(concern));
        // A variable that a loop has donated is left out of every save of that loop.
        let new_flaws =
            Vec::from_iter(new_flaws.iter().map(String::as_str).filter(|flaw| !flaw.ends_with("is left out")));
        if !new_flaws.is_empty() {
            let text = format!("in the last autosave, {}. The one before it is kept.", new_flaws.join(", and "));
            self.raise(scene.step, Concern::Flaws, "diverged", Some(text));
        }
        self.stored.last_save = Some(save);
    }

    fn note_failure(&mut self, scene: &mut Scene, error: &Error) {
        let interval = Duration::from_secs(self.stored.settings.autosave.unwrap_or_default());
        (self.autosave.saving, self.autosave.not_before) = (None, Some(scene.step.now + interval));
        self.autosave.note_change(scene.step.now);
        let text = format!("an autosave failed: {}. Earlier ones are as they were.", error.message);
        self.raise(scene.step, Concern::Failed, "save_failed", Some(text));
    }
}
