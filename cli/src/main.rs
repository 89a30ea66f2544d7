//! The one binary.

mod care;
mod controller;
mod doctor;
mod down;
mod free;
mod hosts;
mod interrupt;
mod kernel;
mod list;
mod logs;
mod magic;
mod pod;
mod run;
mod shell;
mod slices;
mod status;
mod terminal;
mod times;
mod up;
mod vms;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tpukernel_base::{Context, Result};
use tpukernel_client::magics;
use tpukernel_deploy::{Slice, chips, preflight};

use crate::slices::{Which, all_slices};

#[cfg(all(target_os = "linux", not(target_feature = "crt-static")))]
compile_error!(
    "on Linux tpukernel must be static, because `up` copies it to other machines: \
     unset RUSTFLAGS, or add `-C target-feature=+crt-static` to it"
);

/// Make a TPU slice feel like one machine in a notebook
#[derive(Debug, Parser)]
#[command(name = "tpukernel", version, max_term_width = 110)]
#[command(after_help = "Example:
  tpukernel up --local --slice v5litepod-16
  tpukernel run -c 'print(\"hello\")'
  tpukernel down")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start a slice on Kubernetes, on TPU VMs or on this machine, or repair one
    Up(Box<up::Args>),
    /// Check all that `up` needs, and say why a slice is stuck; it takes the flags of `up`
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(Box<doctor::Args>),
    /// List the running slices
    List(list::Args),
    /// Show the state of every host
    Status(status::Args),
    /// Forward a slice's ports to this machine, and print its notebook's URL
    #[command(after_help = "Example:\n  tpukernel connect --name train --namespace research")]
    Connect(Which),
    /// Run code, a Python file or a program on every host
    Run(run::Args),
    /// Print a cell's full output, or the log of one of the slice's processes
    Logs(logs::Args),
    /// Show where each host's Python is, the odd host first
    Stack(hosts::StackArgs),
    /// Fail unless values agree between the hosts and are finite
    Check(run::check::Args),
    /// Interrupt a cell that is running or queued, whoever started it
    Interrupt(interrupt::Args),
    /// Start a fresh Python on every host
    #[command(after_help = "The ranks and the pods stay.\n\nExample:\n  tpukernel restart --keep")]
    Restart(magic::Args<magics::Restart>),
    /// Write the hosts' variables to a folder that all of them reach
    #[command(after_help = "Example:\n  tpukernel save --to /mnt/share/run-1")]
    Save(magic::Args<magics::Save>),
    /// Set the hosts' variables from a save
    #[command(after_help = "Example:\n  tpukernel restore /mnt/share/run-1")]
    Restore(magic::Args<magics::Restore>),
    /// Copy a folder's changed files to every host, put it on the path, and reload the changed modules
    #[command(after_help = "Example:\n  tpukernel sync ~/project/mylib")]
    Sync(magic::Args<magics::SyncFolder>),
    /// Bring files or folders from the hosts, each host's into DIR/RANK
    #[command(after_help = "Example:\n  tpukernel fetch '/tmp/tpu_logs/*.INFO' --to logs")]
    Fetch(magic::Args<magics::Fetch>),
    /// List what holds device memory, largest first
    #[command(after_help = "Example:\n  tpukernel mem --now")]
    Mem(magic::Args<magics::Mem>),
    /// Trace all hosts while a cell runs, and name the host that the others wait for
    #[command(after_help = "Example:\n  tpukernel profile --seconds 5")]
    Profile(magic::Args<magics::Profile>),
    /// Check the hosts' network, volume, versions and chips
    Preflight(hosts::PreflightArgs),
    /// Open a shell on every host, in tmux
    Shell(OnSlice<shell::Args>),
    /// Find and end the processes that hold the chips
    Free(OnSlice<free::Args>),
    /// Stop a slice
    Down(down::Args),
    /// List, create and look after TPU VMs
    Tpu(vms::TpuArgs),
    Infra(tpukernel_infra::Args),
    /// Run a controller, in place of ipcontroller
    Controller(controller::Args),
    /// Run an engine, in place of ipengine
    Engine(tpukernel_serve::engine::Args),
    /// Run the slice as a Jupyter kernel
    Kernel(kernel::Args),
    /// Print a script that completes tpukernel's commands in a shell
    #[command(after_help = "Example:\n  source <(tpukernel completions bash)")]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Forward {
        #[arg(long)]
        name: String,
    },
    #[command(hide = true)]
    Probe(preflight::ProbeArgs),
    #[command(hide = true)]
    ChipHolders(chips::HoldersArgs),
    #[command(hide = true)]
    Bridge(kernel::BridgeArgs),
    /// What the Kubernetes backend runs in its pods, or to enter them
    #[command(subcommand, hide = true, after_help = "Example:\n  tpukernel pod enter -- python3 -m pip list")]
    Pod(pod::PodCommand),
}

#[derive(Debug, clap::Args)]
struct OnSlice<Own: clap::Args> {
    #[command(flatten)]
    own: Own,
    #[command(flatten)]
    which: Which,
}

async fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Up(args) => up::run(*args).await,
        Command::Doctor(args) => doctor::run(*args).await,
        Command::List(args) => list::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::Connect(which) => up::connect(&which).await,
        Command::Run(args) => run::run(args).await,
        Command::Logs(args) => logs::run(args).await,
        Command::Stack(args) => hosts::stack(args).await,
        Command::Check(args) => run::check::run(args).await,
        Command::Interrupt(args) => interrupt::run(args).await,
        Command::Restart(args) => magic::run(args, |text| terminal::say(text.trim_end())).await,
        Command::Save(args) => magic::run(args, terminal::print).await,
        Command::Restore(args) => magic::run(args, terminal::print).await,
        Command::Sync(args) => magic::run(args, terminal::print).await,
        Command::Fetch(args) => magic::run(args, terminal::print).await,
        Command::Mem(args) => magic::run(args, terminal::print).await,
        Command::Profile(args) => magic::run(args, terminal::print).await,
        Command::Preflight(args) => hosts::preflight(args).await,
        Command::Shell(OnSlice { own, which }) => {
            let Slice { record, backend } = which.find().await?;
            shell::run(own, &*backend, &record).await
        }
        Command::Free(OnSlice { own, which }) => free::run(own, &which.find().await?).await,
        Command::Down(args) => down::run(args).await,
        Command::Tpu(args) => vms::tpu(args).await,
        Command::Infra(args) => tpukernel_infra::run(args),
        Command::Controller(_) | Command::Engine(_) => unreachable!("`start` runs these"),
        Command::Kernel(args) => kernel::run(args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tpukernel", &mut script);
            terminal::print(&String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Forward { name } => {
            tpukernel_base::logging::start(log::LevelFilter::Info);
            let slices = all_slices(&Default::default())?;
            let Slice { record, backend } = slices.open(slices.home.find(Some(&name))?)?;
            backend.forward(&record).await
        }
        Command::Probe(args) => preflight::probe(args).await,
        Command::ChipHolders(args) => chips::holders(args).map(|report| terminal::print(&report)),
        Command::Bridge(args) => kernel::bridge(args).await,
        Command::Pod(command) => pod::run(command).await,
    }
}

/// A static glibc would load the machine's own name service modules, which were built for another glibc.
fn keep_to_built_in_lookups() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
        }
        // SAFETY: both strings end in a NUL, and no other thread exists yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// Describing all the other commands would add a third to an engine's start and 0.3 MB to its memory.
fn parse() -> Command {
    #[derive(Parser)]
    enum Alone {
        Engine(tpukernel_serve::engine::Args),
    }
    Alone::try_parse().map_or_else(|_| Cli::parse().command, |Alone::Engine(args)| Command::Engine(args))
}

fn start(command: Command) -> Result<()> {
    // The controller and the engine rely on having one thread, and the rest only wait.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("can't start")?;
    let result = match command {
        // These two wake for every message, and `dispatch` has a frame of many pages to go through each time.
        Command::Controller(args) => runtime.block_on(Box::pin(controller::run(args))),
        Command::Engine(args) => runtime.block_on(Box::pin(tpukernel_serve::engine::run(args))),
        command => runtime.block_on(Box::pin(dispatch(command))),
    };
    // A read of the terminal or a name lookup may still be blocked.
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    keep_to_built_in_lookups();
    tpukernel_deploy::runtime::set_build(env!("TPUKERNEL_BUILD"));
    // ring builds quickly and links statically. It lacks only post-quantum key exchange.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match start(parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::report(&error);
            error.exit_code().into()
        }
    }
}
