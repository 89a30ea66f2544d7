"""What PyTorch's public functions can't tell of a process group, of the model around one, or of a tensor's hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .probes import probe, require


@probe("torch", "a save leaves out variables that hold a process group")
def group_finder() -> Callable[[str], Any]:
    """The finder takes a group's name, and raises `RuntimeError` if none has it."""
    find: Callable[[str], Any] = sys.modules["torch.distributed.distributed_c10d"]._resolve_process_group
    return find


@probe("torch", "a save drops the hooks on tensors")
def hook_reader() -> Callable[[Any], dict[str, Any]]:
    """The reader gives the attributes of a leaf that hold its hooks. Setting one registers them again."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    require(sys.modules["torch"].Tensor, *names)
    return lambda tensor: {name: hooks for name in names if (hooks := getattr(tensor, name))}


def data_parallel_state(model: Any) -> Any:
    """PyTorch's own way refuses any process group but the default one, although its `__setstate__` takes any."""
    if model.process_group is sys.modules["torch.distributed"].group.WORLD:
        return model.__getstate__()
    return {name: each for name, each in vars(model).items() if name not in ("reducer", "logger")}


def start_reducer_afresh(model: Any) -> None:
    """An unpickled `DistributedDataParallel` has a new reducer, and remembers what it did with the old one."""
    if getattr(model, "_static_graph_delay_allreduce_enqueued", False):
        model._static_graph_delay_allreduce_enqueued = False  # Or the next gradients would not be averaged.
    hooks = list(getattr(model, "_comm_hooks", ()))
    if hooks:
        model._comm_hooks = []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
