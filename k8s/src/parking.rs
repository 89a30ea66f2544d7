//! `--idle-timeout`: the controller scales the hosts' StatefulSets to zero, and `up` applies them again.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tpukernel_base::{Context, Error, ErrorKind, Result};
use tpukernel_protocol::Release;
use tpukernel_slice::Progress;

use crate::api::{Api, STATEFUL_SET, explain, unless_denied};
use crate::checks;
use crate::fields::MetaFields;
use crate::labels::SCALES_TO_ZERO;
use crate::objects::Objects;
use crate::pools::is_auto_provisioned;
use crate::secrets::Secrets;
use crate::settings::Spec;

pub async fn check(api: &Api, spec: &Spec, progress: &dyn Progress) -> Result<()> {
    // Nobody can grant a right that they lack.
    let may_scale = api.may("patch", STATEFUL_SET, "statefulsets/scale").await?;
    if spec.fit.no_role || !may_scale || !checks::may_make_role(api).await? {
        let message = format!(
            "--idle-timeout needs the right to make a Role and a RoleBinding in `{}`, and to patch statefulsets/scale",
            api.namespace
        );
        return Err(Error::of(ErrorKind::Denied, message)
            .hint("ask for the `admin` role in that namespace before the slice starts, or leave the flag out"));
    }
    let pools = || spec.node_pool.iter().chain(&spec.fit.preferred_pools);
    if spec.fit.autopilot || spec.flex_start || pools().any(|pool| is_auto_provisioned(pool)) {
        return Ok(());
    }
    let nodes: Vec<Node> = unless_denied(api.list(SCALES_TO_ZERO).await)?.unwrap_or_default();
    if spec.reservation.is_some() {
        progress.note("warning: --idle-timeout frees the chips for others, but a reservation is billed all the same");
    } else if !nodes.iter().any(|node| node.metadata.label(SCALES_TO_ZERO) == "true") {
        progress.note(
            "warning: --idle-timeout frees the chips for others, but their nodes are still billed unless their pool \
             autoscales to zero",
        );
    }
    Ok(())
}

pub async fn allow(api: &Api, spec: &Spec) -> Result<Release> {
    for manifest in Objects::without_state(spec, &api.namespace, &Secrets::default()).for_parking() {
        api.apply(&manifest).await?;
    }
    Ok(Release::StatefulSets(spec.groups()))
}

pub async fn is_parked(api: &Api, spec: &Spec) -> Result<bool> {
    let sets: Vec<StatefulSet> = api.list(&spec.selector()).await?;
    Ok(sets.iter().any(|set| set.spec.as_ref().is_some_and(|set| set.replicas == Some(0))))
}

/// In the hub.
pub async fn scale_down(sets: &[String]) -> Result<()> {
    let config = kube::Config::incluster().context("can't find the cluster")?;
    let api = kube::Api::<StatefulSet>::default_namespaced(config.try_into().context("can't reach the cluster")?);
    for set in sets {
        let scaled =
            api.patch_scale(set, &PatchParams::default(), &Patch::Merge(json!({"spec": {"replicas": 0}}))).await;
        scaled.map_err(|cause| explain(&format!("scale `{set}` to zero"), &cause))?;
    }
    Ok(())
}
