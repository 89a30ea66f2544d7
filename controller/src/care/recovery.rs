//! When the variables come back from the last autosave, and what the user is told of it.

use std::time::{Duration, Instant};

use tpukernel_base::text::{duration, utc};
use tpukernel_base::{Ranks, Result};
use tpukernel_wire::protocol::{LastSave, Task, Verdict, listed};

use super::restoring::{Restored, Restoring};
use super::saving::stamp;
use super::{Care, Concern, Scene};
use crate::cells::Cell;
use crate::hosts::{Fitness, Host, Unfit};
use crate::io::Step;

#[derive(Debug, Default)]
pub struct Recovery {
    restoring: Option<Restoring>,
    /// No cell of a user's has started since all hosts were fresh.
    pub is_pristine: bool,
    /// Those that still had variables were restarted for this loss.
    has_restarted: bool,
}

impl Recovery {
    pub fn look(&mut self, scene: &Scene) {
        self.is_pristine = self.is_pristine || scene.hosts.are_all_fresh(scene.step.now);
    }

    pub fn note_start(&mut self) {
        self.is_pristine = false;
    }
}

impl Care {
    /// Users' cells wait meanwhile.
    pub fn is_recovering(&self) -> bool {
        let is_coming = self.recovery.is_pristine || self.recovery.has_restarted;
        self.stored.loss.is_some() && !self.stored.is_parked && is_coming
    }

    pub fn may_recover(&self) -> bool {
        self.stored.loss.is_some()
    }

    pub(super) fn note_loss(&mut self, why: String) {
        self.stored.loss.get_or_insert(why);
        self.stored.recovery = None;
    }

    pub fn note_new_engine(&mut self, now: Instant) {
        self.stored.is_parked = false;
        self.autosave.note_new_engine();
        self.idle.note_arrival(now);
    }

    /// A new engine has the rank of one that had variables.
    pub fn note_replacement(&mut self, why: &str) {
        let is_saved = self.stored.last_save.is_some() && self.autosave.unsaved_since.is_none();
        if is_saved || (self.stored.settings.autosave.is_some() && self.stored.saves > 0) {
            self.note_loss(format!("hosts were replaced ({why})"));
        }
        self.recovery = Recovery::default();
    }

    /// With `keeps`, what the hosts have now takes the autosave's place.
    pub fn note_restart(&mut self, scene: &mut Scene, keeps: bool) {
        self.autosave.saving.take().inspect(|saving| saving.discard(scene));
        (self.autosave.unsaved_since, self.autosave.lost_arrays) = Default::default();
        self.recovery = Recovery { has_restarted: self.may_recover(), ..Recovery::default() };
        self.idle.note_activity(scene.step.now);
        let is_hurt = |(_, host): (_, &Host)| matches!(host.unfit(), Some(Unfit::Dead(_) | Unfit::Stuck(_)));
        if self.stored.saves > 0 && !self.may_recover() && scene.hosts.iter().any(is_hurt) {
            let told = |save: &LastSave| {
                format!("The autosave of {} is kept: `%pxrestore {}` brings it back.", utc(save.time), save.folder)
            };
            self.stored.recovery = self.stored.last_save.as_ref().map(told);
            self.spare_saves(scene.step);
        } else if keeps {
            self.dismiss_loss(scene.step);
        } else if !self.may_recover() {
            (self.stored.last_save, self.stored.recovery) = (None, None);
        }
    }

    /// The user goes on with the hosts as they are.
    pub fn dismiss_loss(&mut self, step: &Step) {
        if !self.stored.is_parked && self.stored.loss.take().is_some() {
            self.spare_saves(step);
        }
    }

    /// What the hosts have now is not what the autosaves hold, so new ones must not push those out.
    fn spare_saves(&mut self, step: &Step) {
        (self.stored.last_save, self.stored.spared) = (None, Some(stamp(step.io.unix_time() + 1)));
    }

    pub(super) fn note_outcome(&mut self, scene: &Scene, cell: &Cell) {
        let is_ok = cell.ending().is_some_and(|ending| ending.verdict == Verdict::Ok);
        let is_away =
            |rank| scene.hosts.get(rank).and_then(|host| host.unfit()).is_some_and(|it| !matches!(it, Unfit::Stuck(_)));
        match &cell.submission.task {
            Task::Call { name, .. } if is_ok && name == "restore.apply" => self.dismiss_loss(scene.step),
            Task::Call { .. } => {}
            _ if !self.stored.settings.saves() => {}
            task if !is_ok && (self.may_recover() || cell.targets().iter().any(is_away)) => {
                self.stored.cut_short.get_or_insert((cell.id, task.title()));
            }
            _ if !self.may_recover() => self.stored.cut_short = None,
            _ => {}
        }
    }

    /// Says whether the hosts are to be restarted, since those that are left have nothing that the last save lacks.
    pub(super) fn advance_recovery(&mut self, scene: &mut Scene) -> bool {
        if self.stored.loss.is_none() || self.stored.is_parked {
            self.recovery.restoring = None;
            return false;
        }
        if let Some(restoring) = &mut self.recovery.restoring {
            restoring.advance(scene).into_iter().for_each(|outcome| self.conclude_recovery(scene, outcome));
        } else if self.recovery.is_pristine && !scene.awaits_init && scene.all_are(|it| it == Fitness::Ready) {
            match Restoring::start(scene, self.stored.settings.series.as_deref().unwrap_or_default()) {
                Ok(restoring) => self.recovery.restoring = Some(restoring),
                Err(error) => self.conclude_recovery(scene, Err(error)),
            }
        } else if self.is_recovering() && !scene.all_are(|it| !matches!(it, Fitness::Unfit(_))) {
            // Cells for the other hosts would wait for good.
            self.recovery = Recovery::default();
        } else if !self.is_recovering() && self.autosave.saving.is_none() {
            return self.is_restart_harmless(scene);
        }
        false
    }

    fn is_restart_harmless(&self, scene: &Scene) -> bool {
        let are_here = scene.all_are(|fitness| match fitness {
            Fitness::Unfit(unfit) => matches!(unfit, Unfit::Dead(_) | Unfit::Stuck(_)),
            _ => true,
        });
        let (hosts, autosave) = (&*scene.hosts, &self.autosave);
        let is_empty = |rank| hosts.has_lost_variables(rank) || hosts.get(rank).is_some_and(|it| it.worker().fresh);
        let are_replaced = || hosts.ranks().iter().any(|rank| hosts.was_replaced(rank));
        let are_fresh = || hosts.iter().all(|(_, host)| host.worker().fresh);
        let is_saved = autosave.lost_arrays.is_empty() && (autosave.unsaved_since.is_none() || autosave.is_of_notice);
        are_here && are_replaced() && !are_fresh() && (is_saved || hosts.ranks().iter().all(is_empty))
    }

    fn conclude_recovery(&mut self, scene: &mut Scene, outcome: Result<Option<Restored>>) {
        let (loss, cut_short) = (self.stored.loss.take().unwrap_or_default(), self.stored.cut_short.take());
        (self.recovery.restoring, self.recovery.has_restarted) = (None, false);
        self.autosave = Default::default();
        self.concerns.remove(&Concern::Failed);
        self.idle.note_activity(scene.step.now);
        scene.hosts.forget_replacements(scene.step, &Ranks::all(Ranks::LIMIT));
        let (event, mut text) = match &outcome {
            Ok(Some(Restored { found, agreed, .. })) => {
                let age = duration(Duration::from_secs(scene.step.io.unix_time().saturating_sub(found.time)));
                let (variables, time) = (agreed.counted(), utc(found.time));
                ("restored", format!("Restored {variables} as of {time} ({age} before), since {loss}."))
            }
            Ok(None) => ("restore_failed", format!("The variables are gone, since {loss}, and there is no autosave.")),
            Err(_) => ("restore_failed", format!("The variables are gone, since {loss}, and restoring them failed.")),
        };
        let cut_notice = |cell: String| format!(" Cell {cell} was cut short, and has not been run again.");
        let notification =
            text.clone() + &cut_short.as_ref().map(|(id, _)| cut_notice(id.to_string())).unwrap_or_default();
        self.notify(scene.step, [(event, notification)]);
        text.extend(cut_short.map(|(id, title)| cut_notice(format!("{id} (`{title}`)"))));
        match outcome {
            Ok(Some(Restored { found, agreed, is_whole })) => {
                if agreed.has_heard_of("_stopped") {
                    text += " Its function's variables are in `_stopped`.";
                }
                let hidden = agreed.names.iter().filter(|name| name.starts_with("_stopped.") && name.contains("__"));
                let hidden = Vec::from_iter(hidden);
                if !hidden.is_empty() {
                    text += &format!(" Its callers' of the same names are {}.", listed(hidden.into_iter()));
                }
                text += &format!("\n{}", agreed.warnings());
                if let Some((flaws, older)) = found.older {
                    text +=
                        &format!("In this save {}. `%pxrestore {older}` goes back to before.\n", flaws.join(", and "));
                }
                if !is_whole {
                    text += &format!("Mend that, and run `%pxrestore {}`.", found.folder);
                    self.spare_saves(scene.step);
                }
            }
            Ok(None) => {}
            Err(error) => {
                let folder = self.stored.last_save.as_ref().map_or("--list", |save| &save.folder);
                text += &format!("\n{}\nMend that, and run `%pxrestore {folder}`.", error.message);
                self.spare_saves(scene.step);
            }
        }
        log::info!("{}", text.lines().next().unwrap_or_default());
        self.stored.recovery = Some(text.trim_end().into());
    }

    pub(super) fn loss_warning(&self, replaced: &Ranks) -> Option<String> {
        let loss = self.stored.loss.as_ref().filter(|_| !self.is_recovering())?;
        let save = self
            .stored
            .last_save
            .as_ref()
            .map_or("the last autosave".into(), |it| format!("the autosave of {}", utc(it.time)));
        let whose = if replaced.is_empty() {
            "their variables".into()
        } else {
            format!("the variables of {}", replaced.named())
        };
        Some(format!(
            "{loss}, so {whose} are gone, and nothing is being saved. `%pxrestart` brings back {save} on all \
             hosts. `%pxrestart --keep` or `%pxconfig --dismiss` goes on from what the other hosts hold."
        ))
    }
}
