//! Finding the slice that a command means, and reaching its controller.

use std::sync::Arc;
use std::time::Duration;

use tpukernel_base::{Error, ErrorKind, Ranks, Result};
use tpukernel_client::{Client, unexpected};
use tpukernel_protocol::{CellSummary, Reply, Request, Status};
use tpukernel_slice::backend::Found;
use tpukernel_slice::record::several;
use tpukernel_slice::{Backend, Home, Progress, Record};

use crate::forward;

/// The slices that this machine has records of, and those that its backends can find.
pub struct Slices {
    pub home: Home,
    backends: Vec<Arc<dyn Backend>>,
}

#[derive(Clone)]
pub struct Slice {
    pub record: Record,
    pub backend: Arc<dyn Backend>,
}

impl Slices {
    pub fn new(home: Home, backends: Vec<Arc<dyn Backend>>) -> Self {
        Self { home, backends }
    }

    pub(crate) fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.backends
    }

    pub fn open(&self, record: Record) -> Result<Slice> {
        match self.backends.iter().find(|backend| backend.name() == record.backend) {
            Some(backend) => Ok(Slice { record, backend: backend.clone() }),
            None => {
                let message = format!("the slice `{}` has the unknown backend `{}`", record.name, record.backend);
                Err(Error::of(ErrorKind::Incompatible, message).hint("upgrade tpukernel"))
            }
        }
    }

    /// The flags say where to look, such as in which cluster.
    pub fn has_named_place(&self) -> bool {
        self.backends.iter().any(|backend| backend.has_named_place())
    }

    /// The slices that the backends find, whether this machine has records of them or not.
    pub async fn search(&self) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        for backend in &self.backends {
            found.extend(backend.find(&self.home).await?);
        }
        Ok(found)
    }

    /// The slice called `name`, or the only one: among the records, and failing that wherever the backends look.
    pub async fn find(&self, name: Option<&str>) -> Result<Slice> {
        let is_meant = |each: &String| name.is_none_or(|name| each == name);
        if !self.has_named_place() && self.home.names()?.iter().any(is_meant) {
            return self.open(self.home.find(name)?);
        }
        let mut found = match self.search().await {
            Ok(found) => found,
            Err(error) if self.has_named_place() => return Err(error),
            Err(Error { kind, message: cause, .. }) => {
                let record = self.home.find(name).map_err(|error| Error {
                    kind,
                    message: format!("{} here, and {cause}", error.message),
                    ..error
                });
                return self.open(record?);
            }
        };
        found.retain(|found| is_meant(&found.name));
        if found.len() > 1 {
            return Err(several(&Vec::from_iter(found.into_iter().map(|found| found.name))));
        }
        let found = match found.pop() {
            Some(found) => self.open(found.record?)?,
            None if self.has_named_place() => {
                let absent = Error::of(ErrorKind::NotFound, "no such slice is running in that namespace");
                return Err(absent.hint("see `tpukernel list`"));
            }
            None => return self.open(self.home.find(name)?),
        };
        match self.home.load(&found.record.name)? {
            None => Ok(found),
            Some(record) if found.is_described_by(&record)? => self.open(record),
            Some(record) => Err(Error::new(format!("this machine knows another slice named `{}`", record.name))
                .hint("set TPUKERNEL_HOME to another folder to use both")),
        }
    }
}

impl Slice {
    pub fn is_described_by(&self, other: &Record) -> Result<bool> {
        let own = &self.record;
        Ok(own.name == other.name && own.backend == other.backend && self.backend.is_same_place(own, other)?)
    }

    /// Asks the controller, over the way that is open now, if any.
    pub async fn status(&self, patience: Duration) -> Result<Status> {
        status_of(&self.record, patience).await
    }

    /// Those that are running or queued, oldest first.
    pub(crate) async fn unfinished_cells(&self, patience: Duration) -> Result<Vec<CellSummary>> {
        match ask(&self.record, Request::Cells {}, patience).await? {
            Reply::Cells(cells) => Ok(cells.into_iter().filter(|cell| cell.verdict.is_none()).collect()),
            _ => Err(unexpected()),
        }
    }

    /// A controller that answers needs no lock, so commands work while another one waits for hosts.
    pub async fn connect(&mut self, progress: &dyn Progress) -> Result<Client> {
        if self.backend.is_local() || self.record.is_running(forward::ROLE) {
            match Client::connect(&self.record.connection_file()).await {
                Err(error) if error.kind != ErrorKind::Incompatible => {}
                answered => return answered,
            }
        }
        let was_saved = self.record.is_saved();
        let lock = self.record.lock(progress).await?;
        match self.record.home().load(&self.record.name)? {
            Some(newer) => self.record = newer,
            None if was_saved => {
                let message = format!("the slice `{}` has just been stopped", self.record.name);
                return Err(Error::of(ErrorKind::NotFound, message));
            }
            None => {}
        }
        self.backend.reach(&mut self.record).await?;
        drop(lock);
        match Client::connect(&self.record.connection_file()).await {
            Err(error) if error.kind != ErrorKind::Incompatible => {
                let diagnosis = self.backend.diagnose(&self.record, &Ranks::default()).await;
                Err(diagnosis.map_or(error, |diagnosis| diagnosis.error))
            }
            answered => answered,
        }
    }
}

pub(crate) async fn status_of(record: &Record, patience: Duration) -> Result<Status> {
    match ask(record, Request::Status {}, patience).await? {
        Reply::Status(status) => Ok(*status),
        _ => Err(unexpected()),
    }
}

async fn ask(record: &Record, request: Request, patience: Duration) -> Result<Reply> {
    let ask = async { Client::connect(&record.connection_file()).await?.ask(request).await };
    let silent =
        |_| Error::of(ErrorKind::Unreachable, format!("the controller gave no answer in {} s", patience.as_secs()));
    tokio::time::timeout(patience, ask).await.map_err(silent)?
}
