//! The two ways in which the controller has hosts do a step of its own: as a cell, or beside whatever runs.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tpukernel_base::{Error, Rank, Ranks, Result, fold_equal};
use tpukernel_wire::protocol::{Aside, CellId, Down, Json, Life, Task, Value, Verdict, read_values};
use tpukernel_wire::to_json;

use super::Scene;
use crate::hosts::Host;
use crate::io::ticket;
use crate::journal::Submission;

/// With `now`, it runs at the next boundary of a running cell.
pub fn call(scene: &mut Scene, name: &str, arguments: serde_json::Value, targets: Ranks, now: bool) -> Result<CellId> {
    let task = Task::Call { name: name.into(), arguments: Json::of(&arguments) };
    let submission = Submission { chore: true, now, ..Submission::new(task, targets) };
    scene.cells.submit(scene.step, scene.hosts, submission, Vec::new())
}

/// Of a call that has ended.
pub fn values(scene: &mut Scene, id: CellId) -> Result<Vec<Value>> {
    match scene.cells.get(id).and_then(|cell| cell.ending()) {
        Some(ending) if ending.verdict == Verdict::Ok => Ok(scene.cells.take_values(id).0),
        ending => Err(Error::new(ending.and_then(|it| it.error.as_ref()).map_or("it failed", |error| &error.evalue))),
    }
}

#[derive(Deserialize)]
struct Failed {
    failure: String,
}

/// A step of a save gives its failure as a value, so that the user's own last error stays the last.
pub fn unless_failed<T: DeserializeOwned>(values: &[Value], expected: &Ranks) -> Result<Vec<(Ranks, T)>> {
    let failure = |value: &Value| Some(format!("{} {}", value.ranks.label(), value.value.parse::<Failed>()?.failure));
    if let Some(failure) = values.iter().find_map(failure) {
        return Err(Error::new(failure));
    }
    if values.iter().map(|value| value.ranks.len()).sum::<usize>() < expected.len() {
        return Err(Error::new("not every host has answered"));
    }
    read_values(values)
}

#[derive(Debug)]
pub struct Asking {
    question: u64,
    asked: Ranks,
    /// The worker that is to answer for each rank.
    awaited: BTreeMap<Rank, String>,
    answers: BTreeMap<Rank, Json>,
}

impl Asking {
    pub fn start(scene: &mut Scene, name: &str, arguments: serde_json::Value, asked: Ranks) -> Self {
        let (question, mut awaited) = (ticket(), BTreeMap::new());
        let order = to_json(&Down::Aside(Aside { question, name: name.into(), arguments: Json::of(&arguments) }));
        for rank in asked.iter() {
            awaited.insert(rank, scene.hosts.get(rank).map(|host| host.worker().uuid.clone()).unwrap_or_default());
            scene.hosts.send_encoded(rank, order.clone(), Vec::new());
        }
        Self { question, asked, awaited, answers: BTreeMap::new() }
    }

    /// Says whether that was the last answer that it waited for.
    pub fn take_answer(&mut self, question: u64, rank: Rank, answer: &Option<Json>) -> bool {
        if question != self.question || self.awaited.remove(&rank).is_none() {
            return false;
        }
        self.answers.extend(answer.clone().map(|answer| (rank, answer)));
        self.awaited.is_empty()
    }

    /// `None` while it goes on.
    pub fn outcome<T: DeserializeOwned>(&self, scene: &Scene) -> Option<Result<Vec<(Ranks, T)>>> {
        let may_answer = |host: &Host, worker: &String| {
            let is_same = host.worker().uuid == *worker && !matches!(host.worker().life, Life::Dead(_));
            is_same && host.is_ours() && !host.is_gone() && host.given_up(scene.step.now).is_none()
        };
        let has_gone =
            |(rank, worker): &(&Rank, &String)| scene.hosts.get(**rank).is_none_or(|it| !may_answer(it, worker));
        let gone: Ranks = self.awaited.iter().filter(has_gone).map(|(rank, _)| *rank).collect();
        if !gone.is_empty() {
            return Some(Err(Error::new(format!("{} went away meanwhile", gone.named()))));
        }
        self.awaited.is_empty().then(|| {
            let values = fold_equal(self.answers.clone()).into_iter();
            let values: Vec<Value> = values.map(|(ranks, value)| Value { ranks, value, buffers: 0 }).collect();
            unless_failed(&values, &self.asked)
        })
    }
}
