//! How tightly a slice is tied to the pools that were found for it, and whether it may start without any.

use tpukernel_base::Error;

use crate::checks::Placement;
use crate::flags::UpArgs;
use crate::pools::{self, PLACEMENT_POLICY};
use crate::settings::{MOST_NAMES, Spec};

/// It waits for its nodes for as long as it takes.
pub fn is_patient(spec: &Spec, flags: &UpArgs) -> bool {
    flags.wait || spec.flex_start || spec.queue.is_some()
}

/// `spec` comes pinned to the free pools, if there are any. Returns the addresses of its nodes, if they are known.
pub fn settle(
    spec: &mut Spec,
    flags: &UpArgs,
    found: Placement,
    problems: &mut Vec<Error>,
    notes: &mut Vec<String>,
) -> Vec<String> {
    let needs_addresses = spec.host_network && spec.node_range.is_empty() && !spec.fit.open_controller;
    if flags.node_pool.is_empty() {
        let is_passing = spec.node_pool.iter().any(|pool| pools::is_auto_provisioned(pool));
        if spec.queue.is_some() || spec.fit.autopilot {
            // The pool that is free now may not be when Kueue admits the slice, and Autopilot allows no choice.
            spec.node_pool.clear();
        } else if is_passing || (is_patient(spec, flags) && !needs_addresses) {
            // Pods that are pinned to a pool that has been deleted wait for ever.
            spec.fit.preferred_pools = std::mem::take(&mut spec.node_pool);
        }
    }
    let adds_nodes = spec.fit.autopilot || (found.is_auto_provisioned && flags.node_pool.is_empty());
    if found.scales_to_zero && !found.has_shape && !is_patient(spec, flags) {
        notes.push("no TPU nodes of this shape are there, so the slice waits for its pool to scale up".into());
    } else if !is_patient(spec, flags) && !adds_nodes {
        problems.extend(found.lacking);
    } else if found.is_auto_provisioned && !spec.fit.autopilot && !found.lacking.is_empty() {
        notes.push("no nodes are free for the slice, so it waits for auto-provisioning to add them".into());
    }

    let needs_policy = spec.accelerator == "tpu7x" && spec.hosts_per_slice > 1 && spec.node_pool.is_empty();
    if needs_policy && !spec.node_selector.contains_key(PLACEMENT_POLICY) {
        if found.is_auto_provisioned {
            spec.fit.placement_policy = found.placement_policy;
        }
        if let Some(name) = &spec.fit.placement_policy {
            notes.push(format!("the hosts select the workload policy `{name}`, which their shape's nodes have"));
        } else if !found.has_shape {
            notes.push(format!(
                "warning: GKE makes a new tpu7x pool only for pods that name a workload policy of its topology; unless \
                 the pool exists, pass --node-selector {PLACEMENT_POLICY}=NAME (xpk's is {}-{}-placement-policy)",
                spec.slice, spec.topology
            ));
        }
    }
    if found.lacks_identity && !spec.mount.is_empty() && !spec.host_network {
        notes.push("warning: --mount needs Workload Identity, and the hosts' node pool seems to lack it".into());
    }
    if spec.hosts_per_slice > MOST_NAMES {
        notes.push(format!(
            "warning: kube-dns resolves only {MOST_NAMES} hosts of a slice; it needs CoreDNS or Cloud DNS"
        ));
    }
    if needs_addresses && (found.addresses.is_empty() || spec.node_pool.is_empty()) && problems.is_empty() {
        let message = "--host-network admits the slice's nodes to the hub by address, and they are not known yet";
        problems.push(Error::usage(message).hint("pass their subnet with --node-range CIDR"));
    }
    found.addresses
}
