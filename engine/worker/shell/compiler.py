"""Keeps the code that a magic runs, such as `%%time`, for the lines of tracebacks and stacks."""

from __future__ import annotations

import zlib
from importlib import import_module
from typing import Any

from IPython.core.compilerop import CachingCompiler

from ..output import origins

# IPython gives one of these names to all code that it times.
TIMED = ("<timed exec>", "<timed eval>", "<magic-timeit>")


def _sources() -> Any:
    return import_module("..transfer.sources", __package__)


class Compiler(CachingCompiler):
    # The engine has the text of this one.
    whole_cell: str | None = None
    _parsed = ""
    _timed: tuple[int, tuple[str, ...]] = (0, ())

    def ast_parse(self, source: str, *args: Any, **kwargs: Any) -> Any:
        self._parsed = source
        return super().ast_parse(source, *args, **kwargs)

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """IPython's takes SHA-1, for which it loads OpenSSL."""
        return f"<ipython-input-{number}-{zlib.crc32(transformed_code.encode()):08x}>"

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> Any:
        name = super().cache(transformed_code, number, raw_code)
        if raw_code is not None and raw_code != self.whole_cell:
            _sources().keep_for_stacks(name, transformed_code)
        return name

    def _name_timed(self, file: str) -> str:
        cell = origins.job().number
        known = self._timed[1] if self._timed[0] == cell else ()
        self._timed = cell, known if self._parsed in known else (*known, self._parsed)
        number = self._timed[1].index(self._parsed)
        name = f"<{file[1:-1]}{f' {number + 1}' if number else ''} in cell {cell}>"
        _sources().remember(name, self._parsed)
        return name

    def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(source, self._name_timed(filename) if filename in TIMED else filename, *args, **kwargs)
