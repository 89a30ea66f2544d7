//! What a slice on Kubernetes is made of, and the names of its parts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tpukernel_base::{Error, Rank, Result};
use tpukernel_deploy::runtime::content_id;
use tpukernel_slice::backend::UpOptions;

use crate::buckets::{self, Mount};
use crate::fit::Fit;
use crate::flags::{DEFAULT_IMAGE, UpArgs};
use crate::labels::{COMPONENT, INSTANCE, MANAGED_BY, OURS};
use crate::patch::Patch;
use crate::storage::Storage;
use crate::target::Target;

/// The backend's name in a record.
pub const BACKEND: &str = "kubernetes";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Format 1 had `--pip` and `--init` in the ConfigMap, and its pods mounted the whole volume.
pub const FORMAT: u32 = 2;
pub const SPEC_FILE: &str = "slice.json";

pub const BASE_PORT: u16 = 7100;
pub const NOTEBOOK_PORT: u16 = 8888;

/// kube-dns, which GKE has up to 1.35, knows no more of a Service's pods.
pub const MOST_NAMES: u32 = 1000;

/// A record's settings.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub target: Target,
    pub spec: Spec,
    pub launch: Launch,
}

/// What only the machine that runs `up` knows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    /// These four may hold credentials, so in the cluster only the Secret has them.
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub pip: Vec<String>,
    /// Without one, a slice keeps the one that it has.
    #[serde(default)]
    pub init: Option<String>,
    #[serde(default)]
    pub patch: Option<Patch>,
    pub runtime: Option<PathBuf>,
    pub wheelhouse: Option<PathBuf>,
    pub timeout: Option<Duration>,
    /// The addresses of the chosen nodes, as ranges.
    pub nodes: Vec<String>,
}

/// The slice as its ConfigMap describes it, to other machines and to its own pods. A field that a flag sets has that
/// flag's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub format: u32,
    pub version: String,
    pub name: String,
    /// Tells this slice's files on the volume from those of any other with its name.
    pub id: String,
    /// New whenever all pods are replaced, so that they don't take up what the earlier ones left.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub attempt: String,
    pub slice: String,
    pub accelerator: String,
    pub topology: String,
    pub chips_per_host: u32,
    pub hosts_per_slice: u32,
    pub num_slices: u32,
    /// One for each slice, or none if the scheduler is to pick them.
    pub node_pool: Vec<String>,
    pub node_selector: BTreeMap<String, String>,
    pub spot: bool,
    pub reservation: Option<String>,
    pub queue: Option<String>,
    pub image: String,
    pub python: String,
    /// The content address of the binary, unless the image has its own.
    pub runtime: Option<String>,
    /// The binary's processor, as Kubernetes spells it.
    pub architecture: Option<String>,
    /// The content address of the wheels.
    pub wheelhouse: Option<String>,
    /// Only in format 1.
    pub pip: Vec<String>,
    /// The names alone.
    pub env: Vec<String>,
    pub notebook: bool,
    pub colab: bool,
    pub service_account: Option<String>,
    pub uid: Option<u32>,
    pub host_network: bool,
    pub node_range: Vec<String>,
    pub tune: bool,
    pub storage: Storage,
    // Format 1 lacks the rest, and its fingerprint must not change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flex_start: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount: Vec<Mount>,
    /// Its content address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
    #[serde(default, skip_serializing_if = "Fit::is_plain")]
    pub fit: Fit,
}

/// The name of the slice's Service, Secret and other single objects.
pub fn object_name(slice: &str) -> String {
    format!("tpukernel-{slice}")
}

impl Spec {
    /// The slice that the flags describe, without what depends on this machine's files or on the cluster.
    pub fn from_flags(name: &str, flags: &UpArgs, options: &UpOptions) -> Result<Self> {
        let shape = options.shape.as_ref().ok_or_else(|| Error::usage("`up` needs the slice's shape"))?;
        let shape = flags.topology.as_ref().map_or(Ok(shape.clone()), |topology| shape.with_topology(topology))?;
        let (accelerator, topology) = shape.gke_accelerator().zip(shape.topology()).ok_or_else(|| {
            Error::usage(format!("GKE does not offer {}", shape.name()))
                .hint("use TPU VMs: `tpukernel up --tpu-vm NAME`")
        })?;
        let num_slices = flags.num_slices.unwrap_or(1);
        if ![0, num_slices as usize].contains(&flags.node_pool.len()) {
            return Err(Error::usage(format!("give --node-pool once for each slice, so {num_slices} in all")));
        }
        let pools = &flags.node_pool;
        if let Some(twice) =
            pools.iter().enumerate().find(|(at, pool)| shape.hosts() > 1 && pools[..*at].contains(pool))
        {
            return Err(Error::usage(format!("the node pool `{}` can hold only one slice", twice.1))
                .hint("give each slice a --node-pool of its own"));
        }
        buckets::check_paths(&flags.mount)?;
        let variables: BTreeSet<&String> = options.env.iter().map(|(name, _)| name).collect();
        Ok(Self {
            format: FORMAT,
            version: VERSION.into(),
            name: name.into(),
            id: "new".into(),
            attempt: String::new(),
            slice: shape.name(),
            accelerator: accelerator.into(),
            topology,
            chips_per_host: shape.chips_per_host,
            hosts_per_slice: shape.hosts(),
            num_slices,
            node_pool: flags.node_pool.clone(),
            node_selector: flags.node_selector.iter().cloned().collect(),
            spot: flags.spot,
            reservation: flags.reservation.clone(),
            queue: flags.queue.clone(),
            image: flags.image.clone().unwrap_or(DEFAULT_IMAGE.into()),
            python: options.python.clone().unwrap_or("python3".into()),
            runtime: None,
            architecture: None,
            wheelhouse: None,
            pip: Vec::new(),
            env: variables.into_iter().cloned().collect(),
            notebook: options.notebook,
            colab: options.colab,
            service_account: flags.service_account.clone(),
            uid: flags.uid,
            host_network: flags.host_network,
            node_range: flags.node_range.clone(),
            tune: flags.tune,
            storage: Storage::from_flags(flags).unwrap_or_else(|| Storage::usual(flags)),
            priority: flags.priority.clone(),
            flex_start: flags.flex_start,
            mount: flags.mount.clone(),
            patch: None,
            fit: Fit { chips_only: flags.queue.is_some(), ..Fit::default() },
        })
    }

    pub fn hosts(&self) -> u32 {
        self.hosts_per_slice * self.num_slices
    }

    /// Changes when any field does.
    pub fn fingerprint(&self) -> String {
        content_id(json!(self).to_string().as_bytes())
    }

    pub fn object_name(&self) -> String {
        object_name(&self.name)
    }

    /// Picks all of the slice's objects.
    pub fn selector(&self) -> String {
        format!("{OURS},{INSTANCE}={}", self.name)
    }

    pub fn labels(&self, component: Option<&str>) -> BTreeMap<&'static str, String> {
        let labels = [(MANAGED_BY, Some("tpukernel")), (INSTANCE, Some(self.name.as_str())), (COMPONENT, component)];
        labels.into_iter().filter_map(|(key, value)| Some((key, value?.into()))).collect()
    }

    /// On the volume: where its cell log and its other private files are.
    pub fn private_folder(&self) -> String {
        let user = if self.format == 1 { "uid-N/" } else { "" };
        format!(".tpukernel/{user}slices/{}-{}", self.name, self.id)
    }

    pub fn hub(&self) -> String {
        format!("{}-hub", self.name)
    }

    pub fn hub_pod(&self) -> String {
        format!("{}-0", self.hub())
    }

    /// The StatefulSet of one slice of a multislice job.
    pub fn group(&self, slice: u32) -> String {
        if self.num_slices == 1 { format!("{}-tpu", self.name) } else { format!("{}-tpu{slice}", self.name) }
    }

    pub fn groups(&self) -> Vec<String> {
        (0..self.num_slices).map(|slice| self.group(slice)).collect()
    }

    pub fn engine_pod(&self, rank: Rank) -> String {
        format!("{}-{}", self.group(rank / self.hosts_per_slice), rank % self.hosts_per_slice)
    }

    /// Each StatefulSet has a Service of its own, which keeps each within `MOST_NAMES` if anything can.
    pub fn has_service_per_set(&self) -> bool {
        self.format > 1 && (self.num_slices > 1 || self.hosts() >= MOST_NAMES)
    }

    /// The Service under which one slice's hosts have their names.
    pub fn service(&self, slice: u32) -> String {
        if self.has_service_per_set() { self.group(slice) } else { self.object_name() }
    }

    pub fn host_name(&self, rank: Rank) -> String {
        format!("{}.{}", self.engine_pod(rank), self.service(rank / self.hosts_per_slice))
    }

    /// The flags that would have to change to turn `running` into this.
    pub fn differences(&self, running: &Self) -> Vec<String> {
        let [new, old] = [self, running].map(|spec| json!(spec));
        let follows_from_others =
            ["format", "id", "attempt", "accelerator", "chips_per_host", "hosts_per_slice", "architecture", "fit"];
        let only_old = old.as_object().into_iter().flatten().filter(|(key, _)| new.get(key).is_none());
        let fields = new.as_object().into_iter().flatten().chain(only_old).map(|(key, _)| (key, &new[key]));
        let changed = fields.filter(|(key, value)| old[key] != **value && !follows_from_others.contains(&&key[..]));
        let show = |value: &Value| match value {
            Value::Null => "none".into(),
            Value::Bool(on) => if *on { "on" } else { "off" }.into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let describe = |(key, value): (&String, &Value)| match key.as_str() {
            "version" => format!("tpukernel {} started it, and this is {}", running.version, self.version),
            "storage" => format!("the volume: it has {}, you asked for {}", running.storage, self.storage),
            "notebook" => format!("--no-notebook: it has {}", show(&(!running.notebook).into())),
            "patch" => format!(
                "--patch: it has {}",
                if old[key].is_null() {
                    "none"
                } else if value.is_null() {
                    "one"
                } else {
                    "another"
                }
            ),
            "flex_start" => format!("--flex-start: it has {}", show(&running.flex_start.into())),
            "wheelhouse" => "--wheelhouse: it has other wheels".into(),
            "runtime" if self.runtime.is_some() && running.runtime.is_some() => {
                "it has another build of tpukernel".into()
            }
            "runtime" => format!("--preinstalled: it has {}", show(&running.runtime.is_none().into())),
            _ => format!("--{}: it has {}, you asked for {}", key.replace('_', "-"), show(&old[key]), show(value)),
        };
        changed.map(describe).collect()
    }
}

#[cfg(test)]
pub fn example(shape: &str, flags: &UpArgs) -> Spec {
    let options = UpOptions { shape: Some(shape.parse().unwrap()), notebook: true, ..Default::default() };
    Spec::from_flags("demo", flags, &options).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_run_on_across_slices() {
        let spec = example("v5e-16", &UpArgs { num_slices: Some(2), ..Default::default() });
        assert_eq!(spec.host_name(5), "demo-tpu1-1.demo-tpu1");
    }

    #[test]
    fn differences_are_told_as_flags() {
        let running = example("v5e-16", &UpArgs { image: Some("a:1".into()), ..Default::default() });
        let asked = example("v5e-16", &UpArgs { image: Some("a:2".into()), host_network: true, ..Default::default() });
        assert_eq!(
            asked.differences(&running),
            ["--image: it has a:1, you asked for a:2", "--host-network: it has off, you asked for on"]
        );
    }
}
