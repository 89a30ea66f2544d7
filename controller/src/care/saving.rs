//! One autosave. `engine/worker/saves/auto.py` is the hosts' side.
//!
//! The hosts copy their variables in a cell of their own. Beside the user's cell they then write them, and what they had
//! wrongly left to others. Rank 0 makes the save count, and removes older ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use serde::Deserialize;
use serde_json::json;
use tpukernel_base::{Error, Rank, Ranks, Result};
use tpukernel_wire::protocol::{Agreed, CellId, Json, LastSave, Names};

use super::Scene;
use super::asking::{self, Asking};

/// Among the lost arrays, it stands for what `%pxrestart --keep` has kept and not restored.
pub const KEPT: &str = "--keep";

#[derive(Deserialize)]
struct Copied {
    #[serde(flatten)]
    names: Names,
    /// The variables that have arrays which no saved one has on this host.
    with_own_arrays: BTreeSet<String>,
    has_kept: bool,
    bytes: u64,
    seconds: f64,
    devices: Option<Vec<u64>>,
}

#[derive(Deserialize)]
struct Written {
    flaws: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Committed {
    folder: String,
    bytes: u64,
    /// What is wrong with it, and was not with the one before.
    new_flaws: Vec<String>,
    free: Option<u64>,
}

#[derive(Debug)]
enum Stage {
    Copying(CellId),
    Writing(Asking),
    Completing(Asking),
    Committing(Asking),
}

pub enum Progress {
    /// The variables are copied. Says how large they are.
    Copied(u64),
    Saved {
        save: LastSave,
        free: Option<u64>,
        new_flaws: Vec<String>,
        lost_arrays: Vec<String>,
    },
    Failed(Error),
}

#[derive(Debug)]
pub struct Saving {
    /// Saves sort by their names.
    pub name: String,
    stage: Stage,
    /// When it was asked for, and then when the variables were copied.
    pub since: Instant,
    time: u64,
    seconds_paused: f64,
    manifest: serde_json::Value,
    flaws: BTreeSet<String>,
    lost_arrays: Vec<String>,
    /// As in `Stored`.
    spared: Option<String>,
}

/// How the name of a save begins.
pub fn stamp(time: u64) -> String {
    chrono::DateTime::from_timestamp(time as i64, 0).unwrap_or_default().format("%Y-%m-%dT%H-%M-%S").to_string()
}

impl Saving {
    /// `count` orders the saves of one second.
    pub fn start(scene: &mut Scene, series: &str, count: u64, spared: Option<String>) -> Result<Self> {
        let time = scene.step.io.unix_time();
        let name = format!("{}.{:03}Z-auto-{series}", stamp(time), count % 1000);
        let cell = asking::call(scene, "auto.copy", json!({"save": name}), scene.hosts.ranks(), true)?;
        let (seconds_paused, manifest, flaws, lost_arrays) = Default::default();
        let (stage, since) = (Stage::Copying(cell), scene.step.now);
        Ok(Self { name, stage, since, time, seconds_paused, manifest, flaws, lost_arrays, spared })
    }

    /// The cell in which the hosts are to copy their variables.
    pub fn cell(&self) -> Option<CellId> {
        if let Stage::Copying(cell) = self.stage { Some(cell) } else { None }
    }

    pub fn take_answer(&mut self, question: u64, rank: Rank, answer: &Option<Json>) -> bool {
        match &mut self.stage {
            Stage::Copying(_) => false,
            Stage::Writing(asking) | Stage::Completing(asking) | Stage::Committing(asking) => {
                asking.take_answer(question, rank, answer)
            }
        }
    }

    pub fn advance(&mut self, scene: &mut Scene) -> Option<Progress> {
        self.take_next_step(scene).unwrap_or_else(|error| {
            self.discard(scene);
            Some(Progress::Failed(error))
        })
    }

    pub fn discard(&self, scene: &mut Scene) {
        Asking::start(scene, "discard", json!({"save": self.name}), scene.hosts.ranks());
    }

    fn take_next_step(&mut self, scene: &mut Scene) -> Result<Option<Progress>> {
        let (all, save) = (scene.hosts.ranks(), self.name.clone());
        match &self.stage {
            Stage::Copying(cell) if scene.cells.is_open(*cell) => {}
            Stage::Copying(cell) => {
                let copied = asking::unless_failed(&asking::values(scene, *cell)?, &all)?;
                let progress = self.take_copies(scene, &copied);
                self.stage = Stage::Writing(Asking::start(scene, "write", json!({"save": save}), all));
                return Ok(Some(progress));
            }
            Stage::Writing(asking) | Stage::Completing(asking) => {
                let Some(written) = asking.outcome::<Written>(scene).transpose()? else { return Ok(None) };
                self.flaws.extend(written.into_iter().flat_map(|(_, written)| written.flaws));
                self.manifest["flaws"] = json!(self.flaws);
                self.stage = if matches!(self.stage, Stage::Writing(_)) {
                    Stage::Completing(Asking::start(scene, "complete", json!({"save": save, "hosts": all.len()}), all))
                } else {
                    let arguments = json!({"save": save, "manifest": self.manifest, "spared": self.spared});
                    Stage::Committing(Asking::start(scene, "commit", arguments, Ranks::one(0)))
                };
            }
            Stage::Committing(asking) => {
                let committed = asking.outcome::<Committed>(scene).transpose()?.and_then(|mut one| one.pop());
                let Some((_, Committed { folder, bytes, new_flaws, free })) = committed else { return Ok(None) };
                let (time, seconds_paused) = (self.time, self.seconds_paused);
                let seconds = (scene.step.now - self.since).as_secs_f64() + seconds_paused;
                let save = LastSave { folder, time, bytes, seconds, seconds_paused };
                return Ok(Some(Progress::Saved { save, free, new_flaws, lost_arrays: self.lost_arrays.clone() }));
            }
        }
        Ok(None)
    }

    fn take_copies(&mut self, scene: &Scene, copied: &[(Ranks, Copied)]) -> Progress {
        let agreed = Agreed::of(copied.iter().map(|(ranks, copied)| (ranks, &copied.names)));
        let hosts = || copied.iter().flat_map(|(ranks, copied)| ranks.iter().map(move |rank| (rank, copied)));
        let has_arrays = |name: &&String| copied.iter().any(|(_, host)| host.with_own_arrays.contains(*name));
        self.lost_arrays = agreed.left_out.keys().filter(has_arrays).cloned().collect();
        self.flaws.extend(self.lost_arrays.iter().map(|name| format!("`{name}` is left out")));
        self.lost_arrays.extend(hosts().any(|(_, host)| host.has_kept).then(|| KEPT.into()));
        let in_step = scene.guard.warnings(scene.hosts, scene.step.now).is_empty();
        self.flaws.extend((!in_step).then(|| "the hosts are out of step".into()));
        (self.since, self.time) = (scene.step.now, scene.step.io.unix_time());
        self.seconds_paused = hosts().map(|(_, host)| host.seconds).fold(0.0, f64::max);
        let devices: BTreeMap<Rank, _> = hosts().map(|(rank, host)| (rank, &host.devices)).collect();
        let devices = Vec::from_iter(devices.values());
        self.manifest = json!({"hosts": devices, "variables": agreed.names, "in_step": in_step, "time": self.time});
        Progress::Copied(hosts().fold(0, |sum: u64, (_, host)| sum.saturating_add(host.bytes)))
    }
}
