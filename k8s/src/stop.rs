//! Removing a slice, and saying what still costs money.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ObjectMeta, PartialObjectMeta, Preconditions};
use tpukernel_base::{Error, ErrorKind, Result, text};
use tpukernel_slice::Progress;

use crate::api::{Api, CLAIM, Kind, POD, STATEFUL_SET, VOLUME, unless_denied};
use crate::fields::{ClaimFields, MetaFields, PodFields};
use crate::labels::{INSTANCE, OURS};
use crate::mirror::Mirror;
use crate::objects::{OPTIONAL_KINDS, single_objects};
use crate::pools::NODE_POOL;
use crate::settings::Spec;
use crate::storage::Source;
use crate::stored::Stored;
use crate::{exec, pods};

/// Seconds for a pod to end in. JAX outlives SIGTERM, so a longer time would always be used up.
pub const GRACE: u32 = 3;
/// After this a pod's node is taken to be gone, and with it the kubelet that would confirm the pod's end.
const PATIENCE: Duration = Duration::from_secs(90);
const TIDYING: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(250);
const MOST_NAMED: usize = 8;

/// Returns notes on what stays, and what it costs.
pub async fn stop(api: &Api, recorded: &Spec, delete_files: bool, progress: &dyn Progress) -> Result<Vec<String>> {
    let stored = match Stored::find(api, &recorded.name).await {
        Err(error) if error.kind == ErrorKind::Damaged => {
            let question = "It may be another slice than the one that this machine knew. Remove it anyway?";
            progress.confirm(&format!("In the cluster, {}. {question}", error.message))?;
            None
        }
        found => found?,
    };
    let spec = stored.as_ref().map_or(recorded, |stored| &stored.spec);
    if spec.id != recorded.id {
        return Ok(vec![format!(
            "the slice that this machine knew is gone. Another `{}` has been started since, and is left running",
            spec.name
        )]);
    }
    if delete_files {
        check_nobody_else_uses_the_volume(api, spec).await?;
    }
    // Autopilot removes the nodes that it made.
    let pools = if spec.fit.autopilot { BTreeSet::new() } else { pools_in_use(api, spec).await? };

    progress.step("stopping the slice's pods");
    if let Some(stored) = &stored {
        remove_private_files(api, stored, progress).await;
    }
    remove_pods(api, spec, progress).await?;
    let volume = settle_volume(api, spec, delete_files).await?;
    let mut notes = Vec::from_iter(volume);
    for (kind, name) in single_objects(spec).into_iter().rev() {
        match remove_if_ours(api, spec, kind, &name).await {
            Err(error) if error.kind == ErrorKind::Denied && OPTIONAL_KINDS.contains(&kind) => {
                let note = format!("you may not delete the {} `{name}`, so it stays", kind.name);
                notes.extend((!spec.fit.no_role).then_some(note));
            }
            removed => removed?,
        }
    }
    Ok(notes.into_iter().chain(cost_of(&pools, &api.context)).collect())
}

/// Removes the objects that the slice which replaces `earlier` lacks, as `down` will look only for that one's.
pub async fn remove_unwanted(api: &Api, earlier: &Spec, next: &Spec) -> Result<()> {
    let wanted = single_objects(next);
    for (kind, name) in single_objects(earlier).into_iter().filter(|object| !wanted.contains(object)) {
        remove_if_ours(api, earlier, kind, &name).await?;
    }
    Ok(())
}

async fn remove_if_ours(api: &Api, spec: &Spec, kind: Kind, name: &str) -> Result<()> {
    if api.metadata(kind, name).await?.is_some_and(|found| found.is_part_of(&spec.name)) {
        api.delete(kind, name, &DeleteParams::default()).await?;
    }
    Ok(())
}

/// Has the hub delete the cell log and the other private files. A slice is stopped even if it can't.
pub async fn remove_private_files(api: &Api, stored: &Stored, progress: &dyn Progress) {
    let spec = &stored.spec;
    let (hub, command) = (spec.hub_pod(), pods::boot(spec, &["tidy"]));
    let tidied = tokio::time::timeout(TIDYING, exec::run(api, &hub, pods::CONTROLLER, &command)).await;
    if stored.has_started && !matches!(tidied, Ok(Ok(output)) if output.exit_code == 0) {
        let (storage, folder) = (&spec.storage, spec.private_folder());
        progress
            .note(&format!("warning: the hub could not delete the cell log, which stays on {storage}, in {folder}"));
    }
}

/// Deletes the slice's StatefulSets, and waits until their pods are gone.
pub async fn remove_pods(api: &Api, spec: &Spec, progress: &dyn Progress) -> Result<()> {
    let (selector, began) = (spec.selector(), Instant::now());
    let all_sets = Mirror::<PartialObjectMeta<StatefulSet>>::of_labels(api, &selector);
    let all_pods = Mirror::<PartialObjectMeta<Pod>>::of_labels(api, &selector);
    // A watch shows a deletion only some time after it.
    let mut asked = HashSet::new();
    let mut is_unasked = |object: &ObjectMeta, grace| asked.insert((object.name.clone(), object.uid.clone(), grace));
    loop {
        let (sets, mut pods) = tokio::try_join!(all_sets.read(), all_pods.read())?;
        if sets.is_empty() && pods.is_empty() && api.list::<Pod>(&selector).await?.is_empty() {
            return Ok(());
        }
        if began.elapsed() > PATIENCE * 2 {
            let left = sets.iter().map(|set| &set.metadata).chain(pods.iter().map(|pod| &pod.metadata));
            let mut names: Vec<String> = left.take(MOST_NAMED).map(|object| object.name().into()).collect();
            names.extend((sets.len() + pods.len() > MOST_NAMED).then(|| "and more".into()));
            return Err(Error::new(format!("the cluster has not removed {}", names.join(", ")))
                .hint("look at their finalizers, then run the command again"));
        }
        progress.step(&format!("stopping the slice's pods: {} left", pods.len()));
        let grace = if began.elapsed() > PATIENCE { 0 } else { GRACE };
        pods.retain(|pod| pod.metadata.deletion_grace_period_seconds.is_none_or(|had| had > grace.into()));
        pods.retain(|pod| is_unasked(&pod.metadata, grace));
        if grace == 0 && !pods.is_empty() {
            let count = text::count(pods.len(), "pod");
            progress.note(&format!("{count} did not end in time; removing them without their nodes' word"));
        }
        let options = DeleteParams::default().grace_period(grace);
        let deletions: Vec<_> = pods.iter().map(|pod| api.delete(POD, pod.metadata.name(), &options)).collect();
        stream::iter(deletions).buffer_unordered(32).try_collect::<()>().await?;
        // The pods go first, because the garbage collector would give them their full time to end.
        for set in &sets {
            if !set.metadata.is_being_deleted() && is_unasked(&set.metadata, GRACE) {
                api.delete(STATEFUL_SET, set.metadata.name(), &DeleteParams::background()).await?;
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

pub async fn wait_until_gone(api: &Api, kind: Kind, name: &str) -> Result<()> {
    let began = Instant::now();
    while api.metadata(kind, name).await?.is_some() {
        if began.elapsed() > PATIENCE {
            return Err(Error::new(format!("the cluster has not removed the {} `{name}`", kind.name))
                .hint("something still uses it; run the command again when that has ended"));
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

fn mounts(pod: &Pod, claim: &str) -> bool {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.any(|volume| volume.persistent_volume_claim.as_ref().is_some_and(|source| source.claim_name == claim))
}

/// The other slices and pods that use the slice's volume, or that may.
async fn other_users(api: &Api, spec: &Spec) -> Result<BTreeSet<String>> {
    let (maps, pods) = tokio::try_join!(api.list::<ConfigMap>(OURS), api.list::<Pod>(""))?;
    let mut users = BTreeSet::new();
    for map in maps.iter().filter(|map| map.metadata.name() != spec.object_name()) {
        let name = map.metadata.label(INSTANCE);
        match Stored::read(map) {
            Ok(other) if !other.spec.storage.is_same_volume(&spec.storage) => {}
            Ok(_) => _ = users.insert(format!("the slice `{name}`")),
            Err(error) => _ = users.insert(format!("perhaps the slice `{name}` ({})", error.message)),
        }
    }
    let Some(claim) = &spec.storage.claim else { return Ok(users) };
    for Pod { metadata, .. } in pods.iter().filter(|pod| mounts(pod, claim) && !pod.metadata.is_part_of(&spec.name)) {
        users.insert(match metadata.is_ours() {
            true => format!("the slice `{}`", metadata.label(INSTANCE)),
            false => format!("the pod `{}`", metadata.name()),
        });
    }
    Ok(users)
}

async fn check_nobody_else_uses_the_volume(api: &Api, spec: &Spec) -> Result<()> {
    let users = Vec::from_iter(other_users(api, spec).await?);
    if users.is_empty() {
        return Ok(());
    }
    Err(Error::new(format!("{} also holds the files of {}, so it was not deleted", spec.storage, users.join(" and ")))
        .hint("run `down` without --delete-files, or stop those first"))
}

async fn our_claim(api: &Api, spec: &Spec) -> Result<Option<PersistentVolumeClaim>> {
    let Some(name) = &spec.storage.claim else { return Ok(None) };
    Ok(api.get::<PersistentVolumeClaim>(name).await?.filter(|claim| claim.metadata.is_ours()))
}

/// A claim of ours that never got a volume holds no files, and would only mislead the next `up`.
pub async fn remove_unbound_claim(api: &Api, spec: &Spec) -> Result<bool> {
    let Some(claim) = our_claim(api, spec).await?.filter(|claim| claim.volume().is_none()) else { return Ok(false) };
    if !other_users(api, spec).await?.is_empty() {
        return Ok(false);
    }
    let name = claim.metadata.name();
    let this_claim = Preconditions { uid: claim.metadata.uid.clone(), resource_version: None };
    api.delete(CLAIM, name, &DeleteParams::default().preconditions(this_claim)).await?;
    wait_until_gone(api, CLAIM, name).await.map(|()| true)
}

/// Keeps or deletes the volume, and says which.
async fn settle_volume(api: &Api, spec: &Spec, delete_files: bool) -> Result<Option<String>> {
    let storage = &spec.storage;
    if remove_unbound_claim(api, spec).await? {
        return Ok(None);
    }
    Ok(Some(match (our_claim(api, spec).await?, delete_files) {
        (Some(claim), true) => delete_claim(api, spec, &claim).await?,
        (None, true) => format!("tpukernel did not make {storage}, so it and its files stay"),
        (None, false) if matches!(storage.source, Source::Class { .. }) => return Ok(None),
        (None, false) => format!("your notebooks stay on {storage}"),
        (Some(claim), false) if claim.class().is_none() => {
            format!("your notebooks stay on {storage} for the next `up`")
        }
        (Some(claim), false) => format!(
            "your notebooks stay on {storage} for the next `up`. It is billed until `down --delete-files`, or\n    \
             kubectl delete pvc {} --namespace {}",
            claim.metadata.name(),
            api.namespace
        ),
    }))
}

async fn delete_claim(api: &Api, spec: &Spec, claim: &PersistentVolumeClaim) -> Result<String> {
    let (storage, name) = (&spec.storage, claim.metadata.name());
    // Another slice may have started while this one's pods ended.
    check_nobody_else_uses_the_volume(api, spec).await?;
    let volume = match claim.volume() {
        Some(volume) => unless_denied(api.get::<PersistentVolume>(volume).await)?.flatten(),
        None => None,
    };
    api.delete(CLAIM, name, &DeleteParams::default()).await?;
    wait_until_gone(api, CLAIM, name).await?;
    let Some(PersistentVolume { metadata, spec, .. }) = volume else {
        return Ok(format!("deleted {storage}; its files go too, unless its volume is set to keep them"));
    };
    if metadata.is_ours() {
        api.delete(VOLUME, metadata.name(), &DeleteParams::default()).await?;
        return Ok(format!("deleted {storage}; tpukernel did not make the share behind it, so its files stay"));
    }
    Ok(match spec.and_then(|spec| spec.persistent_volume_reclaim_policy).as_deref() {
        Some("Retain") => format!("deleted {storage}; its class keeps the files, in the volume `{}`", metadata.name()),
        _ => format!("deleted {storage} and its files"),
    })
}

async fn pools_in_use(api: &Api, spec: &Spec) -> Result<BTreeSet<String>> {
    let mut pools: BTreeSet<String> = spec.node_pool.iter().cloned().collect();
    if pools.is_empty() {
        let mut pods: Vec<Pod> = api.list(&spec.selector()).await?;
        pods.retain(|pod| pod.rank().is_some());
        for node in pods.iter().filter_map(PodFields::node).step_by(spec.hosts_per_slice as usize) {
            let node = unless_denied(api.get::<Node>(node).await)?.flatten().unwrap_or_default();
            pools.insert(Some(node.metadata.label(NODE_POOL)).filter(|name| !name.is_empty()).unwrap_or("POOL").into());
        }
    }
    Ok(pools)
}

fn cost_of(pools: &BTreeSet<String>, context: &str) -> Option<String> {
    // gcloud names its contexts gke_PROJECT_LOCATION_CLUSTER.
    let place = match context.split('_').collect::<Vec<_>>()[..] {
        ["gke", project, location, cluster] => format!("--cluster {cluster} --location {location} --project {project}"),
        _ => "--cluster CLUSTER --location LOCATION".into(),
    };
    let commands: Vec<String> =
        pools.iter().map(|pool| format!("gcloud container node-pools delete {pool} {place}")).collect();
    (!pools.is_empty()).then(|| {
        let commands = text::indent(&commands.join("\n"));
        format!(
            "The TPU node pool still costs money, unless it autoscales to zero. To stop that, run\n{commands}\n\
             or `tpukernel infra destroy --only tpu`, if that made it."
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_that_stops_the_bill_is_ready_to_paste() {
        let note = cost_of(&["v5e".into()].into(), "gke_lab_us-west4-a_research").unwrap();
        assert!(note.contains("delete v5e --cluster research --location us-west4-a --project lab\n"), "{note}");
        assert_eq!(cost_of(&BTreeSet::new(), "any"), None);
    }
}
