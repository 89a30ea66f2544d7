"""An interrupt ends a loop at a boundary: whole steps, live buffers, and hosts in step."""

import random
import time

import pytest
from local_slice import until_file, wait_for

import tpukernel

# Each leaves `params` and the count of `steps`, there or in `_stopped`. Hosts take turns to be late.
LOOPS = {
    "flat": """\
for _ in itertools.count():
    params = step(params, 1.0).block_until_ready()
    time.sleep(random.random() / 500)
    steps += 1
""",
    "one line": "while True: steps += 1; params = step(params, 1.0).block_until_ready()",
    "nested, with continue": """\
for epoch in itertools.count():
    for batch in range(3):
        try:
            params = step(params, 0.5).block_until_ready()
            for _ in range(rank): pass
            [params := step(params, 0.25).block_until_ready() for _ in range(2)]
        except ValueError:
            continue
        steps += 1
    float(mean(params))
""",
    "accumulation": """\
while steps >= 0:
    total = 0
    for micro in range(4):
        total += float(mean(ones)) / 4
    params = step(params, total).block_until_ready()
    steps += 1
""",
    "a generator of batches": """\
def batches():
    while True:
        yield float(mean(ones))
source = batches()
while True:
    steps += 1
    params = step(params, next(source)).block_until_ready()
""",
    "a generator that trains": """\
def training(params, steps):
    while True:
        params = step(params, 1.0).block_until_ready()
        steps += 1
        yield
for _ in training(params, steps): pass
""",
    "in a function": """\
def one(params):
    return step(params, 1.0).block_until_ready()
def train(params, steps):
    for _ in itertools.count():
        params = one(params)
        steps += 1
train(params, steps)
""",
    "a library's fit": "import trainer\ntrainer.fit(step, params)",
}
LIBRARY = """\
def fit(step, params):
    steps = 0
    while True:
        params = step(params, 1.0).block_until_ready()
        steps += 1
"""
CHECK = """\
params, steps = (_stopped.params, _stopped.steps) if '_stopped' in dir() else (params, steps)
print(steps, value(params) == steps == float(mean(params)))
"""


def stop_at_random(hosts, name, dice):
    hosts.run("params, steps = full(0), 0\nglobals().pop('_stopped', None);")
    cell = hosts.start(f"float(mean(ones)); print('in')\n{LOOPS[name]}", until="[0-3] in")
    time.sleep(dice.random() / 20)  # It picks the moment; nothing waits on it.
    return hosts.interrupt(cell)


@pytest.fixture
def library(hosts, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/trainer.py").write_text(LIBRARY)
    hosts.run(f"import sys; sys.path.append('{tmp_path}/site-packages'); import trainer")


@pytest.mark.parametrize("name", LOOPS)
def test_interrupts_at_random_moments_leave_whole_steps(hosts, library, name):
    """Thirteen of each kind of loop, so more than a hundred in all."""
    dice = random.Random(name)
    for _ in range(13):
        traceback = stop_at_random(hosts, name, dice)
        assert "stopped together" in traceback and traceback.count("Traceback") == 1, traceback
        checked = hosts.run(CHECK)
        assert checked.startswith("[0-3] ") and checked.endswith(" True\n") and checked.count("\n") == 1, checked
    hosts.assert_in_step()


def test_a_callers_variable_of_the_same_name_is_kept_too(hosts):
    inner = "def evaluate(w):\n    while True:\n        w = step(w, 1.0).block_until_ready()\n"
    hosts.interrupt(hosts.loop(f"{inner}def train(w): evaluate(full(0))\ntrain(full(-5))"))
    hosts.run("assert value(_stopped.w) > 0 and value(_stopped.train__w) == -5")


def test_the_message_gives_the_loop_and_its_counters(hosts):
    cell = hosts.loop(
        "def train(w):\n    for epoch in itertools.count():\n"
        "        w = step(w, 1.0).block_until_ready()\ntrain(full(0))"
    )
    traceback = hosts.interrupt(cell)
    epoch = hosts.client.pull("_stopped.epoch")
    assert (
        f"the loop at In[{cell.number}], line 2 in train, with epoch={epoch}." in traceback
        and "`_stopped`" in traceback
    )
    assert (
        hosts.run("_stopped, value(_stopped.w)")
        == f"[0-3] (<the stopped function's locals: w, epoch>, {epoch + 1.0})\n"
    )


def test_it_says_that_it_waits_and_a_second_interrupt_does_not(hosts):
    cell = hosts.loop("for i in range(9):\n    float(mean(ones))\n    time.sleep(600)")
    cell.interrupt()
    wait_for(lambda: "Stopping together" in cell.text, "the notice")
    assert not cell.done
    assert "time.sleep(600)" in hosts.interrupt(cell)
    hosts.assert_in_step()


@pytest.mark.parametrize("before", ["pass", "float(mean(ones))"])
def test_an_interrupt_during_a_loops_first_compilation_waits_for_its_first_pass(hosts, tmp_path, before):
    code = f"""\
import sys
def linger(frame, event, _):
    if event == 'call' and frame.f_code.co_name == 'compile_or_get_cached':
        sys.setprofile(None)
        print('compiling')
        {until_file(tmp_path / "compiled")}
{before}
new, params, steps = jax.jit(lambda w: w + w.mean() * 0 + 1, donate_argnums=0), full(0), 0
sys.setprofile(linger)
while True:
    params = new(params).block_until_ready()
    steps += 1
"""
    cell = hosts.start(code, until="[0-3] compiling")
    cell.interrupt()
    wait_for(lambda: "Stopping together" in cell.text or cell.done, "the notice")
    (tmp_path / "compiled").touch()
    with pytest.raises(tpukernel.CellInterrupted) as raised:
        cell.wait(120)
    assert "stopped together" in "".join(raised.value.traceback)
    assert hosts.run("print(steps == value(params) > 0)") == "[0-3] True\n"
    hosts.assert_in_step()


def test_an_interrupt_that_falls_into_a_launch_leaves_it_counted_and_its_result_kept(hosts):
    code = """\
import signal, sys
def interrupt_in_the_hook(frame, event, argument):
    if event == 'call' and frame.f_code.co_name == 'unflatten_and_record':
        sys.setprofile(None)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
params = step(step(full(0), 1.0), 1.0).block_until_ready()
sys.setprofile(interrupt_in_the_hook)
params = step(params, 1.0)
if True:
    unreached = True
"""
    before = hosts.launches()[0]
    with pytest.raises(tpukernel.CellInterrupted):
        hosts.run(code)
    assert hosts.launches() == [before + 3] * 4
    assert hosts.run("value(params), 'unreached' in dir()") == "[0-3] (3.0, False)\n"


def test_a_loop_on_a_slice_of_one_host_is_stopped_at_a_boundary_too(user):
    user.up(1)
    code = "import jax\nstep = jax.jit(lambda w: w + 1, donate_argnums=0)\nw, steps = jax.numpy.zeros(4), 0\n"
    with user.start("run", "-c", code + "while True:\n    w = step(w)\n    steps += 1") as running:
        wait_for(lambda: user.status()["hosts"][0]["launches"], "the loop")
        running.send_signal(2)
        assert "stopped together" in running.stdout.read()
    assert user.run("print(float(w[0]) == steps)").stdout == "[0] True\n"
