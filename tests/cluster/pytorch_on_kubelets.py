"""`DistributedDataParallel` on four pods of real kubelets. `make test-pytorch-backends` runs this."""

from pathlib import Path

import pytest
from kubelets import call, eventually
from torch_slice import PYTHON, TRAINED, TRAINING

pytestmark = pytest.mark.testbed

# Every node would unpack an image with PyTorch, so it lies on the volume. Some containers don't mount that.
CHOOSER = """#!/bin/sh
[ -x /shared/pytorch/bin/python ] && exec /shared/pytorch/bin/python "$@"
exec /opt/python/bin/python3 "$@"
"""


def test_data_parallel_gives_the_weights_of_one_process(laptop, cluster, bare, tmp_path):
    (python := tmp_path / "image/usr/local/bin/python3").parent.mkdir(parents=True)
    python.write_text(CHOOSER)
    python.chmod(0o755)
    image = cluster.load_image("pytorch", tmp_path / "image")
    cluster.make_claim("pytorch")
    eventually(lambda: cluster.get("pvc", "pytorch")["spec"].get("volumeName"), "the claim's volume")
    cluster.volume("pytorch").mkdir(parents=True, exist_ok=True)
    call(["cp", "-a", "--reflink=auto", Path(PYTHON).parents[1], cluster.volume("pytorch") / "pytorch"])

    laptop.up(*bare, "--claim=pytorch", "--env=OMP_NUM_THREADS=1", image=image)
    assert laptop.each("os.environ['TPUKERNEL_MASTER_ADDR']") == ["default-tpu-0.tpukernel-default"] * 4
    for _ in range(2):
        assert TRAINED in laptop("run", TRAINING).stdout
    laptop("restart")
    assert TRAINED in laptop("run", TRAINING).stdout
    assert laptop.status()["in_step"] is True
