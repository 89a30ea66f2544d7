"""`tpukernel run -- COMMAND`: a program, as a child of the worker."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import synced_before
from ..frameworks import child_site, peers
from ..interrupts import interrupts
from ..shell import Failed
from .awaited import announce

# How long the program gets after each signal, before the next.
ESCALATION = ((signal.SIGINT, 2.0), (signal.SIGTERM, 2.0), (signal.SIGKILL, 2.0))

# JAX's own is 8482.
SPARE_JAX_PORT = "8483"
# As with JAX, a command gets the port after the worker's.
MASTER_PORT = "TPUKERNEL_MASTER_PORT"
PYTHONS = ("python", "python3")
CHIPS = ("/dev/accel", "/dev/vfio/")


class CommandFailed(Exception):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _scratch() -> str | None:
    """The engine's folder, which is removed even if this Python is killed."""
    folder = os.environ.get("TPUKERNEL_SCRATCH")
    return folder if folder and os.path.isdir(folder) else None


def _name_python(folder: Path) -> list[str]:
    """For scripts, where this Python's own folder lacks those names or gives them to another, as Ubuntu's does.
    Gives the folder that has them, if any."""
    own, scripts = Path(sys.executable), folder / "bin"
    for name in PYTHONS:
        if own.with_name(name).resolve() != own.resolve():
            scripts.mkdir(exist_ok=True)
            # A link would be `sys.executable`, which venv and pip write into files that outlast it.
            (scripts / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(own))} "$@"\n')
            (scripts / name).chmod(0o700)
    return [str(scripts)] if scripts.exists() else []


@contextlib.contextmanager
def _environment(extra: dict[str, str]) -> Iterator[dict[str, str]]:
    environment = dict(os.environ)
    # The worker's own JAX may be serving on the usual port, and a stranger that joined it there would end it.
    if peers.COORDINATOR in environment:
        host, _, port = environment[peers.COORDINATOR].rpartition(":")
        environment[peers.COORDINATOR] = environment["JAX_COORDINATOR_BIND_ADDRESS"] = f"{host}:{int(port) + 1}"
    else:  # Whether or not this host has imported JAX, since all hosts must agree.
        environment.setdefault(peers.PORT, SPARE_JAX_PORT)
    if environment.get(MASTER_PORT, "").isdigit():
        environment[MASTER_PORT] = str(int(environment[MASTER_PORT]) + 1)
    if "matplotlib_inline" in environment.get("MPLBACKEND", ""):
        del environment["MPLBACKEND"]
    # `python` means the hosts' Python, even if its environment was never activated.
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment.get("PATH", os.defpath)])
    environment.update(extra)
    if synced := synced_before.roots():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*synced, environment.get("PYTHONPATH")]))
    has_no_chips = environment.get("JAX_PLATFORMS") == "cpu" or peers.COORDINATOR in environment
    environment.setdefault("PJRT_DEVICE", "CPU" if has_no_chips else "TPU")
    with contextlib.ExitStack() as cleanup:
        # A Python program needs the same help as the worker.
        try:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tpukernel-", dir=_scratch()))
            child_site.write(Path(folder))
            if "PATH" not in extra:
                environment["PATH"] = os.pathsep.join([*_name_python(Path(folder)), environment["PATH"]])
        except OSError as cause:
            # The command may be the very one that makes room on the disk.
            print(f"tpukernel can't set up Python programs on this host, and goes on: {cause}", file=sys.stderr)
        else:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))
        yield environment


def _worker_holds_chips() -> bool:
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(CHIPS):
                return True
    return False


def _stop(program: subprocess.Popen[bytes]) -> None:
    """Ends the program and all of its group."""
    for number, patience in ESCALATION:
        deadline = time.monotonic() + patience
        try:
            os.killpg(program.pid, number)
            while time.monotonic() < deadline:
                program.poll()
                os.killpg(program.pid, 0)
                time.sleep(0.02)
        except (ProcessLookupError, PermissionError):
            break
    program.poll()


def run(shell: object, request: dict[str, Any], buffers: object) -> None:
    interrupts.defer()
    argv = request["argv"]
    first = sys.executable if argv[0] in PYTHONS and "PATH" not in request["env"] else argv[0]
    with _environment(request["env"]) as environment:
        try:
            program = subprocess.Popen([first, *argv[1:]], env=environment, start_new_session=True)
        except OSError as cause:
            raise Failed(CommandFailed(f"can't run `{argv[0]}`: {cause.strerror}")) from None
        try:
            announce(program.pid)
            interrupts.resume()
            code = program.wait()
            interrupts.defer()
        except KeyboardInterrupt:
            interrupts.defer()
            _stop(program)
            stopped = KeyboardInterrupt()
            stopped._render_traceback_ = lambda: [f"`{argv[0]}` was stopped"]  # type: ignore[attr-defined]
            raise Failed(stopped) from None
    if code:
        # Its children would keep the chips from the next try.
        _stop(program)
        how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if _worker_holds_chips():
            how += ". The slice's own Python holds the chips; if the command needs them, run `tpukernel restart` first"
        raise Failed(CommandFailed(f"`{argv[0]}` {how}"))
