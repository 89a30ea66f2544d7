//! One trace of all hosts. `engine/worker/looks/profile.py` takes each host's.

mod report;
mod xplane;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tpukernel_base::{Context, Ranks, Result, random_hex};
use tpukernel_wire::protocol::{Json, Task};

use crate::buffers::Buffers;
use crate::client::Client;
use crate::fetch::{self, Listed};
use crate::follow;
use crate::front_end::Outcome;
use crate::invocation::Invocation;
use crate::peek::{Peek, Peeked};
use crate::pictures::Page;

/// Hosts give a trace up after a minute without a word from its client.
const RENEWAL: Duration = Duration::from_secs(10);
const BRIEF_SECONDS: u32 = 5;
const STARTING_SECONDS: u32 = 60;
const WRITING_SECONDS: u32 = 1800;

#[derive(Deserialize)]
struct Written {
    file: Listed,
    window: xplane::Window,
}

pub struct Trace<'a> {
    invocation: &'a Invocation,
    client: Client,
    targets: Option<String>,
    token: String,
}

impl<'a> Trace<'a> {
    pub async fn new(invocation: &'a Invocation, targets: Option<String>) -> Outcome<Self> {
        Ok(Self { invocation, client: invocation.client().await?, targets, token: random_hex(8) })
    }

    /// The same trace, for another invocation to finish.
    pub fn for_invocation<'b>(&self, invocation: &'b Invocation) -> Trace<'b> {
        Trace { invocation, client: self.client.clone(), targets: self.targets.clone(), token: self.token.clone() }
    }

    fn peek(&self, name: &'static str, mut arguments: Value, patience_seconds: u32) -> Peek<'static> {
        arguments["token"] = self.token.as_str().into();
        Peek { name, arguments, targets: self.targets.clone(), patience_seconds }
    }

    /// Waits for the cells that are ahead, which are not to be in the trace.
    pub async fn await_turn(&self) -> Outcome<()> {
        let task = Task::Call { name: "profile.turn".into(), arguments: Json::of(&json!({})) };
        follow::call(self.invocation, task, Buffers::default(), self.targets.clone()).await.map(drop)
    }

    pub async fn start(&self) -> Outcome<()> {
        let peek = self.peek("profile.start", json!({}), STARTING_SECONDS);
        let started =
            async { peek.all::<()>(&self.client).await.map_err(|error| error.during("nothing was profiled")) };
        self.invocation.slow("Starting the trace", started).await.map(drop)
    }

    async fn keep_renewing(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL).await;
            // A host that has lost the trace says so when it is to write it.
            drop(self.peek("profile.renew", json!({}), BRIEF_SECONDS).some::<()>(&self.client).await);
        }
    }

    /// Does `work`, which starts and finishes the trace. However that ends, the hosts then let go of it.
    pub async fn holding<T>(&self, work: impl Future<Output = T>) -> T {
        let done = tokio::select! {
            done = work => done,
            never = self.keep_renewing() => match never {},
        };
        let discard = self.peek("profile.discard", json!({}), BRIEF_SECONDS).some::<()>(&self.client);
        drop(tokio::time::timeout(Duration::from_secs(BRIEF_SECONDS.into()), discard).await);
        done
    }

    /// Stops the trace and brings it to `to`. With `settle`, hosts first wait for what their devices still compute.
    pub async fn finish(&self, to: &str, settle: bool) -> Outcome<Page> {
        let peek = self.peek("profile.stop", json!({"settle": settle}), WRITING_SECONDS);
        let Peeked { answers: written, fault, .. } =
            self.invocation.slow("Writing the trace", peek.some::<Written>(&self.client)).await?;
        match fault {
            Some(fault) if written.is_empty() => return Err(fault.during("the profile is lost").into()),
            Some(fault) => self.invocation.warn(format!("Warning: the profile lacks some hosts: {}\n", fault.message)),
            None => {}
        }
        // XProf finds runs at this place in its folder, and names each host after its file.
        let run = format!("plugins/profile/{}", chrono::Utc::now().format("%Y_%m_%d_%H_%M_%S_%3f"));
        let each = || written.iter().flat_map(|(ranks, written)| ranks.iter().map(move |rank| (rank, written)));
        let name = |rank| format!("{run}/rank{rank}.xplane.pb");
        let files = each().map(|(rank, written)| (rank, Listed { name: name(rank), ..written.file.clone() }));
        let folder = self.invocation.path(to);
        fetch::fetch(self.invocation, folder.clone(), files.collect(), false).await?;

        let traces = Vec::from_iter(each().map(|(rank, written)| (rank, folder.join(name(rank)), written.window)));
        let read_all = move || traces.iter().map(|(rank, file, window)| Ok((*rank, read(file, *window)?))).collect();
        let times: Vec<_> = self.invocation.blocking("Reading the trace", read_all).await?;
        let mut page = report::page(&times);
        let hosts: Ranks = times.iter().map(|(rank, _)| *rank).collect();
        let logdir = shlex::try_quote(to).unwrap_or(to.into());
        page.line(&format!("The trace of {} is in {to}/{run}. `xprof --logdir {logdir}` opens it.", hosts.named()));
        Ok(page)
    }
}

fn read(file: &Path, window: xplane::Window) -> Result<xplane::Times> {
    let bytes = std::fs::read(file).context(format_args!("can't read {}", file.display()))?;
    xplane::times(&bytes, window).context(format_args!("{} is no trace that tpukernel can read", file.display()))
}
