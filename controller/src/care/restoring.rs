//! Bringing the last autosave back to fresh hosts, with the calls of `%pxrestore`.

use serde::Deserialize;
use serde_json::json;
use tpukernel_base::{Ranks, Result, random_hex};
use tpukernel_wire::protocol::{Agreed, CellId, Loaded, read_values};

use super::{Scene, asking};

#[derive(Debug, Clone, Deserialize)]
pub struct Found {
    pub folder: String,
    pub time: u64,
    /// What is wrong with it, and an older save with which it is not.
    pub older: Option<(Vec<String>, String)>,
}

#[derive(Debug)]
enum Stage {
    Finding,
    Loading(Found),
    Applying(Restored),
}

#[derive(Debug)]
pub struct Restored {
    pub found: Found,
    pub agreed: Agreed,
    /// All that was saved has loaded.
    pub is_whole: bool,
}

#[derive(Debug)]
pub struct Restoring {
    name: String,
    cell: CellId,
    stage: Stage,
}

impl Restoring {
    pub fn start(scene: &mut Scene, series: &str) -> Result<Self> {
        let arguments = json!({"series": series, "hosts": scene.hosts.ranks().len()});
        let cell = asking::call(scene, "auto.find", arguments, Ranks::one(0), false)?;
        Ok(Self { name: random_hex(8), cell, stage: Stage::Finding })
    }

    /// `None` while it goes on. It restores nothing if there is no autosave.
    pub fn advance(&mut self, scene: &mut Scene) -> Option<Result<Option<Restored>>> {
        if scene.cells.is_open(self.cell) {
            return None;
        }
        let outcome = self.take_next_step(scene).transpose();
        if matches!(outcome, Some(Err(_))) {
            drop(asking::call(scene, "restore.discard", json!({"restore": self.name}), scene.hosts.ranks(), false));
        }
        outcome
    }

    fn take_next_step(&mut self, scene: &mut Scene) -> Result<Option<Option<Restored>>> {
        let (values, all, restore) = (asking::values(scene, self.cell)?, scene.hosts.ranks(), &self.name);
        match std::mem::replace(&mut self.stage, Stage::Finding) {
            Stage::Finding => {
                let Some((_, found)) = read_values::<Found>(&values)?.pop() else { return Ok(Some(None)) };
                let arguments = json!({"restore": restore, "folder": found.folder});
                self.cell = asking::call(scene, "restore.load", arguments, all, false)?;
                self.stage = Stage::Loading(found);
            }
            Stage::Loading(found) => {
                let loaded = asking::unless_failed::<Loaded>(&values, &all)?;
                let agreed = Agreed::of(loaded.iter().map(|(ranks, loaded)| (ranks, &loaded.names)));
                let is_whole = loaded.iter().all(|(_, loaded)| loaded.unloaded.is_empty());
                let without = Vec::from_iter(agreed.left_out.keys());
                let arguments = json!({"restore": restore, "without": without, "is_done": is_whole});
                self.cell = asking::call(scene, "restore.apply", arguments, all, false)?;
                self.stage = Stage::Applying(Restored { found, agreed, is_whole });
            }
            Stage::Applying(restored) => return Ok(Some(Some(restored))),
        }
        Ok(None)
    }
}
