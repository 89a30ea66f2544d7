//! From what the hosts measured to findings, folded by rank.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tpukernel_base::{Rank, Ranks, fold_equal, text};

use super::host::{Facts, Measured};

/// The most that a Google Cloud network carries.
const BEST_MTU: u32 = 8896;
const RAISE_MTU: &str = "for more bandwidth between hosts, make the cluster or the TPU VMs on a network created with \
                         `gcloud compute networks create NAME --mtu 8896`; on GKE use Dataplane V2, as Calico stays at 1460";

pub struct Host {
    pub facts: Facts,
    pub measured: Measured,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    check: &'static str,
    pub status: Status,
    ranks: Ranks,
    detail: String,
    pub hint: Option<String>,
}

impl Finding {
    fn title(&self) -> String {
        self.check.replace('_', " ").replace("mtu", "MTU").replace("dns", "DNS")
    }

    pub fn sentence(&self) -> String {
        format!("{} on {}: {}", self.title(), self.ranks.named(), self.detail)
    }
}

#[derive(Serialize)]
struct HostSummary {
    rank: Rank,
    interface: String,
    address: String,
    mtu: u32,
    /// The least of what reached the peers that answered.
    path_mtu: Option<u32>,
    chips: usize,
    versions: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct Report {
    format: u32,
    ok: bool,
    pub findings: Vec<Finding>,
    hosts: Vec<HostSummary>,
}

type Hosts<'a> = BTreeMap<Rank, &'a Host>;

/// The hosts that all of these paths touch: the fewest that explain them, the most involved first.
fn blame(paths: &[(Rank, Rank)]) -> Ranks {
    let (mut left, mut blamed) = (paths.to_vec(), Ranks::default());
    while !left.is_empty() {
        let mut counts: BTreeMap<Rank, usize> = BTreeMap::new();
        left.iter().flat_map(|&(from, to)| [from, to]).for_each(|rank| *counts.entry(rank).or_default() += 1);
        let most = counts.values().copied().max();
        // Of hosts that are equally involved, none can be cleared.
        counts.into_iter().filter(|(_, count)| Some(*count) == most).for_each(|(rank, _)| blamed.insert(rank));
        left.retain(|&(from, to)| !blamed.contains(from) && !blamed.contains(to));
    }
    blamed
}

impl Report {
    pub fn new(answers: &BTreeMap<Rank, Result<Host, String>>, require_mtu: Option<u32>) -> Self {
        let hosts: Hosts = answers.iter().filter_map(|(rank, host)| Some((*rank, host.as_ref().ok()?))).collect();
        let summary = |(rank, Host { facts, measured }): (&Rank, &&Host)| HostSummary {
            rank: *rank,
            interface: facts.interface.name.clone(),
            address: facts.interface.address.to_string(),
            mtu: facts.interface.mtu,
            path_mtu: measured.paths.iter().filter(|(peer, _)| *peer != rank).filter_map(|(_, size)| *size).min(),
            chips: facts.chips,
            versions: facts.versions.clone().unwrap_or_default(),
        };
        let mut report = Self { format: 1, ok: true, findings: Vec::new(), hosts: hosts.iter().map(summary).collect() };
        for (ranks, why) in fold_equal(answers.iter().filter_map(|(rank, host)| Some((*rank, host.as_ref().err()?)))) {
            report.add("probe", Status::Failed, ranks, why, "`tpukernel status` shows whether these hosts are up");
        }
        report.interfaces(&hosts, require_mtu);
        report.paths(&hosts, require_mtu);
        report.relays(&hosts);
        report.names(&hosts);
        report.volume(&hosts);
        report.versions(&hosts);
        report.chips(&hosts);
        report.tuning(&hosts);
        report
    }

    fn add(&mut self, check: &'static str, status: Status, ranks: Ranks, detail: impl Into<String>, hint: &str) {
        self.ok &= status != Status::Failed;
        let hint = (status != Status::Ok).then(|| hint.into());
        self.findings.push(Finding { check, status, ranks, detail: detail.into(), hint });
    }

    /// All hosts must have the same value. Those with the one that most have pass, unless there is a tie.
    fn agree(&mut self, check: &'static str, values: Vec<(Ranks, String)>, hint: &str) {
        let most = values.iter().map(|(ranks, _)| ranks.len()).max();
        let leaders: Vec<String> =
            values.iter().filter(|(ranks, _)| Some(ranks.len()) == most).map(|v| v.1.clone()).collect();
        for (ranks, value) in values {
            match &leaders[..] {
                [usual] if *usual == value => self.add(check, Status::Ok, ranks, value, hint),
                [usual] => {
                    self.add(check, Status::Failed, ranks, format!("{value}, but most hosts have {usual}"), hint)
                }
                _ => self.add(check, Status::Failed, ranks, format!("{value}, unlike other hosts"), hint),
            }
        }
    }

    fn interfaces(&mut self, hosts: &Hosts, required: Option<u32>) {
        let groups = fold_equal(hosts.iter().map(|(rank, host)| (*rank, host.facts.interface.mtu)));
        if groups.len() > 1 {
            let values = groups.iter().map(|(ranks, mtu)| (ranks.clone(), mtu.to_string())).collect();
            self.agree(
                "mtu",
                values,
                "hosts drop packets above their MTU; restart these, so that they take the network's",
            );
        }
        for (ranks, mtu) in groups.iter().cloned() {
            match required {
                Some(least) if mtu < least => {
                    self.findings.retain(|earlier| {
                        earlier.check != "mtu" || earlier.status != Status::Ok || earlier.ranks != ranks
                    });
                    self.add("mtu", Status::Failed, ranks, format!("{mtu}, below the required {least}"), RAISE_MTU);
                }
                _ if groups.len() > 1 => {}
                None if mtu < BEST_MTU => {
                    self.add("mtu", Status::Warning, ranks, format!("{mtu}, below {BEST_MTU}"), RAISE_MTU);
                }
                _ => self.add("mtu", Status::Ok, ranks, mtu.to_string(), ""),
            }
        }
    }

    fn relays(&mut self, hosts: &Hosts) {
        let hint = "let the hosts open TCP connections to each other, on any port or on the one that you give with \
                    `--env TPUKERNEL_RELAY_PORT=PORT`";
        for (ranks, reaches) in
            fold_equal(hosts.iter().filter_map(|(rank, host)| Some((*rank, host.measured.reaches_relay?))))
        {
            match reaches {
                true => self.add("relay", Status::Ok, ranks, "pushes can come from the host before", hint),
                false => {
                    self.add("relay", Status::Warning, ranks, "can't reach the host before, so pushes are slower", hint)
                }
            }
        }
    }

    fn paths(&mut self, hosts: &Hosts, required: Option<u32>) {
        let (mut silent, mut holes, mut sound) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for (from, host) in hosts {
            for (to, size) in host.measured.paths.iter().filter(|(to, _)| *to != from) {
                let Some(peer) = hosts.get(to) else { continue };
                match *size {
                    None => silent.push((*from, *to)),
                    Some(size) if size < host.facts.interface.mtu.min(peer.facts.interface.mtu) => {
                        holes.insert((*from, *to), size);
                    }
                    Some(size) => drop(sound.insert((*from, *to), size)),
                }
            }
        }
        let all: Ranks = hosts.keys().copied().collect();
        let firewall = "let the hosts send each other UDP, in the firewall and in any NetworkPolicy";
        if !silent.is_empty() && holes.is_empty() && sound.is_empty() {
            let status = if required.is_some() { Status::Failed } else { Status::Warning };
            return self.add("path_mtu", status, all, "not measured: no UDP packet gets between hosts", firewall);
        }
        let (cut_off, dropping) = (blame(&silent), blame(&holes.keys().copied().collect::<Vec<_>>()));
        let rest = all.without(&cut_off).without(&dropping);
        if let Some(least) = sound.iter().filter(|((from, _), _)| rest.contains(*from)).map(|(_, size)| size).min() {
            self.add("path_mtu", Status::Ok, rest, format!("{least}, on {}", text::count(sound.len(), "path")), "");
        }
        let peers = |paths: &mut dyn Iterator<Item = &(Rank, Rank)>, blamed: &Ranks| {
            let others: Ranks =
                paths.flat_map(|&(from, to)| [from, to]).filter(|rank| !blamed.contains(*rank)).collect();
            if others.is_empty() { "between them".into() } else { format!("to or from {}", others.named()) }
        };
        if let Some(least) = holes.values().min() {
            let detail =
                format!("black hole: packets over {least} bytes are lost {}", peers(&mut holes.keys(), &dropping));
            let hint = "a link on the way carries less than the hosts' MTU, so large transfers will hang; replace these hosts \
                        or fix that link";
            self.add("path_mtu", Status::Failed, dropping, detail, hint);
        }
        if !silent.is_empty() {
            let detail = format!("no packet gets through {}", peers(&mut silent.iter(), &cut_off));
            self.add("path_mtu", Status::Failed, cut_off, detail, firewall);
        }
    }

    /// One finding for the hosts with no complaint, and one for each distinct complaint.
    fn complaints(&mut self, check: &'static str, each: Vec<(Rank, Option<String>)>, fine: &str, hint: &str) {
        for (ranks, complaint) in fold_equal(each) {
            let status = if complaint.is_some() { Status::Failed } else { Status::Ok };
            self.add(check, status, ranks, complaint.unwrap_or(fine.into()), hint);
        }
    }

    fn names(&mut self, hosts: &Hosts) {
        let asked = || hosts.iter().filter_map(|(rank, host)| Some((*rank, host.facts.unresolved.as_ref()?)));
        let names: BTreeSet<&str> = asked().flat_map(|(_, names)| names).map(String::as_str).collect();
        let more = if names.len() > 2 { format!(" and {} more", names.len() - 2) } else { String::new() };
        let complaint = format!("can't resolve {}{more}", Vec::from_iter(names.into_iter().take(2)).join(", "));
        let each = asked().map(|(rank, names)| (rank, (!names.is_empty()).then(|| complaint.clone()))).collect();
        let hint =
            "JAX finds its peers by these names; check the cluster's DNS, and run `up` again to restore the Service";
        self.complaints("dns", each, "peers' names resolve", hint);
    }

    fn volume(&mut self, hosts: &Hosts) {
        let wrote = |rank: &Rank| hosts.get(rank).is_some_and(|host| host.facts.written == Some(Ok(())));
        let complaint = |host: &Host| match (host.facts.written.as_ref()?, host.measured.sees) {
            (Err(why), _) => Some(Some(format!("can't write to it: {why}"))),
            (Ok(()), Some((next, false))) if wrote(&next) => {
                Some(Some("a file from the next host does not show".into()))
            }
            _ => Some(None),
        };
        let each = hosts.iter().filter_map(|(rank, host)| Some((*rank, complaint(host)?))).collect();
        self.complaints("volume", each, "writable and shared", "the volume must be one ReadWriteMany share, with room");
    }

    fn versions(&mut self, hosts: &Hosts) {
        for (ranks, why) in
            fold_equal(hosts.iter().filter_map(|(rank, host)| Some((*rank, host.facts.versions.as_ref().err()?))))
        {
            self.add("python", Status::Failed, ranks, why, "name the hosts' Python with --python");
        }
        let known = || hosts.iter().filter_map(|(rank, host)| Some((*rank, host.facts.versions.as_ref().ok()?)));
        let hint = "every host needs the same software: install the same versions on each";
        let python = known().map(|(rank, found)| (rank, found.get("python").cloned().unwrap_or_default()));
        self.agree("python", fold_equal(python), hint);
        let jax = fold_equal(known().map(|(rank, found)| {
            let packages =
                found.iter().filter(|(name, _)| *name != "python").map(|(name, version)| format!("{name} {version}"));
            (rank, Some(packages.collect::<Vec<_>>().join(", ")).filter(|_| found.contains_key("jax")))
        }));
        match &jax[..] {
            [(ranks, None)] => {
                let hint = "install `jax[tpu]` on the hosts; on Kubernetes, `up --pip 'jax[tpu]'` does";
                self.add("jax", Status::Warning, ranks.clone(), "not installed", hint);
            }
            _ => self.agree(
                "jax",
                jax.into_iter().map(|(ranks, found)| (ranks, found.unwrap_or("none".into()))).collect(),
                hint,
            ),
        }
    }

    fn chips(&mut self, hosts: &Hosts) {
        let groups = fold_equal(hosts.iter().map(|(rank, host)| (*rank, host.facts.chips)));
        if let [(ranks, 0)] = &groups[..] {
            let hint = "JAX will see no TPU here; on a TPU host, look at its driver or device plugin";
            return self.add(
                "chips",
                Status::Warning,
                ranks.clone(),
                "no device files (/dev/accel*, /dev/vfio/*)",
                hint,
            );
        }
        let most = groups.iter().map(|(_, count)| *count).max().unwrap_or(0);
        for (ranks, count) in groups {
            let (found, hint) =
                (text::count(count, "device file"), "the slice can't start without every chip; recreate it");
            if count == most {
                self.add("chips", Status::Ok, ranks, found, "");
            } else {
                self.add("chips", Status::Failed, ranks, format!("{found}, but other hosts have {most}"), hint);
            }
        }
    }

    fn tuning(&mut self, hosts: &Hosts) {
        let asked = hosts.iter().filter_map(|(rank, host)| Some((*rank, host.facts.untuned.as_ref()?)));
        let each =
            asked.map(|(rank, left)| (rank, (!left.is_empty()).then(|| format!("changed back: {}", left.join(", ")))));
        self.complaints(
            "tuning",
            each.collect(),
            "MaxText's settings are in force",
            "a pod that is deleted returns with them",
        );
    }

    fn warnings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.status == Status::Warning)
    }

    fn warning_lines(&self) -> String {
        let line = |finding: &Finding| {
            format!("warning: {}\n    {}\n", finding.sentence(), finding.hint.as_deref().unwrap_or(""))
        };
        self.warnings().map(line).collect()
    }

    pub fn table(&self) -> String {
        let row = |finding: &Finding| {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            vec![finding.title(), finding.ranks.label(), status.into(), finding.detail.clone()]
        };
        let head = ["CHECK", "RANKS", "RESULT", "DETAIL"].map(String::from).to_vec();
        let table = text::table(&[head].into_iter().chain(self.findings.iter().map(row)).collect::<Vec<_>>());
        let hints =
            self.warnings().map(|finding| format!("{}: {}\n", finding.title(), finding.hint.as_deref().unwrap_or("")));
        let hints: String = hints.collect();
        if hints.is_empty() { table } else { format!("{table}\n{hints}") }
    }

    /// For `up`: the warnings, and one line if nothing failed.
    pub fn brief(&self) -> String {
        let mtu = self.hosts.iter().map(|host| host.mtu).min().filter(|_| self.ok);
        self.warning_lines() + &mtu.map(|mtu| format!("preflight passed (MTU {mtu})\n")).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use crate::network::Interface;

    use super::*;

    fn healthy(count: u32, mtu: u32) -> Vec<Host> {
        let host = |rank: u32| Host {
            facts: Facts {
                interface: Interface { name: "eth0".into(), address: [10, 0, 0, rank as u8].into(), mtu },
                port: 1,
                versions: Ok([("python".into(), "3.12.1".into()), ("jax".into(), "0.9.0".into())].into()),
                chips: 4,
                unresolved: Some(Vec::new()),
                written: Some(Ok(())),
                untuned: None,
            },
            measured: Measured {
                reaches_relay: None,
                paths: (0..count).filter(|peer| *peer != rank).map(|peer| (peer, Some(mtu))).collect(),
                sees: Some(((rank + 1) % count, true)),
            },
        };
        (0..count).map(host).collect()
    }

    fn complaints(hosts: Vec<Host>, required: Option<u32>) -> Vec<String> {
        let report = Report::new(&(0..).zip(hosts.into_iter().map(Ok)).collect(), required);
        assert_eq!(report.ok, report.findings.iter().all(|finding| finding.status != Status::Failed));
        let bad = report.findings.iter().filter(|finding| finding.status != Status::Ok);
        bad.map(|finding| format!("{:?} {}", finding.status, finding.sentence())).collect()
    }

    #[test]
    fn a_small_mtu_warns_unless_the_user_says_what_is_needed() {
        assert_eq!(complaints(healthy(4, 8896), None), [""; 0]);
        assert_eq!(complaints(healthy(1, 8896), None), [""; 0]);
        assert_eq!(complaints(healthy(4, 1460), None), ["Warning MTU on ranks 0-3: 1460, below 8896"]);
        assert_eq!(complaints(healthy(4, 1460), Some(1460)), [""; 0]);
        assert_eq!(
            complaints(healthy(4, 1460), Some(8896)),
            ["Failed MTU on ranks 0-3: 1460, below the required 8896"]
        );
    }

    #[test]
    fn the_odd_host_is_named() {
        let mut hosts = healthy(8, 8896);
        hosts[1].facts.interface.mtu = 1460;
        hosts[2].facts.versions.as_mut().unwrap().insert("jax".into(), "0.8.0".into());
        hosts[3].facts.chips = 3;
        hosts[4].facts.unresolved = Some(vec!["peer".into()]);
        hosts[5].facts.written = Some(Err("disk full".into()));
        hosts[4].measured.sees = Some((5, false));
        hosts[6].measured.sees = Some((7, false));
        hosts[7].facts.untuned = Some(vec!["rto_min=default".into()]);
        assert_eq!(
            complaints(hosts, None),
            [
                "Failed MTU on rank 1: 1460, but most hosts have 8896",
                "Failed DNS on rank 4: can't resolve peer",
                "Failed volume on rank 5: can't write to it: disk full",
                "Failed volume on rank 6: a file from the next host does not show",
                "Failed jax on rank 2: jax 0.8.0, but most hosts have jax 0.9.0",
                "Failed chips on rank 3: 3 device files, but other hosts have 4",
                "Failed tuning on rank 7: changed back: rto_min=default",
            ]
        );
    }

    #[test]
    fn a_black_hole_is_put_on_the_host_that_its_paths_share() {
        let mut hosts = healthy(4, 8896);
        for from in [0, 1, 3] {
            hosts[from].measured.paths.insert(2, Some(1500));
        }
        assert_eq!(
            complaints(hosts, None),
            ["Failed path MTU on rank 2: black hole: packets over 1500 bytes are lost to or from ranks 0-1,3"]
        );
        assert_eq!(blame(&[(1, 3), (3, 1)]).to_string(), "1,3");
        assert_eq!(blame(&[(0, 2), (1, 2), (3, 2), (0, 5), (4, 5)]).to_string(), "2,5");
    }

    #[test]
    fn without_udp_the_path_is_unknown_and_never_passed() {
        let blocked = || {
            let mut hosts = healthy(2, 8896);
            hosts.iter_mut().flat_map(|host| host.measured.paths.values_mut()).for_each(|size| *size = None);
            hosts
        };
        assert!(complaints(blocked(), None)[0].starts_with("Warning path MTU on ranks 0-1: not measured"));
        assert!(complaints(blocked(), Some(8896))[0].starts_with("Failed path MTU"));
    }
}
