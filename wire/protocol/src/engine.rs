//! Between our engines and our controller, over a resumable link on the registration connection.
//!
//! An engine sends ipyparallel's `registration_request` on the registration port, with its own greeting under
//! `tpukernel`. The reply has a ticket and the last number received, or the `ename` `IncompatibleVersion`, `RankTaken`
//! or `ImpossibleRank`.
//!
//! From then on both sides send `tpukernel_link` messages with the metadata `{stamp, ack, seq?, part_of?}`, and the
//! contents `Up` and `Down`. Each side keeps what it has numbered until the other acknowledges it, with at most 2 MiB
//! in flight. Large buffers travel in parts of 128 KiB, or as [`Bulk`]. The controller acknowledges a report only once it is logged, or
//! its loss is noted. Heartbeats come every 2 s without a number, and 7 s of silence ends the connection.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tpukernel_base::Rank;
use tpukernel_base::process::Process;

use super::{CellId, Comm, Event, Guard, Json, Query, RoundNumber, StepOrder, StepReport, Task};

pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// After this much silence, each side gives the connection up.
pub const SILENCE: Duration = Duration::from_secs(7);

/// The content of `registration_request`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Registration {
    pub uuid: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<Rank>,
    /// ipyparallel's engine sends none, and its controller ignores it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpukernel: Option<Hello>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// Names this engine process.
    pub engine: String,
    pub hostname: String,
    pub process: Option<Process>,
    pub pid_namespace: Option<String>,
    pub worker: Worker,
    /// The `link` of the last welcome, and the highest number received over that link.
    pub link: Option<u64>,
    pub received: u64,
    /// The cell whose end the controller may not have heard of.
    pub holding: Option<CellId>,
    /// That cell has not ended yet.
    pub busy: bool,
    pub last_cell: CellId,
    #[serde(default)]
    pub vitals: Vitals,
}

/// The content of `registration_reply`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RegistrationReply {
    pub status: String,
    pub id: Rank,
    /// Milliseconds between the pings of ipyparallel's controller.
    pub hb_period: u64,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ename: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub evalue: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpukernel: Option<Welcome>,
}

/// The `ename` of a refusal that may not hold in a few seconds: a dead engine's rank stays taken until its silence shows.
pub const RANK_TAKEN: &str = "RankTaken";
/// The `ename` of the refusal of an engine that speaks another version.
pub const INCOMPATIBLE_VERSION: &str = "IncompatibleVersion";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u32,
    pub ticket: u64,
    /// Names the controller's side of the link. A new one numbers its messages from 1.
    pub link: u64,
    pub received: u64,
    pub hosts: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    /// Counts the Pythons that this engine has started.
    pub incarnation: u32,
    /// What ipyparallel's clients know this incarnation by.
    pub uuid: String,
    pub pid: Option<u32>,
    pub life: Life,
    /// It has run nothing yet.
    pub fresh: bool,
    /// `3.12`
    pub python: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    Starting,
    Ready,
    /// Says how it ended.
    Dead(String),
}

/// What a worker knows of JAX, once the user has imported it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Jax {
    /// It has joined other hosts, with JAX or with PyTorch.
    pub distributed: bool,
    pub process_index: Option<u32>,
    pub devices: Option<u32>,
    pub device_bytes_used: Option<u64>,
    pub device_bytes_limit: Option<u64>,
}

/// One TPU chip, as libtpu's metrics service describes it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chip {
    pub bytes_used: Option<u64>,
    pub bytes_limit: Option<u64>,
    pub duty_cycle_percent: Option<u8>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vitals {
    /// The worker's resident memory, in bytes.
    pub memory: Option<u64>,
    /// It runs something that is not one of our cells, such as a request of ipyparallel's client.
    pub other_work: bool,
    /// A signal has stopped the worker, though not its engine.
    pub frozen: bool,
    /// Why the engine will exit as soon as its worker has.
    pub leaving: Option<String>,
    /// It has had a preemption notice, and holds that back until [`Down::SaveAtNotice`] is turned off.
    pub awaits_save: bool,
    pub jax: Option<Jax>,
    /// What the worker has switched off because a library lacks a private API, each as a sentence for the user.
    pub switched_off: Vec<String>,
    /// Of `Python`, and of `jax`, `jaxlib` and `libtpu` where they are installed.
    pub versions: BTreeMap<String, String>,
    /// In the order of their ids. There are none unless some process holds them and serves their metrics.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chips: Vec<Chip>,
}

/// The channels of ipyparallel that an engine takes part in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Mux,
    Task,
    Broadcast,
    Control,
    Iopub,
}

/// A cell as one host gets it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub cell: CellId,
    pub task: Task,
    /// The lowest targeted rank, whose `Output` widgets a notebook shows.
    #[serde(default)]
    pub lead: Rank,
    /// The `id` of its `Run`. Hosts make from it the names that they must agree on, such as a widget's.
    #[serde(default)]
    pub request: String,
    #[serde(default)]
    pub in_notebook: bool,
    /// It is `up --init`'s file, whose output nobody watches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub init: bool,
    /// Whether `input()` can be answered: one target, and a client that asks its user.
    pub input: bool,
    /// With none, the host's own default holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Guard>,
    /// A host that is in another cell runs this one at the boundary where it waits in this round.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round: Option<RoundNumber>,
    /// As in its `Run`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plot: Vec<String>,
    /// The cell since which the hosts have been out of step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out_of_step_since: Option<CellId>,
    /// Its buffers follow, and it runs once they have all come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bulk: Option<Bulk>,
}

/// A call's buffers, which travel as one stream from host to host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bulk {
    /// What one host asks another for.
    pub token: u64,
    pub sizes: Vec<u64>,
}

/// A step of an autosave. The worker takes it on a thread, beside any cell, and answers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aside {
    pub question: u64,
    pub name: String,
    pub arguments: Json,
}

/// The worker writes its variables to the engine's folder, and answers. If it ends first, nothing does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    pub question: u64,
    /// This host is in a cell that was abandoned.
    pub is_stuck: bool,
    /// Some host is, or hosts are out of step, so a pending result may never come.
    pub may_hang: bool,
    /// As in the client's request.
    pub yes: bool,
    /// Some host has lost its variables, and is to get what the others hold in full.
    pub is_lending: bool,
    /// As in an [`Order`].
    pub out_of_step_since: Option<CellId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Down {
    Run(Order),
    /// `signal` is a name or a number.
    Interrupt {
        cell: CellId,
        signal: String,
    },
    Input {
        cell: CellId,
        text: String,
    },
    /// An order that comes twice does nothing to a later incarnation that is still fresh.
    Restart {
        incarnation: u32,
    },
    /// Answered with the text of Python's `faulthandler`.
    Stack {
        question: u64,
    },
    Query {
        question: u64,
        query: Query,
    },
    /// Answered by a thread of the worker's, even during a cell.
    Peek {
        question: u64,
        query: Query,
    },
    Keep(Keep),
    Aside(Aside),
    /// Where the rest of a cell's bulk comes from: the engine that listens there, or else in `Piece`s.
    Source {
        cell: CellId,
        address: Option<SocketAddr>,
    },
    /// Its one buffer may repeat what the host has.
    Piece {
        cell: CellId,
        offset: u64,
    },
    /// Nobody needs that bulk from this host any more, and no more of it comes. Says why, for a host that lacks some.
    EndBulk {
        cell: CellId,
        why: String,
    },
    /// Whether a preemption notice is to wait for an autosave. A new connection starts without.
    SaveAtNotice(bool),
    Comm(Comm),
    /// The buffers are the frames of an ipyparallel message.
    Relay(Channel),
    Steps(StepOrder),
    /// Stop the worker and exit.
    Shutdown,
    Pong,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Up {
    /// The buffers belong to the value of a call.
    Report {
        cell: CellId,
        events: Vec<Event>,
    },
    Worker(Worker),
    /// No answer means that the worker could not give one.
    Answer {
        question: u64,
        answer: Option<Json>,
    },
    Comm {
        cell: CellId,
        comm: Comm,
    },
    /// The buffers are the frames of an ipyparallel message.
    Relay(Channel),
    /// The engine is about to exit, and says why.
    Leaving(String),
    Vitals(Vitals),
    Steps(StepReport),
    /// Where other engines can fetch bulk from it. It says so on every connection.
    Listening(SocketAddr),
    /// How much of a cell's bulk it has, and the source that has just failed it, if one has.
    Fetched {
        cell: CellId,
        bytes: u64,
        failed: Option<SocketAddr>,
    },
}
