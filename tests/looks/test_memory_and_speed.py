"""`%pxmem`, `--plot` and profiles."""

import json
import re

import pytest
from local_slice import until_file, wait_for
from notebook_user import shown
from pictures import pictures

import tpukernel

MIB = "spread(np.ones((1024, {} * 1024), 'float32'), 'hosts')"


def holders(text):
    """What each holds of a device, for those with a MiB or more."""
    return dict(re.findall(r"(?m)^(\S.*?)  +\d+ +\S+ MiB +(\S+ MiB.*?)  ", text))


def test_memory_is_listed_by_holder_and_what_only_history_holds_is_freed(hosts, either_kernel):
    run, mem = either_kernel.cell, lambda flags="": either_kernel.run(f"%pxmem {flags}").text
    run("globals().pop('_', None);")  # IPython leaves `_` alone once a loop has set it.
    run(f"params = {{'w': {MIB.format(3)}}}; alias = params['w']; shard = alias.addressable_data(0)")
    run(f"lonely = jnp.ones(1 << 18) if rank == 1 else None\nold = {MIB.format(2)}\nold")
    run("del old; 'precious'")
    run(f"def fail():\n    local = {MIB.format(4)}\n    1 / 0\nfail()", status="error")
    text = mem()
    found = holders(text)
    assert list(found.values()) == ["4 MiB", "3 MiB", "2 MiB", "1 MiB on rank 1"], text
    assert re.fullmatch(r"the last traceback\|params \(also alias, shard\)\|Out\[\d+\].*\|lonely", "|".join(found))
    assert "The fullest is rank 1" in text

    text = mem("--free")
    assert "Freed 48 MiB" in text and list(holders(text).values()) == ["3 MiB", "1 MiB on rank 1"], text
    run("assert 'precious' in [each for each in Out.values() if type(each) is str]; 7")
    run("assert _ == 7 and not any(each.shape in [(1024, 2048), (1024, 4096)] for each in jax.live_arrays())")
    assert "Freed nothing" in mem("--free")

    error = run("jnp.zeros(1 << 46).block_until_ready()", status="error").text
    assert re.search(r"hold the most:\n +3.0 MiB  params\n", error) and "`%pxmem`" in error
    run("del params, alias, shard, lonely")
    assert not holders(mem())


def chart(cell):
    (output,) = [output["data"] for output in cell.outputs if "text/html" in output.get("data", {})]
    return output["text/plain"], output["text/html"]


def test_a_million_steps_make_a_small_chart_that_keeps_a_spike(hosts):
    code = "for step in range(1_000_000):\n    loss = 50 if step == 654_321 else 1.0\n    if step % 2: continue\n"
    text, html = chart(hosts.run(code, targets=0, plot="loss", quiet=True))
    assert text.startswith("1,000,000 steps, ") and "loss: last 1, min 1, max 50\n" in text
    assert re.fullmatch("▁{31,33}█▁{15,17}", text.split()[-1]) and len(html) < 20_000
    (svg,) = pictures(html).values()
    heights = [point.split(",")[1] for point in svg.find("{*}polygon").get("points").split()]
    assert len(set(heights)) == 2 and heights.count(min(heights, key=float)) == 1


def test_the_chart_is_live_and_stays_and_hosts_that_differ_are_a_band(either_kernel, tmp_path):
    code = (
        "w, lr = spread(np.zeros(8, 'float32'), 'hosts'), 0.5\nfor step in range(20):\n"
        "    w, loss = jax.block_until_ready(advance(w))\n"
        "    own = {'x': np.nan if (rank, step) == (3, 15) else rank}\n"
        f"    if step == 10:\n        {until_file(tmp_path / 'go')}"
    )
    cell = either_kernel.begin(code, "--plot loss,lr,own['x'],typo,w")
    cell.wait_for("loss: last 9, min 0, max 9").wait_for("10 steps, ")
    assert cell.reply is None
    (tmp_path / "go").touch()
    text, html = chart(cell.wait())
    assert cell.status == "ok" and re.match(r"20 steps, \S+ steps/s \(the loop at line 2\)", text)
    assert "loss: last 19, min 0, max 19\n" in text and "lr: last 0.5, min 0.5, max 0.5\n" in text
    assert "own['x']: last 0..3, min 0, max 3, hosts differ" in text
    assert "`own['x']` was first not finite at step 15, on rank 3." in text
    assert "has set `typo`" in text and "`w` has the shape (8,)" in text
    assert [len(svg.findall("{*}polygon")) for svg in pictures(html).values()] == [0, 0, 1]
    assert chart(either_kernel.run("%pxresult"))[0] == text


def test_a_cell_that_nobody_waits_for_has_its_chart_too(either_kernel, tmp_path):
    cell = either_kernel.cell(f"{until_file(tmp_path / 'go')}for loss in range(5): pass", "--noblock --plot loss")
    (tmp_path / "go").touch()
    cell.wait_for("loss: last 4")
    assert len(shown(cell, "text/html")) == 1


def test_loops_in_functions_are_drawn_and_the_functions_stay_as_they_were(hosts):
    hosts.run(
        "def evaluate():\n    for loss in (100, 200): pass\n"
        "@jax.jit\ndef traced(x):\n    for _ in range(3): loss = x * 2\n    return loss\n"
        "class Trainer:\n    def fit(self):\n        for step in range(9):\n            loss = traced(step)\n"
        "            if step == 6: return evaluate()\n"
        "codes = evaluate.__code__, Trainer.fit.__code__"
    )
    code = "def later():\n    while True:\n        loss = -1\n        break\nTrainer().fit(); later()"
    text, _ = chart(hosts.run(code, plot="loss", quiet=True))
    drawn = {
        name: (steps, last) for steps, name, last in re.findall(r"(\d+) step.* in (\w+)\)\nloss: last (\S+),", text)
    }
    assert drawn == {"fit": ("7", "12"), "evaluate": ("2", "200"), "later": ("1", "-1")}, text
    hosts.run("assert codes == (evaluate.__code__, Trainer.fit.__code__) and not later.__code__.co_names")
    with pytest.raises(tpukernel.CellError, match="did not run"):
        hosts.run("1 / 0", plot="float(loss)")


def test_each_variable_is_drawn_by_the_loop_that_sets_it(hosts, tmp_path):
    def drawn(code, names):
        text, _ = chart(hosts.run(code, plot=names, quiet=True))
        return re.findall(r"(\d+) steps?,.* at (.*)\)|(\S+): last (\S+),", text)

    hosts.run(
        "loss = 99\ndef epoch():\n    for loss in (1, 2): pass\ndef call():\n    global seen; seen = time.time() > 0"
    )
    assert drawn("for lr in (5, 6, 7): epoch()", "loss,lr") == [
        *[("3", "line 1", "", ""), ("", "", "lr", "7"), ("6", "line 3 in epoch", "", "")],
        *[("", "", "loss", "2"), ("", "", "lr", "7")],
    ]
    assert drawn("for _ in range(4): call()", "seen") == [("4", "line 1", "", ""), ("", "", "seen", "1")]
    (tmp_path / "trainer.py").write_text("def main():\n    for cost in (3, 4):\n        if cost > 3: return\n")
    code = f"import sys; sys.path.append({str(tmp_path)!r})\nfrom trainer import main\nmain()"
    assert drawn(code, "cost") == [("2", "line 2 in main", "", ""), ("", "", "cost", "4")]
    code = "for step in range(4):\n    loss = step\n    if step == 1:\n        for loss in (8, 9): pass"
    assert [each[:2] for each in drawn(code, "loss")[::2]] == [("4", "line 1"), ("2", "line 4")]


def test_the_plot_never_waits_for_a_device_and_a_plotted_loop_stops_together(hosts, tmp_path):
    # Rank 0's result stays pending until it has passed the end of its loop, since the others wait for that.
    passed = tmp_path / "passed"
    hosts.run(
        "slow = jax.jit(lambda w: (jnp.tanh(w @ w.T) @ w).mean())\n"
        "w = spread(np.zeros((512, 512), 'float32'), 'hosts')\n"
        "slow(w).block_until_ready();"
    )
    code = f"if rank: \n    {until_file(passed)}for _ in range(1): loss = slow(w)\nopen({str(passed)!r}, 'a').close()"
    assert "loss: last 0," in chart(hosts.run(code, plot="loss", quiet=True))[0]

    code = "for step in itertools.count():\n    w, loss = jax.block_until_ready(advance(w))\n"
    code += "    print(end='.' * (step == 5))"
    cell = hosts.run(code, plot="loss", block=False)
    wait_for(lambda: "." in cell.text)
    cell.interrupt()
    with pytest.raises(tpukernel.CellInterrupted) as stop:
        cell.wait(60)
    assert "stopped together" in "".join(stop.value.traceback)
    step = hosts.pull("step")
    assert f"loss: last {step}," in chart(cell)[0]
    hosts.run("del w")


def test_the_rate_is_that_of_the_devices_where_the_loop_runs_ahead_of_them(either_kernel, tmp_path):
    def rate():
        return float((re.findall(r"(\S+) steps/s", cell.text) or ["inf"])[-1])

    either_kernel.cell(
        "slow = jax.jit(lambda w: (jnp.tanh(w @ w.T) @ w).mean())\n"
        "held = spread(np.zeros((512, 512), 'float32'), 'hosts')\nslow(held).block_until_ready();"
    )
    code = f"if rank:\n    {until_file(tmp_path / 'go')}for loss in [slow(held)] * 3: pass\nfloat(loss); del held"
    cell = either_kernel.begin(code, "--plot loss")
    try:
        cell.wait_for("3 steps, ")
        either_kernel.until(lambda: rate() <= 10, "rank 0's devices to have waited")
    finally:
        (tmp_path / "go").touch()
    assert cell.wait().status == "ok" and rate() < 100, cell.text


def test_what_an_earlier_cell_left_is_not_drawn_as_this_ones(hosts):
    hosts.run("seldom, total = float('nan'), 10")
    code = "lr = 8\nfor step in range(5):\n    loss = step\n    if step > 2: seldom = lr = step; total += 1"
    text, _ = chart(hosts.run(code, plot="loss,seldom,lr,total", quiet=True))
    assert "not finite" not in text and "seldom: last 4, min 3, max 4\n" in text, text
    assert "lr: last 4, min 3, max 8\n" in text and "total: last 12, min 10, max 12\n" in text


def test_a_global_may_be_declared_after_a_plotted_loop(hosts):
    code = "def fit():\n    for loss in (1, 2): pass\n    global best\n    best = loss\nfit()"
    assert "loss: last 2," in chart(hosts.run(code, plot="loss,best", quiet=True))[0]


def test_looking_adds_no_key_to_a_defaultdict(hosts):
    hosts.run("import collections; metrics = collections.defaultdict(float)")
    code = "for step in range(4):\n    if step > 1: metrics['late'] = step"
    assert "last 3, min 2," in chart(hosts.run(code, plot="metrics['late'],metrics['typo']", quiet=True))[0]
    for look in (hosts.show, hosts.pull):
        with pytest.raises(tpukernel.Error, match="typo"):
            look("metrics['typo']")
    assert hosts.pull("metrics") == {"late": 3}


def test_the_profile_of_a_running_cell_names_the_slow_host_and_xprof_loads_every_host(owner, training):
    from xprof import profile_plugin
    from xprof.convert import raw_to_tool_data

    text = owner("profile", "--seconds", 1, "--to", "traces").stdout
    assert re.search(r"The others wait for rank 2: .* in Python", text), text
    rows = {int(rank): list(map(int, rest)) for rank, *rest in re.findall(r"(?m)^(\d) " + r".*?\((\d+)%\)" * 4, text)}
    assert sorted(rows) == [0, 1, 2, 3] and all(98 <= sum(shares) <= 102 for shares in rows.values())
    (run,) = (owner.folder / "traces/plugins/profile").iterdir()
    assert sorted(file.name for file in run.iterdir()) == [f"rank{rank}.xplane.pb" for rank in range(4)]
    listed = profile_plugin.hosts_from_xplane_filenames([file.name for file in run.iterdir()], "trace_viewer")
    assert sorted(listed) == [f"rank{rank}" for rank in range(4)]
    for file in sorted(run.iterdir()):
        events, _ = raw_to_tool_data.xspace_to_tool_data([str(file)], "trace_viewer", {})
        assert any("all-reduce" in event.get("name", "") for event in json.loads(events)["traceEvents"])


def test_a_cell_is_profiled_even_if_it_fails(owner, either_kernel):
    either_kernel.cell(
        "add = lambda x: jax.lax.psum(x, 'hosts')\n"
        "total = jax.jit(jax.shard_map(add, mesh=mesh, in_specs=P('hosts'), out_specs=P()))\n"
        "x = spread(np.ones(4, 'float32'), 'hosts'); total(x).block_until_ready();"
    )
    code = "for _ in range(3):\n    time.sleep(0.15 * (rank == 1))\n    total(x).block_until_ready()\nprint('ran')\n"
    cell = either_kernel.run(f"%%pxprofile\n{code}")
    assert "[0-3] ran" in cell.text and "The others wait for rank 1:" in cell.text
    assert list(pictures(shown(cell, "text/html")[-1])) == ["Each host's time"]
    # Only one host shares a collective with rank 1 here. The other two finish early, which is not time in Python.
    either_kernel.cell(
        "pairs = Mesh(np.array(jax.devices()[::2]).reshape(2, 2), ('a', 'b')); mean = jax.jit(jnp.mean)\n"
        "y = jax.make_array_from_callback((2,), NamedSharding(pairs, P('a')), lambda _: np.ones(1, 'float32'))\n"
        "mean(y).block_until_ready();"
    )
    text = either_kernel.run("%%pxprofile\ntime.sleep(0.5 * (rank == 1)); mean(y).block_until_ready();").text
    assert "The others wait for rank 1:" in text, text
    failed = either_kernel.run(f"%%pxprofile\n{code}1 / 0", status="error").text
    assert "ZeroDivisionError" in failed and "The others wait for rank 1:" in failed
    assert len(list((owner.folder / re.search(r"is in (\S+)\. ", failed)[1]).iterdir())) == 4


def test_a_trace_of_the_users_own_is_left_alone(hosts, tmp_path):
    hosts.run(f"jax.profiler.start_trace({str(tmp_path)!r})", targets=1)
    with pytest.raises(tpukernel.Error, match=r"nothing was profiled.*rank 1, JAX can't start a trace"):
        hosts.profile("never = 1", to=tmp_path)
    hosts.run("jax.profiler.stop_trace(); assert 'never' not in dir()", targets=1)
    assert "on 4 hosts" in hosts.profile(seconds=0.01, to=tmp_path / "again")
