//! `%%pxprofile`, and `%pxprofile`, which is also `tpukernel profile`.

use std::time::Duration;

use tpukernel_wire::protocol::Output;

use super::magic::Magic;
use crate::flags::Hosts;
use crate::follow;
use crate::front_end::{InNotebook, Outcome, Stop};
use crate::invocation::Invocation;
use crate::pictures::Page;
use crate::profile::Trace;
use crate::settings::Settings;

const LONGEST: f64 = 600.0;

fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| *seconds > 0.0 && *seconds <= LONGEST);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("it is not a number above 0 and up to {LONGEST}"))
}

#[derive(Debug, clap::Args)]
struct Tracing {
    /// The folder for XProf, on the machine that runs this. Each profile is a new run in it
    #[arg(long, value_name = "DIR", default_value = "profiles")]
    to: String,
    #[command(flatten)]
    hosts: Hosts,
}

impl Tracing {
    fn targets(&self, invocation: &Invocation) -> Option<String> {
        self.hosts.targets.clone().or(invocation.settings().targets)
    }
}

/// Run the cell under one trace of all hosts, and name the host that the others wait for
#[derive(Debug, clap::Parser)]
pub struct ProfileCell {
    #[command(flatten)]
    tracing: Tracing,
    /// Run at the running cell's next boundary, with its loop's variables, and let the loop go on
    #[arg(long)]
    now: bool,
}

impl Magic for ProfileCell {
    const NAME: &str = "%%pxprofile";

    fn can_run_aside(&self) -> bool {
        self.now
    }

    fn targets(&self) -> Option<String> {
        self.tracing.hosts.targets.clone()
    }

    async fn run(self, invocation: &Invocation, code: String) -> Outcome {
        let targets = self.tracing.targets(invocation);
        let settings = Settings { block: true, now: self.now, targets: targets.clone(), ..invocation.settings() };
        let trace = Trace::new(invocation, targets).await?;
        if !self.now {
            trace.await_turn().await?;
        }
        let work = async {
            trace.start().await?;
            let ending = match follow::run_code(invocation, code, &settings, InNotebook::default()).await {
                Ok(_) => return trace.finish(&self.tracing.to, true).await.map(Page::into_answer),
                Err(Stop::Cell(ending)) => ending,
                Err(stop) => return Err(stop),
            };
            // The trace of a cell that failed, or was stopped for being slow, is worth having. A new interrupt gives it up.
            let (count, interrupts) = tokio::sync::watch::channel(0);
            let (afterwards, mut earlier) =
                (Invocation { interrupts, ..invocation.clone() }, invocation.interrupts.clone());
            earlier.mark_unchanged();
            let trace = trace.for_invocation(&afterwards);
            tokio::select! {
                finished = trace.finish(&self.tracing.to, false) => match finished {
                    Ok(page) => invocation.front_end.show(Output::DisplayData { bundle: page.into_bundle(), display_id: None }),
                    Err(Stop::Error(error)) => invocation.warn(format!("Warning: {error}\n")),
                    Err(Stop::Cell(_)) => {}
                },
                _ = earlier.changed() => {}
            }
            drop(count);
            Err(Stop::Cell(ending))
        };
        trace.holding(work).await
    }
}

/// Trace all hosts for some seconds while a cell runs, and name the host that the others wait for
#[derive(Debug, clap::Parser)]
pub struct Profile {
    /// How long to trace, up to 600
    #[arg(long, value_name = "N", default_value = "5", value_parser = duration)]
    seconds: Duration,
    #[command(flatten)]
    tracing: Tracing,
    /// Changes nothing: it never waits for a cell
    #[arg(long, hide = true)]
    now: bool,
}

impl Magic for Profile {
    const NAME: &str = "%pxprofile";

    fn can_run_aside(&self) -> bool {
        true
    }

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let trace = Trace::new(invocation, self.tracing.targets(invocation)).await?;
        let work = async {
            trace.start().await?;
            let wait = async {
                tokio::time::sleep(self.seconds).await;
                Ok(())
            };
            invocation.unless_interrupted(wait).await?;
            trace.finish(&self.tracing.to, false).await.map(Page::into_answer)
        };
        trace.holding(work).await
    }
}
