//! What a slice does with nobody there: autosave, the idle timeout and notifications.

use serde::{Deserialize, Serialize};

/// How an idle slice gives its chips back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    /// It can't, as on TPU VMs.
    #[default]
    Nothing,
    Engines,
    /// These are scaled to zero.
    StatefulSets(Vec<String>),
}

/// Times are in seconds. In a change, what is `None` stays as it is. 0 and an empty URL mean off.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CareSettings {
    pub autosave: Option<u64>,
    pub idle_timeout: Option<u64>,
    /// A secret.
    pub notify: Option<String>,
    pub notify_after: Option<u64>,
    pub release: Option<Release>,
    /// In the names of this slice's autosaves, which tells them from an earlier slice's in the same folder.
    pub series: Option<String>,
}

impl CareSettings {
    pub fn changed(self, change: Self) -> Self {
        Self {
            autosave: change.autosave.or(self.autosave).filter(|seconds| *seconds > 0),
            idle_timeout: change.idle_timeout.or(self.idle_timeout).filter(|seconds| *seconds > 0),
            notify: change.notify.or(self.notify).filter(|url| !url.is_empty()),
            notify_after: change.notify_after.or(self.notify_after),
            release: change.release.or(self.release),
            series: self.series.or(change.series),
        }
    }

    pub fn saves(&self) -> bool {
        self.autosave.or(self.idle_timeout).is_some_and(|seconds| seconds > 0)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastSave {
    pub folder: String,
    /// When the variables were so, in seconds since 1970.
    pub time: u64,
    pub bytes: u64,
    /// How long it took, and for how long of that it held the hosts up.
    pub seconds: f64,
    pub seconds_paused: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CareStatus {
    pub autosave: Option<u64>,
    pub idle_timeout: Option<u64>,
    pub notifies: bool,
    pub last_save: Option<LastSave>,
    /// Its hosts were given back.
    pub is_parked: bool,
    /// It is trying the folder for saves, or bringing the variables back.
    pub is_getting_ready: bool,
    /// Why that folder won't do.
    pub storage_fault: Option<String>,
    /// What became of the variables when the hosts came back, until a cell has told of it.
    pub recovery: Option<String>,
}
