"""Real JAX arrays that span four hosts, pulled into a notebook that never imports JAX."""

import os
import signal

import pytest
from jupyter_kernel import Kernel
from local_slice import wait_for

import tpukernel
from tpukernel.transfer import pull


@pytest.fixture
def notebook(jax_kernel):
    yield jax_kernel
    jax_kernel.run("assert not [name for name in sys.modules if name.startswith('jax')]")


@pytest.fixture
def hosts(jax_hosts):
    return jax_hosts


@pytest.mark.parametrize("axes", ["'hosts', 'chips'", "None, ('chips', 'hosts')", "'chips'", "'hosts'", ""])
def test_an_array_arrives_whole_however_it_is_sharded(notebook, axes):
    notebook.px(f"x = spread(whole, {axes}); assert not x.is_fully_addressable")
    notebook.run(
        "%pxpull x\nassert type(x) is np.ndarray and x.dtype == 'float32' and np.array_equal(x, whole)\nx += 1"
    )


def test_a_pytree_keeps_its_shape_whatever_its_nodes_and_types(notebook):
    notebook.px("""
class Moments(typing.NamedTuple):
    mu: jax.Array
    def norm(self): return jnp.sum(self.mu)
class Kind(__import__("enum").Enum): A = 1
@dataclasses.dataclass(frozen=True)
class Sizes:
    widths: list
    dtype: object
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    params: dict
    moments: tuple
    name: str = dataclasses.field(default="adam", metadata={"static": True})
    layout: object = dataclasses.field(default=(Kind.A, Sizes([2], jnp.float32)), metadata={"static": True})
    apply: object = dataclasses.field(default=jax.nn.relu, metadata={"static": True})
class Box:
    def __init__(self, *inside): self._inside = list(inside)
jax.tree_util.register_pytree_node(Box, lambda box: (box._inside, None), lambda _, inside: Box(*inside))
class Scaled(Box): pass
jax.tree_util.register_pytree_node(Scaled, lambda box: (box._inside, 0.5), lambda _, inside: Scaled(*inside))
@dataclasses.dataclass
class Plain:
    array: object
params = {name: spread(whole * ord(name), "hosts") for name in "abcd"[rank:] + "abcd"[:rank]}
tree = [
    State(params, (Moments(spread(whole.astype(jnp.bfloat16), "hosts", "chips")), None)),
    Box(spread(np.array(7)), spread(np.zeros((0, 4)))),
    Plain(spread(whole > 5, "hosts")),
    jax.jit(lambda: jax.random.key(3), out_shardings=NamedSharding(mesh, P()))(),
    jnp.arange(3),
    jnp.float32,
    Scaled(1, 2),
]""")
    cell = notebook.run("""%pxpull tree
state, (scalar, empty), plain, key, local, kind, _ = tree
assert state.layout[0].name == "A" and state.layout[1] == ([2], np.float32)
assert all(np.array_equal(state.params[name], whole * ord(name)) for name in "abcd")
assert type(state).__name__ == "State" and state.name == "adam" and state.moments[1] is None
mu = state.moments[0].mu
assert mu.dtype.name == "bfloat16" and np.array_equal(mu, whole.astype(mu.dtype))
assert (scalar.shape, scalar, empty.shape) == ((), 7, (0, 4)) and np.array_equal(plain.array, whole > 5)
assert list(key) == [0, 3] and list(local) == [0, 1, 2] and kind is np.float32
part = %pxpull tree[0].params['b']
assert np.array_equal(part, state.params['b'])""")
    assert cell.text == "Warning: `tree` came without these static fields: `State.apply`, those of `Scaled`.\n"


def test_arrays_of_one_host_are_compared_like_any_value(notebook):
    notebook.px("mixed = {'own': jnp.full(2, rank), 'shared': spread(whole, 'hosts')}")
    notebook.run(
        "%pxpull mixed\nassert [each['own'][0] for each in mixed] == [0, 1, 2, 3]\n"
        "assert all(np.array_equal(each['shared'], whole) for each in mixed)"
    )


def test_replicas_travel_once(hosts):
    hosts.run("x = [spread(whole), spread(whole, 'chips')]")
    call, fetched = hosts._caller(None), []

    def counting(name, *arguments, **options):
        answers = call(name, *arguments, **options)
        fetched.extend(len(b) * len(a.ranks) for a in answers for b in a.buffers if name == "pull.fetch")
        return answers

    pulled = pull.pull(counting, "x", force=False).value
    assert sum(fetched) == sum(array.nbytes for array in pulled) == 2 * 64 * 32 * 4


def test_shards_are_pulled_beside_a_client_that_deletes_them(hosts):
    call = hosts._caller(None)

    def overtaken(name, *arguments, **options):
        hosts.run("x = spread(whole, 'hosts')" if name == "pull.offer" else "x.delete()")
        return call(name, *arguments, **options)

    assert pull.pull(overtaken, "x", force=False).value.sum() == sum(range(64 * 32))


def test_a_pull_needs_no_other_host(hosts):
    hosts.run("x = spread(whole, 'chips')")
    frozen = hosts.status()["hosts"][3]["worker_pid"]
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert hosts.pull("x", targets=1).sum() == sum(range(64 * 32))
    finally:
        os.kill(frozen, signal.SIGCONT)
        # A heartbeat may have seen it frozen, and only the next takes that back.
        wait_for(lambda: hosts.status()["hosts"][3]["state"] == "idle", "rank 3 to be back")


def test_what_cannot_be_pulled_says_why(notebook, hosts, monkeypatch):
    notebook.px("x = spread(whole, 'hosts'); gone = spread(whole); gone.delete(); odd = x if rank else 1")
    for line, words in {
        "-t 0-2 x": "the array `x` of float32[64, 32] can't be assembled from the shards that [0-2] have",
        "odd": "can't be assembled",
        "x[[0, 1]]": "a pull computes nothing",
        "x.T": "a pull computes nothing",
        "gone": "deleted, or donated",
        "jax.nn.softmax": "would import JAX in the notebook",
    }.items():
        assert words in notebook.run(f"%pxpull {line}", status="error").text
    monkeypatch.setattr(pull, "LIMIT", 8000)
    with pytest.raises(tpukernel.Error, match="8 KiB into the notebook"):
        hosts.pull("x")


def test_a_sync_reaches_functions_that_were_already_compiled(hosts, tmp_path):
    source = "import jax\ndef plain(x): return x * {0}\n@jax.jit\ndef jitted(x): return x * {0}"
    check = "assert [int(f(1)) for f in held] == [{0}, {0}]"
    (tmp_path / "compiled.py").write_text(source.format(2))
    hosts.sync(tmp_path)
    hosts.run("import compiled; held = [jax.jit(compiled.plain), compiled.jitted]\n" + check.format(2))
    (tmp_path / "compiled.py").write_text(source.format(3))
    hosts.sync(tmp_path)
    hosts.run(check.format(3))


def test_a_jax_array_of_the_notebook_arrives_as_numpy(jax_slice):
    with Kernel(jax_slice) as kernel:
        kernel.run(
            "%load_ext tpukernel\nimport jax\na = jax.numpy.arange(3)\nf = jax.jit(lambda x: x + rank)\n%pxpush a f"
        )
        kernel.px("assert type(a) is np.ndarray and a.flags.writeable and f(a)[2] == 2 + rank")
