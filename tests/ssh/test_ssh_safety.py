"""What the defaults must never do over SSH: end or take in another slice, lose variables unsaid, or leak."""

import contextlib
import json
import shutil
import sys

import psutil
from local_slice import until_file, wait_for
from ssh_hosts import assert_clean, check_a_killed_engine_leaves_nothing, command_lines, ip, printed, up

PYTHON = ("--python", sys.executable)
HAS_KEPT = "print('kept' in dir())"


@contextlib.contextmanager
def locked_out_of(hosts):
    keys = (hosts[0].disk / "authorized_keys").read_text()
    for host in hosts:
        host.authorize("")
    yield
    for host in hosts:
        host.authorize(keys)


def test_after_a_forced_down_a_new_slice_starts_fresh_but_asks_before_it_ends_a_cell(user, start):
    hosts = start("a", "b")
    (user.folder / "init.py").write_text("born = True\n")
    flags = [*PYTHON, "--init", "init.py"]
    up(user, hosts, *PYTHON)
    printed(user, "kept = 1")
    assert "no shared storage" in user("save", code=1).stderr
    assert "Kept 1 variable" in user("restart", "--keep").stderr
    with locked_out_of(hosts[1:]):
        user("down", "--yes", "--force")
    assert "ended an earlier slice named `default` on rank 1" in up(user, hosts, *flags).stderr
    assert printed(user, "print(born, 'kept' in dir())") == "[0-1] True False"

    cell = user.job("run", "-c", f"kept = 2\nprint('began')\n{until_file('never')}")
    cell.says("[0-1] began")
    with locked_out_of(hosts):
        user("down", "--yes", "--force")
    engines = [host.ours("engine") for host in hosts]
    assert "A cell may be running on ranks 0-1" in up(user, hosts, *flags, code=2).stderr
    assert [host.ours("engine") for host in hosts] == engines
    up(user, hosts, *flags, "--yes")
    assert printed(user, "print(born, 'kept' in dir())") == "[0-1] True False"
    user("down", "--yes")
    assert_clean(hosts)
    assert not list(user.home.glob("abandoned/*"))


def test_a_colleague_with_the_same_login_and_name_keeps_their_slice(user, start):
    hosts = start("a", "b")
    bob = {"USER": "bob", "TPUKERNEL_HOME": str(user.folder / "bob")}
    up(user, hosts, *PYTHON)
    printed(user, "kept = 1")
    assert "It belongs to root@" in up(user, hosts[::-1], *PYTHON, env=bob, code=2).stderr
    (user.folder / "bobs.py").write_text("1\n")
    assert "Replace its --init file?" in up(user, hosts, *PYTHON, "--init", "bobs.py", env=bob, code=2).stderr
    assert printed(user, HAS_KEPT) == "[0-1] True"

    # Our record outlives our slice, and must not end the one that took its name.
    up(user, hosts, *PYTHON, env=bob)
    assert "It belongs to root@" in user("down", env=bob, code=2).stderr
    user("down", "--yes", env=bob)
    up(user, hosts, *PYTHON, env=bob)
    printed(user, "kept = 2", env=bob)
    assert "was left alone" in user("down", "--yes").stderr
    assert printed(user, HAS_KEPT, env=bob) == "[0-1] True"
    user("down", "--yes", env=bob)
    assert_clean(hosts)


def test_lost_variables_are_told_and_nothing_outlives_a_lost_engine_or_folder(user, start):
    hosts = start("a", "b")
    up(user, hosts, *PYTHON)
    check_a_killed_engine_leaves_nothing(user, hosts[1])

    printed(user, "kept = 1")
    for process, line in hosts[0].processes():
        if not line.startswith("sshd"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(hosts[0].home / ".tpukernel")
    assert "ended on rank 0, so the variables there are gone, as is the cell log" in user("up").stderr
    assert sorted(printed(user, HAS_KEPT).splitlines()) == ["[0] False", "[1] True"]

    # No folder does not mean no processes, and a folder that can't be read is not an empty one.
    hosts[1].ours("engine").kill()
    shutil.rmtree(hosts[0].home / ".tpukernel")
    assert "A cell may be running on rank 0" in user("up", code=2).stderr
    (hosts[1].home / ".tpukernel/default").chmod(0)
    assert "can't stop the slice on rank 1" in user("down", "--yes", code=1).stderr
    (hosts[1].home / ".tpukernel/default").chmod(0o700)
    user("down", "--yes")
    assert_clean(hosts)


def test_what_is_typed_and_the_controllers_ports_stay_private(user, start, request):
    hosts, token = start("a", "b"), "t0ken-of-the-user"
    public = [f"203.0.113.{host.number}" for host in hosts]
    ip("address add 203.0.113.1/24 dev outside")
    request.addfinalizer(lambda: ip("address delete 203.0.113.1/24 dev outside"))
    for host, address in zip(hosts, public, strict=True):
        host.run("ip", "address", "flush", "dev", "eth1")
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth1")

    def listening():
        return {at.rpartition(":")[0] for at in hosts[0].run("ss", "-Hltn").split()[3::5] if not at.endswith(":22")}

    (user.folder / "init.py").write_text(f"from_init = {token!r}\n")
    told = up(user, ",".join(public), *PYTHON, "--env", f"SECRET={token}", "--init", "init.py").stderr
    assert listening() == {hosts[0].internal, "127.0.0.1"}
    assert f"listens on {hosts[0].internal}, a private address" in told

    # pip waits for a server that never answers, so there is time to look at it.
    serve = "import socket\nserver = socket.create_server(('127.0.0.1', 8765))\nserver.settimeout(60)"
    printed(user, serve)
    (user.folder / "cell.py").write_text(
        f"get_ipython().run_line_magic('pip', 'install http://{token}@127.0.0.1:8765/a-1-py3-none-any.whl')\n"
    )
    cell = user.job("run", "cell.py")
    wait_for(lambda: all(":8765" in host.run("ss", "-Htn") for host in hosts), cell)
    assert not [line for line in command_lines() if token in line]
    readable = 'find /home /tmp /dev/shm -type f -size -9M -exec grep -lsF "$(cat)" {} + 2>/dev/null; true'
    for host in hosts:
        assert token.encode() in (host.home / f".tpukernel/default/{hosts.index(host)}/launch.json").read_bytes()
        assert host.run("setpriv", "--reuid=3000", "sh", "-c", readable, input=token.encode()) == ""
    holders = [path for path in user.home.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert holders and all(path.stat().st_mode & 0o077 == 0 for path in holders)
    user("down", "--yes")

    for host in hosts:
        host.run("ip", "address", "flush", "dev", "eth0")
    assert f"--controller-ip {public[0]}" in up(user, ",".join(public), *PYTHON, code=2).stderr
    assert_clean(hosts)
    told = up(user, ",".join(public), *PYTHON, "--controller-ip", public[0]).stderr
    assert listening() == {public[0], "127.0.0.1"} and f"listens on {public[0]}, a public address" in told


def test_the_slice_and_its_shared_memory_outlive_the_login_under_logind(user, start):
    [host] = start("strict", logind_conf="[Login]\nKillUserProcesses=yes\nRemoveIPC=yes\nUserStopDelaySec=0\n")
    host.run("mv", "/etc/sudoers.d/ada", "/run/disk/sudoers")
    refusal = up(user, [host], *PYTHON, code=1).stderr
    assert "KillUserProcesses" in refusal and "loginctl enable-linger ada" in refusal
    host.run("mv", "/run/disk/sudoers", "/etc/sudoers.d/ada")
    assert "turned on lingering for ada" in up(user, [host], *PYTHON).stderr
    printed(user, "kept = open('/dev/shm/batch', 'w')")

    record = json.loads((user.home / "slices/default/slice.json").read_text())
    psutil.Process(record["processes"]["forward"]["pid"]).terminate()
    wait_for(lambda: not host.run("find", "/run/systemd/sessions", "-type", "f"), "the last session to end")
    assert printed(user, "import os; print(os.path.exists(kept.name))").endswith("True")
    user("down", "--yes")
    assert not [line for _, line in host.processes() if "tpukernel" in line]


def test_variables_and_code_come_back_on_new_vms_and_idle_ones_are_only_saved(user, start, tmp_path):
    (share := tmp_path / "share").mkdir()
    share.chmod(0o777)
    (user.folder / "code").mkdir()
    (user.folder / "code/model.py").write_text("SIZE = 3")
    hosts = start("a", "b", paths=[share])
    assert "does not share" in up(user, hosts, *PYTHON, "--save-dir", "~/own", "--autosave", "1h", code=1).stderr
    user("down", "--yes")
    flags = [*PYTHON, "--save-dir", share]
    assert "only saves and notifies" in up(user, hosts, *flags, "--idle-timeout", "1s").stderr
    user("sync", "code")
    printed(user, "import model; kept = 1")
    wait_for(lambda: any("kept" in save.read_text() for save in share.glob("*/save.json")), "the save")
    assert user.states() == ["idle", "idle"]

    for host in hosts:
        host.ours("engine").kill()
    hosts[0].ours("controller").kill()
    for host in hosts:
        shutil.rmtree(host.home / ".tpukernel")
    assert "Restored 2 variables" in user("up", "--no-notebook").stderr
    assert printed(user, "print(kept, model.SIZE)") == "[0-1] 1 3"
