"""All that the guard needs of a framework. One process may launch with several."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

from .launches import Program


class Framework(Protocol):
    def is_watching(self) -> bool: ...

    def stop_watching(self, cause: Exception) -> None: ...

    def process(self) -> tuple[int, str] | None:
        """This process's index, and a name for the processes that it is one of, unless its meshes are of ranks.

        It starts nothing.
        """

    def launching(self, frame: FrameType) -> Program | None:
        """The launch that the main thread, whose innermost frame this is, has entered and not left."""

    def is_about_to_launch(self, frame: FrameType) -> bool:
        """Whether the main thread is compiling a program that spans hosts, or is in its first launch."""

    def is_certain(self, program: Program, frame: FrameType) -> bool:
        """Whether that launch can be of no other program, such as one of the same name."""

    def end_cell(self) -> None: ...

    def live_arrays(self) -> list[Any]:
        """Those that never change. It starts nothing."""

    def stale_values(self, changed: dict[str, Any], variables: dict[str, Any]) -> Iterator[str]:
        """A warning for each variable that keeps one of these old values."""


class Frameworks(list[Framework]):
    """Those that the user has begun with, as one."""

    def is_watching(self) -> bool:
        return bool(self) and all(each.is_watching() for each in self)

    def stop_watching(self, cause: Exception) -> None:
        for each in self:
            each.stop_watching(cause)

    def process(self) -> tuple[int, str] | None:
        return next(filter(None, (each.process() for each in self)), None)

    def launching(self, frame: FrameType) -> tuple[Program, bool] | None:
        """Says too whether it is certain."""
        for each in self:
            if (program := each.launching(frame)) is not None:
                return program, each.is_certain(program, frame)
        return None

    def is_about_to_launch(self, frame: FrameType) -> bool:
        return any(each.is_about_to_launch(frame) for each in self)

    def end_cell(self) -> None:
        for each in self:
            each.end_cell()

    def live_arrays(self) -> list[Any]:
        return [array for each in self for array in each.live_arrays()]

    def stale_values(self, changed: dict[str, Any], variables: dict[str, Any]) -> list[str]:
        return [warning for each in self for warning in each.stale_values(changed, variables)]
