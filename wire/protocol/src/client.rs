//! Between our clients and our controller, on the registration port.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tpukernel_base::{Error, Rank, Ranks, random_hex};

use super::{
    Bundle, CareSettings, CareStatus, CellId, Chip, Comm, Event, Failure, Guard, Jax, Json, Query, Stamp, Stream, Task,
};

pub const REQUEST: &str = "tpukernel_request";
pub const REPLY: &str = "tpukernel_reply";

/// The metadata of requests and replies.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Envelope {
    /// Chosen by the client. Every reply repeats its request's.
    pub call: u64,
    /// Only `Hello` and its answer have none.
    #[serde(default)]
    pub stamp: Option<Stamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The first request on a connection. `client` names the client across its connections.
    Hello {
        version: u32,
        client: String,
        /// How colleagues are told of this client: `ada@laptop`. It is not proof of anything.
        #[serde(default)]
        user: String,
    },
    Ping {},
    Status {},
    /// The status as a table and a grid.
    Grid {},
    /// Answered by `Accepted`, then as `Follow` is.
    Run(Run),
    /// Shows a cell from `cursor` on, then `Ended`, then any output that comes late. With no cell: the one that is
    /// running, else the last.
    Follow {
        cell: Option<CellId>,
        view: View,
        #[serde(default)]
        cursor: Cursor,
    },
    /// Interrupts a cell. With no cell: all that are running or queued.
    Interrupt {
        cell: Option<CellId>,
        signal: Option<String>,
    },
    Input {
        cell: CellId,
        text: String,
    },
    /// Without `yes`, it is refused as `needs_consent` while another client's cell runs well.
    Restart {
        #[serde(default)]
        yes: bool,
        /// From `Kept`. It is refused if a later cell has come, whose changes were not kept.
        #[serde(default)]
        kept_after: Option<CellId>,
    },
    /// Has every host write its variables where its next Python finds them, even one that is stuck.
    Keep {
        /// Replace variables that an earlier Python kept, and that were never restored in full.
        #[serde(default)]
        yes: bool,
    },
    /// Answered with all the settings. A controller that has none starts from `remembered`: it has lost its folder.
    Care {
        change: CareSettings,
        remembered: Option<CareSettings>,
    },
    /// Answers `Wanted`, with one buffer. With none, the client no longer has the bytes. It gets no reply.
    Piece {
        cell: CellId,
        offset: u64,
    },
    /// Takes a cell back if it has not begun, and does nothing otherwise.
    Withdraw {
        cell: CellId,
    },
    /// Stops the warning that collectives may be out of step.
    Dismiss {},
    Stack {
        targets: Option<String>,
    },
    /// The most recent cells.
    Cells {},
    /// One page of a cell's log. With no cell: the last.
    Log {
        cell: Option<CellId>,
        targets: Option<String>,
        position: Option<Position>,
        text: bool,
    },
    /// Asks the lowest idle host. The answer is empty if all are busy.
    Query {
        targets: Option<String>,
        query: Query,
    },
    /// Asks every target's worker, which answers from a thread of its own, whatever its cell does.
    Peek {
        targets: Option<String>,
        query: Query,
        patience_seconds: u32,
    },
    /// To a widget, on every host that has it.
    Comm(Comm),
}

/// Who sent a request, as their `Hello` named them. Both are empty for the cell of `up --init`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub client: String,
    pub user: String,
}

impl Owner {
    /// What colleagues are told.
    pub fn name(&self) -> &str {
        if self.user.is_empty() { "another client" } else { &self.user }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Chosen by the client. Sending it again follows the cell instead of running it twice.
    pub id: String,
    /// From the greeting of the connection that this was first sent on. By it the controller can tell whether it
    /// would remember having run the cell.
    pub epoch: String,
    pub task: Task,
    #[serde(default)]
    pub targets: Option<String>,
    pub view: View,
    /// Interrupt the other hosts as soon as one fails.
    #[serde(default)]
    pub stop_on_failure: bool,
    /// The client can ask its user for input.
    #[serde(default)]
    pub input: bool,
    /// A notebook shows it, so libraries on the hosts are to behave as in one.
    #[serde(default)]
    pub in_notebook: bool,
    /// Run it at the next boundary of the cell that has its hosts, ahead of the queue.
    #[serde(default)]
    pub now: bool,
    /// With none, the hosts' own default holds.
    #[serde(default)]
    pub guard: Option<Guard>,
    /// The sizes of a call's buffers, if they don't come with this request but as they are `Wanted`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub streamed: Option<Vec<u64>>,
    /// The variables that hosts record at each pass of a loop, for a chart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plot: Vec<String>,
}

impl Run {
    /// A new cell. The client fills in the epoch.
    pub fn new(task: Task, targets: Option<String>, view: View) -> Self {
        Self {
            id: random_hex(16),
            epoch: String::new(),
            task,
            targets,
            view,
            stop_on_failure: false,
            input: false,
            in_notebook: false,
            now: false,
            guard: None,
            streamed: None,
            plot: Vec::new(),
        }
    }
}

/// How a client wants to see a cell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    /// Jupyter outputs.
    Notebook(NotebookView),
    /// Every host's events, for a client that appends to a pipe.
    Events,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NotebookView {
    /// Show output while the cell runs.
    pub stream: bool,
    pub layout: Layout,
    /// Fold only what is equal byte for byte.
    pub exact: bool,
    /// The user can run nothing else there until the cell ends.
    pub blocks_kernel: bool,
    /// How long stragglers may take before they are named. `None` never names them.
    pub progress_after_ms: Option<u64>,
}

impl Default for NotebookView {
    fn default() -> Self {
        Self { stream: true, layout: Layout::Order, exact: false, blocks_kernel: false, progress_after_ms: Some(2000) }
    }
}

/// ipyparallel's `--group-outputs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// As it was written.
    Order,
    /// One host's output after another's.
    Engine,
    /// stdout, then stderr, then displays, then results.
    Type,
}

/// How much of a cell a client has shown. It hands the last one back to go on after a cut.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    /// Makes this showing's display ids its own. In the events view, it names the run of the controller.
    pub name: String,
    /// The `id` of the cell's `Run`, if the client knows it. A controller whose log lost the cell can then never show
    /// another of the same number.
    pub request: String,
    pub notices: usize,
    /// The lines and displays that went out as ordinary messages. In the events view, the reports that there are.
    pub settled: usize,
    /// The displays that are updated in place.
    pub slots: usize,
    pub ended: bool,
}

/// A place in a cell's log. Clients only hand it back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub segment: u64,
    pub offset: u64,
    /// The cell's reports before it, by which the next page can tell that some are missing.
    #[serde(default)]
    pub reports: u64,
}

/// A Jupyter output, ready to publish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    Stream { name: Stream, text: String },
    DisplayData { bundle: Bundle, display_id: Option<String> },
    UpdateDisplayData { bundle: Bundle, display_id: String },
    ExecuteResult { bundle: Bundle },
    ClearOutput {},
}

/// What one host did in a cell, as the log keeps it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Counts the cell's reports from 0, so that a client can tell what it missed.
    pub index: u64,
    pub rank: Rank,
    pub events: Vec<Event>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It finished on every target.
    Ok,
    Error,
    Interrupted,
    /// It ran nowhere.
    Refused,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub cell: CellId,
    pub verdict: Verdict,
    /// The one error that stands for every host's, unless the verdict is ok.
    pub error: Option<Failure>,
    /// The ranks on which it did not finish well.
    pub failed: Ranks,
    pub reports: u64,
    /// A call's distinct values. Their buffers come with the reply, in this order.
    pub values: Vec<Value>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Value {
    pub ranks: Ranks,
    pub value: Json,
    pub buffers: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Idle,
    Busy,
    Starting,
    Dead,
    Lost,
}

impl HostState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Busy => "busy",
            Self::Starting => "starting",
            Self::Dead => "dead",
            Self::Lost => "lost",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostStatus {
    pub rank: Rank,
    pub hostname: Option<String>,
    pub state: HostState,
    pub engine_pid: Option<u32>,
    pub worker_pid: Option<u32>,
    /// Why it is dead, lost or stuck.
    pub reason: Option<String>,
    pub cell: Option<CellId>,
    pub seconds_in_cell: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub python: Option<String>,
    /// Where other hosts fetch pushes from it.
    #[serde(default)]
    pub relay: Option<std::net::SocketAddr>,
    pub jax: Option<Jax>,
    /// Since its Python started, if they are watched.
    #[serde(default)]
    pub launches: Option<u64>,
    #[serde(default)]
    pub launches_per_second: Option<f64>,
    /// As in [`crate::Vitals`].
    #[serde(default)]
    pub switched_off: Vec<String>,
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
    #[serde(default)]
    pub chips: Vec<Chip>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub name: Option<String>,
    pub controller_pid: u32,
    pub hosts: Vec<HostStatus>,
    pub warnings: Vec<String>,
    /// `None` where that can't be told.
    #[serde(default)]
    pub in_step: Option<bool>,
    /// The last run of `up --init`'s file.
    pub init: Option<CellSummary>,
    /// The cell log's disk does not answer.
    #[serde(default)]
    pub log_has_stalled: bool,
    /// `None` while something runs.
    #[serde(default)]
    pub idle_seconds: Option<u64>,
    #[serde(default)]
    pub care: CareStatus,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CellSummary {
    pub cell: CellId,
    pub title: String,
    pub targets: Ranks,
    pub owner: Owner,
    /// `None` while it is queued or running.
    pub verdict: Option<Verdict>,
    /// In seconds since 1970.
    #[serde(default)]
    pub started: Option<u64>,
    /// How long it ran, or has run so far.
    #[serde(default)]
    pub milliseconds: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Hello {
        version: u32,
        ticket: u64,
        epoch: String,
    },
    /// A request that has nothing to tell has been carried out.
    Done {},
    /// The next reply is this large, so the connection may seem silent for a while. It answers no call.
    Coming {
        bytes: u64,
    },
    /// The final answer to any request that could not be carried out.
    Refused(Error),
    Status(Box<Status>),
    Cells(Vec<CellSummary>),
    /// Something for the user to read.
    Shown {
        text: String,
        html: Option<String>,
    },
    Accepted {
        cell: CellId,
        targets: Ranks,
        owner: Owner,
        /// Its hosts record variables for a chart.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_plot: bool,
    },
    Outputs {
        outputs: Vec<Output>,
        cursor: Cursor,
    },
    /// For the events view: reports, new notices, and the line that says who is still awaited.
    Events {
        reports: Vec<Report>,
        notices: Vec<String>,
        progress: Option<String>,
        cursor: Cursor,
    },
    Input {
        cell: CellId,
        prompt: String,
        password: bool,
    },
    Ended(Ending),
    /// Either `reports` or `text`, as asked. The next page starts at `end`.
    Log {
        cell: CellId,
        reports: Vec<Report>,
        text: String,
        end: Position,
        more: bool,
    },
    Answer(Option<Json>),
    /// The distinct answers to `Peek`, and the targets that gave none.
    Peeked {
        values: Vec<Value>,
        silent: Ranks,
        /// Each of these sent a buffer too. They come with the reply, in this order.
        with_buffer: Ranks,
    },
    /// The hosts' distinct answers to `Keep`, and the last cell before it.
    Kept {
        values: Vec<Value>,
        after: CellId,
        /// Those that have no variables to keep, since they died or were replaced.
        absent: Ranks,
    },
    Care(CareSettings),
    /// A stretch of the streamed buffers of this client's `Run`, taken end to end. It answers no call.
    Wanted {
        request: String,
        cell: CellId,
        offset: u64,
        length: u64,
        /// What was wanted of that cell before, and has not been sent, no longer is.
        anew: bool,
    },
    /// From a widget that this client's cell opened. It answers no call.
    Comm(Comm),
}
