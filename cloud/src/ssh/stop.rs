//! Removing a slice from its hosts.

use std::collections::BTreeSet;

use tpukernel_base::{Rank, Ranks, Result};
use tpukernel_deploy::Runtime;
use tpukernel_slice::{Progress, Record};

use super::abandoned;
use super::delivery::HostFile;
use super::parallel::{all, on_each};
use super::remote::{Input, Remote};
use super::settings::Settings;
use super::survey::FolderSurvey;
use super::tpus::{self, Fate};
use crate::agent::requests::{DONE, Request, read_reply};
use crate::tpu::Api;

#[derive(PartialEq)]
pub enum Outcome {
    Cleared,
    /// Another slice has taken the name there.
    LeftAlone,
}

pub async fn stop(record: &Record, progress: &dyn Progress) -> Result<()> {
    let settings = &record.settings::<Settings>()?;
    let gone = gone_tpus(settings, progress).await;
    let mut remotes = settings.remotes(&record.name);
    // The address of a TPU that is gone may be someone else's by now.
    remotes.retain(|remote| remote.host.tpu.is_none_or(|tpu| !gone.contains(&tpu)));
    let outcomes = on_each(&remotes, "stopping", progress, |remote| clear(remote, settings)).await;

    let ranks = |holds: fn(&Result<Outcome>) -> bool| -> BTreeSet<Rank> {
        remotes.iter().zip(&outcomes).filter(|(_, outcome)| holds(outcome)).map(|(remote, _)| remote.rank).collect()
    };
    let taken = Ranks::from_iter(ranks(|outcome| *outcome == Ok(Outcome::LeftAlone)));
    if !taken.is_empty() {
        progress.note(&format!(
            "another slice named `{}` is now on {}, and was left alone",
            record.name,
            taken.named()
        ));
    }
    abandoned::set_ranks(&record.home(), &settings.id, &ranks(Result::is_err))?;
    all("stop the slice on", &remotes, outcomes).map(drop).map_err(|error| error.hint("try again when they answer"))
}

/// The places in the list of those that the API knows to be gone. Without its word, the hosts are tried.
async fn gone_tpus(settings: &Settings, progress: &dyn Progress) -> Vec<usize> {
    let (mut gone, api) = (Vec::new(), (!settings.tpus.is_empty()).then(Api::new));
    for (index, placed) in settings.tpus.iter().enumerate() {
        if let Some(Ok(api)) = &api
            && let Ok(Fate::Gone(why)) = tpus::fate(api, placed).await
        {
            progress.note(&format!("{}, so nothing of the slice runs there", why.message));
            gone.push(index);
        } else {
            let (name, arguments) = (&placed.tpu.name, placed.tpu.arguments());
            progress.note(&format!("the TPU {name} stays, and is paid for, until `tpukernel tpu delete {arguments}`"));
        }
    }
    gone
}

/// Ends the processes of a folder on the host, then removes it. It holds nothing of the user's.
pub async fn clear(remote: Remote<'_>, settings: &Settings) -> Result<Outcome> {
    let folder = FolderSurvey::of(remote).await?;
    let is_unclaimed = folder.id.is_empty() && !folder.has_agent();
    if folder.id != remote.id && !is_unclaimed {
        return Ok(Outcome::LeftAlone);
    }
    remove(remote.in_folder(folder.rank, &folder.id), &folder, settings).await.map(|()| Outcome::Cleared)
}

async fn remove(remote: Remote<'_>, folder: &FolderSurvey, settings: &Settings) -> Result<()> {
    const REMOVE: &str = r#"rm -rf "$d" || exit 1; rmdir "${d%/*}" "$HOME/.tpukernel" 2>/dev/null; true"#;
    if folder.is_vacant() {
        return Ok(());
    }
    let has_lost_agent = !folder.has_agent();
    if has_lost_agent && !folder.has_processes {
        let script = format!("if {}; then {REMOVE}; fi", remote.holds_slice());
        return remote.run(&script, Input::Bytes(b"")).await.map(drop);
    }
    if has_lost_agent {
        let machine = remote.run("uname -m", Input::Bytes(b"")).await?;
        HostFile::runtime(&Runtime::load_for(settings.runtime.as_deref(), &machine)?)?.upload(remote, &|_| {}).await?;
    }
    let request = Request::Stop { container: has_lost_agent && settings.worker.docker_image.is_some() };
    let answer = remote.answer_script()?;
    let script = format!(r#"r=$({answer}) || exit 1; printf "%s\n" "$r"; if [ "$r" = '{DONE}' ]; then {REMOVE}; fi"#);
    read_reply(&remote.run(&script, Input::Bytes(&request.line()?)).await?)
}
