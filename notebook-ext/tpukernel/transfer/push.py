"""Sending values to the hosts, with the globals that their functions use."""

from __future__ import annotations

import contextlib
import linecache
import marshal
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..errors import Error
from . import arrays, pickling
from .calls import Call, check_name
from .per_host import PerHost

# To see later whether a cell has changed a value, each host hashes it. That would slow a large push down.
LARGEST_WATCHED = 16 << 20


class _Packer(pickling.Packer):
    def __init__(self, scattered: Mapping[int, int]) -> None:
        super().__init__()
        self._scattered = scattered
        self._main = pickling.MainGlobals()
        # The notebook's globals that the packed functions refer to.
        self.used: dict[str, Any] = {}
        # Their cells, for tracebacks and the debugger.
        self.sources: dict[str, list[str]] = {}
        # The packed variables in their order, and the bytes of each.
        self.sizes: dict[str, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._scattered:
            return pickling.scattered, (self._scattered[id(value)],)
        if arrays.is_jax_array(value):
            # As JAX's own array it would start JAX on the host, which forbids `jax.distributed.initialize`.
            return self.reduce_array(sys.modules["numpy"].asarray(arrays.without_key_type(value)))
        if type(value) is PerHost:  # The hosts don't have this package.
            return list, (), None, iter(value)
        if type(value) is CodeType:
            # cloudpickle would drop the name of its file.
            self.python, self.sources[value.co_filename] = pickling.PYTHON, linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        is_by_value = type(value) is FunctionType and reduced is not NotImplemented
        if is_by_value and value.__globals__.get("__name__") == "__main__":
            reduced, used = pickling.with_globals(reduced, self._main)
            self.used.update(used)
        return reduced


def _pack(values: Mapping[str, Any], carried: Mapping[str, Any], scattered: Mapping[int, int] | None = None) -> _Packer:
    packer, everything = _Packer(scattered or {}), {**carried, **values}
    # Unpacking an object can run its class's code, which needs the globals that it uses.
    for name in sorted(everything, key=lambda name: not isinstance(everything[name], ModuleType | FunctionType | type)):
        before = packer.size
        try:
            packer.dump(everything[name])
        except Exception as cause:
            what = f"`{name}`" if name in values else f"`{name}`, which a pushed function uses,"
            raise Error(
                f"nothing was pushed: {what} can't be pickled: {type(cause).__name__}: {cause}",
                f"make `{name}` on the hosts, in a %%px cell",
            ) from None
        packer.sizes[name] = packer.size - before
    packer.dump(packer.sources)
    return packer


class _Globals:
    """The globals that the pushed code uses, and which of them must travel. Data that no host takes is not pickled."""

    def __init__(self, call: Call, named: Iterable[str], packer: _Packer) -> None:
        self._call, self._named, self._python = call, set(named), packer.python
        self._values = dict(packer.used)
        # What each global that has been pickled uses in turn.
        self._uses: dict[str, list[str]] = {}
        self._asked: set[str] = set()
        # For each global that some host would take, the digests of what those hosts have.
        self._held: defaultdict[str, set[str | None]] = defaultdict(set)
        self.used: dict[str, str | None] = {}
        self.digests: dict[str, str | None] = {}
        self.carried: dict[str, Any] = {}

    def choose(self) -> None:
        unasked = [name for name in self._values if name not in self._named]
        while unasked:
            self._ask(self._with_what_code_uses(unasked))
            waiting, unasked = unasked, []
            while waiting:
                name = waiting.pop()
                if name in self._named or name in self.used:
                    continue
                if name not in self._asked:
                    unasked.append(name)
                    continue
                self.used[name] = pickling.brief(self._values[name])
                if name in self._held:
                    self._offer(name)
                    waiting.extend(self._uses[name])

    def _look_into(self, name: str) -> _Packer:
        packer = _pack({}, {name: self._values[name]})
        self._values.update(packer.used)
        self._uses[name] = list(packer.used)
        return packer

    def _with_what_code_uses(self, names: list[str]) -> set[str]:
        """Looks ahead, so that a chain of functions takes one question to the hosts."""
        found, waiting = set(), list(names)
        while waiting:
            name = waiting.pop()
            if name in found or name in self._named or name in self._asked:
                continue
            found.add(name)
            if pickling.is_code(self._values[name]):
                with contextlib.suppress(Error):  # That counts only if a host takes it.
                    waiting.extend(self._look_into(name).used)
        return found

    def _ask(self, names: set[str]) -> None:
        self._asked |= names
        for answer in self._call("push.lacking", {"names": sorted(names), "python": self._python}):
            for name, digest in answer.value.items():
                self._held[name].add(digest)

    def _offer(self, name: str) -> None:
        value = self._values[name]
        digest = None if name in self._uses else self._look_into(name).digest()
        self.digests[name] = digest
        if digest is None or self._held[name] != {digest}:
            self.carried[name] = value


def _follows_the_notebook(name: str, value: object, size: int, to_all: bool) -> bool:
    """Whether a later push may replace a value that this one names. One that was meant for these hosts must stay."""
    is_the_variable = name in pickling.main_globals() and pickling.main_globals()[name] is value
    return pickling.is_code(value) or (to_all and is_the_variable and size <= LARGEST_WATCHED)


def check_names(values: Mapping[str, Any]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"push takes a dict of names and values, not {type(values).__name__}")
    for name in values:
        check_name(name)


def push(
    call: Call,
    values: Mapping[str, Any],
    *,
    to_all: bool = True,
    scattered: tuple[str, Mapping[int, int]] | None = None,
) -> None:
    """`to_all` is false if the user chose the hosts that `call` reaches.

    `scattered` has the token of the arrays whose shards the hosts have already, and their numbers by id.
    """
    check_names(values)
    token, numbers = scattered or (None, {})
    packer = _pack(values, {}, numbers)
    followed = [name for name in values if _follows_the_notebook(name, values[name], packer.sizes[name], to_all)]
    used_globals = _Globals(call, values, packer)
    used_globals.choose()
    if used_globals.carried:
        packer = _pack(values, used_globals.carried, numbers)
    arguments = {
        "names": list(packer.sizes),
        "used": used_globals.used,
        "digests": dict.fromkeys(followed) | used_globals.digests,
        "pieces": len(packer.stream),
        "python": packer.python,
        **({"scattered": token} if token else {}),
    }
    call("push.receive", arguments, [*packer.stream, *packer.buffers])
