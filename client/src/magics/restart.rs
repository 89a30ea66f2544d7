//! `%pxrestart`.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use serde::Deserialize;
use tpukernel_base::text::indent;
use tpukernel_base::{Error, ErrorKind, Ranks};
use tpukernel_wire::protocol::{CellId, Reply, Request, read_values};

use super::magic::Magic;
use crate::client::unexpected;
use crate::front_end::{Answer, Outcome, Stop};
use crate::invocation::Invocation;
use crate::{lending, saves};

/// Start a fresh Python on every host. Without --keep, all variables are lost
#[derive(Debug, clap::Parser)]
pub struct Restart {
    /// Don't ask first, even if another client's cell is running, or if --keep replaces what was never restored
    #[arg(short, long)]
    yes: bool,
    /// Give the fresh Python the same variables, even if hosts are stuck
    #[arg(long)]
    keep: bool,
}

#[derive(Deserialize)]
struct Kept {
    failure: Option<String>,
}

/// Returns the last cell whose changes are kept, and the hosts that had nothing to keep.
async fn keep(invocation: &Invocation, yes: bool) -> Outcome<(CellId, Ranks)> {
    let client = invocation.client().await?;
    let pace = ConstantBuilder::new().with_delay(Duration::from_millis(100)).without_max_times();
    let asking = (|| client.ask(Request::Keep { yes })).retry(pace).when(|error| error.kind == ErrorKind::Busy);
    let Reply::Kept { values, after, absent } = invocation.slow("Writing the variables", asking).await? else {
        return Err(unexpected().into());
    };
    let failure = |(ranks, Kept { failure: why }): (Ranks, Kept)| {
        Some(format!("\n{}", indent(&format!("{} {}", ranks.label(), why?))))
    };
    match read_values(&values)?.into_iter().filter_map(failure).collect::<String>() {
        failures if failures.is_empty() => Ok((after, absent)),
        failures => {
            Err(Error::new(format!("nothing was restarted, since not every host has kept its variables:{failures}"))
                .hint("mend that and try again, or restart without `--keep`")
                .into())
        }
    }
}

impl Restart {
    async fn restart(&self, invocation: &Invocation, kept_after: Option<CellId>) -> Outcome {
        let report = match invocation.report(Request::Restart { yes: self.yes, kept_after }).await {
            Err(Stop::Error(refusal)) if refusal.kind == ErrorKind::NeedsConsent => {
                invocation.confirm(refusal, "Restart anyway?").await?;
                invocation.report(Request::Restart { yes: true, kept_after }).await?
            }
            outcome => outcome?,
        };
        invocation.session.widgets.close_all();
        Ok(report)
    }
}

impl Magic for Restart {
    const NAME: &str = "%pxrestart";

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        if !self.keep {
            return self.restart(invocation, None).await;
        }
        let (kept_after, absent) = keep(invocation, self.yes).await?;
        let Answer::Report { text, .. } = self.restart(invocation, Some(kept_after)).await? else {
            return Err(unexpected().into());
        };
        let restoring = async {
            if !absent.is_empty() {
                let all: Ranks = invocation.status().await?.hosts.iter().map(|host| host.rank).collect();
                lending::lend(invocation, &all.without(&absent), &absent).await?;
            }
            saves::restore(invocation, None).await
        };
        let restored = restoring.await.inspect_err(|_| {
            invocation
                .warn("Python has restarted, and the variables are still kept: `%pxrestore --kept` tries again.\n");
        })?;
        Ok(Answer::text(format!("{} Kept {}.\n", text.trim_end(), restored.counted())))
    }
}
