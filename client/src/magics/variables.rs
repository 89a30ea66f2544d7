//! The flags of `%pxpush` and `%pxpull`. `notebook-ext/tpukernel/magics/transfer.py` carries them out.

use serde_json::json;
use tpukernel_wire::protocol::Json;

use super::magic::Magic;
use crate::flags::Hosts;
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;
use crate::split;

/// Send the notebook's values to every host, under the same names
#[derive(clap::Parser)]
pub struct Push {
    /// A variable, function or class of the notebook
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    hosts: Hosts,
    /// Make global arrays, and send each host only its shards. The hosts evaluate EXPR: a sharding, a PartitionSpec
    /// such as P('x') for the current mesh, or a pytree of them
    #[arg(long, value_name = "EXPR")]
    sharding: Option<String>,
    /// Push at the running cell's next boundary, also to its loop's variables, and let the loop go on
    #[arg(long)]
    now: bool,
}

impl Magic for Push {
    const NAME: &str = "%pxpush";
    const IS_IN_PYTHON: bool = true;

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let targets = self.hosts.targets.or(invocation.settings().targets);
        let names = split::names(&self.names);
        Ok(Answer::Value(Json::of(
            &json!({"names": names, "targets": targets, "sharding": self.sharding, "now": self.now}),
        )))
    }
}

/// Bring the hosts' value: one if they agree, else a list by rank. JAX's arrays arrive whole, as NumPy's
#[derive(clap::Parser)]
#[command(after_help = "`%pxpull x` sets the notebook's `x`, and `y = %pxpull x` sets only `y`.")]
pub struct Pull {
    /// A variable of the hosts, or a part such as state.params['w'] or w[:2, ::4]
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    hosts: Hosts,
    /// Pull it even if it is over 1 GiB
    #[arg(short, long)]
    force: bool,
    /// Pull at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long)]
    now: bool,
}

impl Magic for Pull {
    const NAME: &str = "%pxpull";
    const IS_IN_PYTHON: bool = true;

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let (names, targets) = (split::names(&self.names), self.hosts.targets.or(invocation.settings().targets));
        Ok(Answer::Value(Json::of(&json!({"names": names, "targets": targets, "force": self.force, "now": self.now}))))
    }
}
