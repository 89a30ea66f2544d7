//! `tpukernel tpu create`.

use std::path::PathBuf;
use std::time::Duration;

use tpukernel_base::{Error, Result, text};
use tpukernel_cloud::gcloud::Place;
use tpukernel_cloud::tpu::create::{Order, read_script};
use tpukernel_cloud::tpu::{Api, Tpu, wait};
use tpukernel_infra::VmEnvironment;
use tpukernel_slice::{Home, Progress};

use crate::terminal::{Reporter, print};
use crate::times::{LONGEST_RUN, run_duration};

#[derive(Debug, clap::Args)]
#[command(mut_arg("zone", |zone| zone.help("The zone [default: CLOUDSDK_COMPUTE_ZONE, else gcloud's]")))]
pub struct Args {
    /// The TPU's name. If it ends in a number, other commands take that number for it
    name: String,
    /// The shape, such as v5litepod-16 or v5p-4x4x8
    #[arg(long, value_name = "SHAPE", required_unless_present = "infra")]
    slice: Option<String>,
    /// Take the project, zone, shape, network, file share and data disk from this environment of `tpukernel infra`
    #[arg(long, value_name = "NAME", conflicts_with_all = ["project", "zone", "network", "subnetwork"])]
    infra: Option<String>,
    /// Use spot capacity, which costs less and may be preempted
    #[arg(long)]
    spot: bool,
    /// Use the project's reservation
    #[arg(long, conflicts_with = "spot")]
    reserved: bool,
    /// Wait in line for capacity, through a queued resource of the same name
    #[arg(long)]
    queued: bool,
    /// Wait in line for flex-start capacity, which costs less and is taken back after --max-run-duration
    #[arg(long, conflicts_with_all = ["spot", "reserved"])]
    flex_start: bool,
    /// How long a flex-start TPU runs, such as 90m or 1d12h [default and limit: 7d]
    #[arg(long, value_name = "DURATION", requires = "flex_start", value_parser = run_duration)]
    max_run_duration: Option<Duration>,
    /// The runtime version [default: the usual one for the shape]
    #[arg(long)]
    version: Option<String>,
    /// The VPC network [default: default]
    #[arg(long)]
    network: Option<String>,
    /// Its subnetwork
    #[arg(long)]
    subnetwork: Option<String>,
    /// Give the workers no external addresses
    #[arg(long, alias = "internal-ips")]
    internal_ip: bool,
    /// The service account of the workers
    #[arg(long, value_name = "EMAIL")]
    service_account: Option<String>,
    /// Attach a disk: read-write to one host, read-only to several; may be repeated
    #[arg(long, value_name = "DISK[:ro|:rw]")]
    data_disk: Vec<String>,
    /// A script that each worker runs as root at every boot
    #[arg(long, value_name = "FILE")]
    startup_script: Option<PathBuf>,
    /// Return as soon as the request is accepted
    #[arg(long)]
    no_wait: bool,
    /// Print the request and send nothing
    #[arg(long)]
    dry_run: bool,
    /// Nothing is asked, but scripts written for `pu create` pass it.
    #[arg(short, long, hide = true)]
    yes: bool,
    #[command(flatten)]
    place: Place,
}

fn order(args: &Args) -> Result<Order> {
    let infra = args.infra.as_deref().map(|name| VmEnvironment::load(&Home::from_env()?, name)).transpose()?;
    let (project, zone) = match &infra {
        Some(infra) => (infra.project.clone(), Some(infra.zone.clone())),
        None => (args.place.project()?, args.place.usual_zone()?),
    };
    let no_zone = || Error::usage("no zone is set").hint("pass --zone, or run `gcloud config set compute/zone ZONE`");
    let shape = args.slice.as_deref().map(str::parse).transpose()?.or(infra.as_ref().map(|infra| infra.slice.clone()));
    let mut order = Order {
        tpu: Tpu { project, zone: zone.ok_or_else(no_zone)?, name: args.name.clone() },
        shape: shape.ok_or_else(|| Error::usage("name a shape with --slice"))?,
        version: args.version.clone(),
        spot: args.spot,
        reserved: args.reserved,
        reservation: None,
        queued: args.queued || args.flex_start,
        flex_start: args.flex_start.then(|| args.max_run_duration.unwrap_or(LONGEST_RUN)),
        network: args.network.clone(),
        subnetwork: args.subnetwork.clone(),
        external_ips: !args.internal_ip,
        service_account: args.service_account.clone(),
        data_disks: args.data_disk.clone(),
        startup_script: args.startup_script.as_deref().map(read_script).transpose()?,
    };
    if let Some(infra) = infra {
        order.join(infra)?;
    }
    Ok(order)
}

pub async fn run(args: Args) -> Result<()> {
    let order = order(&args)?;
    if args.dry_run {
        print(&format!("{:#}\n", order.spec()?));
        return Ok(());
    }
    let (api, progress, tpu) = (Api::new()?, Reporter::new(), &order.tpu);
    order.place(&api, !args.no_wait, &progress).await?;
    if let Some(duration) = order.flex_start {
        progress.note(&format!("Google Cloud deletes the TPU {} after it starts", text::duration(duration)));
    }
    if args.no_wait {
        progress.note(&format!("asked for the TPU {tpu}; `tpukernel tpu top` shows how it is getting on"));
        return Ok(());
    }
    if order.queued {
        progress.note(&format!("the TPU {tpu} is in the queue, where it stays if you stop waiting"));
    }
    wait::until_usable(&api, tpu, None, &progress).await?;
    progress.note(&format!("the TPU {tpu} is ready: `tpukernel up --tpu-vm {}`", tpu.arguments()));
    Ok(())
}
