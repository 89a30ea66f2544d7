"""`torch.distributed` on a local slice: joining, the guard and boundaries. `make test-pytorch` runs this."""

import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from local_slice import User, until_file, wait_for
from torch_slice import PYTHON, TRAINED, TRAINING, TorchSlice, user_of_torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def hosts(four):
    four.mend()
    return four


def test_data_parallel_gives_the_weights_of_one_process_each_time(hosts):
    for before in ("", "dist.destroy_process_group()", "if rank == 2: dist.destroy_process_group()"):
        hosts.run(before or "pass")
        assert TRAINED in hosts.user("run", TRAINING).stdout
    hosts.assert_in_step()
    hosts.run("torch.save(total(1), f'{rank}.pt'); assert torch.load(f'{rank}.pt') == 4")
    assert hosts.run("print({'MASTER_ADDR', 'MASTER_PORT', 'RANK', 'WORLD_SIZE'} & set(os.environ))") == "[0-3] set()\n"
    for process in hosts.user.processes():
        listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening} <= {"127.0.0.1"}, process.cmdline()


def test_a_second_call_keeps_the_group_and_other_arguments_are_refused(hosts):
    hosts.run("world = dist.group.WORLD; dist.init_process_group('gloo'); assert dist.group.WORLD is world")
    assert "destroy_process_group()" in hosts.fail("dist.init_process_group('cpu:gloo')").evalue
    hosts.assert_in_step()


def test_a_second_slice_its_commands_and_its_mistakes(hosts, tmp_path):
    summing = "import torch, torch.distributed as d; d.init_process_group('gloo'); d.all_reduce(x := torch.ones(1))"
    summing += "; assert x == 2; print('sum', x.item())"
    with user_of_torch(tmp_path, 2) as user, TorchSlice(user) as two:
        two.run("import os, sys; assert 'torch' not in sys.modules; import datetime, torch.distributed as dist")
        port = int(two.client.run("print(os.environ['TPUKERNEL_MASTER_PORT'])").text.split()[-1])
        with socket.create_server(("127.0.0.1", port)):
            assert f"port {port}" in two.fail("dist.init_process_group('gloo')", targets=0).evalue
        late = two.fail("dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=1))", targets=0)
        assert "for rank 1. Every host must call it" in late.evalue
        two.interrupt(two.start("print('waits'); dist.init_process_group('gloo')", "waits", targets=1))
        assert "one process each" in two.fail("dist.init_process_group('gloo', world_size=8)").evalue

        assert "[0-1] sum 2.0" in two.run(summing)
        program = f"{summing}; d.destroy_process_group()"  # Without that, PyTorch may abort as Python exits.
        command = user("run", "--", "python", "-c", program)
        assert "sum 2.0" in command.stdout and "can't watch" in command.stdout + command.stderr
        (user.folder / "sum.py").write_text(program)
        torchrun = (
            "python -m torch.distributed.run --nnodes $TPUKERNEL_HOSTS --node-rank $TPUKERNEL_RANK --nproc-per-node 1 "
            "--master-addr $TPUKERNEL_MASTER_ADDR --master-port $TPUKERNEL_MASTER_PORT sum.py"
        )
        assert "sum 2.0" in user("run", "--", "sh", "-c", torchrun).stdout

        two.run("import tpukernel_worker.compat.torch_collectives as hooks; hooks.OPERATORS.clear()", targets=1)
        assert "[0-1] sum 2.0" in two.run(summing)
        assert re.search(r"\[1\] With torch \S+, tpukernel can't watch collectives", user("status").stdout)
    hosts.assert_in_step()


def test_twenty_interrupts_leave_equal_weights_and_right_sums(hosts):
    hosts.run("model, optimiser = new_model(); steps = 0")
    for _ in range(20):
        # Each host is slow at another place in the step.
        cell = hosts.loop(
            f"for _ in itertools.count():\n    time.sleep(0.01 * (rank == {random.randrange(4)}))\n"
            f"    train_step(model, optimiser)\n    time.sleep(0.01 * (rank == {random.randrange(4)}))\n    steps += 1"
        )
        said = hosts.interrupt(cell)
        assert "stopped together" in said and said.count("Cell In[") == 1, said
        hosts.client.check("model", "optimiser", "steps")
        hosts.assert_in_step()


def test_now_runs_at_one_step_and_warns_of_an_optimisers_old_rate(hosts):
    hosts.run("model, _ = new_model(); rate = 0.001; sgd = torch.optim.SGD(model.parameters(), lr=rate)")
    cell = hosts.loop("def train():\n    for step in itertools.count():\n        train_step(model, sgd)\ntrain()")
    assert hosts.run("print(total(step) == 4 * step)", now=True) == "[0-3] True\n"
    assert "the optimiser `sgd` was made with the old `rate`" in hosts.run("rate = 0.5", now=True)
    assert "kept in `_stopped`" in hosts.interrupt(cell)
    hosts.client.check("model", "_stopped.step")
    hosts.assert_in_step()


def test_a_loop_over_layers_is_no_boundary(hosts):
    hosts.run("""
class Layers(torch.nn.Module):
    def forward(self):
        for _ in range(3):
            total(1)
""")
    assert "with step=" in hosts.interrupt(hosts.loop("for step in itertools.count():\n    Layers()()"))
    hosts.assert_in_step()


def test_what_is_uneven_by_right_is_in_step(hosts):
    hosts.run("""
model, optimiser = new_model()
with model.join():
    for _ in range(2 + rank):
        train_step(model, optimiser)
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
for _ in range(1 + rank // 2):
    dist.all_reduce(x := torch.ones(2), group=pairs[rank // 2], async_op=True).wait()
    assert x.tolist() == [2, 2]
dist.all_gather_object(words := [None] * 4, "a" * 100 * rank)
dist.gather(torch.ones(1), [torch.ones(1) for _ in range(4)] if rank == 0 else None)
dist.scatter(torch.ones(1), [torch.ones(1) for _ in range(4)] if rank == 0 else None)
dist.all_to_all_single(torch.ones(4 * rank), torch.ones(6), [rank] * 4, [0, 1, 2, 3])
dist.reduce_scatter_tensor(part := torch.ones(1), torch.arange(4.0))
assert part.item() == 4 * rank and words[3] == "a" * 300
if rank < 2:
    (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
with torch.inference_mode():
    dist.barrier()
compiled = torch.compile(new_model()[0], backend="eager")
for _ in range(3):
    compiled(torch.ones(2, 8)).sum().backward()
""")
    hosts.assert_in_step()


def test_the_stack_shows_who_waits_in_what(hosts, tmp_path):
    hosts.run("model, optimiser = new_model()")
    for number, (code, name) in enumerate([("dist.barrier()", "barrier"), ("loss.backward()", "all_reduce")]):
        gate = tmp_path / str(number)
        cell = hosts.start(f"loss = model(torch.ones(8))\nif rank == 2:\n    {until_file(gate)}{code}")
        waiting = re.compile(rf"In launch \d+: {name} \(In\[\d+\], line 4\)")
        wait_for(lambda waiting=waiting: all(waiting.search(hosts.client.stack(rank)) for rank in (0, 1, 3)), name)
        assert "In launch" not in hosts.client.stack(2)
        gate.touch()
        cell.wait(120)
    hosts.assert_in_step()


def test_an_uneven_last_batch_is_caught_and_the_model_is_kept(hosts):
    hosts.run("model, optimiser = new_model()")
    why = hosts.out_of_step("for _ in range(5 + (rank == 3)):\n    model(torch.ones(4, 8)).sum().backward()")
    assert re.search(r"rank 3 launched all_reduce \(In\[\d+\], line 2\) \d+ times, ranks 0-2 \d+ times", why), why
    hosts.user.wait_for_states(*["idle"] * 4)
    # Gloo would abort over a collective of another size.
    assert "rank 3" in hosts.out_of_step("total(1)")
    hosts.user.wait_for_states(*["idle"] * 4)
    kept = hosts.user("restart", "--keep")
    assert "`model`" in kept.stdout + kept.stderr and "can't import" not in kept.stdout + kept.stderr
    hosts.run("train_step(model, optimiser)")
    hosts.client.check("model")
    hosts.assert_in_step()


def test_another_collective_is_named_and_ends_no_python(hosts):
    code = "x = torch.ones(2)\nif rank == 1:\n    dist.broadcast(torch.ones(9999), 1)\nelse:\n    dist.all_reduce(x)"
    why = hosts.out_of_step(code)
    assert re.search(r"rank 1 launched broadcast \(In\[\d+\], line 3\), ranks 0,2-3 all_reduce \(.*line 5\)", why), why
    hosts.user.wait_for_states(*["idle"] * 4)
    hosts.user("status", "--dismiss")
    assert hosts.fail("dist.all_reduce(x)").ename == "OutOfStep"


def test_a_failure_on_one_host_never_gives_a_wrong_sum(hosts):
    hosts.fail("assert rank != 2\ndist.all_reduce(torch.tensor([100.0]))")
    hosts.user.wait_for_states(*["idle"] * 4)
    assert hosts.client.status()["in_step"] is False
    # Rank 2's sum now pairs with the others' earlier one.
    assert "out of step when the cell began" in hosts.out_of_step("torch.save(total(1), 'wrong.pt')")
    hosts.user.wait_for_states(*["idle"] * 4)
    assert not (hosts.user.folder / "wrong.pt").exists()


def test_the_example_learns(tmp_path):
    with User(tmp_path) as user:
        user.env["OMP_NUM_THREADS"] = "1"
        command = [sys.executable, EXAMPLES / "execute.py", EXAMPLES / "pytorch.ipynb", "--python", PYTHON]
        done = subprocess.run(command, env=user.env, cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    losses = [float(loss) for loss in re.findall(r"\[0-3\] epoch \d+: loss (\S+)", done.stdout)]
    assert len(losses) == 4 and losses[3] < losses[2] < losses[0] / 2, done.stdout
