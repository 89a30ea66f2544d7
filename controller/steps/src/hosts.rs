//! Each host's last report, and the groups of hosts that share a mesh.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tpukernel_base::{Rank, Ranks};
use tpukernel_protocol::{CellId, Launch, Mark, MeshId, StepState, Tally};

const RATE_WINDOW: Duration = Duration::from_secs(2);

static NO_LAUNCHES: LazyLock<Tally> = LazyLock::new(Tally::default);

#[derive(Debug, Clone, PartialEq)]
pub struct Launches {
    pub count: u64,
    pub per_second: f64,
    /// The one that the host is in, else its last.
    pub latest: Option<Launch>,
    pub is_inside: bool,
    /// It has launched within the last second.
    pub is_moving: bool,
}

#[derive(Debug)]
struct Host {
    state: StepState,
    /// The count at two earlier times, a window apart, the older first.
    samples: [(Instant, u64); 2],
    moved: Instant,
}

#[derive(Debug, Default)]
pub struct Hosts(BTreeMap<Rank, Host>);

/// Each member's answer for one count.
pub type Marks = BTreeMap<Rank, Mark>;

/// Names a group for as long as its members stay.
pub type GroupKey = (Ranks, MeshId);

#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub rank: Rank,
    pub state: &'a StepState,
    pub tally: &'a Tally,
}

/// The hosts of one mesh that have reported.
#[derive(Debug)]
pub struct Group<'a> {
    pub key: GroupKey,
    /// In the order of their ranks.
    pub members: Vec<Member<'a>>,
    /// How many processes the mesh has. Some may be dead, or not of this slice.
    pub size: usize,
}

impl<'a> Member<'a> {
    pub fn of(mesh: MeshId, rank: Rank, state: &'a StepState) -> Self {
        Self { rank, state, tally: state.meshes.iter().find(|tally| tally.mesh == mesh).unwrap_or(&NO_LAUNCHES) }
    }

    /// With the one that has not returned.
    pub fn begun(&self) -> u64 {
        self.tally.count.saturating_add(self.tally.inside.is_some().into())
    }

    pub fn count_before(&self, cell: CellId) -> u64 {
        self.tally.count.saturating_sub(if self.state.cell == cell { self.tally.in_cell } else { 0 })
    }

    pub fn has_launched_in(&self, cell: CellId) -> bool {
        self.state.cell == cell && self.begun() > self.count_before(cell)
    }
}

impl<'a> Group<'a> {
    pub fn ranks(&self) -> &Ranks {
        &self.key.0
    }

    pub fn mesh(&self) -> MeshId {
        self.key.1
    }

    pub fn among<'b>(&'b self, ranks: &'b Ranks) -> impl Iterator<Item = &'b Member<'a>> + Clone {
        self.members.iter().filter(|member| ranks.contains(member.rank))
    }

    pub fn lacks_members(&self) -> bool {
        self.members.len() < self.size
    }

    pub fn least(&self) -> u64 {
        self.members.iter().map(|member| member.tally.count).min().unwrap_or(0)
    }

    pub fn is_even_among(&self, ranks: &Ranks) -> bool {
        self.among(ranks).map(Member::begun).collect::<BTreeSet<_>>().len() <= 1
    }
}

pub fn total(state: &StepState) -> u64 {
    state.meshes.iter().fold(0, |sum, tally| sum.saturating_add(tally.count))
}

impl Hosts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, rank: Rank) -> Option<&StepState> {
        self.0.get(&rank).map(|host| &host.state)
    }

    pub fn among<'a>(&'a self, ranks: &'a Ranks) -> impl Iterator<Item = (Rank, &'a StepState)> + Clone {
        ranks.runs().flat_map(|run| self.0.range(run)).map(|(rank, host)| (*rank, &host.state))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &StepState)> + Clone {
        self.0.iter().map(|(rank, host)| (*rank, &host.state))
    }

    pub fn insert(&mut self, rank: Rank, state: StepState, now: Instant) {
        let sample = (now, total(&state));
        let samples = match self.0.get(&rank).map(|host| host.samples) {
            Some([_, newer]) if now >= newer.0 + RATE_WINDOW => [newer, sample],
            Some(samples) => samples,
            None => [sample; 2],
        };
        let moved = self.0.get(&rank).filter(|host| total(&host.state) == sample.1).map_or(now, |host| host.moved);
        self.0.insert(rank, Host { state, samples, moved });
    }

    pub fn remove(&mut self, rank: Rank) {
        self.0.remove(&rank);
    }

    /// Does here what the hosts will when they are told to forget.
    pub fn forget(&mut self, (ranks, mesh): &GroupKey) {
        let hosts = self.0.iter_mut().filter(|(rank, _)| ranks.contains(**rank));
        for tally in hosts.flat_map(|(_, host)| &mut host.state.meshes).filter(|tally| tally.mesh == *mesh) {
            tally.hash = 0;
        }
    }

    pub fn launches(&self, rank: Rank, now: Instant) -> Option<Launches> {
        let Host { state, samples: [(since, before), _], moved } = self.0.get(&rank)?;
        let (count, seconds) = (total(state), now.saturating_duration_since(*since).as_secs_f64());
        let is_current = now < *moved + 2 * RATE_WINDOW && seconds > 0.0;
        let inside = state.meshes.iter().find_map(|tally| tally.inside.as_ref());
        state.is_watching.then(|| Launches {
            count,
            per_second: if is_current { count.saturating_sub(*before) as f64 / seconds } else { 0.0 },
            latest: inside.or_else(|| state.meshes.first()?.last.as_ref()).cloned(),
            is_inside: inside.is_some(),
            is_moving: now < *moved + Duration::from_secs(1),
        })
    }

    /// Gives each host the name of its framework's world. Hosts may spell their coordinator's address differently,
    /// which does not matter once all `hosts` of the slice have shown different process indexes.
    pub fn world_of(&self, hosts: usize) -> impl Fn(&StepState) -> &str + use<> {
        let is_one = self.iter().filter_map(|(_, state)| state.process).collect::<BTreeSet<_>>().len() == hosts;
        move |state| if is_one { "" } else { &state.world }
    }

    pub fn groups(&self, hosts: usize) -> Vec<Group<'_>> {
        let (world_of, mut groups) = (self.world_of(hosts), Vec::new());
        let mut meshes: BTreeMap<(Option<&str>, MeshId), &Ranks> = BTreeMap::new();
        let mut by_process = BTreeMap::new();
        for (rank, state) in self.iter().filter(|(_, state)| state.is_watching) {
            by_process.extend(state.process.map(|process| ((world_of(state), process, rank), state)));
            for tally in &state.meshes {
                if tally.processes.len() > 1 {
                    meshes.insert(((!tally.is_of_ranks).then(|| world_of(state)), tally.mesh), &tally.processes);
                } else {
                    let members = vec![Member { rank, state, tally }];
                    groups.push(Group { key: (Ranks::one(rank), tally.mesh), members, size: 1 });
                }
            }
        }
        for ((world, mesh), processes) in meshes {
            let mut members: Vec<Member> = match world {
                Some(world) => processes
                    .runs()
                    .flat_map(|run| by_process.range((world, *run.start(), 0)..=(world, *run.end(), Rank::MAX)))
                    .map(|((.., rank), state)| Member::of(mesh, *rank, state))
                    .collect(),
                None => self
                    .among(processes)
                    .filter(|(_, state)| state.is_watching)
                    .map(|(rank, state)| Member::of(mesh, rank, state))
                    .collect(),
            };
            members.sort_by_key(|member| member.rank);
            let key = (members.iter().map(|member| member.rank).collect(), mesh);
            groups.push(Group { key, members, size: processes.len() });
        }
        groups
    }
}
