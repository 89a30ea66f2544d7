//! The backend whose hosts are processes on this machine, with CPU devices for chips.

mod checks;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tpukernel_base::process::own_binary;
use tpukernel_base::{Context, Error, ErrorKind, Rank, Ranks, Result, files, text};
use tpukernel_protocol::Release;
use tpukernel_slice::Progress;
use tpukernel_slice::backend::{Diagnosis, ExecOutput, Part, UpOptions};
use tpukernel_slice::checkup::{Checkup, Subject};
use tpukernel_slice::{Backend, Home, Record, Shape, host};

use crate::notebook;

const BACKEND: &str = "local";
const CONTROLLER: &str = "controller";
const DEFAULT_DEVICES: u32 = 4;
/// What a host takes before it imports anything.
const BYTES_PER_HOST: u64 = 32 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Settings {
    python: String,
    env: Vec<(String, String)>,
    devices: u32,
    jax_port: u16,
    /// Where the hosts and the notebook server work.
    folder: PathBuf,
    notebook: bool,
    colab: bool,
}

#[derive(Default)]
pub struct Local {
    /// In place of a shape.
    pub hosts: Option<u32>,
}

fn engine_role(rank: Rank) -> String {
    format!("engine-{rank}")
}

/// JAX and PyTorch bind their ports much later, so those lie below the ones that the system hands out meanwhile.
fn spare_port() -> Result<u16> {
    let offset = u16::from_str_radix(&tpukernel_base::random_hex(2), 16).unwrap_or_default() % 10_000;
    let is_free = |port: u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let port = (20_000 + offset..32_000).find(|port| is_free(*port) && is_free(host::master_port(*port)));
    port.ok_or_else(|| Error::new("can't open a port on 127.0.0.1"))
}

/// An absolute path, so that a later `up` from another shell starts the same Python. Links stay, since a virtual
/// environment is one.
fn find_python(name: &str) -> Result<String> {
    let missing =
        |cause| Error::usage(format!("can't find the Python `{name}`: {cause}")).hint("name one with --python");
    let path = which::which(name).map_err(missing)?;
    Ok(std::path::absolute(path).context("can't find the current folder")?.display().to_string())
}

fn check_memory(hosts: u32) -> Result<()> {
    // SAFETY: `sysconf` only reads.
    let total = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES).saturating_mul(libc::sysconf(libc::_SC_PAGESIZE)) };
    let (total, needed) = (u64::try_from(total).unwrap_or(u64::MAX), u64::from(hosts) * BYTES_PER_HOST);
    if needed <= total {
        return Ok(());
    }
    let (hosts, needed, total) = (text::count(hosts as usize, "host"), text::size(needed), text::size(total));
    Err(Error::new(format!("{hosts} need about {needed} of memory, and this machine has {total}"))
        .hint("choose a smaller --slice, or fewer --hosts"))
}

/// The record to start. A slice that is running keeps its port and its folder, and must be asked for as it is.
fn plan(home: &Home, name: &str, hosts: u32, options: &UpOptions) -> Result<Record> {
    let shape = options.shape.as_ref();
    let mut record = home.new_record(name, BACKEND, shape.map(Shape::name), hosts)?;
    check_memory(hosts)?;
    let mut settings = Settings {
        python: find_python(&options.python.clone().unwrap_or_else(tpukernel_base::process::own_python))?,
        env: options.env.clone(),
        devices: shape.map_or(DEFAULT_DEVICES, |shape| shape.chips_per_host),
        jax_port: spare_port()?,
        folder: std::env::current_dir().context("can't find the current folder")?,
        notebook: options.notebook,
        colab: options.colab,
    };
    if let Some(running) = home.load(name)?.filter(|record| record.backend == BACKEND && record.has_processes()) {
        let old: Settings = running.settings()?;
        let differences = [
            ("--python", options.python.is_some() && old.python != settings.python),
            ("--env, --guard or --save-dir", !settings.env.is_empty() && old.env != settings.env),
            ("--slice", old.devices != settings.devices),
            ("--colab", running.is_running(notebook::ROLE) && settings.colab && !old.colab),
        ];
        if let Some((flag, _)) = differences.iter().find(|difference| difference.1) {
            return Err(Error::new(format!("the slice `{name}` is already running, with another {flag}"))
                .hint(format!("stop it with `tpukernel down --name {name}`, or give the new one a --name")));
        }
        settings = Settings { notebook: settings.notebook, colab: settings.colab || old.colab, ..old };
        record.continue_from(&running);
    }
    record.set_settings(&settings)?;
    Ok(record)
}

impl Settings {
    fn environment(&self, record: &Record, rank: Rank) -> Vec<(String, String)> {
        let mut ours = host::local_environment(rank, record.hosts, self.devices, self.jax_port);
        ours.push((host::SAVES, record.home().0.join("saves").join(&record.name).display().to_string()));
        ours.push((host::LASTING, record.dir.join("hosts").display().to_string()));
        ours.into_iter().map(|(name, value)| (name.into(), value)).chain(self.env.iter().cloned()).collect()
    }

    /// This program, as a host would run it.
    fn on_host(&self, record: &Record, rank: Rank) -> Result<Command> {
        let mut command = Command::new(own_binary()?);
        command.envs(self.environment(record, rank)).current_dir(self.folder());
        Ok(command)
    }

    fn folder(&self) -> &Path {
        if self.folder.is_dir() { &self.folder } else { Path::new(".") }
    }
}

fn stopped(record: &Record, role: &str, what: &str) -> Diagnosis {
    let log = files::tail(&record.log_file(role), 6);
    let log = if log.is_empty() { log } else { format!(". Its log ends:\n{}", text::indent(&log)) };
    let hint = format!("`tpukernel up --name {}` starts what has stopped, and `down` removes the slice", record.name);
    Diagnosis { error: Error::of(ErrorKind::Unreachable, format!("{what} not running{log}")).hint(hint), fatal: true }
}

#[async_trait]
impl Backend for Local {
    fn name(&self) -> &'static str {
        BACKEND
    }

    fn is_local(&self) -> bool {
        true
    }

    async fn plan(&self, home: &Home, name: &str, options: &UpOptions, _: &dyn Progress) -> Result<Option<Record>> {
        let hosts = self.hosts.or(options.shape.as_ref().map(Shape::hosts)).ok_or_else(|| {
            Error::usage("`up` needs the slice's shape")
                .hint("for example: `tpukernel up --local --slice v5litepod-16`, or `--hosts 4`")
        })?;
        plan(home, name, hosts, options).map(Some)
    }

    /// With no process left, the slice is this release's to start, and its log stays.
    async fn resume(&self, mut record: Record, _: &UpOptions, _: &dyn Progress) -> Result<Record> {
        if !record.has_processes() {
            record.protocol = tpukernel_protocol::VERSION;
        }
        Ok(record)
    }

    async fn start(&self, record: &mut Record, progress: &dyn Progress) -> Result<()> {
        let settings: Settings = record.settings()?;
        record.save()?;
        let mut controller = Command::new(own_binary()?);
        controller.args(["controller", "--name", &record.name, "--hosts", &record.hosts.to_string(), "--ip=127.0.0.1"]);
        controller.arg("--profile-dir").arg(&record.dir).arg("--state-dir").arg(record.dir.join("state"));
        controller.arg("--init").arg(record.init_file());
        let engine_file = record.connection_file().with_file_name("ipcontroller-engine.json");
        let started = record.ensure_running(CONTROLLER, &mut controller).and_then(|()| {
            (0..record.hosts).try_for_each(|rank| {
                let mut engine = settings.on_host(record, rank)?;
                engine.arg("engine").arg("--file").arg(&engine_file).args(["--python", &settings.python]);
                record.ensure_running(&engine_role(rank), &mut engine)
            })
        });
        record.save().and(started)?;
        if settings.notebook {
            progress.step("starting JupyterLab");
            notebook::start(record, settings.folder(), settings.colab).await?;
        }
        Ok(())
    }

    async fn reach(&self, _: &mut Record) -> Result<()> {
        Ok(())
    }

    async fn allow_release(&self, _: &Record) -> Result<Release> {
        Ok(Release::Engines)
    }

    async fn diagnose(&self, record: &Record, missing: &Ranks) -> Option<Diagnosis> {
        if !record.is_running(CONTROLLER) {
            return Some(stopped(record, CONTROLLER, &format!("the controller of `{}` is", record.name)));
        }
        let gone: Ranks = missing.iter().filter(|rank| !record.is_running(&engine_role(*rank))).collect();
        let what =
            format!("the {} {} {}", gone.agree("engine of", "engines of"), gone.named(), gone.agree("is", "are"));
        Some(stopped(record, &engine_role(gone.first()?), &what))
    }

    async fn examine(&self, home: &Home, subject: Subject<'_>) -> Checkup {
        checks::examine(home, subject, self.hosts).await
    }

    async fn exec(&self, record: &Record, rank: Rank, arguments: &[String]) -> Result<ExecOutput> {
        let settings: Settings = record.settings()?;
        let mut command = tokio::process::Command::from(settings.on_host(record, rank)?);
        command.env("TPUKERNEL_PYTHON", &settings.python).envs([record.mark()]).args(arguments).stdin(Stdio::null());
        let output = command.kill_on_drop(true).output().await.context("can't run tpukernel")?;
        Ok(ExecOutput { exit_code: output.status.code().unwrap_or(-1), stdout: output.stdout, stderr: output.stderr })
    }

    fn shell_command(&self, record: &Record, rank: Rank) -> Result<Vec<String>> {
        let settings: Settings = record.settings()?;
        // `--env` may hold a token, and anyone can read a command line.
        let quote = |text: &str| shlex::try_quote(text).map(String::from).context("can't pass a variable to the shell");
        let mut script = String::new();
        for (name, value) in settings.environment(record, rank) {
            script += &format!("export {}={}\n", quote(&name)?, quote(&value)?);
        }
        script += &format!("cd {}\nexec \"${{SHELL:-sh}}\"\n", quote(&settings.folder().to_string_lossy())?);
        let path = record.dir.join(format!("shell-{rank}.sh"));
        files::write_private(&path, script)?;
        Ok(vec!["sh".into(), path.display().to_string()])
    }

    async fn process_log(&self, record: &Record, part: Part) -> Result<String> {
        let path = record.log_file(&match part {
            Part::Controller => CONTROLLER.into(),
            Part::Notebook => notebook::ROLE.into(),
            Part::Engine(rank) => engine_role(rank),
        });
        let log = std::fs::read(&path).context(format_args!("can't read {}", path.display()))?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    async fn stop(&self, _: &Record, _: bool, _: &dyn Progress) -> Result<()> {
        Ok(())
    }
}
