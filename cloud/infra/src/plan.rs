//! What a plan would do, in the user's terms.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tpukernel_base::{Context, Result, text};

/// The module's address in the folder's configuration.
pub const ADDRESS: &str = "module.tpukernel";
pub const CLUSTER: &str = "google_container_cluster.main";
pub const CPU_POOL: &str = "google_container_node_pool.cpu";
pub const SUBNET: &str = "google_compute_subnetwork.main";
pub const FILESTORE: &str = "google_filestore_instance.share";
pub const TPU_POOL: &str = "google_container_node_pool.tpu";
pub const DATA_DISK: &str = "google_compute_disk.data";
pub const FILLER: &str = "google_compute_instance.fill";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It is the TPUs, or of no use without them.
    Tpu,
    /// It holds the user's data.
    Data,
    /// It costs nothing, and stored data needs it.
    Base,
    Other,
}

/// The role and the everyday name of the resource at `type.name`.
pub fn classify(address: &str) -> (Role, &str) {
    let kind = address.rsplit('.').nth(1).unwrap_or(address);
    match (kind, address) {
        (_, TPU_POOL) => (Role::Tpu, "TPU pool"),
        (_, "google_storage_bucket_iam_member.pods") => (Role::Other, "pods' bucket role"),
        (_, "google_project_iam_member.pods") => (Role::Other, "pods' project role"),
        (_, FILLER) => (Role::Other, "VM that fills the disk"),
        ("google_compute_resource_policy", _) => (Role::Tpu, "TPU placement"),
        ("google_filestore_instance", _) => (Role::Data, "Filestore"),
        ("google_compute_disk", _) => (Role::Data, "data disk"),
        ("google_storage_bucket", _) => (Role::Data, "bucket"),
        ("google_compute_network", _) => (Role::Base, "network"),
        ("google_compute_subnetwork", _) => (Role::Base, "subnet"),
        ("google_project_service", _) => (Role::Base, "API"),
        ("google_container_cluster", _) => (Role::Other, "GKE cluster"),
        (_, CPU_POOL) => (Role::Other, "CPU pool"),
        ("google_compute_firewall", _) => (Role::Other, "firewall rule"),
        ("google_compute_router", _) => (Role::Other, "router"),
        ("google_compute_router_nat", _) => (Role::Other, "NAT"),
        ("google_service_account", _) => (Role::Other, "service account"),
        ("google_project_iam_member", _) => (Role::Other, "project role"),
        ("google_storage_bucket_iam_member", _) => (Role::Other, "bucket role"),
        _ => (Role::Other, address),
    }
}

/// A resource's name, with the figures that decide its cost.
pub fn describe(address: &str, values: &Value) -> String {
    let get = |pointer: &str| match values.pointer(pointer) {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Number(number)) => number.to_string(),
        _ => String::new(),
    };
    let names = ["/service", "/role", "/account_id", "/name"].map(get);
    let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or_default();
    let detail = match (classify(address).1, get("/provisioned_throughput").as_str()) {
        ("TPU pool", _) if values["node_config"][0]["flex_start"] == true => {
            let most = values["autoscaling"][0]["max_node_count"].as_u64().unwrap_or(0);
            format!("up to {}, flex-start", text::count(most as usize, "host"))
        }
        ("TPU pool", _) => {
            let most = values["autoscaling"][0]["max_node_count"].as_u64().or(values["node_count"].as_u64());
            let hosts = text::count(most.unwrap_or(0) as usize, "host");
            match get("/node_config/0/reservation_affinity/0/values/0").as_str() {
                "" if values["node_config"][0]["spot"] == true => format!("{hosts}, spot"),
                "" => format!("{hosts}, on demand"),
                reservation => format!("{hosts}, from {reservation}"),
            }
        }
        ("CPU pool", _) => get("/node_config/0/machine_type"),
        ("Filestore", _) => format!("{} GiB, {}", get("/file_shares/0/capacity_gb"), get("/tier")),
        ("data disk", "" | "0") => format!("{} GiB, {}", get("/size"), get("/type")),
        ("data disk", speed) => format!("{} GiB, {}, {speed} MiB/s", get("/size"), get("/type")),
        _ => return name,
    };
    format!("{name} ({detail})")
}

/// `type.name` for the module's resources; the whole address for any that the user added.
fn resource_at(address: &str) -> &str {
    let own = address.strip_prefix(ADDRESS).and_then(|rest| rest.strip_prefix('.'));
    own.and_then(|own| own.split('[').next()).unwrap_or(address)
}

/// The line to show, if any, for an event of `apply -json`.
pub fn progress(kind: &str, hook: &Value) -> Option<String> {
    let seconds = hook["elapsed_seconds"].as_u64().unwrap_or(0);
    let stem = hook["action"].as_str()?.trim_end_matches('e');
    let verb = match kind {
        "apply_complete" => format!("{stem}ed"),
        // These come every ten seconds.
        "apply_progress" if seconds < 20 || seconds % 60 < 10 => format!("still {stem}ing"),
        _ => return None,
    };
    let what = classify(resource_at(hook["resource"]["addr"].as_str()?)).1;
    let key = hook["resource"]["resource_key"].as_str().map_or(String::new(), |key| format!(" {key}"));
    Some(format!("  {verb} {what}{key} ({})", text::duration(Duration::from_secs(seconds))))
}

#[derive(Deserialize)]
pub struct Change {
    address: String,
    #[serde(default)]
    action_reason: String,
    change: Detail,
}

#[derive(Deserialize)]
struct Detail {
    actions: Vec<String>,
    #[serde(default)]
    before: Value,
    #[serde(default)]
    after: Value,
    #[serde(default)]
    replace_paths: Vec<Vec<Value>>,
}

impl Change {
    pub fn resource(&self) -> &str {
        resource_at(&self.address)
    }

    pub fn does(&self, action: &str) -> bool {
        self.change.actions.iter().any(|done| done == action)
    }

    fn row(&self) -> Vec<String> {
        let Detail { before, after, replace_paths, actions } = &self.change;
        let verb = if self.does("create") && self.does("delete") { "replace".into() } else { actions.join(" ") };
        let sides = [before, after].into_iter().filter(|side| !side.is_null());
        let mut names: Vec<_> = sides.map(|side| describe(self.resource(), side)).collect();
        names.dedup();
        let mut what = names.join(" -> ");
        if self.action_reason == "replace_because_tainted" {
            what += ", whose creation failed";
        } else if names.len() == 1 && !before.is_null() && !after.is_null() {
            let forcing = replace_paths.iter().filter_map(|path| path.iter().rev().find_map(Value::as_str));
            let differing = after.as_object().into_iter().flatten().filter(|(key, value)| before[key] != **value);
            let causes: Vec<&str> =
                if self.does("delete") { forcing.collect() } else { differing.map(|(key, _)| key.as_str()).collect() };
            if !causes.is_empty() {
                what += &format!(", for its {}", causes.join(", "));
            }
        }
        vec![format!("  {verb}"), classify(self.resource()).1.into(), what]
    }
}

pub struct Plan {
    pub changes: Vec<Change>,
    found: Value,
}

impl Plan {
    /// From the output of `show -json`.
    pub fn new(mut shown: Value) -> Result<Self> {
        let changes: Option<Vec<Change>> =
            Deserialize::deserialize(&shown["resource_changes"]).context("can't understand OpenTofu's plan")?;
        let mut changes = changes.unwrap_or_default();
        changes.retain(|change| !change.does("no-op") && !change.does("read"));
        // What costs or holds most comes last, next to the question.
        let order = [Role::Base, Role::Other, Role::Data, Role::Tpu];
        changes.sort_by_key(|change| order.iter().position(|role| *role == classify(change.resource()).0));
        let found = shown.pointer_mut("/prior_state/values/root_module/child_modules").map(Value::take);
        Ok(Self { changes, found: found.unwrap_or_default() })
    }

    /// One of the module's resources, as Google described it while the plan was made.
    pub fn found(&self, resource: &str) -> Option<&Value> {
        let modules = self.found.as_array().into_iter().flatten();
        let mut resources = modules.flat_map(|module| module["resources"].as_array().into_iter().flatten());
        resources
            .find(|found| found["address"].as_str().map(resource_at) == Some(resource))
            .map(|found| &found["values"])
    }

    pub fn does(&self, action: &str, resource: &str) -> bool {
        self.changes.iter().any(|change| change.does(action) && change.resource() == resource)
    }

    /// Whether it deletes, or restarts, nodes that a slice runs on.
    pub fn disrupts_cluster(&self) -> bool {
        let changes_nodes = |pool| self.does("delete", pool) || self.does("update", pool);
        self.does("delete", CLUSTER) || changes_nodes(TPU_POOL) || changes_nodes(CPU_POOL)
    }

    /// Whether pods that act as their node's service account would get an identity of their own.
    pub fn changes_identity(&self) -> bool {
        let has_own = |pool: &Value| pool["node_config"][0]["workload_metadata_config"][0]["mode"] == "GKE_METADATA";
        self.found(CPU_POOL).is_some_and(|pool| !has_own(pool)) && self.does("update", CPU_POOL)
    }

    /// Whether it takes away something that running TPU VMs use: their way in or out, their rights or their files.
    pub fn disrupts_vms(&self) -> bool {
        self.changes.iter().any(|change| change.does("delete") && change.resource() != FILLER)
    }

    /// The rule that forbids the plan's change of Filestore's size, if one does.
    pub fn impossible_resize(&self) -> Option<&'static str> {
        let resize = self.changes.iter().find(|change| change.resource() == FILESTORE && change.does("update"))?;
        let Detail { before, after, .. } = &resize.change;
        let gib = |side: &Value| side["file_shares"][0]["capacity_gb"].as_u64();
        let (old, new) = (gib(before)?, gib(after)?);
        if after["tier"].as_str()?.starts_with("BASIC") {
            (new < old).then_some("A basic Filestore can't shrink")
        } else {
            ((old < 10_240) != (new < 10_240)).then_some("A zonal or regional Filestore can't be resized across 10 TiB")
        }
    }

    /// The stores that the plan deletes or replaces.
    pub fn lost_data(&self) -> Vec<String> {
        let deleted = self.changes.iter().filter(|change| change.does("delete"));
        let named = deleted.map(|change| (classify(change.resource()), change.change.before["name"].as_str()));
        let stores = named.filter(|((role, _), _)| *role == Role::Data);
        stores.map(|((_, kind), name)| format!("the {kind} {}", name.unwrap_or_default())).collect()
    }

    pub fn summary(&self) -> String {
        if self.changes.is_empty() {
            return "Nothing to change.\n".into();
        }
        let rows: Vec<_> = self.changes.iter().map(Change::row).collect();
        format!("{}:\n{}", text::count(rows.len(), "change"), text::table(&rows))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn filestore_is_resized_only_as_its_tier_allows() {
        for (tier, old, new, is_possible) in [
            ("BASIC_HDD", 1024, 20_480, true),
            ("BASIC_HDD", 2048, 1024, false),
            ("ZONAL", 2048, 1024, true),
            ("ZONAL", 9984, 10_240, false),
            ("REGIONAL", 10_240, 1024, false),
        ] {
            let side = |gib| json!({"tier": tier, "file_shares": [{"capacity_gb": gib}]});
            let change = json!({"actions": ["update"], "before": side(old), "after": side(new)});
            let shown =
                json!({"resource_changes": [{"address": format!("{ADDRESS}.{FILESTORE}[0]"), "change": change}]});
            assert_eq!(Plan::new(shown).unwrap().impossible_resize().is_none(), is_possible, "{tier} {old} {new}");
        }
    }
}
