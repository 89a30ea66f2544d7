//! Draws the hosts' recordings: a panel for each variable of each loop.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use tpukernel_base::text::{bar, count};
use tpukernel_base::{Rank, Ranks};

use super::curve::{Curve, Loop, Point, Recording};
use crate::pictures::{Anchor, Area, BLUE, ORANGE, Page, RED, Svg, rounded};

/// Positive values that are further apart get a logarithmic axis.
const WIDEST_LINEAR: f64 = 1000.0;
const TEXT_COLUMNS: usize = 60;

/// Where a value lies between the least and the greatest, from 0 to 1.
struct Scale {
    least: f64,
    most: f64,
    is_logarithmic: bool,
}

impl Scale {
    fn of((least, most): (f64, f64)) -> Self {
        Self { least, most, is_logarithmic: least > 0.0 && most / least > WIDEST_LINEAR }
    }

    fn share(&self, value: f64) -> f64 {
        let [value, least, most] =
            [value, self.least, self.most].map(|each| if self.is_logarithmic { each.ln() } else { each / 2.0 });
        if most > least { (value - least) / (most - least) } else { 0.5 }
    }
}

fn figures(name: &str, curve: &Curve) -> String {
    let last = match curve.last.map(|(least, most)| (rounded(least, 4), rounded(most, 4))) {
        Some((least, most)) if least != most && curve.hosts_differ => format!("last {least}..{most}"),
        Some((least, _)) => format!("last {least}"),
        None => "last not finite".into(),
    };
    let extremes =
        curve.extremes().map(|(least, most)| format!(", min {}, max {}", rounded(least, 4), rounded(most, 4)));
    format!("{name}: {last}{}", extremes.unwrap_or_default())
}

/// Each column shows its greatest value, so that a spike stays.
fn as_text(curve: &Curve, scale: &Scale, bins: u64) -> String {
    let each = bins.div_ceil(TEXT_COLUMNS as u64).max(1);
    let column = |column: u64| {
        let bins = column * each..(column + 1).saturating_mul(each);
        let most = curve.points.range(bins.clone()).map(|(_, point)| point.extremes.1).reduce(f64::max);
        if curve.bad.iter().any(|bin| bins.contains(bin)) {
            '!'
        } else {
            most.map_or(' ', |most| bar(scale.share(most)))
        }
    };
    (0..bins.div_ceil(each)).map(column).collect()
}

fn add_panel(page: &mut Page, name: &str, curve: &Curve, steps: u64) {
    let (title, scale) = (figures(name, curve), Scale::of(curve.extremes().unwrap_or_default()));
    let (mut svg, area) = (Svg::new(420.0, 180.0, &title), Area { x: 60.0, y: 20.0, width: 350.0, height: 140.0 });
    let last_step = steps.saturating_sub(1) as f64;
    let x =
        |bin: u64| area.x + ((bin as f64 + 0.5) * curve.width - 0.5).min(last_step) / last_step.max(1.0) * area.width;
    let at = |bin: u64, value: f64| {
        format!("{:.1},{:.1} ", x(bin), area.bottom() - 3.0 - scale.share(value) * (area.height - 6.0))
    };
    let band = |colour: &str, opacity: f64, edges: fn(&Point) -> (f64, f64)| {
        let upper = curve.points.iter().map(|(bin, point)| at(*bin, edges(point).1));
        let lower = curve.points.iter().rev().map(|(bin, point)| at(*bin, edges(point).0));
        let points = String::from_iter(upper.chain(lower));
        format!(
            "<polygon points='{points}' fill='{colour}' fill-opacity='{opacity}' stroke='{colour}' stroke-width='.8'/>"
        )
    };
    svg.frame(area);
    if curve.width > 1.0 {
        svg.add(&band(BLUE, if curve.hosts_differ { 0.08 } else { 0.3 }, |point| point.extremes));
    }
    if curve.hosts_differ {
        svg.add(&band(ORANGE, 0.35, |point| point.hosts));
        svg.coloured_text((area.x + area.width / 2.0, area.bottom() + 10.0), Anchor::Middle, "■ hosts differ", ORANGE);
    }
    let line = String::from_iter(curve.points.iter().map(|(bin, point)| at(*bin, point.mean)));
    // With its first point twice, a line of one point is a dot.
    let first = line.split_inclusive(' ').next().unwrap_or_default();
    svg.add(&format!(
        "<polyline points='{first}{line}' fill='none' stroke='{BLUE}' stroke-width='1.5' stroke-linecap='round'/>"
    ));
    let marks = String::from_iter(curve.bad.iter().map(|bin| format!("M{:.1} {}v-8", x(*bin), area.bottom())));
    svg.add(&format!("<path d='{marks}' stroke='{RED}' stroke-width='3'/>"));
    svg.text((area.x, 8.0), Anchor::Start, &title);
    svg.label_bottom(area, "0", &format!("step {last_step}"));
    if !curve.points.is_empty() {
        svg.label_left(area, &rounded(scale.most, 3), &rounded(scale.least, 3));
    }
    if scale.is_logarithmic {
        svg.text((area.x - 4.0, area.y + area.height / 2.0), Anchor::End, "log");
    }
    let differ = if curve.hosts_differ { ", hosts differ" } else { "" };
    let bins = (steps as f64 / curve.width).ceil() as u64;
    page.picture(svg, &format!("{title}{differ}\n  {}\n", as_text(curve, &scale, bins)));
}

/// Each of these once, in the order in which they first come.
fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let mut seen = BTreeSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn add_loop(page: &mut Page, place: &str, hosts: &[(Rank, &Loop)]) {
    let steps = hosts.iter().map(|(_, each)| each.steps).max().unwrap_or(0);
    let rate = hosts.iter().filter_map(|(_, each)| each.steps_per_second).reduce(f64::min);
    let rate = rate.map(|rate| format!(", {} steps/s", rounded(rate, 3))).unwrap_or_default();
    page.heading(&format!("{}{rate} ({place})", count(steps as usize, "step")));
    let all = || hosts.iter().flat_map(|(rank, each)| each.series.iter().map(move |series| (*rank, series)));
    let mut alerts = Vec::new();
    for name in distinct(all().map(|(_, series)| &series.name)) {
        let curve = Curve::of(&Vec::from_iter(all().filter(|(_, series)| series.name == *name)));
        if !curve.points.is_empty() || !curve.bad.is_empty() {
            add_panel(page, name, &curve, steps);
        }
        if let Some((step, ranks)) = &curve.first_bad {
            alerts.push(format!("`{name}` was first not finite at step {step}, on {}.", ranks.named()));
        }
        if curve.missed > 0 {
            let missed = count(curve.missed as usize, "value");
            alerts.push(format!("`{name}` lacks {missed}: donated before being read, or never computed."));
        }
    }
    alerts.iter().for_each(|alert| page.alert(alert));
}

pub fn page(recordings: &BTreeMap<Rank, Rc<Recording>>, is_final: bool) -> Page {
    let mut page = Page::default();
    let all = || recordings.iter().flat_map(|(rank, recording)| recording.loops.iter().map(move |each| (*rank, each)));
    for place in distinct(all().map(|(_, each)| &each.place)) {
        add_loop(&mut page, place, &Vec::from_iter(all().filter(|(_, each)| each.place == *place)));
    }
    if page.text.is_empty() && !is_final {
        page.line("Waiting for the first step to plot.");
    }
    for problem in distinct(recordings.values().flat_map(|recording| &recording.problems)) {
        let ranks = recordings.iter().filter(|(_, recording)| recording.problems.contains(problem));
        page.alert(&format!("{} {problem}", ranks.map(|(rank, _)| *rank).collect::<Ranks>().label()));
    }
    page
}
