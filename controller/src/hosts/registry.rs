//! Which host has which rank, which cell it holds, and whose variables are gone.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use tpukernel_base::text::{count, indent};
use tpukernel_base::{Error, Rank, Ranks, Result, fold_equal};
use tpukernel_wire::protocol::{CellId, Down, Jax, Outcome, RANK_TAKEN};
use tpukernel_wire::zmtp::PeerId;
use tpukernel_wire::{Frames, Key, Session, to_json};

use super::host::{Assignment, Engine, Fitness, Host, Presence, Unfit};
use super::versions::version_warning;
use crate::io::Step;
use crate::journal::{Entry, HostRecord, Mark, SLICE};

/// What has happened to a host that other parts must act on.
#[derive(Debug)]
pub enum HostEvent {
    /// It has come, been lost or got a new Python.
    Changed(Rank),
    /// The engine whose worker had this uuid has ended. Another may have its rank already.
    Gone { rank: Rank, uuid: String, how: String },
    /// It will never say how this cell ended.
    PartEnded { rank: Rank, cell: CellId, outcome: Outcome },
    /// A new engine has taken a rank.
    Joined,
    /// A new engine has taken the rank of one that had variables. Says why.
    Replaced(Rank, String),
    /// An engine has been sent cells up to this one, whatever the log says.
    SawCell(CellId),
}

/// Why an engine may not join.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub ename: &'static str,
    pub evalue: String,
}

/// The last acknowledgement for an engine that leaves, which waits for the log.
pub(super) struct Farewell {
    pub mark: Mark,
    pub peer: PeerId,
    pub frames: Frames,
}

pub struct Hosts {
    /// How many hosts the slice has. With no count, any number may join.
    pub(super) count: Option<u32>,
    pub(super) by_rank: BTreeMap<Rank, Host>,
    pub(super) by_peer: HashMap<PeerId, Rank>,
    pub(super) session: Session,
    /// The ranks whose links may have something to send.
    pub(super) unsent: BTreeSet<Rank>,
    /// The ranks whose links hold acknowledgements back until the log has caught up.
    pub(super) unlogged: BTreeSet<Rank>,
    pub(super) farewells: VecDeque<Farewell>,
    /// No order to restart goes out before the log has it, so that a crash can't leave half of the hosts restarted.
    pub(super) restart_mark: Mark,
    /// The ranks whose variables are gone, and why, until a cell has told the user.
    pub(super) replaced: BTreeMap<Rank, String>,
    pub(super) events: VecDeque<HostEvent>,
    next_id: Rank,
}

impl Hosts {
    pub fn new(count: Option<u32>, key: Key) -> Self {
        Self {
            count,
            by_rank: BTreeMap::new(),
            by_peer: HashMap::new(),
            session: Session::new(key),
            unsent: BTreeSet::new(),
            unlogged: BTreeSet::new(),
            farewells: VecDeque::new(),
            restart_mark: Mark::default(),
            replaced: BTreeMap::new(),
            events: VecDeque::new(),
            next_id: 0,
        }
    }

    pub fn next_event(&mut self) -> Option<HostEvent> {
        self.events.pop_front()
    }

    pub fn get(&self, rank: Rank) -> Option<&Host> {
        self.by_rank.get(&rank)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Host)> + Clone {
        self.by_rank.iter().map(|(rank, host)| (*rank, host))
    }

    /// The ranks that "all" means, whether or not they are here.
    pub fn ranks(&self) -> Ranks {
        let highest_ranked = || self.by_rank.iter().rev().find(|(_, host)| host.ranked).map_or(0, |(rank, _)| rank + 1);
        let mut ranks = Ranks::all(self.count.unwrap_or_else(highest_ranked));
        if self.count.is_none() {
            ranks.add(&self.by_rank.keys().copied().collect());
        }
        ranks
    }

    /// The ranks that a user's `--targets` means.
    pub fn select(&self, targets: Option<&str>) -> Result<Ranks> {
        let ranks = self.ranks();
        if ranks.is_empty() {
            return Err(Error::new("no engine has joined this controller").hint("start one with `tpukernel engine`"));
        }
        ranks.select(targets.unwrap_or("all"))
    }

    /// Those of these ranks that run ipyparallel's engine.
    pub fn with_ipyparallel_engine(&self, ranks: &Ranks) -> Ranks {
        ranks.iter().filter(|rank| self.get(*rank).is_some_and(|host| !host.is_ours())).collect()
    }

    pub fn most_on_one_machine(&self, ranks: &BTreeSet<Rank>) -> usize {
        let mut counts = HashMap::new();
        for hostname in ranks.iter().filter_map(|rank| self.get(*rank)?.hostname.as_deref()) {
            *counts.entry(hostname).or_insert(0) += 1;
        }
        counts.into_values().max().unwrap_or(0)
    }

    pub fn fitness(&self, rank: Rank, now: Instant) -> Fitness {
        self.get(rank).map_or(Fitness::Unfit(Unfit::Missing), |host| host.fitness(now))
    }

    pub fn fitness_to_save(&self, rank: Rank, now: Instant) -> Fitness {
        self.get(rank).map_or(Fitness::Unfit(Unfit::Missing), |host| host.fitness_to_save(now))
    }

    pub fn replaced(&self) -> Ranks {
        self.replaced.keys().copied().collect()
    }

    /// Until a cell has run there.
    pub fn was_replaced(&self, rank: Rank) -> bool {
        self.replaced.contains_key(&rank)
    }

    pub fn has_lost_variables(&self, rank: Rank) -> bool {
        self.was_replaced(rank) || self.get(rank).is_some_and(|host| matches!(host.unfit(), Some(Unfit::Dead(_))))
    }

    /// Whether the whole slice is ready, and has run nothing yet.
    pub fn are_all_fresh(&self, now: Instant) -> bool {
        let is_fresh =
            |rank| self.get(rank).is_some_and(|host| host.worker.fresh && host.fitness(now) == Fitness::Ready);
        // The highest ranks tend to be the last, so this usually stops at once.
        self.count.is_some_and(|count| (0..count).rev().all(is_fresh))
    }

    /// Whether any host but `except` has initialised `jax.distributed`, in a Python that is to stay.
    pub fn have_collectives(&self, except: Option<Rank>) -> bool {
        self.iter().any(|(rank, host)| Some(rank) != except && host.restarting.is_none() && host.is_distributed())
    }

    /// The rank for an engine that asks for `wanted`. `engine` names the process if it is one of ours.
    pub fn admit(&mut self, wanted: Option<Rank>, engine: Option<&str>) -> Result<Rank, Refusal> {
        let is_same = |host: &Host| host.engine.as_ref().is_some_and(|own| Some(own.name.as_str()) == engine);
        let is_taken = |rank: &Rank| self.get(*rank).is_some_and(|host| !host.is_gone());
        let limit = self.count.unwrap_or(Ranks::LIMIT);
        let known = || self.iter().find(|(_, host)| is_same(host)).map(|(rank, _)| rank);
        let first_free = if self.count.is_some() { 0 } else { self.next_id };
        let rank = wanted.or_else(known).or_else(|| (first_free..limit).find(|rank| !is_taken(rank)));
        let hosts = count(limit as usize, "host");
        let Some(rank) = rank else {
            return Err(Refusal { ename: RANK_TAKEN, evalue: format!("this slice already has its {hosts}") });
        };
        if rank >= limit {
            let evalue = format!("rank {rank} is impossible: this slice has {hosts}, {}", Ranks::all(limit).named());
            return Err(Refusal { ename: "ImpossibleRank", evalue });
        }
        if let Some(holder) = self.get(rank).filter(|host| host.presence == Presence::Here && !is_same(host)) {
            let place = holder.hostname.as_ref().map(|hostname| format!(" on {hostname}")).unwrap_or_default();
            let evalue = format!("rank {rank} is already taken by a live engine{place}");
            return Err(Refusal { ename: RANK_TAKEN, evalue });
        }
        self.next_id = self.next_id.max(rank + 1);
        Ok(rank)
    }

    /// Queues a message for one of our engines. It waits on the link while the engine is away.
    pub fn send(&mut self, rank: Rank, down: &Down, buffers: Frames) {
        self.send_encoded(rank, to_json(down), buffers);
    }

    pub fn send_encoded(&mut self, rank: Rank, down: Bytes, buffers: Frames) {
        if let Some(engine) = self.engine_mut(rank) {
            engine.link.push(down, buffers);
            self.unsent.insert(rank);
        }
    }

    pub(super) fn engine_mut(&mut self, rank: Rank) -> Option<&mut Engine> {
        self.by_rank.get_mut(&rank)?.engine.as_deref_mut()
    }

    /// Gives a host a cell, unless it is gone or has one. Says whether it did.
    pub fn assign(&mut self, rank: Rank, cell: CellId, since: Instant) -> bool {
        let is_free = |host: &&mut Host| host.assignment.is_none() && !host.is_gone();
        let Some(host) = self.by_rank.get_mut(&rank).filter(is_free) else { return false };
        host.assignment = Some(Assignment { cell, since, abandoned: false });
        host.worker.fresh = false;
        true
    }

    /// The host has finished this cell.
    pub fn release(&mut self, rank: Rank, cell: CellId) {
        if let Some(host) = self.by_rank.get_mut(&rank) {
            host.assignment.take_if(|assigned| assigned.cell == cell);
        }
    }

    /// Its cell ends without this host, which counts as stuck until it has finished it.
    pub fn abandon(&mut self, rank: Rank, cell: CellId) {
        let assignment = self.by_rank.get_mut(&rank).and_then(|host| host.assignment.as_mut());
        if let Some(assignment) = assignment.filter(|assigned| assigned.cell == cell) {
            assignment.abandoned = true;
        }
    }

    /// The ranks that are in this cell.
    pub fn holding(&self, cell: CellId) -> Ranks {
        let holds = |host: &Host| host.assignment.is_some_and(|assigned| assigned.cell == cell);
        self.iter().filter(|(_, host)| holds(host)).map(|(rank, _)| rank).collect()
    }

    pub fn check_restartable(&self) -> Result<()> {
        let ranks = self.with_ipyparallel_engine(&self.ranks());
        if ranks.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!("nothing was restarted: ipyparallel's engine on {} has no restart", ranks.named()))
            .hint("start it with `tpukernel engine`"))
    }

    /// Orders a fresh Python on every host. One that is away gets the order if it returns, even to another controller.
    pub fn restart(&mut self, step: &mut Step) {
        for rank in self.by_rank.keys().copied().collect::<Vec<_>>() {
            let Some(host) = self.by_rank.get_mut(&rank).filter(|host| host.restarting.is_none()) else { continue };
            let incarnation = host.worker.incarnation;
            (host.restarting, host.worker_since) = (Some(incarnation), step.now);
            if host.was_welcomed() {
                self.send(rank, &Down::Restart { incarnation }, Vec::new());
            }
            self.log_host(step, rank);
        }
        self.forget_replacements(step, &self.ranks());
        self.restart_mark = step.journal.end();
    }

    /// Fails unless every host has come out of a restart well.
    pub fn check_restarted(&self, step: &Step) -> Result<()> {
        let unfit = fold_equal(self.ranks().iter().filter_map(|rank| match self.fitness(rank, step.now) {
            Fitness::Unfit(unfit) => Some((rank, unfit)),
            Fitness::Wait => Some((rank, Unfit::NotStarting)),
            Fitness::Ready | Fitness::Busy(_) => None,
        }));
        let hint = match unfit.first() {
            None => return Ok(()),
            Some((_, Unfit::Lost(_))) if !step.journal.has_written(self.restart_mark) => {
                "restart again when it returns: the cell log's disk does not answer, so this order may be forgotten"
            }
            Some((_, Unfit::Lost(_))) => {
                "a lost host restarts when it returns; if its engine has ended, run `tpukernel up`"
            }
            Some(_) => Unfit::Missing.way_out(),
        };
        let lines: Vec<String> =
            unfit.iter().map(|(ranks, unfit)| indent(&format!("{} {}", ranks.label(), unfit.reason()))).collect();
        Err(Error::new(format!("not every host has a fresh Python:\n{}", lines.join("\n"))).hint(hint))
    }

    /// What the user should know of the hosts before trusting another cell. `may_recover` if a save has their variables.
    pub fn warnings(&self, may_recover: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        for (ranks, why) in self.folded_replacements().into_iter().filter(|_| !may_recover) {
            let (was, its) = (ranks.agree("was", "were"), ranks.agree("its", "their"));
            let mut warning = format!("{} {was} replaced, and {its} variables are gone ({why}).", ranks.named());
            if self.replaced.len() < self.by_rank.len() {
                warning += " `%pxrestart` or `tpukernel restart` starts every host afresh.";
            }
            warnings.push(warning);
        }
        let staying = self.iter().filter(|(_, host)| !host.is_gone() && host.restarting.is_none());
        warnings.extend(version_warning(staying.map(|(rank, host)| (rank, &host.vitals.versions))));
        warnings
    }

    fn folded_replacements(&self) -> Vec<(Ranks, String)> {
        fold_equal(self.replaced.iter().map(|(rank, why)| (*rank, why.clone())))
    }

    pub(super) fn note_replacement(&mut self, step: &mut Step, rank: Rank, why: String) {
        self.replaced.insert(rank, why);
        step.journal.append(SLICE, Entry::Replaced(self.folded_replacements()));
    }

    pub fn forget_replacements(&mut self, step: &mut Step, ranks: &Ranks) {
        if self.replaced.extract_if(.., |rank, _| ranks.contains(*rank)).count() > 0 {
            step.journal.append(SLICE, Entry::Replaced(self.folded_replacements()));
        }
    }

    pub(super) fn log_host(&self, step: &mut Step, rank: Rank) {
        let Some((host, engine)) = self.get(rank).and_then(|host| Some((host, host.engine.as_ref()?))) else { return };
        let record = HostRecord {
            rank,
            engine: engine.name.clone(),
            hostname: host.hostname.clone(),
            process: engine.process.clone(),
            pid_namespace: engine.pid_namespace.clone(),
            worker: host.worker.clone(),
            distributed: host.is_distributed(),
            restarting: host.restarting,
            gone: if let Presence::Gone(how) = &host.presence { Some(how.clone()) } else { None },
        };
        step.journal.append(SLICE, Entry::Host(record.into()));
    }

    /// Takes an entry of an earlier controller's log.
    pub fn replay(&mut self, entry: &Entry, now: Instant) {
        match entry {
            Entry::Report { seq: Some(seq), report } => {
                if let Some(engine) = self.engine_mut(report.rank) {
                    engine.link.set_received(*seq);
                }
            }
            // With no host count, whoever joins is the slice.
            Entry::Host(record) if self.count.is_some_and(|count| record.rank < count) => {
                self.restore_host(*record.clone(), now);
            }
            Entry::Replaced(groups) => {
                self.replaced =
                    groups.iter().flat_map(|(ranks, why)| ranks.iter().map(|rank| (rank, why.clone()))).collect();
            }
            _ => {}
        }
    }

    fn restore_host(&mut self, record: HostRecord, now: Instant) {
        let HostRecord { rank, engine: name, hostname, process, pid_namespace, worker, distributed, restarting, gone } =
            record;
        let same = self.by_rank.remove(&rank).and_then(|host| host.engine).filter(|engine| engine.name == name);
        let engine = Engine { name, process, pid_namespace, ..same.map(|engine| *engine).unwrap_or_default() };
        let presence = gone.map_or(Presence::Lost { since: now }, Presence::Gone);
        let engine = Some(engine.into());
        let mut host = Host { engine, hostname, presence, restarting, ..Host::new(worker, true, now) };
        host.vitals.jax = distributed.then(|| Jax { distributed, ..Jax::default() });
        self.by_rank.insert(rank, host);
    }
}
