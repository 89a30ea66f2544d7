"""A save is whole or absent, and `--keep` ends nothing unless every host has kept its variables."""

import os
import re
import signal

import pytest
from local_slice import WITH_RANK, until_file, wait_for

import tpukernel

# Pickling it tells the test, and waits for it.
SLOW = """\
class Slow:
    def __reduce__(self):
        if rank == 1:
            open({reached!r}, 'w').close()
            while not os.path.exists({gate!r}): time.sleep(0.02)
        return int, (7,)
slow = Slow()"""
# The limit on a file's size stands for a full disk.
NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))"


@pytest.fixture
def two(user):
    user.up(2)
    with tpukernel.connect(connection_file=user.connection_file) as hosts:
        hosts.run(f"import os, time\n{WITH_RANK}count = 1")
        yield hosts


def held_up(user, hosts, folder, *command):
    """Starts a command, and returns it once rank 1 is in the middle of its variables."""
    hosts.run(SLOW.format(reached=str(folder / "reached"), gate=str(folder / "gate")))
    started = user.start(*command)
    wait_for((folder / "reached").exists, "the save to begin")
    return started


@pytest.mark.parametrize("victim", ["worker_pid", "engine_pid", "controller_pid", "client"])
def test_a_kill_in_a_save_leaves_the_last_one_for_a_new_slice(user, two, tmp_path, victim):
    user("save")
    two.run("count = 2")
    with held_up(user, two, tmp_path, "save") as saving:
        status = user.status()
        os.kill({**status, **status["hosts"][1], "client": saving.pid}[victim], signal.SIGKILL)
        if victim == "controller_pid":
            saving.kill()
        assert saving.wait() != 0
    user("down", "--yes")
    user.up(2)
    assert len(user("restore", "--list").stdout.splitlines()) == 1
    user("restore")
    assert user.run("print(count, rank)").stdout == "[0] 1 0\n[1] 1 1\n"


def test_with_no_room_nothing_is_saved_or_ended(user, two, tmp_path):
    two.save(to=tmp_path / "saves")
    two.run("count, large = 2, bytes(100_000)")
    two.run(NO_ROOM.format(50_000), targets=1)
    assert "nothing was saved" in user("save", "--to", tmp_path / "saves", code=1).stderr
    wait_for(lambda: len(os.listdir(tmp_path / "saves")) == 1, "the failed save to go")
    assert "[1] can't write to its temporary folder" in user("restart", "--keep", code=1).stderr
    two.run("assert count == 2")


def test_what_can_not_be_saved_is_refused_by_name(user, two, tmp_path):
    two.run("lines = (line for line in 'ab')")
    assert "no host has a variable `absent`" in user("save", "count", "absent", code=2).stderr
    assert "Left out `lines`" in user("save", "count", "lines", code=1).stderr
    assert "is not a folder" in user("save", "--to", "s3://bucket/run", code=1).stderr
    assert "no whole save" in user("restore", code=1).stderr
    assert "no variables are kept" in user("restore", "--kept", code=1).stderr
    two.run(f"os.mkdir(own := f'{tmp_path}/{{rank}}'); os.chdir(own); del os.environ['TPUKERNEL_SAVES']")
    assert "the hosts don't share" in user("save", "--to", "saves", code=1).stderr
    assert "no shared storage" in user("save", code=1).stderr


def test_keep_ends_no_running_cell_and_loses_no_later_one(user, two, tmp_path):
    cell = two.run(until_file(tmp_path / "end"), block=False)
    assert f"[0-1] is running cell {cell.number}" in user("restart", "--keep", "--yes", code=1).stderr
    (tmp_path / "end").touch()
    cell.wait()
    with held_up(user, two, tmp_path, "restart", "--keep") as keeping:
        later = two.run("count = 3", targets=0)
        (tmp_path / "gate").touch()
        assert re.search(f"nothing was restarted.*cell {later.number}", keeping.stdout.read(), re.DOTALL)
        assert keeping.wait() == 1
    user("restart", "--keep")
    text = two.run("print(count, slow)").text
    assert "with `--keep`" in text and text.endswith("[0] 3 7\n[1] 1 7\n")


def test_a_death_while_keeping_restarts_no_other_host(user, two, tmp_path):
    with held_up(user, two, tmp_path, "restart", "--keep") as keeping:
        os.kill(user.status()["hosts"][1]["worker_pid"], signal.SIGKILL)
        assert "rank 1 died meanwhile" in keeping.stdout.read() and keeping.wait() == 1
    assert two.pull("count", targets=0) == 1


def test_a_variable_that_does_not_load_spares_the_others_and_stays_kept(user, two, tmp_path):
    module = tmp_path / "fragile.py"
    module.write_text("class Thing: pass")
    two.run(f"import sys; sys.path.append('{tmp_path}'); from fragile import Thing; thing = Thing()")
    module.write_text("1 / 0")
    assert "`Thing`, `thing`: it does not load: ZeroDivisionError" in user("restart", "--keep").stderr
    two.run("assert count == 1")
    assert "[0-1] still has variables that were not restored" in user("restart", "--keep", code=1).stderr
    module.write_text("class Thing: 'mended'")
    user("restore", "--kept")
    user("restart", "--keep")
    two.run("assert isinstance(thing, Thing)")


def test_odd_variables_come_back_as_they_were(user, two, tmp_path):
    (tmp_path / "settings.py").write_text("OPTIONS = {'rate': 1}\ndef rate(): return OPTIONS['rate']")
    two.run(f"""
import sys, random, numpy as np
sys.path.append('{tmp_path}')
from os import environ
from random import random as draw
from settings import OPTIONS, rate
OPTIONS['rate'], environ['SECRET'] = 2, 'hunter' + '2'
turned, fields = np.ones((3, 2), 'f4').T, np.ones(2, [('λ', 'i4'), ('b', 'f8')])[['b', 'λ']]
windows = np.broadcast_to(turned, (1 << 30, 2, 3))
mapped = np.memmap(f'{tmp_path}/{{rank}}', 'f4', 'w+', shape=4)
class Counted:
    made = 0
    def __setstate__(self, state): Counted.made += 1
counted = Counted(); counted.some = 1
os.mkdir(gone := f'{tmp_path}/gone-{{rank}}'); os.chdir(gone); os.rmdir(gone)""")
    two.save(to=tmp_path / "saves")
    assert not [file for file in tmp_path.glob("saves/*/*") if b"hunter2" in file.read_bytes()]
    (tmp_path / "0").unlink()
    two.run("count = 2")
    assert "`mapped` would have stayed" in user("restore", tmp_path / "saves", code=1).stderr

    said = user("restart", "--keep").stderr
    assert "[0] Left out `mapped`: it does not load" in said and "`windows`: it holds a broadcast" in said
    two.run(f"""
assert count == 2 and environ is os.environ and environ['SECRET'] == 'hunter2' and sys.path[-1] == '{tmp_path}'
assert (random.seed(1), draw()) == (random.seed(1), random.random())
assert rate() == 2; OPTIONS['rate'] = 3; assert rate() == 3
assert turned.flags.f_contiguous and fields['λ'].tolist() == [1, 1] and isinstance(counted, Counted)""")
