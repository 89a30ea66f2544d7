"""Bringing a value from the hosts.

Each host first says what it has: its pickle's pieces by digest, and its shards of the arrays that span hosts. Then
each distinct piece and shard is fetched from one host.
"""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import Error
from . import pickling
from .calls import Answer, Call, ranks_in_words, size_in_words
from .classes import Arrival, is_copy
from .fingerprint import Fingerprinter
from .per_host import PerHost
from .replicas import differences

# Above this, a pull needs `force`.
LIMIT = 1 << 30
# The controller holds one batch at a time.
BATCH = 128 << 20


class Pulled(NamedTuple):
    value: Any
    # The ranks that `value` has an entry for, if the hosts differ.
    ranks: list[int] | None


@dataclass
class _Item:
    """A piece or a shard, with the hosts that have it and the name by which each knows it."""

    size: int
    take: Callable[[bytearray], None]
    holders: dict[int, Any] = field(default_factory=dict)


class _Overtaken(Exception):
    """A cell ran between our calls, so the hosts have let go of the value."""


class _NotWhole(Exception):
    """A pytree's nodes can't come as they are, as when a static field holds a device. Their data still can."""


class _NeedsJax(BaseException):
    """Not an `ImportError`, which a library could catch and then do without JAX for good."""


@contextlib.contextmanager
def _without_importing_jax() -> Iterator[None]:
    thread = threading.get_ident()

    class Guard:
        def find_spec(self, name: str, *_: object) -> None:
            if name in ("jax", "jaxlib") and threading.get_ident() == thread:
                raise _NeedsJax

    guard: Any = Guard()
    sys.meta_path.insert(0, guard)
    try:
        yield
    finally:
        sys.meta_path.remove(guard)


class _Unpacker(pickling.Unpacker):
    arrays: dict[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is pickling.spanning:
            return lambda path, dtype: self.arrays[path].view(dtype)
        return found


class _Pull:
    def __init__(self, call: Call, name: str, force: bool, packages: list[str], *, copy: bool) -> None:
        """With `copy`, the hosts set a copy of the value aside, so that other cells may run meanwhile."""
        self._call, self._name, self._force, self._copy = call, name, force, copy
        self._packages = packages
        self._token = secrets.token_hex(8)
        self._pieces: dict[str, bytearray] = {}
        self._arrays: dict[str, Any] = {}
        self._is_held = False
        self._arrivals: list[Arrival] = []

    def run(self) -> Pulled:
        limit = None if self._force else LIMIT
        arguments = {"name": self._name, "token": self._token, "limit": limit, "copy": self._copy}
        offers = self._call("pull.offer", {**arguments, "packages": self._packages})
        self._is_held = any(offer.value.get("held") for offer in offers)
        try:
            if any(offer.value.get("failed") for offer in offers):
                raise Error(f"`{self._name}` can't be pickled")
            self._check(offers)
            wanted = [*self._wanted_pieces(offers), *self._wanted_shards(offers)]
            self._compare_replicas(offers)
            self._fetch(wanted)
            pulled = self._values(offers)
        except Error as error:
            if self._is_held:
                with contextlib.suppress(Error):
                    self._ask_for({}, last=True)
            if type(error) is Error and any(offer.value["needs_jax"] for offer in offers):
                raise _NotWhole from None
            raise
        for warning in dict.fromkeys(self._warnings(offers)):
            print(f"Warning: {warning}", file=sys.stderr)
        return pulled

    def _warnings(self, offers: list[Answer]) -> Iterator[str]:
        if left_out := sorted({field for offer in offers for field in offer.value["left_out"]}):
            yield f"`{self._name}` came without these static fields: {', '.join(left_out)}."
        for arrival in self._arrivals:
            name = arrival.kind.__qualname__
            if arrival.has_namesake():
                yield (
                    f"the notebook defines `{name}` differently, so what was pulled is not of its class and equals "
                    "none of its values. Define it in a `%%px --local` cell."
                )
            for variable in arrival.differing_variables():
                yield f"`{name}.{variable}` keeps the notebook's value. `%pxpull {name}.{variable}` gives the hosts'."

    def _check(self, offers: list[Answer]) -> None:
        pieces: Counter[tuple[str, int]] = Counter()
        spanning: dict[str, int] = {}
        for ranks, offer, _ in offers:
            if offer.get("python") not in (None, pickling.PYTHON):
                raise Error(
                    f"`{self._name}` holds a function or a class, which can't move between versions of Python: "
                    f"{ranks_in_words(ranks)} have Python {offer['python']}, and the notebook has {pickling.PYTHON}",
                    "pull its data, such as a dict of its fields",
                )
            pieces |= Counter((digest, size) for digest, size in offer.get("pieces", ()))
            for path, array in offer.get("arrays", {}).items():
                spanning[path] = math.prod(array["shape"]) * array["itemsize"]
        size = sum(size * count for (_, size), count in pieces.items()) + sum(spanning.values())
        size = max(size, *(offer.value["size"] for offer in offers))
        if not self._force and size > LIMIT:
            raise Error(
                f"`{self._name}` would bring at least {size_in_words(size)} into the notebook, "
                f"and the limit is {size_in_words(LIMIT)}",
                f"`%pxpull --force {self._name}`, or `force=True` in Python, pulls it all the same",
            )

    def _compare_replicas(self, offers: list[Answer]) -> None:
        if not (found := differences(offers)):
            return
        if len(offers) == len(offers[0].ranks) == 1:
            print(f"Warning: {found}\nYou get the first device's.", file=sys.stderr)
            return
        raise Error(
            f"`{self._name}` was not pulled: {found}",
            f"`%pxpull -t {offers[0].ranks[0]} {self._name}`, or `targets=` in Python, takes one host's, "
            f"and `%pxcheck {self._name}` says more",
        )

    def _wanted_pieces(self, offers: list[Answer]) -> list[_Item]:
        wanted: dict[str, _Item] = {}
        for ranks, offer, enclosed in offers:
            for (digest, _), data in zip(offer["pieces"], enclosed, strict=False):
                self._pieces[digest] = bytearray(data)
            for digest, size in offer["pieces"]:
                if digest not in self._pieces:
                    item = wanted.setdefault(digest, _Item(size, _setter(self._pieces, digest)))
                    item.holders[ranks[0]] = digest
        return list(wanted.values())

    def _wanted_shards(self, offers: list[Answer]) -> list[_Item]:
        wanted: dict[str, dict[tuple[tuple[int, int], ...], _Item]] = {}
        for ranks, offer, _ in offers:
            for path, array in offer["arrays"].items():
                if path not in wanted:
                    wanted[path], self._arrays[path] = {}, self._empty(array["shape"], array["itemsize"])
                for number, listed in enumerate(array["shards"]):
                    box = tuple((start, stop) for start, stop in listed)
                    if box not in wanted[path]:
                        place = self._arrays[path][(*(slice(*edge) for edge in box), ...)]
                        wanted[path][box] = _Item(place.nbytes, _filler(place))
                    wanted[path][box].holders[ranks[0]] = [path, number]
        for path, shards in wanted.items():
            if sum(item.size for item in shards.values()) != self._arrays[path].nbytes:
                asked = ranks_in_words([rank for offer in offers for rank in offer.ranks])
                raise Error(
                    f"the array {path} can't be assembled from the shards that {asked} have",
                    "pull it from every host, and see that each has the same array under that name",
                )
        return [item for shards in wanted.values() for item in shards.values()]

    def _empty(self, shape: list[int], itemsize: int) -> Any:
        """The true type is in the pickle. Until then, any of the same width will do."""
        try:
            import numpy
        except ImportError:
            raise self._lacks("numpy") from None
        return numpy.empty(shape, f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")

    def _ask_for(self, plan: dict[int, list[Any]], *, last: bool) -> dict[int, Iterator[memoryview]]:
        self._is_held = not last
        arguments = {"token": self._token, "last": last}
        answers = self._call("pull.fetch", arguments, [json.dumps(plan).encode()], quiet=True)
        if any(answer.value == "gone" for answer in answers):
            raise _Overtaken
        return {rank: iter(answer.buffers) for answer in answers for rank in answer.ranks}

    def _fetch(self, items: list[_Item]) -> None:
        load: Counter[int] = Counter()
        batches: list[list[tuple[_Item, int, int, int]]] = [[]]
        room = BATCH
        for item in items:
            rank = min(item.holders, key=load.__getitem__)
            load[rank] += item.size
            for start in range(0, item.size, BATCH):
                stop = min(start + BATCH, item.size)
                if stop - start > room:
                    batches.append([])
                    room = BATCH
                batches[-1].append((item, rank, start, stop))
                room -= stop - start
        data = bytearray()
        for batch in batches if self._is_held else ():
            plan: dict[int, list[Any]] = {}
            for item, rank, start, stop in batch:
                plan.setdefault(rank, []).append([item.holders[rank], start, stop])
            sent = self._ask_for(plan, last=batch is batches[-1])
            for item, rank, start, stop in batch:
                data = bytearray(item.size) if start == 0 else data
                memoryview(data)[start:stop] = next(sent[rank])
                if stop == item.size:
                    item.take(data)
            del sent

    def _values(self, offers: list[Answer]) -> Pulled:
        loaded: dict[tuple[str, ...], Any] = {}
        by_rank: dict[int, Any] = {}
        for ranks, offer, _ in offers:
            digests = tuple(digest for digest, _ in offer["pieces"])
            if digests not in loaded:
                loaded[digests] = self._load(digests[: offer["stream"]], digests[offer["stream"] :])
            by_rank.update(dict.fromkeys(ranks, loaded[digests]))
        if len(loaded) == 1:
            return Pulled(loaded.popitem()[1], None)
        # Equal entries become one object, since each host's would have its own copy of a class.
        fingerprint, distinct = Fingerprinter(), dict[bytes, Any]()
        ranks = sorted(by_rank)
        values = [distinct.setdefault(fingerprint(by_rank[rank]), by_rank[rank]) for rank in ranks]
        return Pulled(values[0], None) if len(distinct) == 1 else Pulled(PerHost(values, ranks), ranks)

    def _load(self, stream: tuple[str, ...], digests: tuple[str, ...]) -> Any:
        buffers, used = [], set()
        for digest in digests:
            # Two arrays that happen to be equal must not share their memory.
            buffers.append(bytearray(self._pieces[digest]) if digest in used else self._pieces[digest])
            used.add(digest)
        unpacker = _Unpacker([self._pieces[digest] for digest in stream], buffers)
        unpacker.arrays = self._arrays
        try:
            with _without_importing_jax():
                value = unpacker.load()
        except _NeedsJax:
            raise Error(
                f"`{self._name}` holds something besides arrays that would import JAX in the notebook",
                f"pull the parts that you need, as in `%pxpull {self._name}.params`, or import JAX here first",
            ) from None
        except ModuleNotFoundError as cause:
            raise self._lacks(cause.name) from None
        except Exception as cause:
            raise Error(
                f"`{self._name}` can't be unpickled in the notebook: {type(cause).__name__}: {cause}",
                "see that its packages have the same versions here as on the hosts",
            ) from cause
        for arrival in unpacker.arrivals:
            # A class that the notebook defined stays as it is.
            if is_copy(arrival.kind) and not arrival.is_new:
                arrival.update()
        self._arrivals += unpacker.arrivals
        return value

    def _lacks(self, module: str | None) -> Error:
        return Error(
            f"`{self._name}` needs the module `{module}`, which the notebook lacks",
            "install it here with `%pip install`, or pull plain data",
        )


def _setter(pieces: dict[str, bytearray], digest: str) -> Callable[[bytearray], None]:
    return lambda data: pieces.update({digest: data})


def _filler(place: Any) -> Callable[[bytearray], None]:
    def fill(data: bytearray) -> None:
        place[...] = type(place)(place.shape, place.dtype, data)

    return fill


def pull(call: Call, name: str, force: bool, now: bool = False) -> Pulled:
    """With `now`, `call` runs at a boundary."""
    if not isinstance(name, str):
        raise TypeError(f"pull takes a variable's name, not {type(name).__name__}")
    imported = {module.partition(".")[0] for module in list(sys.modules)} - sys.stdlib_module_names
    if "jax" in imported:
        with contextlib.suppress(_NotWhole):
            return _pull_once(call, name.strip(), force, sorted(imported), now)
    return _pull_once(call, name.strip(), force, [], now)


def _pull_once(call: Call, name: str, force: bool, packages: list[str], now: bool) -> Pulled:
    for copy in (True,) if now else (False, True):
        with contextlib.suppress(_Overtaken):
            return _Pull(call, name, force, packages, copy=copy).run()
    raise Error(f"`{name}` was not pulled: the hosts were restarted in the middle of it, or let go of it", "try again")
