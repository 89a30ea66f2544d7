//! `tpukernel tpu babysit`.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tpukernel_base::{Context, Error, ErrorKind, Result};
use tpukernel_cloud::gcloud::Place;
use tpukernel_cloud::lifecycle::babysit::{Babysitter, Options};
use tpukernel_slice::{Home, Progress};

use crate::care::{NOTIFY_VARIABLE, notify_url};
use crate::terminal::say;
use crate::times::seconds;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The TPU, by name or number
    name: String,
    /// Seconds between looks at it
    #[arg(short, long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    interval: Duration,
    /// Run this shell command on this machine after each repair; may be repeated. The next preemption ends it
    #[arg(short, long)]
    command: Vec<String>,
    /// Post to this URL, such as a Slack webhook, when the TPU is preempted, is back, or is no longer watched
    #[arg(long, value_name = "URL", env = NOTIFY_VARIABLE, hide_env_values = true)]
    notify: Option<String>,
    /// Say when it would be recreated, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    place: Place,
}

/// Lines with the time, since they are read the morning after.
struct Log;

impl Progress for Log {
    fn step(&self, text: &str) {
        self.note(text);
    }

    fn note(&self, text: &str) {
        say(&format!("{} {text}", chrono::Utc::now().format("%F %T UTC")));
    }
}

pub async fn run(args: Args) -> Result<()> {
    let Args { name, interval, command, notify, dry_run, place } = args;
    let notify = notify_url(notify.as_ref())?.filter(|url| !url.is_empty());
    let options = Options { name, place, interval, commands: command, notify, dry_run };
    let mut babysitter = Babysitter::new(Home::from_env()?, options, Arc::new(Log)).await?;
    let listen = |kind| signal(kind).context("can't handle signals");
    let (mut interrupted, mut terminated) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let stopped = |kind| Err(Error::of(kind, "stopped; nobody is watching the TPU now"));
    let outcome = tokio::select! {
        outcome = babysitter.watch() => outcome,
        _ = interrupted.recv() => stopped(ErrorKind::Interrupted),
        _ = terminated.recv() => stopped(ErrorKind::Terminated),
    };
    babysitter.finish(&outcome).await;
    outcome
}
