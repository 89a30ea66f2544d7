//! The world as the controller's parts see it. Nothing here waits.

use std::time::Instant;

use tpukernel_base::process::Process;
use tpukernel_base::random_hex;
use tpukernel_wire::Frames;
use tpukernel_wire::zmtp::PeerId;

use crate::journal::{Job, Journal};

/// What the controller leaves to others, since it may take long.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Errand {
    /// Write this, the text of `care.json`. Later errands but `Notify` wait for it.
    Store(String),
    /// An `Input::Posted` may follow.
    Notify { url: String, event: &'static str, text: String },
    /// Scale these StatefulSets to zero. An `Input::Released` will follow.
    ScaleDown(Vec<String>),
}

pub trait Io {
    fn send(&mut self, peer: PeerId, frames: Frames);
    /// No `Closed` input need follow.
    fn close(&mut self, peer: PeerId);
    /// The bytes that wait to be sent to a peer.
    fn backlog(&self, peer: PeerId) -> usize;
    /// An `Input::Log` will follow.
    fn start_log_job(&mut self, job: Job);
    /// An `Input::InitFile` will follow.
    fn start_reading_init_file(&mut self);
    fn start_errand(&mut self, errand: Errand);
    /// Whether a process is known to have ended. Only one in our own namespace can be.
    fn has_ended(&self, process: &Process, pid_namespace: &str) -> bool;
    /// Seconds since 1970, for ages that must outlast this process.
    fn unix_time(&self) -> u64;
}

/// The time, the world and the log, for the length of one step.
pub(crate) struct Step<'a> {
    pub now: Instant,
    pub io: &'a mut dyn Io,
    pub journal: &'a mut Journal,
}

/// A number that a peer can't guess, and that JSON carries exactly in every language.
pub(crate) fn ticket() -> u64 {
    u64::from_str_radix(&random_hex(6), 16).unwrap_or_default()
}
