//! `tpukernel logs`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tpukernel_base::{ErrorKind, Rank, Ranks, Result, text};
use tpukernel_client::{Client, unexpected};
use tpukernel_controller::describe_failures;
use tpukernel_controller::fold::Pipe;
use tpukernel_deploy::Slice;
use tpukernel_slice::backend::Part;
use tpukernel_wire::protocol::{CellId, CellSummary, Event, Outcome, Reply, Request, Verdict};

use crate::run;
use crate::slices::{Which, WhichController};
use crate::terminal::{Reporter, print, say, try_print};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("other").args(["list", "controller", "notebook", "engine"])
    .conflicts_with_all(["rank", "targets", "cell", "follow"]))]
#[command(after_help = "Examples:
  tpukernel logs                 the last cell, folded
  tpukernel logs 7 --cell 12     all that rank 7 wrote in cell 12, as it wrote it
  tpukernel logs --engine 7      what rank 7's engine says about itself")]
pub struct Args {
    /// Print this host's output alone, as it wrote it
    #[arg(conflicts_with = "targets", allow_negative_numbers = true)]
    rank: Option<String>,
    /// Print these hosts' output, such as 0-3,8 [default: all]
    #[arg(short, long, alias = "rank", value_name = "RANKS", allow_hyphen_values = true)]
    targets: Option<String>,
    /// The cell's number [default: the one that is running, else the last]
    #[arg(long, value_name = "N")]
    cell: Option<CellId>,
    /// Go on until the cell ends; Ctrl-C leaves it running
    #[arg(short, long, conflicts_with_all = ["rank", "targets"])]
    follow: bool,
    /// List the recent cells
    #[arg(long)]
    list: bool,
    /// Print the controller's own log
    #[arg(long)]
    controller: bool,
    /// Print the Jupyter server's log
    #[arg(long)]
    notebook: bool,
    /// Print this host's engine's own log
    #[arg(long, value_name = "RANK")]
    engine: Option<Rank>,
    #[command(flatten)]
    which: WhichController,
}

pub async fn run(args: Args) -> Result<()> {
    let part = args.engine.map(Part::Engine).or(args.controller.then_some(Part::Controller));
    if let Some(part) = part.or(args.notebook.then_some(Part::Notebook)) {
        return process_log(&args.which.which, part).await;
    }
    let connected = args.which.connect(&Reporter::new()).await.map_err(|error| match error.kind {
        ErrorKind::Unreachable => error.also_hint("`tpukernel logs --controller` prints its own log"),
        _ => error,
    })?;
    let Reply::Cells(cells) = connected.client.ask(Request::Cells {}).await? else { return Err(unexpected()) };
    if cells.is_empty() && args.cell.is_none() {
        say("no cell has run on this slice yet; --controller, --engine RANK and --notebook print the processes' logs");
        return Ok(());
    }
    if args.list {
        print(&list(&cells));
        return Ok(());
    }
    if args.follow {
        return run::follow(&connected.file, args.cell, false).await;
    }
    let status = connected.client.status().await?;
    if status.log_has_stalled {
        say("waiting for the cell log, whose disk does not answer");
    }
    let slice: Ranks = status.hosts.iter().map(|host| host.rank).collect();
    let chosen = args.rank.or(args.targets).map(|targets| slice.select(&targets)).transpose()?;
    cell_log(
        &connected.client,
        args.cell,
        chosen.as_ref().is_some_and(|ranks| ranks.len() == 1),
        chosen.unwrap_or(slice),
    )
    .await
}

async fn process_log(which: &Which, part: Part) -> Result<()> {
    let Slice { record, backend } = which.find().await?;
    if let Part::Engine(rank) = part {
        Ranks::all(record.hosts).select(&rank.to_string())?;
    }
    backend.process_log(&record, part).await.map(|log| print(&log))
}

fn list(cells: &[CellSummary]) -> String {
    let row = |cell: &CellSummary| {
        let state = match cell.verdict {
            None if cell.started.is_none() => "queued",
            None => "running",
            Some(Verdict::Ok) => "ok",
            Some(Verdict::Error) => "error",
            Some(Verdict::Interrupted) => "interrupted",
            Some(Verdict::Refused) => "refused",
        };
        let length = cell.milliseconds.map(Duration::from_millis).map(|length| match length.as_secs() {
            ..10 => format!("{:.1}s", length.as_secs_f64()),
            _ => text::duration(length),
        });
        let (start, length) = (cell.started.map(text::utc).unwrap_or_default(), length.unwrap_or_default());
        vec![
            cell.cell.to_string(),
            state.into(),
            start,
            length,
            cell.targets.label(),
            cell.owner.user.clone(),
            cell.title.clone(),
        ]
    };
    let heading = ["CELL", "STATE", "START", "LENGTH", "RANKS", "USER", "FIRST LINE"].map(String::from).to_vec();
    text::table(&[heading].into_iter().chain(cells.iter().map(row)).collect::<Vec<_>>())
}

/// Prints one host's output as it was written, or several hosts' folded.
async fn cell_log(client: &Client, mut cell: Option<CellId>, as_written: bool, ranks: Ranks) -> Result<()> {
    let (mut pipe, mut failures, mut position) = (Pipe::new(&ranks, true), BTreeMap::new(), None);
    // The pipe's clock stands still, so that how far apart the hosts wrote a line doesn't matter.
    let now = Instant::now();
    let in_colour = anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never;
    loop {
        let request = Request::Log { cell, targets: Some(ranks.to_string()), position, text: as_written };
        let Reply::Log { cell: id, reports, mut text, end, more } = client.ask(request).await? else {
            return Err(unexpected());
        };
        (cell, position) = (Some(id), Some(end));
        for report in reports {
            for event in report.events {
                pipe.add(report.rank, &event, now);
                if let Event::Done(outcome) = event
                    && !matches!(outcome, Outcome::Ok(_))
                {
                    failures.insert(report.rank, outcome);
                }
            }
        }
        text.extend(if more { pipe.poll(now) } else { pipe.finish(now) }.into_iter().map(|(_, lines)| lines));
        if !more {
            text.extend(describe_failures(&failures).iter().map(|entry| format!("{entry}\n")));
        }
        if !in_colour {
            text = without_colours(&text);
        }
        if try_print(&text).is_err() || !more {
            return Ok(());
        }
    }
}

/// Takes out colour codes alone. Carriage returns and other controls are part of what the host wrote.
fn without_colours(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('m') {
            Some(rest) => plain += rest,
            None => plain.extend(["\x1b[", piece]),
        }
    }
    plain
}
