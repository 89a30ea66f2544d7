"""The kernel's own out-of-memory kill, in a control group with a small limit."""

import contextlib
import uuid
from pathlib import Path

import pytest
from front_ends import Magics, Terminal
from local_slice import wait_for

import tpukernel

HOG = "hog = b'x' * (1 << 30)"


def make_group():
    """A new group as near below our own as the kernel allows, and the files that set its limits."""
    ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in ours:
        parent, limits = Path("/sys/fs/cgroup/memory" + ours["memory"]), ("memory.limit_in_bytes", "memory.swappiness")
    else:
        own, limits = Path("/sys/fs/cgroup" + ours[""]), ("memory.max", "memory.swap.max")
        parent = next(group for group in own.parents if "memory" in (group / "cgroup.subtree_control").read_text())
    group = parent / f"tpukernel-test-{uuid.uuid4().hex}"
    group.mkdir()
    return group, limits


@contextlib.contextmanager
def confining(user):
    """Rank 1 has 200 MiB."""
    group, (memory, swap) = make_group()
    try:
        (group / memory).write_text(str(200 << 20))
        with contextlib.suppress(FileNotFoundError):
            (group / swap).write_text("0")
        (group / "cgroup.procs").write_text(str(user.status()["hosts"][1]["engine_pid"]))
        user("restart")
        yield
    finally:
        user("down", "--yes")
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "the group to be empty")
        group.rmdir()


@pytest.fixture(scope="module")
def confined(_module_slice):
    with confining(_module_slice):
        yield


def test_out_of_memory_is_said_of_the_host_that_the_kernel_killed_and_of_no_other(confined, four, notebook):
    for front_end in Terminal(four), Magics(notebook):
        text = front_end.run(f"if rank == 1: {HOG}\nif rank == 2: os.kill(os.getpid(), 9)", ok=False)
        assert "[1] Python ran out of memory, and the kernel killed it" in text
        assert "[2] Python was killed by SIGKILL" in text
        assert "[1] dead: Python ran out of memory" in front_end.status()
        front_end.restart()
        assert "[1] Python was killed by SIGKILL" in front_end.run("os.kill(os.getpid(), 9)", targets="1", ok=False)
        front_end.restart()


def test_a_child_that_ran_out_is_no_evidence_against_its_parent(confined, four):
    terminal = Terminal(four)
    child = f"import subprocess, sys\nprint(subprocess.run([sys.executable, '-c', {HOG!r}]).returncode)"
    assert terminal.run(child, targets="1") == "[1] -9\n"
    assert "[1] Python was killed by SIGKILL" in terminal.run("os.kill(os.getpid(), 9)", targets="1", ok=False)


def test_a_push_that_fits_only_until_it_is_unpickled_is_refused(confined, four):
    with tpukernel.connect(connection_file=four.connection_file) as hosts:
        hosts.restart()
        with pytest.raises(
            tpukernel.CellError, match=r"nothing was pushed: unpickling takes 110 MiB, and \d+ are free"
        ):
            hosts.push({"large": bytes(110 << 20)}, targets=1)
        hosts.run("assert 'large' not in globals()")


def test_an_autosave_makes_no_copy_that_the_control_group_has_no_room_for(user):
    user.up(2, "--autosave", "1s")
    with confining(user):
        user.run("import numpy; weights = numpy.ones(100 << 20, 'u1')")
        wait_for(lambda: "of memory is free" in user("status").stdout, "the autosave to be refused")
        assert user.run("print(weights[-1])").stdout == "[0-1] 1\n"
