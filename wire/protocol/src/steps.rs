//! Between the controller and a worker's guard: comparing launches, and meeting at a boundary.
//!
//! A launch is one run of a compiled program that spans hosts, and that communicates or donates its arguments, or
//! one collective of PyTorch's. A worker reports its state, never a difference from the last, so none of this has to be
//! logged.

use serde::{Deserialize, Serialize};
use tpukernel_base::Ranks;

use super::CellId;

/// Names a set of processes that launch together, among one worker's.
pub type MeshId = u32;
pub type RoundNumber = u64;

/// What being out of step does to a cell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guard {
    /// It is stopped, and fails with `OutOfStep`.
    #[default]
    On,
    Warn,
    Off,
}

impl std::str::FromStr for Guard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = [Self::On, Self::Warn, Self::Off].into_iter().find(|each| each.name().eq_ignore_ascii_case(text));
        named.ok_or("give on, warn or off")
    }
}

impl Guard {
    /// Gives a host's default.
    pub const VARIABLE: &str = "TPUKERNEL_GUARD";

    pub fn name(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Warn => "warn",
            Self::Off => "off",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The function's.
    pub name: String,
    /// The user's line: `In[7], line 2`.
    pub place: String,
    /// How often that line has launched it, in its cell.
    pub times: u64,
}

/// One host's launches on one mesh.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub mesh: MeshId,
    /// The framework's indexes of the mesh's processes, which need not be their ranks.
    pub processes: Ranks,
    /// They are ranks after all, as those of PyTorch's process groups are.
    pub is_of_ranks: bool,
    pub count: u64,
    /// Of all their fingerprints, in order.
    pub hash: u64,
    /// How many of them came since the state's cell began.
    pub in_cell: u64,
    pub last: Option<Launch>,
    /// One more, which it has entered and which has not returned.
    pub inside: Option<Launch>,
    /// The last came from another thread than the main one, which may launch more.
    pub is_background: bool,
    /// It holds a write back until this many are agreed.
    pub awaited: Option<u64>,
}

/// What a call in the user's code has given to programs that span hosts, from the host's own memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostValues {
    /// The same for this call on every host.
    pub call: u32,
    pub name: String,
    pub place: String,
    /// How often it had run in the cell, and the digest of all until then, for a few of those times.
    pub digests: Vec<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoundPhase {
    /// It makes at most one launch more than it reports.
    Held,
    Coming,
    /// It waits at the boundary.
    Arrived,
    Stopped,
    /// It was released, or gave up waiting, or its cell ended.
    Left,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoundState {
    pub number: RoundNumber,
    pub phase: RoundPhase,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepState {
    /// A framework is imported, and every launch of it is seen.
    pub is_watching: bool,
    pub guard: Guard,
    pub process: Option<u32>,
    /// Tells apart hosts that have the same process index, as on two TPUs that were not joined.
    pub world: String,
    /// The one that runs, else the last.
    pub cell: CellId,
    /// The one that launched last comes first.
    pub meshes: Vec<Tally>,
    /// Only those that have changed.
    pub values: Vec<HostValues>,
    pub round: Option<RoundState>,
    /// During a round: it is in a loop that has launched or is about to, so more launches are likely.
    pub is_looping: bool,
    /// The cell's ending follows.
    pub is_final: bool,
}

/// How a host stood after a number of launches. What it no longer remembers is left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mark {
    pub mesh: MeshId,
    pub count: u64,
    pub hash: Option<u64>,
    /// The launch of that number, and the one after it.
    pub launch: Option<Launch>,
    pub next: Option<Launch>,
    /// What its cell has launched on the mesh.
    pub in_cell: Vec<Launch>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepReport {
    State(Box<StepState>),
    /// The engine's first report on each connection: the worker's last state. Those before it may be old.
    Resumed(Option<Box<StepState>>),
    Mark(Box<Mark>),
    /// Answers `Locate`: `data.py:41 in read_batch`.
    Place(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepOrder {
    /// Answered once the host has made that many launches.
    Mark {
        mesh: MeshId,
        count: u64,
    },
    Agreed {
        mesh: MeshId,
        count: u64,
    },
    /// The user has dismissed a difference, so the hash starts afresh after this many.
    Forget {
        mesh: MeshId,
        count: u64,
    },
    /// The cell is out of step, and must write no more files.
    Broken {
        cell: CellId,
    },
    Locate {},
    Hold {
        round: RoundNumber,
    },
    /// Go to the first boundary after one of these launches.
    Meet {
        round: RoundNumber,
        at: Vec<(MeshId, u64)>,
    },
    Stop {
        round: RoundNumber,
    },
    Release {
        round: RoundNumber,
    },
}
