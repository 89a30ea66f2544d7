//! What `up` makes of the cluster that it finds. `tests/cluster` has the same under real RBAC and admission.

use serde_json::{Value, json};
use tpukernel_slice::backend::UpOptions;

use super::cluster::{Cluster, flags, options};
use super::refusals::refusal;
use crate::flags::UpArgs;
use crate::pools::{ACCELERATOR, NODE_POOL, PLACEMENT_POLICY, TOPOLOGY};
use crate::settings::Settings;

const FLEX_START: &str = "cloud.google.com/gke-flex-start";

fn pod(cluster: &Cluster, set: &str) -> Value {
    cluster.get(&format!("statefulsets/{set}"))["spec"]["template"]["spec"].take()
}

fn change_nodes(cluster: &Cluster, change: Value) {
    (0..4).for_each(|number| cluster.put(&format!("nodes/tpu-{number}"), change.clone()));
}

fn shape(name: &str) -> UpOptions {
    UpOptions { shape: Some(name.parse().unwrap()), ..options() }
}

/// One that refuses any object in which `refused` is written.
fn autopilot(refused: &'static str) -> Cluster {
    let cluster = Cluster::new();
    cluster.intercept(move |path, body| match body["kind"].as_str() {
        Some("StatefulSet") if body.to_string().contains(refused) => {
            Some((400, json!({"code": 400, "message": "Warden"})))
        }
        _ if path.ends_with("/statefulsets") && body.is_object() => {
            Some((200, json!({"metadata": {"annotations": {"autopilot.gke.io/resource-adjustment": "{}"}}})))
        }
        _ => None,
    });
    cluster
}

#[tokio::test]
async fn a_plain_cluster_gets_a_pinned_slice_and_no_remark() {
    let cluster = Cluster::new();
    let record = cluster.up(&flags("a:1"), &options()).await.unwrap();
    assert_eq!(pod(&cluster, "demo-tpu")["nodeSelector"][NODE_POOL], "pool");
    assert_eq!(cluster.spec()["fit"], Value::Null);
    assert!(record.settings::<Settings>().unwrap().launch.timeout.is_some());
    assert_eq!(cluster.shown().lines().count(), 1, "only the new claim");
}

#[tokio::test]
async fn autopilot_needs_no_nodes_and_gets_disk_but_no_pin_and_no_extended_run_time() {
    for has_nodes in [true, false] {
        let cluster = autopilot("nodeAffinity");
        ["cpu", "tpu-0"].iter().filter(|_| !has_nodes).for_each(|node| cluster.remove(&format!("nodes/{node}")));
        cluster.up(&flags("a:1"), &options()).await.unwrap();
        assert!(cluster.shown().contains("this is Autopilot"));
        let hosts = pod(&cluster, "demo-tpu");
        assert!(hosts["nodeSelector"][NODE_POOL].is_null() && hosts["affinity"]["podAffinity"].is_object());
        assert_eq!(hosts["containers"][0]["resources"]["requests"]["ephemeral-storage"], "10Gi");
        assert!(!cluster.get("statefulsets/demo-tpu").to_string().contains("safe-to-evict"));
    }
    let given = UpArgs { tune: true, node_pool: vec!["pool".into()], ..flags("a:1") };
    assert!(refusal(&autopilot("privileged"), given).await.contains("Autopilot does not allow --node-pool or --tune"));
}

#[tokio::test]
async fn affinity_by_pool_is_given_up_only_where_that_is_what_autopilot_refuses() {
    let cluster = autopilot("topologyKey");
    cluster.up(&flags("a:1"), &options()).await.unwrap();
    assert!(
        cluster.shown().contains("refuses affinity by node pool") && pod(&cluster, "demo-tpu")["affinity"].is_null()
    );
    assert!(refusal(&autopilot("shareProcessNamespace"), flags("a:1")).await.contains("Warden"));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_may_be_deleted_is_only_preferred_and_the_same_up_again_keeps_the_slice() {
    for (pool, wait) in [("nap-ct5lp-hightpu-4t-1", false), ("pool", true)] {
        let (cluster, flags) = (Cluster::new(), UpArgs { wait, ..flags("a:1") });
        change_nodes(&cluster, json!({"metadata": {"labels": {NODE_POOL: pool}}}));
        cluster.up(&flags, &options()).await.unwrap();
        let (hosts, before) = (pod(&cluster, "demo-tpu"), cluster.spec());
        assert!(hosts["nodeSelector"][NODE_POOL].is_null() && hosts["affinity"]["podAffinity"].is_object());
        let preferred = &hosts["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        assert_eq!(preferred[0]["preference"]["matchExpressions"][0]["values"], json!([pool]));
        cluster.remove("nodes/tpu-0");
        cluster.up(&flags, &options()).await.unwrap();
        assert_eq!(cluster.spec(), before);
    }
}

#[tokio::test]
async fn tpu7x_keeps_the_workload_policy_of_a_provisioned_pool_and_says_when_it_knows_none() {
    let cluster = Cluster::new();
    cluster.plan(&UpArgs { wait: true, ..flags("a:1") }, &shape("tpu7x-32")).await.unwrap();
    assert!(cluster.shown().contains("placement-policy-name=NAME (xpk's is tpu7x-32-2x2x4-placement-policy)"));
    let labels = json!({NODE_POOL: "nap-1", ACCELERATOR: "tpu7x", TOPOLOGY: "2x2x4", PLACEMENT_POLICY: "mine"});
    change_nodes(&cluster, json!({"metadata": {"labels": labels}}));
    cluster.up(&flags("a:1"), &shape("tpu7x-32")).await.unwrap();
    assert_eq!(pod(&cluster, "demo-tpu")["nodeSelector"][PLACEMENT_POLICY], "mine");
}

#[tokio::test]
async fn flex_start_selects_and_tolerates_its_nodes_and_waits_for_ever() {
    let cluster = Cluster::new();
    let taints = json!([{"key": FLEX_START, "value": "true", "effect": "NoSchedule"}]);
    change_nodes(&cluster, json!({"metadata": {"labels": {FLEX_START: "true"}}, "spec": {"taints": taints}}));
    assert!(refusal(&cluster, flags("a:1")).await.contains("4 for --flex-start only"));
    let record = cluster.up(&UpArgs { flex_start: true, ..flags("a:1") }, &options()).await.unwrap();
    assert_eq!(record.settings::<Settings>().unwrap().launch.timeout, None);
    let hosts = pod(&cluster, "demo-tpu");
    assert_eq!(
        (&hosts["nodeSelector"][FLEX_START], &hosts["tolerations"][1]["key"]),
        (&json!("true"), &json!(FLEX_START))
    );
    assert_eq!(cluster.spec()["fit"]["preferred_pools"], json!(["pool"]));
    cluster.run_pods();
    assert!(refusal(&cluster, flags("a:1")).await.contains("--flex-start: it has on"));
}

#[tokio::test(start_paused = true)]
async fn a_user_who_may_make_no_role_gets_a_slice_without_one_and_can_stop_it() {
    let cluster = Cluster::new();
    cluster.intercept(|_, body| {
        let is_rbac = body["spec"]["resourceAttributes"]["group"] == "rbac.authorization.k8s.io";
        is_rbac.then(|| (200, json!({"spec": {}, "status": {"allowed": false}})))
    });
    ["roles", "rolebindings"].iter().for_each(|kind| cluster.fail(&format!("{kind}/tpukernel-demo"), 403));
    let record = cluster.up(&flags("a:1"), &options()).await.unwrap();
    assert!(cluster.shown().contains("you may make no Role"));
    assert!(!pod(&cluster, "demo-hub")["containers"].to_string().contains("watch-pods"));
    assert!(!cluster.down(&record, false).await.unwrap().contains("Role"));
    assert!(!cluster.objects().keys().any(|path| path.contains("demo")));
}

#[tokio::test(start_paused = true)]
async fn such_a_user_also_joins_and_stops_a_slice_that_has_a_role() {
    let cluster = Cluster::new();
    cluster.up(&flags("a:1"), &options()).await.unwrap();
    cluster.run_pods();
    ["roles", "rolebindings"].iter().for_each(|kind| cluster.fail(&format!("{kind}/tpukernel-demo"), 403));
    let record = cluster.up(&flags("a:1"), &options()).await.unwrap();
    assert!(cluster.down(&record, false).await.unwrap().contains("Role"));
    assert!(cluster.get("configmaps/tpukernel-demo").is_null());
}

#[tokio::test]
async fn on_dataplane_v2_hosts_on_their_nodes_network_reach_the_controller_but_not_jupyter() {
    let cluster = Cluster::new();
    let given = || UpArgs { host_network: true, flex_start: true, ..flags("a:1") };
    assert!(refusal(&cluster, given()).await.contains("--node-range"));
    cluster.intercept(|path, _| {
        (path == "/apis").then(|| (200, json!({"groups": [{"name": "cilium.io", "versions": []}]})))
    });
    cluster.up(&given(), &options()).await.unwrap();
    assert!(cluster.shown().contains("the controller's port is open to the cluster"));
    let ingress = cluster.get("networkpolicies/tpukernel-demo")["spec"]["ingress"].take();
    assert_eq!(ingress[0]["from"].as_array().unwrap().len(), 1);
    assert_eq!(ingress[1], json!({"ports": [{"port": 7100}]}));
}

#[tokio::test]
async fn the_priority_is_that_of_xpks_jobs_where_the_cluster_has_it_even_unseen() {
    let priority = async |cluster: &Cluster, given: Option<&str>| {
        let record = cluster.plan(&UpArgs { priority: given.map(String::from), ..flags("a:1") }, &options()).await?;
        record.settings().map(|Settings { spec, .. }| spec.priority)
    };
    let seen = Cluster::new();
    assert_eq!(priority(&seen, None).await, Ok(None));
    seen.put("priorityclasses/medium", json!({"value": 500}));
    seen.put("priorityclasses/low", json!({"value": 250}));
    assert_eq!(priority(&seen, Some("hihg")).await.unwrap_err().hint.unwrap(), "it has: low, medium");

    let unseen = Cluster::new();
    unseen.intercept(|path, body| {
        let is_unknown = body["spec"]["priorityClassName"].as_str().is_some_and(|name| name == "hihg");
        (path.contains("priorityclasses") || is_unknown).then(|| (403, json!({"code": 403})))
    });
    for cluster in [seen, unseen] {
        assert_eq!(priority(&cluster, Some("low")).await, Ok(Some("low".into())));
        assert!(priority(&cluster, Some("hihg")).await.unwrap_err().message.contains("no PriorityClass `hihg`"));
        cluster.up(&flags("a:1"), &options()).await.unwrap();
        assert_eq!(["demo-hub", "demo-tpu"].map(|set| pod(&cluster, set)["priorityClassName"].take()), ["medium"; 2]);
    }
}

#[tokio::test]
async fn a_bucket_needs_its_driver_and_is_mounted_on_the_hosts_by_a_sidecar_that_requests_nothing() {
    let cluster = Cluster::new();
    let given =
        |mounts: &[&str]| UpArgs { mount: mounts.iter().map(|it| it.parse().unwrap()).collect(), ..flags("a:1") };
    assert!(refusal(&cluster, given(&["gs://one:/a"])).await.contains("--update-addons=GcsFuseCsiDriver=ENABLED"));
    cluster.put(&format!("csidrivers/{}", crate::buckets::DRIVER), json!({}));
    assert!(refusal(&cluster, given(&["gs://one:/a", "gs://two:/a/"])).await.contains("names /a twice"));
    cluster.up(&given(&["gs://one:/a", "gs://two/runs:/b"]), &options()).await.unwrap();
    assert!(cluster.shown().contains("--mount needs Workload Identity"));
    let hosts = pod(&cluster, "demo-tpu");
    let last = |list: &Value| list.as_array().unwrap().last().unwrap().clone();
    assert_eq!(last(&hosts["containers"][0]["volumeMounts"]), json!({"name": "bucket-1", "mountPath": "/b"}));
    let attributes =
        json!({"bucketName": "two", "mountOptions": "implicit-dirs,file-mode=666,dir-mode=777,only-dir=runs"});
    let csi = json!({"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": attributes});
    assert_eq!(last(&hosts["volumes"]), json!({"name": "bucket-1", "csi": csi}));
    let annotations = cluster.get("statefulsets/demo-tpu")["spec"]["template"]["metadata"]["annotations"].take();
    assert_eq!([&annotations["gke-gcsfuse/volumes"], &annotations["gke-gcsfuse/cpu-limit"]], ["true", "0"]);
    cluster.run_pods();
    assert!(refusal(&cluster, flags("a:1")).await.contains("--mount: it has [\"gs://one:/a\""));
}
