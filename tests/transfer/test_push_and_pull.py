"""Values between a notebook and hosts that don't use JAX."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from IPython.lib.pretty import pretty
from local_slice import WITH_RANK

import tpukernel
from tpukernel.transfer import pull, push

ARRAYS = {
    "small": lambda: np.arange(5),
    "large": lambda: np.arange(1 << 20, dtype=np.float32).reshape(1024, -1),
    "read-only": lambda: np.frombuffer(bytes(range(256)) * 4096, np.uint16),
    "transposed": lambda: np.arange(1 << 16).reshape(128, -1).T,
    "strided": lambda: np.arange(1 << 17)[::2],
    "bfloat16": lambda: np.arange(1 << 16).astype(ml_dtypes.bfloat16),
    "dates": lambda: np.arange(1 << 14).astype("datetime64[s]"),
    "records": lambda: np.array([(1, 2.5)], dtype=[("a", "i4"), ("b", "f8")]),
    "objects": lambda: np.array([{"a": 1}, None]),
    "scalar": lambda: np.array(3.5),
    "empty": lambda: np.zeros((0, 3)),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_an_array_goes_and_returns_unchanged_and_writable(hosts, kind):
    array = ARRAYS[kind]()
    hosts.push({"array": array})
    hosts.run("assert array.flags.writeable and array.flags.aligned")
    back = hosts.pull("array")
    assert (back.dtype, back.shape, back.flags.writeable) == (array.dtype, array.shape, True)
    assert np.array_equal(back, array)


def test_large_values_are_packed_without_a_copy():
    array, data = ARRAYS["read-only"](), bytes(2 << 20)
    packer = push._pack({"array": array, "data": data}, {})
    assert np.shares_memory(np.asarray(packer.buffers[0]), array)
    assert any(piece is data for piece in packer.stream)


def test_many_small_arrays_are_not_all_copied_and_still_go_and_return(hosts):
    examples = [np.full(1000, number) for number in range(3000)]
    assert sum(map(len, push._pack({"examples": examples}, {}).stream)) < 5 << 20
    hosts.push({"examples": examples})
    hosts.run("for each in examples: each += 1")
    assert np.array_equal(hosts.pull("examples"), np.array(examples) + 1)
    hosts.run("del examples")


def test_a_push_is_one_cell_and_each_host_has_its_own_copy(hosts):
    shared, before = np.zeros(1 << 18), hosts.run("pass").number
    hosts.push({"a": shared, "b": [shared], "data": b"x" * (3 << 20), "text": "é" * (1 << 20)})
    cell = hosts.run(WITH_RANK + "a += rank; assert b[0] is a and data == b'x' * (3 << 20) and text == 'é' * (1 << 20)")
    assert cell.number == before + 2
    assert [array[-1] for array in hosts.pull("a")] == [0, 1, 2, 3]


def test_a_push_that_fails_changes_nothing(hosts):
    hosts.push({"kept": 1})
    with pytest.raises(tpukernel.Error, match=r"nothing was pushed: `bad` can't be pickled.*generator"):
        hosts.push({"kept": 2, "bad": (n for n in [])})
    with pytest.raises(tpukernel.CellError, match="`local` needs the module `test_push_and_pull`"):
        hosts.push({"kept": 2, "new": 3, "local": [test_a_push_that_fails_changes_nothing]})
    with pytest.raises(tpukernel.Error, match="'a b' is not a variable's name"):
        hosts.push({"a b": 1})
    hosts.run("assert kept == 1 and 'new' not in globals() and 'local' not in globals()")


def test_a_push_that_no_hosts_memory_holds_is_refused_before_it_travels(hosts):
    untouched = np.zeros(1 << 30, np.uint8)
    with pytest.raises(tpukernel.Error, match=r"no room for the data: it takes 4096\.0 GiB more, and .* are free"):
        hosts.push({"huge": [untouched.view() for _ in range(4096)]})
    hosts.run("assert 'huge' not in globals()")


def test_targets(hosts):
    hosts.push({"where": "all"})
    hosts.push({"where": "odd"}, targets=[1, 3])
    assert hosts.pull("where") == ["all", "odd", "all", "odd"]
    assert hosts.pull("where", targets="1,3") == "odd"
    assert hosts.pull("where", targets=[2, 1]) == ["odd", "all"]


def test_pushed_functions_use_the_hosts_globals_and_never_replace_them(notebook):
    notebook.px(WITH_RANK + "scale = 10 * rank; same = 'equal'")
    notebook.run(
        "import math, threading\nscale = threading.Lock(); offset = 1; same = 'equal'\n"
        "def helper(): return offset + math.floor(0.5)\n"
        "def f():\n    global calls\n    calls = same\n    return scale + helper()"
    )
    assert notebook.run("%pxpush f").text == (
        "[0-3] Also pushed `helper`, `offset`, which the pushed code uses.\n"
        "[0-3] The pushed code uses the hosts' own `scale`. `%pxpush scale` sends the notebook's.\n"
    )
    notebook.px("assert f() == 10 * rank + 1 and calls == 'equal'\nscale = offset = 5\nassert f() == 10")
    notebook.run("def helper(): return offset * 100\n%pxpush f")
    notebook.px("assert f() == 505\ndef helper(): return -5")
    assert "the hosts' own `helper`" in notebook.run("%pxpush f").text
    notebook.px("assert f() == 0")


def test_classes_go_and_their_instances_return(notebook):
    notebook.run(
        "import dataclasses, fractions, functools\n"
        "@dataclasses.dataclass\nclass Point:\n    x: int\n"
        "    def __setstate__(self, state): self.x = int(fractions.Fraction(state['x']))\n"
        "@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "point, method = Point(7), Point.__setstate__\n%pxpush point, Point fib"
    )
    notebook.px("assert isinstance(point, Point)\npoint = Point(point.x + fib(50))")
    notebook.run("%pxpull point\nassert point == Point(12586269032) and Point.__setstate__ is method")


def test_a_pushed_functions_traceback_shows_its_source(notebook):
    notebook.run("def fails():\n    return 1 / 0  # from the notebook\n%pxpush fails")
    assert "# from the notebook" in notebook.px("fails()", status="error").text


def test_a_name_error_suggests_a_push_only_of_what_the_notebook_has(notebook):
    notebook.run("only_here = 1")
    cell = notebook.px("only_here + 1", status="error")
    assert cell.text.endswith("hint: the notebook has `only_here`; `%pxpush only_here` sends it to the hosts\n")
    assert "pxpush" not in notebook.px("nowhere + 1", status="error").text
    assert "the notebook has no variable `nowhere`" in notebook.run("%pxpush only_here nowhere", status="error").text


def test_the_pull_magic_sets_the_name_or_what_it_is_assigned_to(notebook):
    notebook.px(WITH_RANK + "x = 42; d = {'a key': [rank, 5]}")
    notebook.run("x = 'mine'\ny, five = %pxpull x d['a key'][-1]\nassert (x, y, five) == ('mine', 42, 5)")
    assert notebook.run("%pxpull x").text == "42\n"
    cell = notebook.run("%pxpull -t 1-3 rank\nassert (x, rank) == (42, [1, 2, 3])")
    assert cell.text == "`rank` differs between hosts, so it is a list, for ranks [1-3]\n"


def test_a_timed_pull_sets_only_what_it_is_assigned_to(notebook):
    notebook.px("timed = 1")
    notebook.run("timed = 'mine'\n%time copy = %pxpull timed\nassert (timed, copy) == ('mine', 1)")
    notebook.run("%time %pxpull timed\nassert timed == 1")


CLASSES = """
import collections, dataclasses, enum, typing, numpy as np
class Colour(enum.Enum): RED = 1
class Pair(typing.NamedTuple): a: int
@dataclasses.dataclass
class Config:
    value: object = 0
    @property
    def twice(self): return 2 * self.value
class Slots:
    __slots__ = ('value',)
    def __init__(self, value): self.value = value
def cycle(value):
    made = [value]; made.append(made); return made
"""
KEYS = "'abcd'[rank:] + 'abcd'[:rank]"


@pytest.mark.parametrize(
    "value",
    [
        "{str(n) for n in range(50)}",
        f"{{key: np.full(9000, np.nan) for key in {KEYS}}}",
        "['ab' * 50] * 2 if rank else ['ab' * 50, ''.join(['ab'] * 50)]",
        "Config(float('nan'))",
        "[Colour.RED, Pair(1), Slots(1), cycle]",
        f"cycle(dict.fromkeys({KEYS}))",
        "Config({Slots(n) for n in range(20)})",
        f"collections.defaultdict(int, dict.fromkeys({KEYS}, 1))",
    ],
)
def test_equal_values_are_one_however_they_pickle(hosts, value):
    hosts.run(f"{WITH_RANK}{CLASSES}value = {{'is': {value}}}")
    assert isinstance(hosts.pull("value"), dict)


@pytest.mark.parametrize(
    "value",
    [
        "[1, 1, 1.0, 1][rank]",
        "{[1, 1, True, 1][rank]}",
        "{[1, 1, 1.0, 1][rank]: 0}",
        "np.arange(100_000) == 99_999 * (rank == 2)",
        "np.zeros(2, 'i4' if rank else 'f4')",
        "Config(rank)",
        "Slots(rank)",
        "cycle(rank)",
        "lambda: rank",
        f"collections.OrderedDict.fromkeys({KEYS})",
    ],
)
def test_values_that_differ_at_all_are_a_list(hosts, value):
    hosts.run(f"{WITH_RANK}{CLASSES}value = {{'is': {value}}}")
    assert [list(each) for each in hosts.pull("value")] == [["is"]] * 4


def test_differing_values_come_as_a_list_that_says_so(hosts):
    hosts.run(WITH_RANK + "alike = [1, 3]")
    alike, differing = hosts.pull("alike", "1,3"), hosts.pull("rank", "1,3")
    assert alike == differing and type(alike) is list and type(differing) is tpukernel.PerHost
    assert differing.ranks == [1, 3] and repr(differing) == pretty(differing) == "PerHost([1, 3], ranks=[1, 3])"
    assert pickle.loads(pickle.dumps(differing)).ranks == [1, 3]
    hosts.push({"returned": differing})
    hosts.run("assert returned == alike")


def test_equal_arrays_travel_once_in_batches_and_share_no_memory(hosts, monkeypatch):
    monkeypatch.setattr(pull, "BATCH", 300_000)
    hosts.run("import numpy as np; pair = [np.arange(100_000), np.arange(100_000)]")
    call, received = hosts._caller(None), []

    def counting(*arguments, **options):
        answers = call(*arguments, **options)
        received.append(sum(len(buffer) * len(answer.ranks) for answer in answers for buffer in answer.buffers))
        return answers

    first, second = pull.pull(counting, "pair", force=False).value
    assert max(received) <= 300_000 and 800_000 < sum(received) < 801_000
    first += 1
    assert np.array_equal(second, np.arange(100_000))


def test_a_cell_in_the_middle_of_a_pull_does_not_tear_it(hosts, monkeypatch):
    monkeypatch.setattr(pull, "BATCH", 300_000)
    hosts.run("import numpy as np; changing = np.zeros(100_000)")
    call, names = hosts._caller(None), []

    def interrupted(name, *arguments, **options):
        names.append(name)
        if len(names) == 3:
            hosts.run("changing += 1")
        return call(name, *arguments, **options)

    assert set(pull.pull(interrupted, "changing", force=False).value) == {1}


def test_a_pull_beside_a_busy_client_gives_the_value_of_one_moment(hosts, monkeypatch):
    monkeypatch.setattr(pull, "BATCH", 300_000)
    hosts.run("import numpy as np; changing = np.zeros(100_000)")
    call = hosts._caller(None)

    def overtaken(*arguments, **options):
        hosts.run("changing += 1")
        return call(*arguments, **options)

    assert len(set(pull.pull(overtaken, "changing", force=False).value)) == 1


def test_a_large_pull_needs_the_flag(notebook, hosts, monkeypatch):
    notebook.px("import numpy as np; huge = np.broadcast_to(0.0, 1 << 28)")
    text = notebook.run("%pxpull huge", status="error").text
    assert "2 GiB into the notebook, and the limit is 1 GiB" in text and "`%pxpull --force huge`" in text
    # What counts is the sum over the hosts that differ.
    monkeypatch.setattr(pull, "LIMIT", 1 << 20)
    hosts.run(WITH_RANK + "alike, each = np.ones(100_000), np.full(100_000, rank)")
    assert hosts.pull("alike").sum() == 100_000
    with pytest.raises(tpukernel.Error, match=r"3\.05 MiB"):
        hosts.pull("each")
    assert [array[0] for array in hosts.pull("each", force=True)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("some", r"\[1-3\] name 'some' is not defined"),
        ("lock", "can't pull `lock`: cannot pickle"),
        ("lock.nothing", "no attribute 'nothing'"),
        ("print(1)", "a pull computes nothing"),
        ("", "is not a variable"),
    ],
)
def test_a_pull_that_fails_says_why(hosts, name, words):
    hosts.run(WITH_RANK + "lock = __import__('threading').Lock()\nif rank == 0: some = 1")
    with pytest.raises(tpukernel.CellError, match=words):
        hosts.pull(name)
