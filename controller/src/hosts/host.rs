//! One host, and whether it can take a cell. Only `Hosts` changes one.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tpukernel_base::process::Process;
use tpukernel_base::text::duration;
use tpukernel_wire::link::{Link, Parts};
use tpukernel_wire::protocol::{CellId, HEARTBEAT, HostState, Life, Vitals, Worker};
use tpukernel_wire::zmtp::PeerId;

use crate::journal::Mark;

/// A cut that is mended within this time is not worth a word.
const BRIEF_CUT: Duration = Duration::from_millis(300);
/// A cell waits this long for a host whose link was cut, before it is refused.
const RECONNECT_GRACE: Duration = Duration::from_secs(3);
/// And this long for a Python that is starting.
pub const START_GRACE: Duration = Duration::from_secs(120);
/// After this long without a host, nobody waits for it any more. It keeps its rank, and may still return.
pub const GIVE_UP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// It may return.
    Lost {
        since: Instant,
    },
    /// Its engine has ended. Says how.
    Gone(String),
}

/// What only one of our own engines has.
#[derive(Debug, Default)]
pub(super) struct Engine {
    /// Names its process.
    pub name: String,
    pub process: Option<Process>,
    pub pid_namespace: Option<String>,
    pub peer: Option<PeerId>,
    pub link: Link,
    /// `None` until this controller has welcomed the engine.
    pub link_id: Option<u64>,
    pub parts: Parts,
    pub relay: Option<SocketAddr>,
    /// The numbers of its items whose entries the log has yet to write, oldest first.
    pub unlogged: VecDeque<(Mark, u64)>,
}

impl Engine {
    pub fn limit_acknowledgements(&mut self) {
        self.link.acknowledge_at_most(self.unlogged.front().map(|(_, number)| number.saturating_sub(1)));
    }

    /// Drops all that waits to be sent. What was received stays known, in case the engine returns after all.
    pub fn reset_link(&mut self) {
        let received = self.link.received();
        (self.link, self.link_id, self.parts) = Default::default();
        self.link.set_received(received);
        self.limit_acknowledgements();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Assignment {
    pub cell: CellId,
    pub since: Instant,
    /// The cell has ended without this host.
    pub abandoned: bool,
}

#[derive(Debug)]
pub struct Host {
    pub(super) hostname: Option<String>,
    /// It asked for its rank, so its place stays when it goes.
    pub(super) ranked: bool,
    /// `None` for ipyparallel's engine.
    pub(super) engine: Option<Box<Engine>>,
    pub(super) presence: Presence,
    pub(super) heard: Instant,
    pub(super) worker: Worker,
    pub(super) worker_since: Instant,
    /// A restart was ordered while the worker had this incarnation.
    pub(super) restarting: Option<u32>,
    pub(super) vitals: Vitals,
    pub(super) assignment: Option<Assignment>,
    /// What the platform says is happening to it.
    pub(super) news: Option<String>,
    /// When the platform said that its engine had ended, though it was still connected.
    pub(super) said_gone: Option<Instant>,
    /// The last cell that its engine had been sent when it first joined this controller.
    pub(super) last_cell: CellId,
}

/// Whether a host can take a cell.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fitness {
    Ready,
    Busy(CellId),
    /// It should be ready soon.
    Wait,
    Unfit(Unfit),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Unfit {
    Missing,
    Lost(Option<String>),
    Leaving(String),
    Gone(String),
    Dead(String),
    Stuck(CellId),
    NotStarting,
}

impl Unfit {
    /// What is wrong, to follow the ranks' name.
    pub fn reason(&self) -> String {
        match self {
            Self::Missing => "has not joined".into(),
            Self::Lost(None) => "lost: no heartbeat, so it is frozen or cut off".into(),
            Self::Lost(Some(news)) => format!("lost: {news}"),
            Self::Leaving(why) => format!("shutting down: {why}"),
            Self::Gone(how) => format!("dead: {how}"),
            Self::Dead(how) => format!("dead: Python {how}"),
            Self::Stuck(cell) => format!("stuck in cell {cell}, which was abandoned"),
            Self::NotStarting => "Python is taking too long to start".into(),
        }
    }

    pub fn way_out(&self) -> &'static str {
        match self {
            Self::Dead(_) => "`%pxrestart` or `tpukernel restart` starts a fresh Python on every host.",
            Self::Stuck(_) => {
                "`%pxstack` shows where. `%pxrestart` or `tpukernel restart` starts a fresh Python on every host, and \
                 with `--keep` the variables stay."
            }
            Self::Lost(_) => {
                "A host that returns keeps its variables. `tpukernel status` shows when it has. If its engine has \
                 ended, `tpukernel up` starts another."
            }
            Self::Missing | Self::Leaving(_) | Self::Gone(_) | Self::NotStarting => {
                "`tpukernel logs --engine RANK` may say why, and `tpukernel up` starts what is not running."
            }
        }
    }
}

impl Host {
    pub(super) fn new(worker: Worker, ranked: bool, now: Instant) -> Self {
        Self {
            hostname: None,
            ranked,
            engine: None,
            presence: Presence::Here,
            heard: now,
            worker,
            worker_since: now,
            restarting: None,
            vitals: Vitals::default(),
            assignment: None,
            news: None,
            said_gone: None,
            last_cell: 0,
        }
    }

    pub fn hostname(&self) -> Option<&str> {
        self.hostname.as_deref()
    }

    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    pub fn vitals(&self) -> &Vitals {
        &self.vitals
    }

    pub fn assignment(&self) -> Option<Assignment> {
        self.assignment
    }

    /// Whether it runs our engine, and not ipyparallel's.
    pub fn is_ours(&self) -> bool {
        self.engine.is_some()
    }

    /// Whether our engine has joined this run of the controller.
    pub fn was_welcomed(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine.link_id.is_some())
    }

    pub fn engine_pid(&self) -> Option<u32> {
        Some(self.engine.as_ref().filter(|_| !self.is_gone())?.process.as_ref()?.pid)
    }

    /// Where other engines can fetch bulk from it.
    pub fn relay(&self) -> Option<SocketAddr> {
        self.engine.as_ref()?.relay
    }

    /// The bytes on its link that it has not acknowledged.
    pub fn spooled(&self) -> usize {
        self.engine.as_ref().map_or(0, |engine| engine.link.spooled())
    }

    /// Whether an earlier controller may have sent it this cell.
    pub fn may_have_got(&self, cell: CellId) -> bool {
        self.last_cell >= cell
    }

    pub fn is_restarting(&self) -> bool {
        self.restarting.is_some()
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Gone(_))
    }

    /// Whether users are told that it is lost.
    pub fn seems_lost(&self, now: Instant) -> bool {
        self.vitals.frozen || self.lost_for(now) > Some(BRIEF_CUT)
    }

    /// Why a cell stops waiting for it, if the time has come.
    pub fn given_up(&self, now: Instant) -> Option<String> {
        let lost_for = self.lost_for(now)?;
        if self.restarting.is_some() {
            return Some("was lost when the slice was restarted".into());
        } else if lost_for < GIVE_UP {
            return None;
        }
        let news = self.news.as_ref().map(|news| format!(" ({news})")).unwrap_or_default();
        Some(format!("was lost for {}{news}; it may still be running the cell", duration(GIVE_UP)))
    }

    pub fn is_starting(&self) -> bool {
        self.restarting.is_some() || self.worker.life == Life::Starting
    }

    pub fn is_distributed(&self) -> bool {
        self.vitals.jax.as_ref().is_some_and(|jax| jax.distributed)
    }

    pub fn lost_for(&self, now: Instant) -> Option<Duration> {
        if let Presence::Lost { since } = self.presence { Some(now.saturating_duration_since(since)) } else { None }
    }

    /// Why it can't take a cell at this moment, however briefly.
    pub fn unfit(&self) -> Option<Unfit> {
        match (&self.presence, &self.worker.life, self.assignment) {
            (Presence::Gone(how), ..) => Some(Unfit::Gone(how.clone())),
            (Presence::Lost { .. }, ..) => Some(Unfit::Lost(self.news.clone())),
            _ if self.vitals.leaving.is_some() => self.news.clone().or(self.vitals.leaving.clone()).map(Unfit::Leaving),
            _ if self.is_starting() => None,
            _ if self.vitals.frozen => Some(Unfit::Lost(Some("its Python is frozen by a stop signal".into()))),
            (_, Life::Dead(how), _) => Some(Unfit::Dead(how.clone())),
            (.., Some(Assignment { cell, abandoned: true, .. })) => Some(Unfit::Stuck(cell)),
            _ => None,
        }
    }

    pub fn fitness(&self, now: Instant) -> Fitness {
        match (self.unfit(), self.assignment) {
            _ if self.lost_for(now).is_some() && now < self.heard + HEARTBEAT + RECONNECT_GRACE => Fitness::Wait,
            (Some(unfit), _) => Fitness::Unfit(unfit),
            _ if self.is_starting() && now < self.worker_since + START_GRACE => Fitness::Wait,
            _ if self.is_starting() => Fitness::Unfit(Unfit::NotStarting),
            (_, Some(assignment)) => Fitness::Busy(assignment.cell),
            (_, None) => Fitness::Ready,
        }
    }

    /// A host that holds a preemption notice back can still take an autosave.
    pub fn fitness_to_save(&self, now: Instant) -> Fitness {
        match (self.fitness(now), self.assignment) {
            (Fitness::Unfit(Unfit::Leaving(_)), None) if self.vitals.awaits_save => Fitness::Ready,
            (Fitness::Unfit(Unfit::Leaving(_)), Some(Assignment { cell, abandoned: false, .. }))
                if self.vitals.awaits_save =>
            {
                Fitness::Busy(cell)
            }
            (fitness, _) => fitness,
        }
    }

    pub fn state(&self) -> HostState {
        match self.unfit() {
            Some(Unfit::Lost(_) | Unfit::Leaving(_)) => HostState::Lost,
            Some(Unfit::Gone(_) | Unfit::Dead(_)) => HostState::Dead,
            _ if self.is_starting() => HostState::Starting,
            _ if self.assignment.is_some() || self.vitals.other_work => HostState::Busy,
            _ => HostState::Idle,
        }
    }
}
