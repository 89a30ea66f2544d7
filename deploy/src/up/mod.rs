//! Starting a slice, or whatever of it has stopped.

mod care;
mod hosts;

use std::fs::File;
use std::time::Instant;

use tpukernel_base::{Error, ErrorKind, Result, files, text};
use tpukernel_client::unexpected;
use tpukernel_protocol::{
    self as protocol, CellId, Cursor, NotebookView, Output, Reply, Request, Status, Verdict, View,
};
use tpukernel_slice::backend::{USUAL_TIMEOUT, UpOptions};
use tpukernel_slice::{Progress, Record};

pub use self::care::settle;
use self::hosts::wait_for_hosts;
use crate::{Slice, Slices, down};

/// A slice whose hosts have all joined.
pub struct Started {
    /// The cell that runs the `--init` file, unless it has ended well.
    pub init: Option<CellId>,
    /// The slice was running with another `--init` file, so the one given has not run.
    pub init_waits: bool,
}

/// Starts the slice that a backend has planned, and waits for its hosts.
pub async fn up(slices: &Slices, slice: &mut Slice, options: &UpOptions, progress: &dyn Progress) -> Result<Started> {
    care::check(slice, &options.care, progress).await?;
    let mut lock = slice.record.lock(progress).await?;
    let is_new = loop {
        match take_over(slices, slice, options, progress).await? {
            Earlier::Absent => break true,
            Earlier::Continued => break false,
            // The lock's file has gone with the folder.
            Earlier::Removed => lock = slice.record.lock(progress).await?,
        }
    };
    let is_renewed = renew_if_older(slice, options, progress).await?;
    let had_init = files::read_if_present(&slice.record.init_file())?;
    let init_differs = options.init.as_ref().is_some_and(|code| had_init.as_deref() != Some(code.as_bytes()));
    if let Some(code) = options.init.as_ref().filter(|_| init_differs) {
        if let Some(owner) = slice.record.foreign_owner().filter(|_| !slice.backend.asks_before_new_init()) {
            progress.confirm(&format!("Replace the --init file of `{}`? {owner}", slice.record.name))?;
        }
        files::write_private(&slice.record.init_file(), code)?;
    }

    let (began, timeout) = (Instant::now(), options.timeout.or(slice.backend.usual_timeout(&slice.record)));
    let placed = place(slice, progress).await;
    drop(lock);
    let ready = match placed {
        Ok(()) => wait_for_hosts(slice, began, timeout, progress).await,
        Err(error) => Err(error),
    };
    if ready.is_err() && is_new {
        remove_if_worthless(slice, progress).await?;
    }
    let status = ready?;
    care::apply(slice, options.care.clone()).await?;
    Ok(Started { init: unfinished_init(&status), init_waits: init_differs && !is_new && !is_renewed })
}

/// A local slice that never worked holds nothing worth keeping, and neither does a folder with no record.
async fn remove_if_worthless(Slice { record, backend }: &Slice, progress: &dyn Progress) -> Result<()> {
    let _lock = record.lock(progress).await?;
    // After a `down`, another `up` may have taken the name.
    let is_worthless = |saved: Record| backend.is_local() && saved.has_settings_of(record);
    if record.home().load(&record.name)?.is_none_or(is_worthless) { down::remove(record) } else { Ok(()) }
}

/// Starts a slice again after it has lost its hosts, and waits for its `--init` and its variables. The record's `lock` is let go before
/// the waiting, so that `down` still works.
pub async fn bring_back(slice: &mut Slice, lock: File, progress: &dyn Progress) -> Result<()> {
    renew_if_older(slice, &UpOptions::default(), progress).await?;
    place(slice, progress).await?;
    drop(lock);
    let status = wait_for_hosts(slice, Instant::now(), Some(USUAL_TIMEOUT), progress).await?;
    care::apply(slice, Default::default()).await?;
    if let Some(cell) = unfinished_init(&status) {
        progress.note(&format!("the --init file is cell {cell}"));
        await_cell(&slice.record, cell, progress).await.map_err(init_failed)?;
    }
    settle(slice, progress).await
}

pub fn init_failed(error: Error) -> Error {
    Error::new(format!("the slice is running, but its --init file did not finish well: {}", error.message))
        .hint("mend the file, give it to `tpukernel up --init` again, then use `tpukernel restart`")
}

fn unfinished_init(status: &Status) -> Option<CellId> {
    status.init.as_ref().filter(|init| init.verdict != Some(Verdict::Ok)).map(|init| init.cell)
}

async fn await_cell(record: &Record, cell: CellId, progress: &dyn Progress) -> Result<()> {
    let client = tpukernel_client::Client::connect(&record.connection_file()).await?;
    let view = View::Notebook(NotebookView { stream: false, progress_after_ms: None, ..NotebookView::default() });
    let mut call = client.start(Request::Follow { cell: Some(cell), view, cursor: Cursor::default() }, Vec::new());
    loop {
        match call.next().await?.0 {
            Reply::Outputs { outputs, .. } => {
                for output in outputs {
                    match output {
                        Output::Stream { text, .. } => progress.note(text.trim_end()),
                        Output::DisplayData { bundle, .. } | Output::ExecuteResult { bundle } => {
                            progress.note(bundle.plain_text().trim_end());
                        }
                        Output::UpdateDisplayData { .. } | Output::ClearOutput {} => {}
                    }
                }
            }
            Reply::Ended(ending) => {
                return ending
                    .error
                    .map_or(Ok(()), |error| Err(Error::new(format!("{}: {}", error.ename, error.evalue))));
            }
            Reply::Accepted { .. } => {}
            _ => return Err(unexpected()),
        }
    }
}

async fn place(Slice { record, backend }: &mut Slice, progress: &dyn Progress) -> Result<()> {
    backend.start(record, progress).await?;
    backend.reach(record).await
}

/// What has become of the slice that this machine knew by the name.
enum Earlier {
    Absent,
    Continued,
    Removed,
}

/// Gives the planned record the processes that the slice already has, or makes way for it.
async fn take_over(
    slices: &Slices,
    planned: &mut Slice,
    options: &UpOptions,
    progress: &dyn Progress,
) -> Result<Earlier> {
    let Some(old) = slices.home.load(&planned.record.name)? else { return Ok(Earlier::Absent) };
    let Slice { record: old, backend } = slices.open(old)?;
    let is_stopped = backend.is_local() && !old.has_processes();
    let size_allows = old.hosts == planned.record.hosts || backend.replaces_waiting_slices();
    let is_same = size_allows && planned.is_described_by(&old)?;
    // A stopped local slice is only continued by its owner's flags, or by none.
    if is_same && !(is_stopped && old.foreign_owner().is_some() && old.owner != planned.record.owner) {
        if backend.is_local() && !is_stopped && !old.has_settings_of(&planned.record) {
            // Another `up` may have started it since the plan was made.
            if let Some(replanned) = planned.backend.plan(&slices.home, &old.name, options, progress).await? {
                planned.record = replanned;
            }
        }
        (planned.record.processes, planned.record.notebook_url) = (old.processes, old.notebook_url);
        return Ok(Earlier::Continued);
    }
    if is_stopped {
        if let Some(owner) = old.foreign_owner() {
            let question =
                format!("A stopped slice is named `{}`. Replace it? Its cell log will be gone. {owner}", old.name);
            progress.confirm(&question).map_err(|error| error.also_hint("to keep it, give the new slice a --name"))?;
        }
        down::remove(&old)?;
        return Ok(Earlier::Removed);
    }
    let (name, hosts) = (&old.name, text::count(old.hosts as usize, "host"));
    Err(Error::new(format!("another slice named `{name}` is running ({}, {hosts})", old.backend))
        .hint(format!("stop it with `tpukernel down --name {name}`, or give the new one a --name")))
}

/// Our processes can't join those of an older protocol version, so such a slice has to start afresh. Says whether it
/// was stopped for that.
async fn renew_if_older(slice: &mut Slice, options: &UpOptions, progress: &dyn Progress) -> Result<bool> {
    let Slice { record, backend } = slice;
    let (name, theirs, ours) = (record.name.clone(), record.protocol, protocol::VERSION);
    let versions = format!("speaks protocol version {theirs}, and this tpukernel speaks version {ours}");
    if theirs == ours {
        return Ok(false);
    }
    if theirs > ours {
        return Err(
            Error::of(ErrorKind::Incompatible, format!("the slice `{name}` {versions}")).hint("upgrade tpukernel")
        );
    }
    let mut renewed = record.clone();
    backend.renew(&mut renewed, options).await?;
    let owner = record.foreign_owner().map(|owner| format!(" {owner}")).unwrap_or_default();
    let question = format!(
        "An older release started `{name}`: it {versions}. Start it afresh? Its variables will be gone, and a cell \
         may be running. Its files stay.{owner}"
    );
    progress
        .confirm(&question)
        .map_err(|error| error.also_hint("to go on using it as it is, use the release that started it"))?;
    backend.stop(record, false, progress).await?;
    down::stop_processes(record)?;
    renewed.continue_from(&record.home().new_record(&name, backend.name(), None, 0)?);
    (renewed.processes, renewed.notebook_url) = Default::default();
    *record = renewed;
    record.save().map(|()| true)
}
