//! `tpukernel tpu list` and `top`.

use std::io::IsTerminal;
use std::time::Duration;

use tpukernel_base::Result;
use tpukernel_cloud::gcloud::Place;
use tpukernel_cloud::tpu::Api;
use tpukernel_cloud::tpu::listing::Listing;
use tpukernel_slice::Home;

use crate::terminal::{print, say, try_print};
use crate::times::seconds;

#[derive(Debug, clap::Args)]
#[command(mut_arg("zone", |zone| zone.help("Only this zone [default: all]")))]
pub struct ListArgs {
    /// Only this TPU, by name or number; may be repeated
    #[arg(short, long, value_name = "NAME")]
    tpu: Vec<String>,
    /// Leave out a TPU of -t that doesn't exist, without an error
    #[arg(short, long)]
    silent: bool,
    /// How to print the list
    #[arg(short, long, value_parser = ["text", "json"], default_value = "text")]
    format: String,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(Debug, clap::Args)]
#[command(mut_arg("zone", |zone| zone.help("Only this zone [default: all]")))]
pub struct TopArgs {
    /// Seconds between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    interval: Duration,
    #[command(flatten)]
    place: Place,
}

pub async fn list(args: ListArgs) -> Result<()> {
    let project = args.place.project()?;
    let mut listing = Listing::fetch(&Api::new()?, &project, args.place.zone.as_deref()).await?;
    let remarks = listing.remarks(&Home::from_env()?, &args.place)?;
    listing.keep(&args.tpu, &args.place, args.silent)?;
    print(&if args.json || args.format == "json" { format!("{:#}\n", listing.json()) } else { listing.table() });
    remarks.iter().for_each(|remark| say(remark));
    Ok(())
}

pub async fn top(args: TopArgs) -> Result<()> {
    let (api, project) = (Api::new()?, args.place.project()?);
    let clear = if std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    let mut shown: Option<String> = None;
    loop {
        let (frame, remarks) = match (Listing::fetch(&api, &project, args.place.zone.as_deref()).await, shown) {
            (Ok(listing), _) => {
                let heading = format!("TPUs of {project} at {}", chrono::Utc::now().format("%T UTC"));
                (format!("{heading}\n{}\n", listing.table()), listing.remarks(&Home::from_env()?, &args.place)?)
            }
            (Err(failure), Some(frame)) => {
                (frame, vec![format!("this list is out of date: {}", failure.error.message)])
            }
            (Err(failure), None) => return Err(failure.error),
        };
        if try_print(&format!("{clear}{frame}")).is_err() {
            return Ok(());
        }
        remarks.iter().for_each(|remark| say(remark));
        shown = Some(frame);
        tokio::time::sleep(args.interval).await;
    }
}
