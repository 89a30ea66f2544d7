//! What the log's lines hold. A reader passes over an entry of a kind that it does not know.

use serde::{Deserialize, Serialize};
use tpukernel_base::process::Process;
use tpukernel_base::{Rank, Ranks, random_hex};
use tpukernel_wire::protocol::{CellId, Ending, Event, Guard, Outcome, Owner, Report, Task, Worker};

pub const FORMAT: u32 = 1;
/// The cell number of the entries that concern the whole slice.
pub const SLICE: CellId = 0;
/// What an entry or an event costs beyond its text.
const OVERHEAD: usize = 256;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submission {
    /// The client's name for the request, and for itself.
    pub request: String,
    pub client: String,
    #[serde(default)]
    pub user: String,
    pub task: Task,
    pub targets: Ranks,
    pub stop_on_failure: bool,
    pub input: bool,
    pub init: bool,
    #[serde(default)]
    pub in_notebook: bool,
    #[serde(default)]
    pub now: bool,
    #[serde(default)]
    pub guard: Option<Guard>,
    /// A step of an autosave or of its restore, which users are not shown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub chore: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plot: Vec<String>,
}

impl Submission {
    /// One of the controller's own.
    pub fn new(task: Task, targets: Ranks) -> Self {
        let (client, user, stop_on_failure, input, init, in_notebook, now, guard, chore) = Default::default();
        let (request, plot) = (random_hex(16), Vec::new());
        Self {
            request,
            client,
            user,
            task,
            targets,
            stop_on_failure,
            input,
            init,
            in_notebook,
            now,
            guard,
            chore,
            plot,
        }
    }

    pub fn is_users(&self) -> bool {
        !self.init && !self.chore
    }

    pub fn owner(&self) -> Owner {
        Owner { client: self.client.clone(), user: self.user.clone() }
    }
}

/// What a new controller must know of a host before it has rejoined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostRecord {
    pub rank: Rank,
    pub engine: String,
    pub hostname: Option<String>,
    pub process: Option<Process>,
    pub pid_namespace: Option<String>,
    pub worker: Worker,
    /// It has initialised `jax.distributed`.
    #[serde(default)]
    pub distributed: bool,
    /// A restart was ordered for this incarnation.
    pub restarting: Option<u32>,
    /// How its engine ended.
    pub gone: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The first line of every segment.
    Format(u32),
    Submitted(Submission),
    Notice(String),
    /// It is written before any host is sent the cell.
    Started,
    /// In seconds since 1970.
    StartTime(u64),
    /// In milliseconds.
    Lasted(u64),
    /// `seq` is its number on the engine's link, so that a new controller can tell what it already has.
    Report {
        seq: Option<u64>,
        report: Report,
    },
    Interrupted,
    /// The guard has found the cell's launches out of step, and says how.
    Diverged(String),
    Ended(Ending),
    Host(Box<HostRecord>),
    OutOfStep(Option<String>),
    /// The hosts whose variables are gone, and why, until the user has been told.
    Replaced(Vec<(Ranks, String)>),
    /// For the slice, its latest restart. For a cell, another client's restart that cut it short.
    Restart(Restart),
}

/// A restart of the slice.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restart {
    pub by: Owner,
    /// The last cell that had been submitted by then.
    pub after: CellId,
    /// It was with `--keep`.
    #[serde(default)]
    pub keeps: bool,
}

impl Entry {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let text = match self {
            Self::Report { report, .. } => report.events.iter().map(event_size).sum(),
            Self::Submitted(submission) => task_size(&submission.task),
            _ => 0,
        };
        OVERHEAD + text
    }
}

fn event_size(event: &Event) -> usize {
    let text = match event {
        Event::Stream(_, text) => text.len(),
        Event::Display(bundle, _) | Event::Update(bundle, _) | Event::Result(bundle) => {
            bundle.data.text().len() + bundle.metadata.text().len()
        }
        Event::Done(Outcome::Error(failure)) => failure.traceback.iter().map(String::len).sum(),
        _ => 0,
    };
    OVERHEAD + text
}

fn task_size(task: &Task) -> usize {
    match task {
        Task::Code(source) | Task::Script { source, .. } => source.len(),
        Task::Command { argv, env } => argv.iter().chain(env.values()).map(String::len).sum(),
        Task::Call { arguments, .. } => arguments.text().len(),
    }
}
