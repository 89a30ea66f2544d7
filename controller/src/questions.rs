//! Requests whose one answer has to wait for something: stacks, completions, restarts, and at times the status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tpukernel_base::{Rank, Ranks, fold_equal};
use tpukernel_steps::Launches;
use tpukernel_wire::protocol::{CellId, Down, HostState, Json, Launch, Query, Reply, Value};
use tpukernel_wire::{Frames, to_json};

use crate::clients::Caller;
use crate::guard::Guard;
use crate::hosts::{Fitness, Hosts, Presence, START_GRACE, Unfit};
use crate::io::ticket;
use crate::keeping;

const HOSTS_PATIENCE: Duration = Duration::from_secs(4);
/// How long the status of a fresh slice waits to learn whether there is an `--init` file.
const STATUS_PATIENCE: Duration = Duration::from_millis(100);

pub enum Kind {
    Stacks(Ranks),
    Query,
    /// With how long its targets may take.
    Peek(Ranks, Duration),
    Restart,
    /// With the last cell before it, and the hosts that have nothing to keep.
    Keep(CellId, Ranks),
    Status,
}

pub struct Question {
    pub caller: Caller,
    pub kind: Kind,
    pub answers: BTreeMap<Rank, Json>,
    /// A peek's answer may come with one.
    pub buffers: BTreeMap<Rank, Bytes>,
    awaited: BTreeSet<Rank>,
    since: Instant,
}

#[derive(Default)]
pub struct Questions {
    open: BTreeMap<u64, Question>,
    last: u64,
}

fn ours_in<'a>(hosts: &'a Hosts, targets: &'a Ranks, states: &'a [HostState]) -> impl Iterator<Item = Rank> + 'a {
    targets.iter().filter(|rank| hosts.get(*rank).is_some_and(|host| host.is_ours() && states.contains(&host.state())))
}

/// A host that was only just cut off will get the question when it is back.
fn can_answer_peek(hosts: &Hosts, rank: Rank, now: Instant) -> bool {
    let is_alive = hosts.get(rank).is_some_and(|host| host.is_ours() && !host.is_starting());
    is_alive && !matches!(hosts.fitness(rank, now), Fitness::Unfit(unfit) if !matches!(unfit, Unfit::Stuck(_)))
}

pub fn fold_peeks(targets: &Ranks, answers: BTreeMap<Rank, Json>, with_buffer: Ranks) -> Reply {
    let silent = targets.without(&answers.keys().copied().collect());
    let values = fold_equal(answers).into_iter().map(|(ranks, value)| Value { ranks, value, buffers: 0 });
    Reply::Peeked { values: values.collect(), silent, with_buffer }
}

impl Questions {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether a client is in the middle of a restart.
    pub fn has_restart(&self) -> bool {
        self.open.values().any(|question| matches!(question.kind, Kind::Restart | Kind::Keep(..)))
    }

    /// When the latest of them was asked.
    pub fn newest(&self) -> Option<Instant> {
        self.open.values().next_back().map(|question| question.since)
    }

    /// Opens a question, and returns its number.
    pub fn open(&mut self, caller: Caller, kind: Kind, awaited: BTreeSet<Rank>, now: Instant) -> u64 {
        // A new controller must not take an answer to the old one's question for its own.
        self.last = self.last.max(ticket() >> 8) + 1;
        self.open.insert(
            self.last,
            Question { caller, kind, answers: BTreeMap::new(), buffers: BTreeMap::new(), awaited, since: now },
        );
        self.last
    }

    pub fn ask_for_stacks(&mut self, hosts: &mut Hosts, caller: Caller, targets: Ranks, now: Instant) {
        let awaited: BTreeSet<Rank> = ours_in(hosts, &targets, &[HostState::Idle, HostState::Busy]).collect();
        let question = self.open(caller, Kind::Stacks(targets), awaited.clone(), now);
        awaited.into_iter().for_each(|rank| hosts.send(rank, &Down::Stack { question }, Vec::new()));
    }

    pub fn ask_one_host(&mut self, hosts: &mut Hosts, caller: Caller, targets: &Ranks, query: Query, now: Instant) {
        let idle = ours_in(hosts, targets, &[HostState::Idle]).next();
        let question = self.open(caller, Kind::Query, idle.into_iter().collect(), now);
        if let Some(rank) = idle {
            hosts.send(rank, &Down::Query { question, query }, Vec::new());
        }
    }

    pub fn peek(
        &mut self,
        hosts: &mut Hosts,
        caller: Caller,
        targets: Ranks,
        query: Query,
        seconds: u32,
        now: Instant,
    ) {
        let awaited: BTreeSet<Rank> = targets.iter().filter(|rank| can_answer_peek(hosts, *rank, now)).collect();
        let kind = Kind::Peek(targets, Duration::from_secs(seconds.into()));
        let order = to_json(&Down::Peek { question: self.open(caller, kind, awaited.clone(), now), query });
        awaited.into_iter().for_each(|rank| hosts.send_encoded(rank, order.clone(), Vec::new()));
    }

    /// Says whether that was the last answer that its question waited for.
    pub fn take_answer(&mut self, number: u64, rank: Rank, answer: Option<Json>, buffers: Frames) -> bool {
        let Some(question) = self.open.get_mut(&number) else { return false };
        question.awaited.remove(&rank);
        question.answers.extend(answer.map(|answer| (rank, answer)));
        question.buffers.extend(buffers.into_iter().next().map(|buffer| (rank, buffer)));
        question.awaited.is_empty()
    }

    /// The questions that are to be answered now. `awaits_init` says whether what was asked at some time has yet to
    /// learn if an `--init` file will run.
    pub fn take_due(&mut self, hosts: &Hosts, now: Instant, awaits_init: impl Fn(Instant) -> bool) -> Vec<Question> {
        let are_starting = || hosts.iter().any(|(_, host)| host.fitness(now) == Fitness::Wait);
        let is_due = |Question { kind, awaited, since, .. }: &Question| match kind {
            Kind::Stacks(_) | Kind::Query => awaited.is_empty() || now >= *since + HOSTS_PATIENCE,
            Kind::Peek(_, patience) => {
                now >= *since + *patience || !awaited.iter().any(|rank| can_answer_peek(hosts, *rank, now))
            }
            Kind::Restart => !(awaits_init(*since) || are_starting()) || now >= *since + START_GRACE,
            Kind::Keep(..) => {
                let has_failed =
                    |rank: &Rank| hosts.has_lost_variables(*rank) || keeping::obstacle(hosts, *rank, now).is_some();
                awaited.is_empty() || awaited.iter().any(has_failed)
            }
            Kind::Status => !awaits_init(*since) || now >= *since + STATUS_PATIENCE,
        };
        self.open.extract_if(.., |_, question| is_due(question)).map(|(_, question)| question).collect()
    }
}

/// The smallest group comes first: in a hang, the odd host is the one to look at.
pub fn fold_stacks(
    hosts: &Hosts,
    guard: &Guard,
    now: Instant,
    targets: &Ranks,
    answers: &BTreeMap<Rank, Json>,
) -> String {
    let describe = |rank: Rank| {
        let answer = answers.get(&rank).and_then(Json::parse::<String>);
        answer.unwrap_or_else(|| match hosts.get(rank) {
            None => Unfit::Missing.reason(),
            Some(host) if !host.is_ours() => "runs ipyparallel's engine, which can't show its stack".into(),
            Some(host) if host.is_starting() && *host.presence() == Presence::Here => "Python is starting".into(),
            Some(host) => host.unfit().map_or("gave no answer".into(), |unfit| unfit.reason()),
        })
    };
    // Hosts that launch as they are asked would each have a number of their own.
    let launch = |rank: Rank| {
        let launches =
            guard.launches(rank, now).filter(|_| hosts.get(rank).is_some_and(|host| host.assignment().is_some()))?;
        let Launch { name, place, .. } = launches.latest.clone()?;
        Some(match launches {
            Launches { is_inside: true, count, .. } => {
                format!("  In launch {}: {name} ({place})", count.saturating_add(1))
            }
            Launches { is_moving: true, .. } => return None,
            Launches { count, .. } => format!("  After launch {count}: {name} ({place})"),
        })
    };
    let whole = |rank| format!("{}\n{}", describe(rank).trim_end(), launch(rank).unwrap_or_default());
    let mut groups = fold_equal(targets.iter().map(|rank| (rank, whole(rank))));
    groups.sort_by_key(|(ranks, _)| ranks.len());
    groups.iter().map(|(ranks, text)| format!("{} {}\n", ranks.label(), text.trim_end())).collect::<Vec<_>>().join("\n")
}
