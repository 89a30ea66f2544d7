//! `tpukernel up` and `connect`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tpukernel_base::{Error, ErrorKind, Result, text};
use tpukernel_cloud::ssh::{self, Ssh};
use tpukernel_deploy::up::{init_failed, settle, up};
use tpukernel_deploy::{Local, Slice, Slices, preflight};
use tpukernel_k8s::{Cluster, Kubernetes};
use tpukernel_slice::backend::UpOptions;
use tpukernel_slice::{Backend, Progress, Record, host};
use tpukernel_wire::protocol::Guard;

use crate::slices::{NAME_VARIABLE, Which, all_slices};
use crate::terminal::{Reporter, print, say};
use crate::{care, run};

pub const DEFAULT_NAME: &str = "default";

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(after_help = "Examples:
  tpukernel up --slice v5litepod-256            on Kubernetes
  tpukernel up --local --slice v5litepod-16     on this machine, with CPU devices
  tpukernel up --tpu-vm pod-1                   on TPU VMs
  tpukernel up                                  start again whatever of the slice has stopped")]
pub struct Args {
    /// The slice's name [default: default]
    #[arg(long, env = NAME_VARIABLE, hide_env_values = true)]
    pub name: Option<String>,
    /// The slice's shape, such as v5litepod-256 or v6e-16
    #[arg(long, value_name = "SHAPE", conflicts_with = "ssh_hosts")]
    slice: Option<String>,
    /// Run the hosts on this machine, with CPU devices for their chips
    #[arg(long, conflicts_with = "ssh_hosts")]
    local: bool,
    /// With --local, in place of a shape: this many hosts of four devices each
    #[arg(long, value_name = "N", requires = "local", conflicts_with = "slice")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65536))]
    hosts: Option<u32>,
    /// The hosts' Python [default: with --local the one that tpukernel is installed in, else python3]
    #[arg(long, value_name = "PATH")]
    python: Option<String>,
    /// Set a variable on every host; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = host::parse_env)]
    env: Vec<(String, String)>,
    /// Run this file as one cell whenever all hosts are present and fresh
    #[arg(long, value_name = "FILE.py")]
    init: Option<PathBuf>,
    /// What being out of step does to a cell: on fails it, warn, or off, which watches no launch [default: on]
    #[arg(long, value_name = "MODE")]
    guard: Option<Guard>,
    /// Where saves go: a folder that all hosts reach, or gs://BUCKET/PATH [default: the slice's shared storage]
    #[arg(long, value_name = "DIR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    save_dir: Option<String>,
    /// Start no Jupyter server
    #[arg(long)]
    no_notebook: bool,
    /// Let Colab use the Jupyter server as its local runtime
    #[arg(long, conflicts_with = "no_notebook")]
    colab: bool,
    /// Give up waiting for hosts after this long [default: 1800, or never with --wait]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Install packages from this folder of wheels, not from an index
    #[arg(long, value_name = "DIR", conflicts_with = "local")]
    wheelhouse: Option<PathBuf>,
    /// tpukernel's Linux wheel, to run on the hosts when this machine's binary can't
    #[arg(long, value_name = "WHEEL", conflicts_with = "local")]
    runtime: Option<PathBuf>,
    /// Don't ask before replacing someone else's slice or --init file, or an older release's slice
    #[arg(short, long)]
    yes: bool,
    /// Fail if the path MTU between hosts is less than this
    #[arg(long, value_name = "BYTES", conflicts_with = "local")]
    require_mtu: Option<u32>,
    #[command(flatten)]
    care: care::Args,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    kubernetes: tpukernel_k8s::UpArgs,
    #[command(flatten)]
    vms: ssh::UpArgs,
}

fn read_init(path: &Path) -> Result<String> {
    let unreadable = |cause: String| Error::usage(format!("can't read --init {}: {cause}", path.display()));
    let bytes = std::fs::read(path).map_err(|cause| unreadable(cause.to_string()))?;
    text::decode(&bytes).ok_or_else(|| unreadable("it is not UTF-8 text".into()))
}

pub fn needs_shape(command: &str) -> Error {
    Error::usage(format!("`{command}` needs the slice's shape")).hint(format!(
        "for example: `tpukernel {command} --slice v5litepod-256`, with `--local` to try it on this machine"
    ))
}

impl Args {
    pub fn options(&self) -> Result<UpOptions> {
        Ok(UpOptions {
            shape: self.slice.as_deref().map(str::parse).transpose()?,
            python: self.python.clone(),
            env: self
                .env
                .iter()
                .cloned()
                .chain(self.guard.map(|guard| (Guard::VARIABLE.into(), guard.name().into())))
                .chain(self.save_dir.clone().map(|folder| (host::SAVES.into(), folder)))
                .collect(),
            care: self.care.change()?,
            init: self.init.as_deref().map(read_init).transpose()?,
            notebook: !self.no_notebook,
            colab: self.colab,
            timeout: self.timeout.map(|seconds| Duration::from_secs(seconds.into())),
            runtime: self.runtime.clone(),
            wheelhouse: self.wheelhouse.clone(),
        })
    }

    /// Some flag says what a new slice is to be like.
    pub fn describes_hosts(&self) -> bool {
        let changes_hosts = self.python.is_some() || self.runtime.is_some() || self.wheelhouse.is_some();
        let sets_variables = !self.env.is_empty() || self.guard.is_some() || self.save_dir.is_some();
        changes_hosts || sets_variables || self.colab || self.kubernetes != Default::default()
    }

    fn has_kubernetes_flags(&self) -> bool {
        self.kubernetes != Default::default() || self.cluster != Cluster::default()
    }

    /// The backend that the flags describe a slice on, if they do. A flag that would do nothing is a mistake.
    pub fn backend(&self) -> Result<Option<Arc<dyn Backend>>> {
        if self.vms.tpu_vm.is_empty() && (self.vms.place.project.is_some() || self.vms.place.zone.is_some()) {
            return Err(Error::usage("--project and --zone go only with --tpu-vm")
                .hint("on Kubernetes, --context picks the cluster"));
        }
        let (backend, flag): (Arc<dyn Backend>, _) = if self.local {
            (Arc::new(Local { hosts: self.hosts }), "--local")
        } else if self.vms.chosen() {
            let has_folder = self.save_dir.is_some() || self.env.iter().any(|(name, _)| name == host::SAVES);
            if self.care.change()?.saves() && !has_folder {
                return Err(Error::usage("TPU VMs share no storage, so --autosave and --idle-timeout need --save-dir")
                    .hint("name a folder that all hosts reach, such as one on NFS, or gs://BUCKET/PATH"));
            }
            (Arc::new(Ssh { flags: self.vms.clone() }), "--tpu-vm or --ssh")
        } else if self.slice.is_some() {
            return Ok(Some(Arc::new(Kubernetes::new(self.cluster.clone(), self.kubernetes.clone()))));
        } else {
            return Ok(None);
        };
        if self.has_kubernetes_flags() {
            return Err(Error::usage(format!("the flags for Kubernetes don't go with {flag}"))
                .hint("`tpukernel up --help` lists them under Kubernetes"));
        }
        Ok(Some(backend))
    }

    /// The slice to start, or nothing after a dry run.
    async fn plan(&self, slices: &Slices, options: &UpOptions, progress: &dyn Progress) -> Result<Option<Slice>> {
        if let Some(backend) = self.backend()? {
            let name = self.name.as_deref().unwrap_or(DEFAULT_NAME);
            let record = backend.plan(&slices.home, name, options, progress).await?;
            return Ok(record.map(|record| Slice { record, backend }));
        }
        let is_meant = |recorded: &String| self.name.as_ref().is_none_or(|name| name == recorded);
        if self.describes_hosts() || self.has_kubernetes_flags() || !slices.home.names()?.iter().any(is_meant) {
            return Err(needs_shape("up"));
        }
        let Slice { record, backend } = slices.open(slices.home.find(self.name.as_deref())?)?;
        Ok(Some(Slice { record: backend.resume(record, options, progress).await?, backend }))
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (slices, options, progress) = (all_slices(&args.cluster)?, args.options()?, Reporter::agreed(args.yes));
    let Some(mut slice) = args.plan(&slices, &options, &progress).await? else { return Ok(()) };
    let started = up(&slices, &mut slice, &options, &progress).await.map_err(|error| match error.kind {
        ErrorKind::Other | ErrorKind::Unreachable | ErrorKind::Denied if !slice.backend.is_local() => {
            error.also_hint("`tpukernel doctor`, with the same flags, checks all else")
        }
        _ => error,
    })?;
    let survey =
        async { if slice.backend.is_local() { None } else { Some(preflight::run(&slice, args.require_mtu).await) } };
    let (report, notebook) = tokio::join!(survey, slice.backend.wait_for_notebook(&slice.record, &progress));
    progress.clear();
    if let Some(report) = report {
        eprint!("{}", report.brief());
        preflight::conclude(&report)
            .map_err(|error| error.also_hint("the slice is running, and `tpukernel down` stops it"))?;
    }
    notebook.map_err(|error| error.also_hint("the hosts are running, and can take cells"))?;
    let mut init = Ok(());
    if let Some(cell) = started.init {
        say(&format!("the --init file is cell {cell}"));
        init = run::follow(&slice.record.connection_file(), Some(cell), true).await.map_err(init_failed);
    }
    if started.init_waits {
        say("the --init file runs when the hosts are next fresh, as after `tpukernel restart`");
    }
    let settled = settle(&slice, &progress).await;
    progress.clear();
    announce(&slice.record, args.colab);
    init.and(settled)
}

fn announce(record: &Record, colab: bool) {
    let shape = record.shape.as_ref().map(|shape| format!("{shape}, ")).unwrap_or_default();
    say(&format!("the slice `{}` is ready: {shape}{}", record.name, text::count(record.hosts as usize, "host")));
    print_url(record, colab);
}

fn print_url(record: &Record, colab: bool) {
    match &record.notebook_url {
        Some(url) if colab => {
            say("in Colab, choose \"Connect to a local runtime\" and paste:");
            print(&format!("{}\n", url.replacen("127.0.0.1", "localhost", 1).replacen("/lab?", "/?", 1)));
        }
        Some(url) => print(&format!("{url}\n")),
        None => say("use it with `tpukernel run`, or with `%load_ext tpukernel` in a notebook on this machine"),
    }
}

pub async fn connect(which: &Which) -> Result<()> {
    let mut slice = which.find().await?;
    slice.connect(&Reporter::new()).await?;
    say(&format!("connected to `{}` through {}", slice.record.name, slice.record.connection_file().display()));
    print_url(&slice.record, false);
    Ok(())
}
