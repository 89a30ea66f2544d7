"""The first thing that each container runs. Python is all that an image is sure to have.

Usage: boot.py STEP [ARGUMENT...]. A container's step is its name.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import pwd
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import packages
import volume
from staging import Failure, check_python, digest, say, staged
from volume import COMMON, CONFIG, LOCAL, NOTEBOOKS, PRIVATE

SPEC: dict[str, Any] = json.loads((CONFIG / "slice.json").read_text())
# These hold the key, so they are on each pod's own disk.
CLIENT_FILE = LOCAL / "security" / "ipcontroller-client.json"
ENGINE_FILE = LOCAL / "ipcontroller-engine.json"
STATE = PRIVATE / "state"
# The folders of the installed packages. The hub writes it when all that these settings need is on the volume.
INSTALLED = PRIVATE / f"installed-{digest(SPEC)}.json"
BINARY = LOCAL / "bin" / "tpukernel"
JAX_PORT = 8482
# For PyTorch's store, clear of the ports from 8476 on that torch_xla gives its processes.
MASTER_PORT = 8500
TPU_PORT = 8471


def unpacked(kind: str) -> Path:
    """The content-addressed folder of the `runtime` or the `wheelhouse`."""
    return COMMON / kind / str(SPEC[kind])


def fetch(kind: str) -> Path:
    volume.wait_until(lambda: volume.exists(unpacked(kind)), f"`tpukernel up` to send the {kind}")
    return unpacked(kind)


def is_sound(runtime: Path) -> bool:
    binary = runtime / "bin" / "tpukernel"
    return binary.is_file() and volume.file_id(binary) == SPEC["runtime"]


def preinstalled() -> str:
    binary = shutil.which("tpukernel") or shutil.which("tpukernel", path=os.path.dirname(sys.executable))
    if not binary:
        raise Failure("the image has no tpukernel", "build it with k8s/Dockerfile, or leave out --preinstalled")
    found = subprocess.run([binary, "--version"], capture_output=True, text=True, check=False).stdout.split()[1:2]
    if found != [SPEC["version"]]:
        message = f"the image has tpukernel {' '.join(found)}, and `up` is {SPEC['version']}"
        raise Failure(message, "build the image again, or leave out --preinstalled")
    return binary


def copy_runtime() -> None:
    """Takes the pod's own copy, as a volume may forbid running programs, or stall."""
    if BINARY.exists():
        return
    with staged(LOCAL / "bin") as folder:
        folder.chmod(0o755)
        if SPEC["runtime"] is None:
            (folder / "tpukernel").symlink_to(preinstalled())
        else:
            source = unpacked("runtime")
            volume.wait_until(lambda: volume.exists(source), "the runtime to reach the volume")
            for part in ("python", "jupyter"):
                shutil.copytree(source / part, LOCAL / part, dirs_exist_ok=True)
            shutil.copyfile(source / "bin" / "tpukernel", folder / "tpukernel")
            if volume.file_id(folder / "tpukernel") != SPEC["runtime"]:
                raise Failure(f"{source} is damaged", "`tpukernel down` and `up` copy it again")
            (folder / "tpukernel").chmod(0o755)
        packages.write_path_hook(LOCAL / "python")


def variables(sites: list[str]) -> dict[str, str]:
    """What makes the runtime and the volume's packages usable."""

    def extended(name: str, before: list[Path], after: list[Path]) -> str:
        return os.pathsep.join(filter(None, [*map(str, before), os.environ.get(name), *map(str, after)]))

    prefixes = [Path(folder).parents[2] for folder in sites]
    paths = packages.path_variables(sites, LOCAL / "python")
    added = {
        **paths,
        "PATH": os.pathsep.join([str(BINARY.parent), paths["PATH"]]),
        "JUPYTER_PATH": extended("JUPYTER_PATH", [LOCAL / "jupyter"], [p / "share/jupyter" for p in prefixes]),
        "JUPYTER_CONFIG_PATH": extended("JUPYTER_CONFIG_PATH", [], [prefix / "etc/jupyter" for prefix in prefixes]),
        "TPUKERNEL_PYTHON": sys.executable,
        "TPUKERNEL_SHARED_DIR": str(NOTEBOOKS),
    }
    for prefix in prefixes:
        if (prefix / "share/jupyter/lab/static").is_dir():
            added["JUPYTERLAB_DIR"] = str(prefix / "share/jupyter/lab")
    if not os.access(os.path.expanduser("~"), os.W_OK):
        (LOCAL / "home").mkdir(exist_ok=True)
        added["HOME"] = str(LOCAL / "home")
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        added["USER"] = os.environ.get("USER", "tpukernel")
    return added


def wait_for_image() -> None:
    """Keeps the pod's containers from starting until `up` has given them the image's digest."""
    volume.wait_until(lambda: volume.PINNED_IMAGE.read_text() != "", "`tpukernel up` to pin the image")


def provide(requirements: list[str], earlier: list[str], warm: str = "") -> list[str]:
    """Installs what the volume lacks of these, on top of the `earlier` folders, and returns the folders of both.

    The code `warm` compiles what it imports, here and once.
    """
    if not requirements:
        return earlier
    prefix = COMMON / "packages" / packages.address(requirements, SPEC["wheelhouse"])
    is_new = not volume.exists(prefix)
    if is_new:
        wheelhouse = fetch("wheelhouse") if SPEC["wheelhouse"] else None
        packages.install(requirements, wheelhouse, prefix, variables(earlier) if earlier else None)
    sites = earlier + packages.site_folders(prefix)
    if is_new and warm:
        subprocess.run([sys.executable, "-c", warm], env={**os.environ, **variables(sites)}, check=False)
    return sites


def install() -> None:
    """Provides what cells need. JupyterLab takes far longer, so its own container installs it."""
    volume.check_writable()
    if SPEC["runtime"]:
        if volume.exists(unpacked("runtime")) and not is_sound(unpacked("runtime")):
            shutil.rmtree(unpacked("runtime"))
        fetch("runtime")
    copy_runtime()

    # Only this step can receive it, and the notebook's step may need it.
    if SPEC["wheelhouse"] and SPEC["notebook"] and packages.missing(packages.NOTEBOOK_NEEDS):
        fetch("wheelhouse")
    asked = (volume.SECRETS / "requirements.txt").read_text(encoding="utf-8").splitlines()
    warm = "import cloudpickle, IPython; IPython.InteractiveShell.instance().run_cell('pass')"
    sites = provide(packages.missing(packages.HOST_NEEDS) + asked, [], warm)
    volume.write_json(INSTALLED, sites)
    wait_for_image()
    say("starting the hub")


def copy() -> None:
    volume.wait_until(lambda: volume.exists(INSTALLED) or volume.exists(unpacked("runtime")), "the runtime")
    # While the hub installs. If the runtime is damaged, the hub replaces it first.
    with contextlib.suppress(Failure, OSError):
        copy_runtime()
    volume.wait_until(lambda: volume.exists(INSTALLED), "the hub to install the runtime and packages")
    copy_runtime()


def host_sites() -> list[str]:
    copy()
    sites: list[str] = json.loads(INSTALLED.read_text())
    return sites


def become(command: list[str | Path], sites: list[str], more: dict[str, str]) -> NoReturn:
    added = {**variables(sites), **more}
    # For `tpukernel pod enter`.
    volume.write_json(LOCAL / "environment.json", added)
    os.chdir(NOTEBOOKS)
    os.execve(command[0], [str(argument) for argument in command], {**os.environ, **added})


def controller(*options: str) -> NoReturn:
    folders: list[str | Path] = ["--profile-dir", LOCAL, "--state-dir", STATE]
    become([BINARY, "controller", "--plain-on-loopback", *folders, *options], host_sites(), {})


def notebook(*options: str) -> NoReturn:
    more = {"TPUKERNEL_CONNECTION_FILE": str(CLIENT_FILE), "TPUKERNEL_NAME": SPEC["name"]}
    # The user's settings and open tabs outlive the slice.
    kept = {"JUPYTERLAB_SETTINGS_DIR": COMMON / "lab/settings", "JUPYTERLAB_WORKSPACES_DIR": COMMON / "lab/workspaces"}
    more.update({name: os.environ.get(name, str(path)) for name, path in kept.items()})
    sites = host_sites()
    # The notebook has the hosts' packages too, at the same versions, so that values pass between them.
    for folder in sites:
        site.addsitedir(folder)
    sites = provide(packages.missing(packages.NOTEBOOK_NEEDS), sites)
    say("starting JupyterLab")
    become([sys.executable, "-m", "jupyterlab", *options], sites, more)


def peers(pattern: str) -> dict[str, str]:
    """What tells libtpu its slice's hosts. In the pods, these lists would grow with the square of the hosts."""
    names = [pattern.replace("{}", str(index)) for index in range(SPEC["hosts_per_slice"])]
    found = {"TPU_WORKER_HOSTNAMES": ",".join(names)}
    if SPEC["accelerator"] == "tpu7x":
        found["TPU_PROCESS_ADDRESSES"] = ",".join(f"{name}:{TPU_PORT}" for name in names)
        found["TPU_PROCESS_PORT"] = str(TPU_PORT)
    return found


def engine(first_host: str, connection: str) -> NoReturn:
    more = {"TPUKERNEL_TUNED": SPEC["accelerator"]} if SPEC["tune"] else {}
    lasting = {"TPUKERNEL_SAVES": COMMON / "saves" / SPEC["name"], "TPUKERNEL_LASTING": PRIVATE / "hosts"}
    master = {"TPUKERNEL_MASTER_ADDR": first_host, "TPUKERNEL_MASTER_PORT": MASTER_PORT}
    more.update({name: os.environ.get(name, str(value)) for name, value in {**lasting, **master}.items()})
    if pattern := os.environ.get("TPUKERNEL_HOST_PATTERN"):
        for name, value in peers(pattern).items():
            # Ours replace what a device plugin has set. `--env` replaces ours, and unsets them if it is empty.
            if name not in SPEC["env"]:
                more[name] = value
            elif not os.environ.get(name):
                os.environ.pop(name, None)
    # With chips, JAX finds its cluster from the TPU_* variables.
    if not glob.glob("/dev/accel[0-9]*") and not glob.glob("/dev/vfio/[0-9]*"):
        more["TPUKERNEL_JAX_COORDINATOR"] = f"{first_host}:{JAX_PORT}"
    sites = host_sites()
    # Asking for the hub's name before it exists would leave DNS remembering that it doesn't.
    volume.wait_until(lambda: volume.exists(STATE / "controller.json"), "the controller to start")
    volume.write_json(ENGINE_FILE, {**json.loads(connection), "key": (volume.SECRETS / "key").read_text()})
    become([BINARY, "engine", "--file", ENGINE_FILE, "--python", sys.executable], sites, more)


def client_file() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        volume.wait_until(CLIENT_FILE.exists, "the controller's connection file")
    sys.stdout.write(CLIENT_FILE.read_text())


def tidy() -> None:
    """Deletes the private files. Those that are open linger on NFS under other names, until the pods end."""
    shutil.rmtree(PRIVATE, ignore_errors=True)
    left = [name for _, _, names in os.walk(PRIVATE) for name in names if not name.startswith(volume.LINGERING)]
    if left:
        sys.exit(f"can't delete {left[0]}")


STEPS: dict[str, Any] = {
    "folders": lambda: volume.make_folders(f"{SPEC['name']}-{SPEC['id']}", SPEC["uid"]),
    "wait": wait_for_image,
    "install": install,
    "controller": controller,
    "notebook": notebook,
    "copy": copy,
    "engine": engine,
    "arrived": lambda kind, sha256: print(volume.arrived(unpacked(kind), sha256)),
    "receive": lambda kind, sha256, *span: volume.receive(unpacked(kind), sys.stdin.buffer, sha256, *map(int, span)),
    "client-file": client_file,
    "tidy": tidy,
}


def main(step: str, *arguments: str) -> None:
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        check_python()
        STEPS[step](*arguments)
    except (Failure, OSError) as failure:
        # Kubernetes puts this file, or else the log's end, in the pod's status.
        with contextlib.suppress(OSError):
            Path("/dev/termination-log").write_text(str(failure))
        sys.exit(str(failure))


if __name__ == "__main__":
    main(*sys.argv[1:])
