//! The OpenTofu module and the commands that drive it.

mod affected;
mod commands;
mod confirm;
mod environment;
mod fill;
mod next_steps;
mod output;
mod plan;
mod settings;
mod settings_file;
mod tofu;
mod vm;

use std::path::PathBuf;

use tpukernel_base::Result;
use tpukernel_slice::Home;

pub use crate::affected::{AffectedSlices, TpuVm};
use crate::confirm::Consent;
use crate::environment::Environment;
use crate::settings::{Platform, Settings};
pub use crate::vm::VmEnvironment;

/// Make the network, cluster, TPUs and storage that a slice needs in Google Cloud
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  tpukernel infra init --slice v5litepod-256 --project my-project --zone us-west4-a
  tpukernel infra apply")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Write the settings file of a new environment, and print its path
    #[command(after_help = "Examples:
  tpukernel infra init --slice v5litepod-256 --project my-project --zone us-west4-a --spot
  tpukernel infra init --name lab --tpu-vm --slice v6e-16 --project my-project --zone us-east5-b \\
      --data-disk-gib 500 --ssh-from 203.0.113.7")]
    Init(Init),
    /// Show what `apply` would change
    #[command(after_help = "Example:\n  tpukernel infra plan --name lab --details")]
    Plan {
        #[command(flatten)]
        which: Which,
        /// Show every attribute, as OpenTofu prints it
        #[arg(long)]
        details: bool,
        /// Don't fail if the plan deletes Filestore, the data disk or the bucket
        #[arg(long)]
        delete_data: bool,
    },
    /// Make the project match the settings, and print the commands that start the slice
    #[command(after_help = "Example:\n  tpukernel infra apply --name lab")]
    Apply {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        consent: Consent,
    },
    /// Fill the data disk by running a script on a temporary VM
    #[command(after_help = "Example:\n  tpukernel infra fill --name lab prepare.sh")]
    Fill {
        #[command(flatten)]
        which: Which,
        /// Runs as root in the disk's top folder: with bash, unless it starts with #!
        script: PathBuf,
        /// Google deletes the VM after this many hours, finished or not
        #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u32).range(1..=2880))]
        max_hours: u32,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete what `apply` made, but keep the stored data and its network
    #[command(after_help = "Examples:
  tpukernel infra destroy --only tpu       stop the TPUs' cost
  tpukernel infra destroy                  keep only the data
  tpukernel infra destroy --delete-data    keep nothing")]
    Destroy {
        #[command(flatten)]
        which: Which,
        /// Delete only this part
        #[arg(long, value_name = "PART", value_parser = ["tpu"], conflicts_with = "delete_data")]
        only: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, clap::Args)]
struct Which {
    /// The environment; needed only if there are several
    #[arg(long)]
    name: Option<String>,
}

#[derive(Debug, clap::Args)]
struct Init {
    /// The environment's name, which goes into the name of all that it makes
    #[arg(long, default_value = "default")]
    name: String,
    /// The slice's shape, such as v5litepod-256
    #[arg(long, value_name = "SHAPE")]
    slice: String,
    /// The id of a Google Cloud project with billing
    #[arg(long)]
    project: String,
    /// A zone that offers the slice, such as us-west4-a
    #[arg(long)]
    zone: String,
    /// Another wiring than the usual one, such as 4x4x16
    #[arg(long)]
    topology: Option<String>,
    /// The number of slices, each a TPU pool of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    num_slices: u32,
    /// Use spot TPUs, which Google can take back at any time
    #[arg(long, conflicts_with = "reservation")]
    spot: bool,
    /// On GKE, keep the TPU pools empty until `up --flex-start` asks for TPUs
    #[arg(long, conflicts_with_all = ["spot", "reservation", "tpu_vm"])]
    flex_start: bool,
    /// Take the TPUs from this reservation
    #[arg(long, value_name = "NAME")]
    reservation: Option<String>,
    /// Prepare for TPU VMs, and leave out GKE
    #[arg(long)]
    tpu_vm: bool,
    /// For TPU VMs: add a disk of this size that every host reads
    #[arg(long, value_name = "GIB")]
    data_disk_gib: Option<u32>,
    /// For TPU VMs: allow SSH from these addresses or ranges, or `iap` for Identity-Aware Proxy
    #[arg(long, value_name = "SOURCE,...", value_delimiter = ',')]
    ssh_from: Vec<String>,
    /// Keep OpenTofu's state in this bucket, which must exist, and not on this machine
    #[arg(long, value_name = "BUCKET")]
    state_bucket: Option<String>,
}

impl Init {
    fn settings(self) -> Settings {
        let bare = |bucket: String| bucket.trim_start_matches("gs://").trim_end_matches('/').to_owned();
        Settings {
            project: self.project,
            zone: self.zone,
            platform: if self.tpu_vm { Platform::TpuVm } else { Platform::Gke },
            slice: self.slice,
            topology: self.topology,
            num_slices: self.num_slices,
            spot: self.spot,
            flex_start: self.flex_start,
            // A reservation is billed whether or not it is used.
            scale_to_zero: !self.tpu_vm && self.reservation.is_none(),
            reservation: self.reservation,
            data_disk_gib: self.data_disk_gib.unwrap_or(0),
            ssh_from: self.ssh_from,
            state_bucket: self.state_bucket.map(bare),
            ..Settings::default()
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let home = Home::from_env()?;
    let find = |which: Which| Environment::find(&home, which.name.as_deref());
    match args.command {
        Command::Init(init) => commands::init(&home, &init.name.clone(), init.settings()),
        Command::Plan { which, details, delete_data } => commands::plan(&find(which)?, details, delete_data),
        Command::Apply { which, consent } => commands::apply(&find(which)?, consent),
        Command::Fill { which, script, max_hours, consent } => fill::fill(&find(which)?, &script, max_hours, consent),
        Command::Destroy { which, only, consent } => commands::destroy(&find(which)?, only.is_some(), consent),
    }
}
