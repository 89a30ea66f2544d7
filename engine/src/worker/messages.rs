//! What the engine and its worker say to each other. `worker/channel.py` is the other end.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{Aside, CellId, Comm, Event, Jax, Json, Keep, Order, Query, StepReport, Stream};

use crate::config::Startup;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToWorker<'a> {
    Cell(&'a Order),
    Input(&'a str),
    /// Those of a cell that runs inside another, or why it has none.
    Buffers(Option<&'a str>),
    Query(&'a Query),
    Comm(&'a Comm),
    /// A request's type, without `_request`, and its content.
    Ipyparallel(&'a str, &'a Json),
    IpyparallelStartup(&'a Startup),
    Exit {},
}

/// What goes to the worker's guard, beside the controller's own orders, while its main thread is in a cell.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToGuard<'a> {
    Run {
        #[serde(flatten)]
        order: &'a Order,
        /// They follow in a [`ToWorker::Buffers`].
        has_buffers: bool,
    },
    Interrupt {
        cell: CellId,
    },
    /// Add the stacks of asyncio's tasks to the dump.
    Tasks {},
    Keep(&'a Keep),
    Aside(&'a Aside),
    Peek {
        question: u64,
        query: &'a Query,
    },
}

/// Each that is given replaces its last value.
#[derive(Debug, Default, Deserialize)]
pub struct Facts {
    pub switched_off: Option<Vec<String>>,
    pub versions: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromWorker {
    /// It can take jobs. Comes with the pipe for stack dumps, and the socket to its guard.
    Ready {
        python: String,
        #[serde(flatten)]
        facts: Facts,
    },
    Facts(Facts),
    Jax(Jax),
    Steps(StepReport),
    /// To [`ToGuard::Keep`], [`ToGuard::Aside`] or [`ToGuard::Peek`].
    Answer {
        question: u64,
        answer: Json,
    },
    /// Descriptors 1 and 2 are now these two new pipes. The old ones stay with the children of this job.
    Pipes {},
    /// A signal will now interrupt the job.
    Started {},
    /// The job waits for the process with this id, which leads a session of its own.
    Command(u32),
    Event(Event),
    Comm(Comm),
    /// An iopub message that only ipyparallel's client has a use for.
    Publish {
        msg_type: String,
        content: Json,
    },
}

/// What was lost when something could not be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// How a job ended.
    Ending,
    /// Any other one message.
    Message,
    /// Nobody can tell: these bytes were never a message.
    Channel,
}

#[derive(Debug)]
pub enum Output {
    /// `job` is `None` for what was written to a descriptor that belongs to whichever job is current.
    Text {
        job: Option<u64>,
        stream: Stream,
        text: String,
    },
    Message {
        job: u64,
        message: FromWorker,
        buffers: Frames,
    },
    Unreadable {
        job: u64,
        fault: Fault,
        cause: String,
    },
}

impl Output {
    pub fn parse(job: u64, json: &[u8], buffers: Frames) -> Self {
        let cause = match serde_json::from_slice(json) {
            Ok(message) => return Self::Message { job, message, buffers },
            // It may quote the whole of a string.
            Err(cause) => format!("{:.300}", cause.to_string()),
        };
        let start: Vec<u8> = json.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(32).collect();
        let fault = match start {
            _ if start.starts_with(br#"{"event":{"done""#) => Fault::Ending,
            _ if start.starts_with(br#"{""#) => Fault::Message,
            _ => Fault::Channel,
        };
        Self::Unreadable { job, fault, cause }
    }
}
