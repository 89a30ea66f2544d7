"""What cells set up in PyTorch besides variables: process groups, hooks' numbers, the default dtype, random numbers."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from typing import Any

from ..compat.torch_xla_runtime import runtime_reader

GROUPS = "..frameworks.torch_groups"


def has_joined() -> bool:
    return describe_groups() is not None


def describe_groups() -> Any:
    return import_module(GROUPS, __package__).groups.describe() if "torch.distributed" in sys.modules else None


def make_groups(found: Any) -> None:
    import_module("torch.distributed")
    import_module(GROUPS, __package__).groups.make_again(found)


def hooks_made() -> int:
    return int(getattr(getattr(sys.modules.get("torch.utils.hooks"), "RemovableHandle", None), "next_id", 0))


def number_hooks_from(first: int) -> None:
    """A new hook with the number of a restored one would take its place."""
    with contextlib.suppress(ImportError):  # The variables may not need PyTorch.
        handle = import_module("torch.utils.hooks").RemovableHandle
        handle.next_id = max(handle.next_id, first)


def generators() -> tuple[bytes, int | None] | None:
    if not hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        return None
    has_xla = "torch_xla" in sys.modules and runtime_reader.use(lambda read: read())
    xla = import_module("torch_xla.core.xla_model").get_rng_state() if has_xla else None
    return bytes(torch.get_rng_state().tolist()), xla  # type: ignore[union-attr]


def set_generators(state: bytes, xla: int | None) -> None:
    torch = import_module("torch")
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    if xla is not None:
        import_module("torch_xla.core.xla_model").set_rng_state(xla)


def default_dtype() -> Any:
    return getattr(sys.modules.get("torch"), "get_default_dtype", lambda: None)()
