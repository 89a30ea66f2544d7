//! How fast a cell launches, and where its hosts are when it doesn't.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::text::duration;
use tpukernel_base::{Rank, Ranks};
use tpukernel_protocol::StepOrder;

use crate::hosts::{Hosts, total};
use crate::messages::{list, sides};
use crate::view::{Action, CellView};

const LOCATE_EVERY: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_secs(10);

/// Of one cell.
#[derive(Debug, Default)]
pub struct Pace {
    /// The sum of its hosts' launches in it, and when that last grew.
    launches: u64,
    moved: Option<Instant>,
    longest_gap: Duration,
    locate_at: Option<Instant>,
    places: BTreeMap<Rank, String>,
}

impl Pace {
    pub fn has_launched(&self) -> bool {
        self.moved.is_some()
    }

    /// At least `least`, and well above the cell's usual time between launches.
    pub fn patience(&self, least: Duration) -> Duration {
        least.max(4 * self.longest_gap)
    }

    pub fn is_quiet_for(&self, least: Duration, now: Instant) -> bool {
        self.moved.is_some_and(|moved| now >= moved + self.patience(least))
    }

    pub fn is_launching(&self, now: Instant) -> bool {
        self.has_launched() && !self.is_quiet_for(STALL, now)
    }

    pub fn take_place(&mut self, rank: Rank, place: String) {
        self.places.insert(rank, place);
    }

    pub fn advance(&mut self, cell: &CellView, hosts: &Hosts, now: Instant, actions: &mut Vec<Action>) {
        let states = hosts.among(&cell.targets).filter(|(_, state)| state.cell == cell.id);
        let tallies = states.flat_map(|(_, state)| &state.meshes);
        let launches = tallies
            .fold(0, |sum: u64, tally| sum.saturating_add(tally.in_cell).saturating_add(tally.inside.is_some().into()));
        if launches > self.launches {
            let gap = self.moved.replace(now).map_or(Duration::ZERO, |moved| now - moved);
            (self.launches, self.longest_gap) = (launches, self.longest_gap.max(gap));
        }
        let is_awaited = cell.pending != cell.targets || cell.waiting.is_some();
        if cell.pending.is_empty() || !(is_awaited || self.is_quiet_for(STALL - 2 * LOCATE_EVERY, now)) {
            (self.locate_at, self.places) = (None, BTreeMap::new());
        } else if now >= *self.locate_at.get_or_insert(now + LOCATE_EVERY) {
            self.locate_at = Some(now + LOCATE_EVERY);
            actions.push(Action::Send(cell.pending.clone(), StepOrder::Locate {}));
        }
    }

    /// ` (data.py:41 in read_batch)`, or nothing where that is not known.
    pub fn whereabouts(&self, ranks: &Ranks) -> String {
        let known = self.places.iter().filter(|(rank, _)| ranks.contains(**rank));
        match &sides(known.map(|(rank, place)| (*rank, place)))[..] {
            [] => String::new(),
            [(_, place)] => format!(" ({place})"),
            sides => format!(" ({})", list(sides, "; ", |_, ranks, place| format!("{} at {place}", ranks.named()))),
        }
    }

    /// Says whether one host or all have held the cell up, once it has made no launch for a while.
    pub fn stall(&self, cell: &CellView, hosts: &Hosts, now: Instant) -> Option<String> {
        let quiet = now - self.moved.filter(|_| self.is_quiet_for(STALL, now))?;
        let begun = |rank| {
            let state = hosts.get(rank)?;
            Some(total(state).saturating_add(state.meshes.iter().any(|tally| tally.inside.is_some()).into()))
        };
        let least = cell.pending.iter().filter_map(begun).min();
        let mut odd: Ranks = cell.pending.iter().filter(|rank| begun(*rank) == least).collect();
        let places = sides(self.places.iter().map(|(rank, place)| (*rank, place)));
        if let (true, [(fewest, _), (most, _)]) = (odd == cell.pending, &places[..])
            && fewest.len() < most.len()
        {
            odd = fewest.clone();
        }
        // In whole tens of seconds, so that the line changes seldom.
        let opening = format!("No launch for {}", duration(Duration::from_secs(quiet.as_secs() / 10 * 10)));
        Some(match odd == cell.pending {
            true => format!("{opening}, on any host: none is behind the others{}", self.whereabouts(&odd)),
            false => format!("{opening}: the others wait for {}{}", odd.named(), self.whereabouts(&odd)),
        })
    }
}
