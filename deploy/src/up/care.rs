//! Telling the controller of `--autosave`, `--idle-timeout` and `--notify`, which can change while a slice runs.

use std::time::Duration;

use tpukernel_base::{Error, Result, files};
use tpukernel_client::{Client, unexpected};
use tpukernel_protocol::{CareSettings, Reply, Request};
use tpukernel_slice::Progress;

use crate::Slice;

/// This machine's copy, for a controller that has lost its folder with its TPU.
const FILE: &str = "care.json";
const FORMAT: u32 = 1;

/// Changes nothing.
pub async fn check(Slice { record, backend }: &Slice, change: &CareSettings, progress: &dyn Progress) -> Result<()> {
    if change.idle_timeout.is_some_and(|seconds| seconds > 0) {
        backend.check_release(record, progress).await?;
    }
    Ok(())
}

/// Call it once the hosts have joined.
pub async fn apply(Slice { record, backend }: &Slice, mut change: CareSettings) -> Result<()> {
    let (file, remedy) = (record.dir.join(FILE), "remove it, and give its flags to `tpukernel up` again");
    let remembered = files::read_versioned(&file, FORMAT, remedy)?;
    if remembered.is_none() && change == CareSettings::default() {
        return Ok(());
    }
    if change.idle_timeout.is_some_and(|seconds| seconds > 0) {
        change.release = Some(backend.allow_release(record).await?);
    }
    match Client::connect(&record.connection_file()).await?.ask(Request::Care { change, remembered }).await? {
        Reply::Care(settings) => files::write_private(&file, files::versioned(FORMAT, &settings)),
        _ => Err(unexpected()),
    }
}

/// Waits until the variables are back, if they are coming, and until the folder for saves has been tried.
pub async fn settle(Slice { record, .. }: &Slice, progress: &dyn Progress) -> Result<()> {
    let client = Client::connect(&record.connection_file()).await?;
    loop {
        let status = client.status().await?;
        if status.care.is_getting_ready && status.hosts.iter().all(|host| host.reason.is_none()) {
            progress.step("waiting for the folder of saves, and for any variables that come back from it");
            tokio::time::sleep(Duration::from_millis(50).max(Duration::from_millis(5) * record.hosts)).await;
            continue;
        }
        status.care.recovery.iter().for_each(|recovery| progress.note(recovery));
        return status.care.storage_fault.map_or(Ok(()), |fault| {
            Err(Error::new(format!("the slice is running, but its variables can't be saved: {fault}")).hint(
                "after `tpukernel down`, start it with a --save-dir that all hosts reach: NFS, or gs://BUCKET/PATH",
            ))
        });
    }
}
