"""A part of a global array or tensor, such as `w[:2, ::4]`, read from this host's shards. Indexing would launch."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

from ..compat.jax_launches import key_bits
from .replicas import Box, box_of, on_host

# What an index takes of an axis. `None` adds one.
Step = int | range | None


def _as_slice(indexes: range) -> slice:
    return slice(indexes.start, indexes.stop if indexes.stop >= 0 else None, indexes.step) if indexes else slice(0, 0)


def _within(taken: range, start: int, stop: int) -> tuple[int, int]:
    """The positions in `taken` of its first index from `start` up to `stop`, and after its last."""
    edges = (start, stop) if taken.step > 0 else (stop - 1, start - 1)
    first, after = (min(max(-((taken.start - edge) // taken.step), 0), len(taken)) for edge in edges)
    return first, after


def _steps(index: Any, shape: tuple[int, ...]) -> list[Step]:
    """As NumPy has it."""
    index = index if type(index) is tuple else (index,)
    if not all(each is None or each is ... or type(each) in (int, slice) for each in index):
        raise SyntaxError
    named = sum(type(each) in (int, slice) for each in index)
    if named > len(shape) or index.count(...) > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    at = index.index(...) if ... in index else len(index)
    steps: list[Step] = []
    lengths = iter(shape)
    for each in (*index[:at], *[slice(None)] * (len(shape) - named), *index[at + 1 :]):
        try:
            steps.append(None if each is None else range(next(lengths))[each])
        except (IndexError, ValueError):
            raise IndexError(f"the index {each} does not fit an array of shape {shape}") from None
    return steps


class Part:
    """Random keys count as their integers."""

    def __init__(self, whole: Any, index: Any = ()) -> None:
        self.array = key_bits(whole)
        self.dtype = self.array.dtype
        self._key_shape = self.array.shape[whole.ndim :]
        self._take(_steps(index, whole.shape))

    def _take(self, steps: list[Step]) -> None:
        self._steps = [*steps, *map(range, self._key_shape)]
        self.shape = tuple(1 if step is None else len(step) for step in self._steps if not isinstance(step, int))

    def part(self, index: Any) -> Part:
        """A part of this part, as in `w[0][:2]`."""
        own, steps = iter(self._steps), list[Step]()
        for further in _steps(index, self.shape[: len(self.shape) - len(self._key_shape)]):
            if further is None:
                steps.append(None)
                continue
            while isinstance(step := next(own), int):
                steps.append(step)
            if step is not None:
                steps.append(step[further] if isinstance(further, int) else step[_as_slice(further)])
            elif isinstance(further, range):
                if not further:  # No step stands for an added axis that is empty.
                    raise SyntaxError
                steps.append(None)
        part = copy.copy(self)
        part._take([*steps, *(step for step in own if isinstance(step, int))])
        return part

    def place(self, box: Box) -> tuple[Box, tuple[Any, ...]] | None:
        """Where a shard's elements lie in this part, and the index that takes them from it, if it has any."""
        edges, placed, index = iter(box), [], list[Any]()
        for step in self._steps:
            if step is None:
                placed.append((0, 1))
                index.append(None)
                continue
            start, stop = next(edges)
            first, after = _within(range(step, step + 1) if isinstance(step, int) else step, start, stop)
            if first >= after:
                return None
            if isinstance(step, int):
                index.append(step - start)
            else:
                placed.append((first, after))
                taken = step[first:after]
                index.append(_as_slice(range(taken.start - start, taken.stop - start, taken.step)))
        return tuple(placed), (*index, ...)

    def pieces(self) -> Iterator[tuple[Any, Box, Box, Any]]:
        """For each local shard with some of it: its device, its box in the array and in this part, and the elements."""
        for shard in self.array.addressable_shards:
            box = box_of(shard.index, self.array.shape)
            if (placed := self.place(box)) is not None:
                data = on_host(shard.data).reshape([stop - start for start, stop in box])  # `pmap` drops an axis.
                yield shard.device, box, placed[0], data[placed[1]]

    def assembled(self, pieces: dict[Box, Any]) -> Any:
        whole = sys.modules["numpy"].empty(self.shape, self.dtype)
        for box, piece in pieces.items():
            whole[(*(slice(*edge) for edge in box), ...)] = piece
        return whole
