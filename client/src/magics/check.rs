//! `%pxcheck`, and `tpukernel check`.

use serde_json::json;
use tpukernel_base::{Error, Ranks, Result};
use tpukernel_wire::protocol::{Ending, Json, Task};

use super::magic::Magic;
use crate::agreement::{Description, Part, Report, compare};
use crate::buffers::Buffers;
use crate::flags::Hosts;
use crate::follow::{self, Finished};
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;
use crate::settings::Settings;
use crate::split;

/// Fail unless these values, and all replicas in them, agree between the hosts and are finite
#[derive(Debug, clap::Parser)]
pub struct Check {
    /// A variable of the hosts, or a part such as state.params['w']
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    hosts: Hosts,
    /// Check at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long)]
    pub now: bool,
}

impl Check {
    fn names(&self) -> Vec<String> {
        split::names(&self.names).into_iter().map(|name| name.trim().into()).collect()
    }

    pub fn hosts(&self) -> Option<String> {
        self.hosts.targets.clone()
    }

    /// The cell in which each host describes the values.
    pub fn task(&self) -> Result<Task> {
        match self.names() {
            names if names.is_empty() => Err(Error::usage("there is nothing to check").hint("name a variable")),
            names => Ok(Task::Call { name: "check".into(), arguments: Json::of(&json!({"variables": names})) }),
        }
    }

    /// Takes how that cell ended on `targets`, and returns what to tell the user if all is well.
    pub fn conclude(&self, targets: Ranks, ending: Ending) -> Result<String> {
        let finished = Finished { targets, ending, buffers: Vec::new() };
        finished.check_answered()?;
        let names = self.names();
        let mut by_name: Vec<Vec<Description>> = names.iter().map(|_| Vec::new()).collect();
        for answer in &finished.ending.values {
            let values = answer.value.parse::<Vec<Vec<Part>>>().filter(|values| values.len() == names.len());
            let values =
                values.ok_or_else(|| Error::new(format!("can't read the answer of {}", answer.ranks.named())))?;
            for (descriptions, parts) in by_name.iter_mut().zip(values) {
                descriptions.push(Description { ranks: answer.ranks.clone(), parts });
            }
        }
        let mut report = Report::default();
        by_name.iter().for_each(|descriptions| compare(descriptions, &mut report));
        report.conclude(&names, &finished.targets)
    }
}

impl Magic for Check {
    const NAME: &str = "%pxcheck";

    fn can_run_aside(&self) -> bool {
        self.now
    }

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let settings = Settings { now: self.now, ..Settings::on(self.hosts().or(invocation.settings().targets)) };
        let finished = follow::call_with(invocation, self.task()?, Buffers::default(), &settings).await?;
        Ok(Answer::text(self.conclude(finished.targets, finished.ending)?))
    }
}
