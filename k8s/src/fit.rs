//! Fitting a slice to its cluster: what `up` looks at, and what it chose.
//!
//! Many users may read nothing outside their namespace, so the cluster is asked by dry runs where it can be.

use k8s_openapi::api::scheduling::v1::PriorityClass;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tpukernel_base::{Error, ErrorKind, Result};

use crate::api::{Api, Kind, POD, STATEFUL_SET, unless_denied};
use crate::checks;
use crate::fields::MetaFields;
use crate::flags::UpArgs;
use crate::patch::Patch;
use crate::queue::{self, QUEUE_NAME};
use crate::settings::Spec;

/// What xpk gives its jobs. With less, any of them would evict the slice.
const USUAL_PRIORITY: &str = "medium";

/// How the objects differ from those for a plain cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fit {
    pub autopilot: bool,
    /// The cluster refuses affinity by node pool.
    pub no_pool_affinity: bool,
    /// The user may make no Role, so the controller watches no pods.
    pub no_role: bool,
    /// The hosts request nothing else, as their queue may cover nothing else.
    pub chips_only: bool,
    /// The same for a hub that Kueue puts in a queue.
    pub hub_requests_nothing: bool,
    /// The hosts are on their nodes' network, where no policy can tell them from others.
    pub open_controller: bool,
    /// One for each slice: a pool that was free, but may not last.
    pub preferred_pools: Vec<String>,
    /// The workload policy with which GKE makes a pool again.
    pub placement_policy: Option<String>,
}

impl Fit {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    /// Keeps what depends on the moment or on the user, so that the same `up` again replaces no waiting slice.
    pub fn carry_on(&mut self, earlier: &Self) {
        let Self { no_role, preferred_pools, placement_policy, .. } = earlier.clone();
        *self = Self { no_role, preferred_pools, placement_policy, ..self.clone() };
    }
}

/// What the server would make of `object`, unless it refuses it. The slice's own objects are rehearsed later, so a
/// refusal that matters is told then.
async fn probe(api: &Api, kind: Kind, mut object: Value) -> Result<Option<Value>> {
    (object["apiVersion"], object["kind"]) = (kind.api_version.into(), kind.name.into());
    object["metadata"]["generateName"] = "tpukernel-probe-".into();
    match api.try_out(kind, &object).await {
        Err(error) if error.kind != ErrorKind::Unreachable => Ok(None),
        answer => answer.map(Some),
    }
}

fn probe_pod(spec: &Spec) -> Value {
    json!({"containers": [{"name": "probe", "image": spec.image}]})
}

async fn probe_set(api: &Api, spec: &Spec, labels: Value) -> Result<Option<Value>> {
    let own = json!({"tpukernel/probe": "true"});
    let template = json!({"metadata": {"labels": own}, "spec": probe_pod(spec)});
    let set = json!({"metadata": {"labels": labels}, "spec": {"selector": {"matchLabels": own}, "template": template}});
    probe(api, STATEFUL_SET, set).await
}

/// Autopilot gives requests to a workload that has none, and says so on it.
pub async fn autopilot(api: &Api, spec: &mut Spec, notes: &mut Vec<String>) -> Result<()> {
    let set = probe_set(api, spec, json!({})).await?.unwrap_or_default();
    let mut annotations = set["metadata"]["annotations"].as_object().into_iter().flatten();
    spec.fit.autopilot = annotations.any(|(key, _)| key.starts_with("autopilot.gke.io/"));
    if !spec.fit.autopilot {
        return Ok(());
    }
    notes.push("this is Autopilot, so GKE picks the nodes, and each host requests 10Gi of disk".into());
    let flags =
        [("--node-pool", !spec.node_pool.is_empty()), ("--host-network", spec.host_network), ("--tune", spec.tune)];
    let refused: Vec<&str> = flags.into_iter().filter(|(_, is_given)| *is_given).map(|(flag, _)| flag).collect();
    if refused.is_empty() {
        return Ok(());
    }
    Err(Error::new(format!("Autopilot does not allow {}", refused.join(" or ")))
        .hint("leave that out, or use a Standard cluster"))
}

pub async fn role(api: &Api, spec: &mut Spec) -> Result<()> {
    spec.fit.no_role = !checks::may_make_role(api).await?;
    Ok(())
}

/// Cilium, which is GKE's Dataplane V2, matches no node by its address.
pub async fn network(api: &Api, spec: &mut Spec, notes: &mut Vec<String>) -> Result<()> {
    if spec.host_network && api.serves("cilium.io").await? {
        spec.fit.open_controller = spec.node_range.is_empty();
        notes.push(match spec.fit.open_controller {
            true => "Dataplane V2 can't admit nodes by address, so the controller's port is open to the cluster, \
                     and only its key guards them"
                .into(),
            false => "warning: Dataplane V2 may ignore --node-range; leave it out if the hosts don't join".into(),
        });
    }
    Ok(())
}

pub async fn priority(api: &Api, spec: &mut Spec, patch: Option<&Patch>, notes: &mut Vec<String>) -> Result<()> {
    if spec.priority.is_none() && patch.is_some_and(|patch| !patch.field("priorityClassName").is_null()) {
        return Ok(());
    }
    let name = spec.priority.clone().unwrap_or(USUAL_PRIORITY.into());
    let is_taken = async |mut pod: Value, class: Option<&str>| {
        pod["priorityClassName"] = class.into();
        Ok::<_, Error>(probe(api, POD, json!({"spec": pod})).await?.is_some())
    };
    let exists = match unless_denied(api.metadata(Kind::of::<PriorityClass>(), &name).await)? {
        Some(found) => Some(found.is_some()),
        None if is_taken(probe_pod(spec), Some(&name)).await? => Some(true),
        // It is the class that is refused, if the same pod is taken without it.
        None => is_taken(probe_pod(spec), None).await?.then_some(false),
    };
    match (&spec.priority, exists) {
        (None, Some(true)) => {
            notes.push(format!("the slice has the priority `{name}`, as xpk's jobs do; --priority picks another"));
            spec.priority = Some(name);
        }
        (Some(_), Some(false)) => {
            let classes: Vec<PriorityClass> = unless_denied(api.list("").await)?.unwrap_or_default();
            let names = classes.iter().map(|class| class.metadata.name()).filter(|name| !name.starts_with("system-"));
            let names = Vec::from_iter(names).join(", ");
            let hint = if names.is_empty() { "leave out --priority".into() } else { format!("it has: {names}") };
            return Err(Error::of(ErrorKind::NotFound, format!("the cluster has no PriorityClass `{name}`")).hint(hint));
        }
        _ => {}
    }
    Ok(())
}

pub async fn queue(api: &Api, spec: &mut Spec, flags: &UpArgs, notes: &mut Vec<String>) -> Result<()> {
    queue::choose(api, spec, flags, notes).await?;
    let Some(name) = &spec.queue else { return Ok(()) };
    if probe_set(api, spec, json!({QUEUE_NAME: name})).await?.is_some_and(|set| !queue::is_managed(&set)) {
        notes.push(
            "warning: Kueue will not take the hosts into its queue; turn on its `statefulset` integration".into(),
        );
    }
    Ok(())
}
