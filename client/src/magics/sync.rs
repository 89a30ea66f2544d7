//! `%pxsync`.

use super::magic::Magic;
use crate::buffers::Buffers;
use crate::flags::Hosts;
use crate::folder::Folder;
use crate::follow;
use crate::front_end::{Answer, Outcome};
use crate::invocation::Invocation;

/// Copy a folder's changed files to every host, put it on the path, and reload the changed modules
#[derive(Debug, clap::Parser)]
pub struct SyncFolder {
    /// A package, or a folder of modules and packages, on the machine that runs the notebook
    #[arg(value_name = "DIR")]
    folder: String,
    #[command(flatten)]
    hosts: Hosts,
}

impl Magic for SyncFolder {
    const NAME: &str = "%pxsync";

    async fn run(self, invocation: &Invocation, _: String) -> Outcome {
        let (path, reading) = (invocation.path(&self.folder), format!("Reading the files in {}", self.folder));
        let folder = invocation.blocking(&reading, move || Folder::scan(&path)).await?;
        let targets = self.hosts.targets.or(invocation.settings().targets);
        send(invocation, folder, targets, &reading).await.map(|()| Answer::Nothing {})
    }
}

async fn send(invocation: &Invocation, folder: Folder, targets: Option<String>, reading: &str) -> Outcome<()> {
    let (task, buffers) = folder.offer();
    let offered = follow::call(invocation, task, Buffers::of_call(buffers), targets).await?;
    offered.check_answered()?;

    let (task, buffers) = invocation.blocking(reading, move || Ok(folder.delivery(&offered.ending))).await?;
    follow::call(invocation, task, buffers, Some(offered.targets.to_string())).await.map(drop)
}

/// Syncs the modules beside a script that it imports.
pub async fn sync_imports(invocation: &Invocation, script: &str, source: String, targets: Option<String>) -> Outcome {
    let (path, reading) = (invocation.folder.join(script), format!("Reading the modules beside {script}"));
    if let Some(folder) = invocation.blocking(&reading, move || Folder::beside(&path, &source)).await? {
        send(invocation, folder, targets, &reading).await?;
    }
    Ok(Answer::Nothing {})
}
