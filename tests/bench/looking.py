"""What a sharded push and `%pxshow` move, by the loopback interface's counter, and what `--plot` adds to a step."""

import time

import numpy as np
import psutil

import tpukernel

HOSTS = 4
PUSHED, SHOWN = 128 * 10**6, 10**9
STEPS, ROUNDS = 2000, 15
SET_UP = f"""\
import time, jax, numpy as np
jax.distributed.initialize()
split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), 'x'), jax.sharding.PartitionSpec('x'))
def part(_): return np.random.default_rng().random(({SHOWN} // 4 // 10_000 // {HOSTS}, 10_000), 'float32')
large = jax.make_array_from_callback(({SHOWN} // 4 // 10_000, 10_000), split, part)
whole = jax.NamedSharding(split.mesh, jax.sharding.PartitionSpec())
def new_losses(): return [jax.make_array_from_callback((), whole, lambda _: np.float32(n)) for n in range({STEPS})]
def all_read():
    while any(thread.name == 'tpukernel-plot' for thread in __import__('threading').enumerate()): time.sleep(0.01)
"""
# The step itself is left out, since its noise is larger than what is measured. The reading thread's time is in.
LOOP = "for loss in losses:\n    lr = 0.1"


def moved(work, *arguments, **options):
    """Bytes and seconds. Each byte passes twice: to the controller, and from it."""
    before, start = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.perf_counter()
    work(*arguments, **options)
    return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / 2, time.perf_counter() - start


def cost_of_a_plot(hosts):
    def once(**flags):
        hosts.run("losses = new_losses(); start = time.process_time()", targets=0)
        hosts.run(LOOP, targets=0, quiet=True, **flags)
        hosts.run("all_read(); spent = time.process_time() - start", targets=0)
        return hosts.pull("spent", targets=0) / STEPS

    # In turns, so that the machine's changing pace touches both alike.
    plotted, plain = zip(*((once(plot="loss,lr"), once()) for _ in range(ROUNDS)), strict=True)
    return min(plotted) - min(plain)


def measure(user):
    user.up(HOSTS, "--env", "JAX_NUM_CPU_DEVICES=1")
    with tpukernel.connect(connection_file=user.connection_file) as hosts:
        hosts.run(SET_UP, quiet=True)
        values = {"pushed": np.ones(PUSHED // 4, "float32")}
        figures = {
            "whole push": moved(hosts.push, values),
            "sharded push": moved(hosts.push, values, sharding="split"),
            "show": moved(hosts.show, "large"),
            "plot": cost_of_a_plot(hosts),
        }
    user("down", "--yes")
    return figures
