//! One variable's course over all hosts, from the bins that each has recorded.

use std::collections::BTreeMap;

use serde::Deserialize;
use tpukernel_base::{Rank, Ranks};

/// The means of equal values differ by no more than this share, for having been rounded.
const ROUNDING: f64 = 1e-6;

#[derive(Deserialize)]
pub struct Recording {
    pub loops: Vec<Loop>,
    pub problems: Vec<String>,
}

#[derive(Deserialize)]
pub struct Loop {
    pub place: String,
    pub steps: u64,
    /// Over the last seconds, or over the whole loop once the cell has ended.
    pub steps_per_second: Option<f64>,
    pub series: Vec<Series>,
}

#[derive(Deserialize)]
pub struct Series {
    pub name: String,
    /// A bin has two to this power of steps.
    shift: u8,
    /// Each bin's number, and the count, least, mean and greatest of its finite values.
    bins: Vec<(u64, u64, f64, f64, f64)>,
    /// The numbers of the bins with a value that is not finite, and the first such step.
    bad: Vec<u64>,
    first_bad: Option<u64>,
    last: Option<f64>,
    /// Values that could not be read.
    missed: u64,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub mean: f64,
    /// The least and greatest value of any step and host.
    pub extremes: (f64, f64),
    /// The least and greatest of the hosts' means.
    pub hosts: (f64, f64),
    count: f64,
}

impl Point {
    fn with(self, other: Self) -> Self {
        let count = self.count + other.count;
        let around = |a: (f64, f64), b: (f64, f64)| (a.0.min(b.0), a.1.max(b.1));
        let mean = self.mean * (self.count / count) + other.mean * (other.count / count);
        Self { mean, extremes: around(self.extremes, other.extremes), hosts: around(self.hosts, other.hosts), count }
    }
}

#[derive(Default)]
pub struct Curve {
    /// The steps in a bin.
    pub width: f64,
    pub points: BTreeMap<u64, Point>,
    pub hosts_differ: bool,
    pub bad: Vec<u64>,
    pub first_bad: Option<(u64, Ranks)>,
    /// The least and greatest of the hosts' last values.
    pub last: Option<(f64, f64)>,
    pub missed: u64,
}

impl Curve {
    pub fn of(hosts: &[(Rank, &Series)]) -> Self {
        let shift = hosts.iter().map(|(_, series)| series.shift).max().unwrap_or(0);
        let mut curve = Self { width: f64::from(shift).exp2(), ..Self::default() };
        let mut first_seen = BTreeMap::<u64, Point>::new();
        for (_, series) in hosts {
            let wider = |bin: u64| bin.checked_shr((shift - series.shift).into()).unwrap_or(0);
            let mut own = BTreeMap::<u64, Point>::new();
            for &(bin, count, least, mean, most) in &series.bins {
                let point = Point { mean, extremes: (least, most), hosts: (mean, mean), count: count.max(1) as f64 };
                own.entry(wider(bin)).and_modify(|known| *known = known.with(point)).or_insert(point);
            }
            for (bin, point) in own {
                let point = Point { hosts: (point.mean, point.mean), ..point };
                // A host that is a few steps ahead does not differ.
                let first = first_seen.entry(bin).or_insert(point);
                let size = point.extremes.0.abs().max(point.extremes.1.abs());
                curve.hosts_differ |= first.count == point.count && (first.mean - point.mean).abs() > size * ROUNDING;
                curve.points.entry(bin).and_modify(|known| *known = known.with(point)).or_insert(point);
            }
            curve.bad.extend(series.bad.iter().map(|bin| wider(*bin)));
            curve.missed = curve.missed.max(series.missed);
        }
        curve.bad.sort_unstable();
        curve.bad.dedup();
        curve.first_bad = hosts.iter().filter_map(|(_, series)| series.first_bad).min().map(|step| {
            (step, hosts.iter().filter(|(_, series)| series.first_bad == Some(step)).map(|(rank, _)| *rank).collect())
        });
        let lasts = || hosts.iter().filter_map(|(_, series)| series.last);
        curve.last = lasts().reduce(f64::min).zip(lasts().reduce(f64::max));
        curve
    }

    pub fn extremes(&self) -> Option<(f64, f64)> {
        self.points.values().copied().reduce(Point::with).map(|all| all.extremes)
    }
}
