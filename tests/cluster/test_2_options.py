"""Slices that differ from the usual one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kubelets import Jupyter

pytestmark = pytest.mark.testbed

SITE = "opt/python/lib/python3.12/site-packages"
HYSTART = Path("/sys/module/tcp_cubic/parameters/hystart_detect")


def test_multislice_on_the_nodes_network_with_maxtexts_settings(laptop, cluster, bare):
    # Nothing is tuned unless the test bed keeps this machine's own setting from privileged containers.
    check = [
        "--attach",
        "--rm",
        "--restart=Never",
        "--privileged",
        "--command",
        "--",
        "test",
        "-e",
        "/sys/module/testbed",
    ]
    cluster.kubectl("run", "check", "--image=localhost/busybox:test", *check)
    machine_wide = HYSTART.read_text() if HYSTART.exists() else None
    flags = ["--num-slices=2", "--host-network", "--tune"]
    with cluster.pools("tpu7x", "2x2x2", left=[0, 2], right=[1, 3]):
        laptop.up(*bare, *flags, shape="tpu7x-2x2x2")
        peers = "default-tpu1-0.default-tpu1:8471,default-tpu1-1.default-tpu1:8471"
        assert laptop.each("os.environ['TPU_PROCESS_ADDRESSES']")[2:] == [peers] * 2
        assert laptop.as_jax_sees_it() == [["default-tpu0-0.default-tpu0:8482", 4, rank] for rank in range(4)]
        nodes = laptop.each("os.uname().nodename")
        assert [set(nodes[:2]), set(nodes[2:])] == [{"tpu-0", "tpu-2"}, {"tpu-1", "tpu-3"}]
        sources = cluster.get("networkpolicy", "tpukernel-default")["spec"]["ingress"][0]["from"][1:]
        assert sorted(source["ipBlock"]["cidr"] for source in sources) == [f"10.200.0.{n}/32" for n in range(11, 15)]

        assert ("tuning", "ok", "0-3", "MaxText's settings are in force") in laptop.preflight()
        assert "rto_min lock 5ms" in cluster.on_machine(nodes[3], "ip", "route").stdout
        assert cluster.on_machine(nodes[3], "sysctl", "-n", "net.ipv4.tcp_no_metrics_save").stdout == "1\n"
        assert cluster.on_machine(nodes[3], "sysctl", "-n", "net.ipv4.tcp_rmem").stdout.split()[2] == "314572800"
        assert laptop.each(f"open('{HYSTART}').read()") == ["2"] * 4
        assert machine_wide is None or HYSTART.read_text() == machine_wide

        cluster.on_machine(nodes[3], "sysctl", "-w", "net.ipv4.tcp_slow_start_after_idle=1")
        cluster.on_machine(nodes[0], "ip", "link", "set", "eth0", "mtu", "4000")
        try:
            failed = [found for found in laptop.preflight(ok=False) if found[1] == "failed"]
        finally:
            cluster.on_machine(nodes[0], "ip", "link", "set", "eth0", "mtu", "8896")
        assert failed == [
            ("mtu", "failed", "0", "4000, but most hosts have 8896"),
            ("tuning", "failed", "3", "changed back: net.ipv4.tcp_slow_start_after_idle=1"),
        ]
        cluster.delete_pods("default-tpu1-1")
        laptop.wait_until_idle()
        assert ("tuning", "ok", "0-3", "MaxText's settings are in force") in laptop.preflight()


def image_with_everything(cluster, wheels, root):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-index", "--no-deps"]
    install += ["--python-version=3.12", "--only-binary=:all:", "--target", root / SITE, *wheels.iterdir()]
    subprocess.run(install, check=True)
    (root / "usr/local/bin").mkdir(parents=True)
    shutil.copy(shutil.which("tpukernel"), root / "usr/local/bin")
    return cluster.load_image("baked", root)


@pytest.mark.slow
def test_a_non_root_slice_and_a_preinstalled_one_share_a_volume_but_not_their_private_files(
    laptop, cluster, wheels, bare, tmp_path
):
    site = tmp_path / "image" / SITE
    (site / "cloudpickle-0.1.dist-info").mkdir(parents=True)
    (site / "cloudpickle-0.1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: cloudpickle\nVersion: 0.1\n")
    (site / "cloudpickle.py").write_text("__version__ = 'the image'\n")
    (site / "sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'\n")
    image = cluster.load_image("nobody", tmp_path / "image", "1234:1234")
    without_jax = tmp_path / "wheels"
    shutil.copytree(wheels["all"], without_jax, ignore=shutil.ignore_patterns("jax*", "scipy*", "numpy*"))
    baked = image_with_everything(cluster, wheels["hosts"], tmp_path / "baked")
    cluster.make_claim("team")

    with cluster.pools(left=[0, 1], right=[2, 3]):
        what = {"shape": "v5litepod-8", "image": image}
        user = ["--name=user", "--claim=team", "--wheelhouse", without_jax]
        assert "never replaces a package" in laptop.up(*user, "--pip=cloudpickle>=3", ok=False, **what).stderr
        laptop.up(*user, **what)
        # What tpukernel 0.1 leaves, and a file of the user's outside `notebooks`.
        earlier = [".tpukernel/uid-0/slices/old-1/state/controller.json", ".tpukernel/uid-0/lab/tabs", "data/set"]
        for path in (cluster.volume("team") / name for name in earlier):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("kept")
        root = ["--name=root", "--claim=team", "--no-notebook", "--preinstalled"]
        said = laptop.up(*root, shape="v5litepod-8", image=baked).stderr
        assert "copying" not in said and "installing" not in said
        assert laptop.each("__import__('IPython').__file__", "--name=root") == [f"/{SITE}/IPython/__init__.py"] * 2

        assert len(list(cluster.volume("team").rglob("controller.json"))) == 3
        find = "find / -path /proc -prune -o -path /opt -prune -o -name controller.json -print"
        own = "/var/lib/tpukernel/uid-0/state/controller.json\n"
        assert [cluster.kubectl("exec", pod, "--", *find.split()) for pod in ("root-hub-0", "root-tpu-0")] == [own] * 2
        kept = "[open(f'/shared/{name}').read() for name in ('data/set', '.tpukernel/uid-0/lab/tabs')]"
        assert laptop.each(kept, "--name=root") == [["kept", "kept"]] * 2
        assert (
            "used by the slice default/root" in laptop.up("--name=third", *bare, shape="v5litepod-8", ok=False).stderr
        )

        facts = (
            "[os.getuid(), __import__('cloudpickle').__version__, os.environ['CUSTOMIZED'], os.stat('/shared').st_uid]"
        )
        assert laptop.each(facts, "--name=user") == [[1234, "the image", "yes", 0]] * 2
        jupyter = Jupyter(laptop.status("--name=user")["notebook_url"])
        assert jupyter.request("PUT", "/api/contents/note", json={"type": "file", "format": "text", "content": "hi"}).ok
        assert laptop.each("[os.getuid(), open('note').read()]", "--name=root") == [[0, "hi"]] * 2

        assert "the slice `root`" in laptop("down", "--name=user", "--yes", "--delete-files", ok=False).stderr
        laptop("down", "--name=user", "--yes")
        assert laptop.each("1", "--name=root") == [1, 1]
        assert "did not make the claim `team`" in laptop("down", "--name=root", "--yes", "--delete-files").stderr
        assert (cluster.volume("team") / "notebooks/note").exists()
