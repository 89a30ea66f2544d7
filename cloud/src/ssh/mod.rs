//! The SSH backend: a slice on TPU VMs, or on any hosts that `ssh` reaches.

mod abandoned;
mod address;
mod delivery;
mod doctor;
mod flags;
mod gateway;
mod host_list;
mod keys;
mod login;
mod marks;
mod occupants;
mod parallel;
mod plan;
mod recorded;
mod refusal;
mod remote;
mod settings;
mod start;
mod stop;
mod survey;
mod tpus;
mod tunnel;

use std::time::Duration;

use async_trait::async_trait;
use tpukernel_base::{Error, ErrorKind, Rank, Ranks, Result, files, text};
use tpukernel_deploy::notebook;
use tpukernel_slice::backend::{Diagnosis, ExecOutput, Part, UpOptions};
use tpukernel_slice::checkup::{Checkup, Subject};
use tpukernel_slice::{Backend, Home, Progress, Record};

pub use self::flags::UpArgs;
use self::remote::{Remote, agent_script};
use self::settings::{BACKEND, Settings};
use crate::agent::folder::BINARY;
use crate::agent::requests::{Ran, Request, Role, Status};
use crate::tpu::Node;

#[derive(Default)]
pub struct Ssh {
    pub flags: UpArgs,
}

/// Whether the slice is known to have run on an earlier node of this TPU, and has not been started on this one.
pub fn awaits(record: &Record, node: &Node) -> bool {
    let is_displaced = |settings: Settings| {
        let mut on_it = settings.tpus.iter().filter(|placed| placed.tpu == node.tpu);
        on_it.any(|placed| settings.displaced || placed.node != node.id())
    };
    record.backend == BACKEND && record.settings().is_ok_and(is_displaced)
}

#[async_trait]
impl Backend for Ssh {
    fn name(&self) -> &'static str {
        BACKEND
    }

    async fn plan(
        &self,
        home: &Home,
        name: &str,
        options: &UpOptions,
        progress: &dyn Progress,
    ) -> Result<Option<Record>> {
        plan::plan(home, name, &self.flags, options, progress).await.map(Some)
    }

    async fn renew(&self, record: &mut Record, options: &UpOptions) -> Result<()> {
        plan::renew(record, options)
    }

    async fn check_release(&self, _: &Record, progress: &dyn Progress) -> Result<()> {
        progress.note("TPU VMs are billed until they are deleted, so --idle-timeout only saves and notifies");
        Ok(())
    }

    async fn start(&self, record: &mut Record, progress: &dyn Progress) -> Result<()> {
        start::start(record, progress).await
    }

    async fn reach(&self, record: &mut Record) -> Result<()> {
        let settings = record.settings::<Settings>()?;
        // A preempted VM refuses nothing, so ssh would take half a minute to give up on it.
        let loss = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            tpus::loss(&settings).await
        };
        let opened = tokio::select! {
            opened = tunnel::open(record) => opened,
            Some(loss) = loss => return Err(loss),
        };
        if let Err(error) = opened {
            return Err(tpus::loss(&settings).await.unwrap_or(error));
        }
        match settings.notebook.filter(|_| record.notebook_url.is_some()) {
            Some(wanted) => notebook::start(record, &wanted.folder, wanted.colab).await,
            None => Ok(()),
        }
    }

    async fn forward(&self, record: &Record) -> Result<()> {
        tunnel::keep_open(record).await
    }

    async fn diagnose(&self, record: &Record, missing: &Ranks) -> Option<Diagnosis> {
        let settings = match record.settings::<Settings>() {
            Ok(settings) => settings,
            Err(error) => return Some(Diagnosis { error, fatal: true }),
        };
        if let Some(error) = tpus::loss(&settings).await {
            return Some(Diagnosis { error, fatal: true });
        }
        // A few hosts tell the story of many.
        let remotes = settings.remotes(&record.name);
        let sample = missing.iter().take(4).map(|rank| (rank, Role::Engine));
        let checks = std::iter::once((0, Role::Controller)).chain(sample);
        let checks = checks.filter_map(|(rank, role)| Some(diagnose(*remotes.get(rank as usize)?, role)));
        futures::future::join_all(checks).await.into_iter().flatten().min_by_key(|diagnosis| !diagnosis.fatal)
    }

    async fn examine(&self, home: &Home, subject: Subject<'_>) -> Checkup {
        doctor::examine(home, &self.flags, subject).await
    }

    async fn exec(&self, record: &Record, rank: Rank, arguments: &[String]) -> Result<ExecOutput> {
        let settings = record.settings::<Settings>()?;
        let ran: Ran = settings.remote(&record.name, rank)?.ask(&Request::Exec { arguments: arguments.into() }).await?;
        Ok(ExecOutput { exit_code: ran.exit_code, stdout: ran.stdout.into(), stderr: ran.stderr.into() })
    }

    fn shell_command(&self, record: &Record, rank: Rank) -> Result<Vec<String>> {
        let settings = record.settings::<Settings>()?;
        let remote = settings.remote(&record.name, rank)?;
        let (holds_slice, shell) = (remote.holds_slice(), agent_script("shell"));
        let script = format!(r#"[ -x "$d/{BINARY}" ] && {holds_slice} && exec {shell}; exec "${{SHELL:-sh}}" -l"#);
        Ok(remote.command_line(&["-tt", "-o", "ClearAllForwardings=yes"], &script))
    }

    async fn process_log(&self, record: &Record, part: Part) -> Result<String> {
        let (rank, role) = match part {
            Part::Notebook => return Ok(files::tail(&record.log_file(notebook::ROLE), usize::MAX)),
            Part::Controller => (0, Role::Controller),
            Part::Engine(rank) => (rank, Role::Engine),
        };
        let settings = record.settings::<Settings>()?;
        let remote = settings.remote(&record.name, rank)?;
        let status = remote.ask::<Status>(&Request::Status { role }).await;
        status.map(|status| status.log).map_err(|error| remote.blame("read the log on", error))
    }

    async fn stop(&self, record: &Record, _delete_files: bool, progress: &dyn Progress) -> Result<()> {
        stop::stop(record, progress).await
    }
}

async fn diagnose(remote: Remote<'_>, role: Role) -> Option<Diagnosis> {
    let status = match remote.ask::<Status>(&Request::Status { role }).await {
        Ok(status) => status,
        Err(error) => return Some(Diagnosis { error: remote.blame("look at", error), fatal: false }),
    };
    let (what, hint) = match (role, status.running) {
        (Role::Controller, true) => return None,
        (Role::Controller, false) => ("the controller has ended", "start it again with `tpukernel up`"),
        (Role::Engine, false) => ("the engine has ended", "start it again with `tpukernel up`"),
        (Role::Engine, true) => (
            "the engine has not reached the controller",
            "the hosts must reach the first one over TCP: check the firewall, --controller-ip and --base-port",
        ),
    };
    let log = text::indent(text::last_lines(&status.log, 6));
    let error =
        Error::of(ErrorKind::Unreachable, format!("{what} on {}; its log ends:\n{log}", remote.name())).hint(hint);
    Some(Diagnosis { error, fatal: !status.running })
}
