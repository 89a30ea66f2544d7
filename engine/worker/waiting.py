"""Waiting for a message of the engine's in the middle of a job."""

from __future__ import annotations

import select
from typing import Any

from .channel import Buffer, channel
from .interrupts import interrupts


def next_message() -> tuple[int, dict[str, Any], list[Buffer]]:
    if not channel.has_unread():
        select.select([channel.socket], [], [])
    # An interrupt in the middle of a frame would lose the channel's place.
    deferring = interrupts.defer()
    try:
        return channel.receive()
    finally:
        if deferring:
            interrupts.resume()


def buffers_of(cell: int) -> list[Buffer]:
    """For one that runs inside another. Those of an earlier one that was interrupted may come first."""
    while True:
        number, message, buffers = next_message()
        if number == cell:
            if why := message.get("buffers") or message.get("unreadable"):
                raise ConnectionError(why)
            return buffers
