//! The templates of the hub's pod and the engines' pods. Every container starts in `pod/boot.py`.

use serde_json::{Value, json};
use tpukernel_base::{Error, Result, text};
use tpukernel_deploy::notebook::COLAB_OPTIONS;
use tpukernel_deploy::runtime::content_id;
use tpukernel_slice::host;
use tpukernel_wire::noise;

use crate::buckets;
use crate::labels::{COMPONENT, FIRST_RANK, GROUP, PINNED_IMAGE, POD_INDEX, POOL_KEY};
use crate::patch::Patch;
use crate::pools::{self, ACCELERATOR, ARCHITECTURE, CHIPS, NODE_POOL, SPOT};
use crate::secrets::{self, INIT_FILE, REQUIREMENTS_FILE};
use crate::settings::{BASE_PORT, NOTEBOOK_PORT, Spec};

// Where things are mounted. `pod/volume.py` has the same.
const CONFIG: &str = "/etc/tpukernel";
const POD_FACTS: &str = "/etc/tpukernel-pod";
const SECRETS: &str = "/var/run/secrets/tpukernel";
pub const LOCAL: &str = "/tpukernel";
const SHARED: &str = "/shared";
const PRIVATE: &str = "/var/lib/tpukernel";
const SHARED_MEMORY: &str = "/dev/shm";
/// Those of the engine.
pub const MOUNT_POINTS: [&str; 7] = [CONFIG, POD_FACTS, SECRETS, LOCAL, SHARED, PRIVATE, SHARED_MEMORY];
pub const BINARY: &str = "/tpukernel/bin/tpukernel";

pub const INSTALL: &str = "install";
pub const CONTROLLER: &str = "controller";
pub const NOTEBOOK: &str = "notebook";
pub const ENGINE: &str = "engine";
/// Those that are not init containers.
pub const MAIN_CONTAINERS: [&str; 3] = [CONTROLLER, NOTEBOOK, ENGINE];

const TPU_PORT: u16 = 8471;
const METRICS_PORT: u16 = 8431;
const MEGASCALE_PORT: u16 = 8080;

/// On the pods of a JobSet, such as xpk's.
const JOB_KEY: &str = "jobset.sigs.k8s.io/job-key";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// Linux starts no program with a longer variable.
const LONGEST_VARIABLE: usize = 128 << 10;

/// Adds the fields of `more`, and appends to the lists that both have.
pub fn merge(object: &mut Value, more: Value) {
    match (object, more) {
        (Value::Object(object), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| merge(object.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(list), Value::Array(more)) => list.extend(more),
        (object, more) => *object = more,
    }
}

/// The command line of one of `boot.py`'s steps.
pub fn boot(spec: &Spec, step: &[&str]) -> Vec<String> {
    [&spec.python, "-B", &format!("{CONFIG}/boot.py")].iter().chain(step).map(|word| (*word).to_owned()).collect()
}

fn from_secret(spec: &Spec, variable: &str, key: &str) -> Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": spec.object_name(), "key": key}}})
}

/// Our variables, then the user's, which replace ours of the same name.
fn environment(spec: &Spec, ours: &[(&str, String)]) -> Vec<Value> {
    let kept = ours.iter().filter(|(name, _)| !spec.env.iter().any(|given| given == name));
    let given = spec.env.iter().map(|name| from_secret(spec, name, &secrets::variable_key(name)));
    kept.map(|(name, value)| json!({"name": name, "value": value})).chain(given).collect()
}

/// One of the Secret's values as a file. A pod waits for one that is not `optional`.
fn secret_file(spec: &Spec, key: &str, optional: bool) -> Value {
    json!({"secret": {"name": spec.object_name(), "items": [{"key": key, "path": key}], "optional": optional}})
}

fn listening(port: u16) -> Value {
    json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 600})
}

/// What a container requests beside chips.
fn requests(spec: &Spec, container: &str) -> Option<Value> {
    // The last is for Autopilot, which evicts a container that writes more than it requests, or than 1Gi.
    let (requests_nothing, cpu, memory, disk) = match container {
        "folders" => (spec.fit.hub_requests_nothing, "250m", "256Mi", "1Gi"),
        INSTALL => (spec.fit.hub_requests_nothing, "250m", "1Gi", "8Gi"),
        CONTROLLER => (spec.fit.hub_requests_nothing, "250m", "512Mi", "1Gi"),
        NOTEBOOK => (spec.fit.hub_requests_nothing, "500m", "1Gi", "8Gi"),
        // The least that it allows a pod with anti-affinity.
        ENGINE if spec.fit.autopilot => (false, "500m", "2Gi", "10Gi"),
        _ => (spec.fit.chips_only, "250m", "256Mi", "1Gi"),
    };
    if spec.fit.autopilot {
        return Some(json!({"cpu": cpu, "memory": memory, "ephemeral-storage": disk}));
    }
    (!requests_nothing).then(|| json!({"cpu": cpu, "memory": memory}))
}

/// Fails if the longest list of a slice's hosts, which `boot.py` makes for libtpu, would not fit in a variable.
pub fn check_host_list(spec: &Spec) -> Result<()> {
    let port = if spec.accelerator == "tpu7x" { format!(":{TPU_PORT}") } else { String::new() };
    let last_slice = spec.hosts() - spec.hosts_per_slice..spec.hosts();
    let list: usize = last_slice.map(|rank| spec.host_name(rank).len() + port.len() + 1).sum();
    let excess = ("TPU_PROCESS_ADDRESSES=".len() + list).saturating_sub(LONGEST_VARIABLE);
    if excess == 0 {
        return Ok(());
    }
    // Each host's name has the slice's twice.
    let longest = spec.name.len().saturating_sub(excess.div_ceil(2 * spec.hosts_per_slice as usize));
    let (hosts, limit) = (spec.hosts_per_slice, text::size(LONGEST_VARIABLE as u64));
    Err(Error::usage(format!(
        "libtpu needs the names of all {hosts} hosts in one variable, which Linux limits to {limit}"
    ))
    .hint(format!("give the slice a --name of at most {longest} characters")))
}

/// What libtpu and JAX read. GKE sets these for Jobs, but not for StatefulSets. `boot.py` makes the lists of hosts from
/// the pattern, as a list in every pod would grow with the square of their number.
fn tpu_environment(spec: &Spec, slice: u32) -> Vec<Value> {
    let mut ours = vec![
        (host::HOSTS, spec.hosts().to_string()),
        ("TPUKERNEL_HOST_PATTERN", format!("{}-{{}}.{}", spec.group(slice), spec.service(slice))),
        ("TPU_NAME", spec.group(slice)),
    ];
    if spec.num_slices > 1 {
        ours.extend([
            ("MEGASCALE_NUM_SLICES", spec.num_slices.to_string()),
            ("MEGASCALE_SLICE_ID", slice.to_string()),
            ("MEGASCALE_COORDINATOR_ADDRESS", spec.host_name(0)),
            ("MEGASCALE_PORT", MEGASCALE_PORT.to_string()),
        ]);
    }
    let index = json!({"fieldRef": {"fieldPath": format!("metadata.labels['{POD_INDEX}']")}});
    [json!({"name": "TPU_WORKER_ID", "valueFrom": index})].into_iter().chain(environment(spec, &ours)).collect()
}

/// A multi-host pool is one slice. Two sets that split a pool between them would both wait for ever.
fn one_pool_to_itself(spec: &Spec, key: &str) -> Value {
    let rule = |terms: &[Value]| json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
    let in_any_namespace = |labels: Value| json!({"topologyKey": NODE_POOL, "namespaceSelector": {}, "labelSelector": {"matchExpressions": labels}});
    let slices =
        json!([{"key": POOL_KEY, "operator": "Exists"}, {"key": POOL_KEY, "operator": "NotIn", "values": [key]}]);
    let jobs = json!([{"key": JOB_KEY, "operator": "Exists"}]);
    let mut affinity = json!({"podAntiAffinity": rule(&[slices, jobs].map(in_any_namespace))});
    if spec.node_pool.is_empty() {
        affinity["podAffinity"] =
            rule(&[json!({"topologyKey": NODE_POOL, "labelSelector": {"matchLabels": {POOL_KEY: key}}})]);
    }
    affinity
}

pub struct Templates<'a> {
    pub spec: &'a Spec,
    /// The image by its digest. Until it is known, pods get no further than their init containers.
    pub pinned_image: Option<&'a str>,
    pub namespace: &'a str,
    pub patch: Option<&'a Patch>,
}

impl Templates<'_> {
    /// A container that sees nothing of the volume.
    fn bare_container(&self, name: &str, arguments: &[&str], more: Value) -> Value {
        // Kubernetes would expand `$(NAME)`.
        let command = boot(self.spec, &[&[name], arguments].concat());
        let command: Vec<String> = command.iter().map(|word| word.replace('$', "$$")).collect();
        let mut container = json!({
            "name": name,
            "image": self.pinned_image.unwrap_or(&self.spec.image),
            "command": command,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "config", "mountPath": CONFIG, "readOnly": true},
                {"name": "pod", "mountPath": POD_FACTS, "readOnly": true},
                {"name": "local", "mountPath": LOCAL},
            ],
        });
        if let Some(requests) = requests(self.spec, name) {
            container["resources"] = json!({"requests": requests});
        }
        // A digest needs no second look at the registry. The policy can't be changed when a pod is pinned.
        if self.pinned_image.is_some() || MAIN_CONTAINERS.contains(&name) {
            container["imagePullPolicy"] = "IfNotPresent".into();
        }
        merge(&mut container, more);
        container
    }

    /// A container with the users' files, and of ours only the common ones and its own slice's.
    fn container(&self, name: &str, arguments: &[&str], more: Value) -> Value {
        let mounts = json!({"volumeMounts": [
            {"name": "shared", "mountPath": SHARED},
            // This covers the folder that holds every slice's private one.
            {"name": "shared", "mountPath": format!("{SHARED}/.tpukernel"), "subPath": ".tpukernel/common"},
            {"name": "shared", "mountPath": PRIVATE, "subPath": self.spec.private_folder()},
        ]});
        let mut container = self.bare_container(name, arguments, mounts);
        merge(&mut container, more);
        container
    }

    fn template(&self, component: &str, more: Value) -> Value {
        let spec = self.spec;
        let image =
            json!({"path": "image", "fieldRef": {"fieldPath": format!("metadata.annotations['{PINNED_IMAGE}']")}});
        let mut template = json!({
            "metadata": {"labels": spec.labels(Some(component))},
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "volumes": [
                    {"name": "config", "configMap": {"name": spec.object_name()}},
                    {"name": "pod", "downwardAPI": {"items": [image]}},
                    {"name": "local", "emptyDir": {}},
                    spec.storage.pod_volume("shared"),
                ],
            },
        });
        // On Autopilot this asks for an extended run time, which goes with neither Spot nor affinity between pods.
        if component == "hub" || !spec.fit.autopilot {
            template["metadata"]["annotations"][SAFE_TO_EVICT] = "false".into();
        }
        if let Some(class) = &spec.priority {
            template["spec"]["priorityClassName"] = class.as_str().into();
        }
        if let Some(image) = self.pinned_image {
            template["metadata"]["annotations"][PINNED_IMAGE] = image.into();
        }
        if let Some(uid) = spec.uid {
            template["spec"]["securityContext"] = json!({"runAsUser": uid});
        }
        merge(&mut template, more);
        template
    }

    fn hub_address(&self) -> String {
        format!("{}.{}.{}.svc", self.spec.hub_pod(), self.spec.object_name(), self.namespace)
    }

    pub fn hub(&self) -> Value {
        let (spec, location) = (self.spec, self.hub_address());
        let (hosts, port, engines) =
            (spec.hosts().to_string(), BASE_PORT.to_string(), format!("{},{COMPONENT}=engine", spec.selector()));
        let (key, init) = (format!("{SECRETS}/{}", secrets::KEY), format!("{SECRETS}/{INIT_FILE}"));
        let mut options = vec![
            ["--name", &spec.name],
            ["--hosts", &hosts],
            ["--ip", "0.0.0.0"],
            ["--location", &location],
            ["--base-port", &port],
            ["--key-file", &key],
            ["--init", &init],
        ];
        let mut mounts = vec![json!({"name": "key", "mountPath": SECRETS, "readOnly": true})];
        if !spec.fit.no_role {
            options.push(["--watch-pods", &engines]);
            let path = "/var/run/secrets/kubernetes.io/serviceaccount";
            mounts.push(json!({"name": "api", "mountPath": path, "readOnly": true}));
        }
        let controller = json!({"startupProbe": listening(BASE_PORT), "volumeMounts": mounts});
        let mut containers = vec![self.container(CONTROLLER, options.as_flattened(), controller)];
        if spec.notebook {
            let port = format!("--port={NOTEBOOK_PORT}");
            let mut options = vec!["--no-browser", "--allow-root", "--ip=0.0.0.0", &port, "--ServerApp.port_retries=0"];
            options.extend(COLAB_OPTIONS.iter().filter(|_| spec.colab));
            // The image's JAX must not look for chips on a node that has none.
            let mut env = environment(spec, &[("JAX_PLATFORMS", "cpu".into())]);
            env.push(from_secret(spec, "JUPYTER_TOKEN", secrets::TOKEN));
            // Not a startup probe, which would kill it while it installs JupyterLab.
            let probe = json!({"tcpSocket": {"port": NOTEBOOK_PORT}, "periodSeconds": 1});
            let notebook = json!({"env": env, "readinessProbe": probe});
            containers.push(self.container(NOTEBOOK, &options, notebook));
        }

        let without = |label: &str| json!({"matchExpressions": [{"key": label, "operator": "DoesNotExist"}]});
        // The usual token, but only for the controller: code in a notebook gets none.
        let api_token = json!({"sources": [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]});
        let key_and_init = [secret_file(spec, secrets::KEY, false), secret_file(spec, INIT_FILE, true)];
        // It runs before the private folder exists, to make it.
        let folders =
            json!({"securityContext": {"runAsUser": 0}, "volumeMounts": [{"name": "shared", "mountPath": SHARED}]});
        let install = json!({
            "env": environment(spec, &[]),
            "volumeMounts": [{"name": "requirements", "mountPath": SECRETS, "readOnly": true}],
        });
        let mut pod = json!({
            "serviceAccountName": spec.object_name(),
            "terminationGracePeriodSeconds": 10,
            "initContainers": [
                self.bare_container("folders", &[], folders),
                self.container(INSTALL, &[], install),
            ],
            "containers": containers,
            "volumes": [
                {"name": "key", "projected": {"sources": key_and_init}},
                {"name": "requirements", "projected": {"sources": [secret_file(spec, REQUIREMENTS_FILE, false)]}},
                {"name": "api", "projected": api_token},
            ],
        });
        if let Some(architecture) = &spec.architecture {
            pod["nodeSelector"] = json!({ARCHITECTURE: architecture});
        }
        // Autopilot restricts affinity to nodes, and taints those that this would avoid.
        if !spec.fit.autopilot {
            pod["affinity"] = json!({"nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [without(ACCELERATOR)]},
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": without(SPOT)}],
            }});
        }
        // It runs the hosts' image.
        if let Some(secrets) = self.engine(0)["spec"].get("imagePullSecrets") {
            pod["imagePullSecrets"] = secrets.clone();
        }
        self.template("hub", json!({"spec": pod}))
    }

    pub fn engine(&self, slice: u32) -> Value {
        let spec = self.spec;
        let chips = spec.chips_per_host.to_string();
        let ports = [TPU_PORT, METRICS_PORT].into_iter().chain((spec.num_slices > 1).then_some(MEGASCALE_PORT));
        let mut engine = json!({
            "env": tpu_environment(spec, slice),
            "ports": ports.map(|port| json!({"containerPort": port})).collect::<Vec<_>>(),
            "resources": {"requests": {CHIPS: chips}, "limits": {CHIPS: chips}},
            "volumeMounts": [
                {"name": "shm", "mountPath": SHARED_MEMORY},
                {"name": "slice-key", "mountPath": SECRETS, "readOnly": true},
            ],
        });
        // The volume's traffic is in the clear, so an engine makes its connection file of this and the Secret's key.
        let interface = format!("tcp://{}", self.hub_address());
        let connection = json!({"interface": interface, "registration": BASE_PORT, "encryption": noise::PROTOCOL});
        merge(&mut engine, json!({"volumeMounts": buckets::volume_mounts(spec)}));
        let mut selector = pools::selector(spec);
        selector.extend(spec.node_pool.get(slice as usize).map(|pool| (NODE_POOL.into(), pool.clone())));
        let mut pod = json!({
            "nodeSelector": selector,
            "tolerations": pools::tolerations(spec),
            // The pod's first process then collects the orphans that cells leave.
            "shareProcessNamespace": true,
            "initContainers": [self.bare_container("wait", &[], json!({}))],
            "containers": [self.container(ENGINE, &[&spec.host_name(0), &connection.to_string()], engine)],
            "volumes": [
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
                {"name": "slice-key", "projected": {"sources": [secret_file(spec, secrets::KEY, false)]}},
            ],
        });
        let key = content_id(format!("{}/{}", self.namespace, spec.group(slice)).as_bytes());
        if spec.hosts_per_slice > 1 && !spec.fit.no_pool_affinity {
            pod["affinity"] = one_pool_to_itself(spec, &key);
        }
        if let Some(pool) = spec.fit.preferred_pools.get(slice as usize) {
            let preference = json!({"matchExpressions": [{"key": NODE_POOL, "operator": "In", "values": [pool]}]});
            pod["affinity"]["nodeAffinity"] =
                json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]});
        }
        if let Some(account) = &spec.service_account {
            pod["serviceAccountName"] = account.as_str().into();
        }
        if spec.host_network {
            merge(&mut pod, json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}));
        }
        if spec.tune {
            let mut tune =
                self.bare_container("tune", &[], json!({"securityContext": {"privileged": true, "runAsUser": 0}}));
            tune["command"] = json!([BINARY, "pod", "tune", spec.accelerator]);
            merge(&mut pod, json!({"initContainers": [self.container("copy", &[], json!({})), tune]}));
        }
        let first_rank = (slice * spec.hosts_per_slice).to_string();
        let labels = json!({GROUP: spec.group(slice), FIRST_RANK: first_rank, POOL_KEY: key});
        let mut template = self.template("engine", json!({"metadata": {"labels": labels}, "spec": pod}));
        buckets::add_volumes(spec, &mut template);
        self.patch.inspect(|patch| patch.apply(&mut template));
        template
    }
}
