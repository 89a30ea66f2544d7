//! The guard's state for a whole slice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tpukernel_base::{Error, Rank, Ranks, Result};
use tpukernel_protocol::{CellId, Guard, RoundNumber, RoundPhase, StepOrder, StepReport, StepState};

use crate::compare::Comparison;
use crate::hosts::{Group, GroupKey, Hosts, Launches, Member};
use crate::judge::{Judgement, Part, judge};
use crate::meeting::{Meeting, Scene};
use crate::messages;
use crate::pace::Pace;
use crate::values::Values;
use crate::view::{Action, CellView};

/// How long a cell that every host has finished waits for its launches to be compared.
const COMPARING: Duration = Duration::from_secs(10);
/// How long an interrupt waits for the hosts to rejoin a new controller.
const REJOINING: Duration = Duration::from_secs(10);
/// How long a cell waits for hosts outside it before it says so.
const ALONE: Duration = Duration::from_secs(2);
/// Each `advance` looks at all hosts, so it is brought forward at most this often for one report from each.
const MOST_EARLY_LOOKS: usize = 64;

/// What is known of one running cell.
#[derive(Debug, Default)]
struct Watch {
    pace: Pace,
    values: Values,
    meeting: Meeting,
    /// How hosts stood when they finished it.
    finals: BTreeMap<Rank, StepState>,
    /// It has been found out of step.
    is_judged: bool,
    was_interrupted: bool,
    has_warned_of_others: bool,
    /// When all its hosts had finished, and whether it may end.
    finished: Option<Instant>,
    is_settled: bool,
}

#[derive(Debug)]
pub struct Steps {
    hosts: Hosts,
    /// Those that had a framework under an earlier controller, and have not reported to this one.
    unheard: BTreeSet<Rank>,
    started: Instant,
    slice_size: usize,
    comparisons: BTreeMap<GroupKey, Comparison>,
    watches: BTreeMap<CellId, Watch>,
    first_round: RoundNumber,
    last_round: RoundNumber,
    /// The last round of an earlier controller's from which each host was released.
    released: BTreeMap<Rank, RoundNumber>,
    is_urgent: bool,
    /// The reports since the last `advance` that something waits for.
    awaited_reports: usize,
    actions: Vec<Action>,
}

impl Steps {
    /// Rounds count from `first_round`, which must be far from any earlier controller's.
    pub fn new(first_round: RoundNumber, unheard: Ranks, now: Instant) -> Self {
        Self {
            hosts: Hosts::default(),
            unheard: unheard.iter().collect(),
            started: now,
            slice_size: 0,
            comparisons: BTreeMap::new(),
            watches: BTreeMap::new(),
            first_round,
            last_round: first_round,
            released: BTreeMap::new(),
            is_urgent: false,
            awaited_reports: 0,
            actions: Vec::new(),
        }
    }

    pub fn take_report(&mut self, rank: Rank, report: StepReport, now: Instant) {
        match report {
            StepReport::State(_) if self.unheard.contains(&rank) => {}
            StepReport::State(state) => self.take_state(rank, *state, now),
            StepReport::Resumed(state) => {
                self.unheard.remove(&rank);
                state.into_iter().for_each(|state| self.take_state(rank, *state, now));
            }
            StepReport::Mark(mark) => {
                let is_its = |((ranks, mesh), _): &(&GroupKey, _)| *mesh == mark.mesh && ranks.contains(rank);
                if let Some(((ranks, _), comparison)) = self.comparisons.iter_mut().find(is_its) {
                    self.is_urgent |= comparison.take_mark(rank, *mark, ranks.len());
                    self.awaited_reports += usize::from(comparison.is_searching());
                }
            }
            StepReport::Place(place) => {
                self.watches.values_mut().for_each(|watch| watch.pace.take_place(rank, place.clone()))
            }
        }
    }

    fn take_state(&mut self, rank: Rank, mut state: StepState, now: Instant) {
        for values in std::mem::take(&mut state.values) {
            self.watches.entry(state.cell).or_default().values.take(rank, values);
        }
        let has_moved_in_a_round = state.round != self.hosts.get(rank).and_then(|old| old.round);
        let holds_a_write = state.meshes.iter().any(|tally| tally.awaited.is_some());
        self.awaited_reports += usize::from(has_moved_in_a_round || holds_a_write);
        if state.is_final {
            self.watches.entry(state.cell).or_default().finals.insert(rank, state.clone());
        }
        self.hosts.insert(rank, state, now);
    }

    fn has_heard_from(&self, ranks: &Ranks) -> bool {
        ranks.runs().all(|run| self.unheard.range(run).next().is_none())
    }

    /// A host's Python has ended.
    pub fn forget(&mut self, rank: Rank) {
        self.hosts.remove(rank);
        self.unheard.remove(&rank);
        self.comparisons.retain(|(ranks, _), _| !ranks.contains(rank));
    }

    /// Whether `advance` should be called before the next tick.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent || self.awaited_reports * MOST_EARLY_LOOKS >= self.slice_size.max(1)
    }

    /// Says whether the cell's hosts are to stop together. If not, or if they were already, they must get SIGINT.
    pub fn interrupt(&mut self, cell: &CellView, now: Instant) -> bool {
        let has_begun = |state: &StepState| state.process.is_some() || !state.meshes.is_empty();
        let has_launches = self.hosts.among(&cell.pending).any(|(_, state)| state.is_watching && has_begun(state));
        let may_have_launches = has_launches || !self.has_heard_from(&cell.pending);
        let watch = self.watches.entry(cell.id).or_default();
        if std::mem::replace(&mut watch.was_interrupted, true) {
            watch.meeting.release(&mut self.actions);
            (watch.meeting, self.is_urgent) = (Meeting::default(), true);
            return false;
        }
        let can_meet = cell.inside.is_none() && !cell.has_failed && !watch.is_judged;
        let stops_together = can_meet && may_have_launches;
        if stops_together {
            watch.meeting.interrupt(now);
            self.is_urgent = true;
        }
        stops_together
    }

    /// The round in which `ranks` wait at a boundary of this cell, if another may run there.
    pub fn boundary(&self, cell: CellId, ranks: &Ranks) -> Option<RoundNumber> {
        self.watches.get(&cell)?.meeting.boundary_for(ranks, &self.hosts)
    }

    /// Whether a cell that every host has finished may end, as of the last `advance`.
    pub fn is_settled(&self, cell: CellId) -> bool {
        self.is_idle() || self.watches.get(&cell).is_some_and(|watch| watch.is_settled)
    }

    /// Whether `advance` has seen that every host has finished this cell.
    pub fn knows_of_finish(&self, cell: CellId) -> bool {
        self.is_idle() || self.watches.get(&cell).is_some_and(|watch| watch.finished.is_some())
    }

    /// No host has a framework, so only stragglers are worth a look.
    pub fn is_idle(&self) -> bool {
        self.hosts.is_empty() && self.unheard.is_empty()
    }

    /// `cells` are all that run, and `slice_size` counts all hosts.
    pub fn advance(&mut self, cells: &[CellView], slice_size: usize, now: Instant) -> Vec<Action> {
        (self.is_urgent, self.awaited_reports, self.slice_size) = (false, 0, slice_size);
        self.watches.retain(|id, watch| {
            let is_running = cells.iter().any(|cell| cell.id == *id);
            if !is_running {
                watch.meeting.release(&mut self.actions);
            }
            is_running
        });
        let hosts = std::mem::take(&mut self.hosts);
        let groups = hosts.groups(slice_size);
        let shared: Vec<&Group> = groups.iter().filter(|group| group.size > 1).collect();
        let awaits_hosts =
            !self.unheard.is_empty() || hosts.iter().any(|(_, state)| state.is_watching && state.process.is_none());
        let keys: BTreeSet<&GroupKey> = shared.iter().map(|group| &group.key).collect();
        self.comparisons.retain(|key, _| keys.contains(key));
        let is_urgent = cells.iter().any(|cell| cell.pending.is_empty());
        for group in &shared {
            self.comparisons.entry(group.key.clone()).or_default().advance(group, is_urgent, now, &mut self.actions);
        }
        // The newest first, since a cell that runs inside another can end both.
        for cell in cells.iter().rev() {
            self.watches.entry(cell.id).or_default().pace.advance(cell, &hosts, now, &mut self.actions);
            self.warn_of_values(cell, &hosts, now);
            let is_known = self.check(cell, cells, &shared, awaits_hosts, now);
            self.settle(cell, is_known, now);
            self.meet(cell, cells, &hosts, &groups, now);
        }
        for group in shared.iter().filter(|group| !(awaits_hosts && group.lacks_members() || began_apart(group, cells)))
        {
            self.comparisons.entry(group.key.clone()).or_default().release_writes(group, &mut self.actions);
        }
        self.release_strays(&hosts);
        drop(groups);
        self.hosts = hosts;
        self.actions.retain(|action| !matches!(action, Action::Send(ranks, _) if ranks.is_empty()));
        std::mem::take(&mut self.actions)
    }

    fn warn_of_values(&mut self, cell: &CellView, hosts: &Hosts, now: Instant) {
        let world = hosts.world_of(self.slice_size);
        let world_of = |rank| hosts.get(rank).map_or("", &world);
        let warnings = self.watches.entry(cell.id).or_default().values.warnings(world_of, cell.pending.is_empty(), now);
        if guard_of(cell.id, hosts.among(&cell.targets).map(|(_, state)| state)) != Guard::Off {
            self.actions.extend(warnings.into_iter().map(|warning| Action::Warn(cell.id, warning)));
        }
    }

    /// Says whether all that can be known of the cell's launches so far is known.
    fn check(
        &mut self,
        cell: &CellView,
        cells: &[CellView],
        groups: &[&Group],
        awaits_hosts: bool,
        now: Instant,
    ) -> bool {
        if cell.has_silent_host {
            return true;
        }
        let outer = cells.iter().find(|outer| Some(outer.id) == cell.inside);
        let mut hosts = cell.targets.clone();
        outer.iter().for_each(|outer| hosts.add(&outer.pending));
        // A host in the midst of an inner cell counts that one's launches too.
        let has_inner = cells.iter().any(|inner| inner.inside == Some(cell.id));
        let finished = if has_inner { Ranks::default() } else { hosts.without(&cell.pending) };
        let guard = guard_of(cell.id, groups.iter().flat_map(|group| &group.members).map(|member| member.state));

        let (mut is_known, mut fault) = (self.has_heard_from(&cell.targets), None);
        let watch = self.watches.entry(cell.id).or_default();
        let is_open = guard != Guard::Off && !watch.is_judged;
        let part = Part { cell: cell.id, hosts, finished, finals: &watch.finals, awaits_hosts };
        for group in groups.iter().filter(|_| is_open) {
            let comparison = self.comparisons.entry(group.key.clone()).or_default();
            match judge(&part, group, comparison, now, &mut self.actions) {
                Judgement::InStep => {}
                Judgement::Unknown => is_known = false,
                Judgement::OutOfStep(why) => _ = fault.get_or_insert(why),
            }
        }
        let Part { hosts, .. } = part;
        match (fault, guard) {
            (Some(why), Guard::On) => {
                outer.iter().for_each(|outer| self.fail(outer, format!("cell {}, run with `--now`: {why}", cell.id)));
                self.fail(cell, why);
            }
            (Some(why), _) => {
                self.watches.entry(cell.id).or_default().is_judged = true;
                self.actions.push(Action::Warn(cell.id, format!("the hosts are out of step: {why}")));
            }
            (None, _) if is_open => self.warn_of_others(cell, &hosts, groups, now),
            (None, _) => {}
        }
        is_known
    }

    /// Lets a cell that every host has finished end.
    fn settle(&mut self, cell: &CellView, is_known: bool, now: Instant) {
        let watch = self.watches.entry(cell.id).or_default();
        if cell.pending.is_empty() && !watch.is_settled {
            let is_late = now >= *watch.finished.get_or_insert(now) + COMPARING;
            watch.is_settled = is_known || watch.is_judged || is_late;
            if is_late && !is_known && !watch.is_judged {
                let warning = "some hosts did not answer, so this cell's launches have not all been compared.";
                self.actions.push(Action::Warn(cell.id, warning.into()));
            }
        }
    }

    fn fail(&mut self, cell: &CellView, why: String) {
        let watch = self.watches.entry(cell.id).or_default();
        if !std::mem::replace(&mut watch.is_judged, true) {
            self.actions.push(Action::Send(cell.pending.clone(), StepOrder::Broken { cell: cell.id }));
            let signal = watch.meeting.stop(&cell.pending, &mut self.actions);
            self.actions.push(Action::OutOfStep { cell: cell.id, why, signal });
        }
    }

    /// Tells a cell that its launches leave it apart from hosts that are not in it, once it ends or waits for them.
    fn warn_of_others(&mut self, cell: &CellView, hosts: &Ranks, groups: &[&Group], now: Instant) {
        let watch = self.watches.entry(cell.id).or_default();
        if watch.has_warned_of_others || !(cell.pending.is_empty() || watch.pace.is_quiet_for(ALONE, now)) {
            return;
        }
        let is_apart = |group: &&&Group| {
            let has_launched = group.among(hosts).any(|member| member.has_launched_in(cell.id));
            let is_own_doing = cell.pending.is_empty() || group.is_even_among(hosts);
            let is_background = group.members.iter().any(|member| member.tally.is_background);
            has_launched && is_own_doing && !is_background && !group.is_even_among(group.ranks())
        };
        if let Some(group) = groups.iter().find(is_apart) {
            watch.has_warned_of_others = true;
            self.actions.push(Action::Warn(cell.id, messages::behind(group)));
        }
    }

    fn meet(&mut self, cell: &CellView, cells: &[CellView], hosts: &Hosts, groups: &[Group], now: Instant) {
        // A host that has finished may be the one that knows where the others are to stop.
        if self.has_heard_from(&cell.targets) || now >= self.started + REJOINING {
            let Watch { meeting, pace, .. } = self.watches.entry(cell.id).or_default();
            let has_inner = cells.iter().any(|inner| inner.inside == Some(cell.id));
            meeting.advance(
                &Scene { cell, has_inner, hosts, groups, pace, now },
                &mut self.last_round,
                &mut self.actions,
            );
        }
    }

    /// Lets hosts go on that wait in a round of an earlier controller's.
    fn release_strays(&mut self, hosts: &Hosts) {
        for (rank, state) in hosts.iter() {
            let Some(round) =
                state.round.filter(|round| !matches!(round.phase, RoundPhase::Left | RoundPhase::Stopped))
            else {
                continue;
            };
            let is_ours = (self.first_round..=self.last_round).contains(&round.number);
            let may_stop = self.watches.get(&state.cell).is_some_and(|watch| watch.was_interrupted);
            if !is_ours && !may_stop && self.released.insert(rank, round.number) != Some(round.number) {
                self.actions.push(Action::Send(Ranks::one(rank), StepOrder::Release { round: round.number }));
            }
        }
    }

    /// Whether this host's launches are all seen.
    pub fn is_watching(&self, rank: Rank) -> bool {
        self.unheard.contains(&rank) || self.hosts.get(rank).is_some_and(|state| state.is_watching)
    }

    pub fn launches(&self, rank: Rank, now: Instant) -> Option<Launches> {
        self.hosts.launches(rank, now)
    }

    /// What stands out of step. Counts that differ mean nothing while one of their hosts is `busy`, or is `stuck`
    /// in an abandoned cell and still launches.
    pub fn warnings(&self, busy: &Ranks, stuck: &Ranks, now: Instant) -> Vec<String> {
        let mut warnings = Vec::new();
        for group in self.hosts.groups(self.slice_size) {
            let runs_on = |member: &Member| self.launches(member.rank, now).is_some_and(|launches| launches.is_moving);
            let is_moving = group.ranks().overlaps(busy)
                || group.among(stuck).any(runs_on)
                || group.members.iter().any(|member| member.tally.is_background);
            match self.comparisons.get(&group.key).and_then(Comparison::mismatch) {
                _ if group.members.iter().all(|member| member.state.guard == Guard::Off) => {}
                Some(mismatch) => warnings.push(messages::standing_mismatch(&mismatch.description)),
                None if !is_moving && !group.is_even_among(group.ranks()) => warnings.push(messages::behind(&group)),
                None => {}
            }
        }
        warnings
    }

    /// Lets hosts go on that have launched different programs, but equally many.
    pub fn dismiss(&mut self) -> Result<()> {
        let groups = self.hosts.groups(self.slice_size);
        let differs = |group: &&Group| self.comparisons.get(&group.key).is_some_and(|each| each.mismatch().is_some());
        if let Some(group) = groups.iter().filter(differs).find(|group| !group.is_even_among(group.ranks())) {
            return Err(Error::new(
                "the hosts have made different numbers of launches, so the next would pair wrongly too",
            )
            .hint(messages::behind(group)));
        }
        for (key, count) in
            groups.iter().filter(differs).map(|group| (group.key.clone(), group.least())).collect::<Vec<_>>()
        {
            self.hosts.forget(&key);
            self.comparisons.remove(&key);
            self.actions.push(Action::Send(key.0, StepOrder::Forget { mesh: key.1, count }));
            self.is_urgent = true;
        }
        Ok(())
    }

    /// Whether a running cell has launched, and has not stalled since.
    pub fn is_launching(&self, cell: CellId, now: Instant) -> bool {
        self.watches.get(&cell).is_some_and(|watch| watch.pace.is_launching(now))
    }

    /// ` (data.py:41 in read_batch)`, or nothing where that is not known.
    pub fn whereabouts(&self, cell: &CellView) -> String {
        self.watches.get(&cell.id).map(|watch| watch.pace.whereabouts(&cell.pending)).unwrap_or_default()
    }

    /// What a running cell waits for, if that is worth a line.
    pub fn progress(&self, cell: &CellView, now: Instant) -> Option<String> {
        let Watch { meeting, pace, .. } = self.watches.get(&cell.id)?;
        let is_looping = || self.hosts.among(&cell.pending).any(|(_, state)| state.is_looping);
        if !(meeting.is_stopping() && (pace.has_launched() || is_looping())) {
            return pace.stall(cell, &self.hosts, now);
        }
        let awaited = meeting.awaited(cell, &self.hosts);
        let whom = if awaited.is_empty() || awaited == cell.pending {
            String::new()
        } else {
            format!(", waiting for {}", awaited.named())
        };
        Some(format!(
            "Stopping together at the end of the loop's pass{whom}. A second interrupt stops at once, which may leave \
             the hosts out of step."
        ))
    }
}

/// Whether hosts that run one cell began it at different counts. Those behind then agree with the others' earlier
/// launches, which says nothing for what they are about to write.
fn began_apart(group: &Group, cells: &[CellView]) -> bool {
    let mut innermost = cells.iter().filter(|cell| cells.iter().all(|inner| inner.inside != Some(cell.id)));
    let are_apart = |cell: &CellView| {
        let starts: BTreeSet<u64> = group.among(&cell.pending).map(|member| member.count_before(cell.id)).collect();
        starts.len() > 1
    };
    !group.members.iter().any(|member| member.tally.is_background) && innermost.any(are_apart)
}

/// As the hosts that are in the cell have it.
fn guard_of<'a>(cell: CellId, mut states: impl Iterator<Item = &'a StepState>) -> Guard {
    states.find(|state| state.cell == cell).map(|state| state.guard).unwrap_or_default()
}
