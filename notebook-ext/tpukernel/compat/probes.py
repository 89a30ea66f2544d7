"""Tries each use of a private API once, and tells the user what they lose if a library has changed.

    @probe("jax", "`status` can't show the devices")
    def backend_reader() -> Callable[[], Any]:
        bridge = sys.modules["jax._src.xla_bridge"]
        require(bridge, "_default_backend")
        return lambda: bridge._default_backend

`backend_reader()` then gives the reader, or `None` if it has switched off. Call it once the library is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

Found = TypeVar("Found")
Result = TypeVar("Result")

# A sentence for each probe that has switched off.
switched_off: list[str] = []


def _print(sentence: str) -> None:
    print(sentence, file=sys.stderr)


# Is given each new sentence. The worker tells its engine; a program that the worker started has only stderr.
report: Callable[[str], None] = _print


def tell(library: str, loss: str, why: str = "") -> None:
    """Says once what the user will miss."""
    version = sys.version.split()[0] if library == "Python" else getattr(sys.modules.get(library), "__version__", "")
    opening = f"With {f'{library} {version}'.strip()}, {loss}"
    if not any(sentence.startswith(opening) for sentence in switched_off):
        switched_off.append(f"{opening} ({why})." if why else f"{opening}.")
        report(switched_off[-1])


class Probe(Generic[Found]):
    def __init__(self, library: str, loss: str, find: Callable[[], Found]) -> None:
        self._library = library
        self._loss = loss
        self._find: Callable[[], Found] | None = find
        self._found: Found | None = None

    def __call__(self) -> Found | None:
        if (find := self._find) is not None:
            try:
                self._found = find()
            except Exception as cause:  # A private API can change in any way.
                self.switch_off(cause)
            self._find = None
        return self._found

    def use(self, work: Callable[[Found], Result]) -> Result | None:
        """Gives `work` what the probe found, and switches off if that fails. It must run no code of the user's."""
        found = self()
        try:
            return None if found is None else work(found)
        except Exception as cause:
            self.switch_off(cause)
            return None

    def switch_off(self, cause: Exception) -> None:
        """Also for a private API that passed its probe and failed in use."""
        self._find = self._found = None
        tell(self._library, self._loss, f"{type(cause).__name__}: {cause}".partition("\n")[0])


def probe(library: str, loss: str) -> Callable[[Callable[[], Found]], Probe[Found]]:
    """`library` is a module's name, or Python. `loss` ends "With jax 0.9.0, ..." with what the user will miss."""
    return lambda find: Probe(library, loss, find)


def require(owner: object, *names: str) -> None:
    """Raises `AttributeError` unless `owner` has all of these."""
    for name in names:
        getattr(owner, name)
