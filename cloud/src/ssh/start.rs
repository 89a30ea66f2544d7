//! Starting whatever of a slice is not running on its hosts.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tpukernel_base::process::whoami;
use tpukernel_base::{Context, Error, ErrorKind, Rank, Ranks, Result, files, fold_equal, text};
use tpukernel_deploy::runtime::content_id;
use tpukernel_deploy::{Runtime, notebook};
use tpukernel_slice::{Home, Progress, Record};

use super::delivery::{self, HostFile};
use super::occupants::{self, Occupant};
use super::parallel::{all, on_each};
use super::remote::Remote;
use super::settings::{Host, Settings};
use super::survey::{FolderSurvey, Survey};
use super::{abandoned, address, login, stop, tpus, tunnel};
use crate::agent::requests::{Controller, ControllerStarted, Inspection, Launch, Origin, Request, runs_otherwise};
use crate::tpu::Api;

pub async fn start(record: &mut Record, progress: &dyn Progress) -> Result<()> {
    let (name, home, mut settings) = (record.name.clone(), record.home(), record.settings::<Settings>()?);
    let wheelhouse = settings.wheelhouse.as_deref().map(HostFile::wheelhouse).transpose()?;
    refresh_tpus(record, &mut settings, progress).await?;

    // Nothing changes, here or on any host, until all that is there is known to fit, or may go.
    let (surveys, occupants, runtime) = look_at_hosts(&home, &name, &mut settings, progress).await?;
    let host_files = Vec::from_iter([HostFile::runtime(&runtime)?].into_iter().chain(wheelhouse));
    let taken_over = occupants::to_take_over(&occupants, &settings.id, record.protocol);
    if let Some(first) = taken_over {
        settings.id.clone_from(&first.folder.id);
        record.owner = first.origin().and_then(|origin| origin.owner.clone());
    }
    let (mut kept, replaced): (Vec<_>, Vec<_>) =
        occupants.iter().partition(|occupant| occupant.belongs_to(&settings.id));
    kept.retain(|occupant| occupant.is_in_place());
    let running_controller = kept.iter().find_map(|occupant| occupant.inspection.as_ref()?.controller.as_ref());
    let ip = controller_ip(&settings, &surveys, running_controller)?;
    let wanted = Wanted::new(record, &settings, ip);
    wanted.check_fits(&kept)?;
    if let Some(question) = occupants::question(&name, &replaced, &whoami()) {
        progress.confirm(&question).map_err(|error| error.also_hint("to keep it, give the new slice a --name"))?;
    }
    if let Some(first) = taken_over {
        take_over(record, first, progress)?;
    }

    replace(&home, &name, &settings, &replaced, progress).await?;
    if settings.started || taken_over.is_some() {
        tell_of_lost_variables(record, &kept, progress);
    }
    abandoned::set_ranks(&home, &settings.id, &BTreeSet::new())?;
    record.set_settings(&settings)?;
    record.save()?;

    let mut folders = vec![FolderSurvey::default(); settings.hosts.len()];
    kept.iter().for_each(|occupant| folders[occupant.host as usize].clone_from(&occupant.folder));
    let near = |(host, survey): (&Host, &Survey)| host.internal_ip.or_else(|| address::nearest(&survey.addresses, ip));
    let ips = [Some(ip)].into_iter().chain(settings.hosts.iter().zip(&surveys).skip(1).map(near));
    // The controller has that port only on its loopback.
    let port = settings.base_port.map_or(0, |base| base + 2);
    let addresses = Vec::from_iter(ips.map(|ip| Some(SocketAddr::new(ip?, port))));
    delivery::deliver(&settings.remotes(&name), &folders, &host_files, &addresses, progress).await?;
    if running_controller.is_none() || taken_over.is_some() {
        tell_of_address(&settings, ip, progress);
    }
    wanted.start(record, progress).await?;

    // --timeout was for this `up`, and must not cut short a later repair.
    (settings.started, settings.displaced, settings.timeout_seconds) = (true, false, None);
    record.set_settings(&settings)?;
    record.save()?;
    match &settings.notebook {
        Some(wanted) => notebook::start(record, &wanted.folder, wanted.colab).await,
        None => Ok(()),
    }
}

/// A TPU may have been made anew, at other addresses.
async fn refresh_tpus(record: &Record, settings: &mut Settings, progress: &dyn Progress) -> Result<()> {
    if !settings.tpus.is_empty() {
        tpus::resolve(&Api::new()?, settings, progress).await?;
    }
    if settings.hosts.len() == record.hosts as usize {
        return Ok(());
    }
    let (name, before, now) = (&record.name, record.hosts, text::count(settings.hosts.len(), "host"));
    Err(Error::new(format!("the slice `{name}` was started with {before} hosts, but its TPUs now have {now}"))
        .hint(format!("run `tpukernel down --name {name}`, then `tpukernel up`")))
}

async fn look_at_hosts(
    home: &Home,
    name: &str,
    settings: &mut Settings,
    progress: &dyn Progress,
) -> Result<(Vec<Survey>, Vec<Occupant>, Runtime)> {
    let surveys = login::survey_all(name, settings, progress).await?;
    let remotes = settings.remotes(name);
    let runtime = Runtime::load_for(settings.runtime.as_deref(), surveys.first().map_or("", |first| &first.machine))?;
    all("use", &remotes, surveys.iter().map(|survey| runtime.check_runs_on(&survey.machine)).collect())?;

    let (mut folders, mut used) = (Vec::new(), Vec::new());
    for (remote, survey) in remotes.iter().zip(&surveys) {
        for folder in std::iter::once(&survey.own).chain(&survey.others).filter(|folder| !folder.is_vacant()) {
            folders.push(folder);
            used.push(remote.in_folder(folder.rank, &folder.id));
        }
    }
    let inspections = all("look at", &used, on_each(&used, "looking at what runs", progress, inspect).await)?;
    let mut occupants = Vec::new();
    for ((remote, folder), inspection) in used.iter().zip(folders).zip(inspections) {
        let is_abandoned = abandoned::ranks(home, &folder.id)?.contains(&folder.rank);
        occupants.push(Occupant { host: remote.rank, folder: folder.clone(), inspection, is_abandoned });
    }
    Ok((surveys, occupants, runtime))
}

async fn inspect(remote: Remote<'_>) -> Result<Option<Inspection>> {
    // Only a folder with an id can have an agent that knows the request.
    if remote.id.is_empty() {
        return Ok(None);
    }
    match remote.ask(&Request::Inspect).await {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Incompatible) => Ok(None),
        inspection => inspection.map(Some),
    }
}

/// Joining a slice changes nothing of it but its `--init` file.
fn take_over(record: &Record, first: &Occupant, progress: &dyn Progress) -> Result<()> {
    let (name, init) = (&record.name, files::read_if_present(&record.init_file())?.as_deref().map(content_id));
    let changes_init = init.is_some() && first.inspection.as_ref().is_none_or(|found| found.init != init);
    if let Some(owner) = record.foreign_owner().filter(|_| changes_init) {
        progress
            .confirm(&format!("The slice `{name}` already runs on these hosts. Replace its --init file? {owner}"))?;
    }
    let owner = record.owner.as_ref().map(|owner| format!(", which {owner} started,")).unwrap_or_default();
    progress.note(&format!("the slice `{name}`{owner} already runs on these hosts, and is taken over as it is"));
    if changes_init {
        progress.note("the --init file runs when the hosts are next fresh, as after `tpukernel restart`");
    }
    Ok(())
}

async fn replace(
    home: &Home,
    name: &str,
    settings: &Settings,
    replaced: &[&Occupant],
    progress: &dyn Progress,
) -> Result<()> {
    // A home that the hosts share shows one folder to two of them. It must stay until its processes have ended.
    for in_place in [false, true] {
        let mut remotes = Vec::new();
        for occupant in replaced.iter().filter(|occupant| occupant.is_in_place() == in_place) {
            remotes.push(settings.remote(name, occupant.host)?.in_folder(occupant.folder.rank, &occupant.folder.id));
        }
        let cleared =
            on_each(&remotes, "removing the earlier slice", progress, |remote| stop::clear(remote, settings)).await;
        all("remove the earlier slice from", &remotes, cleared)?;
    }
    for occupant in replaced.iter().filter(|occupant| occupant.is_abandoned) {
        let mut left = abandoned::ranks(home, &occupant.folder.id)?;
        left.remove(&occupant.folder.rank);
        abandoned::set_ranks(home, &occupant.folder.id, &left)?;
    }
    let ended = occupants::running(replaced);
    if !ended.is_empty() {
        progress.note(&format!("ended an earlier slice named `{name}` on {}, with its variables", ended.named()));
    }
    Ok(())
}

/// A controller that has lost its folder can't know that the hosts had any.
fn tell_of_lost_variables(record: &Record, kept: &[&Occupant], progress: &dyn Progress) {
    let has_engine = |occupant: &&&Occupant| occupant.inspection.as_ref().is_some_and(|found| found.engine.is_some());
    let intact: Ranks = kept.iter().filter(has_engine).map(|occupant| occupant.host).collect();
    let lost = Ranks::all(record.hosts).without(&intact);
    if lost.is_empty() {
        return;
    }
    let mut warning = format!("warning: the engine had ended on {}, so the variables there are gone", lost.named());
    if !kept.iter().any(|occupant| occupant.host == 0) {
        warning += ", as is the cell log";
    }
    if !intact.is_empty() {
        warning += "; the other hosts keep theirs, and `tpukernel restart` makes all alike";
    }
    progress.note(&warning);
}

fn controller_ip(settings: &Settings, surveys: &[Survey], running: Option<&Controller>) -> Result<IpAddr> {
    if let Some(ip) = settings.controller_ip.or(running.map(|controller| controller.ip)) {
        return Ok(ip);
    }
    let ([host, _, ..], [first, others @ ..]) = (&settings.hosts[..], surveys) else {
        return Ok(Ipv4Addr::LOCALHOST.into());
    };
    let others = Vec::from_iter(others.iter().map(|survey| &survey.addresses[..]));
    host.internal_ip.or_else(|| address::pick_private(&first.addresses, &others)).ok_or_else(|| {
        let public = first.addresses.iter().find(|ip| !address::is_private(**ip));
        Error::usage(format!("{} has no private address for the other hosts to reach the controller at", host.label))
            .hint(match public {
                Some(ip) => format!("--controller-ip {ip} opens its ports on that public one; put a firewall in front"),
                None => "name the address with --controller-ip".into(),
            })
    })
}

fn tell_of_address(settings: &Settings, ip: IpAddr, progress: &dyn Progress) {
    // A TPU's internal address stays in its VPC, whatever its range.
    if address::is_private(ip) || !settings.tpus.is_empty() {
        progress.note(&format!("the controller listens on {ip}, a private address of rank 0"));
    } else {
        progress.note(&format!(
            "warning: the controller listens on {ip}, a public address of rank 0; keep others out with a firewall"
        ));
    }
}

/// The processes that the slice should have.
struct Wanted<'a> {
    settings: &'a Settings,
    origin: Origin,
    controller: Controller,
}

impl<'a> Wanted<'a> {
    fn new(record: &Record, settings: &'a Settings, ip: IpAddr) -> Self {
        Self {
            settings,
            origin: Origin { owner: record.owner.clone(), protocol: record.protocol },
            controller: Controller {
                name: record.name.clone(),
                hosts: record.hosts,
                ip,
                base_port: settings.base_port,
            },
        }
    }

    fn launch(&self, rank: Rank) -> Launch {
        let Controller { name, hosts, ip, base_port } = self.controller.clone();
        // Several TPUs are several JAX worlds, so no one coordinator would be right.
        let jax_coordinator = (self.settings.tpus.len() <= 1)
            .then(|| SocketAddr::new(ip, address::jax_port(&name, base_port)).to_string());
        let master = Some(SocketAddr::new(ip, address::master_port(&name, base_port)));
        // The controller has that port only on its loopback.
        let relay_port = base_port.map(|base| base + 1);
        Launch { name, rank, hosts, worker: self.settings.worker.clone(), jax_coordinator, relay_port, master }
    }

    /// Fails if a controller or an engine runs with other settings.
    fn check_fits(&self, kept: &[&Occupant]) -> Result<()> {
        let name = &self.controller.name;
        let (mut remotes, mut verdicts) = (Vec::new(), Vec::new());
        for occupant in kept {
            let Some(found) = &occupant.inspection else { continue };
            let fits = found.controller.as_ref().is_none_or(|controller| *controller == self.controller)
                && found.engine.as_ref().is_none_or(|launch| *launch == self.launch(occupant.host));
            remotes.push(self.settings.remote(name, occupant.host)?);
            verdicts.push(if fits { Ok(()) } else { Err(runs_otherwise(name)) });
        }
        all("start the slice on", &remotes, verdicts).map(drop)
    }

    async fn start(&self, record: &Record, progress: &dyn Progress) -> Result<()> {
        let (first, remotes) = (self.settings.remote(&record.name, 0)?, self.settings.remotes(&record.name));
        progress.step(&format!("starting the controller on {}", first.name()));
        let init = files::read_if_present(&record.init_file())?.map(String::from_utf8).transpose();
        let request = Request::StartController {
            origin: self.origin.clone(),
            controller: self.controller.clone(),
            init: init.context("can't read the --init file")?,
        };
        let started: ControllerStarted =
            first.ask(&request).await.map_err(|error| first.blame("start the controller on", error))?;
        tunnel::aim(record, &started.client_file)?;

        let doing =
            if self.settings.worker.docker_image.is_some() { "starting containers" } else { "starting engines" };
        let engines =
            on_each(&remotes, doing, progress, |remote| self.start_engine(remote, &started.engine_file)).await;
        let mut notes = BTreeSet::from_iter(started.notes.iter().map(|note| (first.rank, note)));
        for (remote, engine) in remotes.iter().zip(&engines) {
            notes.extend(engine.iter().flatten().map(|note| (remote.rank, note)));
        }
        for (ranks, note) in fold_equal(notes) {
            progress.note(&format!("{} {note}", ranks.label()));
        }
        all("start the engine on", &remotes, engines).map(drop)
    }

    async fn start_engine(&self, remote: Remote<'_>, connection: &str) -> Result<Vec<String>> {
        let (origin, launch, patience) = (self.origin.clone(), self.launch(remote.rank), self.settings.patience(1800));
        let request = Request::StartEngine { origin, launch, connection: connection.into() };
        tokio::time::timeout(patience, remote.ask(&request)).await.unwrap_or_else(|_| {
            Err(Error::new(format!("it is still starting after {}", text::duration(patience)))
                .hint("it goes on by itself; run `tpukernel up` again to wait for it"))
        })
    }
}
