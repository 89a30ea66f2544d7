//! `%pxfetch`, and `tpukernel fetch`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use tpukernel_base::text::count;
use tpukernel_base::{Error, ErrorKind, Ranks};
use tpukernel_wire::protocol::{Json, Task};

use super::magic::Magic;
use crate::buffers::Buffers;
use crate::fetch::{self, Fetched, Listed};
use crate::flags::Hosts;
use crate::follow;
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;
use crate::peek::Peek;
use crate::pictures::amount;

/// Hosts read every file to list it.
const LISTING_SECONDS: u32 = 3600;
const MOST_WARNINGS: usize = 10;

/// Bring files or folders from the hosts, each host's into DIR/RANK. Equal files travel once
#[derive(Debug, clap::Parser)]
pub struct Fetch {
    /// A file or a folder of the hosts, or a pattern with *, ? or **
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<String>,
    /// A folder on the machine that runs this
    #[arg(long, value_name = "DIR", default_value = "fetched")]
    to: String,
    #[command(flatten)]
    hosts: Hosts,
    /// Replace files that differ, without asking
    #[arg(short, long)]
    yes: bool,
    /// Don't wait for the running cell
    #[arg(long)]
    now: bool,
}

#[derive(Deserialize)]
struct Listing {
    files: Vec<Listed>,
    /// A sentence for each path that matches nothing, and each file that is left out.
    warnings: Vec<String>,
}

impl Fetch {
    async fn list(&self, invocation: &Invocation) -> Outcome<Vec<(Ranks, Listing)>> {
        let (name, arguments) = ("files.listing", json!({"paths": self.paths}));
        let targets = self.hosts.targets.clone().or(invocation.settings().targets);
        if self.now {
            let peek = Peek { name, arguments, targets, patience_seconds: LISTING_SECONDS };
            return Ok(invocation.slow("Listing the files", peek.all(&invocation.client().await?)).await?.answers);
        }
        let task = Task::Call { name: "files".into(), arguments: Json::of(&arguments) };
        let finished = follow::call(invocation, task, Buffers::default(), targets).await?;
        finished.check_answered()?;
        Ok(tpukernel_wire::protocol::read_values(&finished.ending.values)?)
    }
}

fn warnings(listings: &[(Ranks, Listing)]) -> String {
    let mut all = BTreeMap::<&String, Ranks>::new();
    for (ranks, listing) in listings {
        listing.warnings.iter().for_each(|warning| all.entry(warning).or_default().add(ranks));
    }
    let more = (all.len() > MOST_WARNINGS).then(|| format!("and {} more\n", all.len() - MOST_WARNINGS));
    all.iter()
        .take(MOST_WARNINGS)
        .map(|(warning, ranks)| format!("{} {warning}\n", ranks.label()))
        .chain(more)
        .collect()
}

impl Magic for Fetch {
    const NAME: &str = "%pxfetch";

    fn can_run_aside(&self) -> bool {
        self.now
    }

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let (listings, mut files) = (self.list(invocation).await?, Vec::new());
        for (ranks, listing) in &listings {
            for rank in ranks.iter() {
                let placed = |file: &Listed| (rank, Listed { name: format!("{rank}/{}", file.name), ..file.clone() });
                files.extend(listing.files.iter().map(placed));
            }
        }
        let warnings = warnings(&listings);
        if files.is_empty() {
            let error = Error::of(ErrorKind::NotFound, format!("there is no file to fetch:\n{}", warnings.trim_end()));
            return Err(error.hint("paths are the hosts' own, and start at their working folder").into());
        }
        if !warnings.is_empty() {
            invocation.warn(warnings);
        }
        let (all, ranks) = (files.len(), files.iter().map(|(rank, _)| *rank).collect::<Ranks>());
        let Fetched { unchanged, travelled } =
            fetch::fetch(invocation, invocation.path(&self.to), files, self.yes).await?;
        let kept = if unchanged > 0 {
            format!(", and {} here already", count(unchanged, "equal file"))
        } else {
            String::new()
        };
        let (fetched, ranks, travelled) = (count(all - unchanged, "file"), ranks.named(), amount(travelled));
        Ok(Answer::text(format!("Fetched {fetched} from {ranks} into {}: {travelled} travelled{kept}.\n", self.to)))
    }
}
