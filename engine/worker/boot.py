"""The worker's first code. It takes the other modules from the engine, so a host need not have them."""

import gc
import importlib.util
import json
import marshal
import os
import struct
import sys
import zlib
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

PACKAGE = "tpukernel_worker"


def read(size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        rest = rest[os.readv(0, [rest]) or sys.exit("the engine has gone") :]
    return data


def read_frame() -> bytearray:
    return read(struct.unpack("<BQQ", read(17))[2])


def by_path(joined: bytearray) -> "dict[str, memoryview]":
    """Takes `ALL` of `src/sources.rs` apart."""
    sources, whole, start = {}, memoryview(joined), 0
    while start < len(joined):
        middle = joined.index(b"\n", start) + 1
        path, length = joined[start:middle].decode().rsplit(" ", 1)
        start = middle + int(length)
        sources[path] = whole[middle:start]
    return sources


def compiled(path: str, packed: memoryview) -> CodeType:
    """Compiling would be a tenth of a worker's start, so the bytecode is kept in IPython's folder if that allows it."""
    origin = f"{sys.flags.optimize}{path}".encode() + packed
    folder = os.path.join(os.path.expanduser(os.environ.get("IPYTHONDIR", "~/.ipython")), "tpukernel")
    file = os.path.join(folder, f"{path[:-3].replace('/', '.')}.{sys.implementation.cache_tag}")
    with suppress(OSError), open(file, "rb") as cache:
        check, bytecode = cache.read(8), cache.read()
        if check == importlib.util.source_hash(origin + bytecode):
            return marshal.loads(bytecode)  # type: ignore[no-any-return]
    code = compile(zlib.decompress(packed), f"<tpukernel>/{path}", "exec")
    # Hosts may write at once. What is mixed or cut short fails the check, and is written again.
    with suppress(OSError):
        if not os.path.isdir(folder):
            os.mkdir(folder, 0o700)
        with open(file, "wb") as cache:
            bytecode = marshal.dumps(code)
            cache.write(importlib.util.source_hash(origin + bytecode) + bytecode)
    return code


class Importer:
    def __init__(self, packed: "dict[str, memoryview]") -> None:
        self._packed = packed

    def source(self, path: str) -> str:
        """By its path, such as `shell/__init__.py`."""
        return zlib.decompress(self._packed[path]).decode()

    def _path(self, name: str) -> "str | None":
        package, *parts = name.split(".")
        paths = ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py") if package == PACKAGE else ()
        return next((path for path in paths if path in self._packed), None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        found = self._path(name)
        if found is None:
            return None
        return ModuleSpec(name, self, loader_state=found, is_package=found.endswith("__init__.py"))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__spec__.loader_state  # type: ignore[union-attr]
        exec(compiled(path, self._packed[path]), module.__dict__)

    def get_source(self, name: str) -> "str | None":
        path = self._path(name)
        return None if path is None else self.source(path)


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - this is the check for that
        sys.exit(f"tpukernel needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}")
    gc.disable()  # Until the worker is ready.
    sys.meta_path.append(Importer(by_path(read_frame())))
    start = json.loads(read_frame())
    sys.argv[:] = [""]
    __import__(f"{PACKAGE}.main").main.main(**start)


main()
