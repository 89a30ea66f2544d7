"""The cluster under test, and a laptop that uses it."""

import contextlib
import ctypes
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import requests
import websocket

TESTBED = Path(__file__).with_name("testbed.sh")
OTHER_CLUSTER = os.environ.get("TEST_KUBECONFIG")
IMAGE = os.environ.get("TEST_IMAGE", "localhost/python:test")
SHAPE = os.environ.get("TEST_SLICE", "v5litepod-16")
PATIENCE = int(os.environ.get("TEST_PATIENCE", 900 if OTHER_CLUSTER else 480))

# The test bed has no chips, and nothing in it may look for Google's metadata server.
NO_METADATA = {"GCE_METADATA_IP": "127.0.0.1:9", "GCE_METADATA_HOST": "127.0.0.1:9", "TPU_SKIP_MDS_QUERY": "1"}
CPU_JAX = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", **NO_METADATA}


def env_flags(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]


def eventually(condition, what, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)
    return result


def call(command, *, env=None, ok=True, stdin=None):
    """Runs a command. `ok` is whether it must succeed or must fail; None takes either."""
    command = [str(word) for word in command]
    done = subprocess.run(
        command, env=env, input=stdin or "", capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    done.text = done.stdout + done.stderr
    assert ok in (None, done.returncode == 0), f"{shlex.join(command)} gave {done.returncode}:\n{done.text}"
    return done


def wheelhouse(*more):
    """A folder with what hosts need, and `more`, for the image's Python. It is kept for the next run."""
    python = os.environ.get("TEST_PYTHON_VERSION", "3.12")
    machine = "x86_64" if OTHER_CLUSTER else platform.machine()
    folder = TESTBED.parents[2] / "target/cluster-wheels" / "_".join([python.replace(".", ""), machine, *more])
    if not folder.exists():
        partial = folder.with_suffix(".part")
        target = ["--python-version", python, "--only-binary", ":all:", "--dest", partial]
        target += [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_27", "_2_28")]
        call([sys.executable, "-m", "pip", "download", *target, "ipython", "cloudpickle", *more])
        partial.rename(folder)
    return folder


def make_wheel(folder, name):
    """A package with one empty module."""
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@contextlib.contextmanager
def network_namespace(path):
    """Moves this thread, and so all that it opens or starts, into a network namespace."""

    def enter(file):
        assert ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) == 0, os.strerror(ctypes.get_errno())

    with open("/proc/thread-self/ns/net") as before, open(path) as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(before)


class Cluster:
    def __init__(self, variables):
        self.variables = variables
        self.env = {**os.environ, **NO_METADATA, **variables}

    def kubectl(self, *arguments, **options):
        return call(["kubectl", *arguments], env=self.env, **options).stdout

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "-o", "json"))
        return found.get("items", found)

    def delete_pods(self, *which, grace=-1):
        """kubectl's own wait never ends if a pod of the same name comes just before it begins to watch."""
        found = json.loads(self.kubectl("get", "pods", *which, "-o", "json"))
        doomed = {pod["metadata"]["uid"] for pod in found.get("items", [found])}
        self.kubectl("delete", "pods", *which, f"--grace-period={grace}", "--wait=false")
        eventually(lambda: doomed.isdisjoint(pod["metadata"]["uid"] for pod in self.get("pods")), "the pods to go")

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def objects(self):
        """What the namespace holds, apart from what Kubernetes puts in every one."""
        kinds = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,networkpolicies,pvc,controllerrevisions"
        given = {"service/kubernetes", "configmap/kube-root-ca.crt", "serviceaccount/default"}
        return set(self.kubectl("get", kinds, "-o", "name").split()) - given

    def volume(self, claim="tpukernel-standard-rwx"):
        """The folder on this machine that holds a claim's files."""
        volume = self.get("pv", self.get("pvc", claim)["spec"]["volumeName"])
        return Path(self.variables["TESTBED_VOLUMES"], Path(volume["spec"]["hostPath"]["path"]).name)

    def make_claim(self, name, storage_class="standard-rwx", **more):
        size = {"requests": {"storage": "1Gi"}}
        spec = {"accessModes": ["ReadWriteMany"], "storageClassName": storage_class, "resources": size, **more}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})

    def node_files(self, pattern):
        """What matches in each node's folder on this machine. Its `lib` and `log` are the node's under /var."""
        return list(Path(self.variables["TESTBED_VOLUMES"]).parent.glob(f"?pu-*/{pattern}"))

    def on_machine(self, machine, *arguments):
        """Runs a command in the network namespace of `cp`, `laptop` or a node."""
        return call(["nsenter", f"--net={self.variables['TESTBED_NETNS']}-{machine}", *arguments])

    def load_image(self, name, folder, user=""):
        return call([TESTBED, "image", name, folder, user]).stdout.strip()

    @contextlib.contextmanager
    def pools(self, accelerator="tpu-v5-lite-podslice", topology="2x4", **nodes):
        """Makes the four TPU nodes into pools of two hosts, each with the nodes of these numbers."""

        def label(numbers, pool, topology, accelerator):
            labels = [f"cloud.google.com/gke-nodepool={pool}", f"cloud.google.com/gke-tpu-topology={topology}"]
            labels.append(f"cloud.google.com/gke-tpu-accelerator={accelerator}")
            self.kubectl("label", "nodes", *(f"tpu-{number}" for number in numbers), "--overwrite", *labels)

        for pool, numbers in nodes.items():
            label(numbers, pool, topology, accelerator)
        try:
            yield
        finally:
            label(range(4), "tpu-pool", "4x4", "tpu-v5-lite-podslice")


@contextlib.contextmanager
def running_testbed(**settings):
    """Gives a new cluster, with this process on the laptop's network."""
    call([TESTBED, "down"])
    try:
        call([TESTBED, "up"], env={**os.environ, **settings})
        script = f'eval "$({shlex.quote(str(TESTBED))} env)" && env -0'
        variables = dict(entry.split("=", 1) for entry in call(["bash", "-c", script]).stdout.split("\0") if entry)
        kept = {name: value for name, value in variables.items() if name.startswith(("KUBE", "TESTBED_", "PATH"))}
        with network_namespace(f"{kept['TESTBED_NETNS']}-laptop"):
            yield Cluster(kept)
    finally:
        call([TESTBED, "down"])


class Laptop:
    """A machine with the kubeconfig and its own records. Its path has no kubectl, as tpukernel must need none."""

    def __init__(self, cluster, home, user="me"):
        self.cluster = cluster
        inherited = {name: value for name, value in cluster.env.items() if not name.lower().endswith("_proxy")}
        path = [folder for folder in os.environ["PATH"].split(":") if not Path(folder, "kubectl").exists()]
        self.env = {**inherited, "TPUKERNEL_HOME": str(home), "PATH": ":".join(path), "NO_COLOR": "1", "USER": user}
        self.home = Path(home)

    def __call__(self, *arguments, **options):
        return call(["tpukernel", *arguments], env=self.env, **options)

    def up_arguments(self, *flags, shape=SHAPE, image=IMAGE):
        return ["up", "--slice", shape, "--image", image, *flags]

    def up(self, *flags, ok=True, **what):
        return self(*self.up_arguments(*flags, **what), ok=ok)

    def run(self, code, *flags, ok=True):
        return self("run", *flags, "-c", code, ok=ok)

    def status(self, *flags):
        return json.loads(self("status", "--json", *flags).stdout)

    def states(self):
        done = self("status", "--json", ok=None)
        return [host["state"] for host in json.loads(done.stdout or '{"hosts": []}')["hosts"]]

    def wait_until_idle(self):
        eventually(lambda: set(self.states()) == {"idle"}, "every host to be idle")

    def each(self, expression, *flags):
        """What `expression` gives on each host, in the order of their ranks."""
        code = f"import json, os; print('=', json.dumps([int(os.environ['TPUKERNEL_RANK']), {expression}]))"
        lines = self.run(code, *flags).stdout.splitlines()
        return [value for _, value in sorted(json.loads(line.split("= ", 1)[1]) for line in lines if "= [" in line)]

    def as_jax_sees_it(self):
        """The coordinator, process count and process id that JAX on GKE would find on each host."""
        environments = json.dumps(self.each("dict(os.environ)"))
        return json.loads(
            call([sys.executable, TESTBED.with_name("gke_cluster.py")], env=self.env, stdin=environments).stdout
        )

    def preflight(self, *flags, ok=True):
        report = json.loads(self("preflight", "--json", *flags, ok=ok).stdout)
        return [(found["check"], found["status"], found["ranks"], found["detail"]) for found in report["findings"]]

    def forget(self):
        """Ends this machine's forwarders and drops its records, and leaves the slices running."""
        for record in self.home.glob("slices/*/slice.json"):
            for process in json.loads(record.read_text())["processes"].values():
                os.kill(process["pid"], signal.SIGTERM)
            record.unlink()

    def close(self):
        for record in self.home.glob("slices/*/slice.json"):
            self("down", "--yes", "--name", record.parent.name)


class Jupyter:
    """A Jupyter server, used as a browser uses it."""

    def __init__(self, url):
        self.base, self.token = url.split("/lab?token=")
        self.session = requests.Session()
        self.session.trust_env = False

    def request(self, method, path, token=True, headers=None, **options):
        headers = {**({"Authorization": f"token {self.token}"} if token else {}), **(headers or {})}
        return self.session.request(method, self.base + path, headers=headers, timeout=PATIENCE, **options)

    def answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.request("GET", "/api/status").ok

    @contextlib.contextmanager
    def kernel(self, name):
        """Gives a function that runs a cell, which must succeed, and returns what it printed."""
        path = f"/api/kernels/{self.request('POST', '/api/kernels', json={'name': name}).json()['id']}"
        address = f"{self.base.replace('http', 'ws')}{path}/channels"
        login = {"Authorization": f"token {self.token}"}
        channel = websocket.create_connection(address, header=login, timeout=PATIENCE, http_no_proxy=["127.0.0.1"])

        def run(code):
            header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "test", "version": "5.3"}
            content = {"code": code, "silent": False}
            channel.send(
                json.dumps(
                    {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
                )
            )
            shown = ""
            while True:
                message = json.loads(channel.recv())
                if message["parent_header"].get("msg_id") == header["msg_id"]:
                    content = message["content"]
                    assert message["msg_type"] != "error", "\n".join(content["traceback"])
                    shown += content.get("text", "") + content.get("data", {}).get("text/plain", "")
                    if content.get("execution_state") == "idle":
                        return shown

        try:
            yield run
        finally:
            channel.close()
            self.request("DELETE", path)
