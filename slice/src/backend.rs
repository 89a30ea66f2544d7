//! What a backend does: it plans, finds, starts, reaches and stops a slice's processes. It never sees a cell.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use tpukernel_base::{Error, Rank, Ranks, Result};
use tpukernel_protocol::{CareSettings, Release};

use crate::checkup::{Checkup, Subject};
use crate::{Home, Progress, Record, Shape};

/// How long `up` waits. The first pull of Google's image and a new Filestore instance each take minutes.
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// What `up` asks for on every backend.
#[derive(Debug, Clone, Default)]
pub struct UpOptions {
    pub shape: Option<Shape>,
    /// The Python on the hosts, if the user named one.
    pub python: Option<String>,
    pub env: Vec<(String, String)>,
    /// The text of `--init`'s file.
    pub init: Option<String>,
    pub notebook: bool,
    /// Let Colab use the notebook server as its local runtime.
    pub colab: bool,
    /// How long to wait for hosts, if the user said.
    pub timeout: Option<Duration>,
    /// tpukernel's Linux wheel, for hosts that can't run this machine's binary.
    pub runtime: Option<PathBuf>,
    /// A folder of wheels to install from, in place of an index.
    pub wheelhouse: Option<PathBuf>,
    /// What is to change of autosave, the idle timeout and notifications.
    pub care: CareSettings,
}

/// Why some hosts have not joined.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnosis {
    pub error: Error,
    /// Waiting longer won't help.
    pub fatal: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Controller,
    Notebook,
    Engine(Rank),
}

#[derive(Debug, Clone, Default)]
pub struct ExecOutput {
    pub exit_code: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// A slice that a backend found where it runs.
pub struct Found {
    pub name: String,
    /// Its record, not saved, or why this release can't read it.
    pub record: Result<Record>,
}

/// A backend holds its own flags, such as the cluster to look in.
#[async_trait]
pub trait Backend: Send + Sync {
    /// What a record calls it.
    fn name(&self) -> &'static str;

    /// The record's processes are the whole slice: it costs nothing, and is over when they are.
    fn is_local(&self) -> bool {
        false
    }

    /// The record, not saved, of the slice that the flags describe, or nothing after a dry run. It changes nothing.
    /// A slice of that name that exists keeps its owner and its protocol version.
    async fn plan(
        &self,
        home: &Home,
        name: &str,
        options: &UpOptions,
        progress: &dyn Progress,
    ) -> Result<Option<Record>>;

    /// The record to start for an `up` whose flags describe no slice.
    async fn resume(&self, record: Record, _options: &UpOptions, _progress: &dyn Progress) -> Result<Record> {
        Ok(record)
    }

    /// Makes the settings of a slice that an older release started those of a first start with this one. It changes
    /// nothing else. The caller then stops the slice, by its old record, and starts the new one.
    async fn renew(&self, _record: &mut Record, _options: &UpOptions) -> Result<()> {
        Ok(())
    }

    /// How long `up` waits for hosts unless the user says. `None` is for ever.
    fn usual_timeout(&self, _record: &Record) -> Option<Duration> {
        Some(USUAL_TIMEOUT)
    }

    /// The slices that can be found without a record of this machine's. A look that fails is an error.
    async fn find(&self, _home: &Home) -> Result<Vec<Found>> {
        Ok(Vec::new())
    }

    /// It keeps the `--init` file with the slice, and asks in `start` before it replaces someone else's.
    fn asks_before_new_init(&self) -> bool {
        false
    }

    /// `start` replaces a slice whose hosts are not running, whatever its size.
    fn replaces_waiting_slices(&self) -> bool {
        false
    }

    /// The flags say where to look, so only a slice that `find` gives is meant.
    fn has_named_place(&self) -> bool {
        false
    }

    /// Whether two of this backend's records of one name are in the same place, and so mean one slice.
    fn is_same_place(&self, _a: &Record, _b: &Record) -> Result<bool> {
        Ok(true)
    }

    /// Starts whatever is not running, as the record's settings describe. Saves the record before anything exists
    /// that `stop` must find. The caller then calls `reach`, and waits for every host to join the controller.
    async fn start(&self, record: &mut Record, progress: &dyn Progress) -> Result<()>;

    /// Makes the record's connection file and notebook URL work from this machine, and saves the record. Every
    /// command calls it first, so it is quick when they already do.
    async fn reach(&self, record: &mut Record) -> Result<()>;

    /// Returns once the notebook's URL answers, for a backend whose `start` lets cells run before that.
    async fn wait_for_notebook(&self, _record: &Record, _progress: &dyn Progress) -> Result<()> {
        Ok(())
    }

    /// Fails if an idle slice could not give its hosts back, and says what would still be billed. It changes nothing.
    async fn check_release(&self, _record: &Record, _progress: &dyn Progress) -> Result<()> {
        Ok(())
    }

    /// Lets the controller of a slice that has started give its hosts back.
    async fn allow_release(&self, _record: &Record) -> Result<Release> {
        Ok(Release::Nothing)
    }

    /// Forwards ports until the process is ended. `reach` starts it with `forward::open`.
    async fn forward(&self, record: &Record) -> Result<()> {
        Err(Error::new(format!("the {} backend forwards no ports", record.backend)))
    }

    /// Why the controller is unreachable or the `missing` hosts have not joined, if the backend can tell.
    async fn diagnose(&self, record: &Record, missing: &Ranks) -> Option<Diagnosis>;

    /// Checks all that `up` needs, going on after a failure, and changes nothing. The caller asks the controller, and
    /// gathers the processes' logs.
    async fn examine(&self, _home: &Home, _subject: Subject<'_>) -> Checkup {
        Checkup::default()
    }

    /// Runs this program on a host, in its engine's environment, with `arguments`.
    async fn exec(&self, record: &Record, rank: Rank, arguments: &[String]) -> Result<ExecOutput>;

    /// The command, to run on this machine in a terminal, that opens a shell on a host.
    fn shell_command(&self, record: &Record, rank: Rank) -> Result<Vec<String>>;

    /// What one of our processes wrote about itself.
    async fn process_log(&self, record: &Record, part: Part) -> Result<String>;

    /// Removes all that `start` made on other machines. Users' files go only with `delete_files`. The caller then
    /// stops the record's processes and removes the record.
    async fn stop(&self, record: &Record, delete_files: bool, progress: &dyn Progress) -> Result<()>;
}
