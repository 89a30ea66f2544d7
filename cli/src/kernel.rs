//! The commands behind notebooks: `tpukernel kernel`, and the Python package's `tpukernel bridge`.

use std::ffi::OsString;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use clap::Parser;
use futures::future::LocalBoxFuture;
use tpukernel_base::{Context, Result};
use tpukernel_client::{Choice, Found, Notify};
use tpukernel_slice::Progress;

use crate::slices::{Connected, WhichController};

#[derive(Debug, clap::Args)]
#[command(after_help = "Jupyter runs this when you pick the \"TPU slice\" kernel. It uses the slice that \
TPUKERNEL_CONNECTION_FILE or TPUKERNEL_NAME names, else the only one.

Example:\n  jupyter console --kernel tpukernel")]
pub struct Args {
    /// The file in which Jupyter names the kernel's ports and key
    #[arg(short = 'f', long, value_name = "FILE")]
    connection_file: PathBuf,
}

/// The descriptor of the socket that Python has handed down.
#[derive(Debug, clap::Args)]
pub struct BridgeArgs {
    #[arg(value_parser = clap::value_parser!(RawFd).range(0..))]
    channel: RawFd,
}

/// A notebook means the slice that any other command would, with the same environment.
#[derive(Parser)]
struct AnyCommand {
    #[command(flatten)]
    which: WhichController,
}

/// Shows in the cell that waits.
struct InNotebook(Notify);

impl Progress for InNotebook {
    fn step(&self, text: &str) {
        self.note(text);
    }

    fn note(&self, text: &str) {
        self.0(text);
    }
}

pub fn find(choice: Choice, notify: Notify) -> LocalBoxFuture<'static, Result<Found>> {
    Box::pin(async move {
        let mut arguments: Vec<OsString> = vec!["tpukernel".into()];
        arguments.extend(choice.name.map(|name| format!("--name={name}").into()));
        arguments.extend(choice.connection_file.into_iter().flat_map(|file| ["--connection-file".into(), file.into()]));
        let AnyCommand { which } = AnyCommand::try_parse_from(arguments).context("can't tell which slice to use")?;
        let Connected { client, file, slice } = which.connect(&InNotebook(notify)).await?;
        let connection_file = std::path::absolute(file).context("can't find the current folder")?;
        Ok(Found { client, name: slice.map(|slice| slice.record.name), connection_file })
    })
}

pub async fn run(args: Args) -> Result<()> {
    tpukernel_base::logging::start(log::LevelFilter::Warn);
    tpukernel_kernel::serve(&args.connection_file, find).await
}

/// Takes the socket over, and keeps it from our own children: a forwarder outlives us.
fn inherit(descriptor: RawFd) -> Result<UnixStream> {
    // SAFETY: this sets one flag of a descriptor, and fails if that is not open.
    if unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } == -1 {
        return Err(std::io::Error::last_os_error()).context("only the Python package starts this command");
    }
    // SAFETY: it is open, and Python handed it down for us alone.
    Ok(unsafe { UnixStream::from_raw_fd(descriptor) })
}

pub async fn bridge(args: BridgeArgs) -> Result<()> {
    tpukernel_base::logging::start(log::LevelFilter::Warn);
    tpukernel_client::bridge::serve(inherit(args.channel)?, find).await
}
