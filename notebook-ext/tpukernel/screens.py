"""Where a cell's outputs go. The controller has already folded and rendered them."""

from __future__ import annotations

import sys
from typing import Any, Protocol

# A Jupyter message's type and content.
Output = tuple[str, dict[str, Any]]


def as_message(output: dict[str, Any]) -> Output:
    ((kind, body),) = output.items()
    if kind == "clear_output":
        return kind, {"wait": False}
    if kind == "stream":
        return kind, body
    transient = {"transient": {"display_id": body["display_id"]}} if body.get("display_id") else {}
    return kind, {**body["bundle"], **transient}


def current_shell() -> Any:
    """The running IPython shell, if there is one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Screen(Protocol):
    def show(self, output: Output) -> None:
        """While the user waits for the cell."""

    def finish(self) -> None:
        """The user stops waiting."""

    def show_late(self, output: Output) -> None:
        """Afterwards, from another thread."""


class Transcript:
    """A cell's outputs as a saved notebook would hold them."""

    def __init__(self) -> None:
        self.outputs: list[dict[str, Any]] = []
        self._displays: dict[str, dict[str, Any]] = {}

    def add(self, output: Output) -> None:
        kind, content = output
        content = dict(content)
        display_id = content.pop("transient", {}).get("display_id")
        if kind == "clear_output":
            self.outputs, self._displays = [], {}
        elif kind == "update_display_data":
            self._displays.get(display_id, {}).update(content)
        else:
            self.outputs.append({"output_type": kind, **content})
            if display_id:
                self._displays[display_id] = self.outputs[-1]

    def text(self) -> str:
        return "".join(map(_plain, self.outputs))


def _plain(content: dict[str, Any]) -> str:
    if "text" in content:
        return str(content["text"])
    text = str(content.get("data", {}).get("text/plain", ""))
    return text if text.endswith("\n") or not text else f"{text}\n"


def _write(content: dict[str, Any]) -> None:
    stream = sys.stderr if content.get("name") == "stderr" else sys.stdout
    stream.write(_plain(content))
    stream.flush()


class Terminal:
    """Only one line can be taken back here. It shows the last of what may still change, which is printed at the end."""

    def __init__(self) -> None:
        self._held, self._line = Transcript(), ""

    def _redraw(self, text: str) -> None:
        line = text.rstrip("\n").rpartition("\n")[2]
        if line != self._line and sys.stderr.isatty():
            self._line = line
            # With wrapping off, a long line stays on the one that is cleared.
            print(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h", end="", file=sys.stderr, flush=True)

    def show(self, output: Output) -> None:
        if self._held.outputs or "transient" in output[1]:
            self._held.add(output)
            self._redraw(_plain(output[1]))
        else:
            _write(output[1])

    def finish(self) -> None:
        self._redraw("")
        for content in self._held.outputs:
            _write(content)
        self._held = Transcript()

    def show_late(self, output: Output) -> None:
        """A prompt is no place for it. `%pxresult` shows it."""


class Notebook:
    """The notebook cell that is running now, for as long as output keeps coming."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._parent = shell.parent_header
        self._is_captured = not hasattr(shell.display_pub, "session")

    def show(self, output: Output) -> None:
        kind, content = output
        publisher = self._shell.display_pub
        if kind == "stream":
            _write(content)
        elif kind == "clear_output":
            publisher.clear_output(**content)
        elif kind == "execute_result" and not self._is_captured:
            self._send(kind, {**content, "execution_count": self._shell.displayhook.prompt_count})
        else:
            publisher.publish(**content, update=kind == "update_display_data")

    def finish(self) -> None:
        pass

    def show_late(self, output: Output) -> None:
        kind, content = output
        if not self._is_captured:
            self._send("display_data" if kind == "execute_result" else kind, content)

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        kernel = self._shell.kernel
        kernel.session.send(kernel.iopub_socket, kind, content, parent=self._parent, ident=kind.encode())


def can_ask() -> bool:
    """Whether `input()` reaches the user."""
    shell = current_shell()
    if shell is None:
        return sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty()
    return bool(getattr(getattr(shell, "kernel", None), "_allow_stdin", True))


def has_a_reader() -> bool:
    """Whether what is shown goes to a person, and not into a pipe."""
    return hasattr(current_shell(), "kernel") or (sys.stdout is not None and sys.stdout.isatty())


def here() -> Screen:
    shell = current_shell()
    return Notebook(shell) if hasattr(shell, "kernel") else Terminal()
