"""Answers a client on a thread of its own, whatever the cell does. The peek `files.read` is `read` in `files.py`."""

from __future__ import annotations

import threading
from importlib import import_module
from typing import Any

from ..channel import channel, encode
from ..steps import writes

PEEKS = (
    *("plot.read", "files.listing", "files.read"),
    *("profile.start", "profile.renew", "profile.stop", "profile.discard"),
)


class Refusal(Exception):
    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


def _carry_out(msg_type: str, content: dict[str, Any]) -> Any:
    if msg_type not in PEEKS:
        raise Refusal(f"tpukernel has no operation `{msg_type}`", "use the same version here and for `tpukernel up`")
    module, _, function = msg_type.partition(".")
    with writes.unguarded():
        return getattr(import_module(f".{module}", __package__), function)(**content)


def start(question: int, query: dict[str, Any]) -> None:
    def message(answer: dict[str, Any]) -> bytes:
        return encode({"answer": {"question": question, "answer": answer}})

    def run() -> None:
        buffers: list[bytes] = []
        try:
            value = _carry_out(**query)
            if isinstance(value, bytes):
                buffers.append(value)
                value = None
            answer = message({"ok": value})
        except Refusal as refusal:
            answer = message({"failure": {"message": str(refusal), "hint": refusal.hint}})
        except BaseException as error:  # The client waits for an answer.
            answer = message({"failure": {"message": f"{type(error).__name__}: {error}"}})
        channel.send(0, answer, buffers)

    threading.Thread(target=run, name="tpukernel-peek", daemon=True).start()
