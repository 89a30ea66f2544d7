//! `tpukernel tpu`.

mod babysit;
mod create;
mod delete;
mod list;
mod recreate;

use tpukernel_base::Result;
use tpukernel_cloud::agent;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpukernel tpu create pod-1 --slice v5litepod-16 --spot\n  tpukernel up --tpu-vm 1")]
pub struct TpuArgs {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the project's TPUs, in all zones
    #[command(after_help = "Examples:\n  tpukernel tpu list\n  tpukernel tpu list -t pod-1 -t 2 --format json")]
    List(list::ListArgs),
    /// Keep the list of TPUs on the screen
    #[command(after_help = "Example:\n  tpukernel tpu top --zone us-east5-b")]
    Top(list::TopArgs),
    /// Create a TPU and wait until it is healthy
    #[command(after_help = "Examples:\n  tpukernel tpu create pod-1 --slice v5litepod-16 --spot --queued\n  \
                            tpukernel tpu create pod-2 --infra lab")]
    Create(create::Args),
    /// Delete TPUs, with their boot disks and their queued resources
    #[command(after_help = "Example:\n  tpukernel tpu delete pod-1 --yes")]
    Delete(delete::Args),
    /// Delete a TPU and create it again as it was, or finish doing so
    #[command(after_help = "Example:\n  tpukernel tpu recreate pod-1 --preempted --yes -c ./resume.sh")]
    Recreate(recreate::Args),
    /// Give a TPU a fresh system. The API has no reimage, so this deletes and creates it, as recreate does
    #[command(after_help = "Example:\n  tpukernel tpu reimage pod-1 --version v2-alpha-tpuv5-lite")]
    Reimage(recreate::Args),
    /// Recreate a TPU whenever it is preempted, and bring back the slice that ran on it
    #[command(after_help = "Example:\n  tpukernel tpu babysit pod-1 -c 'tpukernel run -- python train.py --resume'")]
    Babysit(babysit::Args),
    #[command(hide = true)]
    Agent(agent::Args),
}

pub async fn tpu(args: TpuArgs) -> Result<()> {
    match args.command {
        Command::List(args) => list::list(args).await,
        Command::Top(args) => list::top(args).await,
        Command::Create(args) => create::run(args).await,
        Command::Delete(args) => delete::run(args).await,
        Command::Recreate(args) => recreate::run(args).await,
        Command::Reimage(args) => recreate::reimage(args).await,
        Command::Babysit(args) => babysit::run(args).await,
        Command::Agent(args) => agent::run(args),
    }
}
