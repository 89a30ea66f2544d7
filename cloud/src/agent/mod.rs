//! What the copy of tpukernel on an SSH host does for the one on the user's machine.

mod container;
pub(crate) mod folder;
mod inside;
mod logind;
mod processes;
mod relay;
pub(crate) mod requests;

use std::path::PathBuf;

use serde::Serialize;
use tpukernel_base::{Context, Result};

use self::folder::Folder;
use self::requests::{Request, write_reply};

/// A bash script that runs its arguments as a login would.
pub(crate) const ENTER_SCRIPT: &str = include_str!("enter.sh");

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder of one rank of one slice.
    dir: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Answers one request.
    Answer,
    /// Opens a shell where the worker runs.
    Shell,
    /// Runs `engine`, `shell` or another command of ours, once in the conda environment or the container.
    Inside {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

pub fn run(args: Args) -> Result<()> {
    let folder = &Folder::new(std::path::absolute(&args.dir).context("can't find the current folder")?);
    match args.verb {
        Verb::Shell => processes::shell(folder),
        Verb::Inside { arguments } => inside::run(folder, &arguments),
        Verb::Answer => answer(folder),
    }
}

fn answer(folder: &Folder) -> Result<()> {
    match Request::read() {
        Err(error) => reply::<()>(Err(error)),
        Ok(Request::Inspect) => reply(processes::inspect(folder)),
        Ok(Request::StartController { origin, controller, init }) => {
            reply(processes::start_controller(folder, &origin, &controller, init))
        }
        Ok(Request::StartEngine { origin, launch, connection }) => {
            reply(processes::start_engine(folder, &origin, &launch, &connection))
        }
        Ok(Request::Status { role }) => reply(processes::status(folder, role)),
        Ok(Request::Exec { arguments }) => reply(processes::exec(folder, &arguments)),
        Ok(Request::Stop { container }) => reply(processes::stop(folder, container)),
        Ok(Request::Fetch { from, key, file }) => reply(relay::fetch(folder, from, &key, file)),
        Ok(Request::Share { at, key, files }) => {
            reply(relay::share(folder, at, &key, files))?;
            std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop).context("can't read standard input")
        }
    }
}

fn reply<T: Serialize>(outcome: Result<T>) -> Result<()> {
    write_reply(outcome).map(|line| println!("{line}"))
}
