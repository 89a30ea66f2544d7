//! `tpukernel status`.

use std::io::IsTerminal;
use std::time::Duration;

use serde_json::json;
use tpukernel_base::Result;
use tpukernel_controller::status_table;
use tpukernel_wire::protocol::{Request, Status};

use crate::slices::{Connected, WhichController};
use crate::terminal::{Reporter, try_print};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  tpukernel status --watch\n  tpukernel status --json | jq -r .connection_file")]
pub struct Args {
    /// Print JSON; with --watch, one line for each change
    #[arg(long)]
    json: bool,
    /// Keep it on the screen, up to date
    #[arg(short, long)]
    watch: bool,
    /// Let hosts go on as they are, after a warning that they are out of step
    #[arg(long)]
    dismiss: bool,
    #[command(flatten)]
    which: WhichController,
}

fn describe(args: &Args, Connected { file, slice, .. }: &Connected, status: &Status) -> String {
    let record = slice.as_ref().map(|slice| &slice.record);
    let url = record.and_then(|record| record.notebook_url.as_ref());
    let owner = record.and_then(|record| record.owner.as_ref());
    if !args.json {
        let line = |label, value: Option<&String>| value.map(|value| format!("{label}: {value}\n")).unwrap_or_default();
        return status_table(status) + &line("owner", owner) + &line("notebook", url);
    }
    let described = json!({
        "name": status.name,
        "backend": record.map(|record| &record.backend),
        "owner": owner,
        "slice": record.and_then(|record| record.shape.as_ref()),
        "connection_file": std::path::absolute(file).as_ref().unwrap_or(file).to_string_lossy(),
        "notebook_url": url,
        "controller_pid": status.controller_pid,
        "hosts": status.hosts,
        "warnings": status.warnings,
        "in_step": status.in_step,
        "idle_seconds": status.idle_seconds,
        "autosave_seconds": status.care.autosave,
        "idle_timeout_seconds": status.care.idle_timeout,
        "last_save": status.care.last_save,
        "parked": status.care.is_parked,
    });
    if args.watch { format!("{described}\n") } else { format!("{described:#}\n") }
}

pub async fn run(args: Args) -> Result<()> {
    let connected = args.which.connect(&Reporter::new()).await?;
    if args.dismiss {
        connected.client.ask(Request::Dismiss {}).await?;
    }
    let redraws = args.watch && !args.json && std::io::stdout().is_terminal();
    let mut shown = String::new();
    loop {
        // Where it adds lines, the idle time alone is not worth another.
        let change = |status| Status { idle_seconds: None, ..status };
        let (text, state) = match connected.client.status().await {
            Ok(status) if redraws => (describe(&args, &connected, &status), None),
            Ok(status) => (describe(&args, &connected, &status), Some(describe(&args, &connected, &change(status)))),
            Err(error) if args.watch && !args.json && connected.file.exists() => (format!("{error}\n"), None),
            Err(error) => return Err(error),
        };
        let start = if redraws { "\x1b[H\x1b[J" } else { "" };
        let state = state.unwrap_or_else(|| text.clone());
        if (state != shown && try_print(&format!("{start}{text}")).is_err()) || !args.watch {
            return Ok(());
        }
        shown = state;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
