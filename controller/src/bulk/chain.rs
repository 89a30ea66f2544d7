//! Which host takes a push from which. Each has a part of it from its start, so any can go on from any other.
//!
//! The first of the chain takes it from the controller, and every other from the one before it. A host that holds
//! others up goes to the end. One that two sources have failed takes it straight from the controller too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::{Rank, Ranks};

/// Over this time the hosts' progress is compared.
const PERIOD: Duration = Duration::from_secs(2);
/// A host that gets less than this share of the best rate so far, while its source has more, is slow.
const SLOW_BY: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Controller,
    Host(Rank),
}

#[derive(Debug, Default)]
struct Member {
    bytes: u64,
    /// What it had when the period began.
    began_with: u64,
    /// Its source has not changed since then.
    is_settled: bool,
    source: Option<Source>,
    /// How much the controller has put on its link by now, and had when the period began.
    spooled: (u64, u64),
    /// Its sources that have failed, or were slow.
    setbacks: u32,
    is_straight: bool,
    /// It has not reported in this period.
    is_silent: bool,
}

#[derive(Debug)]
pub struct Chain {
    total: u64,
    order: Vec<Rank>,
    members: BTreeMap<Rank, Member>,
    best_progress: u64,
    period_began: Instant,
    has_changed: bool,
}

impl Chain {
    /// The hosts of `straight` are known to reach no other.
    pub fn new(ranks: &Ranks, straight: &Ranks, total: u64, now: Instant) -> Self {
        let member = |rank| (rank, Member { is_straight: straight.contains(rank), ..Member::default() });
        let order =
            ranks.without(straight).iter().chain(straight.iter().filter(|rank| ranks.contains(*rank))).collect();
        Self {
            total,
            order,
            members: ranks.iter().map(member).collect(),
            best_progress: 0,
            period_began: now,
            has_changed: true,
        }
    }

    pub fn bytes_of(&self, rank: Rank) -> u64 {
        self.members.get(&rank).map_or(0, |member| member.bytes)
    }

    pub fn source_of(&self, rank: Rank) -> Option<Rank> {
        if let Source::Host(source) = self.members.get(&rank)?.source? { Some(source) } else { None }
    }

    /// What the host that is furthest behind has.
    pub fn least(&self) -> u64 {
        self.members.values().map(|member| member.bytes).min().unwrap_or(self.total)
    }

    pub fn straight(&self) -> Ranks {
        self.members.iter().filter(|(_, member)| member.is_straight).map(|(rank, _)| *rank).collect()
    }

    pub fn note_bytes(&mut self, rank: Rank, bytes: u64) {
        if let Some(member) = self.members.get_mut(&rank) {
            (member.bytes, member.is_silent) = (member.bytes.max(bytes.min(self.total)), false);
        }
    }

    pub fn note_spooled(&mut self, rank: Rank, bytes: u64) {
        if let Some(member) = self.members.get_mut(&rank) {
            member.spooled.0 = bytes;
        }
    }

    /// `rank` can't get on with its present source.
    pub fn note_failure(&mut self, rank: Rank) {
        self.set_back(rank, true);
    }

    /// Nobody can tell which end of a link is at fault, so first the source is blamed, and then the host itself.
    fn set_back(&mut self, rank: Rank, has_failed: bool) {
        let Some(member) = self.members.get_mut(&rank) else { return };
        member.setbacks += 1;
        let Some(Source::Host(source)) = member.source else { return self.move_to_the_end(rank) };
        member.source = None;
        member.is_straight = has_failed && member.setbacks > 1;
        let is_first = member.setbacks == 1;
        let blamed = if is_first || (!has_failed && self.bytes_of(source) == self.total) { source } else { rank };
        self.move_to_the_end(blamed);
    }

    fn move_to_the_end(&mut self, rank: Rank) {
        self.order.retain(|each| *each != rank);
        self.order.extend(self.members.contains_key(&rank).then_some(rank));
        self.has_changed = true;
    }

    /// `stays` is told whether a host has it all.
    pub fn retain(&mut self, stays: impl Fn(Rank, bool) -> bool) {
        let before = self.members.len();
        self.members.retain(|rank, member| stays(*rank, member.bytes == self.total));
        if self.members.len() < before {
            self.order.retain(|rank| self.members.contains_key(rank));
            self.has_changed = true;
        }
    }

    fn judge_period(&mut self) {
        let mark = |member: &Member| member.is_settled.then_some(member.began_with);
        let progress = |member: &Member| Some(member.bytes - mark(member)?);
        // A part of a period counts here: the hosts before a slow one may have it all within the first.
        let gains = self.members.values().map(|member| member.bytes - member.began_with);
        self.best_progress = gains.fold(self.best_progress, u64::max);
        let mut setbacks = Vec::new();
        for (rank, member) in self.members.iter().filter(|(_, member)| member.bytes < self.total) {
            let had_more = match member.source {
                Some(Source::Host(source)) => self.members.get(&source).and_then(mark) > Some(member.bytes),
                // If the client is what is slow, nothing waits on the link.
                _ => !member.is_straight && member.spooled.1 > member.bytes,
            };
            // Passing over a source that has it all holds nobody up.
            let may_go_on =
                member.setbacks < 2 || self.source_of(*rank).is_some_and(|it| self.bytes_of(it) == self.total);
            let is_slow = |progress: &u64| progress * SLOW_BY < self.best_progress.max(1);
            match progress(member).filter(is_slow).filter(|_| had_more) {
                _ if member.is_silent => setbacks.push((*rank, None)),
                Some(0) => setbacks.push((*rank, Some(true))),
                Some(_) if may_go_on => setbacks.push((*rank, Some(false))),
                _ => {}
            }
        }
        for member in self.members.values_mut() {
            (member.began_with, member.is_settled, member.is_silent) = (member.bytes, true, true);
            member.spooled.1 = member.spooled.0;
        }
        // Those that are silent go last, and among themselves keep their order.
        setbacks.sort_by_key(|(rank, has_failed)| {
            has_failed.is_none().then(|| self.order.iter().position(|each| each == rank))
        });
        for (rank, has_failed) in setbacks {
            match has_failed {
                Some(has_failed) => self.set_back(rank, has_failed),
                None => self.move_to_the_end(rank),
            }
        }
    }

    /// Returns the hosts that have a new source. `can_serve` says whether another host could reach one.
    pub fn advance(&mut self, now: Instant, can_serve: impl Fn(Rank) -> bool) -> Vec<(Rank, Source)> {
        if now >= self.period_began + PERIOD {
            self.period_began = now;
            self.judge_period();
        }
        let (mut last, mut changes) = (Source::Controller, Vec::new());
        for rank in self.order.iter().filter(|_| self.has_changed) {
            let Some(member) = self.members.get_mut(rank) else { continue };
            let source = if member.is_straight { Source::Controller } else { last };
            if member.bytes < self.total && member.source.replace(source) != Some(source) {
                member.is_settled = false;
                changes.push((*rank, source));
            }
            if !member.is_straight && can_serve(*rank) {
                last = Source::Host(*rank);
            }
        }
        self.has_changed = false;
        changes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOTAL: u64 = 10_000;
    /// What a sound link carries in a tick of 50 ms, so one copy takes 200 ticks.
    const RATE: u64 = 50;

    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Fault {
        None,
        SlowUpload,
        /// Others' connections to it are refused, or go unanswered.
        Refuses,
        Swallows,
        ReachesNobody,
        /// For 100 ticks from the 30th.
        Freezes,
        Dies,
    }

    /// Returns the tick in which each living host had it all, and how much the controller has sent.
    fn simulate(faults: &[Fault]) -> (BTreeMap<Rank, u32>, u64) {
        let (start, ranks) = (Instant::now(), Ranks::all(faults.len() as u32));
        let mut chain = Chain::new(&ranks, &Ranks::default(), TOTAL, start);
        let (mut sources, mut held, mut done, mut sent) = (BTreeMap::new(), vec![0; faults.len()], BTreeMap::new(), 0);
        for tick in 0..5000 {
            let fault = |rank: Rank| faults[rank as usize];
            let is_dead = |rank| fault(rank) == Fault::Dies && tick >= 30;
            let is_frozen = |rank| is_dead(rank) || (fault(rank) == Fault::Freezes && (30..130).contains(&tick));
            chain.retain(|rank, _| !is_dead(rank));
            sources.extend(chain.advance(start + Duration::from_millis(50) * tick, |_| true));
            let before = held.clone();
            for (&rank, source) in
                sources.iter().filter(|(rank, _)| !is_frozen(**rank) && before[**rank as usize] < TOTAL)
            {
                let (rate, available) = match *source {
                    Source::Controller => (RATE, TOTAL),
                    Source::Host(from) if fault(from) == Fault::Refuses || fault(rank) == Fault::ReachesNobody => {
                        chain.note_failure(rank);
                        (0, 0)
                    }
                    Source::Host(from) if is_frozen(from) || fault(from) == Fault::Swallows => (0, 0),
                    Source::Host(from) => {
                        (if fault(from) == Fault::SlowUpload { RATE / 20 } else { RATE }, before[from as usize])
                    }
                };
                let more = rate.min(available.saturating_sub(held[rank as usize]));
                held[rank as usize] += more;
                sent += if *source == Source::Controller { more } else { 0 };
                chain.note_bytes(rank, held[rank as usize]);
                done.extend((held[rank as usize] == TOTAL).then_some((rank, tick)));
            }
            if ranks.iter().all(|rank| is_dead(rank) || done.contains_key(&rank)) {
                return (done, sent);
            }
        }
        panic!("{faults:?} never ends: {chain:?}");
    }

    #[test]
    fn the_first_host_gives_way_when_it_is_slow_and_not_when_the_client_is() {
        for (spooled, first) in [(TOTAL, 1), (1010, 0)] {
            let start = Instant::now();
            let mut chain = Chain::new(&Ranks::all(2), &Ranks::default(), TOTAL, start);
            for (period, bytes) in (0..).zip([0, 0, 1000, 1010]) {
                (0..2).for_each(|rank| chain.note_bytes(rank, bytes));
                chain.note_spooled(0, spooled);
                chain.advance(start + PERIOD * period, |_| true);
            }
            assert_eq!(chain.source_of(1 - first), Some(first));
        }
    }

    #[test]
    fn a_slow_host_is_found_though_those_before_it_had_it_all_at_once() {
        let start = Instant::now();
        let mut chain = Chain::new(&Ranks::all(3), &Ranks::default(), TOTAL, start);
        chain.advance(start, |_| true);
        for period in 1..6 {
            chain.note_bytes(0, TOTAL);
            (1..3).for_each(|rank| chain.note_bytes(rank, u64::from(period) * 100));
            chain.note_spooled(1, TOTAL);
            chain.advance(start + PERIOD * period, |_| true);
        }
        assert_ne!(chain.source_of(2), Some(1));
    }

    #[test]
    fn one_bad_host_anywhere_costs_seconds_and_at_most_another_copy() {
        use Fault::*;
        assert_eq!(simulate(&[None; 16]).1, TOTAL);
        for fault in [SlowUpload, Refuses, Swallows, ReachesNobody, Freezes, Dies] {
            for place in 0..16 {
                let (done, sent) =
                    simulate(&Vec::from_iter((0..16).map(|rank| if rank == place { fault } else { None })));
                let last = done.values().max().unwrap();
                assert!(*last < 400 && sent <= 2 * TOTAL, "{fault:?} at {place} took {last} ticks and {sent} bytes");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn every_living_host_gets_it_all_whatever_goes_wrong(kinds in prop::collection::vec(0..7usize, 1..12)) {
            use Fault::*;
            simulate(&Vec::from_iter(kinds.iter().map(|kind| [None, SlowUpload, Refuses, Swallows, ReachesNobody, Freezes, Dies][*kind])));
        }
    }
}
