"""Running the workers' own operations, for pushes and pulls."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from . import screens
from .errors import parse_ranks
from .session import Session
from .transfer.calls import Answer, Call
from .transfer.push import push
from .transfer.scatter import scatter

# The calls in which every host gives a value.
ANSWERED = ("push.lacking", "pull.offer", "pull.fetch", "scatter.plan")


def caller(session: Session, targets: str | None, now: bool = False) -> Call:
    def call(
        name: str,
        arguments: dict[str, Any],
        buffers: Sequence[bytes | bytearray | memoryview] = (),
        *,
        quiet: bool = False,
    ) -> list[Answer]:
        nonlocal targets
        views = [memoryview(buffer) for buffer in buffers]
        work = {
            "task": {"call": {"name": name, "arguments": arguments}},
            "targets": targets,
            "sizes": [view.nbytes for view in views],
            "is_answered": name in ANSWERED,
            "now": now,
        }
        result = session.run({"call": work}, None if quiet else screens.here(), upload=views)
        targets, received = result.body["targets"], iter(result.buffers)
        return [
            Answer(parse_ranks(each["ranks"]), each["value"], [next(received) for _ in range(each["buffers"])])
            for each in result.body["values"]
        ]

    return call


def send(session: Session, values: Mapping[str, Any], targets: str | None, sharding: str | None, now: bool) -> None:
    if sharding is None:
        push(caller(session, targets, now), values, to_all=targets is None)
    else:
        scatter(functools.partial(caller, session, now=now), targets, values, sharding)
