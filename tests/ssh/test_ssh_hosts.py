"""`up --ssh`: any hosts, through the user's own SSH configuration."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

from local_slice import wait_for
from ssh_hosts import (
    PYTHON_PATHS,
    assert_clean,
    check_a_killed_engine_leaves_nothing,
    command_lines,
    make_key,
    printed,
    up,
)
from tmux_screen import Screen


def test_a_file_of_aliases_behind_a_jump_host_and_repairs(user, start):
    bastion, *hosts = start("bastion", "a", "b", "c")
    config = f"User ada\nHost bastion\n HostName {bastion.external}\n StrictHostKeyChecking accept-new\n"
    config += "".join(f"Host {host.name}\n HostName {host.internal}\n ProxyJump bastion\n" for host in hosts)
    (user.folder / ".ssh/config").write_text(config)
    (user.folder / "hosts.txt").write_text("# in rank order\nc\n\na:22\nada@b  # the slow one\n")
    flags = ["--python", sys.executable, "--base-port", "30000"]
    # A host that can't fetch the runtime from the first gets it from the laptop.
    hosts[0].run("mount", "--bind", "/bin/false", "/usr/bin/timeout")
    assert "rank 1 (a:22) can't fetch the runtime" in up(user, "@hosts.txt", *flags).stderr
    assert [host["hostname"] for host in user.status()["hosts"]] == ["c", "a", "b"]
    listening = hosts[2].run("ss", "-Hltn").split()[3::5]
    plain = {f"127.0.0.1:{port}" for port in range(30001, 30014)}
    encrypted = {"127.0.0.1:30000", f"{hosts[2].internal}:30000", f"{hosts[2].internal}:30001"}
    assert {at for at in listening if at[-3:] != ":22"} == plain | encrypted

    # Another machine takes over the running slice by giving the same command, and only the same.
    printed(user, "kept = 42")
    elsewhere = {"TPUKERNEL_HOME": str(user.folder / "elsewhere")}
    command = ["up", "--ssh", "@hosts.txt", "--no-notebook", *flags]
    assert "with other settings" in user(*command, "--env", "A=1", code=1, env=elsewhere).stderr
    assert not list(user.folder.glob("elsewhere/slices/*"))
    assert "taken over as it is" in user(*command, env=elsewhere).stderr
    assert user.run("print(kept)", env=elsewhere).stdout.strip() == "[0-2] 42"

    hosts[2].ours("controller").kill()
    assert "the controller has ended on rank 0 (c)" in user.run("1", code=1).stderr
    up(user, "@hosts.txt", *flags)
    assert printed(user, "print(kept)") == "[0-2] 42"
    user("down", "--yes", env=elsewhere)

    hosts[0].authorize("")
    assert "can't stop the slice on rank 1 (a:22)" in user("down", "--yes", code=1).stderr
    user("down", "--yes", "--force")
    assert_clean(hosts)


def test_the_runtime_and_pushes_go_from_host_to_host(user, start):
    hosts = start(*"abcdefgh")
    assert "can't fetch" not in up(user, hosts, "--python", sys.executable).stderr

    def sent():
        devices = (re.findall(r"eth\d:(?: +\d+){8} +(\d+)", host.run("cat", "/proc/net/dev")) for host in hosts)
        return [sum(map(int, counts)) for counts in devices]

    before = sent()
    runtimes = [round(each / os.path.getsize(user.binary)) for each in before]
    assert sum(runtimes) == 7 > runtimes[0]
    (user.folder / "code").mkdir()
    (user.folder / "code/data").write_bytes(os.urandom(8_000_000))
    user("sync", user.folder / "code")
    assert [round((now - was) / 8_000_000) for now, was in zip(sent(), before, strict=True)] == [1] * 7 + [0]


def test_the_runtime_goes_on_from_where_a_cut_left_it(user, start):
    (host,) = start("far")
    subprocess.run(f"tc qdisc add dev out{host.number} root tbf rate 8mbit burst 64k latency 50ms".split(), check=True)

    def arrived():
        return sum(file.stat().st_size for file in host.home.glob(".tpukernel/*/0/arrived.*"))

    with user.start("up", "--ssh", host.external, "--no-notebook", "--python", sys.executable) as starting:
        wait_for(lambda: arrived() > 4 << 20, "a part of the runtime")
        [writer] = (process for process, line in host.processes() if line.startswith("dd "))
        next(process for process in writer.parents() if process.name().startswith("sshd")).kill()
        wait_for(lambda: [line for _, line in host.processes() if re.match(r"dd .* seek=[1-9]", line)], "the rest")
        subprocess.run(f"tc qdisc delete dev out{host.number} root".split(), check=True)
        said = starting.stdout.read()
    assert starting.returncode == 0 and re.search(r"\d+ [KM]iB of \d+ MiB, \d+ [KM]iB/s, \S+ left", said), said
    assert not arrived() and printed(user, "print(1)") == "[0] 1"


def test_what_keeps_up_from_logging_in_is_said_once_for_each_cause(user, start):
    good, *others = start("good", "locked-1", "locked-2")
    for host in others:
        host.authorize("")
    told = up(
        user, ",".join([good.external, *(host.external for host in others), f"{good.external}:23"]), code=1
    ).stderr
    assert "[1-2] ada@HOST: Permission denied" in told and "[3] ssh: connect to host" in told
    assert_clean([good])

    known = user.folder / ".ssh/known_hosts"
    known.write_text(f"{good.external} {make_key(user.folder / 'another')}")
    assert "host key is not the one in" in up(user, [good], "--ssh-option", "StrictHostKeyChecking=no", code=1).stderr
    known.unlink()
    assert "accept its key" in up(user, [good], "--ssh-option", "StrictHostKeyChecking=yes", code=1).stderr


def test_an_option_that_ssh_does_not_know_is_refused(user):
    assert "Bad configuration option" in user("up", "--ssh", "a", "--ssh-option", "Usr=ada", code=2).stderr


def test_a_conda_environment_whose_python_lacks_ipython(user, start):
    [host] = start("alone")
    assert "neither conda nor micromamba is installed" in up(user, [host], "--conda-env", "lab", code=1).stderr
    user("down", "--yes")

    (host.home / "bin").mkdir()
    shutil.copy(shutil.which("micromamba"), host.home / "bin")
    (host.home / ".profile").write_text("export MAMBA_ROOT_PREFIX=$HOME/mamba\n")
    host.run(sys.executable, "-m", "venv", "/home/ada/mamba/envs/lab")
    prefix = host.home / "mamba/envs/lab"
    (prefix / "conda-meta").mkdir()
    (prefix / "etc/conda/activate.d").mkdir(parents=True)
    (prefix / "etc/conda/activate.d/mine.sh").write_text("export ACTIVATED=yes\n")
    assert "has no IPython, and pip can't install it" in up(user, [host], "--conda-env", "lab", code=1).stderr
    up(user, [host], "--conda-env", "lab", "--wheelhouse", os.environ["TPUKERNEL_TEST_WHEELS"])
    code = "import os, sys; print(sys.prefix, os.environ['ACTIVATED'])"
    assert printed(user, code).endswith("/home/ada/mamba/envs/lab yes")
    # What the user installs later comes before what we installed.
    [site_packages] = prefix.glob("lib/*/site-packages")
    (site_packages / "cloudpickle.py").write_text("")
    found = user("run", "--", "python", "-c", "import cloudpickle; print(cloudpickle.__file__)").stdout
    assert "/envs/lab/" in found
    with Screen(user) as screen:
        screen.shows("ada@alone")
        screen.type("command -v python3")
        screen.shows("/home/ada/mamba/envs/lab/bin/python3")
    user("down", "--yes")
    assert_clean([host])
    assert not list(prefix.glob("lib/*/site-packages/IPython"))


def image():
    """An image that is little more than a name. The tests mount the programs into it."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("in-the-image"))
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            tar.addfile(link)
    return archive.getvalue()


def test_the_worker_runs_in_a_container(user, start):
    hosts = start("a", "b")
    flags = ["--python", sys.executable, "--docker-image", "localhost/lab", "--env", "WORD=two\nlines"]
    flags += [f"--docker-run-flag=-v {path}:{path}:ro" for path in ("/usr", *PYTHON_PATHS)]
    flags += ["--docker-run-flag", "--pull=never", "--docker-run-flag=--env=FLAG=a b"]
    hosts[0].run("podman", "import", "--quiet", "-", "localhost/lab", input=image())
    told = up(user, hosts, *flags, code=1).stderr
    assert "can't start the engine on rank 1" in told and "localhost/lab" in told
    hosts[1].run("podman", "import", "--quiet", "-", "localhost/lab", input=image())
    up(user, hosts, *flags)
    code = "import os; print(os.path.exists('/in-the-image'), repr(os.environ['WORD']), os.environ['FLAG'])"
    assert printed(user, code) == r"[0-1] True 'two\nlines' a b"
    assert not [line for line in command_lines() if "WORD" in line or "FLAG=" in line]
    assert "8896" in user("preflight").stdout
    with Screen(user) as screen:
        screen.shows("typing goes to all 2 hosts")
        wait_for(lambda: screen.text().count("# \n") == 2, screen)
        screen.type("echo /in-the-* of $TPUKERNEL_RANK")
        screen.shows("/in-the-image of 0", "/in-the-image of 1")

    # The engine outlives Docker's client, and `up` leaves it alone.
    printed(user, "kept = 42")
    for process, line in hosts[0].processes():
        if "podman run" in line or "docker run" in line:
            process.kill()
    user("up")
    assert printed(user, "print(kept)") == "[0-1] 42"

    check_a_killed_engine_leaves_nothing(user, hosts[1])

    # A Docker that does not answer may still have the container.
    hosts[0].run("mount", "--bind", "/bin/false", "/usr/local/bin/docker")
    assert "can't remove the container" in user("down", "--yes", code=1).stderr
    hosts[0].run("umount", "/usr/local/bin/docker")
    user("down", "--yes")
    assert_clean(hosts)
    assert not any(host.run("podman", "ps", "--all", "--quiet") for host in hosts)
