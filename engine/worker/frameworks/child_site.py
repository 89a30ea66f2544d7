"""A Python program that the worker starts needs the same help as the worker: fresh imports, and its peers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

# These import only each other and the standard library.
MODULES = (
    "import_hooks.py",
    "fresh_imports.py",
    "compat/probes.py",
    "compat/jax_cluster.py",
    "frameworks/peers.py",
    "frameworks/unwatched.py",
    "compat/torch_xla_runtime.py",
    "frameworks/slice_store.py",
    "frameworks/torch_groups.py",
    "frameworks/torch_xla_setup.py",
)

SITECUSTOMIZE = """\
import os, sys
if sys.version_info >= (3, 10):
    from tpukernel_site import fresh_imports
    from tpukernel_site.frameworks import peers, unwatched
    fresh_imports.install()
    peers.install()
    unwatched.install()
sys.path.remove(os.path.dirname(__file__))
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""


def write(folder: Path) -> None:
    """Fills an empty folder, which the program then needs first on its `PYTHONPATH`."""
    importer: Any = __spec__.loader
    for module in MODULES:
        file = folder / "tpukernel_site" / module
        file.parent.mkdir(parents=True, exist_ok=True)
        (file.parent / "__init__.py").touch()
        file.write_bytes(importer.source(module).encode())
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
