//! What the user reads, cases that the simulation does not reach, and reports that make no sense.

use std::time::{Duration, Instant};

use fastrand::Rng;
use tpukernel_base::{Rank, Ranks};
use tpukernel_protocol::{HostValues, Launch, Mark, RoundPhase, RoundState, StepOrder, StepReport, StepState, Tally};
use tpukernel_steps::{Action, CellView, Steps, Waiting};

const CELL: u64 = 7;

/// Hosts on one mesh, which answer at once.
struct Slice {
    steps: Steps,
    now: Instant,
    cell: CellView,
    /// The names of what each has launched.
    launched: Vec<Vec<&'static str>>,
    /// Hosts don't remember their hashes before this count.
    forgotten: u64,
    silent: Ranks,
}

impl Slice {
    /// Every host has finished the cell.
    fn new(hosts: u32, launched: impl Fn(Rank) -> Vec<&'static str>) -> Self {
        let now = Instant::now();
        let mut slice = Self {
            steps: Steps::new(0, Ranks::default(), now),
            now,
            cell: CellView { id: CELL, targets: Ranks::all(hosts), ..CellView::default() },
            launched: (0..hosts).map(launched).collect(),
            forgotten: 0,
            silent: Ranks::default(),
        };
        (0..hosts).for_each(|rank| slice.report(rank, slice.state(rank)));
        slice
    }

    fn mark(&self, rank: Rank, count: u64) -> Mark {
        let names = &self.launched[rank as usize];
        let launch = |number: u64| {
            let name = names.get(number.checked_sub(1)? as usize)?;
            let times = names[..number as usize].iter().filter(|each| *each == name).count() as u64;
            Some(Launch { name: name.to_string(), place: "In[7], line 2".into(), times })
        };
        let bytes = names[..count as usize].iter().flat_map(|name| name.bytes());
        let hash = bytes.fold(0, |hash: u64, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
        let (hash, in_cell) = (Some(hash).filter(|_| count >= self.forgotten), launch(names.len() as u64));
        Mark { mesh: 0, count, hash, launch: launch(count), next: launch(count + 1), in_cell: Vec::from_iter(in_cell) }
    }

    fn state(&self, rank: Rank) -> StepState {
        let count = self.launched[rank as usize].len() as u64;
        let (processes, hash) = (Ranks::all(self.launched.len() as u32), self.mark(rank, count).hash.unwrap());
        let meshes = vec![Tally { processes, count, hash, in_cell: count, ..Tally::default() }];
        StepState { is_watching: true, process: Some(rank), cell: CELL, meshes, is_final: true, ..Default::default() }
    }

    fn report(&mut self, rank: Rank, state: StepState) {
        self.steps.take_report(rank, StepReport::State(state.into()), self.now);
    }

    fn advance(&mut self) -> Vec<Action> {
        self.now += Duration::from_millis(50);
        self.steps.advance(std::slice::from_ref(&self.cell), self.launched.len(), self.now)
    }

    /// Why the cell is out of step, if it is when it may end.
    fn fault(&mut self) -> Option<String> {
        while !self.steps.is_settled(CELL) {
            for action in self.advance() {
                match action {
                    Action::OutOfStep { why, .. } => return Some(why),
                    Action::Send(ranks, StepOrder::Mark { count, .. }) => self.answer(&ranks, count),
                    _ => {}
                }
            }
        }
        None
    }

    fn answer(&mut self, ranks: &Ranks, count: u64) {
        for rank in ranks.without(&self.silent).iter() {
            if count <= self.launched[rank as usize].len() as u64 {
                self.steps.take_report(rank, StepReport::Mark(self.mark(rank, count).into()), self.now);
            }
        }
    }

    #[track_caller]
    fn assert_fault(&mut self, opening: &str) {
        let why = self.fault().expect("a fault");
        assert!(why.starts_with(opening), "{why}");
    }
}

fn one_more_on_rank_3(rank: Rank) -> Vec<&'static str> {
    vec!["mean"; 5 + usize::from(rank == 3)]
}

fn another_sixth_on_rank_3(rank: Rank) -> Vec<&'static str> {
    (1..=2000).map(|number| if (rank, number) == (3, 6) { "sum" } else { "mean" }).collect()
}

#[test]
fn a_process_group_goes_by_ranks_whatever_jax_calls_its_hosts() {
    for process in [|_| None, |rank| Some(3 - rank)] as [fn(Rank) -> Option<u32>; 2] {
        let mut slice = Slice::new(4, |rank| vec!["all_reduce"; [0, 0, 5, 6][rank as usize]]);
        for rank in 0..4 {
            let mut state = StepState { process: process(rank), ..slice.state(rank) };
            state.meshes.retain(|_| rank >= 2);
            for tally in &mut state.meshes {
                (tally.processes, tally.is_of_ranks) = ([2, 3].into_iter().collect(), true);
            }
            slice.report(rank, state);
        }
        slice.assert_fault("rank 2 launched all_reduce (In[7], line 2) 5 times, rank 3 6 times.");
    }
}

#[test]
fn a_host_that_began_behind_writes_only_once_the_others_have_left_the_cell() {
    let mut slice = Slice::new(2, |_| vec!["mean"]);
    slice.cell.pending = Ranks::all(2);
    for (rank, in_cell, awaited) in [(0, 0, None), (1, 1, Some(1))] {
        let mut state = StepState { is_final: false, ..slice.state(rank) };
        (state.meshes[0].in_cell, state.meshes[0].awaited) = (in_cell, awaited);
        slice.report(rank, state);
    }
    let releases = |action: &Action| matches!(action, Action::Send(_, StepOrder::Agreed { .. }));
    assert!(!slice.advance().iter().any(releases));
    slice.cell.pending = Ranks::one(1);
    assert!(slice.advance().iter().any(releases));
}

#[test]
fn an_extra_launch_is_named_with_its_line_and_ranks() {
    for (hosts, others) in [(4, "0-2"), (64, "0-2,4-63")] {
        let opening = format!("rank 3 launched mean (In[7], line 2) 6 times, ranks {others} 5 times.\nLaunch 6 is");
        Slice::new(hosts, one_more_on_rank_3).assert_fault(&opening);
    }
}

#[test]
fn the_first_launch_that_differs_is_named_on_each_side() {
    Slice::new(64, another_sixth_on_rank_3)
        .assert_fault("launch 6 differs: rank 3 launched sum (In[7], line 2), ranks 0-2,4-63 mean (In[7], line 2).");
}

#[test]
fn many_sides_make_a_short_message() {
    let why = Slice::new(64, |rank| vec!["mean"; 1 + rank as usize]).fault().unwrap();
    assert!(why.contains("and 60 more hosts otherwise") && why.len() < 500, "{why}");
}

#[test]
fn a_difference_whose_start_cannot_be_found_fails_the_cell_and_blames_no_launch() {
    let opening = "ranks 0-3 launched different programs, at launch";
    Slice { silent: Ranks::one(3), ..Slice::new(4, another_sixth_on_rank_3) }.assert_fault(opening);
    Slice { forgotten: 100, ..Slice::new(4, another_sixth_on_rank_3) }.assert_fault(opening);
}

#[test]
fn a_host_that_has_gone_on_to_another_cell_is_judged_as_it_finished() {
    let mut slice = Slice::new(4, one_more_on_rank_3);
    slice.report(3, StepState { cell: CELL + 1, is_final: false, ..slice.state(3) });
    slice.assert_fault("rank 3 launched mean (In[7], line 2) 6 times");
}

#[test]
fn the_old_count_of_a_host_that_was_given_up_is_no_fault() {
    let mut slice = Slice::new(4, |rank| vec!["mean"; if rank == 3 { 2 } else { 5 }]);
    (slice.silent, slice.cell.has_silent_host) = (Ranks::one(3), true);
    assert_eq!(slice.fault(), None);
}

#[test]
fn a_report_from_each_of_many_hosts_brings_few_looks_at_them_all() {
    let mut slice = Slice::new(2048, |_| vec!["mean"]);
    slice.advance();
    assert!(slice.steps.knows_of_finish(CELL));
    let (round, mut looks) = (Some(RoundState { number: 0, phase: RoundPhase::Held }), 0);
    for rank in 0..2048 {
        slice.report(rank, StepState { round, ..slice.state(rank) });
        if slice.steps.is_urgent() {
            slice.advance();
            looks += 1;
        }
    }
    assert!((1..=64).contains(&looks), "{looks}");
}

fn number(dice: &mut Rng) -> u64 {
    [0, 1, 2, 3, CELL, u64::MAX - 1, u64::MAX][dice.usize(..7)]
}

fn launch(dice: &mut Rng) -> Option<Launch> {
    dice.bool().then(|| Launch { name: String::new(), place: dice.u8(..2).to_string(), times: number(dice) })
}

fn senseless_state(dice: &mut Rng) -> Box<StepState> {
    let tally = |dice: &mut Rng| Tally {
        mesh: dice.u32(..2),
        processes: Ranks::all([0, 1, 3, Ranks::LIMIT][dice.usize(..4)]),
        is_of_ranks: dice.bool(),
        count: number(dice),
        hash: dice.u64(..2),
        in_cell: number(dice),
        last: launch(dice),
        inside: launch(dice),
        is_background: dice.u8(..9) == 0,
        awaited: dice.bool().then(|| number(dice)),
    };
    let phases = [RoundPhase::Held, RoundPhase::Coming, RoundPhase::Arrived, RoundPhase::Stopped, RoundPhase::Left];
    let digests = vec![(number(dice), number(dice)); dice.usize(..3)];
    Box::new(StepState {
        is_watching: dice.u8(..9) > 0,
        process: [None, Some(0), Some(1), Some(2), Some(u32::MAX)][dice.usize(..5)],
        cell: if dice.bool() { CELL } else { dice.u64(..) },
        meshes: (0..dice.u8(..4)).map(|_| tally(dice)).collect(),
        values: vec![HostValues { call: dice.u32(..3), name: String::new(), place: String::new(), digests }],
        round: dice.bool().then(|| RoundState { number: number(dice), phase: phases[dice.usize(..5)] }),
        is_looping: dice.bool(),
        is_final: dice.bool(),
        ..StepState::default()
    })
}

#[test]
fn senseless_reports_neither_panic_nor_pile_up() {
    for seed in 0..30 {
        let (dice, mut slice) = (&mut Rng::with_seed(seed), Slice::new(3, |_| Vec::new()));
        slice.cell.waiting = dice.bool().then_some(Waiting { cell: CELL + 1, since: slice.now });
        for _ in 0..if seed == 0 { 5000 } else { 200 } {
            let (count, hash) = (number(dice), dice.bool().then(|| dice.u64(..2)));
            let (next, in_cell) = (launch(dice), Vec::from_iter(launch(dice)));
            let report = match dice.u8(..8) {
                0 => StepReport::Resumed(dice.bool().then(|| senseless_state(dice))),
                1..4 => StepReport::Mark(Mark { mesh: 0, count, hash, launch: launch(dice), next, in_cell }.into()),
                _ => StepReport::State(senseless_state(dice)),
            };
            slice.steps.take_report(dice.u32(..3), report, slice.now);
            slice.cell.pending = Ranks::all(dice.u32(..4));
            match dice.u8(..60) {
                0 => _ = slice.steps.interrupt(&slice.cell, slice.now),
                1 => _ = slice.steps.dismiss(),
                2 => _ = slice.steps.advance(&[], 3, slice.now),
                _ => _ = slice.advance(),
            }
            slice.steps.warnings(&Ranks::default(), &Ranks::one(0), slice.now);
            slice.steps.progress(&slice.cell, slice.now);
        }
        let size = format!("{:?}", slice.steps).len();
        assert!(size < 30_000, "it holds {size} characters");
    }
}
