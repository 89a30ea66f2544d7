"""Starts a four-host slice, executes a notebook in a real Jupyter kernel, prints its outputs and stops the slice.

python examples/execute.py examples/quickstart.ipynb [FLAGS OF UP...]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError


def show(cell: nbformat.NotebookNode, **_: object) -> None:
    if cell.cell_type != "code":
        return
    print("".join(f"> {line}\n" for line in cell.source.splitlines()), end="")
    for output in cell.outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain") or "\n".join(output.get("traceback", []))
        if text:
            print(text.rstrip("\n"))
    print(flush=True)


def execute(path: Path, flags: list[str]) -> bool:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # A home of its own keeps the demo away from the user's slices.
        for name in ("TPUKERNEL_NAME", "TPUKERNEL_CONNECTION_FILE"):
            os.environ.pop(name, None)
        os.environ["TPUKERNEL_HOME"] = folder
        subprocess.run(["tpukernel", "up", "--local", "--slice", "v5litepod-16", "--no-notebook", *flags], check=True)
        try:
            NotebookClient(notebook, timeout=600, on_cell_executed=show).execute()
        except CellExecutionError:
            return False
        finally:
            subprocess.run(["tpukernel", "down", "--yes"], check=True)
    return True


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(0 if execute(Path(sys.argv[1]), sys.argv[2:]) else 1)
