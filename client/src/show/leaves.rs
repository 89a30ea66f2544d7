//! An array's statistics, from those of its parts.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tpukernel_base::Ranks;

use crate::pictures::rounded;

/// `min`, `max`, `mean` and `norm` are those of the finite elements.
#[derive(Clone, Default, Deserialize)]
pub struct Statistics {
    pub finite: u64,
    pub nan: u64,
    pub infinite: u64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    pub norm: f64,
    /// The index of the first element that is not finite.
    pub first_bad: Option<Vec<u64>>,
}

impl Statistics {
    pub fn bad(&self) -> u64 {
        self.nan.saturating_add(self.infinite)
    }

    fn add(&mut self, other: &Self) {
        if other.finite > 0 {
            let is_first = self.finite == 0;
            self.finite = self.finite.saturating_add(other.finite);
            let weight = other.finite as f64 / self.finite as f64;
            self.min = if is_first { other.min } else { self.min.min(other.min) };
            self.max = if is_first { other.max } else { self.max.max(other.max) };
            self.mean = self.mean * (1.0 - weight) + other.mean * weight;
            self.norm = self.norm.hypot(other.norm);
        }
        self.nan = self.nan.saturating_add(other.nan);
        self.infinite = self.infinite.saturating_add(other.infinite);
        self.first_bad = self.first_bad.take().into_iter().chain(other.first_bad.clone()).min();
    }

    /// The minimum, maximum, mean and norm.
    pub fn figures(&self, digits: usize) -> [String; 4] {
        [self.min, self.max, self.mean, self.norm]
            .map(|figure| if self.finite > 0 { rounded(figure, digits) } else { "-".into() })
    }
}

/// What all hosts must agree on to mean the same array.
#[derive(PartialEq, Eq, Hash, Deserialize)]
pub struct Form {
    pub path: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub bytes: u64,
    pub sharding: String,
    /// The most that one device holds, unless it is NumPy's.
    pub device_bytes: Option<u64>,
    /// How many devices hold each element.
    pub copies: u64,
    /// It has shards on other hosts. Otherwise each host has an array of its own.
    pub spans: bool,
    /// The path of an earlier leaf that is the same array, as tied weights are.
    pub same_as: Option<String>,
    /// Why it has no values to read.
    pub obstacle: Option<String>,
}

impl Form {
    pub fn size(&self) -> u64 {
        self.shape.iter().fold(1, |size, length| size.saturating_mul(*length))
    }

    /// `float32[64, 32]`
    pub fn type_and_shape(&self) -> String {
        format!("{}{:?}", self.dtype, self.shape)
    }
}

#[derive(Deserialize)]
pub struct Leaf {
    form: Form,
    /// Of the shards that this host answers for.
    statistics: Statistics,
    /// Checksums of its copies of each shard that has several, by the shard's number.
    checksums: BTreeMap<String, Vec<u32>>,
}

pub struct Merged<'a> {
    pub form: &'a Form,
    /// One entry, unless hosts have arrays of their own that differ. The lowest rank's is first.
    pub values: Vec<(Ranks, Statistics)>,
    /// The hosts whose own shards are not all finite.
    pub bad_ranks: Ranks,
    /// The hosts with a replica that is not as most are.
    pub odd_replicas: Ranks,
}

impl<'a> Merged<'a> {
    fn of(form: &'a Form, parts: &[(&Ranks, &Leaf)]) -> Self {
        let mut merged = Self { form, values: Vec::new(), bad_ranks: Ranks::default(), odd_replicas: Ranks::default() };
        let mut places = HashMap::new();
        let mut copies: BTreeMap<&String, BTreeMap<u32, Ranks>> = BTreeMap::new();
        for (ranks, Leaf { statistics, checksums, .. }) in parts {
            let place = *places.entry((!form.spans).then_some(checksums)).or_insert(merged.values.len());
            if place == merged.values.len() {
                merged.values.push((Ranks::default(), statistics.clone()));
            } else if form.spans {
                merged.values[place].1.add(statistics);
            }
            merged.values[place].0.add(ranks);
            if statistics.bad() > 0 {
                merged.bad_ranks.add(ranks);
            }
            for (shard, checksums) in checksums {
                if checksums.len() > 1 {
                    merged.odd_replicas.add(ranks);
                } else if let (true, Some(checksum)) = (form.spans, checksums.first()) {
                    copies.entry(shard).or_default().entry(*checksum).or_default().add(ranks);
                }
            }
        }
        for sides in copies.into_values() {
            let mut sides = Vec::from_iter(sides.into_values());
            sides.sort_by_key(|ranks| (std::cmp::Reverse(ranks.len()), ranks.first()));
            sides.iter().skip(1).for_each(|ranks| merged.odd_replicas.add(ranks));
        }
        merged
    }

    pub fn ranks(&self) -> Ranks {
        self.values.iter().flat_map(|(ranks, _)| ranks.iter()).collect()
    }

    /// The share of the elements that was read, if the targets don't hold them all.
    pub fn partial(&self) -> Option<String> {
        let read = self.values.first().map(|(_, statistics)| statistics.finite.saturating_add(statistics.bad()))?;
        let is_partial = read < self.form.size() && self.form.obstacle.is_none();
        is_partial.then(|| format!("{}%", rounded(read as f64 / self.form.size() as f64 * 100.0, 3)))
    }
}

/// In the order of the lowest rank's leaves.
pub fn merge<'a>(answers: impl Iterator<Item = (&'a Ranks, &'a [Leaf])>) -> Vec<Merged<'a>> {
    let (mut order, mut parts) = (Vec::new(), HashMap::<&Form, Vec<_>>::new());
    for (ranks, leaves) in answers {
        for leaf in leaves {
            let known = parts.entry(&leaf.form).or_default();
            order.extend(known.is_empty().then_some(&leaf.form));
            known.push((ranks, leaf));
        }
    }
    order.into_iter().map(|form| Merged::of(form, &parts[form])).collect()
}
