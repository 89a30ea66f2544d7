"""A slice with Google Cloud's default MTU, on a volume whose lookups each node caches as NFS clients do."""

import shutil
import zipfile

import pytest

pytestmark = [pytest.mark.testbed, pytest.mark.slow]


@pytest.fixture(scope="module")
def small_mtu(cluster):
    usual = {path: path.read_text() for path in cluster.node_files("cni/*.conflist")}
    for path, text in usual.items():
        path.write_text(text.replace('"mtu": 8896', '"mtu": 1460'))
    yield
    for path, text in usual.items():
        path.write_text(text)


@pytest.fixture(scope="module")
def flags(small_mtu, owner, cluster, wheels, tmp_path_factory):
    place = {"path": "/tmp/cached_pv/stale"}
    volume = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "hostPath": place}
    cluster.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "stale"}, "spec": volume})
    cluster.make_claim("stale", storage_class="", volumeName="stale")
    cluster.volume("stale").mkdir()

    version = owner("--version").stdout.split()[1]
    wheel = tmp_path_factory.mktemp("runtime") / f"tpukernel-{version}-py3-none-linux.whl"
    with zipfile.ZipFile(wheel, "w") as archive, open(shutil.which("tpukernel"), "rb") as binary:
        archive.writestr(f"tpukernel-{version}.data/scripts/tpukernel", binary.read() + b"from the wheel")
    return ["--claim=stale", "--no-notebook", "--wheelhouse", wheels["hosts"], "--runtime", wheel]


@pytest.fixture(scope="module")
def started(owner, flags):
    return owner.up(*flags)


def test_up_succeeds_and_warns_about_the_mtu(owner, started):
    assert "warning: MTU on ranks 0-3: 1460, below 8896" in started.stderr and "--mtu 8896" in started.stderr
    assert owner.each("1") == [1] * 4
    found = owner.preflight()
    assert ("path_mtu", "ok", "0-3", "1460, on 12 paths") in found
    assert ("volume", "ok", "0-3", "writable and shared") in found


def test_a_wheel_stands_in_for_this_machines_binary(owner, started):
    assert owner.each("open('/tpukernel/bin/tpukernel', 'rb').read()[-14:].decode()") == ["from the wheel"] * 4


def test_a_required_mtu_fails(owner, started, flags):
    assert "MTU on ranks 0-3: 1460, below the required 8896" in owner.up(*flags, "--require-mtu=8896", ok=False).stderr


def test_a_deleted_pod_and_a_deleted_hub_come_back(owner, started, cluster):
    owner.run("kept = True")
    cluster.delete_pods("default-tpu-1", "default-hub-0")
    owner.wait_until_idle()
    assert owner.each("'kept' in globals()") == [True, False, True, True]


def test_a_new_slice_is_not_misled_by_the_files_of_an_earlier_one(owner, started, cluster, flags):
    # With its hub gone, `down` can't tidy the volume.
    cluster.kubectl("delete", "statefulset", "default-hub", "--cascade=foreground")
    assert "the hub could not delete the cell log" in owner("down", "--yes").stderr
    assert list(cluster.volume("stale").rglob("controller.json"))
    said = owner.up(*flags).stderr
    assert "copying" not in said and "installing" not in said
    assert owner.each("'kept' in globals()") == [False] * 4
