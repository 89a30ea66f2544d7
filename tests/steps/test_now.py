"""`--now` runs a cell at the running cell's next boundary, on every host or on none."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flaky_link import FlakyLink
from jupyter_kernel import Kernel
from local_slice import until_file, wait_for

import tpukernel

TRAIN = """\
def train(params):
    lr, rates = 1.0, []
    for i in itertools.count():
        params = step(params, lr).block_until_ready()
        rates.append(lr)
        if done: return params, rates
done = False
params, rates = train(full(0))
"""


def test_a_rate_changes_at_the_same_step_on_all_hosts_inside_a_function(hosts):
    hosts.run("lr = 'the global'")
    training = hosts.loop(TRAIN)
    at = re.fullmatch(
        r"\[0-3\] (\d+) True\n",
        hosts.run("lr = 0.5\nprint(i, all(rate == 1 for rate in rates) and value(params) == i + 1)", now=True),
    )
    assert at and not training.done
    assert hosts.run("done = True\nprint(lr)", now=True) == "[0-3] 0.5\n"
    training.wait(120)
    assert (
        hosts.run("rates.count(1.0), value(params) == sum(rates), lr")
        == f"[0-3] ({int(at[1]) + 1}, True, 'the global')\n"
    )
    hosts.assert_in_step()


def test_a_push_reaches_the_loops_variables_and_may_be_large_or_sharded(hosts):
    training, data = hosts.loop(TRAIN), bytes(range(251)) * 20_000
    hosts.client.push({"lr": 0.25, "data": data}, now=True)
    hosts.client.push({"batch": np.arange(4, dtype="float32")}, sharding="split", now=True)
    assert not training.done
    hosts.client.push({"done": True}, now=True)
    training.wait(120)
    hosts.run("assert rates[-1] == 0.25 and data == bytes(range(251)) * 20_000 and batch.sharding == split")
    assert hosts.client.pull("batch").tolist() == [0, 1, 2, 3]
    hosts.assert_in_step()


@pytest.mark.parametrize("fault", ["interrupt", pytest.param("silence", marks=pytest.mark.slow)])
def test_a_push_that_does_not_arrive_holds_neither_the_loop_nor_its_interrupt(hosts, tmp_path, fault):
    training = hosts.loop(TRAIN)
    link = FlakyLink(hosts.user.connection_file, tmp_path / "laptop.json")
    with ThreadPoolExecutor(1) as pool, link, tpukernel.connect(connection_file=link.file) as laptop:
        link.bytes_per_second = 1 << 20
        push = pool.submit(laptop.push, {"late": np.zeros(200 << 20, "u1")}, now=True)
        link.wait_for_traffic(500_000)
        if fault == "silence":
            link.silence()
            launches = hosts.client.status()["hosts"][0]["launches"]
            # Sooner than the controller gives up on a client when no loop waits.
            wait_for(lambda: hosts.client.status()["hosts"][0]["launches"] > launches + 100, "the loop", timeout=60)
            link.mend()
        training.interrupt()
        with pytest.raises(tpukernel.CellInterrupted):
            training.wait(120)
        link.bytes_per_second = None
        why = "its sender went away" if fault == "silence" else "the running cell was interrupted"
        assert why in str(push.exception(120))
    hosts.run("assert 'late' not in globals()")
    hosts.assert_in_step()


def test_a_run_that_was_only_looked_at_ends_bit_for_bit_the_same(hosts):
    code = """\
@functools.partial(jax.jit, donate_argnums=0)
def mix(w, key):
    return jnp.sin(w + w.mean()) + jax.random.normal(key, (4,)), jax.random.split(key)[0]
w, key, n = full(0), jax.random.key(0), 0
while n != last:
    w, key = jax.block_until_ready(mix(w, key))
    n += 1
print(value(w).hex())
"""
    hosts.run("last = None")
    looked_at = hosts.loop(code)
    for _ in range(3):
        assert hosts.run("print(np.isfinite(float(mean(w))))", now=True) == "[0-3] True\n"
    hosts.run("last = n + 10", now=True)
    digits = re.compile(r"\[\d\] -?0x\S+")
    assert sorted(digits.findall(looked_at.wait(120).text)) == sorted(digits.findall(hosts.run(code))) != []


@pytest.mark.slow
def test_the_loop_is_still_watched_after_two_cells_at_one_boundary(hosts, tmp_path):
    training = hosts.loop(TRAIN)
    first = hosts.start(f"print(i)\n{until_file(tmp_path / 'go')}", until="[0-3]", now=True)
    second = hosts.start("print(i)", now=True)
    (tmp_path / "go").touch()
    assert first.wait(60).text.splitlines()[-1] == second.wait(60).text.splitlines()[-1]
    counts = hosts.launches()
    wait_for(lambda: hosts.launches() != counts, "the loop to go on")
    hosts.run("done = True", now=True)
    assert training.wait(60)
    hosts.assert_in_step()


def test_its_errors_and_interrupts_are_its_own(hosts):
    training = hosts.loop(TRAIN)
    error = hosts.fail("assert rank != 2, 'mine'", now=True)
    assert (error.ename, list(error.ranks)) == ("AssertionError", [2])
    assert hosts.fail("1 +* 2", now=True).ename == "SyntaxError"
    hosts.interrupt(hosts.start("print('asleep'); time.sleep(600)", until="[0-3] asleep", now=True))
    assert hosts.run("print(rank)", targets="1", now=True) == "[1] 1\n"
    assert not training.done and "mine" not in training.text
    assert "stopped together" in hosts.interrupt(training)
    hosts.assert_in_step()


@pytest.mark.slow
def test_one_that_launches_unevenly_ends_the_loop_before_it_goes_wrong(hosts):
    training = hosts.loop(TRAIN)
    assert "rank 0 launched mean" in hosts.out_of_step("if rank == 0: mean(ones)", now=True)
    with pytest.raises(tpukernel.CellError, match="run with `--now`"):
        training.wait(120)
    assert hosts.run("value(_stopped.params) == len(_stopped.rates)", targets="1-3").endswith("[1-3] True\n")


def test_it_warns_of_values_that_were_compiled_in(hosts):
    code = """\
import optax
rate, decay, free = 0.25, 0.125, 1
def scaled(x): return x * decay
shrink, tx = jax.jit(lambda x: scaled(x).mean()), optax.adam(rate)
while True: float(shrink(ones))
"""
    training = hosts.loop(code)
    text = hosts.run("rate, decay, free = 0.5, 0.5, 2", now=True)
    assert (
        "`shrink` was compiled with the old `decay`" in text and "optimiser `tx` was made with the old `rate`" in text
    )
    assert "free" not in text
    hosts.interrupt(training)


@pytest.mark.slow
def test_without_a_boundary_it_says_who_did_not_arrive_and_has_run_nowhere(hosts, tmp_path):
    wait = until_file(tmp_path / "go")
    training = hosts.loop(
        f"def read_batch():\n    {wait}"
        "for i in range(3):\n    float(mean(ones))\n    if rank == 2 and i == 1: read_batch()"
    )
    error = hosts.fail("ran = True", now=True)
    assert error.ename == "CellRefused" and "has run nowhere" in error.evalue and "did not arrive" in error.evalue
    assert re.search(r"rank 2 at In\[\d+\]:2 in read_batch", error.evalue)
    wait_for(
        lambda: re.search(
            r"No launch for \w+: the others wait for rank 2 \(In\[\d+\]:2 in read_batch\)", training.text
        ),
        "the stall",
    )
    assert re.search(r"launch \d+: mean \(In\[\d+\], line 4\)", hosts.client.stack())
    (tmp_path / "go").touch()
    training.wait(120)
    assert hosts.run("'ran' in dir()") == "[0-3] False\n"


def test_with_no_cell_running_it_is_an_ordinary_cell(hosts):
    assert hosts.run("print(float(mean(ones)))", now=True) == "[0-3] 1.0\n"


@pytest.mark.parametrize("kernel", ["python3", "tpukernel"])
def test_from_a_notebook_and_a_terminal_beside_a_queued_cell(hosts, kernel):
    with Kernel(hosts.user, kernel) as notebook:
        notebook.run("%load_ext tpukernel")
        before = hosts.launches()[0]
        notebook.px(TRAIN, "--noblock")
        wait_for(lambda: hosts.launches()[0] > before, "the loop")
        queued = hosts.start("print('my turn')", until="Queued behind")
        assert "--now" in queued.text and "%pxinterrupt --cell" in queued.text
        assert "[0-3] 1.0\n" in notebook.px("print(lr)", "--now").text
        assert hosts.user.run("done = True; print(lr)", "--now").stdout == "[0-3] 1.0\n"
        assert "my turn" in queued.wait(120).text


@pytest.mark.slow
def test_a_host_that_dies_in_it_ends_it(hosts):
    training = hosts.loop(TRAIN)
    assert "exited with code 3" in str(hosts.fail("if rank == 1: os._exit(3)", now=True))
    hosts.restart()
    with pytest.raises(tpukernel.CellError):
        training.wait(120)
