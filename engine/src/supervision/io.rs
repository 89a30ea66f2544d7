//! What the supervisor is told, and what it asks for.

use bytes::Bytes;
use nix::sys::signal::Signal;
use tpukernel_wire::Frames;
use tpukernel_wire::protocol::{CellId, Comm, Down, Event, Json, Outcome, Up};

use super::job::Job;
use super::preemption::Member;
use crate::buffers::Buffers;
use crate::worker::messages::Output;

/// Why an engine leaves.
#[derive(Debug)]
pub enum Stop {
    /// A client or the controller asked for it.
    Shutdown,
    Sigint,
    /// With the worker and all the processes that it started.
    Sigterm(Vec<Member>),
}

#[derive(Debug)]
pub enum Input {
    /// A controller has accepted this host.
    Welcomed,
    Order(Down, Buffers),
    /// In place of `Buffers::Coming`.
    Arrived(CellId, Buffers),
    Submit(Job),
    /// Ahead of the jobs that wait, though after the start-up code.
    SubmitNext(Job),
    /// For whatever runs now.
    Signal(Signal),
    Stop(Stop),
    /// Answers [`Action::EndPredecessor`], with why not if it failed.
    PredecessorEnded(Result<(), String>),
    /// Answers [`Action::StartWorker`], with the process's id or why there is none.
    WorkerStarted(Result<u32, String>),
    Worker(Output),
    /// Says how: "exited with code 3".
    WorkerExited(String),
    /// Answers [`Action::EndLeftovers`], with where the worker was if it crashed. All its output has come.
    LeftoversEnded {
        stack: String,
    },
    /// One of [`Action::Watch`] has ended.
    ProcessEnded(u32),
    /// The supervisor's deadline may have passed.
    Tick,
}

#[derive(Debug)]
pub enum Action {
    Report(Up, Frames),
    /// News of the request of ipyparallel's client that has this job number.
    Ipyparallel(u64, Progress),
    /// End what a killed engine of this rank left running.
    EndPredecessor,
    StartWorker {
        uuid: String,
    },
    Run(Job),
    /// Send this JSON to the worker's guard.
    TellGuard(Bytes),
    /// Give a line to the cell's `input()`.
    Answer(CellId, String),
    /// For a cell that runs inside another.
    HandOver(CellId, Buffers),
    /// Signal the worker and its process group, as a terminal would.
    SignalGroup(Signal),
    /// Send SIGTERM to this one process.
    Terminate(u32),
    Watch(Vec<u32>),
    /// End all that the worker, which has exited, left running.
    EndLeftovers,
    /// A child may have run out of memory by now, which must not be held against the worker later.
    CountMemoryKills,
}

#[derive(Debug)]
pub enum Progress {
    Began,
    Output(Vec<Event>),
    Comm(Comm, Frames),
    Publish { msg_type: String, content: Json, buffers: Frames },
    Ended(Outcome, Frames),
}
