"""`%pxshow`, parts of arrays and sharded pushes, against NumPy on the whole array."""

import math
import random
import re

import ml_dtypes
import numpy as np
import pytest
from notebook_user import shown
from pictures import pictures, report, titles

import tpukernel
from tpukernel.transfer import pull, scatter

RANK_OF_PROCESS = [1, 3, 0, 2]
DTYPES = ["float32", ml_dtypes.bfloat16, "float16", "int32", "uint8", "bool", "complex64", ml_dtypes.float8_e4m3fn]
SPLITS = {None: 1, "hosts": 4, "chips": 2, ("hosts", "chips"): 8, ("chips", "hosts"): 8}


def draw_array(seed):
    """An array, and the axes of a sharding that splits it evenly."""
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    axes = dice.choice([["hosts", "chips"], [("hosts", "chips")], [("chips", "hosts")], ["hosts"], ["chips"], []])
    axes += [None] * dice.randint(0, 2)
    dice.shuffle(axes)
    shape = [SPLITS[axis] * dice.choice([1, 2, 3, 19]) for axis in axes]
    dtype = np.dtype(DTYPES[seed % len(DTYPES)])
    if dtype.kind in "biu":
        return np.asarray(numbers.integers(0, 2 if dtype.kind == "b" else 200, shape).astype(dtype)), axes
    whole = np.array(numbers.normal(dice.choice([0, 5]), dice.choice([0.01, 3]), shape).astype(dtype))
    if whole.size > 4 and dice.random() < 0.5:
        whole.flat[numbers.integers(0, whole.size, 2)] = np.nan, -np.inf
    return whole, axes


def draw_index(dice, shape):
    def one(length):
        ends = [dice.choice(["", dice.randint(-length - 1, length + 1)]) for _ in range(2)]
        part = f"{ends[0]}:{ends[1]}:{dice.choice([1, 1, 2, 5, -1, -3])}"
        return dice.choice([str(dice.randrange(-length, length)), part, part, ":", "::-2"])

    named = dice.randint(0, len(shape))
    parts = dice.choice([[*map(one, shape[:named])], ["...", *map(one, shape[len(shape) - named :])]])
    parts.insert(dice.randint(0, len(parts)), dice.choice(["None"] if "..." in parts or not parts else ["None", ""]))
    return f"[{', '.join(filter(None, parts))}]"


def push(hosts, axes, **values):
    hosts.push(values, sharding=f"NamedSharding(mesh, P(*{axes}))")


def launches(hosts):
    return [host["launches"] for host in hosts.status()["hosts"]]


def assert_shows(hosts, expression, whole):
    text, html = report(hosts, "%pxshow", expression=[expression])
    assert text.startswith(f"{expression}: {whole.dtype}{list(whole.shape)}"), text
    reals = np.abs(whole.astype("complex128")) if whole.dtype.kind == "c" else whole.astype("float64")
    finite = np.asarray(reals)[np.isfinite(reals)]
    if finite.size < whole.size:
        assert f"{np.isnan(reals).sum()} NaN and {np.isinf(reals).sum()} infinite" in text
        assert f"first is at {np.argwhere(~np.isfinite(reals))[0].tolist()}" in text
    else:
        assert "no NaN" in text
    if not finite.size:
        return
    figures = re.search(r"min (\S+), max (\S+), mean (\S+), norm (\S+),.*\n(?:At .*\n)?(.*)", text)
    expected = [finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite)]
    assert list(map(float, figures.groups()[:4])) == pytest.approx(expected, rel=1e-5, abs=1e-12)
    first_row, printed = whole[(*[0] * (whole.ndim - 1), ...)].reshape(-1), figures[5].split()
    for text, value in [(printed[0], first_row[0].item()), (printed[-1], first_row[-1].item())]:
        assert text == (f"{value:.6g}" if isinstance(value, float | complex) else str(value))
    if finite.min() < finite.max():
        bins = [re.split(" to |: ", title) for title in titles(pictures(html)["Histogram"])]
        counts = [((finite >= float(low)) & (finite < float(high))).sum() for low, high, _ in bins]
        assert counts == [int(count) for *_, count in bins] and sum(counts) == finite.size


@pytest.mark.parametrize("seed", range(40))
def test_values_statistics_and_slices_equal_numpys(hosts, seed):
    (whole, axes), dice, before = draw_array(seed), random.Random(seed), launches(hosts)
    push(hosts, axes, drawn=whole)
    hosts.push({"expected": whole})
    hosts.run(
        f"assert drawn.sharding.spec == P(*{axes}) and drawn.dtype == expected.dtype\n"
        "assert all(np.asarray(s.data).tobytes() == expected[s.index].tobytes() for s in drawn.addressable_shards)"
    )
    assert_shows(hosts, "drawn", whole)
    for index in (draw_index(dice, whole.shape) for _ in range(3)):
        pulled, part = hosts.pull(f"drawn{index}"), np.asarray(eval(f"whole{index}"))
        assert (pulled.dtype, pulled.shape, pulled.tobytes()) == (part.dtype, part.shape, part.tobytes()), index
        assert_shows(hosts, f"drawn{index}", part)
    if part.size and "None" not in index:
        index += draw_index(dice, part.shape)
        pulled, part = hosts.pull(f"drawn{index}"), np.asarray(eval(f"whole{index}"))
        assert (pulled.shape, pulled.tobytes()) == (part.shape, part.tobytes()), index
    assert launches(hosts) == before


def test_the_pictures_show_ranks_not_process_indexes_and_where_the_values_are(hosts):
    whole = np.zeros((3, 4000, 1280), "float32")
    whole[:, :500, 640:], whole[1, 3999, 0] = 8, np.nan
    push(hosts, [None, "hosts"], large=whole)
    assert_shows(hosts, "large", whole)
    text, html = report(hosts, "%pxshow", expression=["large"])
    assert f"1 NaN and 0 infinite, on rank {RANK_OF_PROCESS[3]}." in text and "each element on 2 devices" in text
    assert titles(pictures(html)["Ranks that hold each part"]) == [
        f"[{rank}] holds {1000 * process}:{1000 * process + 1000} of axis 1, 0:1280 of axis 2"
        for process, rank in enumerate(RANK_OF_PROCESS)
    ]
    rows = ["." * 32 + "@" * 32, *["." * 64] * 6, "!" + "." * 63]
    assert "from . at 0 to @ at 8, and ! where not finite:\n" + "".join(f"  {row}\n" for row in rows) in text
    assert len(html) < 100_000
    before = launches(hosts)
    assert f"infinite, on rank {RANK_OF_PROCESS[3]}. The first is at [8, 0]" in hosts.show("large[1][-9:]")
    assert launches(hosts) == before
    assert "only the 50% of it that is on ranks 0-1" in hosts.show("large", targets="0-1")
    hosts.run("del large")


def test_only_the_elements_that_are_needed_travel(hosts):
    whole, moved = np.arange(4096 * 64, dtype="float32").reshape(4096, 64), []

    def counting(targets):
        def call(name, arguments, buffers=(), **options):
            answers = inner(name, arguments, buffers, **options)
            sent = sum(memoryview(each).nbytes for each in buffers) * (1 if targets else 4)
            moved.append(sent + sum(each.nbytes for answer in answers for each in answer.buffers))
            return answers

        inner = hosts._caller(targets)
        return call

    scatter.scatter(counting, None, {"rows": whole}, "NamedSharding(mesh, P('hosts'))")
    assert whole.nbytes <= sum(moved) < whole.nbytes + 4096
    moved.clear()
    assert (pull.pull(counting(None), "rows[1023:1025, ::4]", False).value == whole[1023:1025, ::4]).all()
    assert sum(moved) < 2048


def test_hosts_that_disagree_are_never_shown_as_one(hosts):
    hosts.run(
        "own = jnp.full((4, 4), np.nan if rank == 3 else 1.0 + (rank == 1))\nsame = np.eye(3)\n"
        "split = spread(np.full(8, 1.0 + (rank == 2), 'float32'))\nodd = np.zeros(2 + (rank == 1))"
    )
    text = hosts.show("own")
    assert re.search(r"\[3\] .*16 NaN.*\n\[0,2\] +1 +1 +1 +4\n\[1\] +2 +2 +2 +8\n", text), text
    assert "equal on ranks 0-3" in hosts.show("same")
    assert "replicas differ on rank 2" in hosts.show("split")
    assert re.search(r"float64\[3\].*only on rank 1", hosts.show("odd"))
    with pytest.raises(tpukernel.Error, match=r"replicas .* differ between ranks \[0-1,3\] and \[2\]"):
        hosts.pull("split[:2]")
    assert hosts.pull("own[0, :1]", targets="0-1") == [[1.0], [2.0]]


def test_a_pytree_is_a_table_that_marks_what_is_large_and_replicated(either_kernel):
    either_kernel.cell(
        "gone = spread(np.ones(8, 'float32')); gone.delete()\n"
        "tree = {'<b>': spread(np.full((512, 512), 2, 'float32')), 'key': jax.random.key(0), 'gone': gone, 'n': 3,\n"
        "        'layers': [spread(np.full((512, 512), np.nan, 'float32'), 'hosts'), spread(np.ones(4, 'float32'))]}"
    )
    cell = either_kernel.run("%pxshow tree")
    rows = {line.split()[0]: line for line in cell.text.splitlines()}
    assert re.search(r"float32\[512, 512\] +1 MiB +P\(\) +1024 +1 MiB +replicated on 8 devices$", rows["['<b>']"])
    assert re.search(r"P\('hosts'\) +- +256 KiB +262144 NaN$", rows["['layers'][0]"])
    assert rows["['layers'][1]"].endswith("16 B") and "deleted" in rows["['gone']"] and "uint32[2]" in rows["['key']"]
    assert "Not finite: tree['layers'][0]." in cell.text
    (html,) = shown(cell, "text/html")
    assert "<b>" not in html and "<script" not in html
    assert "min 3, max 3" in either_kernel.run("%pxshow tree['<b>'] + 1").text
    assert "`%pxshow NAME`" in either_kernel.cell("np.asarray(tree['layers'][0])", status="error").text
    either_kernel.cell("del tree")


def test_a_nan_that_is_a_plain_number_is_found_in_a_pytree(hosts):
    hosts.run("logged = {'rate': 0.5, 'w': np.ones(2), 'loss': float('nan')}")
    assert "Not finite: logged['loss']." in hosts.show("logged")


def test_tied_weights_count_once(hosts):
    hosts.run(
        "embed, local = spread(np.ones((8, 8), 'float32'), 'hosts'), np.ones(10, 'float32')\n"
        "tied = {'embed': embed, 'head': embed, 'equal': embed + 0, 'a': local, 'b': local[:], 'half': local[:5]}"
    )
    heading, *lines = hosts.show("tied").splitlines()
    assert heading.startswith("tied: 4 arrays, 143 elements, 572 B")
    same = {line.split()[0]: line.split()[-1] for line in lines if "the same array as" in line}
    assert same == {"['head']": "['embed']", "['b']": "['a']"}


def test_shards_that_are_equal_each_count(hosts):
    hosts.run("ones = [spread(np.ones((8, 8), 'float32'), ('hosts', 'chips'))]")
    assert re.search(r"P\(\('hosts', 'chips'\)\) +8 +32 B\n", hosts.show("ones"))


def test_a_flax_module_is_shown_and_sliced(hosts):
    hosts.run(
        "from flax import nnx\nmodel = nnx.Linear(4, 8, rngs=nnx.Rngs(0))\n"
        "model.kernel = nnx.Param(spread(np.arange(32, dtype='float32').reshape(4, 8), 'hosts'))"
    )
    assert re.search(rf"kernel.* float32\[4, 8\] .*P\('hosts'\) +{math.sqrt(10416):.4g}", hosts.show("model"))
    assert "min 0, max 31" in hosts.show("model.kernel")
    assert hosts.pull("model.kernel[3, -2:]").tolist() == [30, 31]


def test_a_pytree_is_pushed_by_one_spec_or_by_a_tree_of_them(hosts, capsys):
    tree = {"w": np.arange(16.0).reshape(8, 2), "more": [np.arange(4, dtype="int8"), "text"], "rate": 0.5}
    with pytest.raises(tpukernel.CellError, match="the hosts have none"):
        hosts.push({"state": tree}, sharding="P('hosts')")
    hosts.run("(jax.set_mesh if hasattr(jax, 'set_mesh') else jax.sharding.set_mesh)(mesh);")
    try:
        hosts.push({"state": tree}, sharding="P('hosts')")
        assert "`state['w']` went from float64 to float32" in capsys.readouterr().err
        hosts.run("assert float(state['w'].sum()) == 120 and state['more'][1] == 'text' and state['rate'] == 0.5")
        hosts.push({"state": tree}, sharding="{'w': P(None, 'chips'), 'more': P()}")
        hosts.run("assert state['w'].sharding.spec == P(None, 'chips') and state['more'][0].is_fully_replicated")
    finally:
        hosts.run("(jax.set_mesh if hasattr(jax, 'set_mesh') else jax.sharding.set_mesh)(None);")


def test_bad_input_is_named_and_changes_nothing(hosts):
    hosts.run("kept = 1; square = spread(np.eye(4, dtype='float32'), 'hosts')")
    split = "NamedSharding(mesh, P('hosts'))"
    for value, sharding, targets, words in [
        (np.ones(6), split, None, "axis 0 of `kept` has 6 elements, which 'hosts' can't split evenly into 4"),
        (np.full(4, 2**31), split, None, "holds 2147483648, and on the hosts it would be int32"),
        (np.array(1.0), split, None, "too few axes"),
        (np.array(["a"] * 4), split, None, "JAX has no arrays of"),
        ([1, 2], split, None, "holds no array"),
        (np.ones(4), "nonsense", None, "NameError"),
        ([np.ones(4)] * 2, f"[{split}, NamedSharding(mesh, P())]", None, "one array with two shardings"),
        (np.ones(4), "3", None, "not a sharding"),
        (np.ones(4), split, "0-1", r"also spans JAX's processes \[1,3\]"),
        (np.ones(4), "NamedSharding(mesh, P('hosts' if rank else None))", None, r"not the same on \[0\] and"),
    ]:
        with pytest.raises(tpukernel.Error, match=words):
            hosts.push({"kept": value}, targets, sharding=sharding)
    assert hosts.pull("kept") == 1
    for expression, words in {
        "square[4]": "does not fit",
        "absent": "not defined",
        "1 +": "not an",
        "'a'": "no array",
        "np.ma.masked_equal([1, 2], 2)": "masked",
    }.items():
        with pytest.raises(tpukernel.CellError, match=words):
            hosts.show(expression)


def test_a_running_loops_variables_are_shown_and_pulled(owner, hosts, training):
    text = hosts.show("weights", now=True)
    least, most = re.search(r"min (\S+), max (\S+),", text).groups()
    assert least == most and float(least) > 0
    part = hosts.pull("weights[::2, 0]", now=True)
    assert part.shape == (4,) and len(set(part)) == 1 and part[0] >= float(least)
    assert re.search(r"\nweights +1 +128 B +16 B", owner("mem", "--now").stdout)
