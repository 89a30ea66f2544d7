"""What cells set up besides variables: the path, JAX's options, its cluster and mesh, and random numbers."""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Collection
from types import ModuleType, NoneType
from typing import Any

from ..compat.jax_state import backend_reader, distributed_reader
from ..frameworks import jax_again
from ..frameworks.jax_options import options
from ..fresh_imports import STANDARD_LIBRARY, lies_among_packages
from . import torch_state

# Others may hold secrets, or fit only this machine.
SAVED_VARIABLES = ("JAX_", "XLA_", "LIBTPU_INIT_ARGS")
COORDINATOR = "JAX_COORDINATOR_"
WITHOUT_STATE = (str, bytes, int, float, tuple, frozenset, type, ModuleType, NoneType)


def local_devices() -> list[int] | None:
    backend = backend_reader.use(lambda read: read()) if "jax" in sys.modules else None
    return None if backend is None else [device.id for device in backend.local_devices()]


def _submodules(values: dict[str, Any]) -> list[str]:
    """`import a.b` binds only `a`."""
    packages = tuple(f"{value.__name__}." for value in values.values() if type(value) is ModuleType)
    return [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name]


def _imported_objects(values: dict[str, Any]) -> list[tuple[str, str, str]]:
    """After `from config import CFG`: the user's module, its name for the object, and the variable."""
    variables = {id(value): name for name, value in values.items() if not issubclass(type(value), WITHOUT_STATE)}
    modules = [(name, module) for name, module in list(sys.modules.items()) if _is_users(name, module)]
    return [
        (module_name, name, variables[id(value)])
        for module_name, module in modules
        for name, value in list(vars(module).items())
        if id(value) in variables and not name.startswith("__") and not hasattr(type(value), "__get__")
    ]


def _is_users(name: str, module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType and name != "__main__" else None
    return isinstance(file, str) and not (file.startswith((STANDARD_LIBRARY, "<")) or lies_among_packages(file))


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def before_loading(values: dict[str, Any], is_for_restart: bool) -> dict[str, Any]:
    """It goes into the index, as JSON."""
    changed = {name: value for name, value in os.environ.items() if options.first_environment.get(name) != value}
    lasting = [name for name in changed if name.startswith(SAVED_VARIABLES) and not name.startswith(COORDINATOR)]
    last = max((at for at, entry in enumerate(sys.path) if entry in options.first_path), default=0)
    paths = [
        [str(entry) for entry in part if entry not in options.first_path] for part in (sys.path[:last], sys.path[last:])
    ]
    found: dict[str, Any] = {
        "environment": changed if is_for_restart else {name: changed[name] for name in lasting},
        "path": paths,
        "folder": _working_folder() if is_for_restart else None,
        "submodules": _submodules(values),
        "imported_objects": _imported_objects(values),
        "devices": local_devices(),
        "process_groups": torch_state.describe_groups(),
        "torch_hooks": torch_state.hooks_made(),
    }
    if hasattr(sys.modules.get("jax"), "config"):
        found["jax_options"] = options.changed(lasting)
        # A call that never returned is not made again.
        if len(jax_again.last) > 0 and distributed_reader.use(lambda read: read()):
            # An address that the user gave is of no use on another slice.
            has_address = jax_again.last.get("coordinator_address") or f"{COORDINATOR}ADDRESS" in changed
            found["initialize"] = None if has_address and not is_for_restart else jax_again.plain_arguments()
    return found


def prepare(found: dict[str, Any]) -> None:
    os.environ.update(found["environment"])
    first, last = (
        [entry for entry in part if entry not in sys.path and os.path.exists(entry)] for part in found["path"]
    )
    sys.path[:] = [*first, *sys.path, *last]
    if found["folder"] and os.path.isdir(found["folder"]):
        os.chdir(found["folder"])
    if found.get("process_groups"):
        torch_state.make_groups(found["process_groups"])
    if found.get("torch_hooks"):
        torch_state.number_hooks_from(found["torch_hooks"])
    if "jax_options" not in found:
        return
    jax = importlib.import_module("jax")
    for name, value in found["jax_options"].items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    if "initialize" in found and not distributed_reader.use(lambda read: read()):
        if found["initialize"] is None:
            raise RuntimeError("JAX was initialised with an address, so call `jax.distributed.initialize` first")
        jax.distributed.initialize(**found["initialize"])
    if found["devices"] is not None:
        jax.devices()


def import_modules(found: dict[str, Any]) -> None:
    sharing = [module for module, _, _ in found["imported_objects"]]
    # A package's inner modules may import each other in a circle, which works only from the outside in.
    for name in (*sorted(found["submodules"], key=lambda name: name.count(".")), *sharing):
        if name not in sys.modules and (name in sharing or name.rpartition(".")[0] in sys.modules):
            try:
                importlib.import_module(name)
            except ModuleNotFoundError:  # A package may put names there that are no modules.
                continue
            except (Exception, SystemExit) as error:  # The module's own code runs.
                print(f"Warning: can't import {name} again: {type(error).__name__}: {error}", file=sys.stderr)


def share_with_modules(found: dict[str, Any], values: dict[str, Any]) -> None:
    for module, name, variable in found["imported_objects"]:
        if module in sys.modules and variable in values:
            setattr(sys.modules[module], name, values[variable])


def with_variables() -> dict[str, Any]:
    """It is pickled."""
    numpy_random = sys.modules.get("numpy.random")
    return {
        "random": random.getstate(),
        "numpy.random": numpy_random and numpy_random.get_state(legacy=False),
        "torch": torch_state.generators(),
        "torch_dtype": torch_state.default_dtype(),
        "mesh": options.mesh,
        "device": getattr(getattr(sys.modules.get("jax"), "config", None), "jax_default_device", None),
    }


def apply(found: dict[str, Any], unknown_generators: Collection[str]) -> None:
    """A host that was lost can't know the state of a generator that differed between hosts."""
    if "random" not in unknown_generators:
        random.setstate(found["random"])
    if "numpy.random" not in unknown_generators and (state := found["numpy.random"]):
        numpy_random = importlib.import_module("numpy.random")
        numpy_random.set_bit_generator(getattr(numpy_random, state["bit_generator"])())
        numpy_random.set_state(state)
    if "torch" not in unknown_generators and found.get("torch"):
        torch_state.set_generators(*found["torch"])
    if found.get("torch_dtype") is not None:
        sys.modules["torch"].set_default_dtype(found["torch_dtype"])
    if found["mesh"] is not None:
        sys.modules["jax"].sharding.set_mesh(found["mesh"])
    if found["device"] is not None:
        sys.modules["jax"].config.update("jax_default_device", found["device"])
