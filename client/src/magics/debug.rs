//! `%pxdebug`.

use serde_json::json;
use tpukernel_wire::protocol::{Json, Task};

use super::magic::Magic;
use crate::buffers::Buffers;
use crate::follow;
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;

/// Open a post-mortem debugger on one host's last error, in the notebook's input box. `q` leaves it
#[derive(clap::Parser)]
pub struct Debug {
    /// The host, as the cell's error names it
    #[arg(allow_negative_numbers = true, value_parser = one_rank)]
    rank: i64,
}

fn one_rank(text: &str) -> Result<i64, &'static str> {
    text.trim_matches(['[', ']']).parse().map_err(|_| "%pxdebug takes one rank, such as `%pxdebug 0`")
}

impl Magic for Debug {
    const NAME: &str = "%pxdebug";

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let task = Task::Call { name: "debug".into(), arguments: Json::of(&json!({})) };
        follow::call(invocation, task, Buffers::default(), Some(self.rank.to_string())).await?;
        Ok(Answer::Nothing {})
    }
}
