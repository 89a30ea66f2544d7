"""What the worker does about XLA's lazy graphs: it never runs one by looking, and says that it can't see into them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..compat import probes
from ..compat.torch_xla_runtime import runtime_reader
from . import array_text
from .jax_watch import jax_watch
from .torch_xla_setup import has_other_hosts, is_on_cpus

UNSEEN = (
    "tpukernel can't watch the collectives inside XLA's graphs, or those of `launch`'s processes: it can't tell when "
    "they are out of step, stop their loop together, or run `--now` in it"
)


def _without_running(method: Callable[..., str]) -> Callable[..., str]:
    """Under SPMD, even reading a tensor that is ready can be a collective."""

    @functools.wraps(method)
    def as_text(tensor: Any, *args: Any, **kwargs: Any) -> str:
        if array_text.is_glancing() and tensor.device.type == "xla":
            return f"<{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} tensor on {tensor.device}>"
        return method(tensor, *args, **kwargs)

    return as_text


def install() -> None:
    tensor = sys.modules["torch"].Tensor
    for name in ("__repr__", "__format__"):
        setattr(tensor, name, _without_running(getattr(tensor, name)))
    probes.tell("torch_xla", UNSEEN)
    jax_watch.also_ask(lambda: has_other_hosts() and not is_on_cpus() and bool(runtime_reader.use(lambda read: read())))
