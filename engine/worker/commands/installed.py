"""What `%pip` has changed on this host, so that one which replaces it can install the same versions."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from .. import lasting
from ..transfer.sources import scratch

VERSION = 1
# pip's options that say where packages come from.
SOURCES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")
LOGIN = re.compile(r"://([^/\s]+)@([^/\s]+)/")


def _requirement(distribution: metadata.Distribution) -> str:
    if not (text := distribution.read_text("direct_url.json")):
        return f"{distribution.metadata['Name']}=={distribution.version}"
    found = json.loads(text)
    url, control = found["url"], found.get("vcs_info")
    if control:
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    url += f"#subdirectory={found['subdirectory']}" if "subdirectory" in found else ""
    return f"-e {url}" if found.get("dir_info", {}).get("editable") else f"{distribution.metadata['Name']} @ {url}"


def look() -> dict[str, tuple[str, str]]:
    """By name, each package's line in a requirements file, and its version. The first on the path counts."""
    importlib.invalidate_caches()
    found = {}
    for distribution in reversed(list(metadata.distributions())):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # What a failed installation has left.
            found[re.sub(r"[-_.]+", "-", distribution.metadata["Name"]).lower()] = (
                _requirement(distribution),
                distribution.version,
            )
    return found


def _origins(command: str) -> dict[str, Any]:
    """`sources` are lines of a requirements file. `logins`, by server, are what pip drops from an address."""
    try:
        typed = shlex.split(os.path.expandvars(command))
    except ValueError:
        typed = []
    words = [part for word in typed for part in (word.split("=", 1) if word.startswith("--") else [word])]
    lines: list[str] = []
    for file in (value for option, value in itertools.pairwise(words) if option in ("-r", "--requirement")):
        with contextlib.suppress(OSError, ValueError):
            lines += (os.path.expandvars(line.strip()) for line in Path(file).read_text("utf-8-sig").splitlines())
    sources = [f"{option} {value}" for option, value in itertools.pairwise(words) if option in SOURCES]
    sources += [line for line in lines if line.startswith((*SOURCES, "--no-index"))]
    sources += [word for word in words if word == "--no-index"]
    used = " ".join(each for each in words + lines if not each.startswith("#"))
    return {"sources": sources, "logins": {server: login for login, server in LOGIN.findall(used)}}


def _with_lasting_copy(line: str, folder: Path, may_write: bool) -> str:
    """A file or a project that the notebook had sent is in the engine's folder, which goes with it."""
    start, _, url = line.partition("file://")
    if not url or not (path := Path(unquote(urlsplit(f"file://{url}").path))).is_relative_to(scratch()):
        return line
    copy = folder / path.relative_to(scratch())
    if may_write:
        shutil.rmtree(copy.parent, ignore_errors=True)
        shutil.copytree(path.parent, copy.parent)
    return start + copy.as_uri()


def _read(path: str) -> dict[str, Any]:
    try:
        found = dict(json.loads(Path(path).read_bytes()))
    except FileNotFoundError:
        return {"version": VERSION, "steps": []}
    if found["version"] != VERSION:
        raise ValueError(f"{path} has version {found['version']}")
    return found


def note(command: str, before: dict[str, tuple[str, str]], lock: str | None, is_lead: bool) -> None:
    """`lock` is a file beside the packages. While it is there, so are they."""
    path, found, after = lasting.of_rank("packages"), lasting.folder(), look()
    changed = {name: after.get(name) for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    if not (path and found and changed):
        return
    try:
        record, folder = _read(path), Path(found[0])
        for step in record["steps"]:
            step["packages"] = {name: line for name, line in step["packages"].items() if name not in changed}
        packages = {
            name: now and _with_lasting_copy(now[0], folder, is_lead or not found[1]) for name, now in changed.items()
        }
        steps = [*record["steps"], {**_origins(command), "packages": packages}]
        lasting.write(
            path, json.dumps({**record, "lock": lock, "steps": [step for step in steps if step["packages"]]}).encode()
        )
    except (OSError, ValueError, KeyError) as cause:
        print(f"Warning: a host that is replaced will lack these packages: {cause}", file=sys.stderr)


def _pip(*arguments: str) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "pip", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise OSError((done.stderr.strip().splitlines() or ["pip failed"])[-1])


@contextlib.contextmanager
def _warning_of_failure() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as cause:
        lasting.warnings.append(f"this host lacks packages that `%pip` had installed, so install them again: {cause}")


def _repeat(step: dict[str, Any], present: dict[str, tuple[str, str]]) -> None:
    due = {name: line for name, line in step["packages"].items() if present.get(name, [None])[0] != line}
    if unwanted := [name for name, line in due.items() if line is None]:
        _pip("uninstall", "--yes", *unwanted)
    if lines := [line for line in due.values() if line]:
        for server, login in step["logins"].items():
            lines = [line.replace(f"://{server}/", f"://{login}@{server}/") for line in lines]
        # An address may hold a token, and anyone can read a command line.
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            print(*step["sources"], *lines, sep="\n", file=file, flush=True)
            _pip("install", "--no-input", "--no-deps", "--requirement", file.name)


def bring_back(path: str) -> None:
    """Before the worker imports anything that may change. A step that fails holds no other back."""
    with _warning_of_failure():
        record = _read(path)
        if record["lock"] and os.path.exists(record["lock"]):
            return
        present = look()
        for step in record["steps"]:
            with _warning_of_failure():
                _repeat(step, present)
        importlib.invalidate_caches()
