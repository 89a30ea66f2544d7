//! What `up` asks of a cluster before it creates anything.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use tpukernel_base::{Error, ErrorKind, Result, text};

use crate::api::{Api, CLAIM, CONFIG_MAP, Kind, NAMESPACE, POD, SERVICE_ACCOUNT, STATEFUL_SET, unless_denied};
use crate::fields::MetaFields;
use crate::labels::SCALES_TO_ZERO;
use crate::objects::{OPTIONAL_KINDS, SINGLE_KINDS, single_objects};
use crate::patch::Patch;
use crate::pools::{self, NODE_POOL, PLACEMENT_POLICY};
use crate::queue;
use crate::settings::Spec;

/// On the nodes of a pool with Workload Identity.
const WORKLOAD_IDENTITY: &str = "iam.gke.io/gke-metadata-server-enabled";
const OWNING: &[&str] = &["get", "create", "patch", "delete"];

/// One error that tells every problem, each with its own hint.
pub fn all_at_once(api: &Api, mut problems: Vec<Error>) -> Result<()> {
    if problems.len() <= 1 {
        return problems.pop().map_or(Ok(()), Err);
    }
    let item = |problem: &Error| format!("  - {}", text::indent(&problem.to_string()).trim_start());
    let items: Vec<String> = problems.iter().map(item).collect();
    let (count, context) = (problems.len(), &api.context);
    Err(Error::new(format!("{count} things keep the slice from starting in `{context}`:\n{}", items.join("\n"))))
}

/// Fails if the cluster is out of reach or too old, when nothing else is worth asking.
pub async fn access(api: &Api) -> Result<()> {
    let version = api.call("reach the API server", api.client.apiserver_version()).await?;
    // Pods learn their ranks from a label that 1.28 brought.
    if version.major == "1" && version.minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < 28) {
        return Err(
            Error::new(format!("the cluster runs Kubernetes {}", version.git_version)).hint("1.28 is the least")
        );
    }
    Ok(())
}

pub async fn namespace(api: &Api) -> Result<()> {
    match unless_denied(api.metadata(NAMESPACE, &api.namespace).await)? {
        Some(None) => Err(Error::of(ErrorKind::NotFound, format!("there is no namespace `{}`", api.namespace))
            .hint("create it, or pick another with --namespace")),
        _ => Ok(()),
    }
}

/// Verbs on one resource.
struct Need {
    kind: Kind,
    resource: &'static str,
    verbs: &'static [&'static str],
}

fn needs() -> Vec<Need> {
    let mut needs = vec![
        Need { kind: POD, resource: "pods", verbs: &["get", "list", "watch", "patch", "delete"] },
        Need { kind: POD, resource: "pods/exec", verbs: &["get", "create"] },
        Need { kind: POD, resource: "pods/portforward", verbs: &["get", "create"] },
        Need { kind: POD, resource: "pods/log", verbs: &["get"] },
        Need { kind: POD, resource: "events", verbs: &["list"] },
        Need { kind: CLAIM, resource: CLAIM.plural, verbs: &["get", "list"] },
    ];
    for kind in SINGLE_KINDS.into_iter().filter(|kind| !OPTIONAL_KINDS.contains(kind)).chain([STATEFUL_SET]) {
        let verbs: &[&str] = match kind {
            CONFIG_MAP | STATEFUL_SET => &["list", "get", "create", "patch", "delete"],
            _ => OWNING,
        };
        needs.push(Need { kind, resource: kind.plural, verbs });
    }
    needs
}

async fn refused_verbs(api: &Api, need: &Need) -> Result<Vec<&'static str>> {
    let answers = try_join_all(need.verbs.iter().map(|verb| api.may(verb, need.kind, need.resource))).await?;
    Ok(need.verbs.iter().zip(answers).filter(|(_, may)| !may).map(|(verb, _)| *verb).collect())
}

pub async fn may_make_role(api: &Api) -> Result<bool> {
    let needs = OPTIONAL_KINDS.map(|kind| Need { kind, resource: kind.plural, verbs: OWNING });
    Ok(try_join_all(needs.iter().map(|need| refused_verbs(api, need))).await?.iter().all(Vec::is_empty))
}

pub async fn rights(api: &Api) -> Result<()> {
    let needs = needs();
    let refused = try_join_all(needs.iter().map(|need| refused_verbs(api, need))).await?;
    let mut resources_by_verbs: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (need, verbs) in needs.iter().zip(refused).filter(|(_, verbs)| !verbs.is_empty()) {
        resources_by_verbs.entry(verbs.join(", ")).or_default().push(need.resource);
    }
    if resources_by_verbs.is_empty() {
        return Ok(());
    }
    let lines: Vec<String> =
        resources_by_verbs.iter().map(|(verbs, resources)| format!("{verbs}: {}", resources.join(", "))).collect();
    let message = format!("you lack these rights in `{}`:\n{}", api.namespace, text::indent(&lines.join("\n")));
    Err(Error::of(ErrorKind::Denied, message)
        .hint("ask the cluster's administrator for the `edit` role in that namespace, or pass --namespace"))
}

/// An apply would take over, and `down` would delete, anything that has one of our names.
pub async fn names_are_free(api: &Api, spec: &Spec) -> Result<()> {
    let sets = (0..spec.num_slices).map(|slice| spec.group(slice)).chain([spec.hub()]).map(|name| (STATEFUL_SET, name));
    let foreign = async |(kind, name): (Kind, String)| {
        let found = match api.metadata(kind, &name).await {
            found if OPTIONAL_KINDS.contains(&kind) => unless_denied(found)?.flatten(),
            found => found?,
        };
        let is_foreign = found.is_some_and(|found| !found.is_part_of(&spec.name));
        Ok::<_, Error>(is_foreign.then(|| format!("{} `{name}`", kind.name)))
    };
    let answers = try_join_all(single_objects(spec).into_iter().chain(sets).map(foreign)).await?;
    let taken: Vec<String> = answers.into_iter().flatten().collect();
    if taken.is_empty() {
        return Ok(());
    }
    Err(Error::new(format!("tpukernel did not make the {}, and needs that name", taken.join(" or the ")))
        .hint("give the slice another --name"))
}

pub async fn service_account(api: &Api, spec: &Spec) -> Result<()> {
    let Some(name) = &spec.service_account else { return Ok(()) };
    if api.metadata(SERVICE_ACCOUNT, name).await?.is_some() {
        return Ok(());
    }
    Err(Error::of(ErrorKind::NotFound, format!("the namespace `{}` has no service account `{name}`", api.namespace))
        .hint("--service-account takes a Kubernetes service account, not a Google one"))
}

pub async fn queue(api: &Api, spec: &Spec) -> Result<()> {
    match &spec.queue {
        Some(name) => queue::check_exists(api, name).await,
        None => Ok(()),
    }
}

/// The pods that may hold chips: all of them if the user may see them, else the namespace's.
async fn live_pods(api: &Api) -> Result<Vec<Pod>> {
    let live = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!=");
    match unless_denied(api.list_in_all_namespaces(&live).await)? {
        Some(pods) => Ok(pods),
        None => api.list_by(&live).await,
    }
}

/// What the nodes offer a slice.
#[derive(Default)]
pub struct Placement {
    /// Of the chosen pools' nodes, as ranges.
    pub addresses: Vec<String>,
    /// Why it can't start now. `--wait` leaves these to the scheduler.
    pub lacking: Vec<Error>,
    /// Auto-provisioning has made a pool here.
    pub is_auto_provisioned: bool,
    /// `infra` has made the TPU pools so that they may be empty.
    pub scales_to_zero: bool,
    /// A pool has the slice's shape, be it free or not.
    pub has_shape: bool,
    /// The one that all such pools have.
    pub placement_policy: Option<String>,
    /// One of the chosen pools has no Workload Identity.
    pub lacks_identity: bool,
}

/// Pins `spec` to pools.
pub async fn nodes(api: &Api, spec: &mut Spec, patch: Option<&Patch>) -> Result<Placement> {
    let Some(nodes) = unless_denied(api.list::<Node>("").await)? else {
        let message = "you may not list nodes, so there is no telling whether a node pool is free";
        let error = Error::of(ErrorKind::Denied, message).hint("pass --wait to leave that to the scheduler");
        return Ok(Placement { lacking: vec![error], ..Placement::default() });
    };
    let found = pools::survey(&nodes, &live_pods(api).await?, spec, patch, &api.namespace);
    let problems = [pools::choose(&found, spec), pools::check_hub_node(&nodes, spec)];
    let chosen = found.iter().filter(|pool| spec.node_pool.iter().any(|name| name == pool.name));
    let policies: BTreeSet<&str> =
        found.iter().filter(|pool| pool.fits(spec)).map(|pool| pool.label(PLACEMENT_POLICY)).collect();
    Ok(Placement {
        is_auto_provisioned: nodes.iter().any(|node| pools::is_auto_provisioned(node.metadata.label(NODE_POOL))),
        scales_to_zero: nodes.iter().any(|node| node.metadata.label(SCALES_TO_ZERO) == "true"),
        has_shape: !policies.is_empty(),
        placement_policy: policies
            .first()
            .filter(|name| policies.len() == 1 && !name.is_empty())
            .map(|&name| name.into()),
        lacks_identity: chosen.clone().any(|pool| pool.label(WORKLOAD_IDENTITY) != "true"),
        addresses: chosen.flat_map(pools::Pool::addresses).collect(),
        lacking: problems.into_iter().filter_map(Result::err).collect(),
    })
}
