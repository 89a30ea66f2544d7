//! Where one host's time went, by its trace. The messages are those of XLA's `xplane.proto` that we read.

use std::collections::{BTreeMap, HashMap};

use prost::{DecodeError, Message};
use serde::Deserialize;

const TPU_PLANE: &str = "/device:TPU:";
const TPU_OPERATIONS: &str = "XLA Ops";
/// XLA's names, and those of JAX's primitives, after which it may name an operation.
const COLLECTIVES: [&str; 16] = [
    "all-reduce",
    "all-gather",
    "all-to-all",
    "ragged-all-to-all",
    "reduce-scatter",
    "all-reduce-scatter",
    "collective-permute",
    "collective-broadcast",
    "send",
    "recv",
    "psum",
    "pmax",
    "pmin",
    "ppermute",
    "psum-scatter",
    "pbroadcast",
];

#[derive(Message)]
struct Space {
    #[prost(message, repeated, tag = "1")]
    planes: Vec<Plane>,
}

#[derive(Message)]
struct Plane {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "3")]
    lines: Vec<Line>,
    #[prost(map = "int64, message", tag = "4")]
    event_metadata: HashMap<i64, Metadata>,
    #[prost(map = "int64, message", tag = "5")]
    stat_metadata: HashMap<i64, Metadata>,
}

#[derive(Message)]
struct Line {
    #[prost(bytes, tag = "2")]
    name: Vec<u8>,
    #[prost(int64, tag = "3")]
    timestamp_ns: i64,
    #[prost(message, repeated, tag = "4")]
    events: Vec<Event>,
}

#[derive(Message)]
struct Event {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(int64, tag = "2")]
    offset_ps: i64,
    #[prost(int64, tag = "3")]
    duration_ps: i64,
    #[prost(message, repeated, tag = "4")]
    stats: Vec<Stat>,
}

#[derive(PartialEq, Message)]
struct Stat {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(uint64, tag = "3")]
    uint64_value: u64,
    #[prost(int64, tag = "4")]
    int64_value: i64,
    #[prost(bytes, tag = "5")]
    str_value: Vec<u8>,
    /// The id of the stat whose name is the value.
    #[prost(uint64, tag = "7")]
    ref_value: u64,
}

/// Of an event or a stat. Names are bytes, since XLA may cut one in the middle of a character.
#[derive(PartialEq, Message)]
struct Metadata {
    #[prost(bytes, tag = "2")]
    name: Vec<u8>,
    #[prost(message, repeated, tag = "5")]
    stats: Vec<Stat>,
}

/// How long a host traced, and how long it had been out of its cell by then.
#[derive(Clone, Copy, Deserialize)]
pub struct Window {
    seconds: f64,
    since_cell: f64,
}

/// In seconds, as the mean of the host's devices.
#[derive(Debug, Default, PartialEq)]
pub struct Times {
    pub compute: f64,
    pub collectives: f64,
    /// No operation ran, so the device waited for its host.
    pub python: f64,
    /// The host had finished its cell, and its devices their work.
    pub idle: f64,
}

/// `name` is a category such as `all-reduce fusion`, an operation such as `all-gather-start.3`, or its line of HLO.
fn is_collective(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).replace('_', "-");
    let stem = name.trim_start_matches('%').split(['.', ' ']).next().unwrap_or_default();
    let stem = ["-start", "-done", "-invariant"].iter().fold(stem, |stem, suffix| stem.trim_end_matches(suffix));
    COLLECTIVES.contains(&stem)
}

impl Plane {
    fn stat_id(&self, name: &str) -> Option<i64> {
        self.stat_metadata.iter().find(|(_, stat)| stat.name == name.as_bytes()).map(|(id, _)| *id)
    }

    fn collectives(&self) -> HashMap<i64, bool> {
        let category = self.stat_id("hlo_category");
        let is_it = |event: &Metadata| match event.stats.iter().find(|stat| Some(stat.metadata_id) == category) {
            Some(stat) => {
                let referred = self.stat_metadata.get(&(stat.ref_value as i64)).filter(|_| stat.str_value.is_empty());
                is_collective(referred.map_or(&stat.str_value, |referred| &referred.name))
            }
            None => is_collective(&event.name),
        };
        self.event_metadata.iter().map(|(id, event)| (*id, is_it(event))).collect()
    }
}

/// An operation's start and end in picoseconds, and whether it is a collective.
type Span = (i128, i128, bool);

/// The seconds that at least one of these covers. Operations nest, as in a `while`, and overlap between threads.
fn covered<'a>(sorted: impl Iterator<Item = &'a Span>) -> f64 {
    let add = |(total, reached): (i128, i128), &(start, end, _): &Span| {
        (total + (end - start.max(reached)).max(0), reached.max(end))
    };
    sorted.fold((0, i128::MIN), add).0 as f64 * 1e-12
}

impl Event {
    fn number(&self, stat: Option<i64>) -> Option<i64> {
        let stat = self.stats.iter().find(|each| Some(each.metadata_id) == stat)?;
        Some(stat.int64_value | stat.uint64_value as i64)
    }
}

impl Line {
    /// Each with its start in picoseconds.
    fn timed_events(&self) -> impl Iterator<Item = (i128, &Event)> {
        self.events.iter().map(|event| (i128::from(self.timestamp_ns) * 1000 + i128::from(event.offset_ps), event))
    }
}

impl Plane {
    /// A CPU's operation may go on after its event, until another that has its context's id and is named `end: ...`.
    fn late_ends(&self) -> HashMap<i64, i128> {
        let context = self.stat_id("_c");
        let is_an_end = |event: &Event| {
            self.event_metadata.get(&event.metadata_id).is_some_and(|its| its.name.starts_with(b"end: "))
        };
        let ends = self.lines.iter().flat_map(Line::timed_events).filter(|(_, event)| is_an_end(event));
        ends.filter_map(|(time, event)| Some((event.number(context)?, time))).collect()
    }

    /// A TPU has a plane of its own. A CPU's operations lie among the host's threads, and name their device.
    fn spans_by_device(&self, is_a_tpus: bool) -> BTreeMap<Option<i64>, Vec<Span>> {
        let [operation, ordinal, context] = ["hlo_op", "device_ordinal", "_p"].map(|name| self.stat_id(name));
        let (collectives, late_ends, mut devices) =
            (self.collectives(), self.late_ends(), BTreeMap::<_, Vec<Span>>::new());
        let lines = self.lines.iter().filter(|line| !is_a_tpus || line.name == TPU_OPERATIONS.as_bytes());
        for (start, event) in lines.flat_map(Line::timed_events) {
            if is_a_tpus || event.number(operation).is_some() {
                let late_end = event.number(context).and_then(|context| late_ends.get(&context));
                let end = late_end.copied().into_iter().fold(start + i128::from(event.duration_ps), i128::max);
                let is_collective = collectives.get(&event.metadata_id) == Some(&true);
                devices.entry(event.number(ordinal)).or_default().push((start, end, is_collective));
            }
        }
        devices
    }
}

pub fn times(trace: &[u8], Window { seconds, since_cell }: Window) -> Result<Times, DecodeError> {
    let (tpus, others): (Vec<_>, Vec<_>) =
        Space::decode(trace)?.planes.into_iter().partition(|plane| plane.name.starts_with(TPU_PLANE));
    let (has_tpus, planes) = if tpus.is_empty() { (false, others) } else { (true, tpus) };
    let mut devices = Vec::from_iter(planes.iter().flat_map(|plane| plane.spans_by_device(has_tpus).into_values()));
    let (count, mut busy, mut collectives) = (devices.len().max(1) as f64, 0.0, 0.0);
    for spans in &mut devices {
        spans.sort_unstable();
        busy += covered(spans.iter()) / count;
        collectives += covered(spans.iter().filter(|span| span.2)) / count;
    }
    // A trace counts from its own start.
    let last_end = devices.iter().flatten().map(|span| span.1).max().unwrap_or(0) as f64 * 1e-12;
    let idle = since_cell.min(seconds - last_end).max(0.0);
    Ok(Times { compute: (busy - collectives).max(0.0), collectives, python: (seconds - busy - idle).max(0.0), idle })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tpus_operations_count_by_their_category_and_nested_ones_once() {
        let named = |name: &str, stats| Metadata { name: name.into(), stats };
        let event = |metadata_id, start: i64, seconds: i64| Event {
            metadata_id,
            offset_ps: start * 10i64.pow(12),
            duration_ps: seconds * 10i64.pow(12),
            stats: Vec::new(),
        };
        let line = |name: &str, events| Line { name: name.into(), timestamp_ns: 0, events };
        let plane = Plane {
            name: "/device:TPU:0".into(),
            lines: vec![
                line("XLA Modules", vec![event(1, 0, 10)]),
                line("XLA Ops", vec![event(1, 1, 6), event(2, 2, 1), event(3, 4, 2), event(4, 8, 1)]),
            ],
            event_metadata: HashMap::from([
                (1, named("%while.1 = while(%all-reduce.2)", Vec::new())),
                (2, named("%all-gather-start.3 = f32[8] all-gather-start(%p)", Vec::new())),
                (3, named("%fusion.4", vec![Stat { metadata_id: 1, ref_value: 2, ..Stat::default() }])),
                (
                    4,
                    named("%psum.5", vec![Stat { metadata_id: 1, str_value: "loop fusion".into(), ..Stat::default() }]),
                ),
            ]),
            stat_metadata: HashMap::from([
                (1, named("hlo_category", Vec::new())),
                (2, named("all-reduce fusion", Vec::new())),
            ]),
        };
        let trace = Space { planes: vec![plane] }.encode_to_vec();
        let window = Window { seconds: 10.0, since_cell: 5.0 };
        assert_eq!(times(&trace, window).unwrap(), Times { compute: 4.0, collectives: 3.0, python: 2.0, idle: 1.0 });
        assert!(times(&trace[..trace.len() - 1], window).is_err());
    }
}
