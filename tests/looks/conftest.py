"""Four hosts of two devices each, whose process indexes are not their ranks. TPUKERNEL_TEST_PYTHON is their Python."""

import os
import sys

import pytest
from local_slice import WITH_RANK, User, wait_for
from notebook_user import FrontEnd

import tpukernel

START = """
import functools, itertools, os, time, jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.distributed.initialize(os.environ["TPUKERNEL_JAX_COORDINATOR"], 4, [2, 0, 3, 1][rank])
mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("hosts", "chips"))
def spread(array, *axes):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*axes)), lambda index: array[index])
advance = jax.jit(lambda w: (w + (w * 0 + 1).mean(), w.mean()), donate_argnums=0)
def train():
    weights = spread(np.zeros((8, 2), "float32"), "hosts")
    while True:
        weights, loss = jax.block_until_ready(advance(weights))
        time.sleep(0.05 if rank == 2 else 0.001)
"""


@pytest.fixture(scope="session")
def owner(tmp_path_factory):
    with User(tmp_path_factory.mktemp("looks")) as user:
        python = os.environ.get("TPUKERNEL_TEST_PYTHON", sys.executable)
        user.up(4, "--python", python, "--env", "JAX_NUM_CPU_DEVICES=2")
        user.run(WITH_RANK + START)
        yield user


@pytest.fixture(scope="session")
def hosts(owner):
    with tpukernel.connect(connection_file=owner.connection_file) as connected:
        yield connected


@pytest.fixture(scope="session", params=["tpukernel", "python3"])
def either_kernel(owner, request):
    with FrontEnd(owner, request.param) as kernel:
        yield kernel


@pytest.fixture
def training(hosts):
    """A loop in a function is running, and rank 2 is slow in it. It must go on to a good end."""

    def launches():
        return min(host["launches"] for host in hosts.status()["hosts"])

    before, cell = launches(), hosts.run("train()", block=False)
    wait_for(lambda: cell.done or launches() > before + 2, "the loop to launch")
    yield cell
    assert not cell.done, cell.text
    cell.interrupt()
    with pytest.raises(tpukernel.CellInterrupted):
        cell.wait(60)
    hosts.run("del _stopped")
    hosts.mem(free=True)
