//! `care.json`, by which a controller that starts again goes on where the last one was. It holds the URL of `--notify`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tpukernel_base::{Result, files};
use tpukernel_wire::protocol::{CareSettings, CellId, LastSave};

pub const FILE: &str = "care.json";
const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    pub(super) settings: CareSettings,
    /// How many autosaves were begun. One may count although its end was never heard of.
    pub(super) saves: u64,
    pub(super) last_save: Option<LastSave>,
    /// Autosaves whose names sort before this have what the hosts went on without, so they stay.
    pub(super) spared: Option<String>,
    /// The hosts have been given back.
    pub(super) is_parked: bool,
    /// Why the hosts lack the variables, which are to come back from the last autosave.
    pub(super) loss: Option<String>,
    /// The cell that lost a host, and its title.
    pub(super) cut_short: Option<(CellId, String)>,
    /// What became of the variables, until a cell has told of it.
    pub(super) recovery: Option<String>,
}

impl Stored {
    pub fn read(folder: &Path) -> Result<Self> {
        let remedy = "remove it, and give --autosave, --idle-timeout and --notify to `tpukernel up` again";
        Ok(files::read_versioned(&folder.join(FILE), FORMAT, remedy)?.unwrap_or_default())
    }

    pub(super) fn text(&self) -> String {
        files::versioned(FORMAT, self)
    }
}
