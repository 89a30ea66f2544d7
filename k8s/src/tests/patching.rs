//! `--patch`.

use serde_json::{Value, json};
use tpukernel_slice::backend::UpOptions;

use super::cluster::{Cluster, MAP, flags, options};
use super::refusals::refusal;
use crate::backend::discover;
use crate::flags::UpArgs;
use crate::patch::Patch;
use crate::plan::resume;

const PATCH: &str = "
metadata:
  labels: {team: ml}
spec:
  imagePullSecrets: [{name: registry}]
  tolerations:
    - {key: dedicated, value: ml}
  volumes:
    - name: keys
      secret: {secretName: keys, defaultMode: 0400}
    - name: shm
      emptyDir: {sizeLimit: 8Gi}
  containers:
    - name: engine
      env: [{name: WANDB_API_KEY, value: s3cret}]
      resources: {requests: {cpu: 8}}
      volumeMounts: [{name: keys, mountPath: /keys}]
";

fn patched(cluster: &Cluster, text: impl AsRef<[u8]>) -> UpArgs {
    let path = cluster.home.0.join("patch.yaml");
    std::fs::write(&path, text).unwrap();
    UpArgs { patch: Some(path), ..flags("a:1") }
}

fn cluster_with_secrets() -> Cluster {
    let cluster = Cluster::new();
    ["secrets/registry", "secrets/keys"].iter().for_each(|path| cluster.put(path, json!({})));
    cluster
}

#[tokio::test]
async fn it_adds_to_the_hosts_pod_and_lends_the_hub_only_its_pull_secrets() {
    let cluster = cluster_with_secrets();
    let taints = json!([{"key": "dedicated", "value": "ml", "effect": "NoSchedule"}]);
    cluster.put("nodes/tpu-0", json!({"spec": {"taints": taints}}));
    assert!(refusal(&cluster, flags("a:1")).await.contains("1 tainted dedicated"));
    cluster.up(&patched(&cluster, PATCH), &options()).await.unwrap();

    let template = cluster.get("statefulsets/demo-tpu")["spec"]["template"].take();
    let (pod, engine) = (&template["spec"], &template["spec"]["containers"][0]);
    let column =
        |list: &Value, field: &str| json!(Vec::from_iter(list.as_array().unwrap().iter().map(|it| &it[field])));
    assert_eq!(template["metadata"]["labels"]["team"], "ml");
    assert_eq!(column(&pod["tolerations"], "key"), json!(["google.com/tpu", "dedicated"]));
    assert_eq!(
        column(&pod["volumes"], "name"),
        json!(["config", "pod", "local", "shared", "shm", "slice-key", "keys"])
    );
    assert_eq!(pod["volumes"][4]["emptyDir"], json!({"medium": "Memory", "sizeLimit": "8Gi"}));
    assert_eq!(pod["volumes"][6]["secret"]["defaultMode"], 0o400);
    assert_eq!(engine["resources"]["requests"], json!({"cpu": "8", "memory": "256Mi", "google.com/tpu": "4"}));
    assert_eq!(
        cluster.get("statefulsets/demo-hub")["spec"]["template"]["spec"]["imagePullSecrets"],
        pod["imagePullSecrets"]
    );
    let mut objects = cluster.objects();
    objects.retain(|_, object| object.to_string().contains("s3cret"));
    assert_eq!(Vec::from_iter(objects.keys()), ["statefulsets/demo-tpu"]);
}

#[tokio::test]
async fn it_is_kept_with_the_slice_for_any_machine_and_a_refusal_does_not_quote_it() {
    let cluster = cluster_with_secrets();
    cluster.up(&patched(&cluster, PATCH), &options()).await.unwrap();
    cluster.run_pods();
    let before = cluster.get("statefulsets/demo-tpu");
    cluster.remove("statefulsets/demo-tpu");
    let found = discover(&cluster.api, &cluster.home, &cluster.target()).await.unwrap().remove(0).record.unwrap();
    cluster.create(&mut resume(&cluster.api, found.clone(), &UpOptions::default()).await.unwrap()).await.unwrap();
    assert_eq!(cluster.get("statefulsets/demo-tpu"), before);

    let message = refusal(&cluster, patched(&cluster, PATCH.replace("s3cret", "s3cret2"))).await;
    assert!(message.contains("--patch: it has another") && !message.contains("s3cret"), "{message}");
    assert!(refusal(&cluster, flags("a:1")).await.contains("--patch: it has one"));
    assert!(!cluster.get(MAP).to_string().contains("WANDB"));
    cluster.remove("secrets/tpukernel-demo");
    let error = resume(&cluster.api, found, &UpOptions::default()).await.err().unwrap();
    assert!(error.message.contains("lost its --patch"), "{error}");
}

#[tokio::test]
async fn it_is_the_same_however_it_was_saved() {
    let (cluster, id) = (Cluster::new(), Patch::parse(PATCH).unwrap().id());
    let pod = json!(Patch::parse(PATCH).unwrap());
    let windows = format!("\u{feff}{}", PATCH.replace('\n', "\r\n"));
    let forms = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("# For the hosts\n---\napiVersion: v1\nkind: Pod{PATCH}---\n").into_bytes(),
        format!("{pod:#}").replace("  ", "\t").into_bytes(),
        json!({"kind": "StatefulSet", "metadata": {"name": "x"}, "spec": {"template": pod}}).to_string().into_bytes(),
    ];
    for form in forms {
        assert_eq!(Patch::read(&patched(&cluster, form).patch.unwrap()).unwrap().id(), id);
    }
}

#[tokio::test]
async fn a_mistake_is_named_before_anything_is_made() {
    let cluster = Cluster::new();
    let engine = |fields: &str| format!("spec: {{containers: [{{name: engine, {fields}}}]}}");
    let cases = [
        ("# nothing".into(), "it is empty"),
        ("spec: {}\n---\nspec: {}".into(), "it has 2 documents"),
        ("- op: add".into(), "it is not a mapping"),
        ("spec: []".into(), "its `spec` is not a mapping"),
        ("tolerations: []".into(), "no `tolerations` at its top"),
        ("spec:\n  a: \"s3cret\n  b: 1".into(), "not valid YAML or JSON at line"),
        (format!("# {}", "x".repeat(70_000)), "larger than 64"),
        ("spec: {volumes: {name: a}}".into(), "spec.volumes must be a list"),
        ("spec: {containers: [{env: []}]}".into(), "an item of spec.containers has no `name`"),
        ("spec: {containers: [{name: jax-tpu}]}".into(), "the hosts' own container is `engine`"),
        ("spec: {containers: null}".into(), "what the container `engine` runs"),
        ("spec: {$retainKeys: [a]}".into(), "a directive other than"),
        ("spec: {hostNetwork: true}".into(), "--host-network"),
        ("spec: {volumes: [{name: shared, emptyDir: {}}]}".into(), "tpukernel's own \"shared\""),
        ("spec: {initContainers: [{$patch: replace}]}".into(), "tpukernel's own \"wait\""),
        ("metadata: {labels: {app.kubernetes.io/instance: x}}".into(), "the label app.kubernetes.io/instance"),
        (engine("image: other"), "pass --image"),
        (engine("args: [x]"), "what the container `engine` runs"),
        (engine("env: [{name: A, value: 1}]"), "env.value must be a text"),
        (engine("env: [{$patch: replace}]"), "tpukernel's own \"TPU_WORKER_ID\""),
        (engine("volumeMounts: [{name: a, mountPath: /shared}]"), "tpukernel's own \"shared\""),
        (engine("resources: {limits: {memory: 16GB}}"), "resources.limits.memory is not a quantity"),
        (engine("resources: {limits: {google.com/tpu: 1}}"), "the engine's chips"),
        (engine("envFrom: [{secretRef: {name: ../s3cret}}]"), "what can't be a name"),
        (
            engine("envFrom: [{secretRef: {name: a}}, {configMapRef: {name: b, optional: true}}]"),
            "no Secret `a`, which",
        ),
    ];
    for (text, told) in cases {
        let message = refusal(&cluster, patched(&cluster, &text)).await;
        assert!(message.contains(told) && !message.contains("s3cret"), "{told}: {message}");
    }
    let absent = UpArgs { patch: Some(cluster.home.0.join("absent")), ..flags("a:1") };
    assert!(refusal(&cluster, absent).await.contains("No such file"));
}
