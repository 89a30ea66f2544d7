//! Puts together what the hosts say of an array or a pytree for `%pxshow`. `engine/worker/looks/show.py` says it.

mod array;
mod heat_map;
mod histogram;
mod layout;
mod leaves;
mod tree;

use serde::Deserialize;
use tpukernel_base::Ranks;

use self::leaves::Leaf;
use crate::pictures::Page;

/// One host's answer.
#[derive(Deserialize)]
pub struct Reduced {
    leaves: Vec<Leaf>,
    /// Leaves beyond the limit.
    left_out: usize,
    /// The value is one array.
    is_array: bool,
    /// Of an array that lies on one host, only the lowest target gives it.
    detail: Option<array::Detail>,
}

pub fn page(expression: &str, answers: &[(Ranks, Reduced)]) -> Page {
    let leaves = leaves::merge(answers.iter().map(|(ranks, reduced)| (ranks, &reduced.leaves[..])));
    let details = Vec::from_iter(answers.iter().filter_map(|(ranks, reduced)| Some((ranks, reduced.detail.as_ref()?))));
    let mut hosts = Ranks::default();
    answers.iter().for_each(|(ranks, _)| hosts.add(ranks));
    match &leaves[..] {
        [only] if !details.is_empty() && answers.iter().all(|(_, reduced)| reduced.is_array) => {
            array::page(expression, only, &details)
        }
        _ => {
            let left_out = answers.iter().map(|(_, reduced)| reduced.left_out).max().unwrap_or(0);
            tree::page(expression, &leaves, &hosts, left_out)
        }
    }
}
