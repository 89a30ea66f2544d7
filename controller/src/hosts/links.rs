//! Our engines joining, and speaking over their links. What they send is acknowledged only once it is in the log.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;
use tpukernel_base::Rank;
use tpukernel_wire::link::Received;
use tpukernel_wire::protocol::{self, CellId, Channel, Comm, Down, Event, Hello, Json, Life, Outcome};
use tpukernel_wire::protocol::{StepReport, Up, Vitals, Welcome, Worker};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Message, WireError, to_json};

use super::host::{Assignment, Engine, Host, Presence};
use super::registry::{Farewell, HostEvent, Hosts, Refusal};
use super::unreadable::{Salvaged, salvage, unknown_outcome};
use crate::io::{Step, ticket};

/// The platform may say that an engine has ended just before its connection closes. One that speaks this much later
/// is its successor.
const NEWS_LEADS_BY: Duration = Duration::from_secs(1);

/// What an engine has sent for another part.
pub enum FromHost {
    /// `seq` is its number on the link.
    Report {
        cell: CellId,
        seq: Option<u64>,
        events: Vec<Event>,
        buffers: Frames,
    },
    Answer {
        question: u64,
        answer: Option<Json>,
        buffers: Frames,
    },
    Comm {
        cell: CellId,
        comm: Comm,
        buffers: Frames,
    },
    Relay(Channel, Message),
    Steps(StepReport),
    Fetched {
        cell: CellId,
        bytes: u64,
        failed: Option<SocketAddr>,
    },
}

/// Refuses a registration from another version of our engine, however little of the rest can be parsed.
pub fn check_engine_version(registration: &Message) -> Result<(), Refusal> {
    #[derive(Deserialize)]
    struct Registration {
        tpukernel: Hello,
    }
    #[derive(Deserialize)]
    struct Hello {
        version: u32,
    }
    // ipyparallel's engine has no such field.
    let Ok(Registration { tpukernel: Hello { version } }) = registration.content() else { return Ok(()) };
    protocol::check_version(version, "this engine", "the controller").map_err(|error| Refusal {
        ename: protocol::INCOMPATIBLE_VERSION,
        evalue: format!("{}; {}", error.message, error.hint.unwrap_or_default()),
    })
}

impl Hosts {
    /// Takes in one of our engines that `admit` has given this rank. `ranked` says that it asked for it.
    pub fn join(&mut self, step: &mut Step, peer: PeerId, rank: Rank, ranked: bool, hello: Hello) -> Option<Welcome> {
        if self.engine_mut(rank).is_none_or(|engine| engine.name != hello.engine) {
            let engine = Some(Engine { name: hello.engine.clone(), ..Engine::default() }.into());
            self.install(step, rank, Host { engine, ..Host::new(hello.worker.clone(), ranked, step.now) });
        }
        log::info!("rank {rank} joined from {}", hello.hostname);
        let host = self.by_rank.get_mut(&rank)?;
        (host.presence, host.heard, host.news, host.said_gone) = (Presence::Here, step.now, None, None);
        host.hostname = Some(hello.hostname.clone());
        let engine = host.engine.as_mut()?;
        (engine.process, engine.pid_namespace) = (hello.process.clone(), hello.pid_namespace.clone());
        if let Some(old) = engine.peer.replace(peer).filter(|old| *old != peer) {
            self.by_peer.remove(&old);
            step.io.close(old);
        }
        self.by_peer.insert(peer, rank);
        let is_new_link = engine.link_id.is_none();
        let (link, ticket) = (*engine.link_id.get_or_insert_with(ticket), ticket());
        engine.link.resume(ticket, if hello.link == Some(link) { hello.received } else { 0 });
        let received = engine.link.acknowledged();
        self.unsent.insert(rank);
        if is_new_link {
            self.catch_up_with(step, rank, hello);
        }
        self.events.push_back(HostEvent::Changed(rank));
        Some(Welcome { version: protocol::VERSION, ticket, link, received, hosts: self.count })
    }

    /// Squares what we believe of a host with what its engine says, when it first joins this controller.
    fn catch_up_with(&mut self, step: &mut Step, rank: Rank, hello: Hello) {
        let Some(host) = self.by_rank.get_mut(&rank) else { return };
        host.last_cell = hello.last_cell;
        // What an earlier controller sent and the engine does not hold will never arrive.
        if let Some(Assignment { cell, .. }) = host.assignment.take_if(|assigned| hello.holding != Some(assigned.cell))
        {
            let why = "did not get the cell, or its answer was lost: the controller stopped while it was under way";
            self.events.push_back(HostEvent::PartEnded { rank, cell, outcome: Outcome::Lost(why.into()) });
        }
        let held = hello.holding.map(|cell| Assignment { cell, since: step.now, abandoned: true });
        host.assignment = host.assignment.or(held.filter(|_| hello.busy));
        self.events.push_back(HostEvent::SawCell(hello.last_cell));
        self.worker_changed(step, rank, hello.worker);
        self.take_vitals(step, rank, hello.vitals, false);
        if let Some(incarnation) = self.get(rank).and_then(|host| host.restarting) {
            self.send(rank, &Down::Restart { incarnation }, Vec::new());
        }
    }

    fn worker_changed(&mut self, step: &mut Step, rank: Rank, worker: Worker) {
        let Some(host) = self.by_rank.get_mut(&rank).filter(|host| worker.incarnation >= host.worker.incarnation)
        else {
            return;
        };
        if worker.incarnation > host.worker.incarnation {
            (host.worker_since, host.vitals) = (step.now, Vitals::default());
        }
        if let (Life::Dead(how), false) = (&worker.life, worker.life == host.worker.life) {
            log::warn!("rank {rank}: Python {how}");
        }
        host.restarting = host.restarting.filter(|ordered_at| worker.incarnation <= *ordered_at);
        host.worker = worker;
        self.log_host(step, rank);
        self.events.push_back(HostEvent::Changed(rank));
    }

    /// Takes a message of a link. Call `await_log` once what it returns has been dealt with.
    pub fn receive(
        &mut self,
        step: &mut Step,
        peer: PeerId,
        message: Message,
    ) -> Result<Option<(Rank, FromHost)>, WireError> {
        let rank = *self.by_peer.get(&peer).ok_or(WireError::Replay)?;
        let host = self.by_rank.get_mut(&rank).ok_or(WireError::Replay)?;
        let engine = host.engine.as_mut().ok_or(WireError::Replay)?;
        let before = engine.link.received();
        let received = engine.link.receive(message)?;
        host.heard = step.now;
        if host.said_gone.take_if(|said| step.now > *said + NEWS_LEADS_BY).is_some() {
            host.news = None;
        }
        self.unsent.insert(rank);
        let mut message = match received {
            Received::Nothing => return Ok(None),
            Received::Part { buffer, bytes } => {
                engine.parts.add(buffer, &bytes);
                return Ok(None);
            }
            Received::Item(message) => message,
        };
        let seq = Some(engine.link.received()).filter(|seq| *seq != before);
        let mut buffers = std::mem::take(&mut message.buffers);
        if seq.is_some() {
            buffers.extend(engine.parts.take());
        }
        let up = message.content().or_else(|fault| self.salvage(rank, &message, seq, fault))?;
        let for_others = match up {
            Up::Report { cell, events } => Some(FromHost::Report { cell, seq, events, buffers }),
            Up::Answer { question, answer } => Some(FromHost::Answer { question, answer, buffers }),
            Up::Comm { cell, comm } => Some(FromHost::Comm { cell, comm, buffers }),
            Up::Relay(channel) => Some(FromHost::Relay(channel, self.session.key.open(buffers)?)),
            Up::Steps(report) => Some(FromHost::Steps(report)),
            Up::Fetched { cell, bytes, failed } => Some(FromHost::Fetched { cell, bytes, failed }),
            Up::Listening(address) => {
                self.engine_mut(rank).into_iter().for_each(|engine| engine.relay = Some(address));
                None
            }
            Up::Vitals(vitals) => {
                self.take_vitals(step, rank, vitals, seq.is_none());
                None
            }
            Up::Worker(worker) => {
                self.worker_changed(step, rank, worker);
                None
            }
            Up::Leaving(how) => {
                self.take_leave(step, rank, how);
                None
            }
        };
        Ok(for_others.map(|message| (rank, message)))
    }

    fn salvage(&mut self, rank: Rank, message: &Message, seq: Option<u64>, fault: WireError) -> Result<Up, WireError> {
        match salvage(message) {
            Salvaged::Report { cell, events } => return Ok(Up::Report { cell, events }),
            Salvaged::Unknown if seq.is_some() => {
                let assignment = self.get(rank).and_then(|host| host.assignment);
                if let Some(Assignment { cell, abandoned: false, .. }) = assignment {
                    self.abandon(rank, cell);
                    self.events.push_back(HostEvent::PartEnded { rank, cell, outcome: unknown_outcome(&fault) });
                }
            }
            Salvaged::Unknown | Salvaged::Harmless => {}
        }
        Err(fault)
    }

    fn take_vitals(&mut self, step: &mut Step, rank: Rank, vitals: Vitals, is_heartbeat: bool) {
        let Some(host) = self.by_rank.get_mut(&rank) else { return };
        let was_distributed = host.is_distributed();
        for what in vitals.switched_off.iter().filter(|what| !host.vitals.switched_off.contains(what)) {
            log::warn!("rank {rank}: {what}");
        }
        if vitals.awaits_save && !host.vitals.awaits_save {
            self.events.push_back(HostEvent::Changed(rank));
        }
        host.vitals = vitals;
        if let Some(engine) = host.engine.as_mut().filter(|_| is_heartbeat)
            && let Some((peer, pong)) = engine.peer.zip(engine.link.heartbeat(&self.session, to_json(&Down::Pong)))
        {
            step.io.send(peer, pong.into_frames());
        }
        if host.is_distributed() != was_distributed {
            self.log_host(step, rank);
        }
    }

    fn take_leave(&mut self, step: &mut Step, rank: Rank, how: String) {
        let Some(host) = self.by_rank.get_mut(&rank) else { return };
        let how = host.news.clone().unwrap_or(how);
        let Some(engine) = &mut host.engine else { return };
        engine.link.acknowledge_at_most(None);
        if let Some((peer, pong)) = engine.peer.zip(engine.link.heartbeat(&self.session, to_json(&Down::Pong))) {
            self.farewells.push_back(Farewell { mark: step.journal.end(), peer, frames: pong.into_frames() });
        }
        // The engine closes the connection itself, once it has that acknowledgement.
        self.detach(rank);
        self.engine_ended(step, rank, how);
    }

    /// The last item from this peer has led to entries in the log, so it is acknowledged only once they are written.
    pub fn await_log(&mut self, step: &Step, peer: PeerId) {
        let Some(&rank) = self.by_peer.get(&peer) else { return };
        if let Some(engine) = self.engine_mut(rank) {
            engine.unlogged.push_back((step.journal.end(), engine.link.received()));
            engine.limit_acknowledgements();
            self.unlogged.insert(rank);
        }
    }

    /// Lets the acknowledgements go that the log has caught up with.
    pub fn note_written(&mut self, step: &mut Step) {
        for rank in std::mem::take(&mut self.unlogged) {
            let Some(engine) = self.engine_mut(rank) else { continue };
            while engine.unlogged.pop_front_if(|(mark, _)| step.journal.has_written(*mark)).is_some() {}
            engine.limit_acknowledgements();
            if !engine.unlogged.is_empty() {
                self.unlogged.insert(rank);
            }
            self.unsent.insert(rank);
        }
    }

    pub fn send_on_links(&mut self, step: &mut Step) {
        while let Some(farewell) = self.farewells.pop_front_if(|farewell| step.journal.has_written(farewell.mark)) {
            step.io.send(farewell.peer, farewell.frames);
        }
        if !step.journal.lets_pass(self.restart_mark, step.now) {
            return;
        }
        for rank in std::mem::take(&mut self.unsent) {
            let Some(engine) = self.by_rank.get_mut(&rank).and_then(|host| host.engine.as_mut()) else { continue };
            while let (Some(peer), Some(message)) = (engine.peer, engine.link.poll(&self.session)) {
                step.io.send(peer, message.into_frames());
            }
        }
    }
}
