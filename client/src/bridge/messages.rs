//! What Python and the bridge say to each other. Both come from one release.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tpukernel_wire::protocol::{CellId, Comm, Json, Output, Query, Task};

use crate::front_end::{Answer, CellEvent, InNotebook, Stop, Surface};
use crate::session::Choice;
use crate::settings::Settings;

/// The job of messages that belong to none.
pub const NO_JOB: u64 = 0;

/// What Python keeps for the next bridge, in case this one ends or Python forks.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub settings: Settings,
    pub choice: Choice,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Restore(Memory),
    Start(Box<Start>),
    Interrupt {},
    /// The answer to `Ask`.
    Typed(String),
    /// The answer to the oldest `Upload`, in any number of buffers.
    Uploaded {},
    /// Python has stopped waiting for the job. Its cell runs on.
    Cancel {},
}

#[derive(Deserialize)]
pub struct Start {
    pub work: Work,
    /// Python's working directory.
    pub folder: PathBuf,
    pub can_ask: bool,
    pub surface: Surface,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Gives every magic's `Description`.
    Describe {},
    /// Keeps to this slice, and gives its name and connection file.
    Choose(Choice),
    Magic {
        name: String,
        line: String,
        body: String,
    },
    Method {
        name: String,
        arguments: Map<String, Value>,
        body: String,
    },
    /// One of the workers' operations. Its buffers have these sizes, and stay in Python.
    Call {
        task: Task,
        targets: Option<String>,
        sizes: Vec<u64>,
        is_answered: bool,
        #[serde(default)]
        now: bool,
    },
    /// An editor's question about code that `magic` would send to the hosts, given this `line`.
    Query {
        magic: String,
        line: String,
        query: Query,
    },
    Comm(Comm),
    /// For a cell that an earlier job follows. The session may have gone on to another slice since.
    Signal {
        connection_file: String,
        cell: CellId,
        signal: String,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Show(Output),
    Page(Json),
    Ask {
        prompt: String,
        password: bool,
    },
    /// Asks for this stretch of the job's buffers, taken end to end.
    Upload {
        start: u64,
        end: u64,
    },
    /// Confirms an `Interrupt`.
    Interrupted {},
    /// `memory` comes only if the job changed it.
    Done {
        outcome: Result<Answer, Stop>,
        memory: Option<Memory>,
        has_slice: bool,
    },
    /// Nothing more comes of this job or its cells.
    Closed {},
    Comm(Comm),
    #[serde(untagged)]
    Cell(CellEvent),
}

impl Event {
    /// Python has nothing to do about it before the next event, so it is not woken for it.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Cell(CellEvent::Accepted { in_notebook: InNotebook { out: None, local: None }, .. }))
    }
}
