//! `%pxshow` and `%pxmem`.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tpukernel_base::Ranks;
use tpukernel_wire::protocol::{Json, Task};

use super::magic::Magic;
use crate::buffers::Buffers;
use crate::flags::Hosts;
use crate::front_end::Outcome;
use crate::invocation::Invocation;
use crate::settings::Settings;
use crate::{follow, memory, show};

#[derive(Debug, clap::Args)]
struct Looking {
    #[command(flatten)]
    hosts: Hosts,
    /// Look at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long)]
    now: bool,
}

impl Looking {
    fn targets(&self, invocation: &Invocation) -> Option<String> {
        self.hosts.targets.clone().or(invocation.settings().targets)
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        invocation: &Invocation,
        name: &str,
        arguments: &Value,
    ) -> Outcome<Vec<(Ranks, T)>> {
        let task = Task::Call { name: name.into(), arguments: Json::of(arguments) };
        let settings =
            Settings { now: self.now, guard: invocation.settings().guard, ..Settings::on(self.targets(invocation)) };
        let finished = follow::call_with(invocation, task, Buffers::default(), &settings).await?;
        finished.check_answered()?;
        Ok(tpukernel_wire::protocol::read_values(&finished.ending.values)?)
    }
}

/// Show an array's layout, values and pictures, or a table of a pytree's leaves. Only summaries travel
#[derive(Debug, clap::Parser)]
pub struct Show {
    /// A variable of the hosts, a part such as state.params['w'][:64], or an expression for them to evaluate
    #[arg(value_name = "EXPR", required = true)]
    expression: Vec<String>,
    #[command(flatten)]
    looking: Looking,
}

impl Magic for Show {
    const NAME: &str = "%pxshow";

    fn can_run_aside(&self) -> bool {
        self.looking.now
    }

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        // Each shard is read by one of the targets that have it, so they must know each other's process indexes.
        let (mut processes, mut ranks) = (None, None);
        if let Some(targets) = self.looking.targets(invocation) {
            let hosts = invocation.status().await?.hosts;
            let chosen = hosts.iter().map(|host| host.rank).collect::<Ranks>().select(&targets)?;
            let chosen = hosts.iter().filter(|host| chosen.contains(host.rank));
            ranks = Some(Vec::from_iter(chosen.clone().map(|host| host.rank)));
            processes = Some(Vec::from_iter(chosen.filter_map(|host| host.jax.as_ref()?.process_index)));
        }
        let expression = self.expression.join(" ");
        let arguments = json!({"expression": expression, "processes": processes, "ranks": ranks});
        Ok(show::page(&expression, &self.looking.ask(invocation, "show", &arguments).await?).into_answer())
    }
}

/// List what holds device memory, largest first
#[derive(Debug, clap::Parser)]
pub struct Mem {
    /// First let go of the arrays that only Out, _ or the last traceback hold
    #[arg(long)]
    free: bool,
    #[command(flatten)]
    looking: Looking,
}

impl Magic for Mem {
    const NAME: &str = "%pxmem";

    fn can_run_aside(&self) -> bool {
        self.looking.now
    }

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        Ok(memory::page(&self.looking.ask(invocation, "memory", &json!({"free": self.free})).await?).into_answer())
    }
}
