"""The folder in which a host finds what an earlier engine of its rank had: compiled programs, packages and code."""

from __future__ import annotations

import os


def folder() -> tuple[str, bool] | None:
    """Says too whether all hosts share it."""
    if given := os.environ.get("TPUKERNEL_LASTING"):
        return given, True
    if not (own := os.environ.get("TPUKERNEL_HOST_DIR")):
        return None
    # A TPU VM's own disk goes when it is preempted.
    saves = os.environ.get("TPUKERNEL_SAVES")
    if saves and "://" not in saves and os.path.isfile(named := os.path.join(own, "id")):
        with open(named) as file:
            return os.path.join(os.path.expanduser(saves), f".hosts-{file.read().strip()}"), True
    return (os.path.join(own, "lasting"), False) if os.access(own, os.W_OK) else None


def of_rank(kind: str) -> str | None:
    found = folder()
    return found and os.path.join(found[0], f"{kind}-{os.environ.get('TPUKERNEL_RANK')}")


def write(path: str, data: bytes) -> None:
    """Privately, and all at once."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(os.open(f"{path}.partial", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    os.replace(f"{path}.partial", path)


# What could not be brought back, until a cell that somebody watches has said so.
warnings: list[str] = []
