//! A worker, as `engine/worker/steps/{guard,meeting}.py` behave.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use tpukernel_base::{Rank, Ranks};
use tpukernel_protocol::{CellId, Launch, Mark, MeshId, RoundNumber, RoundPhase, RoundState};
use tpukernel_protocol::{StepOrder, StepReport, StepState, Tally};

use crate::link::{Down, Up};
use crate::plan::{Code, Flaw, Millis, Plan};

const PERIOD: Millis = 250;
const PATIENCE: Millis = 60_000;
const WRITE_PATIENCE: Millis = 5000;

#[derive(Default)]
pub struct Mesh {
    pub id: MeshId,
    processes: Ranks,
    /// Of every launch that has returned.
    pub programs: Vec<u64>,
    /// When it entered one that has not.
    pub entered: Option<Millis>,
    entered_program: u64,
    pub agreed: u64,
    awaited: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
enum Operation {
    Launch { mesh: usize, program: u64 },
    Write,
    EndOfPass,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Wait {
    Sleep { until: Millis },
    Held { round: RoundNumber, since: Millis },
    Write { since: Millis },
    Boundary { round: RoundNumber, since: Millis },
}

struct Run {
    cell: CellId,
    operations: VecDeque<Operation>,
    pause: Millis,
    /// Each mesh's count when it began.
    starts: Vec<u64>,
    wait: Wait,
    is_armed: bool,
    has_sigint: bool,
}

/// What only the model knows.
#[derive(Debug, PartialEq)]
pub enum Fact {
    Wrote,
    WriteRefused,
    WriteTimedOut,
    Stopped,
    GaveUp,
    MissedBoundary,
}

#[derive(Default)]
pub struct Worker {
    rank: Rank,
    process: u32,
    pub meshes: Vec<Mesh>,
    latest: usize,
    /// The cell, and one that runs inside it.
    runs: Vec<Run>,
    /// The cell that it reports, and each mesh's count when that began.
    shown: (CellId, Vec<u64>),
    /// Of the outer cell.
    pub passes: u64,
    pub round: Option<RoundState>,
    meet_at: Vec<(MeshId, u64)>,
    boundary_orders: VecDeque<Down>,
    asked: BTreeSet<(usize, u64)>,
    is_broken: bool,
    sent: StepState,
    next_report: Millis,
    now: Millis,
    pub is_dead: bool,
    pub outbox: Vec<Up>,
    pub facts: Vec<Fact>,
}

impl Mesh {
    pub fn count(&self) -> u64 {
        self.programs.len() as u64
    }

    pub fn begun(&self) -> u64 {
        self.count() + u64::from(self.entered.is_some())
    }

    /// With the one that it has entered.
    pub fn begun_programs(&self) -> impl Iterator<Item = &u64> {
        self.programs.iter().chain(self.entered.map(|_| &self.entered_program))
    }

    /// The guard's thread finds a launch that blocks on its second look.
    fn is_seen_inside(&self, now: Millis) -> bool {
        self.entered.is_some_and(|since| now >= since + 2 * PERIOD)
    }

    fn hash_at(&self, count: u64) -> u64 {
        self.begun_programs().take(count as usize).fold(0, |hash, program| hash.wrapping_mul(1_000_003) ^ (program + 1))
    }

    fn launch(&self, number: u64) -> Option<Launch> {
        let program = self.begun_programs().nth(number.checked_sub(1)? as usize)?;
        Some(Launch { name: format!("f{program}"), place: "In[1], line 2".into(), times: number })
    }
}

impl Worker {
    pub fn new(rank: Rank, plan: &Plan, dice: &mut Rng) -> Self {
        let own = (0..).zip(&plan.meshes).filter(|(_, ranks)| ranks.contains(rank));
        let process_of = |rank: Rank| plan.processes[rank as usize];
        let mesh = |(id, ranks): (MeshId, &Ranks)| Mesh {
            id,
            processes: ranks.iter().map(process_of).collect(),
            ..Mesh::default()
        };
        let (process, next_report) = (process_of(rank), dice.u64(..PERIOD));
        let mut worker = Self { rank, process, next_report, meshes: own.map(mesh).collect(), ..Self::default() };
        worker.shown = (0, worker.counts());
        worker.report(false);
        worker
    }

    pub fn is_idle(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn mesh(&self, id: MeshId) -> Option<&Mesh> {
        self.meshes.iter().find(|mesh| mesh.id == id)
    }

    pub fn is_at_boundary(&self, round: RoundNumber) -> bool {
        matches!(self.runs[..], [Run { wait: Wait::Boundary { round: its, .. }, .. }] if its == round)
    }

    fn counts(&self) -> Vec<u64> {
        self.meshes.iter().map(Mesh::count).collect()
    }

    fn phase_in(&self, number: RoundNumber) -> Option<RoundPhase> {
        self.round.filter(|round| round.number == number).map(|round| round.phase)
    }

    fn set_phase(&mut self, number: RoundNumber, phase: RoundPhase) {
        if self.phase_in(number).is_some_and(|old| old != RoundPhase::Stopped) {
            self.round = Some(RoundState { number, phase });
        }
    }

    fn state(&self) -> StepState {
        let tally = |(mesh, start): (&Mesh, &u64)| Tally {
            mesh: mesh.id,
            processes: mesh.processes.clone(),
            is_of_ranks: false,
            count: mesh.count(),
            hash: mesh.hash_at(mesh.count()),
            in_cell: mesh.count() - start,
            last: mesh.launch(mesh.count()),
            inside: mesh.is_seen_inside(self.now).then(|| Launch {
                name: "blocked".into(),
                place: "In[1], line 2".into(),
                times: 1,
            }),
            is_background: false,
            awaited: mesh.awaited,
        };
        let mut meshes: Vec<Tally> = self.meshes.iter().zip(&self.shown.1).map(tally).collect();
        meshes.swap(0, self.latest);
        let is_meeting = self.round.is_some_and(|round| matches!(round.phase, RoundPhase::Held | RoundPhase::Coming));
        StepState {
            is_watching: true,
            process: Some(self.process),
            cell: self.shown.0,
            is_looping: is_meeting && self.runs.first().is_some_and(|run| run.starts != self.counts()),
            meshes,
            round: self.round,
            ..StepState::default()
        }
    }

    fn report(&mut self, is_final: bool) {
        self.sent = self.state();
        self.outbox.push(Up::Steps(StepReport::State(StepState { is_final, ..self.sent.clone() }.into())));
    }

    fn has_news(&self) -> bool {
        StepState { cell: self.sent.cell, ..self.state() } != self.sent
    }

    fn report_news(&mut self) {
        if self.has_news() {
            self.report(false);
        }
    }

    fn answer_marks(&mut self) {
        let known = |mesh: &Mesh| mesh.count() + u64::from(mesh.is_seen_inside(self.now));
        let due: Vec<_> = self.asked.extract_if(.., |(at, count)| *count <= known(&self.meshes[*at])).collect();
        for (at, count) in due {
            self.report_news();
            let mesh = &self.meshes[at];
            let (hash, launch, next) = (Some(mesh.hash_at(count)), mesh.launch(count), mesh.launch(count + 1));
            let next = next.filter(|_| count < mesh.count());
            let mark = Mark { mesh: mesh.id, count, hash, launch, next, in_cell: Vec::new() };
            self.outbox.push(Up::Steps(StepReport::Mark(mark.into())));
        }
    }

    pub fn obey(&mut self, down: Down) {
        match down {
            Down::Run(cell, _, Some(round)) if !self.is_idle() => {
                if self.phase_in(round) == Some(RoundPhase::Arrived) {
                    self.boundary_orders.push_back(down);
                } else {
                    self.miss(cell);
                }
            }
            Down::Run(cell, code, _) => {
                self.round.take_if(|round| matches!(round.phase, RoundPhase::Left | RoundPhase::Stopped));
                (self.passes, self.is_broken) = (0, false);
                self.begin(cell, &code);
            }
            Down::Sigint(cell) => {
                let is_its = self.runs.iter().any(|run| run.cell == cell);
                self.runs.last_mut().into_iter().for_each(|run| run.has_sigint |= is_its);
            }
            Down::Steps(order) => self.follow(order),
        }
    }

    fn miss(&mut self, cell: CellId) {
        self.facts.push(Fact::MissedBoundary);
        self.outbox.push(Up::Done { cell, is_ok: false });
    }

    fn follow(&mut self, order: StepOrder) {
        let place = |id| self.meshes.iter().position(|mesh| mesh.id == id).expect("OWN MESHES: it is in no other");
        match order {
            StepOrder::Mark { mesh, count } => {
                self.asked.insert((place(mesh), count));
                self.answer_marks();
            }
            StepOrder::Agreed { mesh, count } => {
                let at = place(mesh);
                self.meshes[at].agreed = self.meshes[at].agreed.max(count);
            }
            StepOrder::Broken { cell } => self.is_broken |= self.runs.iter().any(|run| run.cell == cell),
            StepOrder::Hold { round } => {
                self.round = Some(RoundState { number: round, phase: RoundPhase::Held });
                self.report(false);
            }
            StepOrder::Meet { round, at } if self.phase_in(round) == Some(RoundPhase::Held) => {
                self.meet_at = at;
                self.set_phase(round, RoundPhase::Coming);
            }
            StepOrder::Stop { round } | StepOrder::Release { round }
                if self.phase_in(round) == Some(RoundPhase::Arrived) =>
            {
                self.boundary_orders.push_back(Down::Steps(order))
            }
            StepOrder::Release { round } => self.set_phase(round, RoundPhase::Left),
            StepOrder::Meet { .. } | StepOrder::Stop { .. } | StepOrder::Forget { .. } | StepOrder::Locate {} => {}
        }
    }

    fn begin(&mut self, cell: CellId, code: &Code) {
        let extra = matches!(code.flaw, Some(Flaw::ExtraPass(rank)) if rank == self.rank);
        let mut operations = VecDeque::new();
        for pass in 0..code.passes + u64::from(extra) {
            let is_odd = matches!(code.flaw, Some(Flaw::OtherProgram(rank, from)) if rank == self.rank && pass >= from);
            for call in 0..code.launches_per_pass {
                let program = call as u64 + code.first_program + 100 * u64::from(is_odd);
                operations.extend((0..self.meshes.len()).map(|mesh| Operation::Launch { mesh, program }));
            }
            operations.extend((code.writes && pass % 3 == 0).then_some(Operation::Write));
            operations.push_back(Operation::EndOfPass);
        }
        let wait = Wait::Sleep { until: self.now + if self.rank == 0 { code.prelude } else { 0 } };
        let (starts, pause) = (self.counts(), code.pause);
        self.shown = (cell, starts.clone());
        self.runs.push(Run { cell, operations, pause, starts, wait, is_armed: false, has_sigint: false });
    }

    fn end(&mut self, is_ok: bool) {
        let Some(run) = self.runs.pop() else { return };
        self.meshes.iter_mut().for_each(|mesh| mesh.awaited = None);
        match (self.runs.last_mut(), self.round) {
            (Some(Run { wait: Wait::Boundary { since, .. }, .. }), _) => *since = self.now,
            (_, Some(round)) => self.leave(round.number),
            _ => {}
        }
        if self.has_news() || run.starts != self.counts() {
            self.report(true);
        }
        self.outbox.push(Up::Done { cell: run.cell, is_ok });
    }

    fn leave(&mut self, round: RoundNumber) {
        self.set_phase(round, RoundPhase::Left);
        for order in std::mem::take(&mut self.boundary_orders) {
            if let Down::Run(cell, ..) = order {
                self.miss(cell);
            }
        }
    }

    fn wait(&mut self, wait: Wait) {
        self.runs.last_mut().into_iter().for_each(|run| run.wait = wait);
    }

    /// `reach` gives the last launch on a mesh that can return.
    pub fn work(&mut self, now: Millis, reach: impl Fn(MeshId) -> u64, dice: &mut Rng) {
        self.now = now;
        if now >= self.next_report {
            self.next_report += PERIOD;
            self.answer_marks();
            self.report_news();
        }
        let Some(run) = self.runs.last() else { return };
        // No signal breaks into a launch.
        if run.has_sigint && self.meshes.iter().all(|mesh| mesh.entered.is_none()) {
            return self.end(false);
        }
        match run.wait {
            Wait::Sleep { until } if now < until => {}
            Wait::Sleep { .. } => self.operate(reach, dice),
            Wait::Held { round, since } => self.stay_held(round, since),
            Wait::Write { since } => self.await_agreement(since),
            Wait::Boundary { round, since } => self.stay_at_boundary(round, since),
        }
    }

    fn operate(&mut self, reach: impl Fn(MeshId) -> u64, dice: &mut Rng) {
        let (now, is_outer) = (self.now, self.runs.len() == 1);
        let Some(run) = self.runs.last_mut() else { return };
        let Some(&operation) = run.operations.front() else { return self.end(true) };
        if let Operation::Launch { mesh, program } = operation {
            let mesh = &mut self.meshes[mesh];
            (mesh.entered, mesh.entered_program) = (mesh.entered.or(Some(now)), program);
            if mesh.begun() > reach(mesh.id) {
                return;
            }
        }
        run.operations.pop_front();
        run.wait = Wait::Sleep { until: now + dice.u64(..=run.pause) };
        match (operation, self.round.filter(|_| is_outer)) {
            (Operation::Launch { mesh, program }, round) => {
                self.meshes[mesh].programs.push(program);
                (self.meshes[mesh].entered, self.latest) = (None, mesh);
                self.answer_marks();
                round.into_iter().for_each(|round| self.stay_held(round.number, now));
            }
            (Operation::Write, _) => {
                self.meshes.iter_mut().for_each(|mesh| mesh.awaited = Some(mesh.count()).filter(|n| *n > mesh.agreed));
                self.report(false);
                self.wait(Wait::Write { since: now });
            }
            (Operation::EndOfPass, round) => {
                self.passes += u64::from(is_outer);
                let was_armed = std::mem::take(&mut run.is_armed);
                if let Some(round) = round.filter(|round| was_armed && round.phase == RoundPhase::Coming) {
                    self.set_phase(round.number, RoundPhase::Arrived);
                    self.report(false);
                    self.wait(Wait::Boundary { round: round.number, since: now });
                }
            }
        }
    }

    /// After a launch.
    fn stay_held(&mut self, round: RoundNumber, since: Millis) {
        match self.phase_in(round) {
            Some(RoundPhase::Held) if self.now < since + PATIENCE => return self.wait(Wait::Held { round, since }),
            Some(RoundPhase::Held) => {
                self.facts.push(Fact::GaveUp);
                self.leave(round);
            }
            Some(RoundPhase::Coming) => {
                let mesh = &self.meshes[self.latest];
                self.runs[0].is_armed |= self.meet_at.iter().any(|(id, at)| *id == mesh.id && mesh.count() >= *at);
            }
            _ => {}
        }
        if matches!(self.runs[0].wait, Wait::Held { .. }) {
            self.wait(Wait::Sleep { until: self.now });
        }
    }

    fn await_agreement(&mut self, since: Millis) {
        if self.is_broken {
            self.facts.push(Fact::WriteRefused);
            return self.end(false);
        }
        match self.meshes.iter().all(|mesh| mesh.awaited <= Some(mesh.agreed)) {
            true => self.facts.push(Fact::Wrote),
            false if self.now > since + WRITE_PATIENCE => self.facts.push(Fact::WriteTimedOut),
            false => return,
        }
        self.meshes.iter_mut().for_each(|mesh| mesh.awaited = None);
        self.wait(Wait::Sleep { until: self.now });
    }

    fn stay_at_boundary(&mut self, round: RoundNumber, since: Millis) {
        let order = self.boundary_orders.pop_front();
        let is_stop = matches!(order, Some(Down::Steps(StepOrder::Stop { .. })));
        match order {
            Some(Down::Run(cell, code, _)) => return self.begin(cell, &code),
            Some(_) if is_stop => self.set_phase(round, RoundPhase::Stopped),
            None if self.phase_in(round).is_some() && self.now < since + PATIENCE => return,
            None if self.phase_in(round).is_some() => self.facts.push(Fact::GaveUp),
            _ => {}
        }
        self.leave(round);
        self.shown = (self.runs[0].cell, self.runs[0].starts.clone());
        self.report(false);
        self.wait(Wait::Sleep { until: self.now });
        if is_stop {
            self.facts.push(Fact::Stopped);
            self.end(false);
        }
    }
}
