//! Engines of either kind taking a rank, falling silent and ending.

use std::time::{Duration, Instant};

use tpukernel_base::Rank;
use tpukernel_wire::protocol::{Life, Outcome, SILENCE, Worker};
use tpukernel_wire::zmtp::PeerId;

use super::host::{Assignment, Host, Presence};
use super::registry::{HostEvent, Hosts};
use crate::io::Step;

/// As in ipyparallel: the pings that its engine may miss, and the least time that it gets to answer its first.
const MISSES: u32 = 10;
const JOINING: Duration = Duration::from_secs(30);

/// What the platform knows about a host.
#[derive(Debug, Clone)]
pub struct HostNews {
    pub rank: Rank,
    pub reason: String,
    /// Its engine has ended.
    pub gone: bool,
}

impl Hosts {
    /// Gives a rank to a new engine. Whatever held it before is gone, with its variables.
    pub(super) fn install(&mut self, step: &mut Step, rank: Rank, host: Host) {
        if let Some(old) = self.get(rank) {
            let was_fresh = old.worker.fresh || old.restarting.is_some();
            let why = if let Presence::Gone(how) = &old.presence { Some(how.clone()) } else { old.news.clone() };
            let why = why.unwrap_or_else(|| "its engine was replaced".into());
            self.engine_ended(step, rank, why.clone());
            if !was_fresh {
                self.note_replacement(step, rank, why.clone());
                self.events.push_back(HostEvent::Replaced(rank, why));
            }
        }
        self.by_rank.insert(rank, host);
        self.events.push_back(HostEvent::Joined);
    }

    pub(super) fn detach(&mut self, rank: Rank) -> Option<PeerId> {
        let engine = self.engine_mut(rank)?;
        engine.link.disconnect();
        engine.peer.take().inspect(|peer| _ = self.by_peer.remove(peer))
    }

    pub fn connection_closed(&mut self, step: &mut Step, peer: PeerId) {
        let Some(&rank) = self.by_peer.get(&peer) else { return };
        self.detach(rank);
        if let Some(host) = self.by_rank.get_mut(&rank) {
            log::warn!("rank {rank} is lost");
            host.presence = Presence::Lost { since: step.now };
            if let Some(how) = host.news.clone().filter(|_| host.said_gone.is_some()) {
                self.engine_ended(step, rank, how);
            }
        }
        self.check_process(step, rank);
        self.events.push_back(HostEvent::Changed(rank));
    }

    pub fn engine_ended(&mut self, step: &mut Step, rank: Rank, how: String) {
        if let Some(peer) = self.detach(rank) {
            step.io.close(peer);
        }
        let Some(host) = self.by_rank.get_mut(&rank) else { return };
        if !host.is_gone() {
            log::warn!("rank {rank} is gone: {how}");
        }
        host.presence = Presence::Gone(how.clone());
        if let Some(engine) = &mut host.engine {
            engine.reset_link();
        }
        if let Some(Assignment { cell, .. }) = host.assignment.take() {
            self.events.push_back(HostEvent::PartEnded { rank, cell, outcome: Outcome::Died(format!("died: {how}")) });
        }
        self.events.push_back(HostEvent::Gone { rank, uuid: host.worker.uuid.clone(), how });
        let keeps_its_place = host.ranked || self.count.is_some();
        self.log_host(step, rank);
        if !keeps_its_place {
            self.by_rank.remove(&rank);
        }
    }

    pub fn take_news(&mut self, step: &mut Step, HostNews { rank, reason, gone }: HostNews) {
        let Some(host) = self.by_rank.get_mut(&rank) else { return };
        if gone && host.presence == Presence::Here && self.replaced.contains_key(&rank) {
            // The new engine was quicker than the news about the old one.
            self.note_replacement(step, rank, reason);
        } else if host.presence != Presence::Here && (gone || host.is_gone()) {
            self.engine_ended(step, rank, reason);
        } else {
            (host.news, host.said_gone) = (Some(reason), gone.then_some(step.now));
        }
    }

    /// A closed connection looks the same for a cut and a killed engine, unless we can see the process.
    pub fn check_process(&mut self, step: &mut Step, rank: Rank) {
        let engine = self.get(rank).filter(|host| !host.is_gone()).and_then(|host| host.engine.as_ref());
        let seen = engine.and_then(|engine| engine.process.as_ref().zip(engine.pid_namespace.as_ref()));
        if seen.is_some_and(|(process, namespace)| step.io.has_ended(process, namespace)) {
            self.engine_ended(step, rank, "its engine was killed".into());
        }
    }

    /// The controller itself was stopped for this long, which says nothing of the hosts.
    pub fn forgive(&mut self, pause: Duration, now: Instant) {
        for host in self.by_rank.values_mut() {
            host.heard = now.min(host.heard + pause);
            if let Presence::Lost { since } = &mut host.presence {
                *since = now.min(*since + pause);
            }
        }
    }

    /// Gives up the connections that have fallen silent, and looks after the hosts that are lost.
    pub fn tick(&mut self, step: &mut Step) {
        let now = step.now;
        let is_silent = |host: &Host| host.is_ours() && host.presence == Presence::Here && now > host.heard + SILENCE;
        let doubtful = self.iter().filter(|(_, host)| is_silent(host) || host.lost_for(now).is_some());
        for rank in doubtful.map(|(rank, _)| rank).collect::<Vec<_>>() {
            match self.engine_mut(rank).and_then(|engine| engine.peer) {
                Some(peer) => {
                    step.io.close(peer);
                    self.connection_closed(step, peer);
                }
                None => self.check_process(step, rank),
            }
            self.events.push_back(HostEvent::Changed(rank));
        }
    }

    /// Takes in one of ipyparallel's engines that `admit` has given this rank.
    pub fn join_ipyparallel_engine(&mut self, step: &mut Step, rank: Rank, ranked: bool, uuid: String) {
        let worker = Worker { incarnation: 0, uuid, pid: None, life: Life::Starting, fresh: true, python: None };
        self.install(step, rank, Host::new(worker, ranked, step.now));
    }

    /// One of ipyparallel's engines has answered a ping.
    pub fn note_pong(&mut self, rank: Rank, now: Instant) {
        if let Some(host) = self.by_rank.get_mut(&rank).filter(|host| !host.is_gone()) {
            (host.heard, host.presence) = (now, Presence::Here);
        }
    }

    /// All the sockets of one of ipyparallel's engines have connected.
    pub fn note_ready(&mut self, rank: Rank) {
        if let Some(host) = self.by_rank.get_mut(&rank) {
            host.worker.life = Life::Ready;
            log::info!("rank {rank} joined with ipyparallel's engine");
            self.events.push_back(HostEvent::Changed(rank));
        }
    }

    /// Judges ipyparallel's engines by their answers to pings that come every `period`.
    pub fn count_missed_pings(&mut self, step: &mut Step, period: Duration) {
        let (now, mut dead) = (step.now, Vec::new());
        for (rank, host) in self.by_rank.iter_mut().filter(|(_, host)| !host.is_ours()) {
            let allowed = if host.is_starting() { JOINING.max(period * MISSES) } else { period * MISSES };
            match host.presence {
                Presence::Gone(_) => {}
                _ if now > host.heard + allowed => dead.push(*rank),
                Presence::Here if now > host.heard + SILENCE.max(2 * period) && !host.is_starting() => {
                    host.presence = Presence::Lost { since: now };
                }
                _ => {}
            }
        }
        for rank in dead {
            self.engine_ended(step, rank, "its engine stopped answering heartbeats".into());
        }
    }
}
