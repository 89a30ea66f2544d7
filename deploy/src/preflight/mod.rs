//! `tpukernel preflight`: whether the hosts can work together, measured on the hosts by our own binary.
//!
//! It takes two rounds. In the first, each host describes itself and leaves a responder behind. In the second, each
//! sends probes to the others' responders.

mod host;
mod path;
mod report;

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::time::Duration;

use futures::{StreamExt, stream};
use host::{Facts, Measured, Peer};
pub use host::{ProbeArgs, probe};
pub use report::Report;
use report::{Host, Status};
use serde::de::DeserializeOwned;
use tpukernel_base::{Error, Rank, Result, random_hex, text};
use tpukernel_slice::{Backend, Record};

use crate::Slice;

/// Every pair of hosts is measured up to 64 hosts. Beyond that, each host takes the next 63.
const MOST_PEERS: usize = 63;
const AT_ONCE: usize = 64;
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(Slice { record, backend }: &Slice, require_mtu: Option<u32>) -> Report {
    Report::new(&survey(&**backend, record).await, require_mtu)
}

/// Fails if any check of the report did.
pub fn conclude(report: &Report) -> Result<()> {
    let failures: Vec<_> = report.findings.iter().filter(|finding| finding.status == Status::Failed).collect();
    let Some(first) = failures.first() else { return Ok(()) };
    let lines: Vec<String> = failures.iter().map(|finding| finding.sentence()).collect();
    let hint = first.hint.as_deref().unwrap_or("`tpukernel status` shows the hosts");
    Err(Error::new(format!("preflight failed:\n{}", text::indent(&lines.join("\n")))).hint(hint))
}

async fn ask<T: DeserializeOwned>(
    backend: &dyn Backend,
    record: &Record,
    rank: Rank,
    arguments: Vec<String>,
) -> (Rank, Result<T, String>) {
    let arguments = [vec!["probe".to_owned()], arguments].concat();
    let answer = match tokio::time::timeout(PATIENCE, backend.exec(record, rank, &arguments)).await {
        Err(_) => Err(format!("no answer in {}", text::duration(PATIENCE))),
        Ok(Err(error)) => Err(error.message),
        // A login shell may print before we do.
        Ok(Ok(output)) => {
            serde_json::from_str(text::last_lines(&String::from_utf8_lossy(&output.stdout), 1)).map_err(|_| {
                let stderr = String::from_utf8_lossy(&output.stderr);
                format!("the probe ended with exit code {}: {}", output.exit_code, text::last_lines(&stderr, 1))
            })
        }
    };
    (rank, answer)
}

async fn survey(backend: &dyn Backend, record: &Record) -> BTreeMap<Rank, Result<Host, String>> {
    let token = random_hex(8);
    let arguments = |step: &str, rank: Rank| vec![step.to_owned(), token.clone(), rank.to_string()];
    let first: Vec<_> =
        (0..record.hosts).map(|rank| ask::<Facts>(backend, record, rank, arguments("describe", rank))).collect();
    let described: BTreeMap<Rank, Result<Facts, String>> =
        stream::iter(first).buffer_unordered(AT_ONCE).collect().await;

    let peer = |(rank, facts): (&Rank, &Result<Facts, String>)| {
        let Facts { interface, port, .. } = facts.as_ref().ok()?;
        Some(Peer { rank: *rank, address: SocketAddrV4::new(interface.address, *port), mtu: interface.mtu })
    };
    let ring: Vec<Peer> = described.iter().filter_map(peer).collect();
    let hosts =
        crate::slices::status_of(record, Duration::from_secs(10)).await.map(|status| status.hosts).unwrap_or_default();
    // A lone host probes itself, which also dismisses its responder.
    let count = ring.len().saturating_sub(1).clamp(1, MOST_PEERS);
    let measure = |(place, own): (usize, &Peer)| {
        let peers = ring.iter().cycle().skip(place + 1).take(count).map(Peer::to_string);
        let relay = own.rank.checked_sub(1).and_then(|before| hosts.get(before as usize)?.relay);
        let relay = relay.map(|address| format!("--relay={address}"));
        let arguments = arguments("measure", own.rank).into_iter().chain(relay).chain(peers).collect();
        ask::<Measured>(backend, record, own.rank, arguments)
    };
    let second: Vec<_> = ring.iter().enumerate().map(measure).collect();
    let mut measured: BTreeMap<Rank, Result<Measured, String>> =
        stream::iter(second).buffer_unordered(AT_ONCE).collect().await;

    let mut join = |rank, facts: Result<Facts, String>| {
        Ok(Host { facts: facts?, measured: measured.remove(&rank).ok_or("it was not measured")?? })
    };
    described.into_iter().map(|(rank, facts)| (rank, join(rank, facts))).collect()
}
