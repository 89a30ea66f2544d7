//! `%pxsave` and `%pxrestore`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use tpukernel_base::text::{self, count};
use tpukernel_base::{Error, Rank, random_hex};
use tpukernel_wire::protocol::{Agreed, Names};

use super::magic::Magic;
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;
use crate::saves::{self, Calls};
use crate::split;

/// Write the hosts' variables to a folder that all of them reach
#[derive(Debug, clap::Parser)]
pub struct Save {
    /// Only these variables [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// A folder of the hosts, or gs://BUCKET/PATH. The save is a new folder in it [default: the slice's shared storage]
    #[arg(long, value_name = "DIR")]
    to: Option<String>,
}

/// One save, as the hosts describe it.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Saved {
    folder: String,
    bytes: u64,
    hosts: usize,
    variables: Vec<String>,
    in_step: Option<bool>,
    /// What an autosave found wrong with the variables.
    flaws: Vec<String>,
    fault: Option<String>,
}

#[derive(Deserialize)]
struct Completed {
    /// The ids of the host's own, if it has used JAX.
    devices: Option<Vec<u64>>,
}

impl Save {
    async fn write(&self, invocation: &Invocation, save: &str) -> Outcome {
        let (calls, to) = (Calls(invocation), &self.to);
        let names: Vec<String> = split::names(&self.names).into_iter().map(|name| name.trim().into()).collect();
        let written = calls.ask_all::<Names>("save.begin", json!({"to": to, "save": save, "names": names})).await?;
        let status = invocation.status().await?;
        let agreed = Agreed::of(written.iter().map(|(ranks, names)| (ranks, names)));
        if let Some(name) = names.iter().find(|name| !agreed.has_heard_of(name)) {
            let error = Error::usage(format!("nothing was saved: no host has a variable `{name}`"));
            return Err(error.hint("name whole variables, and the folder with `--to`").into());
        }
        if agreed.names.is_empty() || (!names.is_empty() && !agreed.left_out().is_empty()) {
            let why = Some(agreed.left_out()).filter(|why| !why.is_empty());
            let why = why.map_or(" the hosts have no variables".into(), |why| format!("\n{}", why.trim_end()));
            return Err(Error::new(format!("nothing was saved:{why}")).into());
        }
        let arguments = json!({"to": to, "save": save, "hosts": status.hosts.len()});
        let devices = calls.ask_all::<Completed>("save.complete", arguments).await?;
        let by_rank: BTreeMap<Rank, _> =
            devices.iter().flat_map(|(ranks, host)| ranks.iter().map(move |rank| (rank, &host.devices))).collect();
        let hosts = Vec::from_iter(by_rank.values());
        let manifest = json!({"hosts": hosts, "variables": agreed.names, "in_step": status.in_step});
        let saved: Saved = calls.ask_one("save.commit", json!({"to": to, "save": save, "manifest": manifest})).await?;
        saves::warn(invocation, &agreed);
        Ok(Answer::text(format!("Saved {} ({}) in {}\n", agreed.counted(), text::size(saved.bytes), saved.folder)))
    }
}

impl Magic for Save {
    const NAME: &str = "%pxsave";

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        // Saves sort by their names.
        let save = format!("{}-{}", chrono::Utc::now().format("%Y-%m-%dT%H-%M-%S%.3fZ"), random_hex(2));
        let outcome = self.write(invocation, &save).await;
        if outcome.is_err() {
            Calls(invocation).clean_up("save.discard", json!({"to": self.to, "save": save})).await;
        }
        outcome
    }
}

/// Set the hosts' variables from a save. Others stay as they are
#[derive(Debug, clap::Parser)]
pub struct Restore {
    /// A save, or a folder of saves for its newest [default: the slice's shared storage]
    #[arg(value_name = "DIR")]
    folder: Option<String>,
    /// Only show the saves that are there
    #[arg(long)]
    list: bool,
    /// Take what `%pxrestart --keep` has kept and could not restore
    #[arg(long, conflicts_with_all = ["folder", "list"])]
    kept: bool,
}

#[derive(Deserialize)]
struct Listing {
    folder: String,
    saves: Vec<Saved>,
}

fn table(Listing { folder, saves }: Listing) -> String {
    if saves.is_empty() {
        return format!("There is no whole save in {folder}\n");
    }
    let row = |saved: Saved| match saved.fault {
        Some(fault) => vec![saved.folder, fault],
        None => {
            let note = if saved.in_step == Some(false) { "out of step".into() } else { saved.flaws.join("; ") };
            let (hosts, variables) = (count(saved.hosts, "host"), count(saved.variables.len(), "variable"));
            vec![saved.folder, text::size(saved.bytes), hosts, variables, note]
        }
    };
    text::table(&saves.into_iter().map(row).collect::<Vec<_>>())
}

impl Magic for Restore {
    const NAME: &str = "%pxrestore";

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let calls = Calls(invocation);
        if self.list {
            return Ok(Answer::text(table(calls.ask_one("restore.listing", json!({"folder": self.folder})).await?)));
        }
        if self.kept {
            crate::lending::lend_again(invocation).await?;
            return Ok(Answer::text(format!("Restored {}.\n", saves::restore(invocation, None).await?.counted())));
        }
        let hosts = invocation.status().await?.hosts.len();
        let saved: Saved = calls.ask_one("restore.find", json!({"folder": self.folder, "hosts": hosts})).await?;
        let restored = saves::restore(invocation, Some(&saved.folder)).await?;
        Ok(Answer::text(format!("Restored {} from {}\n", restored.counted(), saved.folder)))
    }
}
