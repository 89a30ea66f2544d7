//! Watching a TPU: recreating it when it is preempted, and bringing back its slices and the user's commands.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tpukernel_base::{Error, Result, text};
use tpukernel_deploy::notify::Notifier;
use tpukernel_slice::{Home, Progress};

use super::commands::Background;
use super::slices;
use super::watch::{Outage, Verdict, Waste, backoff, judge};
use crate::gcloud::Place;
use crate::ssh;
use crate::tpu::find::find_for_certain;
use crate::tpu::rebuild::Rebuild;
use crate::tpu::{Api, Attempt, Failure, Kind, Node, Queue, Tpu, has_fixed_token, saved};

pub struct Options {
    /// The TPU, by name or number.
    pub name: String,
    pub place: Place,
    /// Between looks.
    pub interval: Duration,
    pub commands: Vec<String>,
    pub notify: Option<String>,
    /// Only say when the TPU would be recreated.
    pub dry_run: bool,
}

pub struct Babysitter {
    api: Api,
    home: Home,
    tpu: Tpu,
    options: Options,
    log: Arc<dyn Progress>,
    notifier: Notifier,
    /// The last notification, which is not sent twice in a row.
    notified: String,
    /// The service deletes a queued TPU when it preempts it, and with it what was changed since it was made.
    last_seen: Option<Node>,
    logged_condition: Option<String>,
    outage: Outage,
    waste: Waste,
    /// The slices that are yet to come back.
    missing_slices: BTreeSet<String>,
    /// The missing slices ran on an earlier node.
    is_new_node: bool,
    commands: Option<Background>,
}

/// Why a look did not end well.
enum Setback {
    Failed(Failure),
    /// Another TPU would be money thrown away.
    Wasteful(Error),
}

impl<T: Into<Failure>> From<T> for Setback {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
    }
}

fn needs_user(failure: &Failure) -> bool {
    matches!(failure.kind, Kind::Other | Kind::Quota | Kind::Unhealthy)
}

async fn pause_after(failure: &Failure, failures: usize, interval: Duration, log: &dyn Progress) {
    let pause = backoff(interval, failures, failure);
    let hint: String =
        failure.error.hint.iter().filter(|_| needs_user(failure)).map(|hint| format!(" ({hint})")).collect();
    let when = if pause.as_secs() < 10 { format!("{:.1}s", pause.as_secs_f64()) } else { text::duration(pause) };
    log.note(&format!("{}{hint}; trying again in {when}", failure.error.message));
    tokio::time::sleep(pause).await;
}

impl Babysitter {
    /// Finds the TPU. A mistake in the name or the credentials ends it now, while the user is still there.
    pub async fn new(home: Home, options: Options, log: Arc<dyn Progress>) -> Result<Self> {
        let (api, mut failures) = (Api::new()?.without_retries(), 0);
        let tpu = loop {
            match find_for_certain(&api, &home, &options.place, &options.name).await {
                Err(failure) if failure.kind == Kind::Passing => {
                    failures += 1;
                    pause_after(&failure, failures, options.interval, &*log).await;
                }
                found => break found?,
            }
        };
        if has_fixed_token() {
            log.note("warning: the token in CLOUDSDK_AUTH_ACCESS_TOKEN can't be renewed; unset it for a long watch");
        }
        for doubt in slices::on(&home, std::slice::from_ref(&tpu)).unknown {
            log.note(&format!("warning: {doubt}"));
        }
        let posts = log.clone();
        let report = move |posted: Result<()>| {
            posted.unwrap_or_else(|error| posts.note(&format!("warning: a notification was not delivered: {error}")));
        };
        Ok(Self {
            notifier: Notifier::start(report),
            notified: String::new(),
            api,
            home,
            tpu,
            options,
            log,
            last_seen: None,
            logged_condition: None,
            outage: Outage::None,
            waste: Waste::default(),
            missing_slices: BTreeSet::new(),
            is_new_node: false,
            commands: None,
        })
    }

    /// Returns once the TPU was deleted, or fails once new TPUs keep doing no work. Call `finish` afterwards.
    pub async fn watch(&mut self) -> Result<()> {
        let mut failures = 0;
        loop {
            match self.look().await {
                Ok(()) => {
                    failures = 0;
                    tokio::time::sleep(self.options.interval).await;
                }
                Err(Setback::Failed(Failure { kind: Kind::Deleted, error, .. })) => {
                    self.log.note(&format!("{}, so there is nothing left to babysit", error.message));
                    error.hint.iter().for_each(|hint| self.log.note(hint));
                    return Ok(());
                }
                Err(Setback::Failed(failure)) => {
                    if needs_user(&failure) {
                        self.notify("repair_failed", &format!("needs a look: {}", failure.error.message));
                    }
                    self.logged_condition = None;
                    failures += 1;
                    pause_after(&failure, failures, self.options.interval, &*self.log).await;
                }
                Err(Setback::Wasteful(error)) => return Err(error),
            }
        }
    }

    pub async fn finish(mut self, outcome: &Result<()>) {
        self.end_commands().await;
        let why = outcome.as_ref().map_or_else(|error| error.message.clone(), |()| "it has been deleted".into());
        self.notify("babysit_ended", &format!("is no longer watched: {why}"));
        self.notifier.finish().await;
    }

    fn notify(&mut self, event: &'static str, news: &str) {
        let text = format!("tpukernel: the TPU {} {news}.", self.tpu);
        if let Some(url) = self.options.notify.clone().filter(|_| self.notified != text) {
            self.notified.clone_from(&text);
            self.notifier.send(url, event, text);
        }
    }

    async fn end_commands(&mut self) {
        if let Some(commands) = self.commands.take() {
            commands.end().await;
        }
    }

    fn log_condition(&mut self, condition: &str) {
        if self.logged_condition.as_deref() != Some(condition) {
            self.log.note(&format!("the TPU {} is {condition}", self.tpu));
            self.logged_condition = Some(condition.into());
        }
    }

    async fn look(&mut self) -> Result<(), Setback> {
        let tpu = &self.tpu.clone();
        // Held while we look too, or another command's recreate could pass for a deletion.
        let lock = saved::lock(&self.home, tpu, &*self.log).await?;
        let node = self.api.node(tpu).await?;
        self.last_seen = node.clone().or(self.last_seen.take());
        // Asked for by name, an old queued resource of an earlier TPU could pass for this one's.
        let mut queue = match &node {
            Some(node) if node.is_usable() => None,
            _ => self.api.queue_of(tpu, self.last_seen.as_ref()).await?,
        };
        if judge(node.as_ref(), queue.as_ref()) == Verdict::Preempted
            || queue.as_ref().is_some_and(Queue::is_suspended_by_service)
        {
            self.api.complete(self.last_seen.as_mut(), queue.as_mut(), &*self.log).await?;
        }
        let (node, queue) = (node.as_ref(), queue.as_ref());
        let (job, is_new) = match (Rebuild::load(&self.home, tpu)?, judge(node, queue)) {
            (Some(saved), _) if !saved.is_untouched(node) => (saved, false),
            (_, Verdict::Preempted) => (Rebuild::of(&self.home, tpu, self.last_seen.as_ref(), queue)?, true),
            (saved, verdict) => {
                // Left behind, it would make a later deletion by the user look like our own.
                if let Some(saved) = saved.filter(|_| !self.options.dry_run) {
                    saved.discard()?;
                }
                drop(lock);
                return Ok(self.tend(node, verdict).await?);
            }
        };
        let condition = if is_new { "preempted" } else { "half way through being recreated" };
        if is_new {
            self.notify("preempted", "was preempted");
        }
        if self.options.dry_run {
            self.log_condition(&format!("{condition}; without --dry-run, it would be recreated now"));
            return Ok(());
        }
        self.log_condition(condition);
        let node = self.recreate(job, is_new).await?;
        drop(lock);
        self.notify("recreated", "has been made again");
        Ok(self.tend(Some(&node), Verdict::Usable).await?)
    }

    async fn recreate(&mut self, mut job: Rebuild, is_new: bool) -> Result<Node, Setback> {
        self.end_commands().await;
        self.outage = Outage::Recreated;
        if is_new {
            job.save()?;
        }
        self.waste.preempted(Instant::now()).map_err(|reason| stop(&job, reason))?;
        match job.finish(&self.api, is_new, &*self.log).await {
            Ok(node) => {
                job.discard()?;
                self.waste.recreated(Instant::now());
                self.last_seen = Some(node.clone());
                Ok(node)
            }
            Err(failure) => {
                if let Err(reason) = self.waste.failed(failure.kind) {
                    self.log.note(&failure.error.message);
                    return Err(stop(&job, reason));
                }
                Err(failure.into())
            }
        }
    }

    /// For a TPU that is not to be recreated.
    async fn tend(&mut self, node: Option<&Node>, verdict: Verdict) -> Attempt<()> {
        match (node, verdict) {
            (_, Verdict::Leave(condition)) => {
                self.outage = self.outage.max(Outage::of(node));
                self.log_condition(&condition);
                Ok(())
            }
            (Some(node), Verdict::Usable) => {
                self.log_condition(&node.condition());
                if self.options.dry_run { Ok(()) } else { Ok(self.restore(node).await?) }
            }
            (_, Verdict::Expired) => {
                let error = Error::new(format!("the flex-start run of the TPU {} has ended", self.tpu))
                    .hint(format!("`tpukernel tpu recreate {}` queues for another", self.tpu.arguments()));
                Err(Failure::new(Kind::Deleted, error))
            }
            _ => {
                Err(Failure::new(Kind::Deleted, Error::new(format!("the TPU {} was deleted, not preempted", self.tpu))))
            }
        }
    }

    /// Brings back the slices, then starts the commands. If a slice won't come back, the commands start all the same,
    /// since they may install what it lacks; and if they fail without it, they run again once it is back.
    async fn restore(&mut self, node: &Node) -> Result<()> {
        let may_have_survived = self.outage == Outage::Serviced;
        let mut commands_are_due = self.assess_damage(node).await;
        let assessed = Instant::now();
        let mut outcome = Ok(());
        for name in self.missing_slices.clone() {
            match slices::bring_back(&self.home, &name, Some(node).filter(|_| self.is_new_node), &*self.log).await {
                Ok(()) => drop(self.missing_slices.remove(&name)),
                Err(error) => outcome = Err(error.during(format_args!("the slice `{name}` is not back"))),
            }
        }
        if commands_are_due && may_have_survived {
            // A slice that did not answer may have lost only its controller, or the way to it.
            for record in slices::on(&self.home, std::slice::from_ref(&self.tpu)).records {
                let is_back = !self.missing_slices.contains(&record.name);
                commands_are_due &= !(is_back && slices::has_worked_since(record, assessed, &*self.log).await);
            }
        }
        let are_back = self.missing_slices.is_empty();
        self.is_new_node &= !are_back;
        if let Some(ended) = self.commands.take_if(|commands| commands.has_ended() && (are_back || commands_are_due)) {
            commands_are_due |= ended.lacked_slice && !ended.end().await;
        }
        match &mut self.commands {
            // They may have outlasted the outage, and must not run twice at once.
            Some(running) => running.lacked_slice |= commands_are_due,
            None if commands_are_due && !self.options.commands.is_empty() => {
                let commands = self.options.commands.clone();
                self.commands = Some(Background::start(commands, self.tpu.clone(), !are_back, self.log.clone()));
            }
            None => {}
        }
        outcome
    }

    /// Notes the slices that need starting now that the TPU is usable, and says whether the user's work has ended.
    async fn assess_damage(&mut self, node: &Node) -> bool {
        let outage = std::mem::take(&mut self.outage);
        let affected = slices::on(&self.home, std::slice::from_ref(&self.tpu));
        if outage != Outage::None {
            affected.unknown.iter().for_each(|doubt| self.log.note(&format!("warning: {doubt}")));
        }
        let mut has_survivor = false;
        for record in affected.records {
            let is_displaced = outage == Outage::Recreated || ssh::awaits(&record, node);
            self.is_new_node |= is_displaced;
            if is_displaced || outage != Outage::None {
                self.missing_slices.insert(record.name.clone());
            }
            has_survivor |= outage == Outage::Serviced && slices::has_survived(record, &*self.log).await;
        }
        outage >= Outage::Serviced && !has_survivor
    }
}

fn stop(job: &Rebuild, reason: Error) -> Setback {
    let (file, arguments) = (job.file.display(), job.tpu.arguments());
    Setback::Wasteful(reason.during(format_args!("stopped recreating the TPU {}", job.tpu)).hint(format!(
        "its spec is safe in {file}; `tpukernel tpu babysit {arguments}` tries again, and `tpukernel tpu delete` \
         removes what is left"
    )))
}
