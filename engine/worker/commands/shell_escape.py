"""`!command`, and `%pip`, which comes down to one."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import re
import select
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
import termios
import time
from collections.abc import Callable
from typing import BinaryIO

from .. import user_site
from ..interrupts import interrupts
from ..output import origins
from ..transfer.pip_files import with_copies
from .awaited import announce

# How long an interrupted command has before it is killed.
GRACE = 1.0

_INSTALLS = re.compile(r"\b(pip[\d.]*|conda|mamba|micromamba)['\"]?\s+(-\S+\s+)*(install|uninstall|remove|update)\b")
LOCK_FILE = ".tpukernel-install.lock"

# What a user types may hold a token, and anyone can read a command line. So the shell finds its command in its
# environment, and the pip of `%pip` reads its arguments from a pipe.
_COMMAND = "TPUKERNEL_COMMAND"
_RUN_COMMAND = f'eval "unset {_COMMAND}; ${_COMMAND}"'
_RUN_PIP = (
    "import sys; sys.path[:] = filter(None, sys.path); import os, runpy; "
    "sys.argv[1:] = map(os.fsdecode, sys.stdin.buffer.read().split(bytes(1))[:-1]); "
    "runpy.run_module('pip', run_name='__main__', alter_sys=True)"
)


class InstallError(Exception):
    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mInstallError\x1b[0m: {self}"]


def _relay(terminal: int, child: subprocess.Popen[bytes], write: Callable[[str], object]) -> None:
    """Until the command ends, even if something that it left behind keeps the terminal open."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    waiting = select.poll()
    waiting.register(terminal, select.POLLIN)
    ended: float | None = None
    while ended is None or time.monotonic() < ended + GRACE:
        if ended is None and child.poll() is not None:
            ended = time.monotonic()
        if waiting.poll(50):
            try:
                data = os.read(terminal, 1 << 16)
            except OSError:  # Linux's way to say that the other end is closed.
                data = b""
            write(decode(data, not data))
            if not data:
                return
        elif ended is not None:
            return


def _hide_pip_arguments(command: str) -> str:
    python = shlex.quote(sys.executable)
    arguments = command.removeprefix(f"{python} -m pip ")
    if arguments == command or not arguments.strip():
        return command
    # `printf` is built into the shell.
    return f"""_pip() {{ printf '%s\\0' "$@" | {python} -c {shlex.quote(_RUN_PIP)} pip; }}; _pip {arguments}"""


def _start(command: str) -> tuple[subprocess.Popen[bytes], int]:
    """On a terminal, as in a notebook, so that programs write at once and in colour. Returns our end of it too."""
    ours, theirs = os.openpty()
    try:
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        child = subprocess.Popen(
            _RUN_COMMAND,
            shell=True,
            executable="/bin/bash" if os.path.exists("/bin/bash") else None,
            env={
                **os.environ,
                "TERM": "xterm-color",
                "PAGER": "cat",
                "GIT_PAGER": "cat",
                _COMMAND: _hide_pip_arguments(command),
            },
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    return child, ours


def _run(command: str, write: Callable[[str], object]) -> int:
    """IPython's own way forks this process, which JAX's threads make unsafe, and swallows an interrupt."""
    # An interrupt before we hold the child would leave it running.
    deferring = interrupts.defer()
    try:
        child, ours = _start(command)
    except BaseException:
        if deferring:
            interrupts.resume()
        raise
    with open(ours, "rb", buffering=0):
        try:
            announce(child.pid)
            if deferring:
                interrupts.resume()
            _relay(ours, child, write)
            return child.wait()
        except BaseException as stopped:
            try:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGINT)
                    child.wait(GRACE)
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            _relay(ours, child, write)
            raise stopped.with_traceback(None) from None


def _is_one_command(command: str) -> bool:
    """Whether it does nothing else, and means the same on every host."""
    words = shlex.shlex(command, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return not any(word[0] in words.punctuation_chars for word in words) and not re.search(r"[$`\n]", command)
    except ValueError:
        return False


def _open_lock(command: str) -> tuple[int, str] | None:
    """A file in the folder that packages go to, which is shared by just the hosts that share that folder. Gives the
    folder too."""
    target = re.search(r"\s(?:-t|--target|--prefix)[\s=]+([^\s'\"$]+)", command)
    named = target[1] if target else os.environ.get("PIP_TARGET") or os.environ.get("PIP_PREFIX")
    own = None if "--user" in command.split() or os.environ.get("PIP_USER") else sysconfig.get_path("purelib")
    for folder in filter(None, [named and os.path.expanduser(named), own, site.getusersitepackages()]):
        with contextlib.suppress(OSError):  # Then the installer can't write there either.
            os.makedirs(folder, exist_ok=True)
            return os.open(os.path.join(folder, LOCK_FILE), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), folder
    return None


class _Record:
    """How this user's last installation in a folder went. An installer's output may repeat a token, so it is kept
    only if the file system keeps it private. Without it, each host installs for itself."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, f".tpukernel-install-{os.geteuid()}.json")

    def _open(self) -> BinaryIO:
        """Anew each time, which makes NFS look for changes."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_mode & 0o077:
            os.close(descriptor)
            raise PermissionError(f"others can read {self._path}")
        return open(descriptor, "r+b")

    def read(self) -> bytes:
        with contextlib.suppress(OSError), self._open() as file:
            return file.read()
        return b""

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError), self._open() as file:
            file.truncate()
            file.write(data)


def _run_installer(command: str, write: Callable[[str], object]) -> int:
    """Each host's copy of a file has a path of its own, so the output goes by the one that was typed."""
    command, typed = with_copies(command) if _is_one_command(command) else (command, {})

    def write_as_typed(text: str) -> None:
        for copy, path in typed.items():
            text = text.replace(copy, path)
        write(text)

    return _run(command, write_as_typed)


def _install(command: str, found: tuple[int, str] | None) -> int:
    """Hosts that share an environment take turns. One that waited while another ran the same command only repeats
    that one's output, so that 64 hosts install once and their output folds."""
    if found is None:
        return _run_installer(command, sys.stdout.write)
    descriptor, folder = found
    record = _Record(folder)
    before = record.read()
    with open(descriptor, "r+b", buffering=0) as lock:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        lock.truncate()  # An earlier release may have left a command in it.
        after = record.read()
        this = [2, origins.job().number, hashlib.sha256(os.fsencode(command)).hexdigest()]  # First, its version.
        with contextlib.suppress(ValueError, TypeError):
            *that, _, code, output = json.loads(after)
            if after != before and that == this and _is_one_command(command):
                sys.stdout.write(output)
                return int(code)
        pieces: list[str] = []

        def write(text: str) -> None:
            pieces.append(text)
            sys.stdout.write(text)

        code = _run_installer(command, write)
        record.write(json.dumps([*this, time.time_ns(), code, "".join(pieces)]).encode())
        return code


def system(command: str) -> int:
    if command.rstrip().endswith("&"):
        raise OSError("Background processes not supported.")
    if not _INSTALLS.search(command):
        return _run(command, sys.stdout.write)
    from . import installed

    before, lock = installed.look(), _open_lock(command)
    code = _install(command, lock)
    user_site.look_again()
    importlib.invalidate_caches()
    if re.search(r"\bpip", command):
        installed.note(command, before, lock and os.path.join(lock[1], LOCK_FILE), origins.job().lead)
    if code != 0 and _is_one_command(command):
        # Going on would leave hosts with different packages, and nobody the wiser.
        raise InstallError(f"the installer ended with exit code {code}; its output says why")
    return code
