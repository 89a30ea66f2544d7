"""`--autosave`, `--idle-timeout` and `--notify`, between cells. tests/steps has them in a loop."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from fake_storage import BUCKET, FakeStorage
from local_slice import WITH_RANK, is_alive, until_file, wait_for
from process_faults import end, kill_controller
from test_saving import NO_ROOM, SLOW
from webhook import SECRET, Webhook


@pytest.fixture
def webhook():
    with Webhook() as webhook:
        yield webhook


def autosaved(user, code):
    """Runs code on a slice with nothing unsaved, and returns the folder of the autosave that follows."""
    before = user.status()["last_save"]
    user.run(code)
    wait_for(lambda: user.status()["last_save"] != before, "an autosave")
    return Path(user.status()["last_save"]["folder"])


def replace(user, *ranks, how=signal.SIGKILL):
    """Returns what `up` says."""
    hosts = user.status()["hosts"]
    end(*[hosts[rank]["engine_pid"] for rank in ranks], how=how)
    return user("up", "--no-notebook").stderr


def warnings(user):
    return " ".join(user.status()["warnings"])


def test_the_last_two_are_kept_and_the_one_before_nans_and_the_newest_comes_back_after_init(user, webhook):
    (user.folder / "init.py").write_text(f"{WITH_RANK}import numpy as np\ncount, opened = 0, open('init.py')\n")
    user.up(2, "--init", "init.py", "--autosave", "1s", "--notify", webhook.url)
    saves = [autosaved(user, f"count, weights = {count}, np.ones(3)") for count in range(3)]
    assert sorted(saves[0].parent.iterdir()) == saves[1:]
    saves += [autosaved(user, "count += 1\nif rank == 1: weights[0] = np.nan") for _ in range(3)]
    assert sorted(saves[0].parent.iterdir()) == [saves[2], *saves[4:]]
    assert "`weights` has NaNs" in webhook.text("diverged") and "has NaNs" in user("restore", "--list").stdout
    autosaved(user, "pass")
    assert "(auto." not in user("logs", "--list").stdout

    kill_controller(user)
    user("up", "--no-notebook")
    said = replace(user, 0, 1)
    assert re.search(r"Restored \d+ variables as of 20.* UTC .*hosts were replaced", said), said
    cell = user.run("print(count, opened.closed, weights[0])")
    assert cell.stdout == "[0] 5 False 1.0\n[1] 5 False nan\n"
    assert f"`%pxrestore {saves[2]}` goes back" in cell.stderr and "are gone" not in cell.stderr
    assert "Restored" in webhook.text("restored") and not user.run("pass").stderr


def test_a_preemption_notice_saves_and_then_reaches_the_users_handler(user):
    user.up(2, "--autosave", "1h")
    handler = "lambda *_: (open(f'told-{rank}', 'w').close(), os._exit(0))"
    user.run(f"import os, signal\n{WITH_RANK}count = rank + 5\nsignal.signal(signal.SIGTERM, {handler})")
    assert "Restored" in replace(user, 1, how=signal.SIGTERM)
    assert (user.folder / "told-1").exists()
    assert user.run("print(count)").stdout == "[0] 5\n[1] 6\n"


def test_hosts_with_newer_variables_than_the_autosave_are_restarted_only_when_asked(user):
    user.up(2, "--autosave", "1s")
    saved = autosaved(user, "count = 1")
    user("up", "--no-notebook", "--autosave", "1h")
    user.run("count = 2")
    replace(user, 1)
    cell = user.run("print(globals().get('count'))")
    assert cell.stdout == "[0] 2\n[1] None\n" and "`%pxrestart` brings back the autosave of" in cell.stderr
    assert "the variables of rank 1 are gone" in cell.stderr
    assert "coming back" in user("restart").stderr
    assert user.run("print(count)").stdout == "[0-1] 1\n"
    user("restart")
    assert user.run("print('count' in dir())").stdout == "[0-1] False\n" and saved.exists()


def test_an_autosave_that_did_not_come_back_is_never_pushed_out(user):
    user.up(2, "--autosave", "1s")
    saved = autosaved(user, "count = 1")
    sound = (saved / "host-1.npz").read_bytes()
    (saved / "host-1.npz").write_bytes(sound[:-30])
    assert re.search(r"restoring them failed.*can't read .*host-1.npz", replace(user, 0, 1), re.DOTALL)
    for _ in range(3):
        autosaved(user, "other = 1")
    (saved / "host-1.npz").write_bytes(sound)
    user("restore", saved)
    user.run("assert count == 1")


@pytest.mark.parametrize("victim", ["worker_pid", "engine_pid", "controller_pid"])
def test_a_kill_in_an_autosave_leaves_the_last_one(user, tmp_path, victim):
    user.up(2, "--autosave", "1s")
    autosaved(user, f"import os, time\n{WITH_RANK}count = 1")
    user.run("count = 2\n" + SLOW.format(reached=str(tmp_path / "reached"), gate=str(tmp_path / "gate")))
    wait_for((tmp_path / "reached").exists, "the autosave to begin")
    status = user.status()
    os.kill({**status, **status["hosts"][1]}[victim], signal.SIGKILL)
    user("down", "--yes")
    user.up(2)
    user("restore")
    user.run("assert count == 1")


def test_an_idle_slice_saves_and_gives_its_hosts_back_unless_something_would_be_lost(user, webhook, tmp_path):
    user.up(2, "--notify", webhook.url)
    user.run(
        f"import numpy as np\n{WITH_RANK}large, mixed = bytes(100_000), [open('/dev/null'), *map(np.ones, [9999] * 20)]"
    )
    user.run(NO_ROOM.format(50_000), "--targets", 1)
    workers = [host["worker_pid"] for host in user.status()["hosts"]]
    with user.start("run", "-c", f"print('began')\n{until_file(tmp_path / 'end')}") as cell:
        assert "began" in cell.stdout.readline()
        user("up", "--no-notebook", "--idle-timeout", "2s", code=1)
        assert user.status()["idle_seconds"] is None
        (tmp_path / "end").touch()
    assert "an autosave failed: [1] can't write" in webhook.text("not_released")
    user.run(NO_ROOM.format("resource.RLIM_INFINITY"))
    wait_for(lambda: "leaves out the arrays in `mixed`" in warnings(user), "a second refusal")
    assert all(map(is_alive, workers)) and user.status()["idle_seconds"] >= 2

    user.run("del mixed")
    assert "Unless a cell runs" in webhook.text("idle") and "`tpukernel up` brings back" in webhook.text("parked")
    wait_for(lambda: not any(map(is_alive, workers)), "the workers to end")
    kill_controller(user)
    assert "Restored" in user("up", "--no-notebook").stderr
    wait_for(lambda: user.status()["parked"] and user.states() == ["dead"] * 2, "the slice to be parked again")
    for command in (["run", "-c", "1"], ["restart"]):
        assert "was idle, and gave its hosts back" in user(*command, code=1).stderr
    user("up", "--no-notebook", "--idle-timeout", "off")
    assert user.run("print(rank, len(large))").stdout == "[0] 0 100000\n[1] 1 100000\n"
    assert not webhook.texts("host_lost")


def test_long_cells_hangs_and_deaths_are_posted_without_code_and_the_url_stays_secret(user, webhook, tmp_path):
    assert SECRET not in user.up(2, "--notify", f"hooks/{SECRET}", code=2).stderr
    user.up(2, "--notify-after", "1s", env={"TPUKERNEL_NOTIFY": webhook.url})
    webhook.statuses += [429, 503]
    user.run(f"import time\n{WITH_RANK}time.sleep(1) # private")
    assert re.fullmatch(r"tpukernel `default`: cell 1 of \S+ ended well after \d+s\.", webhook.text("cell_ended"))
    with user.start("run", "-c", f"assert rank == 0, 'private'\n{until_file(tmp_path / 'end')}"):
        assert "may hang. It has failed on rank 1" in webhook.text("hang")
        (tmp_path / "end").touch()
    assert "with AssertionError on rank 1" in webhook.text("cell_failed")
    listed = user("logs", "--list").stdout.splitlines()
    assert re.match(r"1 +ok +20\S+ \S+ UTC +\d+\.?\ds ", listed[1]) and re.match("2 +error +20", listed[2]), listed
    user.run("if rank: print('private', flush=True); __import__('os').abort()", code=1)
    assert "[1] dead: Python crashed with SIGABRT" in webhook.text("host_lost")
    assert "private" not in json.dumps(webhook.posts)

    webhook.statuses += [404]
    end(user.status()["hosts"][0]["worker_pid"])
    wait_for(lambda: "not delivered: the server answered 404" in warnings(user), "the warning")
    assert re.search(r"(?m)^Idle for \d+s\.$", user("status").stdout)
    shown = [user(*words, code=None) for words in (["status", "--json"], ["logs", "--controller"], ["doctor"])]
    assert not [done for done in shown if SECRET in done.stdout + done.stderr]
    assert not [each for each in user.processes() if SECRET in str((each.cmdline(), each.environ()))]
    files = [file for file in user.home.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert {(file.name, file.stat().st_mode & 0o777) for file in files} == {("care.json", 0o600)}


def test_up_tries_the_folder_for_saves(user):
    assert "as in 90s, 10m" in user.up(2, "--autosave", "10", code=2).stderr
    said = user.up(2, "--autosave", "10m", "--save-dir", "/proc/saves", code=1).stderr
    assert "can't be saved: [0-1] can't write to /proc/saves" in said
    assert "need --save-dir" in user("up", "--name", "vms", "--ssh", "a,b", "--autosave", "10m", code=2).stderr


def test_saves_go_to_a_bucket(user):
    with FakeStorage() as storage:
        emulator, folder = f"STORAGE_EMULATOR_HOST={storage.url}", f"gs://{BUCKET}/my run"
        user.up(2, "--env", emulator, "--save-dir", folder)
        user.run(f"import numpy as np\n{WITH_RANK}same, own = np.arange(5e6), np.full(1 << 20, rank)")
        storage.failing += [503]
        assert f" in {folder}/20" in user("save").stdout
        assert 56e6 < sum(map(len, storage.objects.values())) < 57e6
        storage.failing += [403]
        assert "nothing was saved in gs://lab/my run: Cloud Storage" in user("save", "rank", code=1).stderr
        assert "404" in user("save", "rank", "--to", "gs://absent", code=1).stderr
        user("restart", "--yes")
        user("restore")
        user.run("assert same[-1] == 5e6 - 1 and own[-1] == rank; del same, own")

        user("up", "--no-notebook", "--autosave", "1s")
        for count in range(3):
            autosaved(user, f"count = {count}")
        user("up", "--no-notebook", "--autosave", "1h")
        user.run("count = 7")
        replace(user, 0, 1, how=signal.SIGTERM)
        assert user.run("print(count)").stdout == "[0-1] 7\n"
        assert (
            len({name.split("/")[1] for name in storage.objects})
            == len(user("restore", "--list").stdout.splitlines())
            == 3
        )


def test_the_autosave_from_before_a_crash_is_kept_and_named(user):
    user.up(2, "--autosave", "1s")
    saved = autosaved(user, f"{WITH_RANK}count = 5")
    user.run("if rank: __import__('os').abort()", code=1)
    user("restart")
    assert f"`%pxrestore {saved}` brings it back" in user.run("count = 0").stderr
    wait_for(lambda: user.status()["last_save"], "an autosave")
    for _ in range(2):
        autosaved(user, "count += 1")
    user("restore", saved)
    user.run("assert count == 5")


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (["del model"], "`model` is gone"),
        (["model['w'][0] = np.nan", "result = model; del model"], "`result` has NaNs"),
        (["model['w'][0] = np.inf"], "`model` has infinities"),
    ],
    ids=["gone", "renamed", "overflowed"],
)
def test_the_last_autosave_with_a_sound_model_is_kept_and_offered(user, spoil, told):
    user.up(2, "--autosave", "1s")
    saved = autosaved(user, "import numpy as np\nmodel = {'w': np.ones(3), 'mask': np.full(3, -np.inf)}")
    for code in *spoil, "pass", "pass":
        autosaved(user, code)
    assert f"{told}. `%pxrestore {saved}` goes back" in replace(user, 0, 1)
    user("restore", saved)
    user.run("assert model['w'].sum() == 3")


def test_a_notice_during_a_write_gets_a_save_of_its_own(user, tmp_path):
    user.up(2, "--autosave", "1s")
    hold = f"""import os, threading, time
def fsync(file, real=os.fsync):
    if threading.current_thread().name == 'tpukernel-autosave':
        open({str(tmp_path / "reached")!r}, 'w').close()
        {until_file(tmp_path / "gate")}    real(file)
os.fsync, count = fsync, 2; del fsync"""
    user.run(hold)
    wait_for((tmp_path / "reached").exists, "the write to begin")
    user.run("count = 3")
    engine = user.status()["hosts"][1]["engine_pid"]
    os.kill(engine, signal.SIGTERM)
    wait_for(lambda: "leaving" in user("logs", "--engine", 1).stdout, "the notice to be taken")
    (tmp_path / "gate").touch()
    wait_for(lambda: not is_alive(engine), "the host to go")
    user("up", "--no-notebook")
    assert user.run("print(count)").stdout == "[0-1] 3\n"


def test_an_idle_slice_keeps_its_hosts_for_what_a_restart_has_not_restored(user):
    user.up(2)
    (user.folder / "gone.py").write_text("class Model: pass")
    user.run("model = __import__('gone').Model()")
    (user.folder / "gone.py").unlink()
    assert "still kept" in user("restart", "--keep").stderr
    user("up", "--no-notebook", "--idle-timeout", "1s")
    wait_for(lambda: "`%pxrestore --kept` has yet to restore" in warnings(user), "the refusal")
    assert not user.status()["parked"]


def test_keep_waits_for_the_copy_of_an_autosave(user):
    user.up(1, "--autosave", "1s")
    began, go = user.folder / "began", user.folder / "go"
    slow = f"class Slow:\n  def __reduce__(self):\n    open({str(began)!r}, 'w').close()\n    {until_file(go)}"
    user.run(f"{slow}    return int, (7,)\nslow = Slow()")
    wait_for(began.exists, "the copy")
    with user.start("restart", "--keep") as restart:
        said = restart.stdout.readline()
        go.touch()
        assert "Writing the variables" in said and restart.wait() == 0, said + restart.stdout.read()
    assert user.run("print(slow)").stdout == "[0] 7\n"
