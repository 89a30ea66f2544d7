"""`%pxrestart --keep`, `%pxsave` and `%pxrestore`, with real JAX."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from jax_slice import PRELUDE, JaxSlice
from local_slice import wait_for
from process_faults import end

import tpukernel

FLAX = """\
from flax import nnx, struct
node = struct.dataclass
class Net(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.dropout = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    def __call__(self, x):
        return self.dropout(self.layer(x))
net = Net(nnx.Rngs(0))
trainer = nnx.Optimizer(net, __import__('optax').sgd(0.1), wrt=nnx.Param)
@nnx.jit
def predict(net): return net(jnp.ones(3))
expected = predict(nnx.clone(net)).tolist()
"""
NO_FLAX = "node = lambda kind: jax.tree_util.register_dataclass(dataclasses.dataclass(kind))\n"

MODEL = """\
import dataclasses, enum, xml.dom.minidom, optax
jax.config.update('jax_default_matmul_precision', 'highest')
weak, loose, summed = jnp.asarray(2.0), jnp.ones(2), jnp.sum

@node
class State:
    params: dict
    moments: tuple
    key: jax.Array
    name: str = dataclasses.field(default='run', metadata={'static': True, 'pytree_node': False})

optimiser, SCALE = optax.adam(0.1), 2.0

@functools.partial(jax.jit, donate_argnums=0)
def learn(state, batch, noise):
    key, own = jax.random.split(state.key)
    loss = lambda p: ((batch * p['w'] * SCALE + noise + jax.random.normal(own, (4,))).mean() - p['b']) ** 2
    updates, moments = optimiser.update(jax.grad(loss)(state.params), state.moments)
    return State(optax.apply_updates(state.params, updates), moments, key)

def begin():
    random.seed(rank); np.random.seed(1)
    def make():
        params = {'w': jax.lax.with_sharding_constraint(jnp.arange(4.), split), 'b': jnp.float32(1)}
        return State(params, optimiser.init(params), jax.random.key(0))
    return jax.jit(make)()

def train(state, steps, pause=0):
    for done in steps:
        state = learn(state, full(random.random()), np.random.rand())
        time.sleep(pause)
    return state

def bits(state):
    return [np.asarray(leaf.addressable_data(0)).tobytes() for leaf in jax.tree.leaves((state.params, state.moments))]
"""

ODDS_AND_ENDS = """\
jax.sharding.set_mesh(mesh)
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Config: colour: Colour; history: list
history = [rank]
config, alias = Config(Colour.RED, history), history
table = np.arange(6).reshape(2, 3); tables = [table]
half = jax.make_array_from_callback((4,), whole, lambda index: np.full(4, rank).astype(jnp.bfloat16))
halves = {'h': half}
square = functools.lru_cache(lambda n: n * n)
def fail(): raise ValueError(SCALE)
os.environ['XLA_NOTE'] = 'set'
file, lines, gone = open(os.devnull), (line for line in 'ab'), full(1)
gone.delete()
if rank == 2: partly = file
else: partly = 1
"""

ARE_BACK = """\
assert config.history is alias is history == [rank] and config.colour is Colour.RED and isinstance(config, Config)
assert tables[0] is table and table.tolist() == [[0, 1, 2], [3, 4, 5]] and halves['h'] is half
assert (half.dtype, half.sharding, value(half)) == (jnp.bfloat16, whole, rank)
assert weak.weak_type and not loose.committed and ones.committed and summed is jnp.sum and square(3) == 9
assert xml.dom.minidom.parseString
assert jax.config.jax_default_matmul_precision == 'highest' and os.environ['XLA_NOTE'] == 'set'
assert jax.sharding.get_abstract_mesh().axis_names == ('x',) and mean.lower(ones)
assert not {'file', 'lines', 'gone', 'partly'} & set(globals())
SCALE = 5
"""


@pytest.fixture
def fresh(_jax_slice):
    """With no variables of earlier tests. These tests also change more than `mend` looks at."""
    _jax_slice.restart()
    _jax_slice.mend()
    yield _jax_slice
    _jax_slice.restart()


def folder_of(report):
    return Path(re.search(r" in (/.*)", report)[1])


def test_a_flax_loop_that_is_stopped_and_kept_ends_as_an_unbroken_one(fresh):
    fresh.run(f"{FLAX}{MODEL}unbroken = bits(train(begin(), range(400)))")
    fresh.interrupt(fresh.loop("train(begin(), range(400), 0.2)"))
    pids = [host["worker_pid"] for host in fresh.client.status()["hosts"]]
    said = fresh.user("restart", "--keep").stderr
    assert "Restarted Python on 4 hosts. Kept" in said and "Left out" not in said and "out of step" not in said
    assert not set(pids) & {host["worker_pid"] for host in fresh.client.status()["hosts"]}
    fresh.run("assert bits(train(_stopped.state, range(_stopped.done + 1, 400))) == unbroken")
    fresh.run("assert isinstance(net, Net) and predict(net).tolist() == expected and trainer.step[...] == 0")
    fresh.assert_in_step()

    fresh.run(ODDS_AND_ENDS)
    said = fresh.user("restart", "--keep").stderr
    assert "[0-3] Left out `file`: it holds a file object" in said and "[2] Left out `partly`" in said
    assert "`gone`: it holds an array that was donated" in said and "`lines`: TypeError" in said
    fresh.run(ARE_BACK)
    error = fresh.fail("fail()")
    assert error.evalue == "[0-3] 5" and "def fail()" in re.sub(r"\x1b\[[0-9;]*m", "", "".join(error.traceback))


def test_a_save_goes_on_bit_for_bit_on_a_new_slice(fresh, user, tmp_path):
    fresh.run(f"{NO_FLAX}{MODEL}unbroken = bits(train(begin(), range(20)))\nstate = train(begin(), range(8))")
    fresh.run(ODDS_AND_ENDS)
    saved = folder_of(fresh.client.save(to=tmp_path / "my saves"))
    assert {file.stat().st_mode & 0o077 for file in (saved.parent, saved, *saved.iterdir())} == {0}

    python = os.environ.get("TPUKERNEL_TEST_PYTHON", sys.executable)
    user.up(4, "--python", python, "--env", "JAX_NUM_CPU_DEVICES=1")
    with JaxSlice(user) as other:
        assert "[2] Left out `partly`" in user("restore", saved.parent).stderr
        other.run("assert bits(train(state, range(8, 20))) == unbroken")
        other.run(ARE_BACK)


def test_a_save_follows_jaxs_processes_to_other_ranks(hosts, user, tmp_path):
    hosts.run("mine = full(np.float32(10 + rank)); was = rank")
    hosts.client.save("mine", "was", to=tmp_path)
    user.up(4, "--python", os.environ.get("TPUKERNEL_TEST_PYTHON", sys.executable), "--env", "JAX_NUM_CPU_DEVICES=1")
    joining = "initialize(os.environ['TPUKERNEL_JAX_COORDINATOR'], 4, [0, 3, 1, 2][rank])"
    user.run(PRELUDE.replace("initialize()", joining))
    assert "other ranks" in user("restore", tmp_path).stderr
    user.run("assert value(mine) - 10 == was == jax.process_index() and float(mean(mine)) == 11.5")


def test_each_distinct_shard_is_written_once_and_numpy_alone_reads_it(hosts, tmp_path):
    hosts.run("""
counted = np.arange(1 << 20, dtype='int32')
def make(sharding): return jax.make_array_from_callback(counted.shape, sharding, counted.__getitem__)
tree = {'split': make(split), 'whole': make(whole), 'plain': -counted}""")
    saved = folder_of(hosts.client.save("tree", to=tmp_path))
    assert 12 << 20 < sum(file.stat().st_size for file in saved.iterdir()) < 12.1 * 2**20

    manual = (Path(__file__).parents[2] / "docs/long-runs.md").read_text()
    example = {}
    exec(re.search(r"```python\n(import json.*?)```", manual, re.DOTALL)[1], example)
    for leaf, sign in {"split": 1, "whole": 1, "plain": -1}.items():
        assert np.array_equal(example["read"](saved, f"tree['{leaf}']"), sign * np.arange(1 << 20))


def test_variables_are_kept_while_a_host_hangs_in_a_collective(fresh):
    fresh.run("params = step(full(1), 1.0); float(mean(ones))")
    # As on a new host, the worker has yet to compile its code for this.
    shutil.rmtree(Path(fresh.user.env["IPYTHONDIR"], "tpukernel"))
    fresh.out_of_step("newer = full(3)\nif rank == 2:\n    late = mean(ones)\n    float(late)")
    said = fresh.user("restart", "--keep").stderr
    assert "out of step. What was made since may be wrong: `newer`.\n" in said, said
    fresh.run("assert float(mean(params)) == 2 and 'late' not in dir()")
    fresh.assert_in_step()


def test_with_a_host_dead_what_the_others_hold_in_full_is_kept_and_the_rest_is_named(fresh):
    fresh.run(f"""{NO_FLAX.replace("dataclasses", "__import__('dataclasses')")}
counted, grid = np.arange(4.0, dtype='f4'), Mesh(np.array(jax.devices()).reshape(2, 2), ('data', 'model'))
halves = jax.make_array_from_callback((4,), NamedSharding(grid, P('model')), counted.__getitem__)
@node
class Model: weights: jax.Array; key: jax.Array
model, key, device = Model(full(7, whole), jax.random.key(1)), jax.random.key(rank), jax.local_devices()[0]
local = jnp.arange(3)""")
    end(fresh.client.status()["hosts"][3]["worker_pid"])
    wait_for(lambda: fresh.user.states()[3] == "dead", "the death")
    said = fresh.user("restart", "--keep").stderr
    assert "[3] Left out `ones`: a part of it was only on a host that was lost" in said, said
    assert "[3] Left out `device`, `key`, `rank`: it differs between hosts" in said, said
    fresh.run("""
assert not {'ones', 'key', 'rank'} & set(globals()) and isinstance(model, Model) and local.tolist() == [0, 1, 2]
assert (float(mean(halves)), float(mean(model.weights))) == (1.5, 7) and local.devices() == {jax.local_devices()[0]}
assert model.key == jax.random.key(1)""")


def test_a_loop_that_is_preempted_goes_on_bit_for_bit_from_the_save_at_the_notice(user):
    python = os.environ.get("TPUKERNEL_TEST_PYTHON", sys.executable)
    user.up(4, "--python", python, "--env", "JAX_NUM_CPU_DEVICES=1", "--autosave", "2s")
    with JaxSlice(user) as hosts:
        hosts.mend()
        hosts.run(f"{NO_FLAX}{MODEL}unbroken = bits(train(begin(), range(300)))")
        hosts.run("state = 'my own'")
        cell = hosts.loop("train(begin(), range(300), 0.5)")

        def saved_step():
            folder = (user.status()["last_save"] or {}).get("folder")
            return folder and "_stopped.done" in json.loads(Path(folder, "save.json").read_text())["variables"]

        wait_for(saved_step, "an autosave in the loop")
        user("up", "--no-notebook", "--autosave", "1h")
        assert "'_stopped'" not in hosts.run("print(dir())", now=True) and not cell.done
        before, engines = user.status()["last_save"], [host["engine_pid"] for host in user.status()["hosts"]]
        for engine in engines:
            os.kill(engine, signal.SIGTERM)
        wait_for(lambda: user.status()["last_save"] != before, "the save at the notice")
        end(*engines)
        said = user("up", "--no-notebook").stderr
        assert f"Cell {cell.number} (`train(begin(), range(300), 0.5)`) was cut short" in said and "`_stopped`" in said
        hosts.run("assert bits(train(_stopped.state, range(_stopped.done + 1, 300))) == unbroken and 'own' in state")


@pytest.mark.slow
def test_a_cell_that_launches_with_no_boundary_says_that_it_is_not_saved(user):
    user.up(2, "--env", "JAX_NUM_CPU_DEVICES=1", "--autosave", "1s")
    user.run("import jax, time\njax.distributed.initialize()")
    user.run("split = jax.NamedSharding(jax.make_mesh((2,), 'x'), jax.sharding.PartitionSpec('x'))")
    user.run("w = jax.jit(lambda: jax.numpy.ones(4), out_shardings=split)")
    with tpukernel.connect(connection_file=user.connection_file) as hosts:
        hosts.run("list(map(lambda _: (w(), time.sleep(0.1)), range(10**6)))", block=False)
        wait_for(lambda: "has no boundary" in " ".join(hosts.status()["warnings"]), "the warning", timeout=180)


def test_a_save_of_hosts_that_are_out_of_step_says_so_when_it_is_restored(fresh, tmp_path):
    fresh.out_of_step("jax.block_until_ready(jax.jit(lambda x: (x * (2 + (rank == 1))).sum())(ones))")
    wait_for(lambda: {host["state"] for host in fresh.client.status()["hosts"]} == {"idle"}, "idle hosts")
    fresh.run("mixed = full(2)")
    assert "may be wrong: `mixed`." in fresh.user("save", "mixed", "ones", "--to", tmp_path).stderr
    assert "out of step" in fresh.user("restore", "--list", tmp_path).stdout
    fresh.restart()
    assert "may be wrong: `mixed`." in fresh.user("restore", tmp_path).stderr


def test_a_damaged_save_changes_no_variable(hosts, tmp_path):
    hosts.run("count, weights = 1, full(np.float32(1234.5 + rank))")
    saved = folder_of(hosts.client.save("count", "weights", to=tmp_path))
    hosts.run("count = 2; del weights")
    archive, manifest = saved / "host-3.npz", saved / "save.json"
    sound = {file: file.read_bytes() for file in (archive, manifest)}
    described = json.loads(sound[manifest])
    faults = [
        (archive, sound[archive].replace(np.float32(1237.5).tobytes(), bytes(4)), "Bad CRC"),
        (archive, sound[archive][:-30], "can't read .*host-3.npz"),
        (manifest, b"[", "can't read .*save.json"),
        (manifest, json.dumps({"format": 2}).encode(), "has format 2"),
        (manifest, json.dumps({**described, "hosts": [None] * 8}).encode(), "is of 8 hosts"),
        (manifest, json.dumps({**described, "hosts": [[7]] * 4}).encode(), "other devices"),
    ]
    for file, content, words in faults:
        file.write_bytes(content)
        with pytest.raises(tpukernel.CellError, match=words):
            hosts.client.restore(saved)
        file.write_bytes(sound[file])
        assert hosts.run("print(count, 'weights' in dir())") == "[0-3] 2 False\n"
    hosts.client.restore(saved)
    hosts.run("assert (count, value(weights)) == (1, 1234.5 + rank)")


def test_every_host_finds_its_programs_compiled_after_a_restart_and_the_guard_sees_them(fresh, tmp_path):
    counting = f"""{PRELUDE}
jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition('/')[2]))
def times(by): return float(jax.jit(lambda x: (x * by).sum())(ones))
def seen(): return events.count('cache_hits') >= 2, events.count('cache_misses') > 0
"""
    for hits_and_misses in [(False, True), (True, False)]:
        fresh.restart()
        fresh.run(f"{counting}assert (times(71), times(72), seen()) == (284, 288, {hits_and_misses})")
    fresh.run(f"jax.config.update('jax_compilation_cache_dir', '{tmp_path}'); times(73)")
    assert list(tmp_path.iterdir())
    fresh.restart()
    fresh.run(counting)
    fresh.out_of_step("times(71 + (rank == 1))")
