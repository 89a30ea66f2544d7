//! What hosts answer when they write or load variables, and what follows for the slice.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tpukernel_base::text::count;
use tpukernel_base::{Error, Ranks, Result};

use super::Value;

const MOST_NAMED: usize = 12;

pub fn read_values<T: serde::de::DeserializeOwned>(values: &[Value]) -> Result<Vec<(Ranks, T)>> {
    let read = |Value { ranks, value, .. }: &Value| {
        let value = value.parse().ok_or_else(|| Error::new(format!("can't read the answer of {}", ranks.named())))?;
        Ok((ranks.clone(), value))
    };
    values.iter().map(read).collect()
}

/// What one host has written or loaded.
#[derive(Debug, Deserialize)]
pub struct Names {
    names: BTreeSet<String>,
    left_out: BTreeMap<String, String>,
    /// Those with arrays that span hosts, and were made since the hosts were last in step.
    suspects: BTreeSet<String>,
}

#[derive(Debug, Deserialize)]
pub struct Loaded {
    #[serde(flatten)]
    pub names: Names,
    /// Those that were written, and did not load.
    pub unloaded: Vec<String>,
    pub kept_as: Option<String>,
}

/// A name is kept on all hosts that had it, or on none.
#[derive(Debug, Default)]
pub struct Agreed {
    pub names: BTreeSet<String>,
    /// The ranks with each reason.
    pub left_out: BTreeMap<String, BTreeMap<String, Ranks>>,
    suspects: BTreeSet<String>,
}

/// "`a`, `b` and 3 more"
pub fn listed<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = names.len().saturating_sub(MOST_NAMED);
    let named: Vec<String> = names.take(MOST_NAMED).map(|name| format!("`{name}`")).collect();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

impl Agreed {
    pub fn of<'a>(answers: impl Iterator<Item = (&'a Ranks, &'a Names)>) -> Self {
        let mut all = Self::default();
        for (ranks, Names { names, left_out, suspects }) in answers {
            all.names.extend(names.iter().cloned());
            all.suspects.extend(suspects.iter().cloned());
            for (name, why) in left_out {
                all.left_out.entry(name.clone()).or_default().entry(why.clone()).or_default().add(ranks);
            }
        }
        all.names.retain(|name| !all.left_out.contains_key(name));
        all.suspects.retain(|name| !all.left_out.contains_key(name));
        all
    }

    pub fn counted(&self) -> String {
        count(self.names.len(), "variable")
    }

    pub fn has_heard_of(&self, name: &str) -> bool {
        let is_it = |each: &String| each.split('.').next() == Some(name);
        self.names.iter().chain(self.left_out.keys()).any(is_it)
    }

    /// Every name that is left out, behind each cause.
    pub fn left_out(&self) -> String {
        let mut by_cause: BTreeMap<(String, &String), Vec<String>> = BTreeMap::new();
        for (name, causes) in &self.left_out {
            for (why, ranks) in causes {
                by_cause.entry((ranks.label(), why)).or_default().push(format!("`{name}`"));
            }
        }
        by_cause.iter().map(|((label, why), names)| format!("{label} Left out {}: {why}\n", names.join(", "))).collect()
    }

    /// Lines, or nothing.
    pub fn warnings(&self) -> String {
        let mut text = self.left_out();
        if !self.suspects.is_empty() {
            let suspects = listed(self.suspects.iter());
            text += &format!("The hosts were out of step. What was made since may be wrong: {suspects}.\n");
        }
        text
    }
}
