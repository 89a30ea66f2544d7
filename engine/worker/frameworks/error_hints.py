"""What to try after those of JAX's errors that tpukernel has a tool for."""

from __future__ import annotations

from importlib import import_module

ELSEWHERE = (
    "hint: each host has only its own shards of this array. `%pxshow NAME` shows its values, and in a Python kernel "
    "`%pxpull NAME` or `%pxpull NAME[:2]` fetches them"
)


def hints(shell: object, error: BaseException, message: str) -> list[str]:
    if not isinstance(error, RuntimeError | ValueError):
        return []
    if "spans non-addressable" in message:
        return [ELSEWHERE]
    if message.startswith("RESOURCE_EXHAUSTED") or "Out of memory allocating" in message:
        try:
            return list(import_module("..looks.memory", __package__).top_of_the_list(shell))
        except Exception as cause:  # The user's error is the news.
            return [f"hint: `%pxmem` lists what holds device memory. Just now it could not ({type(cause).__name__})"]
    return []
