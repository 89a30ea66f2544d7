//! The backend's interface, and finding the slices that a cluster has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use tokio::sync::Mutex;
use tpukernel_base::{Error, ErrorKind, Rank, Ranks, Result, text};
use tpukernel_protocol::Release;
use tpukernel_slice::backend::{Diagnosis, ExecOutput, Found, Part, USUAL_TIMEOUT, UpOptions};
use tpukernel_slice::checkup::{Checkup, Health, Subject};
use tpukernel_slice::{Backend, Home, Progress, Record};

use crate::api::Api;
use crate::diagnosis::{diagnose, diagnose_from};
use crate::fields::{MetaFields, PodFields};
use crate::flags::{Cluster, UpArgs};
use crate::labels::{INSTANCE, OURS};
use crate::plan::Draft;
use crate::settings::{BACKEND, Launch, Settings, Spec};
use crate::stored::Stored;
use crate::target::{Target, kubeconfig_files};
use crate::view::View;
use crate::{doctor, exec, forward, parking, plan, pods, start, stop};

const LOG_LINES: i64 = 5000;

pub struct Kubernetes {
    cluster: Cluster,
    flags: UpArgs,
    /// One client serves every call about a cluster.
    connected: Mutex<Option<(Target, Api)>>,
    /// Of the slice that was last started or diagnosed, since `up` asks every second while it waits.
    view: Mutex<Option<Arc<View>>>,
    /// The slice is stopped only to be started afresh, so what it costs is no news.
    is_renewing: AtomicBool,
}

impl Kubernetes {
    pub fn new(cluster: Cluster, flags: UpArgs) -> Self {
        Self { cluster, flags, connected: Mutex::default(), view: Mutex::default(), is_renewing: AtomicBool::default() }
    }

    async fn connect(&self, target: &Target) -> Result<Api> {
        let mut connected = self.connected.lock().await;
        match &*connected {
            Some((known, api)) if known == target => Ok(api.clone()),
            _ => Ok(connected.insert((target.clone(), target.connect().await?)).1.clone()),
        }
    }

    async fn open(&self, record: &Record) -> Result<(Api, Spec)> {
        let Settings { target, spec, .. } = record.settings()?;
        Ok((self.connect(&target).await?, spec))
    }

    async fn view(&self, record: &Record) -> Result<Arc<View>> {
        let ((api, spec), mut view) = (self.open(record).await?, self.view.lock().await);
        view.take_if(|view| {
            (&view.spec, &view.api.context, &view.api.namespace) != (&spec, &api.context, &api.namespace)
        });
        Ok(view.get_or_insert_with(|| Arc::new(View::open(&api, &spec))).clone())
    }
}

#[async_trait]
impl Backend for Kubernetes {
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
        let earlier = home.load(name)?.filter(|earlier| earlier.backend == BACKEND);
        let draft = Draft::new(name, &self.flags, options)?;
        if self.flags.dry_run {
            return draft.print(&self.cluster).map(|()| None);
        }
        let target = plan::pick_target(earlier.as_ref(), &self.cluster)?;
        draft.plan(&self.connect(&target).await?, home, target, &self.flags, progress).await.map(Some)
    }

    async fn resume(&self, record: Record, options: &UpOptions, _: &dyn Progress) -> Result<Record> {
        plan::resume(&self.open(&record).await?.0, record, options).await
    }

    async fn renew(&self, record: &mut Record, _: &UpOptions) -> Result<()> {
        self.is_renewing.store(true, Ordering::Relaxed);
        plan::renew(&self.open(record).await?.0, record).await
    }

    fn usual_timeout(&self, record: &Record) -> Option<Duration> {
        record.settings().map_or(Some(USUAL_TIMEOUT), |Settings { launch, .. }| launch.timeout)
    }

    async fn find(&self, home: &Home) -> Result<Vec<Found>> {
        let is_unasked = !self.has_named_place();
        if is_unasked && kubeconfig_files(&self.cluster).is_empty() {
            return Ok(Vec::new());
        }
        let target = Target::resolve(&self.cluster)?;
        let search = async { discover(&self.connect(&target).await?, home, &target).await };
        let silent = |_| Error::of(ErrorKind::Unreachable, format!("the cluster `{}` does not answer", target.context));
        tokio::time::timeout(Duration::from_secs(if is_unasked { 8 } else { 40 }), search).await.map_err(silent)?
    }

    fn asks_before_new_init(&self) -> bool {
        true
    }

    fn replaces_waiting_slices(&self) -> bool {
        true
    }

    fn has_named_place(&self) -> bool {
        self.cluster != Cluster::default()
    }

    fn is_same_place(&self, a: &Record, b: &Record) -> Result<bool> {
        let place =
            |record: &Record| record.settings().map(|Settings { target, .. }| (target.context, target.namespace));
        Ok(place(a)? == place(b)?)
    }

    async fn start(&self, record: &mut Record, progress: &dyn Progress) -> Result<()> {
        let view = start::start(&self.open(record).await?.0, record, progress).await?;
        *self.view.lock().await = Some(Arc::new(view));
        Ok(())
    }

    async fn wait_for_notebook(&self, record: &Record, progress: &dyn Progress) -> Result<()> {
        let Settings { spec, launch, .. } = record.settings()?;
        if !spec.notebook {
            return Ok(());
        }
        start::wait_for_notebook(&*self.view(record).await?, launch.timeout, progress).await
    }

    async fn reach(&self, record: &mut Record) -> Result<()> {
        let fingerprint = record.settings::<Settings>()?.spec.fingerprint();
        forward::wake(record)?;
        tpukernel_deploy::forward::open(record, &fingerprint).await
    }

    async fn check_release(&self, record: &Record, progress: &dyn Progress) -> Result<()> {
        let (api, spec) = self.open(record).await?;
        parking::check(&api, &spec, progress).await
    }

    async fn allow_release(&self, record: &Record) -> Result<Release> {
        let (api, spec) = self.open(record).await?;
        parking::allow(&api, &spec).await
    }

    async fn forward(&self, record: &Record) -> Result<()> {
        forward::run(record).await
    }

    async fn diagnose(&self, record: &Record, missing: &Ranks) -> Option<Diagnosis> {
        match self.view(record).await {
            Ok(view) => diagnose_from(&view, missing).await,
            Err(error) => Some(Diagnosis { error, fatal: false }),
        }
    }

    async fn examine(&self, home: &Home, subject: Subject<'_>) -> Checkup {
        let target = match subject {
            Subject::Existing(record) => record.settings().map(|Settings { target, .. }| target),
            _ => Target::resolve(&self.cluster),
        };
        // Someone who has no kubeconfig may want no cluster.
        if let (Subject::Any, Err(error @ Error { kind: ErrorKind::NotFound, .. })) = (subject, &target)
            && !self.has_named_place()
        {
            let mut checkup = Checkup::default();
            checkup.add("credentials", Health::Warning, error.clone());
            return checkup;
        }
        let connected = async {
            let target = target?;
            Ok((self.connect(&target).await?, target))
        };
        doctor::examine(connected.await, home, subject, &self.flags).await
    }

    async fn exec(&self, record: &Record, rank: Rank, arguments: &[String]) -> Result<ExecOutput> {
        let (api, spec) = self.open(record).await?;
        exec::run(&api, &spec.engine_pod(rank), pods::ENGINE, &exec::entered(pods::BINARY, arguments)).await
    }

    fn shell_command(&self, record: &Record, rank: Rank) -> Result<Vec<String>> {
        let program = tpukernel_base::process::own_binary()?.display().to_string();
        let home = record.home().0.display().to_string();
        Ok(vec![program, "pod".into(), "shell".into(), home, record.name.clone(), rank.to_string()])
    }

    async fn process_log(&self, record: &Record, part: Part) -> Result<String> {
        let (api, spec) = self.open(record).await?;
        let (name, wanted) = match part {
            Part::Notebook if !spec.notebook => return Err(Error::new("the slice was started with --no-notebook")),
            Part::Notebook => (spec.hub_pod(), pods::NOTEBOOK),
            Part::Controller => (spec.hub_pod(), pods::CONTROLLER),
            Part::Engine(rank) => (spec.engine_pod(rank), pods::ENGINE),
        };
        let absent = || Error::of(ErrorKind::NotFound, format!("there is no pod `{name}` just now"));
        let pod: Pod = api.get(&name).await?.ok_or_else(absent)?;
        // Until the container has run, the step that holds it up has the log that matters.
        let steps = pod.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
        let mut containers = steps.chain(pod.container(wanted));
        let Some(container) = containers.rfind(|each| each.container_id.is_some() || each.restart_count > 0) else {
            let missing = if let Part::Engine(rank) = part { Ranks::one(rank) } else { Ranks::default() };
            let hint = diagnose(&api, &spec, &missing).await.map(|diagnosis| diagnosis.error.message);
            return Err(Error { hint, ..Error::new(format!("the pod `{name}` has not started, so it has no log")) });
        };
        let marked = |log: String| {
            let is_cut = log.lines().count() >= LOG_LINES as usize;
            if is_cut { format!("(the last {})\n{log}", text::count(LOG_LINES as usize, "line")) } else { log }
        };
        let log = marked(api.log(&name, &container.name, LOG_LINES).await?);
        if container.restart_count == 0 && !log.is_empty() {
            return Ok(log);
        }
        // A container that has just restarted has logged nothing yet, and the cause is in its earlier log. The pod's
        // status may not have counted that restart yet.
        let earlier = match api.earlier_log(&name, &container.name, LOG_LINES).await {
            Err(_) if container.restart_count == 0 => return Ok(log),
            earlier => earlier.map_or_else(|error| error.message, marked),
        };
        if earlier == log {
            return Ok(log);
        }
        Ok(format!("{}\n(the container `{}` restarted)\n{log}", earlier.trim_end(), container.name))
    }

    async fn stop(&self, record: &Record, delete_files: bool, progress: &dyn Progress) -> Result<()> {
        let (api, spec) = self.open(record).await?;
        let notes = stop::stop(&api, &spec, delete_files, progress).await?;
        if !self.is_renewing.swap(false, Ordering::Relaxed) {
            notes.iter().for_each(|note| progress.note(note));
        }
        Ok(())
    }
}

/// The slices in the cluster's namespace, as unsaved records.
pub async fn discover(api: &Api, home: &Home, target: &Target) -> Result<Vec<Found>> {
    let record = |map: &ConfigMap| {
        let stored = Stored::read(map)?;
        let spec = stored.spec.clone();
        let mut record = home.new_record(&spec.name, BACKEND, Some(spec.slice.clone()), spec.hosts())?;
        stored.describe(&mut record);
        let launch = Launch {
            timeout: (spec.queue.is_none() && !spec.flex_start).then_some(USUAL_TIMEOUT),
            ..Launch::default()
        };
        record.set_settings(&Settings { target: target.clone(), spec, launch }).map(|()| record)
    };
    let maps: Vec<ConfigMap> = api.list(OURS).await?;
    Ok(maps.iter().map(|map| Found { name: map.metadata.label(INSTANCE).into(), record: record(map) }).collect())
}
