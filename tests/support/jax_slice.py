"""A slice whose hosts have joined JAX, and a few programs to launch on it."""

import contextlib
import re

import pytest
from local_slice import wait_for

import tpukernel

PRELUDE = """\
import functools, itertools, os, random, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rank = int(os.environ['TPUKERNEL_RANK'])
jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), 'x')
split, whole = NamedSharding(mesh, P('x')), NamedSharding(mesh, P())

def full(value, sharding=split):
    return jax.make_array_from_callback((4,), sharding, lambda index: np.full(4, value, 'float32')[index])

@jax.jit
def mean(x):
    return x.mean()

@functools.partial(jax.jit, donate_argnums=0)
def step(params, rate):
    # Every element grows by `rate`, through a collective.
    return params + rate * (params * 0 + 1).mean()

def value(x):
    return float(np.asarray(x.addressable_data(0)).flat[0])

ones = full(1)
"""
# JAX's chatter, which a program is shown, and the notices that a cell gets only on a busy machine.
NOISE = re.compile(r"^((\[[\d,-]+\] )?\[Gloo\]|Queued behind cell|Waiting for the next boundary).*\n", re.MULTILINE)


def shown(cell):
    return NOISE.sub("", cell.text)


class JaxSlice(contextlib.AbstractContextManager):
    prelude = PRELUDE

    def __init__(self, user):
        self.user, self.client = user, tpukernel.connect(connection_file=user.connection_file)
        self._has_joined = False

    def __exit__(self, *exception):
        self.client.close()

    def mend(self):
        status = self.user.status()
        if status["warnings"] or any(host["state"] != "idle" for host in status["hosts"]):
            self.restart()
        if not self._has_joined:
            self.run(self.prelude)
            self._has_joined = True
            assert self.user.status()["in_step"], self.user("status").stdout

    def restart(self):
        """The next `mend` joins JAX again."""
        self.user("restart", "--yes")
        self._has_joined = False

    def start(self, code, until="", **options):
        cell = self.client.run(code, block=False, **options)
        wait_for(lambda: until in cell.text or cell.done, repr(until))
        assert until in cell.text, cell.wait(1).text
        return cell

    def run(self, code, **options):
        """What a cell that ends well shows."""
        return shown(self.start(code, **options).wait(180))

    def fail(self, code, **options):
        with pytest.raises(tpukernel.CellError) as raised:
            self.start(code, **options).wait(180)
        return raised.value

    def out_of_step(self, code, **options):
        """The message of a cell that the guard fails."""
        error = self.fail(code, **options)
        assert error.ename == "OutOfStep", error.traceback
        return error.evalue

    def launches(self):
        return [host["launches"] for host in self.client.status()["hosts"]]

    def loop(self, code):
        """Starts a cell, and returns it once every host has launched in it."""
        before = self.launches()
        cell = self.start(code)
        wait_for(lambda: cell.done or all(map(int.__lt__, before, self.launches())), "the loop to launch")
        assert not cell.done, cell.text
        return cell

    def interrupt(self, cell):
        """The traceback, without colours."""
        cell.interrupt()
        with pytest.raises(tpukernel.CellInterrupted) as raised:
            cell.wait(120)
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(raised.value.traceback))

    def assert_in_step(self):
        """Nothing warns, and the next collective is right."""
        assert self.run("print(float(mean(full(100))))") == "[0-3] 100.0\n"
        assert self.client.status()["in_step"] is True
