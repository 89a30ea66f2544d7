"""What PyTorch's public functions can't tell of a process group, or of the model around one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .probes import probe


@probe("torch", "a save leaves out variables that hold a process group")
def group_finder() -> Callable[[str], Any]:
    """The finder takes a group's name, and raises `RuntimeError` if none has it."""
    find: Callable[[str], Any] = sys.modules["torch.distributed.distributed_c10d"]._resolve_process_group
    return find


def register_hooks_again(model: Any) -> None:
    """An unpickled `DistributedDataParallel` lists its communication hooks, and its new reducer has none."""
    hooks = list(getattr(model, "_comm_hooks", ()))
    if hooks:
        model._comm_hooks = []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
