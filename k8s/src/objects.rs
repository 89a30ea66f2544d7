//! The objects that make up a slice, apart from its pods' templates.

use serde_json::{Map, Value, json};
use tpukernel_base::{Context, Result};
use tpukernel_deploy::packages::HOST_PROGRAMS;

use crate::api::{
    CONFIG_MAP, Kind, Manifest, NETWORK_POLICY, ROLE, ROLE_BINDING, SECRET, SERVICE, SERVICE_ACCOUNT, STATEFUL_SET,
};
use crate::labels::{GROUP, OWNER, PINNED_IMAGE, PROTOCOL};
use crate::pods::{self, Templates};
use crate::queue;
use crate::secrets::Secrets;
use crate::settings::{BASE_PORT, NOTEBOOK_PORT, SPEC_FILE, Spec};

/// The kinds of which a slice has one under its `object_name`. The ConfigMap is how a slice is found, so it comes first and goes last.
pub const SINGLE_KINDS: [Kind; 7] = [CONFIG_MAP, SECRET, SERVICE_ACCOUNT, ROLE, ROLE_BINDING, SERVICE, NETWORK_POLICY];

/// Those that many users may not touch. They serve only to say why a host ended, and for `--idle-timeout`.
pub const OPTIONAL_KINDS: [Kind; 2] = [ROLE, ROLE_BINDING];

const SCRIPTS: [(&str, &str); 2] =
    [("boot.py", include_str!("../pod/boot.py")), ("volume.py", include_str!("../pod/volume.py"))];

/// A group of pods in another namespace.
struct Monitor {
    namespace: &'static str,
    label: &'static str,
    value: &'static str,
}

/// What reads metrics from the hosts on GKE: the TPU device plugin, and the collectors of Managed Service for
/// Prometheus, whose namespace differs between Standard and Autopilot clusters.
const MONITORS: [Monitor; 3] = [
    Monitor { namespace: "kube-system", label: "k8s-app", value: "tpu-device-plugin" },
    Monitor { namespace: "gmp-system", label: "app.kubernetes.io/name", value: "collector" },
    Monitor { namespace: "gke-gmp-system", label: "app.kubernetes.io/name", value: "collector" },
];

/// No slice's name has a dot, so this is never another slice's.
fn hosts_policy_name(spec: &Spec) -> String {
    format!("{}.hosts", spec.object_name())
}

fn parking_role_name(spec: &Spec) -> String {
    format!("{}.idle", spec.object_name())
}

/// All of a slice's objects but its StatefulSets and its volume.
pub fn single_objects(spec: &Spec) -> Vec<(Kind, String)> {
    let usual = SINGLE_KINDS.into_iter().map(|kind| (kind, spec.object_name()));
    let services = slices_with_a_service(spec).map(|slice| (SERVICE, spec.service(slice)));
    let parking = OPTIONAL_KINDS.into_iter().filter(|_| !spec.fit.no_role).map(|kind| (kind, parking_role_name(spec)));
    usual.chain([(NETWORK_POLICY, hosts_policy_name(spec))]).chain(services).chain(parking).collect()
}

fn slices_with_a_service(spec: &Spec) -> std::ops::Range<u32> {
    0..if spec.has_service_per_set() { spec.num_slices } else { 0 }
}

pub struct Objects<'a> {
    pub spec: &'a Spec,
    pub namespace: &'a str,
    /// The addresses of the engines' nodes, as ranges.
    pub nodes: &'a [String],
    pub owner: Option<&'a str>,
    pub pinned_image: Option<&'a str>,
    pub secrets: &'a Secrets,
}

impl<'a> Objects<'a> {
    /// Without what only a real start finds out.
    pub fn without_state(spec: &'a Spec, namespace: &'a str, secrets: &'a Secrets) -> Self {
        Self { spec, namespace, nodes: &[], owner: None, pinned_image: None, secrets }
    }

    /// Every object, in the order in which to apply them.
    pub fn all(&self) -> Vec<Manifest> {
        let (spec, name) = (self.spec, self.spec.object_name());
        let read_pods = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}]);
        let hosts = |slice| {
            let mut selector = spec.labels(Some("engine"));
            selector.insert(GROUP, spec.group(slice));
            json!(selector)
        };

        let mut objects = vec![
            self.config_map(),
            self.object(SECRET, &name, json!({"data": self.secrets.data()})),
            self.object(SERVICE_ACCOUNT, &name, json!({"automountServiceAccountToken": false})),
        ];
        if !spec.fit.no_role {
            objects.extend(self.controllers_role(&name, &read_pods));
        }
        objects.push(self.service(&name, json!(spec.labels(spec.has_service_per_set().then_some("hub")))));
        objects.extend(slices_with_a_service(spec).map(|slice| self.service(&spec.service(slice), hosts(slice))));
        objects.extend([self.hub_policy(), self.hosts_policy()]);
        objects.extend(spec.storage.objects(self.namespace));
        let patch = self.secrets.patch.as_ref();
        let templates = Templates { spec, pinned_image: self.pinned_image, namespace: self.namespace, patch };
        objects.push(self.stateful_set(&spec.hub(), &name, 1, json!(spec.labels(Some("hub"))), templates.hub()));
        for slice in 0..spec.num_slices {
            let (name, service) = (spec.group(slice), spec.service(slice));
            let mut set =
                self.stateful_set(&name, &service, spec.hosts_per_slice, hosts(slice), templates.engine(slice));
            queue::enqueue(spec, &mut set.body);
            objects.push(set);
        }
        objects
    }

    /// Those to apply now. Hosts join a queue only once their image is pinned: Kueue lets a StatefulSet's pods through
    /// unadmitted when its template changes, and admitted ones would hold chips while the hub waits for its volume.
    pub fn due(&self) -> Vec<Manifest> {
        let (mut objects, hub) = (self.all(), self.spec.hub());
        if self.spec.queue.is_some() && self.pinned_image.is_none() {
            objects.retain(|each| each.kind != STATEFUL_SET || each.name == hub);
        }
        objects
    }

    /// What lets the controller scale the slice's own hosts.
    pub fn for_parking(&self) -> [Manifest; 2] {
        let (resources, names) = (["statefulsets/scale"], self.spec.groups());
        let rules =
            json!([{"apiGroups": ["apps"], "resources": resources, "resourceNames": names, "verbs": ["patch"]}]);
        self.controllers_role(&parking_role_name(self.spec), &rules)
    }

    fn controllers_role(&self, name: &str, rules: &Value) -> [Manifest; 2] {
        let binding = json!({
            "roleRef": {"apiGroup": ROLE.group(), "kind": ROLE.name, "name": name},
            "subjects": [{"kind": SERVICE_ACCOUNT.name, "name": self.spec.object_name(), "namespace": self.namespace}],
        });
        [self.object(ROLE, name, json!({"rules": rules})), self.object(ROLE_BINDING, name, binding)]
    }

    fn object(&self, kind: Kind, name: &str, more: Value) -> Manifest {
        let metadata = json!({"name": name, "namespace": self.namespace, "labels": self.spec.labels(None)});
        let mut body = json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata});
        pods::merge(&mut body, more);
        Manifest { kind, name: name.into(), body }
    }

    fn config_map(&self) -> Manifest {
        let mut files: Map<String, Value> =
            SCRIPTS.iter().chain(&HOST_PROGRAMS).map(|(name, text)| ((*name).into(), (*text).into())).collect();
        files.insert(SPEC_FILE.into(), format!("{:#}\n", json!(self.spec)).into());
        let protocol = tpukernel_protocol::VERSION.to_string();
        let annotations = [(PROTOCOL, Some(protocol.as_str())), (OWNER, self.owner), (PINNED_IMAGE, self.pinned_image)];
        let annotations: Map<String, Value> =
            annotations.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect();
        let more = json!({"metadata": {"annotations": annotations}, "data": files});
        self.object(CONFIG_MAP, &self.spec.object_name(), more)
    }

    fn service(&self, name: &str, selector: Value) -> Manifest {
        // Hosts must find each other by name before they are ready.
        let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": selector});
        self.object(SERVICE, name, json!({"spec": spec}))
    }

    fn stateful_set(&self, name: &str, service: &str, replicas: u32, selector: Value, template: Value) -> Manifest {
        let spec = json!({
            "serviceName": service,
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            // A pod holds a user's variables, so no edit replaces it by itself.
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": selector},
            "template": template,
        });
        self.object(STATEFUL_SET, name, json!({"spec": spec}))
    }

    /// The slice's own pods, as a policy's sources.
    fn own_pods(&self) -> Vec<Value> {
        let spec = self.spec;
        let mut sources = vec![json!({"podSelector": {"matchLabels": spec.labels(None)}})];
        if spec.host_network && !spec.fit.open_controller {
            let ranges = if spec.node_range.is_empty() { self.nodes } else { &spec.node_range };
            sources.extend(ranges.iter().map(|range| json!({"ipBlock": {"cidr": range}})));
        }
        sources
    }

    fn policy(&self, name: &str, component: &str, ingress: Value) -> Manifest {
        let pods = json!({"matchLabels": self.spec.labels(Some(component))});
        let spec = json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress});
        self.object(NETWORK_POLICY, name, json!({"spec": spec}))
    }

    fn hub_policy(&self) -> Manifest {
        // The controller's other ports are on its loopback.
        let (controller, notebook) = (json!({"port": BASE_PORT}), json!({"port": NOTEBOOK_PORT}));
        let mut ingress = vec![json!({"from": self.own_pods(), "ports": [controller, notebook]})];
        if self.spec.fit.open_controller {
            ingress.push(json!({"ports": [controller]}));
        }
        self.policy(&self.spec.object_name(), "hub", ingress.into())
    }

    /// It names no ports: libtpu picks its own, and so do the engines for pushes, and a program that serves metrics.
    fn hosts_policy(&self) -> Manifest {
        let monitors = MONITORS.map(|Monitor { namespace, label, value }| {
            json!({
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                "podSelector": {"matchLabels": {label: value}},
            })
        });
        self.policy(&hosts_policy_name(self.spec), "engine", json!([{"from": self.own_pods()}, {"from": monitors}]))
    }

    pub fn yaml(&self) -> Result<String> {
        let document = |Manifest { kind, name, body }: Manifest| {
            let remark = match kind {
                SECRET => "# `up` fills this with a new key, a new token, and what --env, --pip and --init give.\n",
                NETWORK_POLICY if self.spec.host_network && self.spec.node_range.is_empty() => {
                    "# `up` adds the address of each of the slice's nodes, or on Dataplane V2 opens the controller's ports.\n"
                }
                STATEFUL_SET => "# Its pods wait until `up` has given them the image's digest.\n",
                _ => "",
            };
            let yaml = serde_saphyr::to_string(&body).context(format_args!("can't print `{name}`"))?;
            Ok(format!("---\n{remark}{yaml}"))
        };
        let caveat =
            "# `up` fits these to the cluster: its queue, priority and node pools, Autopilot, and your rights.\n";
        [Ok(caveat.into())].into_iter().chain(self.all().into_iter().map(document)).collect()
    }
}
