"""What to try after those of JAX's and torch_xla's errors that tpukernel has a tool for."""

from __future__ import annotations

import sys
from importlib import import_module

ELSEWHERE = (
    "hint: each host has only its own shards of this array. `%pxshow NAME` shows its values, and in a Python kernel "
    "`%pxpull NAME` or `%pxpull NAME[:2]` fetches them"
)
FRESH_RUNTIME = (
    "hint: `launch` needs a Python that has used neither an XLA device nor SPMD, and the hosts keep theirs from one "
    "cell or script to the next. Run `%pxrestart` or `tpukernel restart` first, without `--keep`"
)
NOT_FRESH = ("Runtime is already initialized. Do not use the XLA device", "launch function does not support SPMD")


def hints(shell: object, error: BaseException, message: str) -> list[str]:
    if not isinstance(error, RuntimeError | ValueError):
        return []
    if message.startswith(NOT_FRESH):
        return [FRESH_RUNTIME]
    if "jax" not in sys.modules:
        return []
    if "spans non-addressable" in message:
        return [ELSEWHERE]
    if message.startswith("RESOURCE_EXHAUSTED") or "Out of memory allocating" in message:
        try:
            return list(import_module("..looks.memory", __package__).top_of_the_list(shell))
        except Exception as cause:  # The user's error is the news.
            return [f"hint: `%pxmem` lists what holds device memory. Just now it could not ({type(cause).__name__})"]
    return []
