"""The slice's folders on the shared volume, and how files get there and are found.

On the volume, `.tpukernel` holds `common`, and a private folder for each slice under `slices`. Only the step that makes
them sees it so. In all other containers `common` covers `.tpukernel`, and their own private folder is mounted apart.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from staging import ABANDONED_AFTER_SECONDS, Failure, say, staged

CONFIG = Path("/etc/tpukernel")
PINNED_IMAGE = Path("/etc/tpukernel-pod/image")
SECRETS = Path("/var/run/secrets/tpukernel")
LOCAL = Path("/tpukernel")
SHARED = Path("/shared")
NOTEBOOKS = SHARED / "notebooks"
OURS = SHARED / ".tpukernel"
# Each user has folders of their own, so that root and non-root images can share a volume.
COMMON = OURS / f"uid-{os.getuid()}"
PRIVATE = Path("/var/lib/tpukernel") / COMMON.name
# How a file that was deleted while open is named, until it is closed.
LINGERING = (".nfs", ".fuse_hidden")


def sha256_of(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            total.update(block)
    return total.hexdigest()


def file_id(path: Path) -> str:
    return sha256_of(path)[:16]


def cannot_write(folder: Path, error: OSError) -> Failure:
    return Failure(
        f"uid {os.geteuid()} can't write to {folder} on the volume: {error.strerror}",
        "free some room, let that user write there, or run as the folder's owner with --uid",
    )


def make_folders(private_name: str, uid: int | None) -> None:
    """Makes, as root, the folders that pods mount. Those that exist keep their modes."""
    os.umask(0)
    # Some provisioners close a new volume to all but root. A server that squashes root refuses this.
    with contextlib.suppress(PermissionError):
        if set(os.listdir(SHARED)) <= {"lost+found"}:
            SHARED.chmod(SHARED.stat().st_mode | 0o055)
    for folder in (NOTEBOOKS, OURS, OURS / "common", OURS / "slices", OURS / "slices" / private_name):
        mode = 0o777 if folder == NOTEBOOKS else 0o1777
        try:
            try:
                folder.mkdir(mode, exist_ok=True)
            except PermissionError:
                # Such a server may still let the pods' own user write.
                os.seteuid(folder.parent.stat().st_uid if uid is None else uid)
                folder.mkdir(mode, exist_ok=True)
        except OSError as error:
            raise cannot_write(folder.parent, error) from None
        finally:
            os.seteuid(0)
    for other in (OURS / "slices").iterdir():
        if other.name != private_name:
            remove_if_emptied(other)
    for settings in OURS.glob("uid-*/lab"):
        try:
            keep_lab_settings(settings)
        except OSError as error:
            say(f"can't keep JupyterLab's settings in {settings}: {error.strerror}")


def remove_if_emptied(private: Path) -> None:
    """Removes what `down` left of another slice.

    Its pods could not remove their own private folder, nor on NFS the folders of the files that they had open.
    """
    with contextlib.suppress(OSError):
        if private.is_symlink() or time.time() - private.stat().st_mtime < ABANDONED_AFTER_SECONDS:
            return
        tree = list(os.walk(private, topdown=False))
        if all(name.startswith(LINGERING) for _, _, names in tree for name in names):
            for folder, _, names in tree:
                for name in names:
                    os.unlink(os.path.join(folder, name))
                os.rmdir(folder)


def keep_lab_settings(settings: Path) -> None:
    """Copies them from where tpukernel 0.1 kept them, once."""
    home, owner = OURS / "common" / settings.parent.name, settings.stat()
    if not os.path.lexists(home):
        with staged(home) as folder:
            shutil.copytree(settings, folder / "lab", symlinks=True)
            for path in [folder, *folder.rglob("*")]:
                os.lchown(path, owner.st_uid, owner.st_gid)


def check_writable() -> None:
    for folder, mode in ((NOTEBOOKS, 0o777), (COMMON, 0o700), (PRIVATE, 0o700)):
        try:
            folder.mkdir(mode, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise cannot_write(folder, error) from None


def exists(path: Path) -> bool:
    """Like `Path.exists`, but lists the folders on the way, which makes NFS forget that a name was absent."""
    folder = PRIVATE.parent if path.is_relative_to(PRIVATE) else OURS
    try:
        for name in path.relative_to(folder).parts:
            if name not in os.listdir(folder):
                return False
            folder /= name
    except OSError as error:
        # A node's cache may still list a folder that is gone.
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
    return path.exists()


def wait_until(holds: Callable[[], bool], what: str) -> None:
    if not holds():
        say(f"waiting for {what}")
        while not holds():
            time.sleep(0.25)


def write_json(path: Path, value: Any) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(value, file)
    os.replace(file.name, path)


def read_blocks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    while block := stream.read(min(size, 1 << 20)):
        size -= len(block)
        yield block


def upload_file(target: Path, sha256: str) -> Path:
    """What has arrived of an archive. Its folder is named so that `staged` removes it once it is abandoned."""
    return target.parent / f".partial-{sha256}" / "archive"


def arrived(target: Path, sha256: str) -> int:
    file = upload_file(target, sha256)
    return file.stat().st_size if file.exists() else 0


def unpack(file: Path, sha256: str, target: Path) -> None:
    if sha256_of(file) != sha256:
        raise Failure("it was damaged on its way", "running `up` again sends it anew")
    with staged(target) as folder, tarfile.open(file) as archive:
        # Where Python has filters, it warns without one.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def receive(target: Path, stream: BinaryIO, sha256: str, offset: int, size: int) -> None:
    """Takes the archive that `tpukernel up` sends from `offset` on, and unpacks it if all of it is there.

    All its writers put the same bytes in the same places, so another slice's, or one that a cut has left, does no harm.
    """
    blocks, file, is_cut = read_blocks(stream, size - offset), upload_file(target, sha256), False
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.parent.touch()
        with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
            copy.seek(offset)
            copy.writelines(blocks)
            is_cut = copy.tell() < size
        if is_cut:
            raise Failure("it was cut short", "running `up` again carries on")
        unpack(file, sha256, target)
    except (Failure, OSError) as error:
        # The sender would hear nothing of a command that ends with its input unread.
        for _ in blocks:
            pass
        if not target.is_dir():  # Else another writer has finished first.
            raise cannot_write(target.parent, error) if isinstance(error, OSError) else error from None
    finally:
        if not is_cut:
            shutil.rmtree(file.parent, ignore_errors=True)
