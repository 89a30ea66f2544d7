"""Reduces pieces of an array to figures that can be added to other hosts'. `client/src/show` adds them."""

from __future__ import annotations

import collections
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from ..transfer.replicas import CHUNK
from ..transfer.tensors import as_numbers

MOST_BINS = 64
# The heat map's rows and columns, at most.
GRID = (48, 64)
# Elements at each end of the last two axes.
EDGE = 3
LARGEST = sys.float_info.max

Origin = tuple[int, ...]


def chunks(piece: Any, origin: Origin) -> Iterator[tuple[Any, Origin]]:
    """Views of a bounded size in C order, each with the index of its first element."""
    if piece.size <= CHUNK:
        yield piece, origin
        return
    axis = next(axis for axis, length in enumerate(piece.shape) if length > 1)
    stride = max(1, CHUNK * piece.shape[axis] // piece.size)
    for start in range(0, piece.shape[axis], stride):
        view = piece[(*[slice(None)] * axis, slice(start, start + stride))]
        yield from chunks(view, (*origin[:axis], origin[axis] + start, *origin[axis + 1 :]))


def as_reals(chunk: Any) -> Any:
    chunk = as_numbers(chunk)
    reals = numpy.abs(chunk.astype("complex128")) if chunk.dtype.kind == "c" else chunk.astype("float64")
    return numpy.asarray(reals)


class Statistics:
    """`Statistics` in `client/src/show/leaves.rs` says what its fields mean."""

    def __init__(self) -> None:
        self.finite = self.nan = self.infinite = 0
        self.min = self.max = self.mean = self.norm = 0.0
        self.first_bad: Origin | None = None

    def add(self, reals: Any, origin: Origin) -> Any:
        """Returns the finite elements."""
        is_finite, values = numpy.isfinite(reals), reals.reshape(-1)
        if not is_finite.all():
            nan, values = int(numpy.isnan(reals).sum()), reals[is_finite]
            self.nan, self.infinite = self.nan + nan, self.infinite + reals.size - values.size - nan
            within = numpy.unravel_index(numpy.argmin(is_finite), reals.shape)
            first = tuple(start + int(offset) for start, offset in zip(origin, within, strict=True))
            self.first_bad = min(first, self.first_bad or first)
        if values.size:
            least, most = float(values.min()), float(values.max())
            self.min, self.max = (min(self.min, least), max(self.max, most)) if self.finite else (least, most)
            largest = max(-least, most)
            scale = 1.0 if largest == 0 or 1e-100 < largest < 1e100 else largest  # Squares must stay in range.
            scaled = values if scale == 1 else values / scale
            self.finite += values.size
            weight = values.size / self.finite
            self.mean = self.mean * (1 - weight) + float(scaled.mean()) * scale * weight
            norm = math.sqrt(numpy.einsum("i,i", scaled, scaled)) * scale
            self.norm = min(math.hypot(self.norm, norm), LARGEST)
        return values


class Detail:
    """A histogram, a heat map along two axes, and the corners."""

    def __init__(self, shape: Sequence[int], parts: Sequence[int], is_whole_numbers: bool) -> None:
        """`parts` says into how many each axis is split. The pictures have the split axes, else the longest."""
        ranked = sorted(range(len(shape)), key=lambda axis: (parts[axis], shape[axis], axis))
        self.axes: list[int | None] = [None, None, *sorted(ranked[-2:])][-2:]
        self._shape = shape
        self._lengths = [1 if axis is None else max(shape[axis], 1) for axis in self.axes]
        self._grid = [min(pair) for pair in zip(self._lengths, GRID, strict=True)]
        self._means, self._counts = numpy.zeros(self._grid), numpy.zeros(self._grid, "int64")
        self._is_bad = numpy.zeros(self._grid, bool)
        self._exponent = 0 if is_whole_numbers else -1000
        self._bins = collections.Counter[int]()
        self._corners: list[tuple[int, int, str]] = []

    def add_to_histogram(self, values: Any, least: float, most: float) -> None:
        """`least` and `most` are those of all values so far."""
        # A bin's number must fit into a float's digits.
        largest = max(-least, most)
        exponent = max(self._exponent, math.frexp(largest)[1] - 50) if largest else self._exponent
        while math.floor(math.ldexp(most, -exponent)) - math.floor(math.ldexp(least, -exponent)) >= MOST_BINS:
            exponent += 1
        narrow, self._bins = self._bins, collections.Counter()
        for number, count in narrow.items():
            self._bins[number >> (exponent - self._exponent)] += count
        self._exponent, first = exponent, math.floor(math.ldexp(least, -exponent))
        numbers = numpy.floor(values * math.ldexp(1, -exponent)).astype("int64") - first
        self._bins.update({first + at: int(count) for at, count in enumerate(numpy.bincount(numbers)) if count})

    def add_to_heat_map(self, reals: Any, origin: Origin, is_all_finite: bool) -> None:
        others = tuple(axis for axis in range(reals.ndim) if axis not in self.axes)
        cells, starts, sizes = [], [], []
        for axis, length, count in zip(self.axes, self._lengths, self._grid, strict=True):
            indexes = numpy.zeros(1, "int64") if axis is None else origin[axis] + numpy.arange(reals.shape[axis])
            places = indexes * count // length
            cells.append(slice(places[0], places[-1] + 1))
            starts.append(numpy.flatnonzero(numpy.diff(places, prepend=-1)))
            sizes.append(numpy.diff(starts[-1], append=places.size))

        def sums(values: Any) -> Any:
            plane = (values.sum(others) if others else values).reshape([each.sum() for each in sizes])
            return numpy.add.reduceat(numpy.add.reduceat(plane, starts[1], axis=1), starts[0], axis=0)

        where = tuple(cells)
        counts = elements = numpy.outer(*sizes) * math.prod(reals.shape[axis] for axis in others)
        if not is_all_finite:
            is_finite = numpy.isfinite(reals)
            reals, counts = numpy.where(is_finite, reals, 0), sums(is_finite.astype("int64"))
            self._is_bad[where] |= counts < elements
        self._counts[where] += counts
        total = numpy.maximum(self._counts[where], 1)
        self._means[where] = numpy.nan_to_num(self._means[where] * (1 - counts / total) + sums(reals) / total)

    def add_corners(self, piece: Any, origin: Origin) -> None:
        if any(origin[:-2]):
            return
        piece = piece[(*[0] * (piece.ndim - 2), ...)]
        piece = piece.reshape((1, 1, *piece.shape)[-2:])
        starts, shown = (0, 0, *origin)[-2:], []
        for start, own, length in zip(starts, piece.shape, (1, 1, *self._shape)[-2:], strict=True):
            ends = range(length) if length <= 2 * EDGE + 2 else [*range(EDGE), *range(length - EDGE, length)]
            shown.append([index for index in ends if start <= index < start + own])
        for row, column in itertools.product(*shown):
            value = as_numbers(piece[row - starts[0], column - starts[1], ...]).item()
            self._corners.append((row, column, f"{value:.6g}" if isinstance(value, float | complex) else str(value)))

    def as_json(self) -> dict[str, Any]:
        places = numpy.flatnonzero((self._counts > 0) | self._is_bad)
        means, counts, is_bad = (each.flat[places].tolist() for each in (self._means, self._counts, self._is_bad))
        return {
            "axes": self.axes,
            "grid": self._grid,
            "cells": list(zip(places.tolist(), means, counts, is_bad, strict=True)),
            "histogram": {"exponent": self._exponent, "counts": sorted(self._bins.items())},
            "corners": self._corners,
        }
