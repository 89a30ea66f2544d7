//! Keeps the host linked to its controller, across cuts and across the controller's restarts.

mod ipcontroller;
mod join;
mod own;

use std::time::Duration;

use tpukernel_base::{ErrorKind, Rank, Result};
use tpukernel_wire::protocol::{Registration, RegistrationReply};

use self::ipcontroller::IpController;
use self::join::{Joined, Line};
use self::own::OwnLink;
use crate::config::{Config, Source};
use crate::facts::marks::Marks;
use crate::host::{Host, Place};

/// How often an engine that holds variables asks whether a controller of its own version is back.
const INCOMPATIBLE_PAUSE: Duration = Duration::from_secs(5);

/// Returns when the host has left.
pub async fn keep_connected(config: &Config, host: &mut Host) -> Result<()> {
    let mut links = Links { config, host, rank: config.rank, own: OwnLink::new(), ipcontroller_reply: None };
    let mut ipcontroller = IpController::default();
    while let Some(mut joined) = links.join().await? {
        let rank = joined.reply.id;
        log::info!("joined {}:{} as rank {rank}", joined.file.host, joined.file.registration);
        links.rank = Some(rank);
        let welcome = joined.reply.tpukernel.take();
        let marks = Marks::new(&slice_name(config, &joined), rank);
        let place = Place { marks, rank, hosts: welcome.as_ref().and_then(|welcome| welcome.hosts) };
        links.host.welcome(place, &joined.file.key, welcome.is_none());
        links.ipcontroller_reply = welcome.is_none().then(|| joined.reply.clone());
        match (welcome, joined) {
            (Some(welcome), Joined { line: Line::Encrypted(socket), session, .. }) => {
                links.own.serve(*socket, &session, &welcome, links.host).await;
            }
            (_, joined) => ipcontroller.serve(joined, links.host).await?,
        }
        if links.host.has_left() {
            break;
        }
        log::warn!("lost the controller");
    }
    Ok(())
}

/// What tells this slice from the others on the machine, and stays when its controller is replaced.
fn slice_name(config: &Config, joined: &Joined) -> String {
    match &config.source {
        Source::File(path) => path.canonicalize().as_ref().unwrap_or(path).display().to_string(),
        Source::Json(_) => format!("{}:{}", joined.file.host, joined.file.registration),
    }
}

struct Links<'a> {
    config: &'a Config,
    host: &'a mut Host,
    rank: Option<Rank>,
    own: OwnLink,
    /// If the last controller was ipyparallel's, its welcome, which can't be asked for a second time.
    ipcontroller_reply: Option<RegistrationReply>,
}

impl Links<'_> {
    /// `None` if the host leaves first.
    async fn join(&mut self) -> Result<Option<Joined>> {
        let mut has_told = false;
        loop {
            self.spool();
            let hello = self.own.hello(self.host);
            let registration = Registration { uuid: hello.worker.uuid.clone(), id: self.rank, tpukernel: Some(hello) };
            let earlier = self.ipcontroller_reply.clone();
            match self.work_until(join::join(self.config, &registration, earlier.as_ref())).await.transpose() {
                Err(error) if error.kind == ErrorKind::Incompatible && self.host.supervisor().has_variables() => {
                    if !std::mem::replace(&mut has_told, true) {
                        log::error!("keeping the variables until a controller of this version is back: {error}");
                    }
                }
                joined => return joined,
            }
            if self.work_until(tokio::time::sleep(INCOMPATIBLE_PAUSE)).await.is_none() {
                return Ok(None);
            }
        }
    }

    /// The worker runs on while there is no controller. `None` if the host leaves first.
    async fn work_until<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = std::pin::pin!(future);
        while !self.host.has_left() {
            let has_room = self.ipcontroller_reply.is_none() && self.own.has_room();
            tokio::select! {
                value = &mut future => return Some(value),
                () = self.host.work(has_room) => self.spool(),
            }
        }
        None
    }

    /// Under ipyparallel's controller, replies wait in the host until the connections are back.
    fn spool(&mut self) {
        if self.ipcontroller_reply.is_none() {
            self.own.spool(self.host);
        }
    }
}
