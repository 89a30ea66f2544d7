"""`%pxrestart --keep` and `%pxsave` with 1 GB of state on four hosts, beside a plain copy and Orbax."""

import shutil
from statistics import median

import meters
from meters import timed

import tpukernel

HOSTS = 4
BYTES = 10**9
JOIN = "import os, jax, numpy as np\njax.distributed.initialize()\njax.devices()\n"
STATE = """\
split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), 'x'), jax.sharding.PartitionSpec('x'))
def leaf(size): return jax.make_array_from_callback((size,), split, lambda _: np.random.rand(size // 4).astype('f4'))
state = [leaf({bytes} // 16 // {leaves} * 4) for _ in range({leaves})]
"""
PLAIN = """\
with open(file := os.path.join(os.environ['TPUKERNEL_SCRATCH'], 'plain'), 'wb') as plain:
    for each in state: plain.write(np.asarray(each.addressable_data(0)).data)
    plain.flush(); os.fsync(plain.fileno())
del plain
np.fromfile(file, 'u1'); os.remove(file)
"""
STEP = """\
import time
jax.monitoring.register_event_listener(lambda event, hits=(hits := []), **_: hits.append(event.endswith('cache_hits')))
def loss(w):
    for layer in range(150): w = jax.numpy.tanh(w * layer + w.mean())
    return w.sum()
start = time.perf_counter()
jax.jit(jax.grad(loss)).lower(state[0]).compile()
compiled = time.perf_counter() - start, any(hits)
"""
ORBAX = "with orbax.checkpoint.StandardCheckpointer() as saver: saver.save({!r}, state)"


def measure(user):
    user.up(HOSTS, "--env", "JAX_NUM_CPU_DEVICES=1")
    folder = user.folder / "saves"
    with tpukernel.connect(connection_file=user.connection_file) as hosts:

        def save(size, leaves):
            hosts.run(STATE.format(bytes=size, leaves=leaves), quiet=True)
            workers = [host["worker_pid"] for host in hosts.status()["hosts"]]
            meters.reset_peak(workers)
            before, seconds = meters.peak(workers), timed(hosts.save, to=folder)
            shutil.rmtree(folder)
            return seconds, (meters.peak(workers) - before) / HOSTS

        hosts.run(JOIN, quiet=True)
        figures = {"restart": median(timed(hosts.restart) + timed(hosts.run, JOIN, quiet=True) for _ in range(3))}
        save(BYTES // 100, 10)
        few, many = (save(BYTES // 100, leaves)[0] for leaves in (300, 3000))
        small, (figures["save"], figures["memory"]) = save(BYTES // 10, 100)[0], save(BYTES, 100)
        figures["growth"] = figures["save"] / small, many / few
        rounds = [(timed(hosts.run, PLAIN, quiet=True), timed(hosts.restart, keep=True)) for _ in range(3)]
        figures["plain"], figures["keep"] = map(median, zip(*rounds, strict=True))
        hosts.run(STEP, quiet=True)
        figures["first compile"] = hosts.pull("compiled", targets=0)[0]
        hosts.restart(keep=True)
        hosts.run(STEP + "assert compiled[1], 'the step was compiled again'", quiet=True)
        figures["second compile"] = hosts.pull("compiled", targets=0)[0]
        hosts.run("import orbax.checkpoint", quiet=True)
        figures["orbax"] = timed(hosts.run, ORBAX.format(str(folder)), quiet=True)
    user("down", "--yes")
    shutil.rmtree(folder)
    return figures
