"""One slice, from a bare Python image to `down`: what a user does with it, and what happens to it meanwhile.

The tests share the slice, and each leaves it healthy. The last one stops it.
"""

import base64
import concurrent.futures
import json
import re
import socket
import sys
import time
from pathlib import Path

import ipyparallel
import pexpect
import pytest
from kubelets import CPU_JAX, IMAGE, OTHER_CLUSTER, PATIENCE, Jupyter, call, env_flags, eventually
from leaks import TOKEN, PrivateIndex, argument_lists, files_with_token
from tiny_wheel import write_wheel

ENGINES = "--selector=app.kubernetes.io/component=engine"
CREDENTIAL = f"{TOKEN}_$(HOME) 'quoted'\nsecond line"
BEGAN = time.time()


def load_image(cluster, folder, generation):
    (folder / "generation").write_text(generation)
    return cluster.load_image("moving", folder)


@pytest.fixture(scope="module")
def index(cluster, tmp_path_factory):
    if OTHER_CLUSTER:
        yield None
        return
    with PrivateIndex(cluster, tmp_path_factory.mktemp("index")) as index:
        yield index


@pytest.fixture(scope="module")
def image(cluster, tmp_path_factory):
    return IMAGE if OTHER_CLUSTER else load_image(cluster, tmp_path_factory.mktemp("image"), "first")


@pytest.fixture(scope="module")
def flags(wheels, index, tmp_path_factory):
    init = tmp_path_factory.mktemp("init") / "init.py"
    init.write_text(f"import uuid\nborn = uuid.uuid4().hex  # {TOKEN}\n")
    flags = ["--wheelhouse", wheels["all"], f"--env=HF_TOKEN={CREDENTIAL}", "--init", init, "--colab"]
    if OTHER_CLUSTER:
        return flags
    return [*flags, "--pip=jax", f"--pip={index.requirement('given')}?token={TOKEN}", *env_flags(CPU_JAX)]


@pytest.fixture(scope="module")
def started(owner, cluster, flags, image):
    # So that a host can run out of memory while this machine does not.
    limits = [] if OTHER_CLUSTER else [{"type": "Container", "default": {"memory": "1536Mi"}}]
    cluster.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": {"limits": limits}})
    # Jupyter's usual port is taken.
    with socket.create_server(("127.0.0.1", 8888)):
        done = owner.up(*flags, image=image)
    yield done
    cluster.kubectl("delete", "limitrange", "small")


@pytest.fixture
def tpu(owner, started):
    owner.wait_until_idle()
    return owner


@pytest.fixture
def jupyter(tpu):
    return Jupyter(tpu.status()["notebook_url"])


def pod_ids(cluster):
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in cluster.get("pods")}


def image_ids(cluster):
    return {each["imageID"] for pod in cluster.get("pods") for each in pod["status"]["containerStatuses"]}


def restart(tpu):
    tpu("restart")
    tpu.wait_until_idle()


def test_a_psum_crosses_the_pods_from_a_notebook_through_the_forwarded_server(tpu, started, jupyter):
    assert jupyter.token in started.stdout and ":8888" not in jupyter.base
    assert "4/4 hosts ready" in started.stderr
    assert jupyter.request("GET", "/api/kernels", token=False).status_code == 403
    assert "jupyter-config-data" in jupyter.request("GET", "/lab").text
    with jupyter.kernel("python3") as cell:
        cell("%load_ext tpukernel")
        shown = cell(
            "%%px\nimport jax, jax.numpy as jnp\njax.distributed.initialize()\n"
            "mine = jnp.full(jax.local_device_count(), jax.process_index() + 1)\n"
            "print('sum', int(jax.pmap(lambda x: jax.lax.psum(x, 'i'), 'i')(mine).addressable_shards[0].data.sum()))"
        )
    assert re.search(r"\[0-3\]\s+sum 40\n", shown), shown


@pytest.mark.testbed
def test_the_hosts_do_not_wait_for_jupyterlab(started, cluster):
    for container, installs_it in (("install", False), ("notebook", True)):
        log = cluster.kubectl("logs", "default-hub-0", "-c", container)
        assert ("jupyterlab" in re.search("tpukernel: installing .*", log)[0]) == installs_it
    assert started.stderr.index("cells can run now") < started.stderr.index("is ready")


def test_restart_gives_fresh_pythons_in_the_same_pods_and_runs_init_again(tpu, cluster):
    pods, before = pod_ids(cluster), tpu.each("born")
    restart(tpu)
    assert not set(before) & set(tpu.each("born"))
    assert pod_ids(cluster) == pods
    assert "16" in tpu.run("import jax; jax.distributed.initialize(); print(jax.device_count())").stdout
    restart(tpu)


def test_the_hub_has_the_slice_kernel_and_shares_its_files_with_the_hosts(tpu, jupyter):
    note = {"type": "file", "format": "text", "content": "WORD = 'shared'"}
    assert jupyter.request("PUT", "/api/contents/mine.py", json=note).ok
    with jupyter.kernel("tpukernel") as cell:
        assert re.search(r"\[0-3\]\s+shared\n", cell("import mine; print(mine.WORD)"))


def test_colab_may_use_the_server_and_other_sites_may_not(started, jupyter):
    colab = "https://colab.research.google.com"
    assert f"/?token={jupyter.token}" in started.text
    for origin in (colab, "https://example.com"):
        headers = jupyter.request("GET", "/api/status", headers={"Origin": origin}).headers
        assert (headers["Access-Control-Allow-Origin"], headers["Access-Control-Allow-Credentials"]) == (colab, "true")


def test_a_local_notebook_and_ipyparallels_client_work_through_the_forward(tpu):
    cells = (
        "get_ipython().run_line_magic('load_ext', 'tpukernel'); get_ipython().run_cell_magic('px', '', 'print(6 * 7)')"
    )
    assert re.search(r"\[0-3\]\s+42\n", call([sys.executable, "-m", "IPython", "-c", cells], env=tpu.env).stdout)
    file = tpu.status()["connection_file"]
    assert json.loads(Path(file).read_text())["interface"] == "tcp://127.0.0.1"
    with ipyparallel.Client(file, timeout=PATIENCE) as client:
        result = client[:].execute("import os; print(os.environ['TPU_WORKER_ID'])")
        result.get(timeout=PATIENCE)
        eventually(lambda: result.stdout == ["0\n", "1\n", "2\n", "3\n"], "each host's output")


def test_a_large_value_goes_both_ways_through_the_forward(tpu):
    code = (
        "import os, tpukernel; tpu = tpukernel.connect(); blob = os.urandom(20 << 20)\n"
        "tpu.push({'blob': blob}); assert tpu.pull('blob') == blob; tpu.run('del blob')"
    )
    call([sys.executable, "-c", code], env=tpu.env)


def test_secrets_are_only_in_the_secret_and_only_the_controller_may_read_pods(tpu, cluster, jupyter):
    assert tpu.each("os.environ['HF_TOKEN']") == [CREDENTIAL] * 4
    key = json.loads(Path(tpu.status()["connection_file"]).read_text())["key"]
    assert base64.b64decode(cluster.get("secret", "tpukernel-default")["data"]["key"]).decode() == key
    public = cluster.kubectl("get", "all,configmaps,events", "-o", "json")
    public += cluster.kubectl("logs", "default-hub-0", "--all-containers") + cluster.kubectl("logs", "default-tpu-0")
    assert not [secret for secret in (key, jupyter.token, TOKEN) if secret in public]
    assert '"privileged"' not in public
    if not OTHER_CLUSTER:
        private = [file for file in cluster.volume().glob(".tpukernel/slices/**/*") if file.is_file()]
        assert private and not [file for file in private if key.encode() in file.read_bytes()]

    token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    assert tpu.each(f"os.path.exists({token!r})") == [False] * 4
    cluster.kubectl("exec", "default-hub-0", "-c", "controller", "--", "test", "-e", token)
    cluster.kubectl("exec", "default-hub-0", "-c", "notebook", "--", "test", "!", "-e", token)
    hub = f"--as=system:serviceaccount:{cluster.get('pod', 'default-hub-0')['metadata']['namespace']}:tpukernel-default"
    answers = [
        cluster.kubectl("auth", "can-i", hub, *what.split(), ok=None)
        for what in ("watch pods", "delete pods", "get secrets")
    ]
    assert [answer.split()[0] for answer in answers] == ["yes", "no", "no"]


@pytest.mark.testbed
def test_a_token_that_the_user_typed_is_only_in_private_places(tpu, cluster, started, index):
    assert index.argument_lists and not [line for line in index.argument_lists if TOKEN in line]
    tpu.run(f"import given; print({TOKEN!r})")
    tpu.run(f"%pip install --no-index {index.requirement('typed')}", "--targets=0")
    tpu.run("import typed", "--targets=0")

    kinds = cluster.kubectl("api-resources", "--verbs=list", "-o", "name").split()
    kinds = ",".join(kind for kind in kinds if kind not in ("secrets", "componentstatuses"))
    assert TOKEN not in cluster.kubectl("get", kinds, "--all-namespaces", "--show-managed-fields", "-o", "json")
    assert TOKEN not in started.text
    assert not [line for line in argument_lists() if TOKEN in line]

    # Other slices' pods may run as root, so on the volume no mode makes a file private.
    [private] = cluster.volume().glob(".tpukernel/slices/default-*")
    on_volume = files_with_token([cluster.volume()], BEGAN)
    assert on_volume and all(path.is_relative_to(private) for path in on_volume), on_volume
    assert not files_with_token(cluster.node_files("log/pods"), BEGAN)
    in_containers = cluster.node_files("lib/containerd/*.overlayfs/snapshots/*/fs")
    in_containers += cluster.node_files("lib/kubelet/pods/*/volumes/*empty-dir/*")
    assert in_containers and not files_with_token([*in_containers, tpu.home], BEGAN, only_public=True)


@pytest.mark.testbed
def test_doctor_from_another_machine_logs_in_once_and_reports_no_secret(tpu, laptop, cluster, jupyter, tmp_path):
    config, runs = json.loads(cluster.kubectl("config", "view", "--flatten", "-o", "json")), tmp_path / "runs"
    credential = json.dumps({"kind": "ExecCredential", "status": config["users"][0]["user"]})
    plugin = {"command": "/bin/sh", "args": ["-c", f"echo >> {runs}; echo '{credential}'"]}
    secrets = [TOKEN, jupyter.token, config["users"][0]["user"]["token"]]
    secrets.append(json.loads(Path(tpu.status()["connection_file"]).read_text())["key"])
    config["users"][0]["user"] = {"exec": plugin}
    (tmp_path / "config").write_text(json.dumps(config))
    laptop.env["KUBECONFIG"] = str(tmp_path / "config")
    tpu.run(f"import os; print({TOKEN!r}, flush=True); os._exit(3)", "--targets=3", ok=False)
    try:
        said = laptop("doctor", "--report", tmp_path / "report", ok=False).stdout
    finally:
        laptop.forget()
        restart(tpu)
    assert re.findall(r"^  ok +(\w+)", said, re.M) == ["credentials", "rights", "quota", "queue", "storage", "image"]
    assert re.search("FAILED +hosts +rank 3 can't run cells", said), said
    report = (tmp_path / "report").read_text()
    assert "engine: ready" in report and "rank 3 joined" in report, report
    assert not [secret for secret in secrets if secret in report]
    # The command, and the forwarder that it started.
    assert len(runs.read_text().splitlines()) == 2


def test_the_hub_is_off_the_pool_and_the_hosts_have_one_node_each(tpu, cluster):
    nodes = {node["metadata"]["name"]: node["metadata"]["labels"] for node in cluster.get("nodes")}
    assert "cloud.google.com/gke-tpu-topology" not in nodes[cluster.get("pod", "default-hub-0")["spec"]["nodeName"]]
    assert len({pod["spec"]["nodeName"] for pod in cluster.get("pods", ENGINES)}) == 4
    assert min(tpu.each("__import__('shutil').disk_usage('/dev/shm').total")) > 64 << 20


def test_a_shell_opens_on_a_host(tpu):
    shell = pexpect.spawn("tpukernel", ["pod", "shell", str(tpu.home), "default", "2"], env=tpu.env, timeout=PATIENCE)
    shell.sendline(
        'python3 -c \'import IPython, os; print("rank", os.environ["TPUKERNEL_RANK"], os.getcwd())\'; exit 7'
    )
    shell.expect("rank 2 /shared/notebooks")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 7


def test_a_second_up_keeps_everything_and_refuses_a_change(tpu, cluster, flags, image):
    before = (tpu.each("born"), pod_ids(cluster), tpu.status()["notebook_url"])
    tpu.up(*flags, image=image)
    refusal = tpu.up(*flags, "--tune", "--env=HF_TOKEN=other", image=image, ok=False).stderr
    assert "--tune: it has off, you asked for on" in refusal and "--env: HF_TOKEN has another value" in refusal
    assert (tpu.each("born"), pod_ids(cluster), tpu.status()["notebook_url"]) == before


@pytest.mark.testbed
def test_preflight_passes_at_8896_and_leaves_nothing_behind(tpu):
    found = {check: rest for check, *rest in tpu.preflight("--require-mtu", "8896")}
    assert found.pop("mtu") == ["ok", "0-3", "8896"]
    assert found.pop("path_mtu") == ["ok", "0-3", "8896, on 12 paths"]
    assert found.pop("chips")[:2] == ["warning", "0-3"]
    assert found.pop("relay")[:2] == ["ok", "1-3"]
    assert list(found) == ["dns", "volume", "python", "jax"]
    assert [rest[:2] for rest in found.values()] == [["ok", "0-3"]] * 4
    left = "[name for name in os.listdir() if 'preflight' in name]"
    left += " + [line for line in os.popen('ps') if 'respond' in line]"
    eventually(lambda: tpu.each(left) == [[]] * 4, "the probes' files and processes to go", 60)


@pytest.mark.testbed
def test_preflight_names_the_host_whose_link_drops_large_packets(tpu, cluster):
    node = cluster.get("pod", "default-tpu-2")["spec"]["nodeName"]
    drop = ["FORWARD", "-d", "10.244.0.0/16", "-p", "udp", "-m", "length", "--length", "1501:65535", "-j", "DROP"]
    cluster.on_machine(node, "iptables", "-I", *drop)
    try:
        done = tpu("preflight", ok=False)
    finally:
        cluster.on_machine(node, "iptables", "-D", *drop)
    assert re.search(r"path MTU +\[2\] +FAILED +black hole: packets over 1500 bytes", done.stdout), done.stdout
    assert "path MTU on rank 2" in done.stderr


@pytest.mark.testbed
@pytest.mark.parametrize("cut", [["REJECT", "--reject-with", "tcp-reset"], ["DROP"]], ids=["reset", "silence"])
def test_the_forward_recovers_after_its_connection_is_cut(tpu, cluster, jupyter, cut):
    born, rule = tpu.each("born"), ["OUTPUT", "-p", "tcp", "--dport", "6443", "-j", *cut]
    held = socket.create_connection(("127.0.0.1", int(jupyter.base.rsplit(":", 1)[1])), timeout=PATIENCE)
    held.sendall(b"GET /api HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert b"200 OK" in held.recv(4096)
    cluster.on_machine("laptop", "iptables", "-I", *rule)
    try:
        # An idle client learns of the cut, so that it can connect again.
        while held.recv(4096):
            pass
    finally:
        cluster.on_machine("laptop", "iptables", "-D", *rule)
        held.close()
    eventually(jupyter.answers, "Jupyter to answer at the same address")
    assert tpu.each("born") == born


def test_a_new_hub_pod_keeps_the_key_the_token_and_the_variables(tpu, cluster, jupyter):
    born, before = tpu.each("born"), pod_ids(cluster)
    cluster.delete_pods("default-hub-0")
    eventually(jupyter.answers, "the new hub's Jupyter to take the old token")
    tpu.wait_until_idle()
    assert tpu.each("born") == born
    assert pod_ids(cluster)["default-hub-0"] != before["default-hub-0"]


def test_a_deleted_pod_gets_sigterm_and_returns_under_its_rank(tpu, cluster):
    born = tpu.each("born")
    save = "lambda *_: (open('checkpoint', 'w').write(born), os._exit(0))"
    tpu.run(f"import os, signal; signal.signal(signal.SIGTERM, {save})", "--targets", "2")
    cluster.delete_pods("default-tpu-2")
    tpu.wait_until_idle()
    told = tpu.run("pass").stderr
    assert "rank 2" in told and "its pod was deleted" in told, told
    assert tpu.each("globals().get('born')") == [*born[:2], None, born[3]]
    assert tpu.each("os.environ['TPU_WORKER_ID']") == ["0", "1", "2", "3"]
    eventually(lambda: tpu.each("os.path.exists('checkpoint')") == [True] * 4, "the checkpoint to show")
    assert tpu.each("open('checkpoint').read()") == [born[2]] * 4
    restart(tpu)


def test_when_all_pods_are_replaced_they_keep_the_image_init_runs_and_the_user_is_told_why(tpu, cluster, tmp_path):
    born, pods, [image_id] = tpu.each("born"), cluster.get("pods", ENGINES), image_ids(cluster)
    assert "@sha256:" in image_id
    if not OTHER_CLUSTER:
        load_image(cluster, tmp_path, "second")
    tpu.run("import os; mine = [os.environ['TPUKERNEL_RANK']]")
    assert "/shared/.tpukernel/" in tpu("save", "mine").stdout
    for meta in (pod["metadata"] for pod in pods):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": meta["name"]}}
        address = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}/eviction"
        cluster.kubectl("create", "--raw", address, "-f", "-", stdin=json.dumps(eviction))
    eventually(lambda: not {pod["metadata"]["uid"] for pod in pods} & set(pod_ids(cluster).values()), "the pods to go")
    tpu.wait_until_idle()
    told = tpu.run("born").stderr
    assert "ranks 0-3" in told and "evicted" in told, told
    assert not set(born) & set(tpu.each("born"))
    assert image_ids(cluster) == {image_id}
    tpu("restore")
    assert tpu.each("mine") == [[str(rank)] for rank in range(4)]


TRAINING = """\
import time, jax, numpy as np, model, tiny
jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
jax.distributed.initialize()
split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), 'x'), jax.sharding.PartitionSpec('x'))
step = jax.jit(lambda weights: weights + (weights * 0 + model.RATE).mean(), donate_argnums=0)
def train(weights, steps):
    for done in steps:
        weights = step(weights)
        time.sleep(0.1)
    return weights
train(jax.make_array_from_callback((64,), split, lambda index: np.zeros(64, 'f4')[index]), range(10**6))
"""
GOING_ON = """\
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith('cache_hits')))
weights = train(_stopped.weights, range(2))
assert any(hits) and weights.addressable_data(0)[0] == 2 * (_stopped.done + 3) and tiny.VALUE == 5
"""


@pytest.mark.testbed
def test_training_and_its_code_come_back_after_all_pods_were_deleted_and_after_being_idle(
    tpu, laptop, cluster, tmp_path
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/model.py").write_text("RATE = 2")
    tpu("sync", tmp_path / "code")
    wheel = write_wheel(cluster.volume() / "notebooks", "tiny")
    tpu.run(f"%pip install --no-index /shared/notebooks/{wheel.name}")
    tpu("up", "--autosave", "3s")

    def has_saved_the_loop():
        saves = cluster.volume().glob(".tpukernel/common/*/saves/default/*/save.json")
        return any("_stopped.done" in save.read_text() for save in saves)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        training = pool.submit(tpu.run, TRAINING, ok=False)
        eventually(lambda: training.done() or has_saved_the_loop(), "an autosave in the loop")
        assert not training.done(), training.result().stderr
        cluster.delete_pods(ENGINES, grace=3)
    eventually(lambda: "Restored" in tpu("status", ok=None).stdout, "the variables to come back")
    told = tpu.run(GOING_ON).stderr
    assert "its pod was deleted" in told and "was cut short" in told and "`_stopped`" in told, told

    assert "still billed" in tpu("up", "--idle-timeout", "5s", "--autosave", "off").stderr
    eventually(lambda: tpu.status()["parked"], "the slice to be parked")
    eventually(lambda: not cluster.get("pods", ENGINES), "the hosts' pods to go")
    assert "gave its hosts back" in tpu.run("pass", ok=False).stderr
    assert Jupyter(tpu.status()["notebook_url"]).answers()
    assert "is parked after being idle" in laptop.up("--no-notebook", "--yes", ok=False).stderr
    assert "Restored" in tpu("up", "--idle-timeout", "off").stderr
    tpu.run("assert weights.addressable_data(0)[0] == 2 * (_stopped.done + 3)")
    restart(tpu)


@pytest.mark.testbed
def test_out_of_memory_is_told_whether_it_takes_the_worker_or_the_container(tpu, cluster):
    fill = "hoard = [bytearray(b'x') * (64 << 20) for _ in range(32)]"
    said = tpu.run(fill, "--targets=1", ok=False).stderr
    assert "rank 1" in said and "out of memory" in said, said
    tpu("restart")

    # With cgroup v2, as on GKE, the kernel kills the whole container. Here a helper does, once the kernel has struck.
    together = (
        "import os, subprocess, sys\n"
        f"subprocess.run([sys.executable, '-c', {json.dumps(fill)}])\n"
        "os.kill(int(os.environ['ENGINE']), 9)"
    )
    tpu.run(f"import os; os.environ['ENGINE'] = '{tpu.status()['hosts'][2]['engine_pid']}'", "--targets=2")
    said = tpu.run(together, "--targets=2", ok=False).stderr
    assert "rank 2" in said and "out of memory: Kubernetes reports its container as OOMKilled" in said, said
    eventually(
        lambda: cluster.get("pod", "default-tpu-2")["status"]["containerStatuses"][0]["restartCount"], "a restart"
    )
    tpu.wait_until_idle()
    told = tpu.run("pass").stderr
    assert "rank 2" in told and "out of memory" in told and "OOMKilled" in told, told
    before, after = tpu("logs", "--engine=2").stdout.split("(the container `engine` restarted)")
    assert before.strip() and after.strip()
    restart(tpu)


@pytest.mark.testbed
def test_jax_finds_its_cluster_from_each_pods_environment(tpu):
    assert tpu.as_jax_sees_it() == [["default-tpu-0.tpukernel-default:8482", 4, rank] for rank in range(4)]


def test_another_machine_lists_reads_and_stops_it_and_only_the_volume_stays(tpu, laptop, cluster):
    tpu.run("print('written down')")
    assert re.search(r"default +kubernetes +v\S+ +4", laptop("list").stdout)
    assert json.loads(laptop("list", "--json").stdout)[0]["owner"] == f"me@{socket.gethostname()}"
    assert "written down" in laptop("logs").stdout
    assert Jupyter(laptop("connect").stdout.strip().splitlines()[0]).answers()
    pods, born = pod_ids(cluster), tpu.each("born")
    laptop("up")
    assert (pod_ids(cluster), laptop.each("born")) == (pods, born)
    secret = cluster.get("secret", "tpukernel-default")["data"]
    assert base64.b64decode(secret["env.HF_TOKEN"]).decode() == CREDENTIAL
    said = laptop("down", "--yes").stderr
    assert "still costs money" in said and "gcloud container node-pools delete" in said
    eventually(
        lambda: cluster.objects() == {"persistentvolumeclaim/tpukernel-standard-rwx"}, "only the claim to be left"
    )
    assert "was removed from the cluster" in tpu("status", ok=False).stderr
    assert "was removed from the cluster" in tpu("up", ok=False).stderr
    if not OTHER_CLUSTER:
        volume = cluster.volume()
        assert (volume / "notebooks/mine.py").exists()
        assert not list(volume.glob(".tpukernel/slices/*/*"))
